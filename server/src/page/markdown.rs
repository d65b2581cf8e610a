//! From a reply's Markdown to HTML that is safe to put into the page.
//!
//! HTML in the reply stays text, a link can lead only to the web or to mail, and an image becomes a link. Text that
//! Markdown would hide is shown.

use axum::Json;
use pulldown_cmark::{CodeBlockKind, CowStr, Event, LinkType, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::highlight::Highlighter;
use super::omissions::Omissions;
use crate::body::Body;
use crate::refusal::{Refusal, Result};

/// The longest text that is rendered, in bytes.
const MOST_BYTES: usize = 256 << 10;

/// Texts are rendered one at a time, so that they never take more than one core from the model, nor all the threads
/// on which prompts are tokenised.
static TURN: Semaphore = Semaphore::const_new(1);

/// Answers `{"text": "…", "highlight": true}` with `{"html": "…"}`.
pub(super) async fn respond(body: Body) -> Result<Json<Value>> {
    let fields = body.fields()?;
    let text: String = fields.require("text")?;
    if text.len() > MOST_BYTES {
        return Err(Refusal::field("text", format!("it is over the limit of {MOST_BYTES} bytes for formatting")));
    }
    let highlighter = if fields.get("highlight")? == Some(true) { Highlighter::on() } else { Highlighter::off() };
    drop((fields, body));

    let turn = TURN.acquire().await.map_err(Refusal::failure)?;
    let task = move || {
        // The work goes on if the client leaves, so it is the work that holds the turn.
        let _turn = turn;
        render(&text, highlighter)
    };
    let html = tokio::task::spawn_blocking(task).await.map_err(Refusal::failure)?;
    Ok(Json(json!({"html": html})))
}

fn render(text: &str, highlighter: Highlighter) -> String {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let mut rewriter = Rewriter { highlighter, events: Vec::new(), link_ends: Vec::new(), code: None };
    let mut omissions = Omissions::new(text);
    for (event, place) in Parser::new_ext(text, options).into_offset_iter() {
        if let Some(definitions) = omissions.definitions_before(&event, &place) {
            rewriter.add_literal(definitions.into());
        }
        if let Some(cells) = omissions.surplus_cells(&event, &place) {
            rewriter.extend_last_cell(cells);
        }
        rewriter.take(event, text.get(place).unwrap_or_default());
    }
    if let Some(definitions) = omissions.last_definitions() {
        rewriter.add_literal(definitions.into());
    }
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, rewriter.events.into_iter());
    // The page's security policy forbids `style` attributes. Text cannot match these, since its `<` is escaped.
    html.replace("<th style=\"text-align: ", "<th class=\"").replace("<td style=\"text-align: ", "<td class=\"")
}

fn is_safe(address: &str) -> bool {
    let Some((scheme, _)) = address.split_once(':') else { return false };
    ["http", "https", "mailto"].iter().any(|safe| scheme.eq_ignore_ascii_case(safe))
}

/// The start of a list's item. It keeps its own number, where HTML would count up from the first.
fn item_start(source: &str) -> Event<'static> {
    let marker = source.split_whitespace().next().unwrap_or_default();
    match marker.split(['.', ')']).next().and_then(|digits| digits.parse::<u32>().ok()) {
        Some(number) => Event::Html(format!("<li value=\"{number}\">").into()),
        None => Event::Start(Tag::Item),
    }
}

const LITERAL_START: Event = Event::Html(CowStr::Borrowed("<p class=\"literal\">"));
const LITERAL_END: Event = Event::Html(CowStr::Borrowed("</p>\n"));

/// A block of code that is being read.
struct Code<'a> {
    kind: CodeBlockKind<'a>,
    text: String,
}

/// Turns the parser's events into those that are written. `Event::Html` is written as it is, and `Event::Text` escaped.
struct Rewriter<'a> {
    highlighter: Highlighter,
    events: Vec<Event<'a>>,
    /// What will end each link or image that is open, the innermost last.
    link_ends: Vec<Vec<Event<'a>>>,
    code: Option<Code<'a>>,
}

