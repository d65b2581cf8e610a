//! Studies for a reader: the answer first, then the tables and charts that bear it out.

mod answer;
mod html;
mod tables;
#[cfg(test)]
mod tests;

use tables::Table;

use crate::plot::Plotter;
use crate::table::{self, Row};
use crate::view::{self, View};
use crate::{Chart, Drawn, Error, Measure, Ranking, Study, VERSION, text};

/// The most sizes that each get a table of their own, with every measure and its interval.
const MOST_SIZES_APART: usize = 3;

/// The choices of a [`Report`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Presentation {
    /// What decides who wins. The default is [`Measure::deciding`].
    pub measure: Option<Measure>,
    /// The policies in the charts.
    pub drawn: Drawn,
}

/// One study or several, as Markdown, as a page of HTML, or as charts. Several get a summary before their own sections.
pub struct Report<'a> {
    /// Across the studies, if there are several and they have a policy and a size in common.
    summary: Option<View<'a>>,
    /// One for each study.
    views: Vec<View<'a>>,
    presentation: Presentation,
}

/// A part of a report. Its text is not yet escaped.
enum Block {
    Heading(String),
    Subheading(String),
    /// The sentences that say who wins.
    Answer(String),
    Paragraph(String),
    /// Where the figures came from.
    SmallPrint(String),
    Table(Table),
    Chart(Box<Chart>),
}

/// How much of a study is shown.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    /// For a terminal: no charts, and no table that mostly repeats another.
    Brief,
    Full,
}

impl<'a> Report<'a> {
    /// Ranks the studies. It refuses a measure that one of them lacks, and a policy to draw that all of them lack.
    pub fn new(studies: &'a [Study], presentation: &Presentation) -> Result<Self, Error> {
        let measure = presentation.measure.unwrap_or_else(|| Measure::deciding(studies));
        let names = view::trace_names(studies);
        let mut views = Vec::new();
        for index in 0..studies.len() {
            views.push(View::new(&studies[index..=index], &names[index..=index], measure)?);
        }
        presentation.drawn.check_rankings(views.iter().map(|view| &view.ranking))?;

        let mut summary = None;
        if studies.len() > 1 {
            match View::new(studies, &names, measure) {
                Ok(view) => summary = Some(view),
                // The report says so, and the studies' own sections still stand.
                Err(Error::NothingInCommon) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self { summary, views, presentation: presentation.clone() })
    }

    /// The answer and the main tables.
    pub fn markdown(&self) -> String {
        let mut paragraphs = Vec::new();
        for block in self.blocks(Extent::Brief) {
            match block {
                Block::Heading(title) => paragraphs.push(format!("## {}\n", text::one_line(&title))),
                Block::Answer(words) | Block::Paragraph(words) => paragraphs.push(text::one_line(&words) + "\n"),
                Block::Table(table) => {
                    paragraphs.push(text::one_line(&table.caption) + "\n");
                    paragraphs.push(table::markdown(&table.rows));
                }
                Block::Subheading(_) | Block::SmallPrint(_) | Block::Chart(_) => {}
            }
        }
        paragraphs.join("\n")
    }

    /// One self-contained page with every table and chart. It has no script, and fetches nothing.
    pub fn html(&self) -> String {
        html::page(&self.blocks(Extent::Full))
    }

    /// Each study's charts: `fetches`, `misses`, `ram-reads`, `uploads`, `layers`, `time`, `requests`, `popularity`,
    /// and with predicted times `speed` and `time-spent`. A RAM cache adds `disk-reads`. Where RAM's policies are
    /// compared, `ram-misses` and `prefetching` stand in place of the first four. With several studies each name starts with its study's
    /// number, as in `2-misses`, and `summary` is the chart across them.
    pub fn charts(&self) -> Vec<Chart> {
        let chart = |block| if let Block::Chart(chart) = block { Some(*chart) } else { None };
        self.blocks(Extent::Full).into_iter().filter_map(chart).collect()
    }

    /// The answer for a program: [`Ranking::winner_rows`](crate::Ranking::winner_rows) after a column `trace`, which is
    /// null in the rows of the summary.
    pub fn winner_rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for view in self.summary.iter().chain(&self.views) {
            let trace = view.study().map(|study| study.source.name.as_str());
            for winner in view.ranking.winner_rows() {
                let mut row = Row::from_iter([("trace".to_owned(), trace.into())]);
                row.extend(winner);
                rows.push(row);
            }
        }
        rows
    }

    fn blocks(&self, extent: Extent) -> Vec<Block> {
        let mut blocks = Vec::new();
        let are_several = self.views.len() > 1;
        if are_several {
            blocks.push(Block::Heading(format!("Across {} traces", self.views.len())));
            match &self.summary {
                Some(summary) => blocks.extend(self.summary_blocks(summary, extent)),
                None => blocks.push(Block::Answer(format!("There is no summary: {}.", Error::NothingInCommon))),
            }
        }
        for (index, view) in self.views.iter().enumerate() {
            for mut block in self.study_blocks(view, extent) {
                if are_several && let Block::Chart(chart) = &mut block {
                    chart.name = format!("{}-{}", index + 1, chart.name);
                }
                blocks.push(block);
            }
        }
        blocks
    }

