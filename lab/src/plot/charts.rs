//! What the charts show.

use hotseat_cache_policies::MIB;
use hotseat_cache_policies::replay::{Outcome, RamOutcome, Size};
use serde_json::json;

use super::axis::{Axis, Spacing};
use super::lines::{Line, Lines, Mark, Point};
use super::rows::{Entry, Part, Rows};
use super::style::Style;
use super::{Body, Chart, Interval, Subject, Value};
use crate::measure::share_of_accesses;
use crate::study::Tier;
use crate::view::{SizeUnit, View};
use crate::{Drawn, Estimate, Measure, Ranking, Standing, VERSION, table, text};

/// Sizes whose largest is this many times their smallest get a logarithmic axis.
const LOGARITHMIC_FROM: f64 = 16.0;
/// The most points of a line in the chart `time`. With more, noise hides the lines from each other.
const MOST_STRETCHES: usize = 25;

const TIME_PARTS: [Part; 5] = [
    Part { label: "all but experts", column: "predicted_rest_ms" },
    Part { label: "CPU experts", column: "predicted_cpu_ms" },
    Part { label: "GPU experts", column: "predicted_gpu_ms" },
    Part { label: "waiting for uploads", column: "predicted_link_ms" },
    Part { label: "RAM contention", column: "predicted_contention_ms" },
];
/// It follows those in a study with a RAM cache.
const DISK_PART: Part = Part { label: "waiting for the disk", column: "predicted_disk_ms" };

/// One tier's look-ups in a part of a replay.
#[derive(Clone, Copy, Default)]
struct Lookups {
    hits: u64,
    misses: u64,
}

/// Makes the charts of a view.
pub(crate) struct Plotter<'a> {
    view: &'a View<'a>,
    /// Standings of the view's deciding ranking, the best first. Every chart has the same.
    drawn: Vec<&'a Standing>,
    /// Whether the user chose them.
    were_chosen: bool,
}

impl<'a> Plotter<'a> {
    pub(crate) fn new(view: &'a View<'a>, drawn: &Drawn) -> Self {
        Self { view, drawn: drawn.choose(&view.ranking, view.tier()), were_chosen: *drawn != Drawn::Few }
    }

    /// A ranking's figures against the cache size, or as dots if there is one size or the sizes have no common unit.
    pub(crate) fn of_ranking(&self, ranking: &Ranking) -> Chart {
        let view = self.view;
        let measure = ranking.measure;
        let name = if measure == Measure::Time { "speed" } else { measure.name() };
        let what = text::capitalised(&measure.to_string());
        let cache = view.tier().words();
        let mut notes = vec![view.definition(measure)];
        notes.extend(view.mean_note());

        if ranking.sizes.len() == 1 || view.sizes.unit.is_none() {
            let mut entries = Vec::new();
            for (index, size) in ranking.sizes.iter().enumerate() {
                for standing in self.drawn_in(ranking) {
                    let figure = value(measure, standing.by_size[index]);
                    entries.push(Entry::dot(subject(standing), size.to_string(), figure));
                }
            }
            let body = Body::Rows(Rows { x: axis(measure), parts: Vec::new(), entries });
            let title =
                if ranking.sizes.len() == 1 { self.at_median(&what) } else { format!("{what} by {cache} size") };
            notes.push(view.intervals_note("Whiskers"));
            return self.chart(name, title, body, notes, Some(measure));
        }

        let point = |index: usize, y: Value| Point {
            size: Some(ranking.sizes[index].to_string()),
            x: Value::exact(view.sizes.values[index]),
            y,
        };
        let mut lines = Vec::new();
        for standing in self.drawn_in(ranking) {
            let heights = standing.by_size.iter().map(|&estimate| value(measure, estimate));
            let points = heights.enumerate().map(|(index, y)| point(index, y)).collect();
            lines.push(Line { subject: subject(standing), points });
        }
        if measure == Measure::Time
            && let Some(speed) = view.study().and_then(|study| study.speed_without_cache)
        {
            let points = (0..ranking.sizes.len()).map(|index| point(index, Value::exact(speed))).collect();
            let (name, note) = if view.studies[0].has_ram_cache() {
                ("all in RAM", "With all in RAM there is no device cache, and the CPU computes all experts.")
            } else {
                ("no cache", "With no cache the CPU computes all experts.")
            };
            lines.push(Line { subject: Subject::other(name, Style::REFERENCE), points });
            notes.push(note.to_owned());
        }
        let body = Body::Lines(Lines {
            x: self.size_axis(),
            y: axis(measure),
            lines,
            mark: self.one_token(),
            are_jagged: false,
        });
        notes.push(view.intervals_note("Bands"));
        self.chart(name, format!("{what} against {cache} size"), body, notes, Some(measure))
    }

