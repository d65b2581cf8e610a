//! What the measurement decides. How fast the disk is, is no matter for a test.

use hotseat_test_models::TinyModel;

use super::faults::{files_with, refuses_at_opening};
use super::*;
use crate::disk::measure::{measure_with, why_direct_is_slower};
use crate::disk::{DiskReads, identity, measure};

#[test]
fn a_tiny_model_has_a_speed_in_the_mode_that_was_asked_for() {
    let file = TinyModel::mixtral().save_gguf();
    let model = model_at(file.path());
    let mut files = Files::new(ReadMode::Direct);
    first_layer(&model, &mut files).unwrap();
    let best_here = if files.refusal().is_some() { ReadMode::Ordinary } else { ReadMode::Direct };
    for (option, mode) in [(DiskReads::Auto, best_here), (DiskReads::Ordinary, ReadMode::Ordinary)] {
        let speed = measure(&model, option, 2).unwrap();
        assert_eq!(speed.mode, mode);
        assert!(speed.bytes_per_second.is_normal() && speed.bytes_per_second > 0.0, "{speed:?}");
        assert!(speed.latency_seconds.is_finite() && speed.latency_seconds >= 0.0, "{speed:?}");
    }
}

#[test]
fn a_refusal_is_the_reason_for_ordinary_reads_or_an_error() {
    let file = TinyModel::mixtral().save_gguf();
    let model = model_at(file.path());
    let measure = |option| measure_with(&model, option, 2, files_with(ReadMode::Direct, refuses_at_opening));
    let speed = measure(DiskReads::Auto).unwrap();
    assert_eq!(speed.mode, ReadMode::Ordinary);
    assert!(speed.why_ordinary.unwrap().contains("refuses direct reads"));
    assert_eq!(measure(DiskReads::Ordinary).unwrap().why_ordinary, None);
    assert!(measure(DiskReads::Direct).unwrap_err().to_string().contains("leave out --disk-reads direct"));
}

#[test]
fn ordinary_reads_must_win_every_round_clearly() {
    let direct = [1e9, 1e9, 0.5e9];
    assert_eq!(why_direct_is_slower(&direct, &[1.2e9; 3]), None);
    assert_eq!(why_direct_is_slower(&direct, &[3e9, 1e9, 3e9]), None);
    let reason = why_direct_is_slower(&direct, &[1.3e9, 1.5e9, 2e9]).unwrap();
    assert_eq!(reason, "direct reads measured 1.00 GB/s, and ordinary ones 1.50");
}

#[test]
fn models_share_a_measurement_if_their_disk_and_their_pieces_are_alike() {
    let mixtral = TinyModel::mixtral();
    let [stacked, twin] = [mixtral.save_gguf(), mixtral.save_gguf()];
    let separate = mixtral.save();
    let [stacked, twin, separate] =
        [stacked.path(), twin.path(), separate.path()].map(|path| identity(&model_at(path)).unwrap());
    assert_eq!(stacked, twin);
    // A matrix has 32 × 64 floats, and a separate expert's three are one piece.
    assert_eq!(stacked.strip_suffix("-reads-8192").unwrap(), separate.strip_suffix("-reads-32768").unwrap());
}

#[test]
fn a_dense_model_has_nothing_to_measure() {
    let file = TinyModel::recorded("llama").0.save_gguf();
    let model = model_at(file.path());
    assert_eq!(identity(&model), None);
    assert!(measure(&model, DiskReads::Auto, 2).unwrap_err().to_string().contains("no experts"));
}
