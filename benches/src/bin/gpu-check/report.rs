//! Markdown that is written as it is found out, so that even a crash in a driver leaves what came before.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, anyhow};

pub(crate) struct Report<'a> {
    out: &'a mut dyn Write,
    /// The first error in writing. Nothing more is measured after it.
    write_error: Option<io::Error>,
    /// The kind of the last line. A blank line separates lines of different kinds.
    block: Option<Block>,
    heading: String,
    /// The headings of the sections in which something failed.
    failed: Vec<String>,
    start: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Paragraph,
    List,
    Table,
}

impl<'a> Report<'a> {
    pub(crate) fn new(out: &'a mut dyn Write) -> Self {
        Self { out, write_error: None, block: None, heading: String::new(), failed: Vec::new(), start: Instant::now() }
    }

    fn line(&mut self, block: Block, text: &str) {
        let is_new_block = self.block.is_some_and(|last| last != block || block == Block::Paragraph);
        let gap = if is_new_block { "\n" } else { "" };
        self.block = Some(block);
        if let Err(error) = writeln!(self.out, "{gap}{}", without_own_paths(text)) {
            self.write_error.get_or_insert(error);
        }
    }

    pub(crate) fn paragraph(&mut self, text: &str) {
        self.line(Block::Paragraph, text);
    }

    pub(crate) fn item(&mut self, text: &str) {
        self.line(Block::List, &format!("- {text}"));
    }

    /// Starts a table whose first column names a row, and whose others are figures.
    pub(crate) fn table(&mut self, columns: &[&str]) {
        self.line(Block::Table, &format!("| {} |", columns.join(" | ")));
        self.line(Block::Table, &format!("|---|{}", "--:|".repeat(columns.len() - 1)));
    }

    pub(crate) fn row(&mut self, name: &str, cells: &[String]) {
        self.line(Block::Table, &format!("| {name} | {} |", cells.join(" | ")));
    }

    /// A row with the figures that `measure` gives, or with the reason why there are none.
    pub(crate) fn measured_row(&mut self, name: &str, measure: impl FnOnce() -> Result<Vec<String>>) {
        let cells = self.measure(name, measure).unwrap_or_else(|reason| vec![reason]);
        self.row(name, &cells);
    }

    /// Runs one measurement. If it fails, that is counted, and the error is the text to show in its place.
    pub(crate) fn measure<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T, String> {
        self.run(name, |_| work())
    }

    /// Writes a heading, and then [attempts](Self::attempt) what belongs under it.
    pub(crate) fn section<T>(&mut self, heading: &str, body: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        self.paragraph(heading);
        self.heading = heading.trim_start_matches(['#', ' ']).into();
        self.attempt("", body)
    }

    /// Runs some work that writes to the report. If it fails, the report says why and goes on.
    pub(crate) fn attempt<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        self.run(name, work).inspect_err(|reason| self.paragraph(reason)).ok()
    }

    fn run<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T, String> {
        if self.write_error.is_some() {
            return Err(String::new());
        }
        let separator = if name.is_empty() { "" } else { ": " };
        eprintln!("[{:4} s] {}{separator}{name}", self.start.elapsed().as_secs(), self.heading);
        let outcome = guarded(|| work(self));
        outcome.map_err(|error| self.failure(&format!("{error:#}")))
    }

    /// Counts a failure in this section, and returns its text as one line that can stand in a table.
    pub(crate) fn failure(&mut self, reason: &str) -> String {
        if !self.failed.contains(&self.heading) {
            self.failed.push(self.heading.clone());
        }
        let words: Vec<&str> = reason.split_whitespace().collect();
        format!("**Failed:** {}", words.join(" ").replace('|', "\\|"))
    }

    /// Writes the verdict, and returns the number of sections in which something failed.
    pub(crate) fn finish(mut self) -> io::Result<usize> {
        self.paragraph("## Result");
        let seconds = self.start.elapsed().as_secs();
        if self.failed.is_empty() {
            self.paragraph(&format!("Nothing failed. The check took {seconds} s."));
        } else {
            self.paragraph(&format!("The check took {seconds} s. **Something failed** in:"));
            for heading in self.failed.clone() {
                self.item(&heading);
            }
        }
        match self.write_error {
            Some(error) => Err(error),
            None => Ok(self.failed.len()),
        }
    }
}

/// Runs some work, and turns its panic into an error. What panics is not used again: a device is opened afresh after any
/// failure.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(anyhow!("a panic: {}", message.unwrap_or("it has no message")))
    })
}

/// [`without_paths`], for the user who runs this.
pub(crate) fn without_own_paths(text: &str) -> String {
    without_paths(text, &std::env::home_dir().unwrap_or_default().to_string_lossy())
}

/// Replaces each absolute path by `PATH`. A driver's message may quote one, and a path often has its user's name.
pub(crate) fn without_paths(text: &str, home: &str) -> String {
    // The home folder goes first, since a name with a space in it would be taken for two words below.
    let has_name = home.len() > "C:\\".len();
    let text = if has_name { text.replace(home, "/home") } else { text.into() };
    let ends_word = |c: char| c.is_whitespace() || "\"'`()[]=,;".contains(c);
    let mut cleaned = String::new();
    for piece in text.split_inclusive(ends_word) {
        let word = piece.trim_end_matches(ends_word);
        let is_path = (word.starts_with('/') && word.len() > 1) || word.contains(":\\") || word.starts_with("\\\\");
        cleaned += if is_path { "PATH" } else { word };
        cleaned += &piece[word.len()..];
    }
    cleaned
}

/// A figure to three significant digits, or to the unit if it is larger.
pub(crate) fn figure(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.log10().floor()).clamp(0.0, 6.0) };
    format!("{value:.*}", decimals as usize)
}

/// One figure as a percentage of another, if that is known.
pub(crate) fn share(part: f64, whole: Option<f64>) -> String {
    whole.map_or_else(String::new, |whole| format!("{:.0}%", 100.0 * part / whole))
}

/// A device's memory, and how much of it is free.
pub(crate) fn memory(device: &hotseat_backend_api::DeviceInfo) -> String {
    let mib = |bytes: Option<u64>| bytes.map_or("unknown".into(), |bytes| format!("{} MiB", bytes >> 20));
    format!("{}, free {}", mib(device.memory), mib(device.free_memory))
}
