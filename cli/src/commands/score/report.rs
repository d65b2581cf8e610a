//! The figures, for a reader or as JSON.

use std::io::Write;

use anyhow::Result;
use serde_json::{Map, Value as Json};

use super::comparison::Comparison;
use super::statistics::{Estimate, Histogram, Mean};
use super::windows::Windows;

/// Those that llama-perplexity gives, with 0 for its minimum and 100 for its maximum.
const PERCENTILES: [f64; 13] = [0.0, 0.1, 1.0, 5.0, 10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 100.0];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    /// A line, and against a base two tables in Markdown
    Md,
    /// One object
    Json,
}

pub(super) fn whole(losses: &Mean, format: Format) -> Result<()> {
    match format {
        // The line counts the text's first token too, of which nothing is predicted.
        Format::Md => print(&format!("perplexity {:.4} over {} tokens", losses.mean().exp(), losses.count() + 1)),
        Format::Json => Fields::of_perplexity(losses, 1).print(),
    }
}

pub(super) fn in_windows(losses: &Mean, windows: &Windows, format: Format) -> Result<()> {
    match format {
        Format::Md => print(&perplexity_line(losses, windows)),
        Format::Json => Fields::of_perplexity(losses, windows.count()).print(),
    }
}

pub(super) fn against_base(comparison: &Comparison, windows: &Windows, format: Format) -> Result<()> {
    if format == Format::Md {
        let line = perplexity_line(&comparison.losses, windows);
        return print(&format!("{line}\n\n{}\n\n{}", table_of_means(comparison), table_of_percentiles(comparison)));
    }
    let mut fields = Fields::of_perplexity(&comparison.losses, windows.count());
    fields.add_estimate("kl_divergence", comparison.divergence.estimate());
    fields.add_percentiles("kl_divergence", &comparison.divergences);
    fields.add_estimate("same_top", comparison.same_top.estimate());
    fields.add_estimate("base_perplexity", comparison.base_losses.estimate().exp());
    fields.add_estimate("perplexity_ratio", comparison.extra_losses.estimate().exp());
    fields.add_estimate("log_perplexity_ratio", comparison.extra_losses.estimate());
    fields.add_estimate("perplexity_difference", comparison.perplexity_difference());
    fields.add("loss_correlation", comparison.loss_correlation());
    fields.add_estimate("delta_p", comparison.delta_p.estimate());
    fields.add_estimate("delta_p_rms", comparison.delta_p_rms());
    fields.add_percentiles("delta_p", &comparison.deltas_p);
    fields.print()
}

fn print(text: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn perplexity_line(losses: &Mean, windows: &Windows) -> String {
    let Estimate { value, error } = losses.estimate().exp();
    let noun = if windows.count() == 1 { "window" } else { "windows" };
    let place = format!("{} {noun} of {}", windows.count(), windows.length());
    format!("perplexity {value:.4} ± {error:.4} over {} tokens, in {place}", losses.count())
}

fn table_of_means(comparison: &Comparison) -> String {
    let row = |name: &str, value: &str, error: &str| format!("| {name:24} | {value:>12} | {error:>14} |");
    let plain = |name, Estimate { value, error }| row(name, &format!("{value:.6}"), &format!("{error:.6}"));
    let share = |name, Estimate { value, error }| row(name, &percentage(value), &percentage(error));
    let correlation = comparison.loss_correlation().map(percentage).unwrap_or_default();
    let lines = [
        row("against the base", "value", "standard error"),
        format!("|{:-<26}|{:->14}|{:->16}|", "", ":", ":"),
        plain("KL divergence", comparison.divergence.estimate()),
        share("same top token", comparison.same_top.estimate()),
        plain("base's perplexity", comparison.base_losses.estimate().exp()),
        plain("perplexity / base's", comparison.extra_losses.estimate().exp()),
        plain("ln(perplexity / base's)", comparison.extra_losses.estimate()),
        plain("perplexity - base's", comparison.perplexity_difference()),
        row("correlation of losses", &correlation, ""),
        share("delta p", comparison.delta_p.estimate()),
        share("delta p, RMS", comparison.delta_p_rms()),
    ];
    lines.join("\n")
}

fn table_of_percentiles(comparison: &Comparison) -> String {
    let row = |name: &str, divergence: &str, delta_p: &str| format!("| {name:>10} | {divergence:>13} | {delta_p:>9} |");
    let mut lines =
        vec![row("percentile", "KL divergence", "delta p"), format!("|{:->12}|{:->15}|{:->11}|", ":", ":", ":")];
    for percent in PERCENTILES.into_iter().rev() {
        let name = match percent {
            100.0 => "maximum".into(),
            50.0 => "median".into(),
            0.0 => "minimum".into(),
            _ => percent.to_string(),
        };
        let divergence = format!("{:.6}", comparison.divergences.percentile(percent));
        lines.push(row(&name, &divergence, &percentage(comparison.deltas_p.percentile(percent))));
    }
    lines.join("\n")
}

fn percentage(share: f64) -> String {
    format!("{:.3}%", 100.0 * share)
}

/// The JSON object.
struct Fields(Map<String, Json>);

impl Fields {
    fn of_perplexity(losses: &Mean, windows: usize) -> Self {
        let mut fields = Self(Map::new());
        fields.add_estimate("perplexity", losses.estimate().exp());
        fields.add("tokens", losses.count());
        fields.add("chunks", windows);
        fields
    }

    fn add(&mut self, key: &str, value: impl Into<Json>) {
        self.0.insert(key.into(), value.into());
    }

    fn add_estimate(&mut self, key: &str, estimate: Estimate) {
        self.add(key, estimate.value);
        self.add(&format!("{key}_error"), estimate.error);
    }

    fn add_percentiles(&mut self, key: &str, histogram: &Histogram) {
        let entry = |percent: f64| (percent.to_string(), Json::from(histogram.percentile(percent)));
        self.add(&format!("{key}_percentiles"), Map::from_iter(PERCENTILES.map(entry)));
    }

    fn print(self) -> Result<()> {
        print(&format!("{:#}", Json::Object(self.0)))
    }
}
