//! What an adapter offers beyond the baseline. Every kernel also has a way to do without.

use hotseat_backend_api::{DType, Error, Result};

use crate::vulkan;

const VARIABLE: &str = "HOTSEAT_WGPU_FEATURES";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// Sums across a workgroup take fewer trips through its memory.
    pub(crate) subgroups: bool,
    /// What is stored as halves is read, and shared, as halves. No arithmetic is done in them.
    pub(crate) f16: bool,
    /// Quantised weights meet activations that are rounded to 8 bits, four in an instruction.
    pub(crate) int8: bool,
}

impl Features {
    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let has = |feature| adapter.features().contains(feature);
        Self {
            subgroups: has(wgpu::Features::SUBGROUP),
            f16: has(wgpu::Features::SHADER_F16),
            int8: vulkan::has_packed_dot(adapter),
        }
    }

    /// Whether products with these weights are taken in integers.
    pub(crate) fn packs(self, dtype: DType) -> bool {
        self.int8 && !dtype.is_float()
    }

    fn by_name(&mut self) -> [(&'static str, &mut bool); 3] {
        [("subgroups", &mut self.subgroups), ("f16", &mut self.f16), ("int8", &mut self.int8)]
    }

    /// Only those that `HOTSEAT_WGPU_FEATURES` lists, if it is set.
    pub(crate) fn narrowed_by_environment(mut self) -> Result<Self> {
        let Ok(list) = std::env::var(VARIABLE) else { return Ok(self) };
        let wanted: Vec<&str> = list.split(',').map(str::trim).filter(|name| !["", "none"].contains(name)).collect();
        if let Some(name) = wanted.iter().find(|name| !self.names().contains(name)) {
            return Err(Error::Invalid(format!(
                "{VARIABLE} names `{name}`, but the adapter offers [{}]",
                self.names().join(", ")
            )));
        }
        self.by_name().into_iter().for_each(|(name, used)| *used = wanted.contains(&name));
        Ok(self)
    }

    pub(crate) fn names(mut self) -> Vec<&'static str> {
        self.by_name().into_iter().filter(|(_, used)| **used).map(|(name, _)| name).collect()
    }

    pub(crate) fn required(self) -> wgpu::Features {
        let mut required = wgpu::Features::IMMEDIATES;
        required.set(wgpu::Features::SUBGROUP, self.subgroups);
        required.set(wgpu::Features::SHADER_F16, self.f16);
        required
    }
}
