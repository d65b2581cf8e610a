//! libCacheSim's `oracleGeneral`: a record for each access, which also says when its object is next used.

use std::collections::HashSet;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::ops::Range;

use hotseat_cache_policies::trace::Trace;

/// One use of an expert in a decode step.
struct Access {
    /// The step's place among the decode steps, from 0.
    time: u32,
    layer: usize,
    /// The expert's place among all experts, layer by layer.
    key: usize,
}

/// Writes the accesses of a trace's decode steps for libCacheSim, as little-endian records of 24 bytes.
///
/// | Field | Type | Holds |
/// |---|---|---|
/// | time | `u32` | The step's place among the decode steps, from 0. |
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
    (0..).zip(trace.decode_steps()).flat_map(|(time, rows)| accesses_of_step(trace, time, rows))
}

/// Layer by layer. An expert that several of the step's tokens chose is one access, in the place of the first.
fn accesses_of_step(trace: &Trace, time: u32, rows: Range<usize>) -> Vec<Access> {
    let experts = trace.header().shape.experts;
    let is_joint = rows.len() > 1;
    let mut seen = HashSet::new();
    let mut accesses = Vec::new();
    for row in rows {
        for (layer, chosen) in trace.row(row).experts().enumerate() {
            for &expert in chosen {
                let key = layer * experts + usize::from(expert);
                // One token's experts are distinct already.
                if !is_joint || seen.insert(key) {
                    accesses.push(Access { time, layer, key });
                }
            }
        }
    }
    accesses.sort_by_key(|access| access.layer);
    accesses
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_joint_step_has_one_record_for_each_distinct_expert() {
        let lines = [
            r#"{"format":"hotseat-trace","version":1,"layers":2,"experts":10,"top_k":2,"expert_bytes":[8,8]}"#,
            r#"{"request":0,"phase":"decode","requests":[0,1],"experts":[[[4,1],[7,0]],[[1,9],[7,2]]]}"#,
            r#"{"request":0,"phase":"decode","experts":[[[9,3],[0,5]]]}"#,
        ];
        let trace = Trace::read((lines.join("\n") + "\n").as_bytes()).unwrap();
        let records: Vec<_> = accesses(&trace).map(|access| (access.time, access.key)).collect();
        assert_eq!(records, [(0, 4), (0, 1), (0, 9), (0, 17), (0, 10), (0, 12), (1, 9), (1, 3), (1, 10), (1, 15)]);
    }
}
