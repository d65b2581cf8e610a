//! Ranges, as llama-bench spells them: `first-last`, `first-last+step` and `first-last*factor`.

const MOST_VALUES: usize = 10_000;

/// A range's values, each with the range's unit. Any other text stands for itself.
pub(crate) fn expand(text: &str) -> Result<Vec<String>, String> {
    let is_unit = |c: char| c.is_alphabetic() || c == '%';
    let Some((first, rest)) =
        text.split_once('-').filter(|(first, _)| !first.is_empty() && text.parse::<f64>().is_err())
    else {
        return Ok(vec![text.into()]);
    };
    let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
    let parts =
        [first, last, step].map(|part| part.trim().split_at(part.trim().find(is_unit).unwrap_or(part.trim().len())));
    let unit = parts.iter().map(|(_, unit)| *unit).max().unwrap_or_default();
    let malformed =
        || format!("`{text}` is no range of at most {MOST_VALUES} values; write first-last+step or first-last*factor");
    let numbers =
        parts.map(|(number, own)| number.trim().parse::<f64>().ok().filter(|_| own.is_empty() || own == unit));
    let [Some(first), Some(last), Some(step)] = numbers else { return Err(malformed()) };
    let nth = |n: usize| if rest.contains('*') { first * step.powi(n as i32) } else { first + step * n as f64 };
    // Rounded, so that 0.1 + 0.2 is 0.3 and within a range that ends there.
    let values = (0..=MOST_VALUES).map(|n| (nth(n) * 1e9).round() / 1e9).take_while(|&value| value <= last);
    let values: Vec<_> = values.map(|value| format!("{value}{unit}")).collect();
    if nth(1) > first && (1..=MOST_VALUES).contains(&values.len()) { Ok(values) } else { Err(malformed()) }
}

/// The values of all of a list's items.
pub(crate) fn expand_list(
    list: &str,
    separator: char,
    expand: fn(&str) -> Result<Vec<String>, String>,
) -> Result<Vec<String>, String> {
    list.split(separator).try_fold(Vec::new(), |mut values, item| {
        values.extend(expand(item.trim())?);
        if values.len() > MOST_VALUES { Err(format!("a list has more than {MOST_VALUES} values")) } else { Ok(values) }
    })
}

/// Every combination of a policy's swept parameters, each a range or a list joined by `/`.
pub(crate) fn expand_policy(specification: &str) -> Result<Vec<String>, String> {
    let mut settings = specification.split(':');
    let name = settings.next().unwrap_or_default().to_owned();
    settings.try_fold(vec![name], |so_far, setting| {
        let choices = match setting.split_once('=') {
            Some((key, values)) => {
                let values = expand_list(values, '/', expand)?;
                values.iter().map(|value| format!("{key}={value}")).collect()
            }
            None => vec![setting.to_owned()],
        };
        if so_far.len() * choices.len() > MOST_VALUES {
            return Err(format!("`{specification}` has more than {MOST_VALUES} combinations"));
        }
        Ok(so_far.iter().flat_map(|start| choices.iter().map(move |choice| format!("{start}:{choice}"))).collect())
    })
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
        assert!(["9-1", "1-9+0", "0-9*2", "1%-9MiB", "a-b"].iter().all(|range| expand(range).is_err()));
        assert!(expand_policy("p:a=1-9999/1-9999").unwrap_err().contains("more than 10000"));
        assert_eq!(
            expand_policy("p:a-b=1/3-4:per-layer").unwrap(),
            ["p:a-b=1:per-layer", "p:a-b=3:per-layer", "p:a-b=4:per-layer"]
        );
    }
}
