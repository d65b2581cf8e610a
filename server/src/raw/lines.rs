//! Ending a reply at a line: llama-server's `n_indent` and `t_max_predict_ms`, with which an editor keeps a suggestion
//! within its block and its time. They follow `process_token` in llama.cpp's `tools/server/server-context.cpp`.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub(crate) struct LineLimits {
    /// The spaces and tabs with which each line after the first must start.
    pub(crate) least_indent: usize,
    /// Once so long has passed since the first token, the next line break ends the reply.
    pub(crate) most_time: Option<Duration>,
}

/// What the limits make of some text.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    GoOn,
    /// The reply ends within the text, after so many of its bytes.
    CutAt(usize),
    /// The reply ends after the text.
    OutOfTime,
}

/// Follows one reply's text.
pub(crate) struct Lines {
    limits: LineLimits,
    /// The current line's indentation, until something else has come in it. The first line's does not count.
    indent: Option<usize>,
    pub(crate) has_new_line: bool,
}

impl Lines {
    pub(crate) fn new(limits: LineLimits) -> Self {
        Self { limits, indent: None, has_new_line: false }
    }

    /// Takes the next text, which has come `elapsed` after the first token. An empty line has too little indentation.
    pub(crate) fn judge(&mut self, text: &str, elapsed: Duration) -> Verdict {
        for (at, byte) in text.bytes().enumerate() {
            self.indent = match (self.indent, byte) {
                (Some(indent), b' ' | b'\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.limits.least_indent => return Verdict::CutAt(at),
                (_, b'\n') => Some(0),
                _ => None,
            };
            self.has_new_line |= byte == b'\n';
        }
        let is_late = self.limits.most_time.is_some_and(|most| elapsed > most);
        if is_late && text.contains('\n') { Verdict::OutOfTime } else { Verdict::GoOn }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_too_little_indentation_is_cut_wherever_the_tokens_end() {
        for (text, want) in
            [("a\n  b\n\t\tc\n d\n  e", "a\n  b\n\t\tc\n "), ("a\n\n  b", "a\n"), ("a\n   b", "a\n   b")]
        {
            for size in 1..=text.len() {
                let mut lines = Lines::new(LineLimits { least_indent: 2, most_time: None });
                let mut kept = String::new();
                for start in (0..text.len()).step_by(size) {
                    let token = &text[start..text.len().min(start + size)];
                    if let Verdict::CutAt(len) = lines.judge(token, Duration::ZERO) {
                        kept.push_str(&token[..len]);
                        break;
                    }
                    kept.push_str(token);
                }
                assert_eq!(kept, want, "in tokens of {size}");
            }
        }
    }

    #[test]
    fn time_runs_out_only_at_a_line_break() {
        let mut lines = Lines::new(LineLimits { least_indent: 0, most_time: Some(Duration::from_millis(500)) });
        assert_eq!(lines.judge("a\n", Duration::from_millis(400)), Verdict::GoOn);
        assert_eq!(lines.judge("b", Duration::from_millis(600)), Verdict::GoOn);
        assert_eq!(lines.judge(";\n", Duration::from_millis(700)), Verdict::OutOfTime);
    }
}
