//! Tables with a row for each policy. Each is ranked by a figure that it shows.

use std::collections::HashMap;

use hotseat_cache_policies::OnMiss;
use serde_json::json;

use crate::ranking::{Contestant, ranked};
use crate::study::Tier;
use crate::table::{self, Row};
use crate::view::View;
use crate::{Estimate, Measure, Prediction, Ranking, Standing, text};

/// A table, and the text that explains its cells.
pub(super) struct Table {
    pub(super) caption: String,
    pub(super) rows: Vec<Row>,
    /// If it may be divided into narrower tables, how many of its first columns each of those repeats.
    pub(super) key_columns: Option<usize>,
}

impl Table {
    /// A table that is never divided.
    pub(super) fn whole(caption: String, rows: Vec<Row>) -> Self {
        Self { caption, rows, key_columns: None }
    }

    /// A table of policies in the order of `measure`, with their ranks and names before their cells.
    fn ranked(view: &View, measure: Measure, mut caption: Vec<String>, lines: Vec<Line>) -> Self {
        let contestant = |line: &Line| Contestant { figure: line.figure, is_bound: line.standing.rank.is_none() };
        let mut rows = Vec::new();
        for place in ranked(measure, &lines.iter().map(contestant).collect::<Vec<_>>()) {
            let line = &lines[place.index];
            let mut row = table::row(json!({"#": place.rank, "policy": line.standing.full_name()}));
            row.extend(line.cells.clone());
            rows.push(row);
        }
        caption.extend(view.mean_note());
        caption.extend(view.bounds_note(view.ranking.standings.iter(), Some(measure)));
        Self { caption: caption.join(" "), rows, key_columns: Some(2) }
    }
}

/// A policy's row before it has its place.
struct Line<'a> {
    standing: &'a Standing,
    /// What it is ranked by.
    figure: f64,
    cells: Row,
}

impl<'a> Line<'a> {
    fn new(standing: &'a Standing, figure: f64) -> Self {
        Self { standing, figure, cells: Row::new() }
    }

    fn push(&mut self, heading: impl Into<String>, cell: String) {
        self.cells.insert(heading.into(), cell.into());
    }
}

/// As in `33.2 ±1.0`.
pub(super) fn with_margin(estimate: Estimate, decimals: usize) -> String {
    match estimate.margin {
        Some(margin) => format!("{:.decimals$} ±{margin:.decimals$}", estimate.value),
        None => format!("{:.decimals$}", estimate.value),
    }
}

/// A ranking's standings by their [`Standing::policy`].
fn by_policy(ranking: &Ranking) -> HashMap<&str, &Standing> {
    ranking.standings.iter().map(|standing| (standing.policy.as_str(), standing)).collect()
}

/// One measure at every size, as its chart shows it.
pub(super) fn by_size(view: &View, ranking: &Ranking) -> Table {
    let measure = ranking.measure;
    let mut lines = Vec::new();
    for standing in &ranking.standings {
        let mut line = Line::new(standing, standing.mean);
        line.push("mean", format!("{:.1}", standing.mean));
        for (heading, &estimate) in view.sizes.headings.iter().zip(&standing.by_size) {
            line.push(heading, with_margin(estimate, 1));
        }
        lines.push(line);
    }
    let caption = vec![
        format!("{} by {}, ranked by the mean over sizes.", text::capitalised(&measure.label()), view.sizes.caption()),
        view.definition(measure),
        view.intervals_note("After ±"),
    ];
    Table::ranked(view, measure, caption, lines)
}

/// Every measure at the size with this index.
pub(super) fn at_size(view: &View, size: usize) -> Table {
    let deciding = view.ranking.measure;
    let standings = view.ranking.standings.iter();
    let mut lines: Vec<Line> = standings.map(|standing| Line::new(standing, standing.by_size[size].value)).collect();
    let mut caption = vec![
        format!(
            "With a {} of {}, ranked by {deciding}. Counts are in % of accesses.",
            view.tier().words(),
            view.sizes.words(size)
        ),
        view.intervals_note("After ±"),
    ];
    let mut measures = Measure::ALL.to_vec();
    if deciding == Measure::Time {
        // On a narrow screen the last column is out of sight.
        measures.sort_by_key(|&measure| measure != deciding);
    }
    for ranking in measures.into_iter().filter_map(|measure| view.ranking_by(measure)) {
        let standings = by_policy(ranking);
        for line in &mut lines {
            let estimate = standings[line.standing.policy.as_str()].by_size[size];
            line.push(ranking.measure.heading(), with_margin(estimate, 1));
        }
        // The tables of the other sizes follow at once, so the first explains for all.
        if size == 0 && ranking.measure != Measure::Misses {
            caption.push(view.definition(ranking.measure));
        }
    }
    Table::ranked(view, deciding, caption, lines)
}

/// All the counts in one cell for each size.
pub(super) fn counts_by_size(view: &View) -> Table {
    let counts = view.studies[0].counts();
    let deciding = if view.ranking.measure == Measure::Time { view.tier().main_count() } else { view.ranking.measure };
    let rankings: Vec<_> = counts.iter().filter_map(|&measure| view.ranking_by(measure)).map(by_policy).collect();
    let mut lines = Vec::new();
    for standing in view.ranking_by(deciding).iter().flat_map(|ranking| &ranking.standings) {
        let mut line = Line::new(standing, standing.mean);
        for (size, heading) in view.sizes.headings.iter().enumerate() {
            let figures = rankings.iter().map(|standings| standings[standing.policy.as_str()].by_size[size].value);
            line.push(heading, slashed(figures));
        }
        lines.push(line);
    }
    let names = text::capitalised(&counts.iter().map(Measure::to_string).collect::<Vec<_>>().join(" / "));
    let mut caption =
        vec![format!("{names} in % of accesses by {}, ranked by the mean of {deciding}.", view.sizes.caption())];
    let explained = [Measure::RamReads, Measure::DiskReads].into_iter().filter(|measure| counts.contains(measure));
    caption.extend(explained.map(|measure| view.definition(measure)));
    Table::ranked(view, deciding, caption, lines)
}

