//! Each policy's colour, dash and marker. They follow from the policy alone, never from its rank or its company.

use std::hash::Hasher;

use hotseat_cache_policies::Registry;

use crate::view::stem;

/// The colour of text and axes, which a dark theme changes.
pub(super) const INK: &str = "currentColor";

// Each colour has a contrast of at least 3 to 1 with both the light and the dark paper, so both themes use the same.
// They were chosen to lie far apart in CIELAB, also as seen with protanopia, deuteranopia and tritanopia.
const ORANGE: &str = "#e97016";
const BLUE: &str = "#1c65c0";
const GREEN: &str = "#0da862";
const MAUVE: &str = "#b068a4";
const BROWN: &str = "#a24e1c";
const VIOLET: &str = "#8244fc";
const COLOURS: [&str; 6] = [ORANGE, BLUE, GREEN, MAUVE, BROWN, VIOLET];

// As SVG's `stroke-dasharray`.
const SOLID: &str = "none";
const DASHED: &str = "4 2";
const DOTTED: &str = "1.4 1.6";
const DASH_DOT: &str = "5 1.5 1.4 1.5";
const LONG_DASHED: &str = "8 2.5";
const DASH_DOT_DOT: &str = "4 1.4 1.2 1.4 1.2 1.4";
const DASHES: [&str; 6] = [SOLID, DASHED, DOTTED, DASH_DOT, LONG_DASHED, DASH_DOT_DOT];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shape {
    Circle,
    Square,
    Up,
    Diamond,
    Down,
    Plus,
    Right,
    Star,
}

use Shape::{Circle, Diamond, Down, Plus, Right, Square, Star, Up};

/// The star is Belady's alone.
const SHAPES: [Shape; 7] = [Circle, Square, Up, Diamond, Down, Plus, Right];

/// The built-in policies with their default parameters. Any two differ in at least two of colour, dash and shape, so
/// they also differ in grey. Those that are most often drawn together differ in all three.
const BUILT_IN: &[(&str, &str, &str, Shape)] = &[
    ("foresight", ORANGE, SOLID, Circle),
    ("precedent", VIOLET, LONG_DASHED, Diamond),
    ("read-ahead", BLUE, SOLID, Up),
    ("lru", BLUE, DASHED, Square),
    ("class-lru", GREEN, DASH_DOT, Up),
    ("decayed", MAUVE, DOTTED, Down),
    ("slru", BROWN, DASH_DOT_DOT, Plus),
    ("router-score", BROWN, SOLID, Right),
    ("hybrimoe", BROWN, DASHED, Diamond),
    ("mixtral-offloading", MAUVE, DASH_DOT_DOT, Right),
    ("moe-infinity", GREEN, DOTTED, Plus),
    ("lfu", BLUE, DASH_DOT, Plus),
    ("pinned", MAUVE, SOLID, Square),
    ("arc", GREEN, LONG_DASHED, Right),
    ("s3-fifo", VIOLET, DASH_DOT_DOT, Up),
    ("sieve", BLUE, LONG_DASHED, Down),
    ("fifo", ORANGE, DASH_DOT, Down),
    ("random", VIOLET, DOTTED, Circle),
    ("belady", INK, DASHED, Star),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Style {
    pub(super) colour: &'static str,
    pub(super) dash: &'static str,
    pub(super) marker: Option<Marker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Marker {
    pub(super) shape: Shape,
    /// Only the built-in policies with their default parameters have filled markers.
    pub(super) is_filled: bool,
}

impl Style {
    /// For a line that is no policy, and that others are measured against.
    pub(super) const REFERENCE: Self = Self { colour: INK, dash: DOTTED, marker: None };
    /// For a line that describes the trace itself.
    pub(super) const TRACE: Self = Self { colour: INK, dash: SOLID, marker: None };

    /// The style of the policy that has this specification when every parameter is spelt out.
    pub(super) fn of(resolved: &str) -> Self {
        let name = stem(resolved);
        let has_defaults = || Registry::builtin().resolve(name).is_ok_and(|plain| plain.to_string() == resolved);
        if let Some(&(_, colour, dash, shape)) = BUILT_IN.iter().find(|entry| entry.0 == name)
            && has_defaults()
        {
            return Self { colour, dash, marker: Some(Marker { shape, is_filled: true }) };
        }
        // Colour and shape together take every value once in each round of this many numbers. The dash tells the
        // rounds apart.
        let round = COLOURS.len() * SHAPES.len();
        let number = style_number(resolved);
        let dash = DASHES[(number / round + number % round / COLOURS.len()) % DASHES.len()];
        let marker = Marker { shape: SHAPES[number % SHAPES.len()], is_filled: false };
        Self { colour: COLOURS[number % COLOURS.len()], dash, marker: Some(marker) }
    }
}

/// The largest prime below the 252 combinations of colour, dash and shape.
const STYLES: u64 = 251;

/// A number below [`STYLES`] for a specification.
///
/// It is linear in each parameter's value, modulo a prime. So the values of an evenly spaced sweep get different
/// numbers, and so do those of a doubling sweep, where a plain hash would make two alike now and then.
fn style_number(resolved: &str) -> usize {
    let mut parts = resolved.split(':');
    let mut number = hash(parts.next().unwrap_or_default()) % STYLES;
    for setting in parts {
        let (key, value) = setting.split_once('=').unwrap_or((setting, "1"));
        // A range's values are rounded to nine decimals.
        let value = match value.parse::<f64>() {
            Ok(value) => ((value * 1e9).round() as i128).rem_euclid(STYLES.into()) as u64,
            Err(_) => hash(value) % STYLES,
        };
        let weight = 1 + hash(key) % (STYLES - 1);
        number = (number + weight * value) % STYLES;
    }
    number as usize
}

/// Unlike the standard library's, this hash is the same in every release.
fn hash(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::ranges::expand_policy;

    fn style(specification: &str) -> Style {
        Style::of(&Registry::builtin().resolve(specification).unwrap().to_string())
    }

    #[test]
    fn every_built_in_policy_has_a_style_that_differs_from_the_others_in_two_ways() {
        for kind in Registry::builtin().kinds() {
            assert!(style(kind.name()).marker.unwrap().is_filled, "give `{}` a line in BUILT_IN", kind.name());
        }
        for (index, first) in BUILT_IN.iter().enumerate() {
            for second in &BUILT_IN[..index] {
                let alike = [first.1 == second.1, first.2 == second.2, first.3 == second.3];
                assert!(alike.iter().filter(|&&is_alike| is_alike).count() <= 1, "{first:?} and {second:?}");
            }
        }
    }

    #[test]
    fn a_style_follows_the_policy_and_not_its_spelling() {
        let default_name = Registry::builtin().resolve("default").unwrap().name();
        assert_eq!(style("default"), style(default_name));
        assert_eq!(style("SLRU:protected=0.50"), style("slru"));
        assert_ne!(style("slru:per-layer"), style("slru"));
    }

    #[test]
    fn the_values_of_a_sweep_all_differ() {
        for sweep in ["mine:a=1-251", "mine:a=0-1+0.01", "mine:b=3:a=1-1000000*2", "slru:protected=0-1+0.1"] {
            let specifications = expand_policy(sweep).unwrap();
            let styles: HashSet<Style> = specifications.iter().map(|resolved| Style::of(resolved)).collect();
            assert_eq!(styles.len(), specifications.len(), "{sweep}");
        }
    }
}
