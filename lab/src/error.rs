//! What can go wrong in a study.

use crate::design::MOST_REPLAYS;
use crate::plot::MOST_DRAWN;
use crate::ranges::MOST_VALUES;

/// A study that cannot be designed, run or drawn. A remedy names the option of `hotseat compare`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A range is malformed, empty or too long.
    #[error("`{text}` is no range of at most {MOST_VALUES} values; write first-last+step or first-last*factor")]
    #[non_exhaustive]
    Range {
        /// The range as it was given.
        text: String,
    },
    /// A list's items and ranges add up to too many values.
    #[error("a list has more than {MOST_VALUES} values")]
    LongList,
    /// A policy's swept parameters multiply to too many policies.
    #[error("`{specification}` has more than {MOST_VALUES} combinations")]
    #[non_exhaustive]
    TooManyCombinations {
        /// The policy as it was given.
        specification: String,
    },
    /// The policies and the sizes multiply to too many replays.
    #[error("the policies and sizes make more than {MOST_REPLAYS} replays")]
    TooManyReplays,
    /// The warm-up takes the whole trace.
    #[error("--warmup leaves none of its {steps} decode steps")]
    #[non_exhaustive]
    LongWarmup {
        /// The decode steps in the trace.
        steps: usize,
    },
    /// Uploads have an allowance in bytes, but the trace does not say how large an expert is.
    #[error("--upload-mib needs the experts' sizes, which the trace lacks")]
    UnknownExpertSizes,
    /// No sizes were named, and the trace has so few experts that every default size is below its top-k.
    #[error("none of the default sizes holds one event; name some with --sizes")]
    NoUsableSize,
    /// The same for a RAM cache.
    #[error("none of the default RAM sizes holds one event; name some with --ram-sizes")]
    NoUsableRamSize,
    /// RAM's policy or size is `recorded`, but the run did not read experts from disk.
    #[error("the trace records no RAM cache, so `recorded` is neither a RAM policy nor a RAM size; name one")]
    NoRecordedRam,
    /// Misses are to be uploaded, or a hit rate is given, on a machine without a GPU.
    #[error(
        "the machine has no GPU, so only the CPU can compute experts; choose another, or replay a trace with --ram-sizes alone"
    )]
    NoGpu,
    /// A file that should describe a machine does not.
    #[error("{problem}; write it with `hotseat plan -o json`")]
    #[non_exhaustive]
    Plan {
        /// What is wrong with it.
        problem: String,
    },
    /// No policies were named, and every registered one needs an input that the trace lacks.
    #[error("none of the registered policies can replay this trace")]
    NoUsablePolicy,
    /// A policy, a size or the trace cannot be used.
    #[error(transparent)]
    Cache(#[from] hotseat_cache_policies::Error),
    /// The threads that replay could not be started.
    #[error("cannot start the threads that replay")]
    Threads(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// A name is not that of a [`Measure`](crate::Measure).
    #[error("`{name}` is no measure; there are fetches, misses, ram-reads, ram-misses, disk-reads and time")]
    #[non_exhaustive]
    UnknownMeasure {
        /// The name as it was given.
        name: String,
    },
    /// A ranking by time was asked for, but a study has no predicted times.
    #[error("{trace} does not give its experts' sizes, so no time is predicted; give --token-mib to rank by time")]
    #[non_exhaustive]
    NoTime {
        /// The name of that study's trace.
        trace: String,
    },
    /// A ranking was asked for by a count of a tier that the study does not compare.
    #[error("this study cannot be ranked by {measure}; it has {known}")]
    #[non_exhaustive]
    OtherTier {
        /// The name of that measure.
        measure: &'static str,
        /// The names of its own.
        known: String,
    },
    /// Studies cannot be summed up.
    #[error("the traces have no policy and size in common; name some with --policies and --sizes")]
    NothingInCommon,
    /// A policy is to be drawn that is not in the study.
    #[error("`{policy}` is not among the policies that are replayed, so it cannot be drawn; add it to --policies")]
    #[non_exhaustive]
    NotReplayed {
        /// The policy as it was given.
        policy: String,
    },
    /// More policies are to be drawn than a chart can hold.
    #[error("a plot holds at most {MOST_DRAWN} policies; name fewer with --draw")]
    TooManyDrawn,
    /// A chart's width is malformed or out of range.
    #[error(
        "`{text}` is no width of a plot; give column, page, or 2.75 to 20 inches as in 3.5in, 8.5cm, 85mm or 240pt"
    )]
    #[non_exhaustive]
    Width {
        /// The width as it was given.
        text: String,
    },
}