    /// The charts of one study that go with no table.
    pub(crate) fn details(&self) -> Vec<Chart> {
        vec![self.transfers(), self.layers(), self.time(), self.requests(), self.popularity()]
    }

    /// Where a token's predicted time went, if the study has any.
    pub(crate) fn time_spent(&self) -> Option<Chart> {
        let view = self.view;
        let median = view.median_size();
        let mut parts = TIME_PARTS.to_vec();
        if view.studies[0].has_ram_cache() {
            parts.push(DISK_PART);
        }
        let mut entries = Vec::new();
        for standing in self.drawn_at_median(view.ranking_by(Measure::Time)?) {
            let outcome = view.outcomes(standing)[median];
            let timing = outcome.timing.as_ref()?;
            let spent = timing.spent;
            let to_ms_a_token = |seconds: f64| 1e3 * seconds / timing.tokens.max(1) as f64;
            let speed = Measure::Time.estimate(outcome)?;
            let total = to_ms_a_token(spent.total());
            // To first order, a ratio and its inverse have the same relative error.
            let margin = speed.margin.map(|margin| total * margin / speed.value);
            let mut entry = Entry::dot(
                subject(standing),
                self.median_as_given(),
                value(Measure::Time, Estimate { value: total, margin }),
            );
            let seconds = [spent.rest, spent.cpu, spent.gpu, spent.link, spent.contention, spent.disk];
            entry.parts = seconds.map(to_ms_a_token)[..parts.len()].to_vec();
            entries.push(entry);
        }

        let x = Axis::new("predicted ms a token", "predicted_ms", Spacing::Linear);
        let body = Body::Rows(Rows { x, parts, entries });
        let notes = vec![
            view.definition(Measure::Time),
            "Time goes to whatever the token was waiting for.".to_owned(),
            view.intervals_note("Whiskers"),
        ];
        Some(self.chart("time-spent", self.at_median("Where the time went"), body, notes, Some(Measure::Time)))
    }

    /// What each policy moves for its misses: the device's uploads, or RAM's reads from disk.
    fn transfers(&self) -> Chart {
        let view = self.view;
        let is_ram = view.tier() == Tier::Ram;
        let misses = if is_ram { Measure::RamMisses } else { Measure::Misses };
        let moved = |outcome: &Outcome| match view.tier() {
            Tier::Device => Some(share_of_accesses(outcome, |counts| counts.uploads).times(100.0).estimate()),
            Tier::Ram => Measure::DiskReads.estimate(outcome),
        };
        let point = |(size, outcome): (&Size, &Outcome)| {
            let x = value(misses, misses.estimate(outcome)?);
            Some(Point { size: Some(size.to_string()), x, y: value(Measure::RamReads, moved(outcome)?) })
        };
        let mut lines = Vec::new();
        for standing in &self.drawn {
            let points = view.ranking.sizes.iter().zip(view.outcomes(standing)).filter_map(point).collect();
            lines.push(Line { subject: subject(standing), points });
        }

        let (name, title, y) = if is_ram {
            ("prefetching", "Disk reads against RAM misses", axis(Measure::DiskReads))
        } else {
            let y = Axis::new("uploads in % of accesses", "uploads_percent", Spacing::Linear);
            ("uploads", "Uploads against misses", y)
        };
        let body = Body::Lines(Lines { x: axis(misses), y, lines, mark: None, are_jagged: false });
        let cache = view.tier().words();
        let sizes = match view.ranking.sizes.len() - 1 {
            0 => format!("The {cache} size is {}.", view.sizes.words(0)),
            last => {
                format!("A point for each {cache} size, from {} to {}.", view.sizes.words(0), view.sizes.words(last))
            }
        };
        let notes = vec![sizes, view.intervals_note("Whiskers")];
        self.chart(name, title.to_owned(), body, notes, None)
    }

