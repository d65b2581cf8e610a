//! The subscriber that prints Hotseat's `tracing` events on standard error, as `warning: ...`.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// An event's target starts with the name of its crate, and all of Hotseat's names start with this. The events of
/// dependencies, such as the hub's client, are not written for our users.
const OWN_TARGETS: &str = "hotseat";

/// Prints the warnings of every thread from here on, unless the program has a subscriber already.
pub(crate) fn subscribe() {
    // It fails only if there is a subscriber, which then stays.
    _ = tracing::subscriber::set_global_default(subscriber(std::io::stderr));
}

fn subscriber(out: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> impl Subscriber {
    let fields = debug_fn(|line, field, value| match field.name() {
        "message" => write!(line, "{value:?}"),
        name => write!(line, "{name}={value:?}"),
    });
    let lines = tracing_subscriber::fmt::layer()
        // Otherwise a failed write is reported with `eprintln!`, which panics if standard error is closed.
        .log_internal_errors(false)
        .fmt_fields(fields.delimited(" "))
        .event_format(Line)
        .with_writer(out);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target(OWN_TARGETS, Level::WARN))
}

/// An event as its severity and its message, with no time, target or colour.
struct Line;

impl<S, F> FormatEvent<S, F> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, F>, mut line: Writer, event: &Event) -> fmt::Result {
        let severity = if *event.metadata().level() == Level::ERROR { "error" } else { "warning" };
        write!(line, "{severity}: ")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    /// It is one test because a process has only one global subscriber.
    #[test]
    fn own_warnings_of_any_thread_become_lines_and_the_first_subscriber_stays() {
        let log = NamedTempFile::new().unwrap();
        tracing::subscriber::set_global_default(subscriber(log.reopen().unwrap())).unwrap();
        subscribe();

        let text = r#"a "quote" and a \n"#;
        tracing::warn!("probe: {text}");
        tracing::info!("probe: too slight");
        tracing::warn!(target: "hyper::proto", "probe: a dependency's");
        tracing::error!(target: "hotseat_runner::engine", layer = 3, "probe: with a field");
        std::thread::spawn(|| tracing::warn!(target: "hotseat_server", "probe: from a thread")).join().unwrap();

        // Tests that run beside this one may warn too.
        let log = std::fs::read_to_string(log.path()).unwrap();
        let lines: Vec<&str> = log.lines().filter(|line| line.contains("probe")).collect();
        let want = [
            r#"warning: probe: a "quote" and a \n"#,
            "error: probe: with a field layer=3",
            "warning: probe: from a thread",
        ];
        assert_eq!(lines, want);
    }
}
