//! A trace for other tools.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotseat_cache_policies::trace::{Phase, Trace};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::files::Output;

#[derive(Clone)]
pub(super) enum Target {
    NumPy(PathBuf),
    OracleGeneral(PathBuf),
}

pub(super) fn target(path: &str) -> Result<Target, &'static str> {
    match path.to_ascii_lowercase() {
        name if name.ends_with(".npz") => Ok(Target::NumPy(path.into())),
        name if name.ends_with(".oraclegeneral") || name.ends_with(".bin") => Ok(Target::OracleGeneral(path.into())),
        _ => Err("the name must end in .npz for NumPy, or in .oracleGeneral or .bin for libCacheSim"),
    }
}

impl Target {
    pub(super) fn path(&self) -> &PathBuf {
        let (Self::NumPy(path) | Self::OracleGeneral(path)) = self;
        path
    }

    pub(super) fn write(&self, trace: &Trace) -> Result<()> {
        let mut file = Output::create(self.path())?;
        let written = match self {
            Self::NumPy(_) => numpy(trace, file.writer()),
            Self::OracleGeneral(_) => oracle_general(trace, file.writer()),
        };
        written.with_context(|| format!("cannot write {}", self.path().display()))?;
        file.finish()
    }
}

/// `experts` and `weights` are `[rows, layers, k]`, padded with −1 and 0; `tokens` is −1 where an id is unknown.
fn numpy(trace: &Trace, out: impl Write + io::Seek) -> Result<()> {
    let (shape, rows) = (&trace.header().shape, trace.rows());
    let k = rows.clone().flat_map(|row| row.experts()).map(<[_]>::len).max().unwrap_or(0);
    let mut archive = ZipWriter::new(out);
    let (zip, cube) = (&mut archive, [rows.len(), shape.layers(), k]);
    let experts = rows
        .clone()
        .flat_map(|row| row.experts())
        .flat_map(|ids| ids.iter().map(|&id| id.into()).chain(std::iter::repeat(-1)).take(k));
    array(zip, "experts", "<i4", &cube, experts.map(i32::to_le_bytes))?;
    if trace.has_weights() {
        let weights = rows
            .clone()
            .flat_map(|row| row.weights())
            .flat_map(|weights| weights.chain(std::iter::repeat(0.0)).take(k));
        array(zip, "weights", "<f4", &cube, weights.map(f32::to_le_bytes))?;
    }
    array(zip, "tokens", "<i8", &cube[..1], rows.clone().map(|row| row.token.map_or(-1, i64::from).to_le_bytes()))?;
    array(zip, "request", "<u4", &cube[..1], rows.clone().map(|row| row.request.to_le_bytes()))?;
    array(zip, "decode", "|b1", &cube[..1], rows.map(|row| [u8::from(row.phase == Phase::Decode)]))?;
    array(zip, "expert_bytes", "<u8", &cube[1..2], shape.expert_bytes.iter().map(|bytes| bytes.to_le_bytes()))?;
    Ok(archive.finish().map(drop)?)
}

fn array<const N: usize>(
    zip: &mut ZipWriter<impl Write + io::Seek>,
    name: &str,
    dtype: &str,
    shape: &[usize],
    mut values: impl Iterator<Item = [u8; N]>,
) -> Result<()> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    const HEADER_LEN: usize = 128 - MAGIC.len() - size_of::<u16>();
    zip.start_file(format!("{name}.npy"), SimpleFileOptions::default().large_file(true))?;
    let shape: String = shape.iter().map(|len| format!("{len},")).collect();
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape})}}");
    let mut out = io::BufWriter::new(zip);
    out.write_all(
        &[MAGIC, &(HEADER_LEN as u16).to_le_bytes(), format!("{header:0$}\n", HEADER_LEN - 1).as_bytes()].concat(),
    )?;
    values.try_for_each(|value| out.write_all(&value))?;
    Ok(out.flush()?)
}

/// For each access of a decode step: `u32` step, `u64` key, `u32` size, and the `i64` number of that key's next access,
/// counted from 1, or −1.
fn oracle_general(trace: &Trace, mut out: impl Write) -> Result<()> {
    let shape = &trace.header().shape;
    let accesses = || {
        let steps = (0u32..).zip(trace.rows().filter(|row| row.phase == Phase::Decode));
        let events =
            steps.flat_map(|(step, row)| row.experts().enumerate().map(move |(layer, ids)| (step, layer, ids)));
        events.flat_map(|(step, layer, ids)| {
            ids.iter().map(move |&id| (step, layer, layer * shape.experts + usize::from(id)))
        })
    };
    let (mut next, mut latest) = (Vec::new(), vec![None; shape.layers() * shape.experts]);
    for (_, _, key) in accesses() {
        next.push(0);
        if let Some(earlier) = latest[key].replace(next.len() - 1) {
            next[earlier] = u32::try_from(next.len())?;
        }
    }
    for ((step, layer, key), next) in accesses().zip(next) {
        let (size, next) = (u32::try_from(shape.expert_bytes[layer])?, if next == 0 { -1 } else { i64::from(next) });
        [&step.to_le_bytes()[..], &(key as u64).to_le_bytes(), &size.to_le_bytes(), &next.to_le_bytes()]
            .iter()
            .try_for_each(|field| out.write_all(field))?;
    }
    Ok(())
}
