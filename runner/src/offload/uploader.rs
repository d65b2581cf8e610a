//! The thread that fills slots.
//!
//! The runner sends an upload only after it has submitted the slot's last reader, and a [`SlotWriter`] orders writes
//! after what is already submitted. [`Tickets`] say when the next reader may come.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use hotseat_backend_api::{Error, ExpertStore, Result, SlotWriter};

use super::Link;
use super::tickets::{Ticket, Tickets};
use crate::Timeline;
use crate::timeline::Track;

const LARGEST_CHUNK: usize = 2 << 20;
/// Below this a write costs more than its bytes do.
const SMALLEST_CHUNK: usize = 64 << 10;

/// When an expert may be wanted. Uploads go in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// A token waits for it, so it is not paced.
    Now,
    /// A prefetch.
    Soon,
    NextToken,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Upload {
    pub(super) pool: usize,
    pub(super) slot: usize,
    pub(super) layer: usize,
    pub(super) expert: usize,
    pub(super) need: Need,
}

enum Message {
    Upload(Upload, Ticket),
    /// This many more bytes may go now.
    Grant(usize),
    /// Answer when the awaited uploads are done, or with `all`, every one.
    Finish {
        all: bool,
    },
}

#[derive(Default)]
struct Shared {
    tickets: Vec<Vec<Tickets>>,
    pending: AtomicU64,
    bytes: AtomicU64,
    nanoseconds: AtomicU64,
    /// Those of them that no token waited for.
    background_nanoseconds: AtomicU64,
}

pub(super) struct Uploader {
    shared: Arc<Shared>,
    messages: Option<Sender<Message>>,
    finished: Receiver<()>,
    thread: Option<JoinHandle<Result<()>>>,
}

fn failure(detail: impl ToString) -> Error {
    Error::Device { device: "the uploader".into(), detail: detail.to_string() }
}

impl Uploader {
    /// Takes each pool's writer and number of slots. If `paced`, background uploads wait for grants.
    pub(super) fn start(
        pools: Vec<(Box<dyn SlotWriter>, usize)>,
        stores: Vec<Option<ExpertStore>>,
        link: Option<Link>,
        paced: bool,
        timeline: Timeline,
    ) -> Result<Self> {
        let tickets = pools.iter().map(|&(_, slots)| (0..slots).map(|_| Tickets::default()).collect()).collect();
        let shared = Arc::new(Shared { tickets, ..Shared::default() });
        let ((messages, inbox), (done, finished)) = (channel::unbounded(), channel::unbounded());
        let worker = Worker {
            shared: Arc::clone(&shared),
            writers: pools.into_iter().map(|(writer, _)| writer).collect(),
            stores,
            link,
            paced,
            timeline,
            queue: VecDeque::new(),
            credit: 0,
            finishing: None,
            tiled: Default::default(),
        };
        let thread = thread::Builder::new().name("hotseat-upload".into()).spawn(move || worker.serve(&inbox, &done));
        Ok(Self { shared, messages: Some(messages), finished, thread: Some(thread.map_err(failure)?) })
    }

    pub(super) fn is_ready(&self, pool: usize, slot: usize) -> bool {
        self.shared.tickets[pool][slot].is_ready()
    }

    pub(super) fn upload(&mut self, upload: Upload) -> Result<()> {
        let ticket = self.shared.tickets[upload.pool][upload.slot].issue();
        self.shared.pending.fetch_add(1, Relaxed);
        self.send(Message::Upload(upload, ticket))
    }

    pub(super) fn grant(&mut self, bytes: usize) -> Result<()> {
        if self.shared.pending.load(Relaxed) > 0 { self.send(Message::Grant(bytes)) } else { Ok(()) }
    }

    /// Waits for the awaited uploads, or for `all`.
    pub(super) fn finish(&mut self, all: bool) -> Result<()> {
        self.send(Message::Finish { all })?;
        self.finished.recv().map_err(|_| self.stop())
    }

    /// Bytes a second while uploading, if there has been any.
    pub(super) fn speed(&self) -> Option<f64> {
        let (bytes, nanoseconds) = (self.shared.bytes.load(Relaxed), self.shared.nanoseconds.load(Relaxed));
        (nanoseconds > 0).then(|| bytes as f64 * 1e9 / nanoseconds as f64)
    }

    pub(super) fn background_time(&self) -> Duration {
        Duration::from_nanos(self.shared.background_nanoseconds.load(Relaxed))
    }

    fn send(&mut self, message: Message) -> Result<()> {
        self.messages.as_ref().and_then(|messages| messages.send(message).ok()).ok_or_else(|| self.stop())
    }

    /// Ends the thread, and returns what had stopped it.
    fn stop(&mut self) -> Error {
        self.messages = None;
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(Err(error))) => error,
            _ => failure("its thread has stopped"),
        }
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Transfer {
    upload: Upload,
    ticket: Ticket,
    sent: usize,
}

struct Worker {
    shared: Arc<Shared>,
    writers: Vec<Box<dyn SlotWriter>>,
    stores: Vec<Option<ExpertStore>>,
    link: Option<Link>,
    paced: bool,
    timeline: Timeline,
    queue: VecDeque<Transfer>,
    credit: usize,
    finishing: Option<bool>,
    /// The latest expert that had to be tiled for its upload, with its layer and number.
    tiled: (Vec<u8>, Option<[usize; 2]>),
}

