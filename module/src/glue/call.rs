//! One call from Lua: the trampoline around each function, and what its body may do with the Lua state.
//!
//! The `unsafe` blocks here share their reasons: the state is valid during the call, every closure has the same
//! upvalues, and no body keeps more than the 20 free stack slots that Lua promises without asking for them.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlua::ffi::{self, lua_State, lua_upvalueindex};
use nccl_core::collective::Site;
use nccl_core::error;
use nccl_core::error::{Error, ErrorKind, Result};

use super::state::State;
use super::{Object, Replies, Reply, Type, Value, cushion};

pub(super) const STATE: c_int = lua_upvalueindex(1);
pub(super) const SLOTS: c_int = lua_upvalueindex(2);
const FUNCTION: c_int = lua_upvalueindex(3);
const MAX_DEPTH: usize = 64;

/// The Lua values that the module keeps, in a table that every closure has as an upvalue.
#[derive(Clone, Copy)]
pub enum Slot {
    TensorMeta = 1,
    CommunicatorMeta,
    WorkMeta,
    /// The same without a finalizer, which costs more than a small call does.
    LightWorkMeta,
    SizesMeta,
    TensorMethods,
    Module,
    /// The string `communicators`.
    CacheName,
    /// The cache's keys, by number, so that a lookup builds no string.
    Keys,
    /// A work that is done.
    NoWork,
    Anchors,
    Bridge,
    /// Calls a hook with the outgoing arguments.
    Caller,
}

/// The name of a function in `nccl/bridge.lua`.
pub type Hook = &'static str;

pub struct Function {
    /// As errors show it. The part after the last `.` or `:` is its key.
    pub name: &'static str,
    pub body: fn(&Lua) -> Result<Replies>,
    /// How many arguments it takes, `self` included. One more that is not nil would be dropped in silence.
    pub arity: c_int,
    /// Whether a collection may run first, and the body again after running out of memory.
    pub collects: bool,
}

impl Function {
    pub const ANY: c_int = c_int::MAX;

    /// A function that changes nothing when it fails.
    pub const fn new(name: &'static str, arity: c_int, body: fn(&Lua) -> Result<Replies>) -> Self {
        Self { name, body, arity, collects: true }
    }

    /// One that must run exactly once, and start no collection.
    pub const fn once(name: &'static str, arity: c_int, body: fn(&Lua) -> Result<Replies>) -> Self {
        Self { name, body, arity, collects: false }
    }
}

pub struct Lua<'a> {
    pub(super) raw: *mut lua_State,
    pub state: &'a State,
    pub arguments: c_int,
}

