//! One study or several as tables and charts show them. Both take their names, units and caveats from here, so they
//! cannot disagree.

use std::path::Path;

use hotseat_cache_policies::MIB;
use hotseat_cache_policies::replay::{Outcome, Size};

use crate::study::Tier;
use crate::{Error, Measure, Ranking, Standing, Study, prediction, text};

/// The most characters of a trace's or a model's name in a chart.
const LONGEST_NAME: usize = 90;

pub(crate) struct View<'a> {
    pub(crate) studies: &'a [Study],
    /// A short name for each study's trace.
    pub(crate) trace_names: Vec<String>,
    /// By the measure that decides who wins.
    pub(crate) ranking: Ranking,
    /// By each other measure that the studies have.
    other_rankings: Vec<Ranking>,
    pub(crate) sizes: Sizes,
}

impl<'a> View<'a> {
    pub(crate) fn new(studies: &'a [Study], trace_names: &[String], measure: Measure) -> Result<Self, Error> {
        let ranking = Ranking::new(studies, measure)?;
        let has_time = studies.iter().all(|study| study.any_outcome().timing.is_some());
        let mut other_rankings = Vec::new();
        for &other in studies[0].counts().iter().chain([&Measure::Time]) {
            if other != measure && (other != Measure::Time || has_time) {
                other_rankings.push(Ranking::new(studies, other)?);
            }
        }
        let sizes = Sizes::new(studies, &ranking.sizes);
        Ok(Self { studies, trace_names: trace_names.to_vec(), ranking, other_rankings, sizes })
    }

