//! The cases for what only some model families need. A back end may decline each: by not claiming an
//! [extension](crate::Extensions), through [`supports`](crate::Backend::supports), or with [`Error::Unsupported`].

mod caches;
mod channel_decay;
mod hadamard;
mod indexer;
mod light;
mod streams;
mod weights;

use super::{Failure, Outcome, Rig};
use crate::{Error, Extensions, Op};

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) run: fn(&mut Rig) -> Outcome,
}

pub(super) const CASES: &[Case] = &[
    Case { name: "weight types", run: weights::types },
    Case { name: "scaled experts", run: weights::scaled_experts },
    Case { name: "activations", run: light::activations },
    Case { name: "soft cap", run: light::soft_cap },
    Case { name: "norm and add", run: light::norm_add },
    Case { name: "long convolution", run: light::long_convolution },
    Case { name: "gate streams", run: streams::gate },
    Case { name: "weigh streams", run: streams::weigh },
    Case { name: "write streams", run: streams::write },
    Case { name: "gate by match", run: streams::gate_by_match },
    Case { name: "channel decay", run: channel_decay::delta_rule },
    Case { name: "compact caches", run: caches::compact },
    Case { name: "hadamard", run: hadamard::transform },
    Case { name: "sparse attention", run: caches::sparse },
    Case { name: "pool keys", run: indexer::pool_keys },
    Case { name: "choose pools", run: indexer::choose_pools },
];

impl Rig<'_> {
    fn declined(&self, what: &str) -> Error {
        self.backend.device().unsupported(what)
    }

    fn require_extension(&self, what: &str, is_claimed: fn(Extensions) -> bool) -> Outcome {
        if is_claimed(self.backend.device().extensions) { Ok(()) } else { Err(self.declined(what).into()) }
    }

    /// Queues an operation that the back end may decline.
    fn offer(&mut self, case: &str, op: Op) -> Result<(), Failure> {
        if !self.backend.supports(&op) {
            return Err(self.declined(case).into());
        }
        Ok(self.backend.enqueue(&op)?)
    }
}
