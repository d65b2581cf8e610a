//! Caches that follow the live one's traffic under other policies, and move nothing.

use hotseat_cache_policies::{Allowance, Cache, Counts, Input, PolicyChoice};

use crate::{Plan, Result};

pub(crate) struct Shadows(Vec<(PolicyChoice, Cache)>);

impl Shadows {
    pub(crate) fn new(policies: &[PolicyChoice], plan: &Plan) -> Result<Self> {
        let shadow = |policy: &PolicyChoice| {
            policy.check_without(Input::Future)?;
            let mut cache = Cache::new(plan.cache().clone(), policy)?;
            cache.set_on_miss(plan.on_miss());
            Ok((policy.clone(), cache))
        };
        policies.iter().map(shadow).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn under(&mut self, allowance: Allowance) -> impl Iterator<Item = &mut Cache> {
        self.0.iter_mut().map(move |(_, cache)| {
            cache.set_allowance(allowance);
            cache
        })
    }

    pub(crate) fn reset(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|(policy, cache)| Ok(cache.reset(policy)?))
    }

    pub(crate) fn clear_counts(&mut self) {
        self.0.iter_mut().for_each(|(_, cache)| cache.clear_counts());
    }

    pub(crate) fn counts(&self) -> impl Iterator<Item = (&PolicyChoice, Counts)> {
        self.0.iter().map(|(policy, cache)| (policy, cache.counts()))
    }
}
