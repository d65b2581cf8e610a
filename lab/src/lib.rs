//! Studies of cache policies: sweeps, predictions, plots and exports. It needs neither a model nor a GPU.
//!
//! A [`Design`] says which policies to replay at which cache sizes. Running it on a trace gives a [`Study`], which has
//! the counts of every replay, and makes of them rows for a program. A [`Ranking`] of one study or several says who
//! wins by a [`Measure`], and a [`Report`] shows that to a reader in tables and [`Chart`]s. Nothing here opens a file
//! or prints. [`Design::sweep_ram`] adds a second tier: a cache in RAM of experts that are on disk.
//!
//! ```
//! use hotseat_cache_policies::Registry;
//! use hotseat_cache_policies::trace::Trace;
//! use hotseat_lab::{Design, Source, table};
//!
//! // One layer, whose tokens use experts 0, 1, 2, 0 and 1.
//! let trace = Trace::read("step,layer,expert\n0,0,0\n1,0,1\n2,0,2\n3,0,0\n4,0,1\n".as_bytes())?;
//! let design = Design::new(&Registry::builtin(), Some("lru,belady"), Some("2-3"))?;
//! let study = design.run(&trace, Source::named("cycle"), |_| ())?;
//!
//! // A row for each policy at each size. With two slots LRU always evicts the expert that comes next.
//! let rows = study.rows(None);
//! let misses: Vec<_> = rows.iter().map(|row| row["misses"].clone()).collect();
//! assert_eq!(misses, [5, 3, 3, 3]);
//! assert!(table::csv(&rows).starts_with("trace,policy,size,slots,"));
//! # Ok::<(), hotseat_lab::Error>(())
//! ```

mod design;
mod error;
pub mod export;
mod join;
mod machine_file;
mod measure;
mod plot;
mod prediction;
pub mod ranges;
mod ranking;
mod report;
mod rows;
mod signals;
mod statistics;
mod study;
pub mod table;
mod text;
mod view;

pub use design::{Design, Progress};
pub use error::Error;
pub use machine_file::PlannedMachine;
pub use measure::Measure;
pub use plot::{Chart, Drawn, Width};
pub use prediction::{Prediction, Preset};
pub use ranking::{Lead, Ranking, Samples, Standing, Verdict, Winner};
pub use report::{Presentation, Report};
pub use rows::{Breakdown, PROVENANCE_COLUMNS};
pub use statistics::Estimate;
pub use study::{Contender, Layout, Source, Study};

/// The version of Hotseat that results are labelled with.
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[cfg(test)]
mod tests;
#[cfg(test)]
mod two_tier_tests;
