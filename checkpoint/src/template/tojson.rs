//! The `tojson` filter of transformers, which is Python's `json.dumps` and escapes nothing for HTML.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

/// Far beyond any template's, and small enough that it cannot be used to fill memory.
const WIDEST_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    ascii_only: bool,
    sorted: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(WIDEST_INDENT));
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let separators = options
        .get::<Option<Value>>("separators")?
        .map(|pair| [0, 1].map(|at| pair.get_item_by_index(at).unwrap_or_default().to_string()));
    let [between_items, after_key] = separators.unwrap_or(usual);
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style =
        Style { indent, between_items, after_key, ascii_only: flag("ensure_ascii")?, sorted: flag("sort_keys")? };
    options.assert_all_used()?;
    let json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(style.write(&json, 0))
}

impl Style {
    fn write(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) => {
                self.enclose(['[', ']'], items.iter().map(|item| self.write(item, depth + 1)).collect(), depth)
            }
            Json::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sorted {
                    fields.sort_by_key(|&(key, _)| key);
                }
                let field =
                    |(key, value): (&String, _)| [self.string(key), self.write(value, depth + 1)].join(&self.after_key);
                self.enclose(['{', '}'], fields.into_iter().map(field).collect(), depth)
            }
            Json::String(text) => self.string(text),
            Json::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            other => other.to_string(),
        }
    }

    fn enclose(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let line = |depth: usize| {
            self.indent
                .filter(|_| !items.is_empty())
                .map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)))
        };
        format!(
            "{open}{}{}{}{close}",
            line(depth + 1),
            items.join(&(self.between_items.clone() + &line(depth + 1))),
            line(depth)
        )
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        let escape =
            |unit: u16| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
        if self.ascii_only { quoted.encode_utf16().map(escape).collect() } else { quoted }
    }
}

/// A float as Python prints it. Rust turns to exponents where Python does, but Python gives them a sign and two digits.
pub(super) fn float(value: f64) -> String {
    let text = format!("{value:?}");
    let exponent = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    exponent.map(|(digits, exponent)| format!("{digits}e{exponent:+03}")).unwrap_or(text)
}
