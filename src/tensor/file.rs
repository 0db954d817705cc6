//! Tensors in safetensors files. Data moves through one small buffer, so neither direction holds a second copy.

mod header;
mod replacement;

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::path::Path;

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::Tensor;
use replacement::Replacement;

/// Large enough to hide the cost of one copy to or from a GPU.
const CHUNK_BYTES: usize = 4 << 20;

/// Writes `tensors` to `path`. Whatever happens, `path` holds either its old contents or all of the new ones.
pub fn save(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let failed = |cause| io_error("write", path, cause);
    // Widest type first: every tensor is then aligned for a reader that maps the file.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name));
    let header = header::encode(&tensors)?;

    let replacement = Replacement::begin(path).map_err(failed)?;
    let mut writer = BufWriter::new(replacement.file());
    writer.write_all(&header).map_err(failed)?;
    let mut buffer = Vec::new();
    for (_, tensor) in tensors {
        for chunk in chunks(tensor) {
            buffer.resize(chunk.len(), 0);
            tensor.read_bytes(chunk.start, &mut buffer)?;
            writer.write_all(&buffer).map_err(failed)?;
        }
    }
    writer.into_inner().map_err(|error| failed(error.into_error()))?;
    replacement.commit().map_err(failed)
}

/// Reads every tensor of `path` onto `device`. The whole header is checked before the first tensor is allocated.
pub fn load(path: &Path, device: Device) -> Result<Vec<(String, Tensor)>> {
    let failed = |cause| io_error("read", path, cause);
    // Asked before opening, since opening a pipe waits for a writer.
    require_regular(&fs::metadata(path).map_err(failed)?).map_err(failed)?;
    let file = File::open(path).map_err(failed)?;
    let file_bytes = file.metadata().map_err(failed)?.len();
    let mut reader = BufReader::new(file);
    let entries = header::decode(&mut reader, file_bytes).map_err(failed)?;

    let mut tensors = Vec::with_capacity(entries.len());
    let mut buffer = Vec::new();
    for entry in entries {
        let tensor = Tensor::empty(entry.shape, entry.dtype, device)?;
        for chunk in chunks(&tensor) {
            buffer.resize(chunk.len(), 0);
            reader.read_exact(&mut buffer).map_err(failed)?;
            tensor.write_bytes(chunk.start, &buffer)?;
        }
        tensors.push((entry.name, tensor));
    }
    Ok(tensors)
}

fn chunks(tensor: &Tensor) -> impl Iterator<Item = Range<usize>> {
    let bytes = tensor.byte_len();
    (0..bytes).step_by(CHUNK_BYTES).map(move |start| start..bytes.min(start + CHUNK_BYTES))
}

fn require_regular(metadata: &fs::Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a directory")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn io_error(verb: &str, path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {verb} '{}': {cause}", path.display()))
}