    /// Who wins, in words and in a table.
    fn answer_blocks(&self, view: &View) -> Vec<Block> {
        let mut blocks = vec![Block::Answer(answer::sentences(view))];
        let lacks_time = |study: &Study| study.machine_was_given() && study.measure() != Measure::Time;
        if self.presentation.measure.is_none()
            && let Some(study) = view.studies.iter().find(|study| lacks_time(study))
        {
            let reason = Error::NoTime { trace: study.source.name.clone() };
            blocks.push(Block::Paragraph(format!("A machine was given, but {reason}.")));
        }
        blocks.extend(answer::table(view).map(Block::Table));
        blocks
    }

    fn summary_blocks(&self, view: &View, extent: Extent) -> Vec<Block> {
        let mut blocks = self.answer_blocks(view);
        blocks.push(Block::Paragraph(format!("{}. {}", view.source(), view.conditions_note())));
        if extent == Extent::Full {
            let mut chart = Plotter::new(view, &self.presentation.drawn).of_ranking(&view.ranking);
            chart.name = "summary".to_owned();
            blocks.push(Block::Chart(chart.into()));
        }
        blocks.extend(own_table(view, &view.ranking));
        blocks.extend(side_by_side(view));
        if extent == Extent::Full {
            blocks.push(Block::Table(tables::by_trace(view, &self.views)));
        }
        blocks.extend(tables::left_out(view, &self.views).map(Block::Paragraph));
        blocks
    }

    fn study_blocks(&self, view: &View, extent: Extent) -> Vec<Block> {
        let study = &view.studies[0];
        let mut blocks = vec![Block::Heading(study.source.name.clone())];
        blocks.extend(self.answer_blocks(view));
        blocks.push(Block::Paragraph(study.description()));
        blocks.extend(tables::aliases(view).map(Block::Paragraph));

        if extent == Extent::Brief {
            blocks.extend(own_table(view, &view.ranking));
            blocks.extend(side_by_side(view));
            if let Some(table) = tables::by_miss_mode(view) {
                blocks.push(Block::Table(table));
            } else if let Some(by_time) = view.rankings().skip(1).find(|ranking| ranking.measure == Measure::Time) {
                blocks.extend(own_table(view, by_time));
            }
            return blocks;
        }

        let plotter = Plotter::new(view, &self.presentation.drawn);
        let figure = |chart: Chart| Block::Chart(chart.into());
        for ranking in view.rankings() {
            blocks.push(Block::Subheading(text::capitalised(&ranking.measure.to_string())));
            blocks.push(figure(plotter.of_ranking(ranking)));
            blocks.extend(own_table(view, ranking));
            if ranking.measure == Measure::Time {
                blocks.extend(plotter.time_spent().map(figure));
                blocks.extend(tables::by_miss_mode(view).map(Block::Table));
            }
            if ranking.measure == view.ranking.measure {
                blocks.push(Block::Subheading("The measures side by side".to_owned()));
                blocks.extend(side_by_side(view));
            }
        }
        blocks.push(Block::Subheading("Details".to_owned()));
        blocks.extend(plotter.details().into_iter().map(figure));
        blocks.push(Block::SmallPrint(provenance(study)));
        blocks
    }
}

/// One measure at every size. With one size there is none, since the measures side by side say all that it would.
fn own_table(view: &View, ranking: &Ranking) -> Option<Block> {
    (ranking.sizes.len() > 1).then(|| Block::Table(tables::by_size(view, ranking)))
}

/// The counts together.
fn side_by_side(view: &View) -> Vec<Block> {
    let sizes = view.ranking.sizes.len();
    if sizes > MOST_SIZES_APART {
        return vec![Block::Table(tables::counts_by_size(view))];
    }
    (0..sizes).map(|size| Block::Table(tables::at_size(view, size))).collect()
}

fn provenance(study: &Study) -> String {
    let digest = match study.source.sha256.as_str() {
        "" => String::new(),
        sha256 => format!(" Trace SHA-256 {sha256}."),
    };
    let policies: Vec<&str> = study.contenders.iter().map(|contender| contender.resolved.as_str()).collect();
    format!("Hotseat {VERSION}.{digest} Policies: {}.", policies.join(", "))
}

impl Study {
    /// Its [`Report`] with the default [`Presentation`].
    pub fn report(&self) -> Report<'_> {
        let report = Report::new(std::slice::from_ref(self), &Presentation::default());
        report.expect("a study has its own measure, and a policy and a size")
    }

    /// Short for the Markdown of its [`report`](Self::report).
    pub fn markdown(&self) -> String {
        self.report().markdown()
    }
}
