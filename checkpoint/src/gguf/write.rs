//! Just enough of a writer for quantised weights, whose data is streamed after the header.

use hotseat_backend_api::DType;

use super::{MAGIC, number_of};

/// Where a file names no other, the data and each tensor in it start at a multiple of this.
pub(crate) const ALIGNMENT: usize = 32;

/// The header, padded, for tensors that will follow in this order, each padded too.
pub(crate) fn header(integers: &[(&str, u32)], tensors: &[(&str, &[usize], DType)]) -> Vec<u8> {
    const VERSION: u32 = 3;
    const U32_KIND: u32 = 4;
    let size = |value: usize| (value as u64).to_le_bytes();
    let string = |text: &str| [&size(text.len())[..], text.as_bytes()].concat();

    let mut out = [&MAGIC[..], &VERSION.to_le_bytes(), &size(tensors.len()), &size(integers.len())].concat();
    for (key, value) in integers {
        out.extend([string(key), [U32_KIND, *value].map(u32::to_le_bytes).concat()].concat());
    }
    let mut offset = 0;
    for &(name, shape, dtype) in tensors {
        out.extend(string(name));
        out.extend((shape.len() as u32).to_le_bytes());
        out.extend(shape.iter().rev().flat_map(|&len| size(len)));
        out.extend(number_of(dtype).to_le_bytes());
        out.extend(size(offset));
        offset += dtype.row_bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out
}
