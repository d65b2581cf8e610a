//! Drawing a chart as SVG: the plot on the left, and its legend on the right. Lengths are in pixels.

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::{Chart, Mark, Series, Style, YAxis};

type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;
type Area<'svg> = DrawingArea<SVGBackend<'svg>, Shift>;
type Plot<'a, 'svg> = ChartContext<'a, SVGBackend<'svg>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

const WIDTH: u32 = 860;
const HEIGHT: u32 = 440;
const MARGIN: u32 = 12;
/// The room for an axis's numbers and its label.
const X_AXIS_HEIGHT: u32 = 44;
const Y_AXIS_WIDTH: u32 = 52;

const LEGEND_WIDTH: u32 = 220;
const LEGEND_TOP: i32 = 50;
const LEGEND_HEIGHT: i32 = 380;
/// From one entry of the legend to the next, unless there are too many to fit.
const LEGEND_SPACING: i32 = 22;
/// The sample of a series' colour in the legend.
const KEY_WIDTH: i32 = 22;

const FONT: &str = "sans-serif";
const TITLE_SIZE: i32 = 21;
const TEXT_SIZE: i32 = 15;
const LEAST_TEXT_SIZE: i32 = 8;

const THIN_LINE: u32 = 1;
const BOLD_LINE: u32 = 3;
const DOT_RADIUS: i32 = 3;

/// As `0xRRGGBB`. A series takes its colour by its place in the chart.
const COLOURS: [u32; 13] = [
    0xd62728, 0x1f77b4, 0x2ca02c, 0xff7f0e, 0x9467bd, 0x17becf, 0x8c564b, 0xe377c2, 0xbcbd22, 0x7f7f7f, 0x393b79,
    0x98df8a, 0xffbb78,
];

pub(super) fn draw(chart: &Chart) -> Drawn<String> {
    let mut svg = String::new();
    draw_page(chart, SVGBackend::with_string(&mut svg, (WIDTH, HEIGHT)).into_drawing_area())?;
    Ok(svg)
}

fn draw_page(chart: &Chart, page: Area) -> Drawn {
    page.fill(&WHITE)?;
    let (plot_area, legend) = page.split_horizontally(WIDTH - LEGEND_WIDTH);
    let mut plot = draw_axes(chart, &plot_area)?;
    if let Some(mark) = chart.mark {
        draw_mark(&mut plot, mark, y_end(chart))?;
    }

    let spacing = (LEGEND_HEIGHT / chart.series.len() as i32).min(LEGEND_SPACING);
    let text_size = spacing.clamp(LEAST_TEXT_SIZE, TEXT_SIZE);
    // In reverse, so that the first series lies on top.
    for (index, series) in chart.series.iter().enumerate().rev() {
        let colour = colour(series, index);
        let is_bold = index == 0 || series.style == Style::Reference;
        draw_series(&mut plot, series, colour, if is_bold { BOLD_LINE } else { THIN_LINE })?;

        let y = match series.points.first() {
            Some(point) if chart.y_axis == YAxis::Rows => plot.backend_coord(&(point.x, point.y)).1,
            _ => LEGEND_TOP + spacing * index as i32,
        };
        legend.draw(&PathElement::new([(0, y), (KEY_WIDTH, y)], colour.stroke_width(BOLD_LINE)))?;
        legend.draw(&Text::new(series.label.as_str(), (KEY_WIDTH + 6, y - 5), (FONT, text_size)))?;
    }
    page.present()
}

/// Where the x axis ends: a little beyond the last point and the mark. It starts at 0.
fn x_end(chart: &Chart) -> f64 {
    let points = chart.series.iter().flat_map(|series| &series.points);
    let mut rightmost = points.map(|point| point.x).fold(1.0, f64::max);
    if let Some(mark) = chart.mark {
        rightmost = rightmost.max(mark.x);
    }
    1.03 * rightmost
}

/// Where the y axis ends: a little above the highest point, or a row above the highest row. It starts at 0.
fn y_end(chart: &Chart) -> f64 {
    let points = chart.series.iter().flat_map(|series| &series.points);
    let highest = points.map(|point| point.y).fold(1.0, f64::max);
    match chart.y_axis {
        YAxis::Quantity(_) => 1.04 * highest,
        YAxis::Rows => highest + 1.0,
    }
}

/// Draws the title, the axes and the grid.
fn draw_axes<'a, 'svg>(chart: &Chart, area: &'a Area<'svg>) -> Drawn<Plot<'a, 'svg>> {
    let mut builder = ChartBuilder::on(area);
    builder.caption(&chart.title, (FONT, TITLE_SIZE)).margin(MARGIN).x_label_area_size(X_AXIS_HEIGHT);
    if chart.y_axis != YAxis::Rows {
        builder.y_label_area_size(Y_AXIS_WIDTH);
    }
    let mut plot = builder.build_cartesian_2d(0.0..x_end(chart), 0.0..y_end(chart))?;

    let to_two_decimals = |value: &f64| ((value * 100.0).round() / 100.0).to_string();
    let mut mesh = plot.configure_mesh();
    mesh.x_desc(chart.x_label);
    if let YAxis::Quantity(label) = chart.y_axis {
        mesh.y_desc(label);
    }
    mesh.label_style((FONT, TEXT_SIZE)).x_label_formatter(&to_two_decimals).y_label_formatter(&to_two_decimals);
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08));
    mesh.draw()?;
    Ok(plot)
}

/// Draws a dotted line from the x axis up to `y_end`, with the label to the right of its foot.
fn draw_mark(plot: &mut Plot, mark: Mark, y_end: f64) -> Drawn {
    const DOT: i32 = 2;
    const GAP: i32 = 3;
    const LABEL_OFFSET: (i32, i32) = (6, -18);
    let foot = (mark.x, 0.0);
    plot.draw_series(DashedLineSeries::new([foot, (mark.x, y_end)], DOT, GAP, BLACK.mix(0.6).into()))?;
    plot.draw_series([EmptyElement::at(foot) + Text::new(mark.label, LABEL_OFFSET, (FONT, TEXT_SIZE))])?;
    Ok(())
}

fn draw_series(plot: &mut Plot, series: &Series, colour: RGBColor, line_width: u32) -> Drawn {
    const DASH: i32 = 7;
    const GAP: i32 = 5;
    let points = series.points.iter().map(|point| (point.x, point.y));
    let stroke = colour.stroke_width(line_width);
    match series.style {
        Style::Line | Style::LineWithDots => {
            plot.draw_series(LineSeries::new(points.clone(), stroke))?;
        }
        Style::Reference => {
            plot.draw_series(DashedLineSeries::new(points.clone(), DASH, GAP, stroke))?;
        }
        Style::Dots => {}
    }
    // A line through one point would not show.
    if matches!(series.style, Style::LineWithDots | Style::Dots) || series.points.len() == 1 {
        plot.draw_series(points.map(|point| Circle::new(point, DOT_RADIUS, colour.mix(0.7).filled())))?;
    }
    Ok(())
}

fn colour(series: &Series, index: usize) -> RGBColor {
    if series.style == Style::Reference {
        return BLACK;
    }
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}
