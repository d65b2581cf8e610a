//! What criterion's command line asks for. Criterion does not tell, and some benchmarks must know before they set up.

use anyhow::Result;
use regex::RegexSet;

pub(crate) struct Selection {
    /// Regular expressions over names. With none, everything is selected.
    filters: RegexSet,
    /// Whether names are to be printed, and nothing run.
    pub(crate) only_lists: bool,
    /// Whether times are wanted. `cargo test` runs a benchmark without `--bench`, and expects it to be quick.
    pub(crate) measures: bool,
}

impl Selection {
    pub(crate) fn of_process() -> Result<Self> {
        let arguments: Vec<String> = std::env::args().skip(1).collect();
        let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
        let pattern =
            |filter: &str| if has("--exact") { format!("^{}$", regex::escape(filter)) } else { filter.into() };
        Ok(Self {
            filters: RegexSet::new(filters(&arguments).into_iter().map(pattern))?,
            only_lists: has("--list"),
            measures: has("--bench") && !has("--test"),
        })
    }

    pub(crate) fn includes(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.is_match(name)
    }
}

/// The arguments that are neither criterion's options nor their values.
fn filters(arguments: &[String]) -> Vec<&str> {
    const WITHOUT_VALUE: [&str; 12] = [
        "--bench",
        "--test",
        "--list",
        "--exact",
        "--ignored",
        "--quick",
        "--quiet",
        "--verbose",
        "-v",
        "--noplot",
        "-n",
        "--discard-baseline",
    ];
    let mut filters = Vec::new();
    let mut arguments = arguments.iter().map(String::as_str);
    while let Some(argument) = arguments.next() {
        if !argument.starts_with('-') {
            filters.push(argument);
        } else if !argument.contains('=') && !WITHOUT_VALUE.contains(&argument) {
            arguments.next();
        }
    }
    filters
}
