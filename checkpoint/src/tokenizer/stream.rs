//! Whole characters from tokens that may each hold part of one.

/// Turns bytes into text as they come, holding back a character that is not yet complete.
///
/// ```
/// let mut stream = hotseat_checkpoint::TextStream::default();
/// assert_eq!([stream.push(b"caf\xc3"), stream.push(b"\xa9")], ["caf", "é"]);
/// ```
#[derive(Debug, Default)]
pub struct TextStream {
    pending: Vec<u8>,
}

impl TextStream {
    /// Returns the text that these bytes complete. Bytes that can never be a character become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = self.pending.split_off(self.pending.len() - if may_continue { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.pending, held)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_splits_a_character() {
        let text = "aé歪🦀z";
        for size in 1..=text.len() {
            let mut stream = TextStream::default();
            assert_eq!(text.as_bytes().chunks(size).map(|bytes| stream.push(bytes)).collect::<String>(), text);
        }
    }

    #[test]
    fn a_broken_character_does_not_hold_the_rest_back() {
        let mut stream = TextStream::default();
        assert_eq!([&b"\xe6\xad"[..], b"x", b"\xff"].map(|bytes| stream.push(bytes)), ["", "\u{fffd}x", "\u{fffd}"]);
    }
}
