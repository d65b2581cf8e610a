//! The clock, which times the events of a replay as they are played. It never changes what the cache does.

use super::layer::{ExpertCost, Shares, Work};
use super::link::{Link, Urgency};
use super::reads::{Reads, Tiers};
use super::{Machine, RequestTime, Spent, StepTimes, Timing};
use crate::{Key, ModelShape, OnMiss, Slots};

/// On a shared queue, a layer may send this many times its share of the allowance, so that a burst drains.
const RELEASED_SHARES: f64 = 2.0;

/// One event's experts, as the cache found them.
#[derive(Clone, Copy)]
pub(crate) struct Lookups<'a> {
    pub(crate) layer: usize,
    pub(crate) hits: &'a [Key],
    /// In ascending order.
    pub(crate) misses: &'a [Key],
    /// Whether the policy admitted any expert that is not among them.
    pub(crate) has_prefetches: bool,
}

/// What is fixed of a layer.
struct Layer {
    expert: ExpertCost,
    /// Whether it has experts that the cache knows nothing of. They are taken to live on the GPU.
    is_outside_cache: bool,
}

pub(crate) struct Clock {
    machine: Machine,
    contention: f64,
    layers: Vec<Layer>,
    experts: usize,
    top_k: usize,
    /// The link's seconds that a layer releases for each byte of allowance, on a shared queue.
    released_per_byte: f64,
    /// A layer's share of the machine's overlapped seconds.
    overlapped: f64,
    /// The machine's seconds after the last layer.
    logits: f64,
    /// For each number of misses in a layer, how many of them are awaited.
    awaited: Vec<usize>,

    link: Link,
    /// The seconds that have passed and that the link has not used yet. The CPU was idle in them.
    link_free: f64,
    /// The link's seconds that have been released and not used, on a shared queue.
    released: f64,
    /// Only with a RAM cache.
    reads: Option<Reads>,

    step: Step,
    step_times: Vec<f64>,
    timing: Timing,
}

/// The current step.
#[derive(Default)]
struct Step {
    tokens: usize,
    /// The seconds of each layer up to its router.
    before_router: f64,
    /// The first layer that has not been timed.
    next_layer: usize,
    spent: Spent,
    late: u64,
    cancelled: u64,
    cancelled_reads: u64,
}

impl Clock {
    /// An expert is taken to be `scale` times as large as `shape` says. `ram` is the RAM cache's shape, if there is one.
    pub(crate) fn new(
        machine: Machine,
        on_miss: OnMiss,
        shape: &ModelShape,
        ram: Option<&ModelShape>,
        scale: f64,
    ) -> Self {
        let on_miss = if machine.has_gpu { on_miss } else { OnMiss::Cpu };
        let layer = |(&bytes, pool): (&u64, &Option<usize>)| Layer {
            expert: machine.expert_cost(bytes as f64 * scale),
            is_outside_cache: bytes > 0 && pool.is_none(),
        };
        let layers: Vec<Layer> = shape.expert_bytes.iter().zip(&ram.unwrap_or(shape).pools).map(layer).collect();
        let costs = || layers.iter().map(|layer| layer.expert).collect();
        let reads = ram.map(|ram| Reads::new(&machine, ram, costs()));
        let cached_layers = shape.cached_layers().count().max(1);
        let overlapped = machine.overlapped_seconds();
        Self {
            machine,
            contention: machine.contention(),
            layers,
            experts: shape.experts,
            top_k: shape.top_k,
            released_per_byte: RELEASED_SHARES * scale / cached_layers as f64 / machine.link,
            overlapped: overlapped / shape.layers() as f64,
            logits: machine.logits.min(machine.rest - overlapped),
            awaited: (0..=shape.experts).map(|misses| on_miss.awaited(misses)).collect(),
            link: Link::new(shape.layers() * shape.experts),
            link_free: 0.0,
            released: 0.0,
            reads,
            step: Step::default(),
            step_times: Vec::new(),
            timing: Timing { on_miss, ..Timing::default() },
        }
    }

    /// Lets every read and upload end. A prompt takes long enough for that, and an emptied cache has none to wait for.
    pub(crate) fn drain(&mut self) {
        if let Some(reads) = &mut self.reads {
            reads.drain();
            self.link.release(|_| true);
        }
        self.link.carry(f64::MAX);
        self.link_free = 0.0;
        self.released = 0.0;
    }

