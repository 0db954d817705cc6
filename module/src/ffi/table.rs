//! Reading tables, lists and options, without metamethods.

use std::fmt::Display;

use mlua::ffi;
use nccl_core::device::Scalar;
use nccl_core::error::Result;
use nccl_core::refuse;

use super::value::{Type, Value};

/// The keys of a table that has only positions.
pub struct Extent {
    highest: usize,
    count: usize,
}

impl<'a> Value<'a> {
    /// Pushes the entry at `position`, from 1.
    #[inline]
    pub fn entry(self, position: usize) -> Value<'a> {
        assert!(self.kind == Type::Table);
        // SAFETY: the value is a table, and a `Lua` has room for one more.
        let code = unsafe { ffi::lua_rawgeti(self.lua.raw, self.index, position as _) };
        self.lua.top_of_type(code)
    }

    /// Reads the entry at `position`, and leaves nothing on the stack.
    #[inline]
    pub fn with_entry<T>(self, position: usize, read: impl FnOnce(Value) -> T) -> T {
        self.lua.scope(|lua| read(self.within(lua).entry(position)))
    }

    /// Pushes the value under `key`.
    pub fn field(self, key: Value) -> Value<'a> {
        assert!(self.kind == Type::Table);
        key.push();
        // SAFETY: the value is a table, and the key has just been pushed.
        let code = unsafe { ffi::lua_rawget(self.lua.raw, self.index) };
        self.lua.top_of_type(code)
    }

    /// Pushes the value under `name`, if this is a table that has one. It looks through the keys,
    /// since making a string could raise.
    pub fn find_field(self, name: &str) -> Option<Value<'a>> {
        if self.kind != Type::Table {
            return None;
        }
        let lua = self.lua;
        let key_index = lua.height() + 1;
        lua.nil().push();
        // SAFETY: the value is a table, and the top of the stack is nil or the last key, unchanged.
        while unsafe { ffi::lua_next(lua.raw, self.index) } != 0 {
            if lua.value_at(key_index).bytes() == Some(name.as_bytes()) {
                // SAFETY: the value takes the place of its key, which is not used again.
                unsafe { ffi::lua_remove(lua.raw, key_index) };
                return Some(lua.top());
            }
            // SAFETY: this pops the value, and leaves the key.
            unsafe { ffi::lua_pop(lua.raw, 1) };
        }
        None
    }

    /// Removes a key that the table has.
    pub fn remove(self, key: Value) {
        assert!(self.kind == Type::Table);
        key.push();
        // SAFETY: the value is a table. It has the key, so nothing is allocated.
        unsafe {
            ffi::lua_pushnil(self.lua.raw);
            ffi::lua_rawset(self.lua.raw, self.index);
        }
    }

    /// Removes a whole-number key that the table has, which may be too large for `lua_rawseti`.
    pub(super) fn remove_number(self, key: i64) {
        // SAFETY: a `Lua` has room for a value.
        unsafe { ffi::lua_pushnumber(self.lua.raw, key as f64) };
        self.remove(self.lua.top());
    }

    /// Shows `visit` each key and value of a table. It may remove keys, and must add none.
    #[inline]
    pub fn for_each(self, mut visit: impl FnMut(Value, Value) -> Result<()>) -> Result<()> {
        assert!(self.kind == Type::Table);
        let lua = self.lua;
        let height = lua.height();
        let key_index = height + 1;
        lua.nil().push();
        // SAFETY: the value is a table, and the top of the stack is nil or the last key, unchanged.
        while unsafe { ffi::lua_next(lua.raw, self.index) } != 0 {
            let outcome =
                lua.nested(|lua| visit(lua.value_at(key_index), lua.value_at(key_index + 1)));
            let kept = if outcome.is_ok() { key_index } else { height };
            // SAFETY: the stack is higher than that, so this only pops.
            unsafe { ffi::lua_settop(lua.raw, kept) };
            outcome?;
        }
        Ok(())
    }

    /// The type of a table's first key in the order of `next`: nil if it is empty.
    #[inline]
    pub fn first_key_type(self) -> Type {
        assert!(self.kind == Type::Table);
        let raw = self.lua.raw;
        // SAFETY: the value is a table, and a `Lua` has room for a key and a value.
        unsafe {
            ffi::lua_pushnil(raw);
            if ffi::lua_next(raw, self.index) == 0 {
                return Type::Nil;
            }
            let kind = Type::of(ffi::lua_type(raw, -2));
            ffi::lua_pop(raw, 2);
            kind
        }
    }

    /// Checks that this is a table whose keys are all positions from 1 to `limit`.
    #[inline]
    pub fn check_positions(self, what: impl Display + Copy, limit: usize) -> Result<Extent> {
        self.visit_positions(what, limit, |_, _| Ok(()))
    }

    #[inline]
    fn visit_positions(
        self,
        what: impl Display + Copy,
        limit: usize,
        mut visit: impl FnMut(usize, Value) -> Result<()>,
    ) -> Result<Extent> {
        self.expect(Type::Table, what, "a list")?;
        let mut highest = 0;
        let mut count = 0;
        self.for_each(|key, entry| {
            let whole = key.number().and_then(Scalar::whole);
            let position = match whole {
                Some(position) if key.kind == Type::Number && position >= 1 => position,
                Some(_) | None => refuse!("{what} must be a list, but has the key {key}"),
            };
            if position > limit as i128 {
                refuse!("{what} has an entry {position}, but the limit is {limit} entries");
            }
            highest = highest.max(position as usize);
            count += 1;
            visit(position as usize, entry)
        })?;
        Ok(Extent { highest, count })
    }

    /// The length of a list that has no hole.
    pub fn length(self, what: impl Display + Copy, limit: usize) -> Result<usize> {
        self.visit_list(what, limit, |_, _| Ok(()))
    }

    /// As [`Value::length`], and in the same pass shows `visit` each position and its entry, in no
    /// particular order.
    #[inline]
    pub fn visit_list(
        self,
        what: impl Display + Copy,
        limit: usize,
        visit: impl FnMut(usize, Value) -> Result<()>,
    ) -> Result<usize> {
        let Extent { highest, count } = self.visit_positions(what, limit, visit)?;
        if count < highest {
            for position in 1..=highest {
                if self.with_entry(position, |entry| entry.is_nil()) {
                    refuse!("{what}[{position}] is nil: the list has a hole");
                }
            }
        }
        Ok(count)
    }

    /// Shows `visit` each option of a table, or none for nil. `known` pairs each option's name with
    /// the key that `visit` gets, and any other name is an error.
    #[inline]
    pub fn options<K: Copy>(
        self,
        known: &[(&'static str, K)],
        mut visit: impl FnMut(K, Value) -> Result<()>,
    ) -> Result<()> {
        if self.is_nil() {
            return Ok(());
        }
        self.expect(Type::Table, "options", "a table")?;
        if self.has_metatable() {
            // An inherited option would be passed over in silence.
            refuse!("options must be a plain table, got one with a metatable");
        }
        self.for_each(|given, value| {
            let given_name = given.bytes();
            for &(name, key) in known {
                if given_name == Some(name.as_bytes()) {
                    return visit(key, value);
                }
            }
            let names: Vec<_> = known.iter().map(|&(name, _)| name).collect();
            refuse!("unknown option {given}: expected {}", names.join(", "))
        })
    }
}
