//! The results of a sweep, as rows, tables and figures. Rows cross to Python as JSON, as the command line prints them.

use hotseat_lab::{Breakdown, Chart, Drawn, Measure, Presentation, Ranking, Report, Width, table};
use pyo3::prelude::*;
use serde_json::Value;

use crate::errors::{OptionError, ToPython};

/// One trace's results.
#[pyclass(frozen, module = "hotseat._native")]
pub(crate) struct Study {
    pub(crate) native: hotseat_lab::Study,
    /// What was left out, and why.
    #[pyo3(get)]
    pub(crate) warnings: Vec<String>,
}

/// What `hotseat.Study` holds: the results of one trace or of several.
#[pyclass(frozen, module = "hotseat._native")]
pub(crate) struct Studies(Vec<hotseat_lab::Study>);

/// The fields of a `hotseat.Figure`.
#[derive(IntoPyObject)]
struct Figure {
    name: String,
    title: String,
    svg: String,
    csv: String,
    json: String,
}

fn json(rows: Vec<table::Row>) -> String {
    Value::from(rows).to_string()
}

impl Studies {
    /// The measure of this name, or else the one that a report would rank by.
    fn measure_named(&self, name: Option<&str>) -> PyResult<Measure> {
        match name {
            Some(name) => name.parse::<Measure>().to_python(),
            None => Ok(Measure::deciding(&self.0)),
        }
    }

    /// Makes the report, and something of it, without the GIL.
    fn report<T: Send>(
        &self,
        py: Python,
        rank_by: Option<&str>,
        draw: Option<&str>,
        make: impl FnOnce(Report) -> T + Send,
    ) -> PyResult<T> {
        let mut presentation = Presentation::default();
        presentation.measure = rank_by.map(str::parse::<Measure>).transpose().to_python()?;
        presentation.drawn = draw.map(str::parse::<Drawn>).transpose().to_python()?.unwrap_or_default();
        py.detach(|| Report::new(&self.0, &presentation).map(make)).to_python()
    }
}

#[pymethods]
impl Studies {
    #[new]
    fn new(studies: Vec<Py<Study>>) -> Self {
        Self(studies.iter().map(|study| study.get().native.clone()).collect())
    }

    fn rows(&self, py: Python, by: Option<&str>) -> PyResult<String> {
        let breakdown = match by {
            None => None,
            Some("layer") => Some(Breakdown::Layer),
            Some("request") => Some(Breakdown::Request),
            Some("time") => Some(Breakdown::Time),
            Some(other) => {
                return Err(OptionError::new_err(format!(r#"`by` takes "layer", "request" or "time", not {other:?}"#)));
            }
        };
        Ok(py.detach(|| json(self.0.iter().flat_map(|study| study.rows(breakdown)).collect())))
    }

    fn ranking(&self, py: Python, rank_by: Option<&str>) -> PyResult<String> {
        let measure = self.measure_named(rank_by)?;
        py.detach(|| Ranking::new(&self.0, measure).map(|ranking| json(ranking.rows()))).to_python()
    }

    fn winners(&self, py: Python, rank_by: Option<&str>) -> PyResult<String> {
        self.report(py, rank_by, None, |report| json(report.winner_rows()))
    }

    fn markdown(&self, py: Python, rank_by: Option<&str>) -> PyResult<String> {
        self.report(py, rank_by, None, |report| report.markdown())
    }

    fn html(&self, py: Python, rank_by: Option<&str>, draw: Option<&str>) -> PyResult<String> {
        self.report(py, rank_by, draw, |report| report.html())
    }

    fn figures(&self, py: Python, rank_by: Option<&str>, draw: Option<&str>, width: &str) -> PyResult<Vec<Figure>> {
        let width = width.parse::<Width>().to_python()?;
        let figure = |chart: Chart| {
            let data = chart.data();
            Figure {
                name: chart.name().to_owned(),
                title: chart.title().to_owned(),
                svg: chart.svg(width),
                csv: table::csv(&data),
                json: json(data),
            }
        };
        self.report(py, rank_by, draw, |report| report.charts().into_iter().map(figure).collect())
    }
}
