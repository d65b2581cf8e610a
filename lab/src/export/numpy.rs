//! NumPy's `.npz`: a ZIP archive with a `.npy` file for each array.

use std::io::{self, BufWriter, Seek, Write};
use std::iter::repeat;

use hotseat_cache_policies::trace::{Phase, Trace};
use npyz::{AutoSerialize, TypeWrite, WriteOptions, WriterBuilder};
use zip::write::{SimpleFileOptions, ZipWriter};

/// Stands for an expert that a layer did not choose, and for a token whose id is unknown.
const ABSENT: i32 = -1;

/// Writes a trace as an `.npz` file for `numpy.load`. A row is one token, of a prompt or of a reply.
///
/// | Array | Type | Shape | Holds |
/// |---|---|---|---|
/// | `experts` | `int32` | rows, layers, k | The chosen experts, padded with −1. k is the most that any layer chose. |
/// | `weights` | `float32` | rows, layers, k | Their weights, padded with 0. It is left out if the trace has none. |
/// | `tokens` | `int64` | rows | The token's id, or −1 if that is unknown. |
/// | `request` | `uint32` | rows | The request that the token belongs to. |
/// | `decode` | `bool` | rows | Whether the token was decoded, and not part of a prompt. |
/// | `draft` | `bool` | rows | Whether the token was a draft. It is left out if the trace has no drafts. |
/// | `kept` | `bool` | rows | Whether the token is part of the text, and no rejected draft. It comes with `draft`. |
/// | `expert_bytes` | `uint64` | layers | The size of one expert. |
pub fn numpy(trace: &Trace, out: impl Write + Seek) -> io::Result<()> {
    let shape = &trace.header().shape;
    let rows = trace.rows().len();
    let layers = shape.layers();
    let k = trace.rows().flat_map(|row| row.experts()).map(|chosen| chosen.len()).max().unwrap_or(0);
    let mut archive = ZipWriter::new(out);

    let experts = trace.rows().flat_map(|row| row.experts());
    let experts = experts.flat_map(|chosen| chosen.iter().map(|&id| i32::from(id)).chain(repeat(ABSENT)).take(k));
    add_array(&mut archive, "experts", &[rows, layers, k], experts)?;
    if trace.has_weights() {
        let weights = trace.rows().flat_map(|row| row.weights());
        let weights = weights.flat_map(|weights| weights.chain(repeat(0.0)).take(k));
        add_array(&mut archive, "weights", &[rows, layers, k], weights)?;
    }
    let tokens = trace.rows().map(|row| row.token.map_or(i64::from(ABSENT), i64::from));
    add_array(&mut archive, "tokens", &[rows], tokens)?;
    add_array(&mut archive, "request", &[rows], trace.rows().map(|row| row.request))?;
    add_array(&mut archive, "decode", &[rows], trace.rows().map(|row| row.phase == Phase::Decode))?;
    if trace.rows().any(|row| row.verdict.is_draft()) {
        add_array(&mut archive, "draft", &[rows], trace.rows().map(|row| row.verdict.is_draft()))?;
        add_array(&mut archive, "kept", &[rows], trace.rows().map(|row| row.verdict.is_kept()))?;
    }
    add_array(&mut archive, "expert_bytes", &[layers], shape.expert_bytes.iter().copied())?;
    archive.finish()?;
    Ok(())
}

/// Adds `NAME.npy`. `values` come with the last dimension varying fastest.
fn add_array<T: AutoSerialize>(
    archive: &mut ZipWriter<impl Write + Seek>,
    name: &str,
    shape: &[usize],
    values: impl Iterator<Item = T>,
) -> io::Result<()> {
    archive.start_file(format!("{name}.npy"), SimpleFileOptions::default().large_file(true))?;
    let mut out = BufWriter::new(archive);
    out.write_all(&header::<T>(shape)?)?;
    let writer = T::writer(&T::default_dtype()).map_err(io::Error::other)?;
    for value in values {
        writer.write_one(&mut out, &value)?;
    }
    out.flush()
}

/// The start of a `.npy` file. npyz ends a shape as in `(6, 1, )`, which NumPy reads but candle does not, so the last
/// space is moved behind the bracket.
fn header<T: AutoSerialize>(shape: &[usize]) -> io::Result<Vec<u8>> {
    let shape: Vec<u64> = shape.iter().map(|&len| len as u64).collect();
    let options = WriteOptions::<T>::new().default_dtype().shape(&shape);
    let mut header = options.writer(Vec::new()).write_header_only()?;
    if let Some(space) = header.windows(2).rposition(|pair| pair == b" )") {
        header.swap(space, space + 1);
    }
    Ok(header)
}
