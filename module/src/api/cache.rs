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

/// Where the key of these devices is in [`Slot::Keys`].
#[inline]
fn key(lua: &Lua, devices: &[Device]) -> Result<i64> {
    let numbers = || devices.iter().map(|device| device.number() as u8);
    if !lua.state.last_key.borrow().0.iter().copied().eq(numbers()) {
        let numbers: SmallVec<_> = numbers().collect();
        let known = lua.state.keys.borrow().get(&numbers).copied();
        let index = known.map_or_else(|| lua.scope(|| add_key(lua, devices)), Ok)?;
        lua.state.keys.borrow_mut().insert(numbers.clone(), index);
        lua.state.last_key.replace((numbers, index));
    }
    Ok(lua.state.last_key.borrow().1)
}

#[cold]
fn add_key(lua: &Lua, devices: &[Device]) -> Result<i64> {
    let text = match devices[0].number() {
        0 => format!("host:{}", devices.len()),
        _ => devices.iter().map(|device| (device.number() - 1).to_string()).collect::<Vec<_>>().join(","),
    };
    lua.hook::<1>("append", &[lua.slot(Slot::Keys)], vec![text.into()])?[0].integer("a key's index", 1, EXACT)
}

/// The communicator of these devices, made and cached if need be. With `connect`, one that cannot is not cached.
#[inline]
pub fn communicator(lua: &Lua, devices: &[Device], connect: bool) -> Result<Rc<Communicator>> {
    let key = key(lua, devices)?;
    let cached = lua.cached::<Rc<Communicator>, _>(key, |held| held.clone()).flatten();
    match cached.filter(|comm| comm.ranks.listed && comm.ranks.devices == devices) {
        Some(comm) if comm.is_open() => if connect { comm.connect() } else { Ok(()) }.map(|()| comm),
        stale => stale.map_or(Ok(()), |comm| comm.raise_news()).and_then(|()| create(lua, key, devices, connect)),
    }
}

#[cold]
fn create(lua: &Lua, key: i64, devices: &[Device], connect: bool) -> Result<Rc<Communicator>> {
    let comm = Communicator::for_list(devices)?;
    if connect {
        comm.connect()?;
    }
    lua.scope(|| {
        let place = [lua.slot(Slot::Module), lua.slot(Slot::Keys).element(key)];
        lua.hook("remember", &place, vec![comm.clone().into()]).map(|[]| ())
    })?;
    Ok(comm)
}

/// Pushes the cache's own userdata for these devices, connected.
pub fn connected<'a>(lua: &'a Lua, devices: &[Device]) -> Result<Option<Value<'a>>> {
    communicator(lua, devices, true)?;
    let key = key(lua, devices)?;
    Ok(cache(lua).map(|cache| {
        lua.slot(Slot::Keys).element(key);
        cache.look_up_top()
    }))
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
