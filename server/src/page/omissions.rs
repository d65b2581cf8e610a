//! Finds the text for which the Markdown parser gives no event. The model is sent all of a reply, so all is shown.

use std::ops::Range;

use pulldown_cmark::{Event, Tag, TagEnd};

/// Follows the parser through a text. Each method must be given every event, with its place in that text.
pub(super) struct Omissions<'a> {
    text: &'a str,
    /// The end of what the events so far account for. Quotes and lists account for nothing but what is in them.
    covered_to: usize,
    /// The end of the last cell of a table.
    cell_end: usize,
}

impl<'a> Omissions<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, covered_to: 0, cell_end: 0 }
    }

    /// The definitions of links, such as `[1]: https://a.test`, between the last event and this one. The parser's own
    /// list of them would not do, since it has only the first for each label.
    pub(super) fn definitions_before(&mut self, event: &Event, place: &Range<usize>) -> Option<&'a str> {
        match event {
            // Nothing may stand between the items of a list.
            Event::Start(Tag::Item) | Event::End(TagEnd::List(_)) => None,
            Event::Start(Tag::BlockQuote(_) | Tag::List(_)) => self.definitions_up_to(place.start),
            Event::End(TagEnd::BlockQuote(_) | TagEnd::Item) => self.definitions_up_to(place.end),
            _ => {
                let definitions = self.definitions_up_to(place.start);
                self.covered_to = self.covered_to.max(place.end);
                definitions
            }
        }
    }

    /// The definitions after the last event of all.
    pub(super) fn last_definitions(mut self) -> Option<&'a str> {
        self.definitions_up_to(self.text.len())
    }

    fn definitions_up_to(&mut self, end: usize) -> Option<&'a str> {
        let gap = self.text.get(self.covered_to..end)?;
        self.covered_to = end;
        // Before the first bracket are only the markers of quotes and lists.
        let definitions = &gap[gap.find('[')?..];
        definitions.contains("]:").then(|| definitions.trim_end())
    }

    /// At the end of a table's row, the cells for which the table has no column.
    pub(super) fn surplus_cells(&mut self, event: &Event, place: &Range<usize>) -> Option<&'a str> {
        match event {
            Event::End(TagEnd::TableCell) => {
                self.cell_end = place.end;
                None
            }
            Event::End(TagEnd::TableHead | TagEnd::TableRow) => {
                let rest = self.text.get(self.cell_end..place.end)?;
                let cells = rest.trim_matches(|letter: char| letter == '|' || letter.is_whitespace());
                (!cells.is_empty()).then_some(cells)
            }
            _ => None,
        }
    }
}
