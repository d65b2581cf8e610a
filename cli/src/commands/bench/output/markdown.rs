//! The table for a reader. Its header is printed with the first row, so its columns must be foreseen from that row and
//! the options. A later row's figure that has no column goes among its caveats, under its name.

use std::collections::HashMap;

use hotseat_cache_policies::MIB;

use crate::commands::bench::row::{Figures, Point, Row};

/// What the options say of the rows to come.
#[derive(Clone, Default)]
pub(crate) struct Outlook {
    pub(crate) has_ratios: bool,
    pub(super) has_several_points: bool,
    has_baseline: bool,
    /// Whether a test is of decode steps alone.
    has_decode_test: bool,
    names_cpu: bool,
    names_gpu: bool,
    has_cache: bool,
    has_drafts: bool,
    has_ram_cache: bool,
    /// The length of the longest text that is already known, by column.
    widths: HashMap<String, usize>,
}

impl Outlook {
    pub(in crate::commands::bench) fn of(points: &[Point]) -> Self {
        let mut outlook = Self::default();
        let mut widen = |column: &str, text: &str| {
            let width = outlook.widths.entry(column.into()).or_default();
            *width = text.chars().count().max(*width);
        };
        let tests = points[0].args.tests();
        for test in &tests {
            widen("test", &test.to_string());
        }
        for (name, value) in points.iter().flat_map(|point| point.varied) {
            widen(name, value);
        }
        outlook.has_several_points = points.len() > 1;
        outlook.has_baseline = points[0].args.baseline.is_some();
        outlook.has_decode_test = tests.iter().any(|test| test.prompt == 0);
        for Point { args, asked, .. } in points {
            match asked.get("device").map(str::to_lowercase).as_deref() {
                None | Some("auto") => {}
                Some("cpu" | "none") => outlook.names_cpu = true,
                Some(_) => outlook.names_gpu = true,
            }
            outlook.has_cache |= asked.has("moe_cache_mib");
            outlook.has_drafts |= args.engine.drafts.ask_for_drafts();
            outlook.has_ram_cache |= asked.get("ram_cache_mib").is_some_and(|size| size != "auto");
        }
        outlook
    }
}

/// One row's entry under one heading.
struct Cell {
    heading: String,
    text: Option<String>,
    /// The room that a figure usually takes. Words have none, and are aligned to the left.
    figure_width: Option<usize>,
    /// Whether it gets a column even if the first row has nothing to put there.
    is_expected: bool,
}

impl Cell {
    fn words(heading: &str, text: String) -> Self {
        Self { heading: heading.into(), text: Some(text), figure_width: None, is_expected: true }
    }

    fn figure(heading: &str, width: usize, text: Option<String>) -> Self {
        Self { heading: heading.into(), text, figure_width: Some(width), is_expected: false }
    }

    fn expected_if(self, is_expected: bool) -> Self {
        Self { is_expected, ..self }
    }
}

struct Column {
    heading: String,
    width: usize,
    is_numeric: bool,
}

pub(super) struct Markdown {
    outlook: Outlook,
    /// All but the last, which is for caveats. There are none before the first row.
    columns: Vec<Column>,
}

const CAVEATS: &str = "caveats";

impl Markdown {
    pub(super) fn new(outlook: Outlook) -> Self {
        Self { outlook, columns: Vec::new() }
    }

    /// The row's line, after the header if it is the first.
    pub(super) fn lines_for(&mut self, row: &Row) -> String {
        let mut cells = cells(row, &self.outlook);
        let mut lines = String::new();
        if self.columns.is_empty() {
            self.choose_columns(&cells);
            lines += &self.line(|column| column.heading.clone(), CAVEATS);
            let rule = |column: &Column| "-".repeat(column.width - 1) + if column.is_numeric { ":" } else { "-" };
            lines += &self.line(rule, &"-".repeat(CAVEATS.len()));
        }

        let has_column = |cell: &mut Cell| self.columns.iter().any(|column| column.heading == cell.heading);
        let placed: Vec<Cell> = cells.extract_if(.., has_column).collect();
        let mut caveats: Vec<String> =
            cells.into_iter().filter_map(|cell| Some(format!("{} {}", cell.heading, cell.text?))).collect();
        match &row.figures {
            Ok(figures) if figures.caveats.is_empty() => {}
            Ok(figures) => caveats.push(figures.caveats.clone()),
            Err(error) => caveats.push(format!("error: {error}")),
        }
        let text_under = |column: &Column| {
            let cell = placed.iter().find(|cell| cell.heading == column.heading);
            cell.and_then(|cell| cell.text.clone()).unwrap_or_default()
        };
        lines + &self.line(text_under, &caveats.join(", "))
    }

    fn choose_columns(&mut self, first_row: &[Cell]) {
        for cell in first_row.iter().filter(|cell| cell.is_expected || cell.text.is_some()) {
            let widths = [
                cell.heading.chars().count(),
                cell.text.as_deref().map_or(0, |text| text.chars().count()),
                cell.figure_width.unwrap_or(0),
                self.outlook.widths.get(&cell.heading).copied().unwrap_or(0),
            ];
            // Markdown's rule under a header needs three characters.
            let width = widths.into_iter().fold(3, usize::max);
            self.columns.push(Column { heading: cell.heading.clone(), width, is_numeric: cell.figure_width.is_some() });
        }
    }

