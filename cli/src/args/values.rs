//! Options' values, each with what to say when it is wrong.

use std::fmt;
use std::str::FromStr;

use clap::builder::RangedU64ValueParser;
use hotseat_cache_policies::{MIB, OnMiss};
use hotseat_runner::{CacheBudget, RamCacheSize, Uploads};

/// `None` leaves the choice to the engine.
#[derive(Clone, Copy)]
pub(super) struct Automatic<T>(pub(super) Option<T>);

pub(super) type Shares = Box<[f64]>;
pub(super) type Overrides = Box<[(String, String)]>;

pub(super) fn shares(text: &str) -> Result<Shares, &'static str> {
    let share = |part: &str| part.trim().parse().ok().filter(|share| (0.0..=1e9).contains(share));
    text.split_terminator([',', '/']).map(share).collect::<Option<_>>().ok_or("give a number for each GPU, as in 3,1")
}

/// Rules are parted by a comma or a semicolon after a device, since a pattern may have commas of its own.
pub(super) fn overrides(text: &str) -> Result<Overrides, &'static str> {
    let (mut rules, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let (pattern, after) = rest.split_once('=').ok_or("give REGEX=DEVICE, as in exps=CPU")?;
        let device;
        (device, rest) = after.split_once([',', ';']).unwrap_or((after, ""));
        rules.push((pattern.to_owned(), device.trim().to_owned()));
    }
    Ok(rules.into())
}

pub(crate) fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

pub(super) fn gpu_layers(text: &str) -> Result<Automatic<usize>, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Automatic(None)),
        "all" | "-1" | "-2" => Ok(Automatic(Some(usize::MAX))),
        number => number.parse().map(|layers| Automatic(Some(layers))).or(Err("give a number of layers, all or auto")),
    }
}

pub(crate) fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let mib = text.trim().parse().ok().filter(|mib| (0.0..=1e9).contains(mib));
    mib.map(|mib: f64| (mib * MIB) as u64).ok_or("give a number of MiB, such as 2048 or 0.5")
}

pub(super) fn cache_budget(text: &str) -> Result<CacheBudget, &'static str> {
    if text.eq_ignore_ascii_case("auto") { Ok(CacheBudget::Auto) } else { mebibytes(text).map(CacheBudget::Bytes) }
}

pub(super) fn ram_cache_size(text: &str) -> Result<RamCacheSize, &'static str> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(RamCacheSize::Auto);
    }
    mebibytes(text).map(RamCacheSize::Bytes).or(Err("give a number of MiB, such as 16384 or 0.5, or auto"))
}

pub(super) fn uploads(text: &str) -> Result<Uploads, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Uploads::Auto),
        "unlimited" => Ok(Uploads::Unlimited),
        size => mebibytes(size).map(Uploads::Bytes),
    }
}

pub(super) fn on_miss(text: &str) -> Result<OnMiss, &'static str> {
    OnMiss::parse(text).ok_or("give cpu, upload, or split with a share from 0 to 1, as in split:0.3")
}

pub(crate) fn gigabytes_per_second(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-6..=1e6).contains(rate));
    rate.map(|rate: f64| rate * 1e9).ok_or("give a positive rate in GB/s, such as 6.8")
}

/// Parses a number from 0 to `most`.
pub(crate) fn number<T: FromStr + Default + PartialOrd + fmt::Display>(text: &str, most: T) -> Result<T, String> {
    text.parse()
        .ok()
        .filter(|value| T::default() <= *value && *value <= most)
        .ok_or(format!("give a number from 0 to {most}"))
}

/// Parses a number that may be as far below 0 as above.
pub(super) fn signed(text: &str, most: f32) -> Result<f32, String> {
    let value = text.parse().ok().filter(|value: &f32| value.abs() <= most);
    value.ok_or(format!("give a number from -{most} to {most}"))
}

/// Parses a count for which, as in llama.cpp, 0 and below mean no limit. Model cards also write it as `20.0`.
pub(super) fn count_or_zero(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count: &f64| count.fract() == 0.0);
    count.map(|count| count.max(0.0) as usize).ok_or("give a whole number")
}

/// Parses llama.cpp's `TOKEN+BIAS` or `TOKEN-BIAS`, where `-inf` bans the token.
pub(super) fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse = || {
        let (token, bias) = text.split_at(text.find(['+', '-'])?);
        let bias = bias.parse().ok().filter(|&bias| bias < f32::INFINITY)?;
        Some((token.parse().ok()?, bias))
    };
    parse().ok_or("give a token's id and what to add to its logit, as in 15043+1 or 15043-inf")
}

/// Reads the escapes that llama.cpp's `--escape` does. Any other backslash stands for itself.
pub(crate) fn unescaped(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    let digit = |sign: u8| char::from(sign).to_digit(16).unwrap_or(0) as u8;
    loop {
        let (byte, after) = match rest {
            [b'\\', b'n', after @ ..] => (b'\n', after),
            [b'\\', b'r', after @ ..] => (b'\r', after),
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', sign @ (b'\'' | b'"' | b'\\'), after @ ..] => (*sign, after),
            [b'\\', b'x', high, low, after @ ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                (16 * digit(*high) + digit(*low), after)
            }
            [byte, after @ ..] => (*byte, after),
            [] => break,
        };
        bytes.push(byte);
        rest = after;
    }
    String::from_utf8(bytes).unwrap_or_else(|error| {
        tracing::warn!(r"some \x escapes are no whole UTF-8 characters, and are read as U+FFFD");
        String::from_utf8_lossy(error.as_bytes()).into_owned()
    })
}