impl<'a> Rewriter<'a> {
    /// `source` is the Markdown that the event comes from.
    fn take(&mut self, event: Event<'a>, source: &str) {
        match event {
            Event::Start(Tag::HtmlBlock) => self.events.push(LITERAL_START),
            Event::End(TagEnd::HtmlBlock) => self.events.push(LITERAL_END),
            Event::Start(Tag::Item) => self.events.push(item_start(source)),
            Event::Html(text) | Event::InlineHtml(text) | Event::Text(text) => match &mut self.code {
                Some(code) => code.text.push_str(&text),
                None => self.events.push(Event::Text(text)),
            },
            // A model that starts a new line means it, as in a poem or an address.
            Event::SoftBreak => self.events.push(Event::HardBreak),
            Event::Start(Tag::Link { link_type, dest_url, title, .. }) => self.start_link(link_type, dest_url, title),
            Event::Start(Tag::Image { link_type, dest_url, title, .. }) => {
                self.start_link(link_type, dest_url, title);
                self.events.push(Event::Text("Image: ".into()));
            }
            Event::End(TagEnd::Link | TagEnd::Image) => self.end_link(),
            Event::Start(Tag::CodeBlock(kind)) => self.code = Some(Code { kind, text: String::new() }),
            Event::End(TagEnd::CodeBlock) => self.end_code(),
            other => self.events.push(other),
        }
    }

    /// Adds a paragraph that is shown as it was written.
    fn add_literal(&mut self, text: CowStr<'a>) {
        self.events.extend([LITERAL_START, Event::Text(text), LITERAL_END]);
    }

    /// Adds to the table's cell that has just ended.
    fn extend_last_cell(&mut self, surplus: &str) {
        let cell_end = self.events.pop();
        self.events.push(Event::Text(format!(" | {surplus}").into()));
        self.events.extend(cell_end);
    }

    /// A link that is not safe becomes its label, and then its address in brackets. A title follows the link.
    fn start_link(&mut self, link_type: LinkType, dest_url: CowStr<'a>, title: CowStr<'a>) {
        let mut ending = Vec::new();
        // The writer puts `mailto:` before the address of an email.
        if link_type == LinkType::Email || is_safe(&dest_url) {
            self.events.push(Event::Start(Tag::Link { link_type, dest_url, title: "".into(), id: "".into() }));
            ending.push(Event::End(TagEnd::Link));
        } else {
            ending.push(Event::Text(format!(" ({dest_url})").into()));
        }
        // Any other link has its title in its definition, which is shown.
        if link_type == LinkType::Inline && !title.is_empty() {
            ending.push(Event::Text(format!(" ({title})").into()));
        }
        self.link_ends.push(ending);
    }

    /// A link without a label gets its address for one.
    fn end_link(&mut self) {
        if let Some(Event::Start(Tag::Link { dest_url, .. })) = self.events.last() {
            self.events.push(Event::Text(dest_url.clone()));
        }
        self.events.extend(self.link_ends.pop().unwrap_or_default());
    }

    fn end_code(&mut self) {
        let Some(Code { kind, text }) = self.code.take() else { return };
        // Without its last line break, a command that is copied and pasted does not run at once.
        let text = text.strip_suffix('\n').unwrap_or(&text);
        let highlighted = match &kind {
            CodeBlockKind::Fenced(info) => self.highlighter.html(info, text),
            CodeBlockKind::Indented => None,
        };
        // The writer keeps only the first word after the opening fence, as the language.
        if let CodeBlockKind::Fenced(info) = &kind
            && let Some((_language, rest)) = info.split_once(' ')
        {
            self.add_literal(rest.to_owned().into());
        }
        self.events.push(Event::Start(Tag::CodeBlock(kind)));
        self.events.push(match highlighted {
            Some(html) => Event::Html(html.into()),
            None => Event::Text(text.to_owned().into()),
        });
        self.events.push(Event::End(TagEnd::CodeBlock));
    }
}
