//! How long one layer's experts take. Every prediction but [`Machine::seconds`] is made of this rule.

use super::disk::{PIECES, idle_seconds};
use super::{Machine, Spent};

/// The most bytes that the runner copies at once.
const LARGEST_PIECE: f64 = (2 << 20) as f64;

/// What one expert takes each part of a machine, in seconds, while nothing slows that part.
#[derive(Clone, Copy, Debug)]
pub(super) struct ExpertCost {
    pub(super) cpu: f64,
    pub(super) gpu: f64,
    /// For all of its pieces.
    pub(super) link: f64,
    /// The pieces in which it crosses the link.
    pub(super) pieces: u32,
    /// For each of them.
    pub(super) piece: f64,
    /// For the bytes of each of the pieces in which it is read from disk.
    pub(super) read_piece: f64,
}

/// How many of a layer's experts go each way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    /// The GPU computes these from the cache.
    pub(super) cached: usize,
    pub(super) on_cpu: usize,
    /// The GPU computes these once they have been uploaded.
    pub(super) awaited: usize,
}

/// What each part has to do after a layer's router, in the seconds that it would take alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) cpu: f64,
    /// The GPU's shared experts.
    pub(super) overlapped: f64,
    /// The GPU's cached experts.
    pub(super) cached: f64,
    /// The link's, up to the last awaited miss.
    pub(super) awaited_uploads: f64,
    /// The link's after that, as far as they go during the CPU's work or hold up the GPU's queue.
    pub(super) background_uploads: f64,
    /// The GPU's awaited experts.
    pub(super) awaited: f64,
    /// What the disk adds to the CPU's: asking for reads, and waiting for them.
    pub(super) cpu_on_disk: f64,
    /// What waiting for reads adds to the link's, up to the last awaited miss.
    pub(super) link_on_disk: f64,
}

/// When a layer's experts are in RAM, in seconds after its router.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Of those that the CPU computes.
    pub(super) on_cpu: Vec<f64>,
    /// Of those that are uploaded while the layer waits.
    pub(super) awaited: Vec<f64>,
    /// The pieces that the CPU has to ask the disk for first.
    pub(super) pieces: u32,
}

/// How a layer's [`Work`] went.
#[derive(Clone, Copy, Debug)]
pub(super) struct Course {
    /// From the router to the end of the layer.
    pub(super) spent: Spent,
    /// The seconds at its end in which the link has done that work, and the CPU is idle.
    pub(super) link_free: f64,
}

impl Machine {
    pub(super) fn expert_cost(&self, bytes: f64) -> ExpertCost {
        let pieces = (bytes / LARGEST_PIECE).ceil().max(1.0);
        let link = bytes / self.link + pieces * self.upload_overhead;
        ExpertCost {
            cpu: bytes / self.cpu,
            gpu: bytes / self.gpu,
            link,
            pieces: pieces as u32,
            piece: link / pieces,
            read_piece: bytes / f64::from(PIECES) / self.disk,
        }
    }

    /// The share of its own rate that each of CPU and link keeps while both read RAM.
    pub fn share_kept_side_by_side(&self) -> f64 {
        (self.ram / (self.cpu + self.link)).min(1.0)
    }

    /// The seconds that CPU and link both lose for each second of work that they do side by side.
    pub(super) fn contention(&self) -> f64 {
        self.share_kept_side_by_side().recip() - 1.0
    }

    /// A layer's work without background uploads. `overlapped` is its share of the machine's.
    #[inline]
    pub(super) fn work(&self, expert: &ExpertCost, shares: Shares, overlapped: f64) -> Work {
        let batch = |count: usize, each: f64, overhead: f64| overhead * f64::from(count > 0) + each * count as f64;
        Work {
            cpu: batch(shares.on_cpu, expert.cpu, self.cpu_overhead),
            overlapped,
            cached: batch(shares.cached, expert.gpu, self.gpu_overhead),
            awaited_uploads: expert.link * shares.awaited as f64,
            background_uploads: 0.0,
            awaited: batch(shares.awaited, expert.gpu, self.gpu_overhead),
            cpu_on_disk: 0.0,
            link_on_disk: 0.0,
        }
    }

    /// Adds the disk's part to a layer's work. CPU and link each take the experts in the order in which they arrive.
    pub(super) fn wait_for_disk(&self, work: &mut Work, expert: &ExpertCost, arrivals: &mut Arrivals) {
        let asking = f64::from(arrivals.pieces) * self.read_overhead;
        work.cpu_on_disk = asking + idle_seconds(&mut arrivals.on_cpu, asking + self.cpu_overhead, expert.cpu);
        work.link_on_disk = idle_seconds(&mut arrivals.awaited, 0.0, expert.link);
    }

    /// The seconds of `rest` that pass beside the CPU's experts.
    pub(super) fn overlapped_seconds(&self) -> f64 {
        if self.has_gpu { self.overlapped.min(self.rest) } else { 0.0 }
    }
}

impl Work {
    /// Starts CPU, GPU and link together, and charges the time to the one that ends last.
    #[inline]
    pub(super) fn course(&self, contention: f64, shares_queue: bool) -> Course {
        let uploads = self.awaited_uploads + self.background_uploads;
        let lost = contention * uploads.min(self.cpu);
        let cpu_end = self.cpu + lost + self.cpu_on_disk;
        let gpu_end = self.overlapped + self.cached;

        let waited_for = if shares_queue { uploads } else { self.awaited_uploads };
        let lost_while_waiting = contention * waited_for.min(self.cpu);
        // On a shared queue the uploads stand behind the GPU's own work.
        let behind_gpu = shares_queue && uploads > 0.0;
        let link_start = if behind_gpu { gpu_end } else { 0.0 };
        let link_on_disk = (self.link_on_disk - link_start).max(0.0);
        let link_end = waited_for + lost_while_waiting + link_start + link_on_disk;

        let end = cpu_end.max(gpu_end).max(link_end);
        let on_gpu = Spent { rest: self.overlapped, gpu: self.cached, ..Spent::default() };
        let mut spent = if cpu_end == end {
            Spent { cpu: self.cpu, contention: lost, disk: self.cpu_on_disk, ..Spent::default() }
        } else if gpu_end == end {
            on_gpu
        } else {
            let before_link = if behind_gpu { on_gpu } else { Spent::default() };
            Spent { link: waited_for, contention: lost_while_waiting, disk: link_on_disk, ..before_link }
        };
        // The thread that would queue the awaited experts computes the CPU's, so they start only when all are done.
        spent.gpu += self.awaited;
        Course { spent, link_free: end + self.awaited - cpu_end.max(link_end) }
    }
}
