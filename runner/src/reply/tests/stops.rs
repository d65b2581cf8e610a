//! Stop strings that count only in the answer, and special tokens that are shown.

use super::*;

/// The parts of a reply that ends at the limit unless `stop` ends it, and whether that did.
fn read(tokenizer: &Tokenizer, turn: Turn, stop: &str, text: &str) -> (Parts, bool) {
    let rules = Rules { stops: vec![stop.into()], stops_skip_thoughts: true, turn: Some(turn), ..Rules::default() };
    let mut reply = Reply::new(tokenizer, rules);
    let mut events = push_text(&mut reply, text);
    events.extend(reply.finish(Stop::Limit));
    let has_stopped = events.pop() == Some(Event::Stop(Stop::String(stop.into())));
    (Parts::of(events), has_stopped)
}

#[test]
fn a_stop_string_ends_the_answer_and_not_the_thought() {
    let tokenizer = tokenizer();
    let channels = "<|channel|>analysis<|message|>a final?<|end|>assistant<|channel|>final<|message|>The final one";
    for (prompt, stop, text, thought, content) in [
        ("", "END", "<think>an END?</think>Nine. END 9", "an END?", "Nine. "),
        ("<think>\n", "END", "an END?</think>Nine. END 9", "an END?", "Nine. "),
        ("", "\n", "\n<think>\na\nb\n</think>\n\nNine.\nTen.", "a\nb", "Nine."),
        ("", "<", "<think>a < b</think>So a < b", "a < b", "So a "),
        ("", "think", "<think>I think</think>I think", "I think", "I "),
        ("", "\n", "\nNo thought.", "", ""),
        ("", "<", "<thi", "", ""),
        ("", "Nine", "<think>hm</think> Nine", "hm", ""),
        (MESSAGE_START, "final", channels, "a final?", "The "),
        (GEMMA_TURN, "ought", "<|channel>thought\nIt ought to.<channel|>It ought to.", "It ought to.", "It "),
    ] {
        let want = (Parts::text(thought, content), true);
        assert_eq!(read(&tokenizer, Turn::new(prompt, ""), stop, text), want, "{text:?}");
    }
}

#[test]
fn a_stop_string_that_is_only_in_a_thought_loses_no_text() {
    let tokenizer = tokenizer();
    let text = "<think>an END</think>\nEN";
    assert_eq!(read(&tokenizer, Turn::new("", ""), "END", text), (Parts::text("an END", "EN"), false));
    let kept = Turn { keeps_thought_in_content: true, ..Turn::new("", "") };
    assert_eq!(read(&tokenizer, kept, "\n", text), (Parts::text("", text), false));
}

#[test]
fn by_default_a_stop_string_ends_a_thought_too() {
    let tokenizer = tokenizer();
    let rules = Rules { stops: vec!["END".into()], turn: Some(Turn::new("", "")), ..Rules::default() };
    let events = push_text(&mut Reply::new(&tokenizer, rules), "<think>an END");
    assert_eq!(events.last(), Some(&Event::Stop(Stop::String("END".into()))));
}

#[test]
fn an_end_token_is_written_out_only_on_request() {
    let tokenizer = tokenizer();
    let stop = Event::Stop(Stop::EndToken(END_TOKEN));
    let shown = [content("<end>"), stop.clone()];
    let end = |rules| Reply::new(&tokenizer, rules).push(END_TOKEN);
    assert_eq!(end(Rules::default()), [stop]);
    assert_eq!(end(Rules { shows_special: true, ..Rules::default() }), shown);
    assert_eq!(end(Rules { preserved: vec![END_TOKEN], ..Rules::default() }), shown);
}
