//! What a study's charts show.

use hotseat_cache_policies::replay::Outcome;
use hotseat_cache_policies::{Counts, Geometry};

use super::{Chart, Mark, Point, Series, Style, YAxis};
use crate::study::percent_of_accesses;
use crate::{Contender, Study};

const MISSES_LABEL: &str = "misses, % of accesses";
const HITS_LABEL: &str = "hits, %";

impl Study {
    /// The charts `misses`, `uploads`, `layers`, `time`, `requests` and `popularity`, in that order. The third to the
    /// fifth show one size only: the median.
    pub fn charts(&self) -> Vec<Chart> {
        let view = View::new(self);
        vec![view.misses(), view.uploads(), view.layers(), view.time(), view.requests(), popularity(self)]
    }
}

/// A study in the order in which charts show it.
struct View<'a> {
    study: &'a Study,
    ranked: Vec<&'a Contender>,
    /// The indices of the study's layouts, from the fewest slots to the most.
    ascending: Vec<usize>,
    /// The index of the layout with the median number of slots.
    median: usize,
}

impl<'a> View<'a> {
    fn new(study: &'a Study) -> Self {
        let mut ascending: Vec<usize> = (0..study.layouts.len()).collect();
        ascending.sort_by_key(|&index| study.layouts[index].geometry.slots());
        let median = ascending[(ascending.len() - 1) / 2];
        Self { study, ranked: study.ranked(), ascending, median }
    }

    fn misses(&self) -> Chart {
        let shape = &self.study.header.shape;
        let experts_of_a_token = shape.cached_layers().count() * shape.top_k;
        Chart {
            name: "misses",
            title: "Miss rate against cache size".to_owned(),
            x_label: "slots",
            y_axis: YAxis::Quantity(MISSES_LABEL),
            series: self.over_sizes(|geometry, total| Point { x: geometry.slots() as f64, y: miss_percent(total) }),
            mark: Some(Mark { x: experts_of_a_token as f64, label: "one token's experts" }),
        }
    }

    fn uploads(&self) -> Chart {
        Chart {
            name: "uploads",
            title: "Uploads against misses, size by size".to_owned(),
            x_label: MISSES_LABEL,
            y_axis: YAxis::Quantity("uploads, % of accesses"),
            series: self.over_sizes(|_, total| Point { x: miss_percent(total), y: upload_percent(total) }),
            mark: None,
        }
    }

    fn layers(&self) -> Chart {
        let points = |outcome: &Outcome| {
            let layers = self.study.header.shape.cached_layers();
            layers.map(|layer| Point { x: layer as f64, y: hit_percent(&outcome.by_layer[layer]) }).collect()
        };
        Chart {
            name: "layers",
            title: self.title_at_median("Hit rate by layer"),
            x_label: "layer",
            y_axis: YAxis::Quantity(HITS_LABEL),
            series: self.at_median(points),
            mark: None,
        }
    }

    fn time(&self) -> Chart {
        let points = |outcome: &Outcome| {
            outcome.by_time.iter().map(|(step, counts)| Point { x: *step as f64, y: hit_percent(counts) }).collect()
        };
        Chart {
            name: "time",
            title: self.title_at_median("Hit rate over time"),
            x_label: "decode step",
            y_axis: YAxis::Quantity(HITS_LABEL),
            series: self.at_median(points),
            mark: None,
        }
    }

    /// A row of dots for each policy, the best at the top, with a dot for each request.
    fn requests(&self) -> Chart {
        let mut series = Vec::new();
        for (index, contender) in self.ranked.iter().enumerate() {
            let row = (self.ranked.len() - index) as f64;
            let requests = &contender.outcomes[self.median].by_request;
            let points = requests.iter().map(|(_, counts)| Point { x: miss_percent(counts), y: row }).collect();
            series.push(Series { label: label(contender), style: Style::Dots, points });
        }
        Chart {
            name: "requests",
            title: self.title_at_median("Each request's miss rate"),
            x_label: MISSES_LABEL,
            y_axis: YAxis::Rows,
            series,
            mark: None,
        }
    }

