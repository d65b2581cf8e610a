//! When each access's expert is next used.

use std::collections::HashMap;

use crate::trace::{Phase, Trace};

const NEVER: u16 = 0;
const FAR: u16 = u16::MAX;

/// Two bytes an access; the few gaps that need more stand aside.
pub(super) struct Future {
    gaps: Vec<u16>,
    far: HashMap<usize, u32>,
}

impl Future {
    pub(super) fn of(trace: &Trace) -> Self {
        let shape = &trace.header().shape;
        let mut future = Self { gaps: vec![NEVER; trace.accesses().len()], far: HashMap::new() };
        // Steps are numbered from the end, from 1.
        let mut seen = vec![0u32; shape.layers() * shape.experts];
        for (step, row) in (1..).zip(trace.rows().rev().filter(|row| row.phase == Phase::Decode)) {
            for (place, seen) in row.places().zip(seen.chunks_mut(shape.experts)) {
                for access in place {
                    let next = std::mem::replace(&mut seen[usize::from(trace.accesses()[access])], step);
                    let gap = if next == 0 { NEVER } else { u16::try_from(step - next).unwrap_or(FAR) };
                    if gap == FAR {
                        future.far.insert(access, step - next);
                    }
                    future.gaps[access] = gap;
                }
            }
        }
        future
    }

    pub(super) fn steps_to_next_use(&self, access: usize) -> u32 {
        match self.gaps[access] {
            NEVER => u32::MAX,
            FAR => self.far[&access],
            gap => gap.into(),
        }
    }
}
