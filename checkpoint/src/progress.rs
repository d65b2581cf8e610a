use std::sync::Arc;

type Report = dyn Fn(&str, u64, u64) + Send + Sync;
type Notice = dyn Fn(&str) + Send + Sync;

/// Hears of slow work: downloading, verifying and quantising. The default hears nothing.
#[derive(Clone, Default)]
pub struct Progress {
    report: Option<Arc<Report>>,
    notice: Option<Arc<Notice>>,
}

impl Progress {
    /// Calls `report` with what is being done, the bytes done so far, and the bytes in all.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { report: Some(Arc::new(report)), notice: None }
    }

    /// Also calls `notice` with each line that a user should see: that the hub asks for a wait, which file was chosen,
    /// or that a repository has a new name.
    #[must_use]
    pub fn with_notices(self, notice: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { notice: Some(Arc::new(notice)), ..self }
    }

    pub(crate) fn report(&self, task: &str, done: u64, total: u64) {
        if let Some(report) = &self.report {
            report(task, done, total);
        }
    }

    pub(crate) fn notice(&self, line: &str) {
        if let Some(notice) = &self.notice {
            notice(line);
        }
    }
}
