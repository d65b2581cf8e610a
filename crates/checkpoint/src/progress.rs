use std::sync::Arc;

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// Hears of slow work: downloading, verifying and quantising. The default hears nothing.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Report>>);

impl Progress {
    /// Calls `report` with what is being done, the bytes done so far, and the bytes in all.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(report)))
    }

    pub(crate) fn report(&self, task: &str, done: u64, total: u64) {
        if let Some(report) = &self.0 {
            report(task, done, total);
        }
    }
}