    /// The RAM cache's counts, if that is the tier that the charts are about.
    fn ram_of<'o>(&self, outcome: &'o Outcome) -> Option<&'o RamOutcome> {
        outcome.ram.as_ref().filter(|_| self.view.tier() == Tier::Ram)
    }

    fn layers(&self) -> Chart {
        let lookups = |outcome: &Outcome, layer: usize| match self.ram_of(outcome) {
            Some(ram) => Lookups { hits: ram.by_layer[layer].hits, misses: ram.by_layer[layer].misses },
            None => Lookups { hits: outcome.by_layer[layer].hits, misses: outcome.by_layer[layer].misses },
        };
        let layers = || self.view.studies[0].shape().cached_layers();
        let parts = |outcome: &Outcome| layers().map(|layer| (layer, lookups(outcome, layer))).collect();
        let note = "Totals over all requests, without intervals.".to_owned();
        self.hit_rates("layers", "Hits by layer", Axis::new("layer", "layer", Spacing::Whole), parts, note)
    }

    fn time(&self) -> Chart {
        let stretches = &self.view.studies[0].any_outcome().by_time;
        let joined = stretches.len().div_ceil(MOST_STRETCHES).max(1);
        let parts = |outcome: &Outcome| {
            let mut parts: Vec<_> =
                stretches.iter().step_by(joined).map(|&(step, _)| (step, Lookups::default())).collect();
            for (stretch, (_, device)) in outcome.by_time.iter().enumerate() {
                let ram = self.ram_of(outcome).map(|ram| ram.by_time[stretch]);
                let (_, sum) = &mut parts[stretch / joined];
                sum.hits += ram.map_or(device.hits, |ram| ram.hits);
                sum.misses += ram.map_or(device.misses, |ram| ram.misses);
            }
            parts
        };
        let note = "A point totals the steps up to the next, without an interval.".to_owned();
        self.hit_rates("time", "Hits over time", Axis::new("decode step", "first_step", Spacing::Whole), parts, note)
    }

    /// The hit rate at the median size in each of the `parts` of a replay, which are numbered along `x`.
    fn hit_rates(
        &self,
        name: &str,
        what: &str,
        x: Axis,
        parts: impl Fn(&Outcome) -> Vec<(usize, Lookups)>,
        note: String,
    ) -> Chart {
        let point = |(place, Lookups { hits, misses }): (usize, Lookups)| Point {
            size: Some(self.median_as_given()),
            x: Value::exact(place as f64),
            y: Value::exact(100.0 * hits as f64 / (hits + misses).max(1) as f64),
        };
        let mut lines = Vec::new();
        for standing in &self.drawn {
            let outcome = self.view.outcomes(standing)[self.view.median_size()];
            lines.push(Line { subject: subject(standing), points: parts(outcome).into_iter().map(point).collect() });
        }
        let label = if self.view.tier() == Tier::Ram { "hits in % of RAM's accesses" } else { "hits in % of accesses" };
        let y = Axis::new(label, "hits_percent", Spacing::Linear);
        let notes = vec!["A prefetched expert is a hit.".to_owned(), note];
        let body = Body::Lines(Lines { x, y, lines, mark: None, are_jagged: true });
        self.chart(name, self.at_median(what), body, notes, None)
    }

    /// Each request's figure in the deciding measure, with the figure of all.
    fn requests(&self) -> Chart {
        let view = self.view;
        let measure = view.ranking.measure;
        let median = view.median_size();
        let mut entries = Vec::new();
        for standing in self.drawn_at_median(&view.ranking) {
            let outcome = view.outcomes(standing)[median];
            let mut entry =
                Entry::dot(subject(standing), self.median_as_given(), value(measure, standing.by_size[median]));
            for ((request, _), part) in outcome.by_request.iter().zip(measure.parts(outcome).unwrap_or_default()) {
                if part.denominator > 0.0 {
                    entry.requests.push((*request, measure.scale() * part.numerator / part.denominator));
                }
            }
            entries.push(entry);
        }

        let body = Body::Rows(Rows { x: axis(measure), parts: Vec::new(), entries });
        let notes = vec![
            view.definition(measure),
            "A stroke for each request, and a marker for all.".to_owned(),
            view.intervals_note("Whiskers"),
        ];
        let title = self.at_median(&format!("{} by request", text::capitalised(&measure.to_string())));
        self.chart("requests", title, body, notes, Some(measure))
    }

    /// The share of all accesses that goes to the most used 1%, 2% and so on of the experts.
    fn popularity(&self) -> Chart {
        let study = &self.view.studies[0];
        let shape = study.shape();
        let mut uses = Vec::new();
        for layer in shape.cached_layers() {
            uses.extend_from_slice(&study.uses[layer * shape.experts..][..shape.experts]);
        }
        uses.sort_unstable_by(|first, second| second.cmp(first));
        let all_uses = uses.iter().sum::<u64>().max(1);

        let point = |x: f64, y: f64| Point { size: None, x: Value::exact(x), y: Value::exact(y) };
        let mut points = Vec::new();
        for percent in 0..=100 {
            let experts = uses.len() * percent / 100;
            let own_uses: u64 = uses[..experts].iter().sum();
            let share_of_experts = experts as f64 / uses.len().max(1) as f64;
            points.push(point(100.0 * share_of_experts, 100.0 * own_uses as f64 / all_uses as f64));
        }
        points.dedup();
        let diagonal = vec![point(0.0, 0.0), point(100.0, 100.0)];
        let lines = vec![
            Line { subject: Subject::other("this trace", Style::TRACE), points },
            Line { subject: Subject::other("even use", Style::REFERENCE), points: diagonal },
        ];
        let x = Axis::new("most used experts in % of all", "experts_percent", Spacing::Linear);
        let y = Axis::new("their share of uses in %", "uses_percent", Spacing::Linear);
        let note = format!(
            "{} layers, top {} of {} experts. Totals over all decode steps, without intervals.",
            shape.cached_layers().count(),
            shape.top_k,
            shape.experts,
        );
        Chart {
            name: "popularity".to_owned(),
            title: "Expert popularity".to_owned(),
            source: self.view.source(),
            body: Body::Lines(Lines { x, y, lines, mark: None, are_jagged: false }),
            notes: vec![note],
            provenance: self.provenance(None),
        }
    }

    /// A chart of policies, with the notes that every such chart needs after its own. `measure` is what it shows.
    fn chart(&self, name: &str, title: String, body: Body, mut notes: Vec<String>, measure: Option<Measure>) -> Chart {
        let view = self.view;
        notes.push(view.conditions_note());
        notes.extend(view.bounds_note(self.drawn.iter().copied(), measure));
        let replayed = view.ranking.standings.len();
        if self.drawn.len() < replayed {
            let remedy = if self.were_chosen { "" } else { "; --draw chooses which" };
            notes.push(format!("{} of {replayed} policies are drawn{remedy}.", self.drawn.len()));
        }
        Chart { name: name.to_owned(), title, source: view.source(), body, notes, provenance: self.provenance(measure) }
    }

    fn provenance(&self, measure: Option<Measure>) -> table::Row {
        let view = self.view;
        let mut row = table::row(json!({"trace": view.ranking.traces.join("; "), "conditions": view.conditions()}));
        if measure == Some(Measure::Time) {
            row.insert("machine".into(), view.machine().into());
        }
        row.insert("version".into(), VERSION.into());
        row
    }

    /// The standings of the drawn policies in one of the view's rankings, in its order.
    fn drawn_in(&self, ranking: &'a Ranking) -> impl Iterator<Item = &'a Standing> {
        let is_drawn = |standing: &&Standing| self.drawn.iter().any(|drawn| drawn.policy == standing.policy);
        ranking.standings.iter().filter(is_drawn)
    }

    /// The same in their order at the median size, the bounds last.
    fn drawn_at_median(&self, ranking: &'a Ranking) -> Vec<&'a Standing> {
        let figure = |standing: &Standing| standing.by_size[self.view.median_size()].value;
        let mut standings: Vec<&Standing> = self.drawn_in(ranking).collect();
        standings.sort_by(|first, second| ranking.measure.better_first(figure(first), figure(second)));
        standings.sort_by_key(|standing| standing.rank.is_none());
        standings
    }

    fn size_axis(&self) -> Axis {
        let sizes = &self.view.sizes;
        let least = sizes.values.iter().copied().fold(f64::INFINITY, f64::min);
        let most = sizes.values.iter().copied().fold(0.0, f64::max);
        let spacing = if least > 0.0 && most >= LOGARITHMIC_FROM * least {
            Spacing::Logarithmic
        } else if most - least >= 4.0 || sizes.unit == Some(SizeUnit::Slots) {
            Spacing::Whole
        } else {
            Spacing::Linear
        };
        let column = match sizes.unit {
            Some(SizeUnit::Percent) => "size_percent",
            Some(SizeUnit::Mib) => "size_mib",
            Some(SizeUnit::Gib) => "size_gib",
            Some(SizeUnit::Slots) | None => "slots",
        };
        let suffix = if spacing == Spacing::Logarithmic { " (log)" } else { "" };
        Axis::new(sizes.label() + suffix, column, spacing)
    }

    /// The size that just holds the experts of one token. Below it, recency is no guide.
    fn one_token(&self) -> Option<Mark> {
        let shape = self.view.study()?.shape();
        let share = shape.top_k as f64 / shape.experts as f64;
        let x = match self.view.sizes.unit? {
            SizeUnit::Slots => (shape.cached_layers().count() * shape.top_k) as f64,
            SizeUnit::Percent => 100.0 * share,
            SizeUnit::Mib => share * shape.total_bytes() as f64 / MIB,
            SizeUnit::Gib => share * shape.total_bytes() as f64 / MIB / 1024.0,
        };
        Some(Mark { x, label: "one token's experts" })
    }

    fn median_as_given(&self) -> String {
        self.view.ranking.sizes[self.view.median_size()].to_string()
    }

    fn at_median(&self, what: &str) -> String {
        format!("{what}, with a {} of {}", self.view.tier().words(), self.view.sizes.words(self.view.median_size()))
    }
}

fn subject(standing: &Standing) -> Subject {
    Subject {
        name: standing.name(),
        remark: standing.is_default().then_some("default"),
        resolved: Some(standing.resolved.clone()),
        style: Style::of(&standing.resolved),
    }
}

fn axis(measure: Measure) -> Axis {
    let column = match measure {
        Measure::Fetches => "fetches_percent",
        Measure::Misses => "misses_percent",
        Measure::RamReads => "ram_reads_percent",
        Measure::RamMisses => "ram_misses_percent",
        Measure::DiskReads => "disk_reads_percent",
        Measure::Time => "predicted_ts",
    };
    Axis::new(measure.label(), column, Spacing::Linear)
}

/// An estimate whose interval stays within the range of `measure`.
fn value(measure: Measure, estimate: Estimate) -> Value {
    let ends = estimate.low().zip(estimate.high());
    let interval = ends.map(|(low, high)| Interval { low: measure.clamp(low), high: measure.clamp(high) });
    Value { value: estimate.value, interval }
}
