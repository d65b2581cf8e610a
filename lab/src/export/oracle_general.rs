//! libCacheSim's `oracleGeneral`: a record for each access, which also says when its object is next used.

use std::io::{self, Write};
use std::num::NonZeroU32;

use hotseat_cache_policies::trace::{Phase, Trace};

/// One use of an expert by a decoded token.
struct Access {
    /// The token's place among the decoded tokens, from 0.
    time: u32,
    layer: usize,
    /// The expert's place among all experts, layer by layer.
    key: usize,
}

/// Writes the accesses of a trace's decoded tokens for libCacheSim, as little-endian records of 24 bytes.
///
/// | Field | Type | Holds |
/// |---|---|---|
/// | time | `u32` | The token's place among the decoded tokens, from 0. |
/// | object | `u64` | The layer × the experts in a layer + the expert. |
/// | size | `u32` | The expert's bytes. |
/// | next access | `i64` | The number of that object's next record, counted from 1, or −1 if there is none. |
///
/// It fails with [`io::ErrorKind::InvalidInput`] for an expert of 4 GiB or more, or 2³² accesses or more.
pub fn oracle_general(trace: &Trace, mut out: impl Write) -> io::Result<()> {
    let expert_bytes = &trace.header().shape.expert_bytes;
    for (access, next) in accesses(trace).zip(next_accesses(trace)?) {
        let size = to_u32(expert_bytes[access.layer], "an expert's size in bytes")?;
        let next = next.map_or(-1, |number| i64::from(number.get()));
        out.write_all(&access.time.to_le_bytes())?;
        out.write_all(&(access.key as u64).to_le_bytes())?;
        out.write_all(&size.to_le_bytes())?;
        out.write_all(&next.to_le_bytes())?;
    }
    Ok(())
}

fn accesses(trace: &Trace) -> impl Iterator<Item = Access> {
    let experts = trace.header().shape.experts;
    let decoded = trace.rows().filter(|row| row.phase == Phase::Decode);
    (0..).zip(decoded).flat_map(move |(time, row)| {
        row.experts().enumerate().flat_map(move |(layer, chosen)| {
            chosen.iter().map(move |&expert| Access { time, layer, key: layer * experts + usize::from(expert) })
        })
    })
}

/// For each access, the number of the next access to the same expert, counted from 1. Four bytes each keep this no
/// larger than the trace.
fn next_accesses(trace: &Trace) -> io::Result<Vec<Option<NonZeroU32>>> {
    let shape = &trace.header().shape;
    let mut next_accesses = Vec::new();
    // For each expert, the index of its latest access so far.
    let mut latest: Vec<Option<usize>> = vec![None; shape.layers() * shape.experts];
    for (index, access) in accesses(trace).enumerate() {
        next_accesses.push(None);
        if let Some(earlier) = latest[access.key] {
            next_accesses[earlier] = NonZeroU32::new(to_u32(index as u64 + 1, "the number of accesses")?);
        }
        latest[access.key] = Some(index);
    }
    Ok(next_accesses)
}

fn to_u32(value: u64, what: &str) -> io::Result<u32> {
    u32::try_from(value).map_err(|_| {
        let problem = format!("{what} may be at most {} in this format, but is {value}; export to .npz", u32::MAX);
        io::Error::new(io::ErrorKind::InvalidInput, problem)
    })
}
