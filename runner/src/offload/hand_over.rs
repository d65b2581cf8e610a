//! What crosses between a GPU and the CPU in one layer: the routing and the experts' input, and then the CPU's sum.
//!
//! A few tokens' input comes back in the same wait as their routing. A step that streams reads only the routing at
//! first, and afterwards only the rows of those tokens that have an expert on the CPU.

use hotseat_backend_api::op::{Add, Experts, Gather, ScatterAdd};
use hotseat_backend_api::{Op, View};

use super::Job;
use super::assign::InSlot;
use crate::Result;
use crate::device::Device;
use crate::tier::Feed;

/// Seconds for a byte of activations to reach the CPU's experts and come back as their sum. One thread copies it five
/// times on the way, so it costs far more than its two crossings of the link. This is an estimate, at 10 GB/s a copy.
pub(crate) const SECONDS_PER_BYTE: f64 = 0.5e-9;

/// What a layer's one wait brings to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fetch {
    /// The experts are where their layer is and nothing counts their use, so there is no wait.
    Nothing,
    Routing,
    RoutingAndInput,
}

impl Job {
    /// Starts the read that [`HandOver::finish_fetch`] ends. The router must have been queued.
    pub(crate) fn begin_fetch(&self, fetch: Fetch, device: &mut Device) -> Result<()> {
        let views: &[View] = match fetch {
            Fetch::Nothing => return Ok(()),
            Fetch::Routing => &[self.routing(device)],
            Fetch::RoutingAndInput => &[self.routing(device), self.input(device)],
        };
        let signals = self.signals(device);
        if signals.is_empty() {
            return device.begin_read(views);
        }
        device.begin_read(&[&views[..1], &signals, &views[1..]].concat())
    }

    /// They are read straight after the routing.
    fn signals(&self, device: &Device) -> Vec<View> {
        device.signals(self.layer, self.tokens_with_signals)
    }
}

/// Its memory is kept from layer to layer.
#[derive(Default)]
pub(super) struct HandOver {
    /// The routing of the tokens that the CPU computes, as a router writes it.
    routing: Vec<f32>,
    /// What the latest read brought. It ends with those tokens' input, once that has been fetched.
    fetched: Vec<f32>,
    /// Those tokens' rows in the job, as a back end takes row numbers. If it is empty they are all of its rows.
    picked_rows: Vec<f32>,
    /// The sum of the CPU's experts for those tokens.
    sum: Vec<f32>,
    /// Never written, so that its pages cost no memory.
    zeros: Vec<f32>,
}

impl HandOver {
    /// Waits for what [`Job::begin_fetch`] began, and returns the routing.
    pub(super) fn finish_fetch(&mut self, job: &Job, device: &mut Device) -> Result<&[f32]> {
        device.finish_read(&mut self.fetched)?;
        self.picked_rows.clear();
        self.routing.clear();
        self.routing.extend_from_slice(&self.fetched[..job.routing(device).floats()]);
        Ok(&self.routing)
    }

    /// The signals that [`finish_fetch`](Self::finish_fetch) has just brought.
    pub(super) fn signals(&self, job: &Job, device: &Device) -> &[f32] {
        let floats = job.signals(device).iter().map(|view| view.floats()).sum();
        &self.fetched[job.routing(device).floats()..][..floats]
    }

    /// Gives every fetched token this routing in place of its own.
    pub(super) fn overrule(&mut self, routing: &[f32]) {
        for of_token in self.routing.chunks_exact_mut(routing.len()) {
            of_token.copy_from_slice(routing);
        }
    }

    /// Starts to fetch the input of the tokens that have chosen any of the experts `on_host`.
    pub(super) fn begin_input(&mut self, job: &Job, chosen: &[u16], on_host: &[u16], gpu: &mut Device) -> Result<()> {
        let rows = rows_that_chose(chosen, job.routing(gpu).width / 2, on_host, job.experts);
        let input = job.input(gpu);
        if rows.len() == job.rows.len() {
            return gpu.begin_read(&[input]);
        }
        // `host_sum` is free until the CPU's sum comes back into it.
        let picked_input = gpu.host_sum(&(0..rows.len()));
        let row_numbers = gpu.row_numbers(rows.len());
        let numbers: Vec<f32> = rows.iter().map(|&row| row as f32).collect();
        gpu.write(row_numbers, &numbers)?;
        let scatter = Op::ScatterAdd(ScatterAdd::new(picked_input, row_numbers, gpu.residual(&job.rows)));
        let gather = Op::Gather(Gather::new(input, row_numbers, picked_input));
        if !(gpu.backend.supports(&scatter) && gpu.run_unless_declined(gather)?) {
            return gpu.begin_read(&[input]);
        }

        let width = job.routing(gpu).width;
        for (to, &from) in rows.iter().enumerate() {
            self.routing.copy_within(from * width..(from + 1) * width, to * width);
        }
        self.routing.truncate(rows.len() * width);
        self.picked_rows = numbers;
        gpu.begin_read(&[picked_input])
    }