/// As in `29.0 / 8.7 / 30.1`.
fn slashed(figures: impl Iterator<Item = f64>) -> String {
    figures.map(|figure| format!("{figure:.1}")).collect::<Vec<_>>().join(" / ")
}

/// One study's predicted speed in each miss mode, if it has any and is about the device's cache.
pub(super) fn by_miss_mode(view: &View) -> Option<Table> {
    let study = view.study().filter(|study| study.tier == Tier::Device)?;
    let (mode, speed): (&str, fn(&Prediction) -> f64) = match study.any_outcome().timing.as_ref()?.on_miss {
        OnMiss::Upload => ("upload", |prediction| prediction.upload),
        OnMiss::Split(_) => ("split", |prediction| prediction.split),
        _ => ("cpu", |prediction| prediction.cpu),
    };
    let mut lines = Vec::new();
    for standing in &view.ranking.standings {
        let predictions = view.outcomes(standing).into_iter().map(|outcome| study.predict(outcome));
        let predictions: Vec<Prediction> = predictions.collect::<Option<_>>()?;
        let mut line = Line::new(standing, predictions.iter().map(speed).sum::<f64>() / predictions.len() as f64);
        for (heading, prediction) in view.sizes.headings.iter().zip(predictions) {
            line.push(heading, slashed([prediction.cpu, prediction.upload, prediction.split].into_iter()));
        }
        lines.push(line);
    }
    let caption = vec![
        format!(
            "Predicted tok/s with --on-miss cpu / upload / split by {}, ranked by the mean for {mode}.",
            view.sizes.caption()
        ),
        view.definition(Measure::Time),
        format!("With {}: {:.1}.", study.words_for_no_cache(), study.speed_without_cache?),
        format!("Waiting for uploads breaks even at {:.0}% hits.", 100.0 * study.machine.break_even_hit_rate()),
    ];
    Some(Table::ranked(view, Measure::Time, caption, lines))
}

/// The summary's measure on each trace, as a mean over the summary's sizes. `views` are those of the single traces.
pub(super) fn by_trace(summary: &View, views: &[View]) -> Table {
    let ranking = &summary.ranking;
    let mut lines = Vec::new();
    for standing in &ranking.standings {
        let mut line = Line::new(standing, standing.mean);
        line.push("all", format!("{:.1}", standing.mean));
        for (index, view) in views.iter().enumerate() {
            let is_same = |own: &&Standing| own.labels().any(|label| label == standing.policy);
            let Some(own) = view.ranking.standings.iter().find(is_same) else { continue };
            let figures = view.ranking.sizes.iter().zip(&own.by_size).filter(|(size, _)| ranking.sizes.contains(size));
            let mean = figures.map(|(_, estimate)| estimate.value).sum::<f64>() / ranking.sizes.len() as f64;
            line.push(format!("trace {}", index + 1), format!("{mean:.1}"));
        }
        lines.push(line);
    }
    let numbered = summary.trace_names.iter().enumerate().map(|(index, name)| format!("{} is {name}", index + 1));
    let mut caption = vec![
        format!("{} on each trace, as a mean over the sizes.", text::capitalised(&ranking.measure.label())),
        format!("Trace {}.", text::list(&numbered.collect::<Vec<_>>())),
    ];
    if ranking.measure == Measure::Time {
        caption.push(summary.definition(Measure::Time));
    }
    Table::ranked(summary, ranking.measure, caption, lines)
}

/// A sentence on the policies and sizes that only some of the traces have, if there are any.
pub(super) fn left_out(summary: &View, views: &[View]) -> Option<String> {
    let summed_up = |policy: &str| summary.ranking.standings.iter().flat_map(Standing::labels).any(|own| own == policy);
    let mut missing = Vec::new();
    for ranking in views.iter().map(|view| &view.ranking) {
        let policies = ranking.standings.iter().map(|standing| standing.policy.clone());
        let sizes = ranking.sizes.iter().filter(|size| !summary.ranking.sizes.contains(size));
        for item in policies.filter(|policy| !summed_up(policy)).chain(sizes.map(|size| format!("the size {size}"))) {
            if !missing.contains(&item) {
                missing.push(item);
            }
        }
    }
    (!missing.is_empty()).then(|| format!("Left out, as not suiting every trace: {}.", text::list(&missing)))
}

/// Sentences on the policies that were entered under several names, if there are any.
pub(super) fn aliases(view: &View) -> Option<String> {
    let repeated = view.ranking.standings.iter().filter(|standing| !standing.aliases.is_empty());
    let sentence = |standing: &Standing| {
        format!("{} are one policy, which is listed once.", text::list(&standing.labels().collect::<Vec<_>>()))
    };
    let sentences: Vec<String> = repeated.map(sentence).collect();
    (!sentences.is_empty()).then(|| sentences.join(" "))
}
