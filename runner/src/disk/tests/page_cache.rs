//! By the kernel's own account, reads leave nothing in the page cache.

use std::fs::File;
use std::time::Duration;

use candle_core::{Device, Tensor};
use hotseat_test_models::{EXPERTS, TinyModel};
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

use super::*;
use crate::disk::measure::{Landing, Trial, open_layers};
use crate::disk::{READERS, system};

/// A Mixtral of 7 MB, whose matrices are no whole number of pages. It is absent unless the temporary folder is on ext4
/// or XFS, since other file systems may be in RAM or have a cache of their own.
fn model_on_disk() -> Option<NamedTempFile> {
    const EXT4: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const WIDTH: usize = 376;
    const HIDDEN: usize = 64;
    let mut model = TinyModel::mixtral().to_gguf();
    for (name, tensor) in model.tensors.iter_mut().filter(|(name, _)| name.contains("_exps")) {
        let shape = if name.contains("down") { (EXPERTS, HIDDEN, WIDTH) } else { (EXPERTS, WIDTH, HIDDEN) };
        *tensor = Tensor::zeros(shape, candle_core::DType::F32, &Device::Cpu).unwrap();
    }
    let file = model.save();
    file.as_file().sync_all().unwrap();
    let file_system = u32::try_from(rustix::fs::fstatfs(file.as_file()).unwrap().f_type).ok()?;
    [EXT4, XFS].contains(&file_system).then_some(file)
}

fn drop_all(file: &File) {
    fadvise(file, 0, None, Advice::DontNeed).unwrap();
}

/// Their offsets.
fn cached_pages(file: &File) -> Vec<u64> {
    let offsets = (0..file.metadata().unwrap().len()).step_by(4096);
    offsets.filter(|&offset| system::has_cached(file, offset).unwrap()).collect()
}

/// The model, and with it the file's mapping, is gone when this returns.
fn layers_of(file: &NamedTempFile, mode: ReadMode) -> Vec<DiskLayer> {
    open_layers(&model_at(file.path()), &mut Files::new(mode)).unwrap()
}

#[test]
fn neither_mode_leaves_pages_behind_or_reads_ahead() {
    let Some(file) = model_on_disk() else { return };
    for mode in MODES {
        let layers = layers_of(&file, mode);
        drop_all(file.as_file());
        // In file order, which is what makes a kernel read ahead.
        for layer in &layers {
            for expert in 0..EXPERTS {
                read_run(layer, expert..expert + 1).unwrap();
            }
        }
        assert_eq!(cached_pages(file.as_file()), [0; 0], "{mode}");
    }
}

/// A long read leaves large folios, which reach beyond any one matrix.
#[test]
fn an_ordinary_read_drops_what_another_program_had_cached() {
    let Some(file) = model_on_disk() else { return };
    let layer = &layers_of(&file, ReadMode::Ordinary)[2];
    drop_all(file.as_file());
    std::fs::read(file.path()).unwrap();
    let pieces = layer.pieces(3..4);
    let cached_in_pieces = || {
        let is_in_a_piece = |offset: &u64| pieces.iter().any(|piece| layer.place_of(piece).1.contains(offset));
        cached_pages(file.as_file()).into_iter().filter(is_in_a_piece).count()
    };
    assert!(cached_in_pieces() > 0);
    read_run(layer, 3..4).unwrap();
    assert_eq!(cached_in_pieces(), 0);
}

#[test]
fn a_measurement_notices_pages_that_a_mapping_holds() {
    let Some(file) = model_on_disk() else { return };
    let drops_its_pages = || {
        let mut trial = Trial::new(layers_of(&file, ReadMode::Ordinary));
        let mut buffers: Vec<_> = (0..READERS).map(|_| Landing::new(trial.bytes()).unwrap()).collect();
        trial.take_turn(Duration::MAX, &mut buffers).unwrap();
        trial.has_dropped_its_pages()
    };
    assert!(drops_its_pages());
    let mapped = HostBytes::map(file.as_file()).unwrap();
    std::hint::black_box(mapped.to_vec());
    assert!(!drops_its_pages());
}
