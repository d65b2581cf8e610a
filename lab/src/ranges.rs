//! Ranges, as llama-bench spells them: `first-last`, `first-last+step` and `first-last*factor`.
//!
//! Values stay text, since what they mean is for the caller to parse.

use crate::Error;

/// The most values in a range or a list, and the most combinations of a policy's parameters.
pub(crate) const MOST_VALUES: usize = 10_000;

/// A range's values, each with the range's unit: `10-30+10%` is `10%`, `20%` and `30%`. Text that is not written as a
/// range stands for itself.
pub fn expand(text: &str) -> Result<Vec<String>, Error> {
    // The dash in `-1` or `1e-3` is a sign.
    let is_number = text.parse::<f64>().is_ok();
    match text.split_once('-') {
        Some((first, rest)) if !first.is_empty() && !is_number => {
            let values = Range::parse(first, rest).and_then(|range| range.values());
            values.ok_or_else(|| Error::Range { text: text.to_owned() })
        }
        _ => Ok(vec![text.to_owned()]),
    }
}

/// The values of all of a list's items, each of which `expand_item` expands.
pub fn expand_list(
    list: &str,
    separator: char,
    expand_item: impl Fn(&str) -> Result<Vec<String>, Error>,
) -> Result<Vec<String>, Error> {
    let mut values = Vec::new();
    for item in list.split(separator) {
        values.extend(expand_item(item.trim())?);
        if values.len() > MOST_VALUES {
            return Err(Error::LongList);
        }
    }
    Ok(values)
}

/// Every combination of a policy's swept parameters, each a range or a list joined by `/`. The last parameter varies
/// fastest.
pub fn expand_policy(specification: &str) -> Result<Vec<String>, Error> {
    let mut parts = specification.split(':');
    let name = parts.next().unwrap_or_default();
    let mut combinations = vec![name.to_owned()];
    for setting in parts {
        let choices = expand_setting(setting)?;
        if combinations.len() * choices.len() > MOST_VALUES {
            return Err(Error::TooManyCombinations { specification: specification.to_owned() });
        }
        let mut extended = Vec::new();
        for start in &combinations {
            for choice in &choices {
                extended.push(format!("{start}:{choice}"));
            }
        }
        combinations = extended;
    }
    Ok(combinations)
}

/// `key=1/3-4` is `key=1`, `key=3` and `key=4`. A setting without a value stands for itself.
fn expand_setting(setting: &str) -> Result<Vec<String>, Error> {
    let Some((key, list)) = setting.split_once('=') else { return Ok(vec![setting.to_owned()]) };
    let values = expand_list(list, '/', expand)?;
    Ok(values.iter().map(|value| format!("{key}={value}")).collect())
}

/// A number, and the unit after it, which may be empty.
struct Quantity<'a> {
    number: f64,
    unit: &'a str,
}

impl<'a> Quantity<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let unit_start = text.find(|sign: char| sign.is_alphabetic() || sign == '%').unwrap_or(text.len());
        let number = text[..unit_start].trim().parse().ok()?;
        Some(Self { number, unit: &text[unit_start..] })
    }
}

/// How a range gets from one value to the next.
enum Step {
    Add(f64),
    Multiply(f64),
}

struct Range<'a> {
    first: f64,
    last: f64,
    step: Step,
    unit: &'a str,
}

impl<'a> Range<'a> {
    /// Reads what stands before and after the dash. Any of the three numbers may bear the unit, but those that do must
    /// agree.
    fn parse(first: &'a str, rest: &'a str) -> Option<Self> {
        let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
        let first = Quantity::parse(first)?;
        let last = Quantity::parse(last)?;
        let step = Quantity::parse(step)?;

        let mut units = [first.unit, last.unit, step.unit].into_iter().filter(|unit| !unit.is_empty());
        let unit = units.next().unwrap_or_default();
        if units.any(|other| other != unit) {
            return None;
        }
        let step = if rest.contains('*') { Step::Multiply(step.number) } else { Step::Add(step.number) };
        Some(Self { first: first.number, last: last.number, step, unit })
    }

    fn nth(&self, index: usize) -> f64 {
        match self.step {
            Step::Add(step) => self.first + step * index as f64,
            Step::Multiply(factor) => self.first * factor.powi(index as i32),
        }
    }

    /// The values, unless they do not rise, or there are none or too many.
    fn values(&self) -> Option<Vec<String>> {
        let values: Vec<String> = (0..=MOST_VALUES)
            // Rounded, so that 0.1 + 0.2 is 0.3 and within a range that ends there.
            .map(|index| (self.nth(index) * 1e9).round() / 1e9)
            .take_while(|&value| value <= self.last)
            .map(|value| format!("{value}{}", self.unit))
            .collect();
        let rises = self.nth(1) > self.first;
        if rises && (1..=MOST_VALUES).contains(&values.len()) { Some(values) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_unit_and_their_last_value() {
        for (range, values) in [
            ("96-384*2", "96 192 384"),
            ("10%-30%+10", "10% 20% 30%"),
            ("1-3MiB", "1MiB 2MiB 3MiB"),
            ("0.1-0.3+0.1", "0.1 0.2 0.3"),
            ("1e-3", "1e-3"),
        ] {
            assert_eq!(expand(range).unwrap().join(" "), values);
        }
    }

    #[test]
    fn a_range_that_is_empty_endless_or_of_mixed_units_is_refused() {
        for range in ["9-1", "1-9+0", "0-9*2", "1-10001", "1%-9MiB", "a-b"] {
            assert!(matches!(expand(range), Err(Error::Range { .. })), "{range}");
        }
    }

    #[test]
    fn a_policy_is_swept_over_every_combination_up_to_a_limit() {
        assert_eq!(
            expand_policy("p:a-b=1/3-4:per-layer").unwrap(),
            ["p:a-b=1:per-layer", "p:a-b=3:per-layer", "p:a-b=4:per-layer"]
        );
        assert_eq!(expand_policy("p:a=1-2:b=5/7").unwrap(), ["p:a=1:b=5", "p:a=1:b=7", "p:a=2:b=5", "p:a=2:b=7"]);
        assert!(matches!(expand_policy("p:a=1-9999/1-9999"), Err(Error::LongList)));
        assert!(matches!(expand_policy("p:a=1-101:b=1-100"), Err(Error::TooManyCombinations { .. })));
    }
}
