//! The start of a safetensors file: a little-endian u64, then that many bytes of JSON that describe the tensors.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};

use safetensors::tensor::{Dtype, Metadata, SafeTensorError, TensorInfo};
use serde_json::value::RawValue;

use crate::device::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::{Shape, Tensor};

const LENGTH_BYTES: usize = size_of::<u64>();
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// An honest description of a tensor is about a hundredth of this. Parsing a longer one could take a lot of memory.
const MAX_ENTRY_BYTES: usize = 16 << 10;
/// The one key of a header that is not a tensor's name.
const METADATA_KEY: &str = "__metadata__";

/// One tensor of a file.
pub struct Entry {
    pub name: String,
    pub shape: Shape,
    pub dtype: DType,
}

/// The bytes that precede the data of `tensors`, stored in this order.
pub fn encode(tensors: &[&(String, Tensor)]) -> Result<Vec<u8>> {
    let refused = |message: String| Error::new(ErrorKind::InvalidArgument, message);
    let mut names = HashSet::new();
    let mut infos = Vec::with_capacity(tensors.len());
    let mut end = 0;
    for (name, tensor) in tensors {
        if name == METADATA_KEY {
            return Err(refused(format!("the name '{name}' is reserved by the safetensors format")));
        }
        if !names.insert(name) {
            return Err(refused(format!("two tensors are named '{name}'")));
        }
        let data_offsets = (end, end + tensor.byte_len());
        end = data_offsets.1;
        let shape = tensor.shape().dims().to_vec();
        infos.push((name.clone(), TensorInfo { dtype: stored_as(tensor.dtype()), shape, data_offsets }));
    }
    let mut json = Metadata::new(None, infos)
        .and_then(|metadata| Ok(serde_json::to_vec(&metadata)?))
        .map_err(|cause| refused(format!("the tensors do not fit the safetensors format: {cause}")))?;
    // Padding aligns the data that follows.
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    let length = json.len() as u64;
    if length > MAX_HEADER_BYTES {
        return Err(refused(format!("the names need a header of {length} bytes but the limit is {MAX_HEADER_BYTES}")));
    }
    Ok([&length.to_le_bytes()[..], &json].concat())
}

/// Reads the header of a file of `file_bytes`, and leaves `reader` at the data. The entries are in the order of
/// their data, which they cover exactly.
pub fn decode(reader: &mut impl Read, file_bytes: u64) -> io::Result<Vec<Entry>> {
    let length = read_length(reader, file_bytes)?;
    // Entry by entry, so that an error can name its tensor, and as a stream, so that a false length allocates nothing.
    let mut fields: BTreeMap<String, Box<RawValue>> =
        serde_json::from_reader(reader.take(length)).map_err(|cause| match cause.is_io() {
            true => cause.into(),
            false => invalid(format!("its header is not a JSON object: {cause}")),
        })?;
    fields.remove(METADATA_KEY);
    let mut described =
        fields.into_iter().map(|(name, json)| parse_entry(name, json.get())).collect::<io::Result<Vec<_>>>()?;
    described.sort_by_key(|(_, info)| info.data_offsets);
    let (entries, infos): (Vec<_>, Vec<_>) = described.into_iter().unzip();

    let named = entries.iter().map(|entry| entry.name.clone()).zip(infos).collect();
    let metadata = Metadata::new(None, named).map_err(|cause| match cause {
        SafeTensorError::InvalidOffset(name) => {
            invalid(format!("the data of tensor '{name}' does not start where the data before it ends"))
        }
        cause => invalid(cause.to_string()),
    })?;
    let (promised, present) = (metadata.data_len() as u64, file_bytes - LENGTH_BYTES as u64 - length);
    if promised != present {
        let verdict = if promised > present { "cut off" } else { "too long" };
        return Err(invalid(format!(
            "it is {verdict}: its header lists {promised} bytes of data but {present} follow"
        )));
    }
    Ok(entries)
}

fn read_length(reader: &mut impl Read, file_bytes: u64) -> io::Result<u64> {
    let Some(rest) = file_bytes.checked_sub(LENGTH_BYTES as u64) else {
        return Err(invalid(format!("it is cut off: {file_bytes} bytes are too few for a safetensors file")));
    };
    let mut length = [0; LENGTH_BYTES];
    reader.read_exact(&mut length)?;
    match u64::from_le_bytes(length) {
        length if length > MAX_HEADER_BYTES => Err(invalid(format!(
            "it is not a safetensors file: its header claims {length} bytes but the limit is {MAX_HEADER_BYTES}"
        ))),
        length if length > rest => {
            Err(invalid(format!("it is cut off: its header claims {length} bytes but {rest} follow")))
        }
        length => Ok(length),
    }
}

fn parse_entry(name: String, json: &str) -> io::Result<(Entry, TensorInfo)> {
    let bad = |problem: String| invalid(format!("tensor '{name}' {problem}"));
    if json.len() > MAX_ENTRY_BYTES {
        return Err(bad(format!("has a description of {} bytes but the limit is {MAX_ENTRY_BYTES}", json.len())));
    }
    let info: TensorInfo = serde_json::from_str(json).map_err(|cause| bad(format!("is badly described: {cause}")))?;
    let Some(dtype) = DType::ALL.into_iter().find(|&dtype| stored_as(dtype) == info.dtype) else {
        let supported = DType::ALL.map(|dtype| stored_as(dtype).to_string()).join(", ");
        return Err(bad(format!("has the unsupported type {}: expected one of {supported}", info.dtype)));
    };
    let shape = Shape::new(&info.shape).map_err(|cause| bad(format!("has an unusable shape: {cause}")))?;
    let (start, end) = info.data_offsets;
    let needed = info.shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    if needed.is_none() || needed != end.checked_sub(start) {
        let (shape, dtype) = (&info.shape, dtype.name());
        return Err(bad(format!("is {dtype} of shape {shape:?}, which does not match its bytes {start} to {end}")));
    }
    Ok((Entry { name, shape, dtype }, info))
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