    /// A line for each policy, with a `point` for its total counts at each size.
    fn over_sizes(&self, point: impl Fn(&Geometry, &Counts) -> Point) -> Vec<Series> {
        let mut series = Vec::new();
        for contender in &self.ranked {
            let at = |&index: &usize| point(&self.study.layouts[index].geometry, &contender.outcomes[index].total);
            series.push(line(contender, Style::LineWithDots, self.ascending.iter().map(at).collect()));
        }
        series
    }

    /// A line for each policy, through the `points` of its outcome at the median size.
    fn at_median(&self, points: impl Fn(&Outcome) -> Vec<Point>) -> Vec<Series> {
        self.ranked
            .iter()
            .map(|contender| line(contender, Style::Line, points(&contender.outcomes[self.median])))
            .collect()
    }

    fn title_at_median(&self, title: &str) -> String {
        format!("{title}, at a size of {}", self.study.layouts[self.median].size)
    }
}

/// A policy's line. A bound's is drawn as a reference, whatever `style` the others have.
fn line(contender: &Contender, style: Style, points: Vec<Point>) -> Series {
    let style = if contender.is_bound { Style::Reference } else { style };
    Series { label: label(contender), style, points }
}

fn label(contender: &Contender) -> String {
    if contender.is_bound { format!("{} (bound)", contender.label) } else { contender.label.clone() }
}

fn hit_percent(counts: &Counts) -> f64 {
    percent_of_accesses(counts.hits, counts)
}

fn miss_percent(counts: &Counts) -> f64 {
    percent_of_accesses(counts.misses, counts)
}

fn upload_percent(counts: &Counts) -> f64 {
    percent_of_accesses(counts.uploads, counts)
}

/// The share of all accesses that goes to the most used 1%, 2% and so on of the experts.
fn popularity(study: &Study) -> Chart {
    let shape = &study.header.shape;
    let mut uses = Vec::new();
    for layer in shape.cached_layers() {
        uses.extend_from_slice(&study.uses[layer * shape.experts..][..shape.experts]);
    }
    uses.sort_unstable_by(|a, b| b.cmp(a));
    let all_accesses = uses.iter().sum::<u64>().max(1);

    let mut points = Vec::new();
    for percent in 0..=100 {
        let experts = uses.len() * percent / 100;
        let accesses: u64 = uses[..experts].iter().sum();
        points.push(Point {
            x: 100.0 * experts as f64 / uses.len() as f64,
            y: 100.0 * accesses as f64 / all_accesses as f64,
        });
    }
    let diagonal = vec![Point { x: 0.0, y: 0.0 }, Point { x: 100.0, y: 100.0 }];
    Chart {
        name: "popularity",
        title: "Expert popularity".to_owned(),
        x_label: "most used experts, % of all",
        y_axis: YAxis::Quantity("their share of accesses, %"),
        series: vec![
            Series { label: "this trace".to_owned(), style: Style::Line, points },
            Series { label: "even use".to_owned(), style: Style::Reference, points: diagonal },
        ],
        mark: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::study;

    #[test]
    fn sizes_ascend_and_single_size_charts_take_the_median() {
        let charts = study("belady,lru", "3,1,2").charts();
        let lru = &charts[0].series[0];
        assert_eq!(lru.label, "lru");
        let misses_of_six = |slots: f64, misses: f64| Point { x: slots, y: 100.0 * misses / 6.0 };
        assert_eq!(lru.points, [misses_of_six(1.0, 6.0), misses_of_six(2.0, 5.0), misses_of_six(3.0, 3.0)]);
        assert_eq!(charts[0].series[1].style, Style::Reference);
        assert_eq!(charts[2].title, "Hit rate by layer, at a size of 2");
    }

    #[test]
    fn popularity_adds_up_the_most_used_experts_first() {
        // The four experts are used 3, 2, 1 and 0 times.
        let chart = popularity(&study("lru", "2"));
        let points = &chart.series[0].points;
        assert_eq!(points[25], Point { x: 25.0, y: 50.0 });
        assert_eq!(points[50], Point { x: 50.0, y: 500.0 / 6.0 });
        assert_eq!(points[75], Point { x: 75.0, y: 100.0 });
    }
}
