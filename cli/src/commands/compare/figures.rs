//! The options for the report and the plots, and the plots' files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hotseat_lab::{Design, Drawn, Measure, Presentation, Report, Width};

use super::Args;
use crate::args::WrongUsage;
use crate::files::{self, Output};
use crate::table;

#[derive(clap::Args)]
#[command(next_help_heading = "Figures")]
pub(super) struct FigureArgs {
    /// Write one self-contained page with the winners, the tables and the plots
    #[arg(long, value_name = "FILE.html")]
    pub(super) report: Option<PathBuf>,
    /// Write each plot into this folder as SVG, and its data as CSV
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// The policies in the plots: a comma list, or `all`. It may be repeated [default: all of up to 12; of more, four
    /// and belady]
    #[arg(long, value_name = "LIST", conflicts_with_all = ["export", "list_policies", "hit_rate"])]
    draw: Vec<String>,
    /// How wide the files of --plots are: column (3.25in), page (6.5in), or a length in in, cm, mm or pt. Their
    /// text is 8 pt at any width [default: column]
    #[arg(long, value_name = "WIDTH", requires = "plots")]
    plot_width: Option<Width>,
}

impl FigureArgs {
    pub(super) fn are_wanted(&self) -> bool {
        self.report.is_some() || self.plots.is_some()
    }

    /// Makes the folder of `--plots`, and tries whether a file can be written in it.
    pub(super) fn make_plots_folder(&self) -> Result<()> {
        let Some(folder) = &self.plots else { return Ok(()) };
        let made = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        made.with_context(|| format!("cannot write plots into {}; give --plots another folder", folder.display()))?;
        Ok(())
    }
}

/// Takes a measure's name, and lists the measures in the help.
pub(super) fn measure_parser() -> impl TypedValueParser<Value = Measure> {
    PossibleValuesParser::new(Measure::ALL.iter().map(|measure| measure.name())).try_map(|name| name.parse::<Measure>())
}

/// What the options ask of the report. An option that would change nothing is refused.
pub(super) fn presentation(args: &Args, design: &Design) -> Result<Presentation, WrongUsage> {
    let figures = &args.figures;
    if args.rank_by.is_some() && !args.prints_ranking() && !figures.are_wanted() {
        let problem = "these rows are not ranked, so --rank-by needs --winners, --report or --plots with them";
        return Err(WrongUsage(problem.into()));
    }
    let mut presentation = Presentation::default();
    presentation.measure = args.rank_by;
    if !figures.draw.is_empty() {
        if !figures.are_wanted() {
            return Err(WrongUsage("--draw chooses the policies in the plots; add --report or --plots".into()));
        }
        let refuse = |error: hotseat_lab::Error| WrongUsage(error.to_string());
        presentation.drawn = figures.draw.join(",").parse::<Drawn>().map_err(refuse)?;
        presentation.drawn.check(design).map_err(refuse)?;
    }
    Ok(presentation)
}

/// Writes each chart as `NAME.svg` and its data as `NAME.csv`, if a folder was given.
pub(super) fn write_plots(report: &Report, args: &Args) -> Result<()> {
    let Some(folder) = &args.figures.plots else { return Ok(()) };
    let width = args.figures.plot_width.unwrap_or(Width::COLUMN);
    let mut paths = Vec::new();
    let mut contents = Vec::new();
    for chart in report.charts() {
        for (extension, content) in [("svg", chart.svg(width)), ("csv", table::csv(&chart.data()))] {
            paths.push(folder.join(format!("{}.{extension}", chart.name())));
            contents.push(content);
        }
    }
    files::keep_apart(paths.iter().chain(args.outputs()), args.inputs())?;

    for (path, content) in paths.iter().zip(contents) {
        let mut file = Output::create(path)?;
        file.write(content.as_bytes())?;
        file.finish()?;
    }
    Ok(())
}