    /// The study, if there is only one.
    pub(crate) fn study(&self) -> Option<&'a Study> {
        if let [study] = self.studies { Some(study) } else { None }
    }

    /// Whose policies and sizes are compared. A ranking has no studies that differ in it.
    pub(crate) fn tier(&self) -> Tier {
        self.studies[0].tier
    }

    /// A ranking by each measure, the deciding one first.
    pub(crate) fn rankings(&self) -> impl Iterator<Item = &Ranking> {
        std::iter::once(&self.ranking).chain(&self.other_rankings)
    }

    pub(crate) fn ranking_by(&self, measure: Measure) -> Option<&Ranking> {
        self.rankings().find(|ranking| ranking.measure == measure)
    }

    /// The index of the median size, at which the charts of one size are drawn.
    pub(crate) fn median_size(&self) -> usize {
        (self.ranking.sizes.len() - 1) / 2
    }

    /// The first study's replays of a policy, one for each size of the ranking.
    pub(crate) fn outcomes(&self, standing: &Standing) -> Vec<&'a Outcome> {
        let study = &self.studies[0];
        let contender = study.contenders.iter().find(|contender| contender.label == standing.policy);
        let contender = contender.expect("a ranking has only its studies' policies");
        self.sizes.layouts.iter().map(|&layout| &contender.outcomes[layout]).collect()
    }

    /// A policy's name for a reader, by its [`Standing::policy`].
    pub(crate) fn name_of(&self, policy: &str) -> String {
        let standing = self.ranking.standings.iter().find(|standing| standing.policy == policy);
        standing.map_or_else(|| policy.to_owned(), Standing::full_name)
    }

    /// The traces, and the model if there is one trace.
    pub(crate) fn source(&self) -> String {
        const MOST_NAMED: usize = 6;
        let count = self.studies.len();
        match self.study() {
            Some(study) if study.header.model.is_empty() => self.trace_names[0].clone(),
            Some(study) => format!("{} ({})", self.trace_names[0], text::abridge(&study.header.model, LONGEST_NAME)),
            None if count <= MOST_NAMED => format!("{count} traces: {}", text::list(&self.trace_names)),
            None => {
                let named = self.trace_names[..MOST_NAMED - 1].join(", ");
                format!("{count} traces: {named} and {} more", count - (MOST_NAMED - 1))
            }
        }
    }

    /// How the replays were run, without a full stop.
    pub(crate) fn conditions(&self) -> String {
        distinct(self.studies.iter().map(|study| study.conditions.clone())).join("; or ")
    }

    /// A sentence on how much was replayed, and how.
    pub(crate) fn conditions_note(&self) -> String {
        let steps = self.studies.iter().map(|study| study.any_outcome().steps).sum();
        let requests = self.studies.iter().map(request_count).sum();
        let extent = format!("{} in {}", text::counted(steps, "decode step"), text::counted(requests, "request"));
        format!("Replay of {extent}; {}.", self.conditions())
    }

    /// Whether figures have intervals, for which every trace needs two requests.
    pub(crate) fn has_intervals(&self) -> bool {
        self.studies.iter().all(|study| request_count(study) > 1)
    }

    /// A sentence on the intervals, which the reader sees as `marks`, or on why there are none.
    pub(crate) fn intervals_note(&self, marks: &str) -> String {
        match self.study() {
            _ if self.has_intervals() => format!("{marks}: 95% intervals over requests."),
            Some(_) => "One request, so no intervals.".to_owned(),
            None => "No intervals, since a trace has only one request.".to_owned(),
        }
    }

    /// The machine that speeds are predicted for, in words.
    pub(crate) fn machine(&self) -> String {
        distinct(self.studies.iter().map(|study| prediction::describe(&study.machine))).join("; or ")
    }

    /// A sentence that says what a measure is.
    pub(crate) fn definition(&self, measure: Measure) -> String {
        match measure {
            Measure::Fetches => "Fetches are misses + prefetches.".to_owned(),
            Measure::Misses => "A prefetched expert is no miss.".to_owned(),
            Measure::RamReads => "RAM reads are misses computed on the CPU + uploads.".to_owned(),
            Measure::RamMisses => "A RAM miss is an expert that no cache held or had prefetched.".to_owned(),
            Measure::DiskReads => "Disk reads are RAM misses + prefetches from disk.".to_owned(),
            Measure::Time => {
                let token = match self.study().and_then(|study| study.token_bytes) {
                    Some(bytes) => format!(", and {:.0} MiB of experts a token", bytes / MIB),
                    None => String::new(),
                };
                let batch = if self.studies.iter().any(has_batches) {
                    " Figures are for all requests of a batch together, not for each."
                } else {
                    ""
                };
                format!("Predicted, not measured, for {}{token}.{batch}", self.machine())
            }
        }
    }

    /// A sentence on how figures are combined, if there are several traces.
    pub(crate) fn mean_note(&self) -> Option<String> {
        let speeds = if self.ranking_by(Measure::Time).is_some() { " (geometric for speeds)" } else { "" };
        self.study().is_none().then(|| format!("Mean of the traces{speeds}, each with the same weight."))
    }

    /// A sentence on those of the policies that see the future, if there are any. `measure` is what they are shown in.
    pub(crate) fn bounds_note<'b>(
        &self,
        standings: impl Iterator<Item = &'b Standing>,
        measure: Option<Measure>,
    ) -> Option<String> {
        let bounds: Vec<&Standing> = standings.filter(|standing| standing.rank.is_none()).collect();
        let is_ram = self.tier() == Tier::Ram;
        let caveat = if is_ram { "the future" } else { "the future and is under no upload allowance" };
        // Belady is the best over a whole replay. Another policy may do its fetching in the steps that are not counted.
        let has_warmup = self.studies.iter().any(|study| study.has_warmup);
        match bounds[..] {
            [] => None,
            [bound] if bound.resolved == "belady" => Some(match measure {
                Some(Measure::Fetches | Measure::Misses | Measure::RamMisses | Measure::DiskReads) if has_warmup => {
                    format!("Belady sees {caveat}.")
                }
                Some(count) if count == self.tier().main_count() => format!("Belady sees {caveat}; it bounds {count}."),
                Some(Measure::Misses | Measure::RamMisses) => {
                    format!("Belady sees {caveat}; only prefetching can miss less.")
                }
                Some(_) => format!("Belady sees {caveat}; it is no bound here."),
                None => format!("Belady sees {caveat}."),
            }),
            [bound] => Some(format!("{} sees {caveat}.", bound.policy)),
            _ => {
                let names: Vec<&str> = bounds.iter().map(|bound| bound.policy.as_str()).collect();
                Some(format!("Each of {} sees {caveat}.", text::list(&names)))
            }
        }
    }
}

/// Whether some steps decoded several requests. Each request of a step yields one token that is no draft.
fn has_batches(study: &Study) -> bool {
    let outcome = study.any_outcome();
    outcome.tokens > outcome.steps + outcome.accepted
}

fn request_count(study: &Study) -> usize {
    study.any_outcome().by_request.len()
}

fn distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    for text in texts {
        if !kept.contains(&text) {
            kept.push(text);
        }
    }
    kept
}

/// Each trace's file name. Where two have the same, they keep their folders.
pub(crate) fn trace_names(studies: &[Study]) -> Vec<String> {
    fn file_name(study: &Study) -> &str {
        let name = &study.source.name;
        Path::new(name).file_name().and_then(|file| file.to_str()).unwrap_or(name)
    }
    let name = |study: &Study| {
        let is_shared = studies.iter().filter(|other| file_name(other) == file_name(study)).count() > 1;
        text::abridge(if is_shared { &study.source.name } else { file_name(study) }, LONGEST_NAME)
    };
    studies.iter().map(name).collect()
}