impl Lua<'_> {
    /// The argument at `position`, from 1. One that was not given is nil.
    #[inline]
    pub fn arg(&self, position: c_int) -> Value<'_> {
        Value::at(self, if position > self.arguments { 0 } else { position })
    }

    #[inline]
    pub fn top(&self) -> Value<'_> {
        // SAFETY: see the module's note.
        Value::at(self, unsafe { ffi::lua_gettop(self.raw) })
    }

    /// The value on top, whose type code the push gave.
    #[inline]
    pub(super) fn pushed(&self, code: c_int) -> Value<'_> {
        // SAFETY: see the module's note.
        Value { lua: self, index: unsafe { ffi::lua_gettop(self.raw) }, kind: Type::of(code) }
    }

    /// Pushes one of the module's values.
    #[inline]
    pub fn slot(&self, slot: Slot) -> Value<'_> {
        // SAFETY: see the module's note.
        self.pushed(unsafe { ffi::lua_rawgeti(self.raw, SLOTS, slot as _) })
    }

    /// Lends what `nccl.communicators` holds under the key with that index in [`Slot::Keys`], as `Value::object` does.
    /// Every list call asks this, so it takes the fewest steps that Lua's interface allows.
    #[inline]
    pub fn cached<T: Object, R>(&self, key: i64, borrower: impl FnOnce(&mut Option<T>) -> R) -> Option<R> {
        let raw = self.raw;
        // SAFETY: see the module's note. Each table is known or checked to be one.
        unsafe {
            ffi::lua_rawgeti(raw, SLOTS, Slot::Module as _);
            ffi::lua_rawgeti(raw, SLOTS, Slot::CacheName as _);
            if ffi::lua_rawget(raw, -2) != ffi::LUA_TTABLE {
                ffi::lua_pop(raw, 2);
                return None;
            }
            ffi::lua_rawgeti(raw, SLOTS, Slot::Keys as _);
            ffi::lua_rawgeti(raw, -1, key as _);
            let lent = Value { lua: self, index: -1, kind: Type::of(ffi::lua_rawget(raw, -3)) }.object(borrower);
            ffi::lua_pop(raw, 4);
            lent
        }
    }

    /// Runs `body`, and then drops what it pushed.
    #[inline]
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        // SAFETY: see the module's note.
        let top = unsafe { ffi::lua_gettop(self.raw) };
        let result = body();
        // SAFETY: see the module's note.
        unsafe { ffi::lua_settop(self.raw, top) };
        result
    }

    pub fn reserve(&self, slots: c_int) -> Result<()> {
        // SAFETY: see the module's note.
        match unsafe { ffi::lua_checkstack(self.raw, slots) } {
            0 => Err(error!(OutOfMemory, "the Lua stack is full")),
            _ => Ok(()),
        }
    }

    /// Calls a function of the bridge with `values` and then `fresh`, and pushes its first `N` results.
    pub fn hook<const N: usize>(&self, hook: Hook, values: &[Value], fresh: Vec<Reply>) -> Result<[Value<'_>; N]> {
        self.reserve(24)?;
        self.state.outgoing.replace([Reply::from(hook)].into_iter().chain(fresh).collect());
        let first = self.slot(Slot::Caller).index;
        values.iter().for_each(|value| value.push());
        // SAFETY: see the module's note.
        if unsafe { ffi::lua_pcall(self.raw, values.len() as c_int, N as c_int, 0) } != 0 {
            let message = self.top().bytes().map_or("an error that is no string".into(), String::from_utf8_lossy);
            let kind =
                ErrorKind::of(&message).or(message.contains("not enough memory").then_some(ErrorKind::OutOfMemory));
            let bare = kind.and_then(|kind| message.strip_suffix(&format!(" [{}]", kind.name())));
            // One of our own errors starts with a position and a function, and is about to get them again.
            let bare = bare.map(|bare| bare.splitn(3, ": ").last().unwrap_or(bare));
            return Err(Error::new(kind.unwrap_or(ErrorKind::InvalidArgument), bare.unwrap_or(&message)));
        }
        Ok(std::array::from_fn(|index| Value::at(self, first + index as c_int)))
    }

    /// Calls the user's function. Gives its results, or a reply that raises its error again.
    pub fn call_user(&self, function: Value) -> Result<std::result::Result<Replies, Reply>> {
        // LuaJIT sets no limit of its own, and would overflow the C stack.
        if self.state.depth.get() == MAX_DEPTH {
            return Err(error!(
                InvalidArgument,
                "calls of group and withDevice are nested {MAX_DEPTH} deep, which is the limit"
            ));
        }
        function.push();
        let first = self.top().index;
        self.state.depth.set(self.state.depth.get() + 1);
        // SAFETY: see the module's note.
        let status = unsafe { ffi::lua_pcall(self.raw, 0, ffi::LUA_MULTRET, 0) };
        self.state.depth.set(self.state.depth.get() - 1);
        if status == 0 {
            let results = (first..=self.top().index).map(Reply::Stacked).collect();
            return self.reserve(24).map(|()| Ok(Replies(results)));
        }
        match self.top().bytes().map(String::from_utf8_lossy) {
            Some(message) if message.contains("attempt to yield") && ErrorKind::of(&message).is_none() => {
                Err(error!(InvalidArgument, "the function tried to yield, which it cannot do in here"))
            }
            _ => Ok(Err(Reply::Raise(first))),
        }
    }

    /// The position of the nearest caller that is Lua, and not this package's.
    #[inline]
    pub fn site(&self) -> Site {
        // SAFETY: see the module's note.
        unsafe { site(self.raw, &self.state.own_sources) }
    }

    fn collect(&self, forced: bool) {
        // An error here is a finalizer's, and no concern of the function that was called.
        let heap = self
            .scope(|| self.hook("collect", &[], vec![Reply::Boolean(forced)]).ok().and_then(|[heap]| heap.number()));
        self.state.note_collection(heap.map_or(0, |bytes| bytes.real() as usize));
    }

    #[cold]
    fn check_extra_arguments(&self, function: &Function) -> Result<()> {
        let own = c_int::from(function.name.contains(':'));
        match (function.arity + 1..=self.arguments).find(|&position| self.arg(position).kind != Type::Nil) {
            Some(extra) => Err(error!(
                InvalidArgument,
                "it takes {} arguments, got {} as argument {}",
                function.arity - own,
                self.arg(extra),
                extra - own
            )),
            None => Ok(()),
        }
    }

    #[inline]
    fn run(&self, function: &Function) -> Result<Replies> {
        if self.arguments > function.arity {
            self.check_extra_arguments(function)?;
        }
        if function.collects && self.state.is_heavy() {
            self.collect(false);
        }
        let attempt = || if function.collects { cushion::check() } else { Ok(()) }.and_then(|()| (function.body)(self));
        let mut result = attempt();
        if let Err(error) = &result {
            // SAFETY: see the module's note.
            unsafe { ffi::lua_settop(self.raw, self.arguments) };
            match error.kind() {
                ErrorKind::InvalidArgument => {}
                ErrorKind::OutOfMemory if function.collects => {
                    self.collect(true);
                    result = attempt();
                }
                _ => crate::api::evict_closed(self),
            }
        }
        for anchor in self.state.loose.take() {
            self.scope(|| self.slot(Slot::Anchors).clear_element(anchor));
        }
        result
    }
}

