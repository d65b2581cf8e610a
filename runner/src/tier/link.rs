//! A simulated link that is narrower than the machine's own, for `--link-limit`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Keeps the time at which the link will have carried all that it was given. Clones are the same link.
#[derive(Clone)]
pub(crate) struct Link {
    pub(super) bytes_per_second: f64,
    busy_until: Arc<Mutex<Instant>>,
}

impl Link {
    pub(crate) fn new(bytes_per_second: f64) -> Self {
        Self { bytes_per_second, busy_until: Arc::new(Mutex::new(Instant::now())) }
    }

    /// Keeps the link busy for as much longer as these bytes take.
    pub(crate) fn charge(&self, bytes: usize) {
        let mut busy_until = self.busy_until.lock().unwrap_or_else(PoisonError::into_inner);
        *busy_until = busy_until.max(Instant::now()) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
    }

    /// Waits for what has been charged so far, as a command queued behind those uploads would.
    pub(crate) fn wait_until_idle(&self) {
        let busy_until = *self.busy_until.lock().unwrap_or_else(PoisonError::into_inner);
        std::thread::sleep(busy_until.saturating_duration_since(Instant::now()));
    }
}
