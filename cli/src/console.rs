//! Standard error: notes and progress bars. Warnings are `tracing` events, which `warnings.rs` prints.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};

use hotseat_checkpoint::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// `eprintln!`, but a closed standard error is no reason to panic.
macro_rules! note {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        _ = writeln!(std::io::stderr(), $($text)*);
    }};
}
pub(crate) use note;

/// Warns of something that may come up at each point of a sweep, or at each load of a model.
pub(crate) fn warn_once(warning: &'static str) {
    static SAID: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if !said.contains(&warning) {
        said.push(warning);
        tracing::warn!("{warning}");
    }
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A bar that vanishes when dropped, and is never drawn into a pipe.
pub(crate) fn bar(task: &str, total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left"));
    let bar = ProgressBar::new(total).with_message(task.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Shows downloading, verifying and quantising: as a bar on a terminal, and otherwise as a line for each large file.
pub(crate) fn file_progress() -> Progress {
    const WORTH_A_LINE: u64 = 64 << 20;
    let current: Mutex<Option<ProgressBar>> = Mutex::new(None);
    let progress = Progress::new(move |task, done, total| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|bar| bar.message() != task || bar.length() != Some(total));
        let bar = current.get_or_insert_with(|| {
            if total >= WORTH_A_LINE && !io::stderr().is_terminal() {
                note!("{task} ({} MiB)", total >> 20);
            }
            bar(task, total, "{bytes} of {total_bytes}")
        });
        bar.set_position(done);
    });
    progress.with_notices(|notice| note!("note: {notice}"))
}
