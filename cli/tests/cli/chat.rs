//! The chat of `run`, as a person at a terminal sees it. Each test types into a real pseudo-terminal.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use rexpect::process::WaitStatus;
use rexpect::session::{PtySession, spawn_command};
use serde_json::json;

use crate::*;

const CTRL_A: &str = "\x01";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const UP: &str = "\x1b[A";
const ALT_ENTER: &str = "\x1b\r";
/// The editor asks the terminal to mark pasted text when it starts to read, and not to when it is done.
const EDITING: &str = "\x1b[?2004h";
const DONE_EDITING: &str = "\x1b[?2004l";

/// It refuses the message `show`, and its refusal has the conversation before that.
const TEMPLATE: &str = "{% if messages[-1].content == 'show' %}\
    {{ raise_exception('BEGIN' ~ (messages[:-1] | map(attribute='content') | list | tojson) ~ 'END') }}{% endif %}\
    {% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:";

struct Terminal {
    session: PtySession,
}

impl Terminal {
    /// `options` may end with a shell's redirection.
    fn start(bench: &Bench, terminal_type: &str, options: &str) -> Self {
        bench.write("chat_template.jinja", TEMPLATE);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec \"$0\" run -m . -dev cpu -t 1 {options}"), env!("CARGO_BIN_EXE_hotseat")]);
        shell.current_dir(bench.path("")).env("HOTSEAT_CACHE", bench.path("cache")).env("TERM", terminal_type);
        let mut session = spawn_command(shell, Some(120_000)).unwrap();
        session.process_mut().set_kill_timeout(Some(1000));
        Self { session }
    }

    fn press(&mut self, keys: &str) {
        self.session.send(keys).unwrap();
        self.session.flush().unwrap();
    }

    /// Returns what was shown before `text`.
    #[track_caller]
    fn wait_for(&mut self, text: &str) -> String {
        self.session.exp_string(text).unwrap()
    }

    /// Presses keys at the next prompt, the last of which makes the editor return.
    #[track_caller]
    fn enter(&mut self, keys: &str) {
        self.wait_for(EDITING);
        self.press(keys);
        self.wait_for(DONE_EDITING);
    }

    /// The content of each message that the template is given.
    #[track_caller]
    fn conversation(&mut self) -> Value {
        self.enter("show\r");
        self.wait_for("BEGIN");
        serde_json::from_str(&self.wait_for("END")).unwrap()
    }

    fn status(mut self) -> i32 {
        self.session.exp_eof().unwrap();
        match self.session.process().wait().unwrap() {
            WaitStatus::Exited(_, status) => status,
            other => panic!("{other:?}"),
        }
    }
}