    fn line(&self, text_under: impl Fn(&Column) -> String, caveats: &str) -> String {
        let escape = |text: &str| text.replace('|', "\\|").replace(char::is_control, " ");
        let mut line = String::new();
        for column in &self.columns {
            let text = escape(&text_under(column));
            let width = column.width;
            line += &if column.is_numeric { format!("| {text:>width$} ") } else { format!("| {text:width$} ") };
        }
        line + &format!("| {:1$} |\n", escape(caveats), CAVEATS.len())
    }
}

fn cells(row: &Row, outlook: &Outlook) -> Vec<Cell> {
    let figures = row.figures.as_ref().ok();
    let device =
        figures.map_or_else(|| row.device.clone(), |figures| format!("{}: {}", row.device, figures.device_name));
    let mut cells: Vec<Cell> = row.varied.iter().map(|(name, value)| Cell::words(name, value.clone())).collect();
    for cell in [Cell::words("model", row.model.clone()), Cell::words("device", device)] {
        match cells.iter_mut().find(|swept| swept.heading == cell.heading) {
            Some(swept) => *swept = cell,
            None => cells.push(cell),
        }
    }
    cells.push(Cell::words("test", row.test.to_string()));

    let speed = figures.map(|_| format!("{:.1} ± {:.1}", row.llama_bench.avg_ts, row.llama_bench.stddev_ts));
    cells.push(Cell::figure("tok/s", 16, speed).expected_if(true));
    if outlook.has_ratios {
        cells.push(Cell::figure("ratio", 5, row.ratio.map(|ratio| format!("{ratio:.2}"))).expected_if(true));
    }
    if outlook.has_baseline {
        let baseline = row.change.map(|change| format!("{:.1}", change.baseline_ts));
        let change = row.change.map_or("no baseline".into(), |change| change.to_string());
        cells.push(Cell::figure("baseline", 8, baseline).expected_if(true));
        cells.push(Cell::figure("change", 26, figures.and(Some(change))).expected_if(true));
    }
    cells.extend(memory_cells(row, figures, outlook));
    cells
}

/// How the weights came: from RAM, through the caches, or shared by drafts.
fn memory_cells(row: &Row, figures: Option<&Figures>, outlook: &Outlook) -> [Cell; 7] {
    let percent = |rate: f64| format!("{:.1}%", 100.0 * rate);
    let mib_a_token =
        |bytes: u64, figures: &Figures| format!("{:.1}", bytes as f64 / MIB / figures.counters.tokens as f64);
    let is_on_gpu = figures.is_some() && row.device != "cpu";

    let bandwidth = figures.and_then(|figures| figures.decode_gb_per_s.zip(figures.read_gb_per_s));
    let bandwidth = bandwidth.map(|(used, limit)| format!("{used:.1} of {limit:.1} ({:.0}%)", 100.0 * used / limit));
    let hit_rate = figures.filter(|figures| figures.policy.is_some() || is_on_gpu).and_then(|figures| figures.hit_rate);
    let drafts = figures.and_then(|figures| Some(format!("{} of {}", figures.draft_n_accepted?, figures.draft_n?)));
    let uploading = figures.filter(|figures| figures.counters.upload_bytes > 0);
    let uploads = uploading.map(|figures| mib_a_token(figures.counters.upload_bytes, figures));
    let on_disk = figures.filter(|figures| figures.ram_policy.is_some());
    let reads = on_disk.map(|figures| mib_a_token(figures.counters.disk_bytes, figures));
    let disk_rate = figures.and_then(|figures| {
        let awaited = figures.disk_awaited_gb_per_s?;
        Some(match figures.disk_gb_per_s {
            // The disk was measured in the reads of decoding, and those of prefill are larger.
            Some(limit) if row.test.steps > 0 => {
                format!("{awaited:.2} of {limit:.2} ({:.0}%)", 100.0 * awaited / limit)
            }
            _ => format!("{awaited:.2}"),
        })
    });

    let may_upload = outlook.names_gpu || outlook.has_cache || is_on_gpu;
    let may_read = outlook.has_ram_cache || on_disk.is_some();
    let may_decode_from_ram = outlook.has_decode_test && (outlook.names_cpu || row.device == "cpu") && !may_read;
    [
        Cell::figure("GB/s", 18, bandwidth).expected_if(may_decode_from_ram),
        Cell::figure("hits", 6, hit_rate.map(percent)).expected_if(may_upload),
        Cell::figure("drafts accepted", 0, drafts).expected_if(outlook.has_drafts),
        Cell::figure("MiB up/token", 0, uploads).expected_if(may_upload),
        Cell::figure("RAM hits", 0, figures.and_then(|figures| figures.ram_hit_rate).map(percent))
            .expected_if(may_read),
        Cell::figure("MiB read/token", 0, reads).expected_if(may_read),
        Cell::figure("disk GB/s", 19, disk_rate).expected_if(may_read),
    ]
}
