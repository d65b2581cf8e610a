//! The thread that fills slots.
//!
//! Each upload takes a ticket for its slot. A slot may be read only while its latest ticket is the one that was last
//! finished, and an upload whose ticket has been superseded is dropped. The runner sends an upload only after it has
//! submitted the slot's last reader, and a [`SlotWriter`] orders writes after what is already submitted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use hotseat_backend_api::{Error, ExpertStore, Result, SlotWriter};

use super::Link;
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
    Upload(Upload, u64),
    /// This many more bytes may go now.
    Grant(usize),
    /// Answer when the awaited uploads are done, or with `all`, every one.
    Finish {
        all: bool,
    },
}

#[derive(Default)]
struct Tickets {
    issued: AtomicU64,
    finished: AtomicU64,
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
            tiled: Vec::new(),
        };
        let thread = thread::Builder::new().name("hotseat-upload".into()).spawn(move || worker.serve(&inbox, &done));
        Ok(Self { shared, messages: Some(messages), finished, thread: Some(thread.map_err(failure)?) })
    }

    pub(super) fn is_ready(&self, pool: usize, slot: usize) -> bool {
        let tickets = &self.shared.tickets[pool][slot];
        tickets.finished.load(Acquire) == tickets.issued.load(Relaxed)
    }

    pub(super) fn upload(&mut self, upload: Upload) -> Result<()> {
        let ticket = self.shared.tickets[upload.pool][upload.slot].issued.fetch_add(1, Relaxed) + 1;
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
    ticket: u64,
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
    tiled: Vec<u8>,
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
                Ok(Message::Upload(upload, ticket)) => {
                    let place = self.queue.partition_point(|queued| queued.upload.need <= upload.need);
                    self.queue.insert(place, Transfer { upload, ticket, sent: 0 });
                }
                Ok(Message::Grant(bytes)) => self.credit = self.credit.saturating_add(bytes),
                Ok(Message::Finish { all }) => self.finishing = Some(all),
                Err(error) if error.is_empty() => self.send_chunk(allowed)?,
                Err(_) => return Ok(()),
            }
        }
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
        if let Some(store) = self.stores[upload.layer].as_ref().filter(|_| tickets.issued.load(Relaxed) == *ticket) {
            let (start, writer) = (Instant::now(), &mut self.writers[upload.pool]);
            let bytes = store.slot_bytes(upload.expert, &mut self.tiled);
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
            tickets.finished.store(*ticket, Release);
        }
        self.queue.pop_front();
        self.shared.pending.fetch_sub(1, Relaxed);
        if self.queue.is_empty() {
            self.credit = 0;
        }
        Ok(())
    }
}