/// Waits until a file has more than `len` bytes.
#[track_caller]
fn wait_for_growth(path: &Path, len: u64) {
    for _ in 0..12_000 {
        if path.metadata().is_ok_and(|file| file.len() > len) {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("{} does not grow", path.display());
}

#[test]
fn a_line_can_be_edited_cleared_and_recalled() {
    let bench = replies::reciting(&["Yes."]);
    let mut terminal = Terminal::start(&bench, "xterm", "--stats s.json");
    terminal.enter(&format!("nex\x7f{CTRL_A}o\r"));
    terminal.wait_for("Yes.");
    terminal.enter(&format!("never{CTRL_C}{UP} more\r"));
    assert_eq!(terminal.conversation(), json!(["one", "Yes.", "one more", "Yes."]));
    terminal.enter(CTRL_D);
    assert_eq!(terminal.status(), 0);
    assert_eq!(read_json(&bench.path("s.json"))["timings"]["predicted_n"], 4);
}

#[test]
fn several_lines_are_one_message_and_standard_output_has_only_replies() {
    let bench = replies::reciting(&["Yes."]);
    let mut terminal = Terminal::start(&bench, "xterm", "> out");
    terminal.enter("\x1b[200~  if a:\r\tb \\\r\r    c\r\x1b[201~Why?\r");
    terminal.enter(&format!("a{ALT_ENTER}\tb\\\r"));
    terminal.enter("c\r");
    let want = json!(["  if a:\n\tb \\\n\n    c\nWhy?", "Yes.", "a\n\tb\nc", "Yes."]);
    assert_eq!(terminal.conversation(), want);
    terminal.enter(CTRL_D);
    assert_eq!(terminal.status(), 0);
    assert_eq!(std::fs::read_to_string(bench.path("out")).unwrap(), "Yes.\nYes.\n");
}

#[test]
fn a_backslash_that_was_pasted_or_recalled_is_sent() {
    let bench = replies::reciting(&["Yes."]);
    let mut terminal = Terminal::start(&bench, "xterm", "");
    terminal.enter("a\\b \x1b[200~C:\\\x1b[201~\r");
    terminal.enter(&format!("{UP}\r"));
    assert_eq!(terminal.conversation(), json!(["a\\b C:\\", "Yes.", "a\\b C:\\", "Yes."]));
}

#[test]
fn lines_that_are_typed_ahead_are_not_lost() {
    let bench = replies::reciting(&["Yes."]);
    let mut terminal = Terminal::start(&bench, "xterm", "");
    terminal.enter("one\rtwo\r");
    terminal.wait_for(DONE_EDITING);
    assert_eq!(terminal.conversation(), json!(["one", "Yes.", "two", "Yes."]));
}

#[test]
fn ctrl_c_stops_each_reply_and_what_was_shown_stays() {
    let bench = Bench::new();
    let out = bench.path("out");
    let mut terminal = Terminal::start(&bench, "xterm", "-p one -i --ignore-eos -s 1 -c 1000000 --stats s.json > out");
    let stop_reply = |terminal: &mut Terminal, start: usize| {
        wait_for_growth(&out, start as u64 + 8);
        terminal.press(CTRL_C);
        terminal.wait_for("[Stopped]");
        std::fs::read_to_string(&out).unwrap().split_off(start)
    };
    let first = stop_reply(&mut terminal, 0);
    terminal.enter("two\r");
    let second = stop_reply(&mut terminal, first.len());

    // rexpect takes each byte for a character, so only ASCII compares.
    let ascii = |text: &str| text.replace(|character: char| !character.is_ascii(), "");
    let conversation = terminal.conversation();
    let contents: Vec<_> = conversation.as_array().unwrap().iter().map(|text| ascii(text.as_str().unwrap())).collect();
    let shown = ["one", first.strip_suffix('\n').unwrap(), "two", second.strip_suffix('\n').unwrap()];
    assert_eq!(contents, shown.map(ascii));

    terminal.enter(CTRL_C);
    terminal.wait_for("Ctrl-C again");
    terminal.enter(CTRL_C);
    assert_eq!(terminal.status(), 130);
    assert!(read_json(&bench.path("s.json"))["decode"]["tokens"].as_u64() > Some(2));
}

/// Qwen3.5 is recurrent, and Gemma 3 keeps its windows in rings.
#[test]
fn after_ctrl_c_in_a_prefill_the_chat_goes_on_as_if_the_message_had_not_been_sent() {
    for family in ["qwen3_5_moe_text", "gemma3_text", "qwen2_moe"] {
        let mut bench = Bench::new();
        bench.folder = TinyModel::recorded(family).0.save();
        let options = "--temp 0 -n 12 --ignore-eos -c 200000 -ub 1 --spec-type none";
        let mut terminal = Terminal::start(&bench, "xterm", &format!("{options} > out"));
        terminal.enter("one\r");
        terminal.enter(&format!("\x1b[200~{}\x1b[201~\r", "long ".repeat(20_000)));
        // This only makes it likely that some of the message has run. Ctrl-C must work before that too.
        std::thread::sleep(Duration::from_millis(1500));
        terminal.press(CTRL_C);
        terminal.wait_for("[Stopped before the reply]");
        terminal.enter("two\r");
        terminal.enter(CTRL_D);
        assert_eq!(terminal.status(), 0);

        bench.write("lines", "one\ntwo\n");
        let lines = std::fs::File::open(bench.path("lines")).unwrap();
        let undisturbed = bench.attempt(&format!("run -m . -dev cpu -t 1 {options}"), lines).out;
        assert_eq!(std::fs::read_to_string(bench.path("out")).unwrap(), undisturbed, "{family}");
    }
}

#[test]
fn a_message_that_is_too_long_does_not_end_the_chat() {
    let bench = replies::reciting(&["Yes."]);
    let mut terminal = Terminal::start(&bench, "xterm", "-c 64");
    terminal.enter(&format!("{}\r", "long ".repeat(20)));
    terminal.wait_for("do not fit in the context");
    terminal.enter("short\r");
    assert_eq!(terminal.conversation(), json!(["short", "Yes."]));
}

#[test]
fn a_terminal_that_cannot_edit_still_stops_a_reply() {
    let bench = Bench::new();
    let mut terminal = Terminal::start(&bench, "dumb", "--ignore-eos -s 1 -c 1000000 > out");
    terminal.wait_for("\n> ");
    terminal.press("one\n");
    wait_for_growth(&bench.path("out"), 8);
    terminal.press(CTRL_C);
    terminal.wait_for("[Stopped]");
    terminal.wait_for("> ");
    terminal.press(CTRL_D);
    assert_eq!(terminal.status(), 0);
}

#[test]
fn with_a_pipe_for_input_ctrl_c_ends_the_program() {
    let bench = replies::reciting(&["Yes."]);
    let mut command = bench.command("run -m . -dev cpu -t 1 --stats s.json");
    let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = process.stdin.take().unwrap();
    input.write_all(b"one\\\n").unwrap();
    let mut reply = String::new();
    BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut reply).unwrap();
    assert_eq!(reply, "Yes.\n");
    signal(&process, "INT");
    assert_eq!(process.wait().unwrap().code(), Some(130));
    assert_eq!(read_json(&bench.path("s.json"))["timings"]["predicted_n"], 2);
}
