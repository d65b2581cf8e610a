//! What a study's plots show.

use hotseat_cache_policies::Counts;
use hotseat_cache_policies::replay::Outcome;

use super::plot::{Chart, Point, Series, Style};
use super::study::{Contender, Study};

fn percent(part: u64, counts: &Counts) -> f64 {
    100.0 * part as f64 / counts.accesses().max(1) as f64
}

pub(super) fn of(study: &Study) -> Vec<Chart> {
    let (shape, ranked) = (&study.header.shape, study.ranked());
    let layers = shape.cached_layers().count();
    let mut by_slots: Vec<usize> = (0..study.sizes.len()).collect();
    by_slots.sort_by_key(|&size| study.sizes[size].1.slots());
    let middle = by_slots[(by_slots.len() - 1) / 2];
    let at_middle = |title: &str| format!("{title}, at a size of {}", study.sizes[middle].0);

    let series = |style, points: &dyn Fn(usize, &Contender) -> Vec<Point>| -> Vec<Series> {
        let one = |(rank, contender): (usize, &&Contender)| Series {
            label: if contender.is_bound { format!("{} (bound)", contender.label) } else { contender.label.clone() },
            style: if contender.is_bound && style != Style::Dots { Style::Bound } else { style },
            points: points(rank, contender),
        };
        ranked.iter().enumerate().map(one).collect()
    };
    let over_sizes = |point: &dyn Fn(usize, &Counts) -> Point| {
        series(Style::Marked, &|_, contender| {
            by_slots.iter().map(|&size| point(size, &contender.outcomes[size].total)).collect()
        })
    };
    let hit_rates = |parts: &dyn Fn(&Outcome) -> Vec<(usize, Counts)>| {
        let point = |(at, counts): (usize, Counts)| (at as f64, percent(counts.hits, &counts));
        series(Style::Line, &|_, contender| parts(&contender.outcomes[middle]).into_iter().map(point).collect())
    };
    let spread = series(Style::Dots, &|rank, contender| {
        let requests = contender.outcomes[middle].by_request.iter();
        requests.map(|(_, counts)| (percent(counts.misses, counts), (ranked.len() - rank) as f64)).collect()
    });

    let chart = |name, title: &str, x_label, y_label, series| Chart {
        name,
        title: title.into(),
        x_label,
        y_label,
        series,
        mark: None,
    };
    let misses = over_sizes(&|size, counts| (study.sizes[size].1.slots() as f64, percent(counts.misses, counts)));
    let trade = over_sizes(&|_, counts| (percent(counts.misses, counts), percent(counts.uploads, counts)));
    let by_layer = hit_rates(&|outcome| shape.cached_layers().map(|layer| (layer, outcome.by_layer[layer])).collect());
    vec![
        Chart {
            mark: Some(((layers * shape.top_k) as f64, "one token's experts")),
            ..chart("misses", "Miss rate against cache size", "slots", "misses, % of accesses", misses)
        },
        chart(
            "uploads",
            "Uploads against misses, size by size",
            "misses, % of accesses",
            "uploads, % of accesses",
            trade,
        ),
        chart("layers", &at_middle("Hit rate by layer"), "layer", "hits, %", by_layer),
        chart(
            "time",
            &at_middle("Hit rate over time"),
            "decode step",
            "hits, %",
            hit_rates(&|outcome| outcome.by_time.clone()),
        ),
        chart("requests", &at_middle("Each request's miss rate"), "misses, % of accesses", "", spread),
        chart(
            "popularity",
            "Expert popularity",
            "most used experts, % of all",
            "their share of accesses, %",
            popularity(study),
        ),
    ]
}

fn popularity(study: &Study) -> Vec<Series> {
    let shape = &study.header.shape;
    let mut uses: Vec<u64> = shape
        .cached_layers()
        .flat_map(|layer| &study.profile[layer * shape.experts..][..shape.experts])
        .copied()
        .collect();
    uses.sort_unstable_by(|a, b| b.cmp(a));
    let share = |count: usize| uses[..count].iter().sum::<u64>() as f64;
    let point =
        |count: usize| (100.0 * count as f64 / uses.len() as f64, 100.0 * share(count) / share(uses.len()).max(1.0));
    vec![
        Series {
            label: "this trace".into(),
            style: Style::Line,
            points: (0..=100).map(|step| point(uses.len() * step / 100)).collect(),
        },
        Series { label: "even use".into(), style: Style::Bound, points: vec![(0.0, 0.0), (100.0, 100.0)] },
    ]
}
