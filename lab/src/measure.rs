//! What policies are compared by.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use hotseat_cache_policies::replay::Outcome;
use hotseat_cache_policies::{Counts, RamCounts};
use serde_json::json;

use crate::statistics::{Estimate, Figure, Part};
use crate::study::Tier;
use crate::table::{self, Row};
use crate::{Error, Study};

/// What policies are compared by. The counts are given in % of accesses, and time as tokens a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// Misses and prefetches. No policy that starts empty has fewer than Belady has misses.
    Fetches,
    /// Experts that were not resident when they were used. A prefetch is free in this measure.
    Misses,
    /// Misses that the CPU computed, and uploads.
    RamReads,
    /// Experts that neither the device cache nor the RAM cache held, so that a step waited for all of their read.
    RamMisses,
    /// Experts read from disk: RAM's misses and prefetches, and the device's prefetches of what RAM lacked.
    DiskReads,
    /// The speed that the clock predicts for the study's machine.
    Time,
}

impl Measure {
    /// Every measure, in the order in which tables show them side by side.
    pub const ALL: &[Self] =
        &[Self::Misses, Self::Fetches, Self::RamReads, Self::RamMisses, Self::DiskReads, Self::Time];

    /// The name that [`FromStr`] reads: `fetches`, `misses`, `ram-reads`, `ram-misses`, `disk-reads` or `time`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fetches => "fetches",
            Self::Misses => "misses",
            Self::RamReads => "ram-reads",
            Self::RamMisses => "ram-misses",
            Self::DiskReads => "disk-reads",
            Self::Time => "time",
        }
    }

    /// The unit of its figures in rankings, tables and plots.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Time => "predicted tok/s",
            _ => "% of accesses",
        }
    }

    /// What some studies are ranked by unless something else is asked for: time if that is the
    /// [`measure`](Study::measure) of each, and otherwise disk reads if any compares RAM's policies, or else fetches.
    pub fn deciding(studies: &[Study]) -> Self {
        if studies.iter().all(|study| study.measure() == Self::Time) {
            Self::Time
        } else if studies.iter().any(|study| study.tier == Tier::Ram) {
            Self::DiskReads
        } else {
            Self::Fetches
        }
    }

    /// Orders two of its figures, the better first.
    pub(crate) fn better_first(self, first: f64, second: f64) -> Ordering {
        match self {
            Self::Time => second.total_cmp(&first),
            _ => first.total_cmp(&second),
        }
    }

    /// The quantity and its unit, for an axis or a caption.
    pub(crate) fn label(self) -> String {
        if self == Self::Time { self.unit().to_owned() } else { format!("{self} in {}", self.unit()) }
    }

    /// For the head of a table's column.
    pub(crate) fn heading(self) -> String {
        if self == Self::Time { self.unit().to_owned() } else { self.to_string() }
    }

    /// What each request adds to a replay's figure: a share of accesses, or tokens a second. A replay without a clock
    /// has no time, and one without a RAM cache none of its counts.
    pub(crate) fn parts(self, outcome: &Outcome) -> Option<Vec<Part>> {
        Some(match self {
            Self::Fetches => parts_of_accesses(outcome, Counts::fetches).collect(),
            Self::Misses => parts_of_accesses(outcome, |counts| counts.misses).collect(),
            Self::RamReads => parts_of_accesses(outcome, Counts::ram_reads).collect(),
            Self::RamMisses => parts_of_host_accesses(outcome, |counts| counts.misses)?,
            Self::DiskReads => parts_of_host_accesses(outcome, |counts| counts.disk_reads)?,
            Self::Time => {
                let requests = outcome.timing.as_ref()?.by_request.iter();
                requests
                    .map(|request| Part { numerator: request.tokens as f64, denominator: request.seconds })
                    .collect()
            }
        })
    }

    /// What turns a ratio of [`parts`](Self::parts) into the measure's [`unit`](Self::unit).
    pub(crate) fn scale(self) -> f64 {
        if self == Self::Time { 1.0 } else { 100.0 }
    }

    /// A replay's figure, in the measure's unit.
    pub(crate) fn figure(self, outcome: &Outcome) -> Option<Figure> {
        Some(Figure::ratio(self.parts(outcome)?.into_iter()).times(self.scale()))
    }

    /// A replay's figure in the measure's [`unit`](Self::unit), with its interval over requests. A replay without a
    /// clock has no time.
    pub fn estimate(self, outcome: &Outcome) -> Option<Estimate> {
        Some(self.figure(outcome)?.estimate())
    }

    /// Moves the end of an interval into the range that the measure can take.
    pub(crate) fn clamp(self, end: f64) -> f64 {
        if matches!(self, Self::Misses | Self::RamMisses) { end.clamp(0.0, 100.0) } else { end.max(0.0) }
    }
}

