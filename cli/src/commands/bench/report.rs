//! The rows of a whole run: each is set beside the first and the baseline and printed, and together they decide the exit
//! status.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::Args;
use super::baseline::{Baseline, Change};
use super::measure::Test;
use super::output::{Outlook, Printer, Stream};
use super::row::{Point, Row};

/// A row that has a baseline.
struct Compared {
    /// Its test and its swept options.
    label: String,
    change: Change,
}

pub(super) struct Report {
    printers: [Printer; 2],
    baseline: Option<Baseline>,
    points: usize,
    rows: usize,
    failed_rows: usize,
    /// For each group of rows that are set beside each other, the speed of the first that ran.
    first_speeds: HashMap<Test, f64>,
    compared: Vec<Compared>,
}

/// The rows that get a ratio to each other have this in common. In a sweep of options it is the test. With only lengths
/// and depths to vary, it is whether there is a prompt, and whether there are decode steps.
fn group_of(test: Test, points: usize) -> Test {
    if points > 1 { test } else { Test { prompt: test.prompt.min(1), steps: test.steps.min(1), depth: 0 } }
}

impl Report {
    pub(super) fn new(points: &[Point], baseline: Option<Baseline>) -> Self {
        let args = points[0].args;
        let tests = args.tests();
        let is_like_earlier = |at: usize| tests[..at].iter().any(|&test| group_of(test, 1) == group_of(tests[at], 1));
        let mut outlook = Outlook::of(points);
        outlook.has_ratios = points.len() > 1 || (0..tests.len()).any(is_like_earlier);
        Self {
            printers: [
                Printer::new(args.output, Stream::Output, outlook.clone()),
                Printer::new(args.output_err, Stream::Error, outlook),
            ],
            baseline,
            points: points.len(),
            rows: 0,
            failed_rows: 0,
            first_speeds: HashMap::new(),
            compared: Vec::new(),
        }
    }

    pub(super) fn points(&self) -> usize {
        self.points
    }

    /// The rows so far.
    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn add(&mut self, mut row: Row) -> Result<()> {
        self.rows += 1;
        if row.figures.is_ok() {
            let speed = row.llama_bench.avg_ts;
            let first_speed = *self.first_speeds.entry(group_of(row.test, self.points)).or_insert(speed);
            row.ratio = Some(speed / first_speed);
            self.compare_with_baseline(&mut row);
        } else {
            self.failed_rows += 1;
        }
        for printer in &mut self.printers {
            printer.print(&row)?;
        }
        Ok(())
    }

    fn compare_with_baseline(&mut self, row: &mut Row) {
        let Some(baseline) = &mut self.baseline else { return };
        let mut label = row.test.to_string();
        for (name, value) in &row.varied {
            label += &format!(" {name}={value}");
        }
        match baseline.change_of(row) {
            Ok(change) => {
                row.change = Some(change);
                self.compared.push(Compared { label, change });
            }
            Err(reason) => baseline.remark(format!("{label} has no baseline: {reason}")),
        }
    }

    /// Ends what has been printed. Remarks on the baseline wait until now, so as not to break up a table on a terminal.
    pub(super) fn end(&mut self) -> Result<()> {
        for printer in &mut self.printers {
            printer.end()?;
        }
        for remark in self.baseline.iter().flat_map(Baseline::remarks) {
            tracing::warn!("{remark}");
        }
        Ok(())
    }

    /// Fails if the rows call for an exit status of 1.
    pub(super) fn judge(&self, args: &Args) -> Result<()> {
        ensure!(self.failed_rows < self.rows, "no row could run");
        let mut faults = Vec::new();
        if args.strict && self.failed_rows > 0 {
            faults.push(format!("{} of {} rows could not run", self.failed_rows, self.rows));
        }
        if let Some(limit) = args.fail_over {
            if self.compared.is_empty() {
                let fault = "no row has the settings of a row of the baseline, so --fail-over compared nothing";
                if args.strict {
                    faults.push(fault.into());
                } else {
                    tracing::warn!("{fault}; --strict makes that a failure");
                }
            }
            if limit >= 100.0 {
                tracing::warn!("no row can lose more than 100% of its speed, so --fail-over {limit} never fails");
            }
            if self.compared.iter().any(|row| row.change.high_percent().is_none()) {
                tracing::warn!(
                    "a single repetition has no interval, so noise may fail --fail-over; give both runs -r 5"
                );
            }
            for Compared { label, change } in self.compared.iter().filter(|row| row.change.is_slower_by(limit)) {
                faults.push(format!("{label} is more than {limit}% slower than its baseline: {change}"));
            }
        }
        if !faults.is_empty() {
            bail!(faults.join("; "));
        }
        Ok(())
    }
}