    /// Starts a decode step. Its drafts count among its tokens.
    pub(crate) fn begin_step(&mut self, tokens: usize) {
        let rest = self.machine.rest + (tokens - 1) as f64 * self.machine.further_token;
        let before_router = (rest - self.logits) / self.layers.len() as f64 - self.overlapped;
        self.step = Step { tokens, before_router, ..Step::default() };
    }

    /// Times a layer. `slots` are the cache's just after its event.
    #[inline]
    pub(crate) fn event(&mut self, lookups: Lookups, slots: &Slots) {
        self.reach_router(lookups.layer);
        let shares = self.share_out(lookups, self.awaited[lookups.misses.len()]);
        self.queue_admissions(lookups, shares.awaited, slots);
        let work = self.machine.work(&self.layers[lookups.layer].expert, shares, self.overlapped);
        self.finish_layer(work, shares, slots);
    }

    /// The same in a replay with a RAM cache. `slots` are the device cache's, even if it had no event for the layer. In
    /// that case `lookups` has all of the layer's experts as misses.
    pub(crate) fn event_over_disk(&mut self, lookups: Lookups, slots: &Slots, tiers: Tiers) {
        self.reach_router(lookups.layer);
        let awaited = if tiers.device.is_some() { self.awaited[lookups.misses.len()] } else { 0 };
        let shares = self.share_out(lookups, awaited);
        let expert = &self.layers[lookups.layer].expert;
        let mut work = self.machine.work(expert, shares, self.overlapped);
        if let Some(reads) = &mut self.reads {
            reads.read_needed(lookups, awaited, &self.link, tiers);
            self.machine.wait_for_disk(&mut work, expert, &mut reads.arrivals);
            self.step.cancelled_reads += reads.read_ahead(lookups.layer, &self.link, tiers);
        }
        if tiers.device.is_some() {
            self.queue_admissions(lookups, awaited, slots);
        }
        self.finish_layer(work, shares, slots);
    }

    /// Times all that comes before a layer's router, and lets link and disk work meanwhile.
    #[inline]
    fn reach_router(&mut self, layer: usize) {
        self.pass_layers_before(layer);
        self.step.next_layer += 1;
        self.step.spent.rest += self.step.before_router;
        let link_seconds = self.link_free + self.step.before_router;
        if let Some(reads) = &mut self.reads {
            reads.catch_up(self.step.spent.total());
            if !self.machine.has_gpu {
                // Asking for prefetches took the CPU from the work just done. Beside a GPU it counts in the next layer.
                self.step.spent.disk += f64::from(reads.take_pieces_begun()) * self.machine.read_overhead;
                reads.catch_up(self.step.spent.total());
            }
            self.link.release(|key| reads.has_arrived(key, link_seconds));
        }
        if !self.machine.shares_queue {
            self.link.carry(link_seconds);
        }
        if let Some(reads) = &self.reads {
            self.link.release(|key| reads.has_arrived(key, 0.0));
        }
    }

    /// Gives the CPU the misses that are not awaited, and the late hits.
    #[inline]
    fn share_out(&mut self, lookups: Lookups, awaited: usize) -> Shares {
        let late = self.link.count_late(lookups.hits);
        self.step.late += late as u64;
        Shares { cached: lookups.hits.len() - late, on_cpu: lookups.misses.len() - awaited + late, awaited }
    }

    /// Times a layer's work after its router, beside which the link carries background uploads.
    #[inline]
    fn finish_layer(&mut self, mut work: Work, shares: Shares, slots: &Slots) {
        if self.machine.shares_queue {
            work.background_uploads = self.carry_on_shared_queue(&work, slots);
        } else {
            if shares.awaited > 0 {
                work.awaited_uploads += self.link.finish_piece();
            }
            work.background_uploads = self.link.carry((work.cpu + work.cpu_on_disk - work.awaited_uploads).max(0.0));
        }
        let course = work.course(self.contention, self.machine.shares_queue);
        self.step.spent += course.spent;
        self.link_free = course.link_free;
    }

