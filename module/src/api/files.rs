//! Checkpoints.

use nccl_core::error::Result;
use nccl_core::tensor::file;

use super::arguments::{TensorOptions, path};
use super::foreign::tensor_argument;
use crate::glue::{Function, Lua, Replies, Reply, Type};
use crate::reply;

pub const MODULE: &[Function] = &[Function::new("nccl.save", 2, save), Function::new("nccl.load", 2, load)];

fn save(lua: &Lua) -> Result<Replies> {
    let (path, mut tensors) = (path(lua.arg(1), "path")?, Vec::new());
    lua.arg(2).expect(Type::Table, "tensors", "a table of tensors by name")?.each(|key, value| {
        let name = key.text("a tensor's name")?;
        tensors.push((name.to_owned(), tensor_argument(value, format_args!("tensors['{name}']"))?));
        Ok(())
    })?;
    file::save(&path, &tensors).and(reply![])
}

fn load(lua: &Lua) -> Result<Replies> {
    let path = path(lua.arg(1), "path")?;
    let (_, device) = TensorOptions::read(lua.arg(2), &["device"])?.placement(lua)?;
    reply![Reply::Map(file::load(&path, device)?.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())]
}
