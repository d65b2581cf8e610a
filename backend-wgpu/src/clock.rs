//! Timestamps at both ends of each compute pass, for a time line.

use std::ops::Range;
use std::time::{Duration, Instant};

use hotseat_backend_api::Result;

use crate::gpu::Gpu;

/// Between two waits. Any more go untimed.
const MOST_STAMPS: u32 = 1024;

pub(crate) struct Clock {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    used: u32,
    nanoseconds_per_tick: f64,
    pub(crate) spans: Vec<Range<Instant>>,
}

impl Clock {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: MOST_STAMPS };
        Ok(Self {
            queries: gpu.device.create_query_set(&descriptor),
            resolved: gpu
                .allocate(8 * MOST_STAMPS as usize, wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC)?,
            used: 0,
            nanoseconds_per_tick: gpu.timestamp_period().into(),
            spans: Vec::new(),
        })
    }

    pub(crate) fn stamp_pass(&mut self) -> Option<wgpu::ComputePassTimestampWrites<'_>> {
        let first = Some(self.used).filter(|&used| used < MOST_STAMPS)?;
        self.used += 2;
        Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        })
    }

    /// The size of the stamps that wait to be fetched.
    pub(crate) fn pending_bytes(&self) -> usize {
        8 * self.used as usize
    }

    pub(crate) fn fetch(&mut self, encoder: &mut wgpu::CommandEncoder, into: &wgpu::Buffer, offset: u64) {
        if self.used > 0 {
            encoder.resolve_query_set(&self.queries, 0..self.used, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, into, offset, self.pending_bytes() as u64);
        }
        self.used = 0;
    }

    /// Takes fetched stamps just after the wait for them, so that the last is now.
    pub(crate) fn settle(&mut self, bytes: &[u8]) {
        let (ticks, now): (Vec<u64>, _) = (bytemuck::pod_collect_to_vec(bytes), Instant::now());
        let time = |tick: u64| {
            let ago = ticks[ticks.len() - 1].saturating_sub(tick) as f64 * self.nanoseconds_per_tick;
            now.checked_sub(Duration::from_nanos(ago as u64)).unwrap_or(now)
        };
        self.spans.extend(ticks.as_chunks().0.iter().map(|&[start, end]| time(start)..time(end)));
    }
}
