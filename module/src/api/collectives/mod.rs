//! The collectives, and `send` and `recv`.
//!
//! Each of [`Kind::COLLECTIVES`] is a function of the module and a method of a communicator. A call
//! goes through these files in turn:
//!
//! 1. [`form`] says which arguments the collective takes, and finds them.
//! 2. [`lists`] reads a tensor for every rank, or [`world`] reads those of this process's rank.
//! 3. [`outputs`] resizes the outputs that are empty Torch7 tensors.
//! 4. [`submit`] has the core check the request, and launches it or adds it to the open group.
//!
//! Each of [`Kind::UNEVEN`] is likewise, and [`uneven`] takes the place of the first two files.

mod counts;
mod form;
mod lists;
mod outputs;
mod queries;
mod submit;
mod uneven;
mod world;

use std::sync::LazyLock;

use nccl_core::collective::Kind;
use nccl_core::error::Result;

use self::form::{ALIASES, Arguments, Form};
use super::communicators::self_communicator;
use crate::ffi::{Function, Lua, Replies};

pub fn functions() -> &'static [Function] {
    static FUNCTIONS: LazyLock<Vec<Function>> = LazyLock::new(|| {
        let mut functions = vec![
            Function::retryable(
                "nccl.isAvailable",
                Function::VARIADIC,
                &queries::is_available,
            ),
            Function::retryable("nccl.describe", 2, &queries::describe),
            Function::retryable("nccl.partition", 2, &queries::partition),
        ];
        for (name, form) in named_forms() {
            let name = format!("nccl.{name}").leak();
            let body = Box::leak(Box::new(move |lua: &Lua| call_function(lua, &form)));
            functions.push(Function::retryable(name, form.arity(), body));
        }
        for &kind in Kind::UNEVEN {
            let name = format!("nccl.{}", kind.name()).leak();
            let body = Box::leak(Box::new(move |lua: &Lua| uneven::call_function(lua, kind)));
            functions.push(Function::once(name, uneven::arity(kind), body));
        }
        functions
    });
    &FUNCTIONS
}

pub fn methods() -> &'static [Function] {
    static METHODS: LazyLock<Vec<Function>> = LazyLock::new(|| {
        let mut methods = vec![
            Function::retryable("comm:send", 4, &world::send),
            Function::retryable("comm:recv", 4, &world::recv),
            Function::once("comm:sendRecv", 6, &world::send_recv),
        ];
        for (name, form) in named_forms() {
            let name = format!("comm:{name}").leak();
            let body = Box::leak(Box::new(move |lua: &Lua| call_method(lua, &form)));
            methods.push(Function::retryable(name, 1 + form.arity(), body));
        }
        for &kind in Kind::UNEVEN {
            let name = format!("comm:{}", kind.name()).leak();
            let body = Box::leak(Box::new(move |lua: &Lua| uneven::call_method(lua, kind)));
            methods.push(Function::once(name, 1 + uneven::arity(kind), body));
        }
        methods
    });
    &METHODS
}

/// Every collective, under each of its names.
fn named_forms() -> impl Iterator<Item = (&'static str, Form)> {
    let named = Kind::COLLECTIVES.iter().map(|&kind| (kind.name(), kind));
    named
        .chain(ALIASES.iter().copied())
        .map(|(name, kind)| (name, Form::of(kind)))
}

#[inline]
fn call_function(lua: &Lua, form: &Form) -> Result<Replies> {
    lists::call(lua, &Arguments::find(lua, form, 1), None)
}

#[inline]
fn call_method(lua: &Lua, form: &Form) -> Result<Replies> {
    let comm = self_communicator(lua)?;
    let arguments = Arguments::find(lua, form, 2);
    comm.check_open()?;
    if comm.ranks().takes_lists {
        lists::call(lua, &arguments, Some(comm))
    } else {
        world::call(lua, &arguments, &comm)
    }
}