    pub(super) fn finish_input(&mut self, gpu: &mut Device) -> Result<()> {
        gpu.finish_read(&mut self.fetched)
    }

    fn tokens(&self, job: &Job) -> usize {
        if self.picked_rows.is_empty() { job.rows.len() } else { self.picked_rows.len() }
    }

    /// Has the CPU compute some experts, and keeps their sum. The calling thread calls `meanwhile` once the CPU's
    /// workers have begun, and then joins them.
    pub(super) fn compute(
        &mut self,
        job: &Job,
        experts: &[u16],
        host: &mut Device,
        meanwhile: Option<&mut dyn FnMut()>,
    ) -> Result<()> {
        let operation = self.prepare(job, host)?;
        // At home, expert i is in slot i.
        let table = job.slot_table(experts.iter().map(|&expert| InSlot { expert, slot: expert.into() }));
        let op = Op::Experts(operation.in_slots(&table));
        match meanwhile {
            Some(meanwhile) => host.run_beside(op, meanwhile)?,
            None => host.run(op)?,
        }
        host.read(&[operation.output], &mut self.sum)
    }

    /// The same for experts that arrive from disk.
    pub(super) fn compute_fed(&mut self, job: &Job, feed: Feed, host: &mut Device) -> Result<()> {
        let operation = self.prepare(job, host)?;
        host.run_fed(&operation, feed)?;
        host.read(&[operation.output], &mut self.sum)
    }

    /// Gives the CPU what has been fetched, and returns the operation that sums its experts.
    fn prepare(&mut self, job: &Job, host: &mut Device) -> Result<Experts<'static>> {
        let job = Job { rows: 0..self.tokens(job), decoded: 0..0, ..*job };
        let input = job.input(host);
        host.write(job.routing(host), &self.routing)?;
        host.write(input, &self.fetched[self.fetched.len() - input.floats()..])?;
        // The operation adds to its output, so that starts from zero.
        let sum = host.host_sum(&job.rows);
        self.write_zeros(host, sum)?;
        Ok(job.operation(host, job.home.pool(), sum))
    }

    fn write_zeros(&mut self, device: &mut Device, view: View) -> Result<()> {
        if self.zeros.len() < view.floats() {
            self.zeros = vec![0.0; view.floats()];
        }
        device.write(view, &self.zeros[..view.floats()])
    }

    /// Adds what [`compute`](Self::compute) has left to the residual stream.
    pub(super) fn add_sum(&self, job: &Job, gpu: &mut Device) -> Result<()> {
        let sum = gpu.host_sum(&(0..self.tokens(job)));
        let residual = gpu.residual(&job.rows);
        gpu.write(sum, &self.sum)?;
        if self.picked_rows.is_empty() {
            return gpu.run(Op::Add(Add::new(sum, residual)));
        }
        gpu.run(Op::ScatterAdd(ScatterAdd::new(sum, gpu.row_numbers(sum.rows), residual)))
    }

    /// Puts the sum of the experts `on_host` where a recorded layer expects it, even if there were none.
    pub(super) fn write_sum(&mut self, job: &Job, on_host: &[u16], gpu: &mut Device) -> Result<()> {
        let sum = gpu.host_sum(&job.rows);
        if on_host.is_empty() { self.write_zeros(gpu, sum) } else { gpu.write(sum, &self.sum) }
    }
}

/// The tokens that have chosen any of `wanted`, in ascending order. `chosen` has `top_k` of the `experts` for each.
fn rows_that_chose(chosen: &[u16], top_k: usize, wanted: &[u16], experts: usize) -> Vec<usize> {
    let mut is_wanted = vec![false; experts];
    for &expert in wanted {
        is_wanted[usize::from(expert)] = true;
    }
    let mut rows = Vec::new();
    for (row, of_token) in chosen.chunks_exact(top_k).enumerate() {
        if of_token.iter().any(|&expert| is_wanted[usize::from(expert)]) {
            rows.push(row);
        }
    }
    rows
}

#[test]
fn only_tokens_with_an_expert_on_the_cpu_are_picked() {
    let chosen = [0, 1, 2, 3, 3, 0, 1, 4, 4, 3];
    assert_eq!(rows_that_chose(&chosen, 2, &[4, 2], 5), [1, 3, 4]);
}
