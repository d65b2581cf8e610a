//! What a trace says of a run's RAM cache.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Geometry, ModelShape, PolicyChoice};

/// The [RAM cache](crate::RamCache) of a run that read experts from disk.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RamSetup {
    /// As [`ModelShape::pools`]. A layer has a number if its experts were on disk, even if its pool got no slots.
    pub pools: Vec<Option<usize>>,
    /// The least budget that gives the run's slots.
    pub bytes: u64,
    /// The policy.
    pub policy: String,
    /// The profile that the policy was given.
    pub profile: Option<Arc<[u64]>>,
}

impl RamSetup {
    /// Describes a cache that was laid out from a budget in bytes.
    pub fn new(geometry: &Geometry, policy: &PolicyChoice) -> Self {
        Self {
            pools: geometry.shape().pools.clone(),
            bytes: geometry.least_budget(),
            policy: policy.to_string(),
            profile: policy.profile().map(Into::into),
        }
    }
}

/// The header's field `ram`.
#[derive(Serialize, Deserialize)]
pub(super) struct RamField {
    pools: Vec<Option<usize>>,
    bytes: u64,
    policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Vec<u64>>,
}

impl From<&RamSetup> for RamField {
    fn from(setup: &RamSetup) -> Self {
        Self {
            pools: setup.pools.clone(),
            bytes: setup.bytes,
            policy: setup.policy.clone(),
            profile: setup.profile.as_deref().map(<[_]>::to_vec),
        }
    }
}

impl RamField {
    pub(super) fn into_setup(mut self, shape: &ModelShape) -> Result<RamSetup, String> {
        if self.pools.len() != shape.layers() {
            return Err(format!("the `pools` of `ram` need one entry for each of the {} layers", shape.layers()));
        }
        for (pool, &bytes) in self.pools.iter_mut().zip(&shape.expert_bytes) {
            if bytes == 0 {
                *pool = None;
            }
        }
        Ok(RamSetup {
            pools: self.pools,
            bytes: self.bytes,
            policy: self.policy,
            profile: self.profile.map(Into::into),
        })
    }
}