impl Standing {
    /// Its specification as it was given, but with `default` replaced by the policy that this stands for, since a
    /// figure outlives a default.
    pub(crate) fn name(&self) -> String {
        if !is_default(&self.policy) {
            return self.policy.clone();
        }
        let settings = self.policy.find(':').map_or("", |colon| &self.policy[colon..]);
        format!("{}{settings}", stem(&self.resolved))
    }

    /// Whether it was asked for as `default`.
    pub(crate) fn is_default(&self) -> bool {
        self.labels().any(|label| label.trim().eq_ignore_ascii_case("default"))
    }

    pub(crate) fn full_name(&self) -> String {
        if self.is_default() { format!("{} (default)", self.name()) } else { self.name() }
    }

    /// Every specification under which it was entered.
    pub(crate) fn labels(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.policy).chain(&self.aliases).map(String::as_str)
    }
}

/// A specification's name, without its parameters.
pub(crate) fn stem(specification: &str) -> &str {
    specification.split(':').next().unwrap_or_default()
}

fn is_default(specification: &str) -> bool {
    stem(specification).trim().eq_ignore_ascii_case("default")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SizeUnit {
    Slots,
    Percent,
    Mib,
    Gib,
}

impl SizeUnit {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Slots => "slots",
            Self::Percent => "% of experts",
            Self::Mib => "MiB",
            Self::Gib => "GiB",
        }
    }

    /// A size's number and unit, as it was typed.
    fn split(size: &Size) -> (f64, Self) {
        let text = size.to_string().to_ascii_lowercase();
        let suffixes = [("%", Self::Percent), ("mib", Self::Mib), ("gib", Self::Gib)];
        let with_unit = suffixes.into_iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
        let (number, unit) = with_unit.unwrap_or((&text, Self::Slots));
        (number.trim().parse().unwrap_or_default(), unit)
    }
}

/// A ranking's sizes in one unit: the one in which all were given, or else slots.
pub(crate) struct Sizes {
    /// There is none if they were given in several, and for several traces, whose slots differ.
    pub(crate) unit: Option<SizeUnit>,
    /// In that unit. Without one there are none.
    pub(crate) values: Vec<f64>,
    /// For the head of a table's column.
    pub(crate) headings: Vec<String>,
    /// The index of each among the first study's layouts.
    layouts: Vec<usize>,
    tier: Tier,
}

impl Sizes {
    fn new(studies: &[Study], sizes: &[Size]) -> Self {
        let tier = studies[0].tier;
        let all_layouts = &studies[0].layouts;
        let position = |size: &Size| all_layouts.iter().position(|layout| layout.size == *size);
        let layouts: Vec<usize> = sizes.iter().filter_map(position).collect();
        let mut headings: Vec<String> = sizes.iter().map(Size::to_string).collect();
        let typed: Vec<(f64, SizeUnit)> = sizes.iter().map(SizeUnit::split).collect();

        // A size of 0 goes with any unit.
        let mut units = typed.iter().filter(|(number, _)| *number > 0.0).map(|&(_, unit)| unit);
        let first_unit = units.next().unwrap_or(SizeUnit::Slots);
        if units.all(|unit| unit == first_unit) {
            let values = typed.iter().map(|&(number, _)| number).collect();
            return Self { unit: Some(first_unit), values, headings, layouts, tier };
        }
        if studies.len() > 1 {
            return Self { unit: None, values: Vec::new(), headings, layouts, tier };
        }
        let values: Vec<f64> = layouts.iter().map(|&layout| all_layouts[layout].geometry.slots() as f64).collect();
        for ((heading, slots), (_, unit)) in headings.iter_mut().zip(&values).zip(typed) {
            if unit != SizeUnit::Slots {
                *heading = format!("{slots} ({heading})");
            }
        }
        Self { unit: Some(SizeUnit::Slots), values, headings, layouts, tier }
    }

    /// As in `cache size in % of experts`.
    pub(crate) fn label(&self) -> String {
        let cache = self.tier.words();
        self.unit.map_or_else(|| format!("{cache} size"), |unit| format!("{cache} size in {}", unit.words()))
    }

    /// The same for a table, whose headings give every unit but slots.
    pub(crate) fn caption(&self) -> String {
        if self.unit == Some(SizeUnit::Slots) { self.label() } else { format!("{} size", self.tier.words()) }
    }

    /// One size for a sentence, as in `192 slots` or `25%`.
    pub(crate) fn words(&self, index: usize) -> String {
        let heading = &self.headings[index];
        match heading.split_once(" (") {
            Some((slots, typed)) => format!("{slots} slots ({typed}"),
            None => heading.parse().map_or_else(|_| heading.clone(), |slots| text::counted(slots, "slot")),
        }
    }
}
