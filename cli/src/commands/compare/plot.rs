//! Drawing a chart as SVG.

use anyhow::Result;
use plotters::prelude::*;

pub(super) type Point = (f64, f64);

const SIZE: (u32, u32) = (860, 440);
const LEGEND_WIDTH: u32 = 220;
const FONT: &str = "sans-serif";
const COLOURS: [u32; 13] = [
    0xd62728, 0x1f77b4, 0x2ca02c, 0xff7f0e, 0x9467bd, 0x17becf, 0x8c564b, 0xe377c2, 0xbcbd22, 0x7f7f7f, 0x393b79,
    0x98df8a, 0xffbb78,
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    Line,
    /// A line with a dot at each point.
    Marked,
    Dots,
    /// Black and dashed.
    Bound,
}

pub(super) struct Series {
    pub(super) label: String,
    pub(super) style: Style,
    pub(super) points: Vec<Point>,
}

pub(super) struct Chart {
    /// The stem of its file.
    pub(super) name: &'static str,
    pub(super) title: String,
    pub(super) x_label: &'static str,
    /// Empty where height only tells the series apart, and they are named on that axis.
    pub(super) y_label: &'static str,
    /// The first is drawn boldest, and on top.
    pub(super) series: Vec<Series>,
    /// A labelled place on the x axis.
    pub(super) mark: Option<(f64, &'static str)>,
}

impl Chart {
    pub(super) fn svg(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw(SVGBackend::with_string(&mut svg, SIZE).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, page: DrawingArea<SVGBackend, plotters::coord::Shift>) -> Result<()> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let right = 1.03 * points().map(|point| point.0).chain(self.mark.map(|mark| mark.0)).fold(1.0, f64::max);
        let (named_rows, highest) = (self.y_label.is_empty(), points().map(|point| point.1).fold(1.0, f64::max));
        let top = if named_rows { highest + 1.0 } else { 1.04 * highest };
        page.fill(&WHITE)?;
        let (plot, legend) = page.split_horizontally(SIZE.0 - LEGEND_WIDTH);
        let mut builder = ChartBuilder::on(&plot);
        builder.caption(&self.title, (FONT, 21)).margin(12).x_label_area_size(44).y_label_area_size(if named_rows {
            0
        } else {
            52
        });
        let mut chart = builder.build_cartesian_2d(0.0..right, 0.0..top)?;
        let number = |value: &f64| format!("{}", (value * 100.0).round() / 100.0);
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(self.x_label)
            .y_desc(self.y_label)
            .label_style((FONT, 15))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08));
        mesh.x_label_formatter(&number).y_label_formatter(&number).draw()?;

        if let Some((x, label)) = self.mark {
            chart.draw_series(DashedLineSeries::new([(x, 0.0), (x, top)], 2, 3, BLACK.mix(0.6).into()))?;
            chart.draw_series([EmptyElement::at((x, 0.0)) + Text::new(label, (6, -18), (FONT, 15))])?;
        }
        let spacing = (380 / self.series.len() as i32).min(22);
        for (index, Series { label, style, points }) in self.series.iter().enumerate().rev() {
            let [_, red, green, blue] =
                if *style == Style::Bound { [0; 4] } else { COLOURS[index % COLOURS.len()].to_be_bytes() };
            let (colour, bold) = (RGBColor(red, green, blue), index == 0 || *style == Style::Bound);
            let stroke = colour.stroke_width(if bold { 3 } else { 1 });
            match style {
                Style::Line | Style::Marked => _ = chart.draw_series(LineSeries::new(points.clone(), stroke))?,
                Style::Bound => _ = chart.draw_series(DashedLineSeries::new(points.clone(), 7, 5, stroke))?,
                Style::Dots => {}
            }
            if matches!(style, Style::Marked | Style::Dots) || points.len() == 1 {
                chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.mix(0.7).filled())))?;
            }
            let own_row = points.first().filter(|_| named_rows).map(|point| chart.backend_coord(point).1);
            let y = own_row.unwrap_or(50 + spacing * index as i32);
            legend.draw(&PathElement::new([(0, y), (22, y)], colour.stroke_width(3)))?;
            legend.draw(&Text::new(label.as_str(), (28, y - 5), (FONT, spacing.clamp(8, 15))))?;
        }
        Ok(page.present()?)
    }
}
