//! `nccl.communicators`. The Lua table is the cache, so it is asked at every call.

use std::rc::Rc;

use nccl_core::comm::Communicator;
use nccl_core::device::Device;
use nccl_core::error::Result;
use smallvec::SmallVec;

use crate::glue::{EXACT, Lua, Slot, Type, Value};

/// Pushes the cache, unless the user has put something else in its place.
#[inline]
fn cache<'a>(lua: &'a Lua) -> Option<Value<'a>> {
    let module = lua.slot(Slot::Module);
    lua.slot(Slot::CacheName);
    Some(module.look_up_top()).filter(|cache| cache.kind == Type::Table)
}

/// Pushes the key of these devices.
#[inline]
fn key<'a>(lua: &'a Lua, keys: Value<'a>, devices: &[Device]) -> Result<Value<'a>> {
    let numbers = || devices.iter().map(|device| device.number() as u8);
    if !lua.state.last_key.borrow().0.iter().copied().eq(numbers()) {
        let numbers: SmallVec<_> = numbers().collect();
        let known = lua.state.keys.borrow().get(&numbers).copied();
        let index = known.map_or_else(|| lua.scope(|| add_key(lua, keys, devices)), Ok)?;
        lua.state.keys.borrow_mut().insert(numbers.clone(), index);
        lua.state.last_key.replace((numbers, index));
    }
    Ok(keys.element(lua.state.last_key.borrow().1))
}

#[cold]
fn add_key(lua: &Lua, keys: Value, devices: &[Device]) -> Result<i64> {
    let text = match devices[0].number() {
        0 => format!("host:{}", devices.len()),
        _ => devices.iter().map(|device| (device.number() - 1).to_string()).collect::<Vec<_>>().join(","),
    };
    lua.hook::<1>("append", &[keys], vec![text.into()])?[0].integer("a key's index", 1, EXACT)
}

/// Pushes the communicator of these devices, made and cached if need be. With `connect`, one that cannot is not cached.
#[inline]
pub fn communicator<'a>(lua: &'a Lua, devices: &[Device], connect: bool) -> Result<(Value<'a>, Rc<Communicator>)> {
    let keys = lua.slot(Slot::Keys);
    if let Some(cache) = cache(lua) {
        key(lua, keys, devices)?;
        let value = cache.look_up_top();
        let cached = value.object::<Rc<Communicator>, _>(|held| held.clone()).flatten();
        if let Some(comm) = cached.filter(|comm| comm.ranks.listed && comm.ranks.devices == devices) {
            comm.raise_news()?;
            if comm.is_open() {
                return if connect { comm.connect() } else { Ok(()) }.map(|()| (value, comm));
            }
        }
    }
    let comm = Communicator::for_list(devices)?;
    if connect {
        comm.connect()?;
    }
    let [value] =
        lua.hook("remember", &[lua.slot(Slot::Module), key(lua, keys, devices)?], vec![comm.clone().into()])?;
    Ok((value, comm))
}

/// Removes the entries that `unwanted` picks.
pub fn evict(lua: &Lua, unwanted: impl Fn(Value) -> bool) {
    lua.scope(|| {
        let Some(cache) = cache(lua) else { return };
        let _ = cache.each(|key, value| {
            if unwanted(value) {
                cache.clear(key);
            }
            Ok(())
        });
    });
}

/// Removes the communicators that are closed, or whose failure the program has been told of.
pub fn evict_closed(lua: &Lua) {
    evict(lua, |value| {
        value.object::<Rc<Communicator>, _>(|held| held.as_ref().is_none_or(|comm| comm.is_over())) == Some(true)
    });
}