impl Worker {
    fn serve(mut self, inbox: &Receiver<Message>, done: &Sender<()>) -> Result<()> {
        loop {
            if self
                .finishing
                .take_if(|all| self.queue.front().is_none_or(|next| !*all && next.upload.need != Need::Now))
                .is_some()
            {
                _ = done.send(());
            }
            let allowed = self.allowed();
            let message = if allowed > 0 { inbox.try_recv() } else { inbox.recv().map_err(Into::into) };
            match message {
                Ok(Message::Upload(upload, ticket)) => self.enqueue(Transfer { upload, ticket, sent: 0 }),
                Ok(Message::Grant(bytes)) => self.credit = self.credit.saturating_add(bytes),
                Ok(Message::Finish { all }) => self.finishing = Some(all),
                Err(error) if error.is_empty() => self.send_chunk(allowed)?,
                Err(_) => return Ok(()),
            }
        }
    }

    /// It replaces any that it supersedes, so that however slow the link, no more wait than there are slots.
    fn enqueue(&mut self, transfer: Transfer) {
        let Upload { pool, slot, need, .. } = transfer.upload;
        if let Some(at) = self.queue.iter().position(|queued| (queued.upload.pool, queued.upload.slot) == (pool, slot))
        {
            self.queue.remove(at);
            self.shared.pending.fetch_sub(1, Relaxed);
        }
        self.queue.insert(self.queue.partition_point(|queued| queued.upload.need <= need), transfer);
    }

    /// The bytes of the next transfer that may go now.
    fn allowed(&self) -> usize {
        let Some(next) = self.queue.front() else { return 0 };
        // A slow link gets short chunks, so that the thread soon looks at its inbox again.
        let most = self
            .link
            .as_ref()
            .map_or(LARGEST_CHUNK, |link| ((link.bytes_per_second / 50.0) as usize).clamp(4, LARGEST_CHUNK));
        let left = self.stores[next.upload.layer].as_ref().map_or(0, |store| store.shape().bytes()) - next.sent;
        match most.min(left) {
            chunk if !self.paced || next.upload.need == Need::Now || self.finishing == Some(true) => chunk / 4 * 4,
            chunk if self.credit >= chunk.min(SMALLEST_CHUNK) => chunk.min(self.credit) / 4 * 4,
            _ => 0,
        }
    }

    fn send_chunk(&mut self, len: usize) -> Result<()> {
        let Some(Transfer { upload, ticket, sent }) = self.queue.front_mut() else { return Ok(()) };
        let tickets = &self.shared.tickets[upload.pool][upload.slot];
        if let Some(store) = self.stores[upload.layer].as_ref().filter(|_| tickets.is_latest(*ticket)) {
            let (start, writer) = (Instant::now(), &mut self.writers[upload.pool]);
            let ((tiled, held), wanted) = (&mut self.tiled, [upload.layer, upload.expert]);
            let is_held = store.contiguous().is_none() && held.replace(wanted) == Some(wanted);
            let bytes = if is_held { tiled } else { store.slot_bytes(upload.expert, tiled) };
            self.link.iter().for_each(|link| link.charge(len));
            writer.write(upload.slot, *sent, &bytes[*sent..][..len])?;
            writer.finish()?;
            self.link.iter().for_each(Link::wait_until_idle);
            let name = ["awaited miss", "prefetch", "admission"][upload.need as usize];
            self.timeline.add(Track::Uploads, name, start..Instant::now());
            self.shared.bytes.fetch_add(len as u64, Relaxed);
            let nanoseconds = start.elapsed().as_nanos() as u64;
            self.shared.nanoseconds.fetch_add(nanoseconds, Relaxed);
            if upload.need != Need::Now {
                self.shared.background_nanoseconds.fetch_add(nanoseconds, Relaxed);
                self.credit = self.credit.saturating_sub(len);
            }
            *sent += len;
            if *sent < bytes.len() {
                return Ok(());
            }
            tickets.finish(*ticket);
        }
        self.queue.pop_front();
        self.shared.pending.fetch_sub(1, Relaxed);
        if self.queue.is_empty() {
            self.credit = 0;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use hotseat_backend_api::{DType, Matrix};

    use super::*;

    struct Memory(Arc<Mutex<[Vec<u8>; 2]>>);

    impl SlotWriter for Memory {
        fn write(&mut self, slot: usize, offset: usize, bytes: &[u8]) -> Result<()> {
            let slot = &mut self.0.lock().unwrap()[slot];
            slot.truncate(offset);
            slot.extend(bytes);
            Ok(())
        }

        fn finish(&mut self) -> Result<()> {
            Ok(())
        }

        fn shares_compute_queue(&self) -> bool {
            true
        }
    }

    #[test]
    fn a_stalled_queue_keeps_one_upload_a_slot_and_untiled_experts_arrive_whole() {
        // Each is two chunks.
        let expert = |seed: u64| [0, 1, 2].map(|part| Matrix::random(DType::F32, 512, 512, 3 * seed + part).unwrap());
        let (store, slots) = (ExpertStore::new((0..3).map(expert).collect()).unwrap(), Arc::default());
        let pool = (Box::new(Memory(Arc::clone(&slots))) as _, 2);
        let mut uploader =
            Uploader::start(vec![pool], vec![Some(store.clone())], None, true, Timeline::default()).unwrap();
        for nth in 0..1001 {
            uploader
                .upload(Upload { pool: 0, slot: nth % 2, layer: 0, expert: nth % 3, need: Need::NextToken })
                .unwrap();
        }
        uploader.finish(false).unwrap();
        assert_eq!((uploader.shared.pending.load(Relaxed), uploader.is_ready(0, 0)), (2, false));
        uploader.finish(true).unwrap();
        assert!(*slots.lock().unwrap() == [1, 0].map(|expert| store.slot_bytes(expert, &mut Vec::new()).to_vec()));
    }
}
