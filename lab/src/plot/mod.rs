//! Charts. `charts.rs` says what a study's charts show, and `svg.rs` draws one.

mod charts;
mod svg;

use crate::Error;

/// One plot of a study, from [`Study::charts`](crate::Study::charts).
#[derive(Clone, Debug)]
pub struct Chart {
    name: &'static str,
    title: String,
    x_label: &'static str,
    y_axis: YAxis,
    /// The first is drawn boldest, and on top.
    series: Vec<Series>,
    mark: Option<Mark>,
}

impl Chart {
    /// One word that tells it from the study's other charts, fit for the stem of a file's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Draws it as an SVG document, which may also stand inside HTML.
    pub fn svg(&self) -> Result<String, Error> {
        svg::draw(self).map_err(|error| Error::Drawing(error.into()))
    }
}

/// What height means in a chart.
#[derive(Clone, Copy, Debug, PartialEq)]
enum YAxis {
    /// A quantity, with this label.
    Quantity(&'static str),
    /// Nothing: each series has a row of its own, beside its name.
    Rows,
}

/// A labelled place on the x axis.
#[derive(Clone, Copy, Debug)]
struct Mark {
    x: f64,
    label: &'static str,
}

#[derive(Clone, Debug)]
struct Series {
    label: String,
    style: Style,
    points: Vec<Point>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Point {
    x: f64,
    y: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Line,
    LineWithDots,
    Dots,
    /// Black and dashed, for what the other series are measured against.
    Reference,
}
