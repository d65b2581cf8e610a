//! Where a chat's messages come from: a line editor on a terminal, and otherwise the lines of standard input.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotseat_runner::Error::Interrupted;
use rustyline::error::ReadlineError;
use rustyline::{
    Behavior, Cmd, ConditionalEventHandler, Config, DefaultEditor, Event, EventContext, EventHandler, KeyCode,
    KeyEvent, Modifiers, Movement, RepeatCount,
};

use crate::console::note;
use crate::files;
use crate::session::CTRL_C;

const PROMPT: &str = "> ";
const NEXT_LINE_PROMPT: &str = ". ";
/// The most messages that the history holds. It is never written to a file, since prompts are private.
const HISTORY_LEN: usize = 1000;
/// On terminals of these types rustyline does not edit, and writes its prompt to standard output.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

pub(super) enum Input {
    Editor(Box<DefaultEditor>, TypedBackslash),
    Lines(Receiver<io::Result<String>>),
}

impl Input {
    pub(super) fn open() -> Result<Self> {
        if let Some(behavior) = editor_behavior() {
            let backslash = TypedBackslash::default();
            let editor = editor(behavior, backslash.clone()).context("cannot edit lines on this terminal")?;
            return Ok(Self::Editor(Box::new(editor), backslash));
        }
        // A terminal gives more after the end of a file that was typed into it.
        if !io::stdin().is_terminal() {
            files::take_standard_input()?;
        }
        // A thread reads, so that Ctrl-C is noticed while nothing is typed.
        let (sender, lines) = mpsc::sync_channel(0);
        std::thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.send(line)));
        Ok(Self::Lines(lines))
    }

    /// `None` at the end of the input.
    pub(super) fn next_message(&mut self) -> Result<Option<String>> {
        match self {
            Self::Editor(editor, backslash) => edit_message(editor, backslash),
            Self::Lines(lines) => next_line(lines),
        }
    }
}

/// Where an editor would draw, if there can be one. Standard output gets nothing but replies unless it is the terminal.
fn editor_behavior() -> Option<Behavior> {
    let terminal_type = std::env::var("TERM").unwrap_or_default().to_ascii_lowercase();
    if !io::stdin().is_terminal() || PLAIN_TERMINALS.contains(&terminal_type.as_str()) {
        None
    } else if io::stdout().is_terminal() {
        Some(Behavior::Stdio)
    } else {
        (cfg!(windows) || File::open("/dev/tty").is_ok()).then_some(Behavior::PreferTerm)
    }
}

fn editor(behavior: Behavior, backslash: TypedBackslash) -> rustyline::Result<DefaultEditor> {
    let config = Config::builder().behavior(behavior).max_history_size(HISTORY_LEN)?.build();
    let mut editor = DefaultEditor::with_config(config)?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    // There is nothing to complete, and a terminal that does not mark pasted text sends its tabs as this key.
    editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".to_owned()));
    editor.bind_sequence(KeyEvent::ctrl('C'), EventHandler::Conditional(Box::new(ClearTypedText)));
    editor.bind_sequence(KeyEvent::from('\\'), EventHandler::Conditional(Box::new(backslash)));
    Ok(editor)
}

/// Makes Ctrl-C clear what has been typed. So it interrupts the editor only at an empty prompt.
struct ClearTypedText;

impl ConditionalEventHandler for ClearTypedText {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, context: &EventContext) -> Option<Cmd> {
        (!context.line().is_empty()).then_some(Cmd::Kill(Movement::WholeBuffer))
    }
}

/// Tells a backslash that was typed, and so asks for another line, from one that was pasted or recalled.
#[derive(Clone, Default)]
pub(super) struct TypedBackslash {
    /// The line as it was once a backslash had been typed at its end.
    line: Arc<Mutex<Option<String>>>,
}

impl TypedBackslash {
    /// Whether it is the end of a line that has been entered. It is then forgotten.
    fn ends(&self, line: &str) -> bool {
        self.line.lock().is_ok_and(|mut typed| typed.take().as_deref() == Some(line))
    }
}

impl ConditionalEventHandler for TypedBackslash {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, context: &EventContext) -> Option<Cmd> {
        if context.pos() == context.line().len() {
            *self.line.lock().ok()? = Some(format!("{}\\", context.line()));
        }
        None
    }
}

fn edit_message(editor: &mut DefaultEditor, backslash: &TypedBackslash) -> Result<Option<String>> {
    note!("");
    let mut message = String::new();
    // One Ctrl-C may have been meant for a reply that had just ended, so it takes two to lose the conversation.
    let mut has_warned = false;
    loop {
        match editor.readline(if message.is_empty() { PROMPT } else { NEXT_LINE_PROMPT }) {
            Ok(line) => {
                has_warned = false;
                message.push_str(&line);
                if !backslash.ends(&line) {
                    editor.add_history_entry(&message)?;
                    return Ok(Some(message));
                }
                message.pop();
                message.push('\n');
            }
            Err(ReadlineError::Interrupted) if !message.is_empty() => message.clear(),
            Err(ReadlineError::Interrupted) if has_warned => bail!(Interrupted),
            Err(ReadlineError::Interrupted) => {
                note!("To leave, press Ctrl-D, or Ctrl-C again.");
                has_warned = true;
            }
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                note!("error: the terminal sent text that is not UTF-8; set its encoding to UTF-8, and type it again");
            }
            Err(error) => return Err(error).context("the terminal"),
        }
    }
}

fn next_line(lines: &Receiver<io::Result<String>>) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        _ = write!(io::stderr(), "\n{PROMPT}");
    }
    loop {
        match lines.recv_timeout(Duration::from_millis(200)) {
            Ok(line) => return Ok(Some(line.context("standard input")?)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) if CTRL_C.is_raised() => bail!(Interrupted),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
}