#[inline]
unsafe fn site(raw: *mut lua_State, own_sources: &[u8]) -> Site {
    // Later Luas have longer records than the headers that mlua follows.
    #[repr(C)]
    struct Roomy(ffi::lua_Debug, [usize; 4]);
    // SAFETY: see the module's note. Lua fills in C strings that live as long as the frame.
    unsafe {
        let Roomy(frame, _) = &mut std::mem::zeroed();
        for level in 1..64 {
            if ffi::lua_getstack(raw, level, frame) == 0 {
                break;
            }
            ffi::lua_getinfo(raw, c"Sl".as_ptr(), frame);
            let is_own = || {
                !own_sources.is_empty()
                    && own_sources.iter().enumerate().all(|(at, &byte)| frame.source.add(at).read() as u8 == byte)
            };
            if frame.currentline > 0 && !is_own() {
                let mut site = Site { line: frame.currentline as u32, ..Site::UNKNOWN };
                site.file.iter_mut().zip(&frame.short_src).for_each(|(slot, &byte)| *slot = byte as u8);
                return site;
            }
        }
    }
    Site::UNKNOWN
}

/// The state, unless it has been finalized: a user's finalizer may run later than that while Lua closes.
unsafe fn state<'a>(raw: *mut lua_State) -> Option<&'a State> {
    // SAFETY: see the module's note. Lua frees no userdata until all finalizers have run.
    unsafe { (*ffi::lua_touserdata(raw, STATE).cast::<Option<Box<State>>>()).as_deref() }
}

/// Every function and method.
pub(super) unsafe extern "C-unwind" fn trampoline(raw: *mut lua_State) -> c_int {
    // SAFETY: see the module's note.
    unsafe {
        let function = &*ffi::lua_touserdata(raw, FUNCTION).cast::<Function>();
        let result = match state(raw) {
            Some(state) => {
                let lua = Lua { raw, state, arguments: ffi::lua_gettop(raw) };
                catch_unwind(AssertUnwindSafe(|| lua.run(function))).unwrap_or_else(|panic| {
                    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    Err(error!(Unavailable, "internal error, please report it: {}", message.unwrap_or("a panic")))
                })
            }
            None => Err(error!(Closed, "the Lua state is closing")),
        };
        let raises = match result {
            Ok(replies) => match replies.push(raw) {
                Ok(count) => return count,
                Err(index) => Reply::Stacked(index),
            },
            Err(error) => describe(raw, function, error),
        };
        raises.push(raw);
        ffi::lua_error(raw)
    }
}

#[cold]
unsafe fn describe(raw: *mut lua_State, function: &Function, error: Error) -> Reply {
    if error.kind() == ErrorKind::PeerLost {
        nccl_core::launcher::note_lost_peer();
    }
    // SAFETY: see the module's note.
    let site = unsafe { site(raw, state(raw).map_or(&[], |state| &state.own_sources)) };
    let position = if site.line == 0 { String::new() } else { format!("{site}: ") };
    format!("{position}{}: {}", function.name, error.tagged()).into()
}

/// [`Slot::Caller`]. It runs under `lua_pcall`, so it may allocate.
pub(super) unsafe extern "C-unwind" fn caller(raw: *mut lua_State) -> c_int {
    // SAFETY: see the module's note.
    unsafe {
        let mut outgoing = state(raw).map(|state| state.outgoing.take()).unwrap_or_default().into_iter();
        ffi::lua_rawgeti(raw, SLOTS, Slot::Bridge as _);
        outgoing.next().unwrap_or(Reply::Nil).push(raw);
        ffi::lua_rawget(raw, -2);
        ffi::lua_insert(raw, 1);
        ffi::lua_pop(raw, 1);
        outgoing.for_each(|reply| reply.push(raw));
        ffi::lua_call(raw, ffi::lua_gettop(raw) - 1, ffi::LUA_MULTRET);
        ffi::lua_gettop(raw)
    }
}

/// The tensor's `__index`. A method is found without the cost of the trampoline.
pub(super) unsafe extern "C-unwind" fn index_tensor(raw: *mut lua_State) -> c_int {
    // SAFETY: see the module's note.
    unsafe {
        if Type::of(ffi::lua_type(raw, 2)) != Type::String {
            return trampoline(raw);
        }
        ffi::lua_rawgeti(raw, SLOTS, Slot::TensorMethods as _);
        ffi::lua_pushvalue(raw, 2);
        ffi::lua_rawget(raw, -2);
        1
    }
}

/// Pushes a function of the bridge, where a Lua error is harmless.
pub(super) unsafe fn push_hook(raw: *mut lua_State, name: &CStr) {
    // SAFETY: see the module's note.
    unsafe {
        ffi::lua_rawgeti(raw, SLOTS, Slot::Bridge as _);
        ffi::lua_getfield(raw, -1, name.as_ptr());
        ffi::lua_remove(raw, -2);
    }
}
