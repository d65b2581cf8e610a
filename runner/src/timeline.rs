//! When each processor was at work, and what the model's thread waited for.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// Some thousands of tokens, and as much as a viewer will open.
const MOST_SPANS: usize = 2_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Track {
    Steps,
    Waits,
    Gpu,
    Cpu,
    Uploads,
    Disk,
}

/// What a viewer calls each [`Track`], in their order.
const TRACK_NAMES: [&str; 6] = ["steps", "waiting", "GPU", "CPU", "uploads", "disk"];

/// A stretch of time in which one thing was done.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimelineSpan {
    /// `steps`, `waiting`, `GPU`, `CPU`, `uploads` or `disk`.
    pub track: &'static str,
    /// What was done, such as `decode`, `for the GPU` or `experts`.
    pub name: &'static str,
    /// When.
    pub time: Range<Instant>,
}

type Span = (Track, &'static str, Range<Instant>);

/// Collects spans of time from the engine that it is given to. The default collects nothing, and costs nothing.
#[derive(Clone, Debug, Default)]
pub struct Timeline(Option<Arc<Mutex<Vec<Span>>>>);

impl Timeline {
    /// One that keeps the first two million spans.
    pub fn recording() -> Self {
        Self(Some(Arc::default()))
    }

    /// What has been collected, in the order in which it was noted. It is for Hotseat's own benchmarks.
    #[doc(hidden)]
    pub fn spans(&self) -> Vec<TimelineSpan> {
        let spans = self.locked().map(|spans| spans.clone()).unwrap_or_default();
        let named = |(track, name, time): Span| TimelineSpan { track: TRACK_NAMES[track as usize], name, time };
        spans.into_iter().map(named).collect()
    }

    fn locked(&self) -> Option<MutexGuard<'_, Vec<Span>>> {
        self.0.as_ref().map(|spans| spans.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn add(&self, track: Track, name: &'static str, span: Range<Instant>) {
        if let Some(mut spans) = self.locked().filter(|spans| spans.len() < MOST_SPANS) {
            spans.push((track, name, span));
        }
    }

    pub(crate) fn time<T>(&self, track: Track, name: &'static str, work: impl FnOnce() -> T) -> T {
        let (start, result) = (self.is_recording().then(Instant::now), work());
        start.into_iter().for_each(|start| self.add(track, name, start..Instant::now()));
        result
    }

    /// Writes the JSON that Perfetto and `chrome://tracing` open.
    pub fn write_chrome_trace(&self, mut out: impl Write) -> io::Result<()> {
        let spans = self.locked().map(|spans| spans.clone()).unwrap_or_default();
        write!(out, r#"{{"version":1,"traceEvents":["#)?;
        // The disk's track is the last, and only a run that has read experts has it.
        let has_disk = spans.iter().any(|(track, ..)| matches!(track, Track::Disk));
        let tracks = if has_disk { &TRACK_NAMES[..] } else { &TRACK_NAMES[..Track::Disk as usize] };
        for (track, name) in tracks.iter().enumerate() {
            let comma = if track > 0 { "," } else { "" };
            write!(
                out,
                r#"{comma}{{"ph":"M","name":"thread_name","pid":1,"tid":{track},"args":{{"name":"{name}"}}}}"#
            )?;
        }
        let origin = spans.iter().map(|(_, _, span)| span.start).min().unwrap_or_else(Instant::now);
        for (track, name, span) in spans {
            let ([start, length], track) =
                ([span.start - origin, span.end - span.start].map(|time| time.as_secs_f64() * 1e6), track as u8);
            write!(
                out,
                ",\n{{\"ph\":\"X\",\"name\":\"{name}\",\"pid\":1,\"tid\":{track},\"ts\":{start:.2},\"dur\":{length:.2}}}"
            )?;
        }
        writeln!(out, "]}}")
    }
}
