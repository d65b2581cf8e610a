//! A layout's speed. Experts that may be cached go by the clock that `compare` uses, over an assumed hit rate.

use hotseat_cache_policies::OnMiss;
use hotseat_cache_policies::timing::{Machine, Workload};

use super::Planner;
use super::cost::Cost;
use super::layout::Layout;
use super::outline::{LayerOutline, Part};
use super::placement::{HOST, Place};
use crate::offload::HAND_OVER_SECONDS_PER_BYTE;

/// The tokens that a decode step is taken to follow, unless the options say.
const USUAL_DEPTH: usize = 256;
/// What computing a layer's routed experts counts as, in small operations.
const EXPERT_OPERATIONS: usize = 4;
/// Attention multiplies floats: one product is as much work as this many bytes of `Q4_K` meeting a token.
const ATTENTION_WORK: f64 = 2.0;
/// The share of its misses that a policy is taken to upload, where the allowance has room for them.
const UPLOADED_SHARE: f64 = 0.5;

impl Layout {
    /// A cache is taken to hit the square root of the share of experts that it holds.
    pub(super) fn hit_rate(&self) -> f64 {
        Workload::assumed_for(&self.geometry).hit_rate
    }
}

impl Planner<'_> {
    /// The tokens before a decode step.
    pub(super) fn decode_depth(&self) -> usize {
        self.options.depth.unwrap_or(USUAL_DEPTH).min(self.context)
    }

    /// The tokens before the middle one of a micro-batch.
    fn prefill_depth(&self) -> usize {
        self.options.depth.unwrap_or(0) + self.micro_batch / 2
    }

    /// What one of a part's loads costs a device.
    pub(super) fn cost(&self, layout: &Layout, part: Part, device: usize) -> Cost {
        let load = self.outline.load(part);
        if device == HOST {
            Cost::on_host(load, layout.holding.of(part).form(), &self.devices[HOST].by_type, &self.speeds[HOST])
        } else {
            Cost::on_gpu(load, &self.speeds[device])
        }
    }

    /// The seconds for a layer's dense part, and for reading its memory after `depth` tokens.
    pub(super) fn dense(&self, layout: &Layout, index: usize, device: usize, tokens: usize, depth: usize) -> f64 {
        let layer = &self.outline.layers[index];
        let memory = self.memory(index, device);
        let products = memory.multiply_adds(depth);
        let (speeds, operations) = (&self.speeds[device], layer.operations + EXPERT_OPERATIONS);
        let mixing = (memory.bytes_read(depth) as f64 / speeds.read)
            .max((tokens * products) as f64 * ATTENTION_WORK / speeds.batch);
        let weights = self.cost(layout, Part::Dense(index), device).seconds(tokens as f64);
        weights + mixing + operations as f64 * speeds.operation
    }

    /// The output, and the waits for it and between devices.
    pub(super) fn ends(&self, layout: &Layout) -> f64 {
        let mut route: Vec<usize> =
            layout.placement.layers.iter().map(|place| place.device).chain([layout.placement.output]).collect();
        route.dedup();
        self.cost(layout, Part::Output, layout.placement.output).seconds(1.0)
            + route.iter().map(|&device| self.speeds[device].round_trip).sum::<f64>()
    }

    /// The rates for the experts of a layer on a GPU.
    pub(super) fn machine(&self, layout: &Layout, gpu: usize, layer: usize) -> Machine {
        let on_cpu = self.cost(layout, Part::Experts(layer), HOST).seconds(1.0);
        self.speeds[gpu].beside_cpu(self.outline.layers[layer].expert.bytes as f64 / on_cpu)
    }

    /// The bytes that the cache is taken to upload in the background, as a share of the experts that a token uses.
    fn background_share(&self, layout: &Layout, hit_rate: f64) -> f64 {
        let cache = &layout.geometry;
        if cache.slots() == 0 {
            return 0.0;
        }
        let top_k = self.outline.top_k;
        let not_awaited = 1.0 - layout.on_miss.awaited(top_k) as f64 / top_k as f64;
        let wanted = UPLOADED_SHARE * (1.0 - hit_rate) * not_awaited;
        match self.options.uploads.allowance(&self.cache_machine(layout), cache) {
            Some(bytes) => wanted.min(bytes as f64 / cache.shape().token_bytes() as f64),
            None => wanted,
        }
    }

    pub(super) fn decode_speed(&self, layout: &Layout) -> f64 {
        self.decode_speed_at(layout, layout.hit_rate())
    }

    pub(super) fn decode_speed_at(&self, layout: &Layout, hit_rate: f64) -> f64 {
        let top_k = self.outline.top_k;
        let background_share = self.background_share(layout, hit_rate);
        let mut seconds = self.ends(layout);
        for (index, &Place { device, experts }) in layout.placement.layers.iter().enumerate() {
            seconds += self.dense(layout, index, device, 1, self.decode_depth());
            let expert_bytes = self.outline.layers[index].expert.bytes as f64;
            let expert_seconds = self.cost(layout, Part::Experts(index), experts).seconds(1.0);
            let mut workload = Workload::new(1, top_k, expert_bytes, 0.0);
            let ram_hit_rate = layout.ram_hit_rate_of(index);
            if device == HOST && layout.is_on_disk(index) {
                let machine = self.with_disk(Machine::without_gpu(expert_bytes / expert_seconds, 0.0));
                seconds += machine.mean_seconds_from_disk(&workload, OnMiss::Cpu, ram_hit_rate);
                continue;
            }
            if device == experts || expert_bytes == 0.0 {
                seconds += top_k as f64 * expert_seconds;
                continue;
            }
            if layout.geometry.pool_of_layer(index).is_some() {
                workload.hit_rate = hit_rate;
                workload.upload_bytes = background_share * top_k as f64 * expert_bytes;
            }
            let machine = self.with_disk(self.machine(layout, device, index));
            seconds += machine.mean_seconds_from_disk(&workload, layout.on_miss, ram_hit_rate);
            seconds += self.speeds[device].round_trip;
        }
        seconds.recip()
    }

    /// For a prompt of one micro-batch.
    pub(super) fn prefill_speed(&self, layout: &Layout) -> f64 {
        let (tokens, count) = (self.micro_batch, self.outline.experts.max(1) as f64);
        let used = count * (1.0 - (1.0 - self.outline.top_k as f64 / count).powi(tokens as i32));
        let layer_time = |(index, (layer, &Place { device, experts })): (usize, (&LayerOutline, _))| {
            let tokens_each = (tokens * self.outline.top_k) as f64 / used.max(1.0);
            let on = |device| used * self.cost(layout, Part::Experts(index), device).seconds(tokens_each);
            // Only the last token's logits are wanted, so no other goes through the last layer's experts.
            let is_for_one_token = index + 1 == self.outline.layers.len() && self.outline.drafts.head.is_none();
            let needed = if is_for_one_token { self.outline.top_k as f64 } else { used };
            let experts = if is_for_one_token {
                self.outline.top_k as f64 * self.cost(layout, Part::Experts(index), experts).seconds(1.0)
            } else if device == experts || layer.expert.bytes == 0 {
                on(experts)
            } else {
                let speeds = &self.speeds[device];
                let stream = layout.streams[device];
                let on_link = used * layer.expert.bytes as f64 / speeds.contended_link;
                let streamed = if stream.is_some() { on_link.max(on(device)) } else { f64::INFINITY };
                // These are shares of the experts. Those that are cached or streamed early wait for nothing.
                let early = stream.map_or(0, |stream| stream.early_experts(tokens)) as f64 / count;
                let absent = (1.0 - layout.hit_rate().powi(2) - early).max(0.0);
                let for_absent = absent / (on(HOST).recip() + streamed.recip());
                // A step that streams hands the CPU only the tokens that have an expert there.
                let visits_on_cpu = self.outline.top_k as f64 * for_absent / on(HOST);
                let handed_over = if stream.is_some() { visits_on_cpu.min(1.0) } else { 1.0 };
                let activation_bytes = (tokens * self.outline.buffers.hidden * size_of::<f32>()) as f64;
                for_absent.max((1.0 - absent) * on(device))
                    + handed_over * activation_bytes * HAND_OVER_SECONDS_PER_BYTE
                    + speeds.round_trip
            };
            self.dense(layout, index, device, tokens, self.prefill_depth())
                + experts.max(self.prefill_reading(layout, index, needed))
        };
        tokens as f64
            / (self.outline.layers.iter().zip(&layout.placement.layers).enumerate().map(layer_time).sum::<f64>()
                + self.ends(layout))
    }
}