    /// Cancels the uploads of the event's victims, and queues those of its admissions that the layer does not wait for.
    #[inline]
    fn queue_admissions(&mut self, lookups: Lookups, awaited: usize, slots: &Slots) {
        let awaits_all_admissions = awaited == lookups.misses.len() && !lookups.has_prefetches;
        if awaits_all_admissions && self.link.is_idle() {
            return;
        }
        // Admissions usually follow the misses in order, which spares a search.
        for (nth, admission) in slots.admissions().iter().enumerate() {
            if let Some(victim) = admission.victim {
                self.step.cancelled += u64::from(self.link.cancel(victim));
            }
            let key = admission.key;
            let among_misses =
                if lookups.misses.get(nth) == Some(&key) { Ok(nth) } else { lookups.misses.binary_search(&key) };
            match among_misses {
                Ok(place) if place < awaited => {}
                Ok(_) => self.upload(key, lookups.layer, Urgency::AfterMiss),
                Err(_) => self.upload(key, slots.geometry().layer(key), Urgency::Prefetch),
            }
        }
    }

    /// Queues a background upload, or holds it back if its expert has yet to be read.
    #[inline]
    fn upload(&mut self, key: Key, layer: usize, urgency: Urgency) {
        let cost = &self.layers[layer].expert;
        match &self.reads {
            Some(reads) if !reads.has_arrived(key, 0.0) => self.link.hold(key, cost, urgency),
            _ => self.link.send(key, cost, urgency),
        }
    }

    /// Carries what has been released while the CPU works, and on to the end of a piece. Returns the link's seconds.
    fn carry_on_shared_queue(&mut self, work: &Work, slots: &Slots) -> f64 {
        let allowance = slots.allowance().bytes_per_token().map_or(f64::INFINITY, |bytes| bytes as f64);
        self.released += allowance * self.step.tokens as f64 * self.released_per_byte;
        let cpu_left = (work.cpu + work.cpu_on_disk - work.overlapped - work.cached - work.awaited_uploads).max(0.0);
        let mut carried = self.link.carry(cpu_left.min(self.released));
        carried += self.link.carry(self.link.until_end_of_piece().min(self.released - carried).max(0.0));
        self.released = if self.link.is_idle() { 0.0 } else { self.released - carried };
        carried
    }

    /// Times the layers that had no event, up to this one.
    #[inline]
    fn pass_layers_before(&mut self, end: usize) {
        for layer in &self.layers[self.step.next_layer..end] {
            let rest = self.step.before_router + self.overlapped;
            let used = if layer.is_outside_cache { (self.top_k * self.step.tokens).min(self.experts) } else { 0 };
            let gpu = used as f64 * layer.expert.gpu;
            // Without a GPU, the machine's rate for one is the CPU's.
            self.step.spent += if self.machine.has_gpu {
                Spent { rest, gpu, ..Spent::default() }
            } else {
                Spent { rest, cpu: gpu, ..Spent::default() }
            };
            self.link_free += rest + gpu;
        }
        self.step.next_layer = end;
    }

    /// Ends the step. It goes into the timing only if it [is counted](Self::count_step).
    pub(crate) fn end_step(&mut self) {
        self.pass_layers_before(self.layers.len());
        self.step.spent.rest += self.logits;
        self.link_free += self.logits;
        if let Some(reads) = &mut self.reads {
            reads.end_step(self.step.spent.total());
        }
    }

    /// Adds the step that has just ended to the timing.
    pub(crate) fn count_step(&mut self) {
        self.step_times.push(self.step.spent.total());
        self.timing.spent += self.step.spent;
        self.timing.late += self.step.late;
        self.timing.cancelled += self.step.cancelled;
        self.timing.cancelled_reads += self.step.cancelled_reads;
    }

    /// Gives one token's share of that step to an entry of [`Timing::by_request`], which may be the next new one.
    pub(crate) fn count_token(&mut self, entry: usize, is_kept: bool) {
        if entry == self.timing.by_request.len() {
            self.timing.by_request.push(RequestTime::default());
        }
        let request = &mut self.timing.by_request[entry];
        request.seconds += self.step.spent.total() / self.step.tokens as f64;
        request.tokens += usize::from(is_kept);
        self.timing.tokens += usize::from(is_kept);
    }

    pub(crate) fn into_timing(mut self) -> Timing {
        Timing { step: StepTimes::of(&mut self.step_times), ..self.timing }
    }
}
