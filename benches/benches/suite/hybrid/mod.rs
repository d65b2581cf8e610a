//! The hybrid path, with attention on a GPU and experts on the CPU: how much of a token is overhead?
//!
//! Each measurement runs the real runner on Qwen3.5-35B-A3B's shapes, over a device that computes nothing. So none
//! needs a GPU, and none says how fast a GPU's kernels are. They end as one Markdown table.

mod clock;
mod drafts;
mod host;
mod model;
mod oracle;
mod paced;
mod spans;

use anyhow::Result;
use clock::Cores;
use hotseat_backend_paced::Card;
use model::{Caching, Model};

use crate::selection::Selection;

/// The links on which a cache is compared with none, in GB/s.
const LINKS: [f64; 5] = [2.0, 4.0, 8.0, 16.0, 25.0];

/// The shares of a prediction head's guesses that hold, in percent.
const ACCEPTANCES: [u32; 6] = [0, 20, 40, 60, 80, 100];

struct Row {
    what: String,
    measured: String,
    target: &'static str,
    /// What stood in for the GPU.
    label: String,
    /// The figures that the measured one is made of.
    parts: String,
}

type Measure = Box<dyn Fn(&Model) -> Result<Vec<Row>>>;

struct Measurement {
    /// What a filter selects it by.
    name: String,
    measure: Measure,
}

fn measurements() -> Vec<Measurement> {
    let mut all = Vec::new();
    let mut add = |name: String, measure: Measure| all.push(Measurement { name: format!("hybrid/{name}"), measure });
    let cards = [("4070", Card::rtx_4070 as fn() -> Card), ("5060ti", Card::rtx_5060_ti)];

    for caching in Caching::BOTH {
        add(format!("launches/{caching}"), Box::new(move |model| host::launches(model, caching)));
    }
    add("launches/prefill".into(), Box::new(host::prefill_launches));
    for &driver in host::Driver::ALL {
        for caching in Caching::BOTH {
            add(format!("host/{driver}/{caching}"), Box::new(move |model| host::in_series(model, driver, caching)));
        }
    }
    for (name, card) in cards {
        for caching in Caching::BOTH {
            add(format!("token/{name}/{caching}"), Box::new(move |model| paced::token(model, card(), caching)));
        }
    }
    for link in LINKS {
        add(format!("links/{link:02}"), Box::new(move |model| paced::cache_against_none(model, link)));
    }
    for link in clock::LINKS {
        for percent in clock::CACHED_PERCENTS {
            for (name, cores) in [("spare-core", Cores::AllButOne), ("all-cores", Cores::All)] {
                let measure = move |_: &Model| clock::against_the_runner(link, percent, cores);
                add(format!("clock/{name}/{link:04.1}/{percent:02}"), Box::new(measure));
            }
        }
    }
    for (name, card) in cards {
        add(format!("prefill/{name}"), Box::new(move |model| paced::prefill(model, card())));
    }
    for acceptance in ACCEPTANCES {
        let measure = move |model: &Model| drafts::against_fixed_lengths(model, Card::rtx_4070(), acceptance);
        add(format!("drafts/4070/{acceptance:03}"), Box::new(measure));
    }
    add("drafts/5060ti/080".into(), Box::new(|model| drafts::against_fixed_lengths(model, Card::rtx_5060_ti(), 80)));
    all
}

/// Runs what the command line selects. As for criterion's benchmarks, a filter is a regular expression over names.
pub(crate) fn all(selection: &Selection) -> Result<()> {
    let mut selected = measurements();
    selected.retain(|measurement| selection.includes(&measurement.name));
    if selection.only_lists {
        for measurement in &selected {
            println!("{}: benchmark", measurement.name);
        }
        return Ok(());
    }
    if selected.is_empty() || !selection.measures {
        return Ok(());
    }

    let model = Model::new()?;
    let mut rows = Vec::new();
    for Measurement { name, measure } in selected {
        for row in measure(&model)? {
            eprintln!("{name}: {}: {} ({})", row.what, row.measured, row.label);
            rows.push(row);
        }
    }
    println!("\n| With Qwen3.5-35B-A3B's shapes and synthetic routing | Measured | Target | On | Parts |");
    println!("|---|--:|--:|---|---|");
    for Row { what, measured, target, label, parts } in rows {
        println!("| {what} | {measured} | {target} | {label} | {parts} |");
    }
    Ok(())
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
