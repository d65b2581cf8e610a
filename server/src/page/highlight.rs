//! Colouring code. Each piece gets its syntax's scopes as classes, such as `s-keyword`, and the page has the colours.

use std::sync::LazyLock;

use syntect::html::{ClassStyle, ClassedHTMLGenerator};
use syntect::parsing::{SyntaxReference, SyntaxSet};
use syntect::util::LinesWithEndings;

/// The most code that is coloured in one text, in bytes.
const MOST_BYTES: usize = 64 << 10;
/// A block with a longer line stays plain, since a syntax's patterns may take quadratic time in a line.
const LONGEST_LINE: usize = 1000;

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);

/// Colours the blocks of one text.
pub(super) struct Highlighter {
    bytes_left: usize,
}

impl Highlighter {
    pub(super) fn on() -> Self {
        Self { bytes_left: MOST_BYTES }
    }

    pub(super) fn off() -> Self {
        Self { bytes_left: 0 }
    }

    /// The code as HTML, or `None` if it is to stay plain. `info` is what follows the block's opening fence.
    pub(super) fn html(&mut self, info: &str, code: &str) -> Option<String> {
        if code.is_empty() || code.len() > self.bytes_left || code.lines().any(|line| line.len() > LONGEST_LINE) {
            return None;
        }
        let syntax = syntax(info)?;
        self.bytes_left -= code.len();
        let classes = ClassStyle::SpacedPrefixed { prefix: "s-" };
        let mut generator = ClassedHTMLGenerator::new_with_class_style(syntax, &SYNTAXES, classes);
        for line in LinesWithEndings::from(code) {
            generator.parse_html_for_line_which_includes_newline(line).ok()?;
        }
        Some(generator.finalize())
    }
}

fn syntax(info: &str) -> Option<&'static SyntaxReference> {
    let language = info.split([' ', ',']).next()?.to_ascii_lowercase();
    // These are names that models write and syntect lacks. Each gets the nearest syntax that it has.
    let known = match language.as_str() {
        "" => return None,
        "typescript" | "ts" | "tsx" | "jsx" => "js",
        "shell" | "console" => "sh",
        "csharp" => "cs",
        "golang" => "go",
        "cuda" => "cpp",
        "jsonc" => "json",
        other => other,
    };
    SYNTAXES.find_syntax_by_token(known)
}
