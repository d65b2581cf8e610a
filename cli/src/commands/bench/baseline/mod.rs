//! An earlier run's rows, and each new row's change from the one with the same settings.

mod change;
mod read;
mod settings;

use std::path::Path;

use anyhow::{Context, Result, ensure};
pub(super) use change::Change;
use change::Speed;
use read::Record;
use settings::{Origin, Settings};

use super::row::Row;
use crate::files;

/// llama-bench's default for `-r`. Its CSV and SQL do not say how many repetitions there were.
const ASSUMED_REPETITIONS: usize = 5;

/// Keys that are no settings, but explain a change if they differ.
const CIRCUMSTANCES: [&str; 4] = ["cpu_info", "gpu_info", "n_threads", "caveats"];

/// A row of the baseline that ran.
struct Earlier {
    settings: Settings,
    speed: Speed,
}

pub(super) struct Baseline {
    rows: Vec<Earlier>,
    /// What the user should know about the comparison, each thing once.
    remarks: Vec<String>,
}

impl Baseline {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&files::read_text(path)?);
        read().with_context(|| {
            format!(
                "cannot use {} as a baseline, which is what bench prints with -o json, jsonl, csv or sql",
                path.display()
            )
        })
    }

    fn parse(text: &str) -> Result<Self> {
        let mut baseline = Self { rows: Vec::new(), remarks: Vec::new() };
        for (index, record) in read::records(text)?.into_iter().enumerate() {
            if record.text("error").is_none() {
                baseline.add(record).with_context(|| format!("row {}", index + 1))?;
            }
        }
        ensure!(!baseline.rows.is_empty(), "it has no row that ran");
        Ok(baseline)
    }

    fn add(&mut self, record: Record) -> Result<()> {
        let mean = record.number("avg_ts")?;
        let deviation = record.number("stddev_ts")?;
        ensure!(mean > 0.0, "`avg_ts` is {mean}, which is no speed");
        let repetitions = match record.list_len("samples_ts") {
            Some(repetitions) => repetitions,
            None if deviation == 0.0 => 1,
            None => {
                self.remark(format!("the baseline lists no samples, so its intervals assume -r {ASSUMED_REPETITIONS}"));
                ASSUMED_REPETITIONS
            }
        };
        self.rows.push(Earlier { settings: Settings::of(record)?, speed: Speed { mean, deviation, repetitions } });
        Ok(())
    }

    /// A row's change, or why it has none. Of several rows with its settings, the likest counts, and of those the last.
    pub(super) fn change_of(&mut self, row: &Row) -> Result<Change, String> {
        let own = Settings::of(Record::from(row.fields())).map_err(|error| error.to_string())?;
        let of_test = || self.rows.iter().filter(|earlier| earlier.settings.test == row.test);
        let matching = of_test().filter(|earlier| own.differences(&earlier.settings).is_empty());
        let Some(earlier) = matching.max_by_key(|earlier| own.likeness(&earlier.settings)) else {
            let nearest = of_test().map(|earlier| own.differences(&earlier.settings)).min_by_key(Vec::len);
            return Err(match nearest {
                Some(differences) => format!("in the nearest row, {}", differences.join(", and ")),
                None => "no row is of that test".into(),
            });
        };

        let repetitions = row.figures.as_ref().map_or(0, |figures| figures.samples_ts.len());
        let speed = Speed { mean: row.llama_bench.avg_ts, deviation: row.llama_bench.stddev_ts, repetitions };
        let change = Change::between(earlier.speed, speed);
        for remark in remarks_on(&own, &earlier.settings) {
            self.remark(remark);
        }
        Ok(change)
    }

    pub(super) fn remark(&mut self, remark: String) {
        if !self.remarks.contains(&remark) {
            self.remarks.push(remark);
        }
    }

    pub(super) fn remarks(&self) -> &[String] {
        &self.remarks
    }
}

/// What may make two rows of the same settings differ, other than the program.
fn remarks_on(own: &Settings, earlier: &Settings) -> Vec<String> {
    let mut remarks = Vec::new();
    for key in CIRCUMSTANCES.into_iter().filter(|&key| earlier.record.has(key)) {
        let now = own.record.text(key).unwrap_or_default();
        let then = earlier.record.text(key).unwrap_or_default();
        if now != then {
            remarks.push(format!("{key} is \"{now}\", and was \"{then}\" in the baseline"));
        }
    }
    let unrecorded = own.unrecorded_in(earlier);
    if !unrecorded.is_empty() {
        remarks.push(format!("the baseline does not record {}, and is compared all the same", unrecorded.join(", ")));
    }
    if earlier.origin == Origin::FirstRelease {
        remarks.push(
            "the baseline is from an older version, which timed other stretches of text after a shorter warm-up".into(),
        );
    }
    remarks
}
