//! `bench`'s sweeps. As in llama-bench, an option's values are a comma list, a range, or the option given again.

use std::ffi::OsString;
use std::path::Path;

use clap::error::ErrorKind;
use hotseat_lab::ranges;

use super::grammar::{Grammar, Known};
use super::llama_cpp::Takes;
use super::settings::Given;
use super::words::usage_error;

/// The most rows that a command line may ask for.
const MOST_COMBINATIONS: usize = 10_000;

/// Options that say how the whole run goes. Of a repeated one the last wins, as in llama-bench.
const OF_THE_RUN: [&str; 15] = [
    "baseline",
    "delay",
    "fail-over",
    "file",
    "hf-token",
    "numa",
    "output",
    "output-err",
    "prio",
    "profile",
    "repetitions",
    "stats",
    "strict",
    "timeline",
    "trace",
];

/// Options that cannot differ between rows, so that a comma in their value makes no list.
const NEVER_SWEPT: [&str; 5] = ["baseline", "fail-over", "hf-token", "output", "output-err"];

/// The options that differ within a sweep, by name, with one point's values.
pub(crate) type Varied = Vec<(String, String)>;

/// One combination of the options' values, for which the model is loaded once.
#[derive(Clone, Default)]
pub(super) struct Point {
    pub(super) varied: Varied,
    pub(super) options: Vec<Given>,
}

pub(super) struct Sweep {
    /// The option that was given last varies fastest.
    pub(super) points: Vec<Point>,
    /// The lists that every point has whole, such as the lengths and depths.
    pub(super) lists: Vec<Given>,
}

impl Sweep {
    pub(super) fn of(grammar: &Grammar, options: &[Given]) -> Result<Self, clap::Error> {
        let mut swept_axes = axes(options)?;
        let lists: Vec<Given> = swept_axes.extract_if(.., |axis| is_kept_whole(grammar, &axis[0])).flatten().collect();
        let combinations = swept_axes.iter().map(Vec::len).fold(count_tests(&lists), usize::saturating_mul);
        if combinations > MOST_COMBINATIONS {
            return Err(too_many());
        }

        let mut points = vec![Point::default()];
        for choices in swept_axes {
            let mut extended = Vec::new();
            for point in &points {
                for choice in &choices {
                    let mut point = point.clone();
                    if choices.len() > 1 {
                        point.varied.push(label(choice));
                    }
                    point.options.push(choice.clone());
                    extended.push(point);
                }
            }
            points = extended;
        }
        Ok(Self { points, lists })
    }
}

/// The tests that the lists in `-p`, `-n`, `-pg` and `-d` make for each point. It is at least 1.
fn count_tests(lists: &[Given]) -> usize {
    let values_of = |name: &'static str| lists.iter().filter(move |given| given.option.name() == name);
    let lengths_in = |name| {
        // The 0 in `-n 0` only says that there is no such test.
        let has_zero = values_of(name).any(|given| given.value.as_deref().is_some_and(|value| value == "0"));
        values_of(name).count() - usize::from(has_zero)
    };
    let lengths = lengths_in("n-prompt") + lengths_in("n-gen") + lengths_in("n-prompt-gen");
    lengths.max(1) * values_of("n-depth").count().max(1)
}

fn too_many() -> clap::Error {
    let problem = format!(
        "the lists and ranges make more than {MOST_COMBINATIONS} combinations, counting those in -p, -n, -pg and -d; give a range a step, as in 0-8192+1024"
    );
    usage_error(ErrorKind::TooManyValues, problem)
}

fn is_kept_whole(grammar: &Grammar, given: &Given) -> bool {
    let name = given.option.name();
    // `-ot` adds up in other commands, but llama-bench gives each one rows of its own.
    grammar.adds_up(name) && name != "override-tensor"
}

/// For each option, all of its values. None of the lists is empty.
fn axes(options: &[Given]) -> Result<Vec<Vec<Given>>, clap::Error> {
    let mut axes: Vec<Vec<Given>> = Vec::new();
    for given in options {
        let name = given.option.name();
        let earlier = axes.iter().position(|axis| axis[0].option.name() == name).map(|at| axes.remove(at));
        let adds_up = given.value.is_some() && !OF_THE_RUN.contains(&name);
        let mut axis = earlier.filter(|_| adds_up).unwrap_or_default();
        match &given.value {
            Some(list) if !NEVER_SWEPT.contains(&name) => {
                for value in values(list, given.option.takes())? {
                    axis.push(Given { value: Some(value), ..given.clone() });
                }
            }
            _ => axis.push(given.clone()),
        }
        if axis.len() > MOST_COMBINATIONS {
            return Err(too_many());
        }
        axes.push(axis);
    }
    Ok(axes)
}

fn values(list: &OsString, takes: Takes) -> Result<Vec<OsString>, clap::Error> {
    let text = match list.to_str() {
        Some(text) if takes != Takes::WholeValue && !Path::new(text).exists() => text,
        _ => return Ok(vec![list.clone()]),
    };
    let values = ranges::expand_list(text, ',', expand_if_range);
    let values = values.map_err(|problem| usage_error(ErrorKind::InvalidValue, problem.to_string()))?;
    Ok(values.into_iter().map(OsString::from).collect())
}

/// Only whole numbers make a range, since names such as `class-lru` and `qwen3-30b-a3b` have dashes too.
fn expand_if_range(item: &str) -> Result<Vec<String>, hotseat_lab::Error> {
    let is_numeric = item.chars().all(|sign| sign.is_ascii_digit() || "-+*".contains(sign));
    if is_numeric { ranges::expand(item) } else { Ok(vec![item.into()]) }
}

/// A row's column for an option, and what stands in it.
fn label(given: &Given) -> (String, String) {
    let name = match &given.option {
        // `-mmp 0` is the column `mmap`, and not `no_mmap`, in which 0 would say the opposite.
        Known::LlamaCpp { entry, is_negated: true } => {
            let long = entry.negations.split(' ').find_map(|spelling| spelling.strip_prefix("--"));
            long.unwrap_or(entry.name())
        }
        option => option.name(),
    };
    let value = given.value.as_ref().map_or("1".into(), |value| value.to_string_lossy());
    (name.replace('-', "_"), value.into_owned())
}
