//! When each access's expert is next used.

use std::collections::HashMap;

use crate::trace::Trace;

/// The gap of an access whose expert is not used again.
const NEVER: u16 = 0;
/// Stands for a gap that does not fit two bytes.
const FAR: u16 = u16::MAX;

/// The gap after each access: the decoded tokens from the start of its step to the start of the next step that uses
/// its expert.
pub(super) struct Future {
    /// Parallel to [`Trace::accesses`].
    gaps: Vec<u16>,
    /// The gaps that `gaps` has as `FAR`, by access.
    far: HashMap<usize, u32>,
}

/// The earliest use of an expert that the walk back through the trace has met.
#[derive(Clone, Copy, Default)]
struct Use {
    /// The decoded tokens from the start of its step to the end of the trace; 0 if no use was met.
    tokens_left: u32,
    /// The gap after it; 0 if it is the last.
    gap: u32,
}

impl Future {
    pub(super) fn of(trace: &Trace) -> Self {
        let shape = &trace.header().shape;
        let mut future = Self { gaps: vec![NEVER; trace.accesses().len()], far: HashMap::new() };
        let mut earliest = vec![Use::default(); shape.layers() * shape.experts];
        let mut tokens_left = 0;
        for rows in trace.decode_steps().rev() {
            tokens_left += rows.len() as u32;
            for row in rows {
                for (place, earliest) in trace.row(row).places().zip(earliest.chunks_mut(shape.experts)) {
                    for access in place {
                        let gap = earliest[usize::from(trace.accesses()[access])].move_back_to(tokens_left);
                        future.set(access, gap);
                    }
                }
            }
        }
        future
    }

    fn set(&mut self, access: usize, gap: u32) {
        self.gaps[access] = u16::try_from(gap).unwrap_or(FAR);
        if self.gaps[access] == FAR {
            self.far.insert(access, gap);
        }
    }

    /// The gap after an access, or `u32::MAX` if its expert is not used again.
    pub(super) fn tokens_to_next_use(&self, access: usize) -> u32 {
        match self.gaps[access] {
            NEVER => u32::MAX,
            FAR => self.far[&access],
            gap => gap.into(),
        }
    }
}

impl Use {
    /// Meets a use in the step that starts `tokens_left` before the end, and returns the gap after it. Tokens of one
    /// step that share the expert get the same gap.
    fn move_back_to(&mut self, tokens_left: u32) -> u32 {
        if self.tokens_left != 0 && self.tokens_left != tokens_left {
            self.gap = tokens_left - self.tokens_left;
        }
        self.tokens_left = tokens_left;
        self.gap
    }
}
