//! When a call is launched, now or with its group, and waiting for it.

use std::rc::Rc;
use std::time::Duration;

use nccl_core::collective::Checked;
use nccl_core::comm::{Communicator, Group, Mode, Work};
use nccl_core::error::Result;
use nccl_core::refuse;
use nccl_core::tensor::Resize;

use super::arguments::{CallOptions, seconds};
use crate::glue::{Function, Lua, Replies, Reply, Type};
use crate::reply;

pub const MODULE: &[Function] = &[Function::once("nccl.group", 2, group)];

pub const WORK: &[Function] = &[
    Function::once("work:wait", 2, |lua| {
        wait(lua, lua.arg(2).given().map(|patience| seconds(patience, "seconds")).transpose()?)
    }),
    Function::once("work:done", 1, |lua| wait(lua, Some(Duration::ZERO))),
];

fn wait(lua: &Lua, patience: Option<Duration>) -> Result<Replies> {
    // Taken out while it waits, since memory that it lets go may run a DLPack deleter.
    let Some(mut work) = lua.arg(1).object::<Work, _>(Option::take) else {
        return Err(lua.arg(1).wrong("self", "a work"));
    };
    let done = work.as_mut().map_or(Ok(true), |work| work.wait(patience));
    lua.arg(1).object(|held| *held = work);
    reply![done?]
}

/// For a call that must give an answer now.
pub fn refuse_inside(lua: &Lua) -> Result<()> {
    if lua.state.group.borrow().is_some() {
        refuse!("it must give an answer now, which no call in a group can")
    } else {
        Ok(())
    }
}

/// Launches a checked call, or notes it in the open group, and returns `written`.
#[inline]
pub fn submit(lua: &Lua, comm: &Rc<Communicator>, checked: Checked, mode: Mode, written: Reply) -> Result<Replies> {
    let Checked { call, resizes, .. } = checked;
    let work = if lua.state.group.borrow().is_some() {
        lua.state.group.borrow_mut().as_mut().map_or(Ok(()), |group| group.add(comm, call))?;
        None
    } else {
        Some(comm.launch(&call, mode)?).filter(|_| mode != Mode::Blocking)
    };
    resizes.into_iter().for_each(Resize::commit);
    match work {
        Some(work) => reply![written, work],
        None => reply![written],
    }
}

fn group(lua: &Lua) -> Result<Replies> {
    let (function, mut options) = (lua.arg(1).expect(Type::Function, "f", "a function")?, CallOptions::default());
    options.read(lua.arg(2), &["async", "overlap"], 0)?;
    let (mode, open) = (options.mode()?, &lua.state.group);
    let outer_calls = open.borrow().as_ref().map(Group::call_count);
    open.borrow_mut().get_or_insert_default();
    let outcome = lua.call_user(function);
    let succeeded = matches!(outcome, Ok(Ok(_)));

    if let Some(count) = outer_calls {
        open.borrow_mut().iter_mut().filter(|_| !succeeded).for_each(|group| group.truncate(count));
        return outcome?.map_or_else(|raise| reply![raise], |_| reply![]);
    }
    let group = open.take().unwrap_or_default();
    let resized = lua.state.group_has_foreign.take() && lua.hook::<1>("endGroup", &[], Vec::new())?[0].is_true();
    match outcome? {
        Err(raise) => reply![raise],
        Ok(_) if resized => refuse!("a Torch7 tensor was resized after a call of the group had taken it"),
        Ok(_) if mode == Mode::Blocking => group.launch(mode).and(reply![]),
        Ok(_) => reply![group.launch(mode)?],
    }
}