impl fmt::Display for Measure {
    /// Its name in a sentence.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Fetches => "fetches",
            Self::Misses => "misses",
            Self::RamReads => "RAM reads",
            Self::RamMisses => "RAM misses",
            Self::DiskReads => "disk reads",
            Self::Time => "predicted speed",
        })
    }
}

impl FromStr for Measure {
    type Err = Error;

    /// Reads a [`name`](Self::name) in any case, with `-` or `_`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let known = Self::ALL.iter().find(|measure| measure.name() == name);
        known.copied().ok_or_else(|| Error::UnknownMeasure { name: text.to_owned() })
    }
}

impl Study {
    /// What its policies are ranked by unless something else is asked for: time where a machine was given and the trace
    /// can be timed, and otherwise fetches, or for RAM's policies disk reads.
    pub fn measure(&self) -> Measure {
        if self.machine_was_given() && self.any_outcome().timing.is_some() {
            Measure::Time
        } else {
            self.tier.main_count()
        }
    }

    /// The measures other than time that tell its policies apart.
    pub(crate) fn counts(&self) -> &'static [Measure] {
        match self.tier {
            Tier::Ram => &[Measure::RamMisses, Measure::DiskReads],
            Tier::Device if self.has_ram_cache() => {
                &[Measure::Misses, Measure::Fetches, Measure::RamReads, Measure::DiskReads]
            }
            Tier::Device => &[Measure::Misses, Measure::Fetches, Measure::RamReads],
        }
    }
}

impl Tier {
    /// The count that no policy can have less of than Belady.
    pub(crate) fn main_count(self) -> Measure {
        match self {
            Self::Device => Measure::Fetches,
            Self::Ram => Measure::DiskReads,
        }
    }
}

fn parts_of_accesses(outcome: &Outcome, count: fn(&Counts) -> u64) -> impl Iterator<Item = Part> + Clone {
    let part = move |counts: &Counts| Part { numerator: count(counts) as f64, denominator: counts.accesses() as f64 };
    outcome.by_request.iter().map(move |(_, counts)| part(counts))
}

/// The accesses here are those to the host's experts, whichever tier served them.
fn parts_of_host_accesses(outcome: &Outcome, count: fn(&RamCounts) -> u64) -> Option<Vec<Part>> {
    let requests = outcome.by_request.iter().zip(&outcome.ram.as_ref()?.by_request);
    let part = |((_, device), ram): (&(u32, Counts), &RamCounts)| Part {
        numerator: count(ram) as f64,
        denominator: (device.hits + ram.hits + ram.misses) as f64,
    };
    Some(requests.map(part).collect())
}

/// One of a replay's counts over its accesses.
pub(crate) fn share_of_accesses(outcome: &Outcome, count: fn(&Counts) -> u64) -> Figure {
    Figure::ratio(parts_of_accesses(outcome, count))
}

/// The columns of a whole replay's row that give its misses, fetches, RAM reads and any disk reads as shares of its
/// accesses, each with the ends of its interval.
pub(crate) fn interval_columns(outcome: &Outcome) -> Row {
    let rates = [
        ("miss_rate", Measure::Misses, 1.0),
        ("fetch_rate", Measure::Fetches, f64::INFINITY),
        ("ram_read_rate", Measure::RamReads, f64::INFINITY),
        ("disk_read_rate", Measure::DiskReads, f64::INFINITY),
    ];
    let mut row = Row::new();
    for (column, measure, most) in rates {
        let Some(parts) = measure.parts(outcome) else { continue };
        let estimate = Figure::ratio(parts.into_iter()).estimate();
        row.extend(table::row(json!({
            column: estimate.value,
            format!("{column}_low"): estimate.low().map(|low| low.max(0.0)),
            format!("{column}_high"): estimate.high().map(|high| high.min(most)),
        })));
    }
    row
}
