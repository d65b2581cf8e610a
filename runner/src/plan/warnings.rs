//! What will work, but probably not as the user meant.

use hotseat_backend_api::DeviceKind;

use super::layout::Layout;
use super::placement::{Cut, HOST};
use super::{Planner, mib};

/// Policies that evict each expert just before its next use, if a token's do not all fit.
pub(super) const RECENCY_POLICIES: [&str; 6] = ["lru", "slru", "fifo", "s3-fifo", "arc", "sieve"];

impl Planner<'_> {
    pub(super) fn warnings(&self, layout: &Layout) -> Vec<String> {
        let (context, trained) = (self.context, self.outline.trained_context);
        let wants_gpu = self.options.device.is_none() && self.options.gpu_layers.is_some_and(|layers| layers > 0);
        let warnings = [
            (context > trained)
                .then(|| format!("the context of {context} is beyond the {trained} that the model was trained on")),
            (self.devices.len() == 1 && wants_gpu)
                .then(|| "-ngl has no effect, since there is no GPU; see `hotseat devices`".into()),
            self.dense_on_host(layout),
            self.beyond_ram(layout).or_else(|| self.context_beyond_ram(layout)),
            self.beyond_locking(layout),
            self.not_widened(layout),
            self.value_type_unused(layout),
        ];
        let of_gpus = (1..self.devices.len()).flat_map(|gpu| self.of_gpu(gpu, layout));
        of_gpus
            .chain(warnings.into_iter().flatten())
            .chain(self.of_cache(layout))
            .chain(self.of_ram_cache(layout))
            .chain(self.overrides.warnings.clone())
            .collect()
    }

    fn of_gpu(&self, gpu: usize, layout: &Layout) -> impl Iterator<Item = String> {
        let (id, budget) = (&self.devices[gpu].info.id, self.budgets[gpu]);
        let declined =
            self.devices[gpu].declined.iter().filter(|&&layer| layout.placement.layers[layer].device == gpu).count();
        let warnings = [
            (self.devices[gpu].info.kind == DeviceKind::Simulated)
                .then(|| format!("{id} is simulated: it computes nothing, and its speeds follow from stated figures")),
            (declined > 0)
                .then(|| format!("{id} has no kernel for the experts of {declined} layers, so they stay on the CPU")),
            budget.is_assumed.then(|| {
                format!(
                    "{id} does not tell how much memory is free, so {} is assumed; name it with --vram-mib",
                    mib(budget.usable)
                )
            }),
        ];
        warnings.into_iter().flatten()
    }

    fn dense_on_host(&self, layout: &Layout) -> Option<String> {
        let left = layout.placement.layers.iter().filter(|place| place.device == HOST).count();
        let all = self.layout(Cut { gpu_layers: usize::MAX, cpu_expert_layers: usize::MAX }, 0, Default::default());
        let factor = self.decode_speed(&all) / self.decode_speed(layout);
        let remedy = match self.overflow(&all) {
            None if self.outline.experts > 0 => "use -ngl 99 -cmoe, or no placement options".into(),
            None => "leave out -ngl".into(),
            Some(gpu) => format!(
                "that needs {} on {}: lower -c, add -ctk q8_0 -ctv q8_0, or use a smaller file",
                mib(all.footprints[gpu].total()),
                self.devices[gpu].info.id
            ),
        };
        // Where most of a model fits, whole layers on the GPU can beat the advice, which leaves every expert on the CPU.
        (left > 0 && self.devices.len() > 1 && factor > 1.0).then(|| {
            format!("the dense weights of {left} layers are on the CPU. With all on the GPU, decoding is predicted to be {factor:.1} times as fast; {remedy}")
        })
    }

    fn of_cache(&self, layout: &Layout) -> Vec<String> {
        let (geometry, shape) = (&layout.geometry, layout.geometry.shape());
        let is_asked = self.wants_cache();
        let mut warnings = Vec::new();
        if is_asked && shape.total_bytes() == 0 {
            warnings.push("there is no cache, since no layer on the GPU has its experts on the CPU".into());
        }
        for pool in geometry.dropped().iter().filter(|_| is_asked || geometry.slots() > 0) {
            warnings.push(format!(
                "{} layers are not cached: their share is {} slots of {}, and a token uses {}; raise --moe-cache-mib",
                pool.layers.len(),
                pool.slots,
                mib(pool.slot_bytes),
                shape.top_k,
            ));
        }
        let policy =
            self.options.policy.as_ref().map(|policy| policy.name()).filter(|name| RECENCY_POLICIES.contains(name));
        if let Some(policy) = policy.filter(|_| (1..shape.token_bytes()).contains(&geometry.bytes())) {
            let factor = self.decode_speed(layout) / self.decode_speed_at(layout, 0.0);
            let on_gpu = self.devices[self.devices.len() - 1].info.kind != DeviceKind::Cpu;
            warnings.push(format!(
                "the cache of {} is below one token's {} of experts, so {policy} will hardly ever hit; use --cache-policy default{}, or --moe-cache-mib {} at least",
                mib(geometry.bytes()),
                mib(shape.token_bytes()),
                if on_gpu { format!(", which is predicted to be {factor:.1} times as fast") } else { String::new() },
                shape.token_bytes().div_ceil(1 << 20),
            ));
        }
        warnings
    }
}
