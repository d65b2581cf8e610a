//! Files that change, move, fail or refuse direct reads.

use std::fs::File;
use std::io;
use std::time::SystemTime;

use hotseat_test_models::{EXPERT_BYTES, TinyModel};

use super::layouts::{packed_gpt_oss, save_in_two_shards};
use super::*;
use crate::disk::file::{FailedRead, Opener};
use crate::disk::{DiskError, DiskFault, DiskReads, system};

fn for_writing(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

#[track_caller]
fn disk_error<T>(result: Result<T>) -> DiskError {
    match result.err().expect("it should have failed") {
        crate::Error::Disk(error) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_file_that_changes_while_it_is_open_is_named_with_its_tensor() {
    type Change = fn(&File);
    // Windows cannot cut a file that is mapped, so each model is dropped first.
    let changes: [Change; 3] = [
        |file| file.set_modified(SystemTime::UNIX_EPOCH).unwrap(),
        |file| file.set_len(1000).unwrap(),
        |file| {
            let before = file.metadata().unwrap();
            file.set_len(before.len() + 1).unwrap();
            file.set_modified(before.modified().unwrap()).unwrap();
        },
    ];
    let model = TinyModel::mixtral().to_gguf();
    for mode in MODES {
        for change in changes {
            let file = model.save();
            let layer = first_layer(&model_at(file.path()), &mut Files::new(mode)).unwrap();
            read_run(&layer, 3..4).unwrap();
            change(&for_writing(file.path()));
            let error = disk_error(read_run(&layer, 3..4));
            let text = format!(
                "{}: cannot read tensor blk.0.ffn_down_exps.weight: the file has changed since the model was opened; \
                 load the model again once the file is complete",
                file.path().display()
            );
            assert_eq!(error.to_string(), text);
        }
    }
}

#[test]
fn a_changed_shard_of_scales_is_named_and_not_that_of_their_blocks() {
    let folder = save_in_two_shards(&packed_gpt_oss(), "_scales");
    let layer = first_layer(&model_at(folder.path()), &mut Files::new(ReadMode::Direct)).unwrap();
    let shard = folder.path().join("second.safetensors");
    for_writing(&shard).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let error = disk_error(read_run(&layer, 0..1));
    assert_eq!(error.path, shard);
    assert_eq!(error.tensor, "model.layers.0.mlp.experts.gate_up_proj_scales");
}

#[test]
fn a_read_of_several_tensors_names_the_one_that_it_had_reached() {
    let folder = TinyModel::mixtral().save();
    let layer = first_layer(&model_at(folder.path()), &mut Files::new(ReadMode::Direct)).unwrap();
    let piece = &layer.pieces(2..4)[0];
    let (_, range) = layer.place_of(piece);
    let tensor_at = |at: u64| {
        let error = layer.error(piece, FailedRead { at, fault: DiskFault::ShortRead { at } });
        disk_error::<()>(Err(error)).tensor.replace("model.layers.0.block_sparse_moe.experts.", "")
    };
    let second_expert = range.end - EXPERT_BYTES as u64;
    let offsets = [range.start, second_expert - 1, second_expert, range.end - 1];
    assert_eq!(offsets.map(tensor_at), ["2.w1.weight", "2.w3.weight", "3.w1.weight", "3.w3.weight"]);
}

#[cfg(unix)]
#[test]
fn an_open_file_may_be_renamed_replaced_and_deleted() {
    for mode in MODES {
        let folder = TinyModel::mixtral().save();
        let model = model_at(folder.path());
        let loaded = routed_layers(&model)[0].read().unwrap();
        let layer = first_layer(&model, &mut Files::new(mode)).unwrap();
        let assert_works = || assert!(bytes_of(&read_run(&layer, 5..6).unwrap()[0]) == bytes_of(loaded.matrices(5)));

        let [path, moved] = ["model.safetensors", "moved"].map(|name| folder.path().join(name));
        std::fs::rename(&path, &moved).unwrap();
        assert_works();
        std::fs::write(&path, "another file").unwrap();
        assert_works();
        std::fs::rename(&path, &moved).unwrap();
        assert_works();
    }
}

#[cfg(unix)]
#[test]
fn a_file_must_still_be_the_one_whose_header_was_read_when_it_is_opened() {
    for mode in MODES {
        let folder = TinyModel::mixtral().save();
        let model = model_at(folder.path());
        let fault = || disk_error(first_layer(&model, &mut Files::new(mode))).fault;
        let [path, twin] = ["model.safetensors", "twin"].map(|name| folder.path().join(name));
        std::fs::copy(&path, &twin).unwrap();
        for_writing(&twin).set_modified(path.metadata().unwrap().modified().unwrap()).unwrap();

        for_writing(&path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert!(matches!(fault(), DiskFault::Changed));
        std::fs::rename(&twin, &path).unwrap();
        assert!(matches!(fault(), DiskFault::Replaced));
        std::fs::remove_file(&path).unwrap();
        assert!(matches!(fault(), DiskFault::Open(cause) if cause.kind() == io::ErrorKind::NotFound));
    }
}

pub(super) fn refuses_at_opening(path: &Path, mode: ReadMode) -> io::Result<File> {
    if mode == ReadMode::Direct { Err(io::ErrorKind::InvalidInput.into()) } else { system::open(path, mode) }
}

/// A handle for writing opens and describes the file, and fails every read.
fn refuses_at_reading(path: &Path, mode: ReadMode) -> io::Result<File> {
    if mode == ReadMode::Direct { Ok(for_writing(path)) } else { system::open(path, mode) }
}

pub(super) fn files_with(mode: ReadMode, opener: Opener) -> Files {
    let mut files = Files::new(mode);
    files.opener = opener;
    files
}

#[test]
fn refused_direct_reads_fall_back_with_one_warning_unless_they_were_asked_for() {
    let folder = save_in_two_shards(&TinyModel::mixtral(), "w2.weight");
    let model = model_at(folder.path());
    let loaded = routed_layers(&model)[0].read().unwrap();
    for opener in [refuses_at_opening, refuses_at_reading] {
        let mut files = files_with(ReadMode::Direct, opener).chosen_by(DiskReads::Auto);
        let layer = first_layer(&model, &mut files).unwrap();
        assert!(bytes_of(&read_run(&layer, 1..2).unwrap()[0]) == bytes_of(loaded.matrices(1)));
        let [warning] = &files.take_warnings()[..] else { panic!("two shards should give one warning") };
        assert!(warning.contains("first.safetensors refuses direct reads"), "{warning}");

        let mut files = files_with(ReadMode::Direct, opener).chosen_by(DiskReads::Direct);
        let error = disk_error(first_layer(&model, &mut files));
        assert!(error.to_string().contains("leave out --disk-reads direct"), "{error}");
    }
}

#[test]
fn an_error_of_the_system_is_passed_on() {
    let file = TinyModel::mixtral().save_gguf();
    let mut files = files_with(ReadMode::Ordinary, |path, _| Ok(for_writing(path)));
    let layer = first_layer(&model_at(file.path()), &mut files).unwrap();
    let error = disk_error(read_run(&layer, 0..1));
    assert!(matches!(&error.fault, DiskFault::Io(cause) if cause.raw_os_error().is_some()), "{error}");
    assert_eq!(error.tensor, "blk.0.ffn_down_exps.weight");
}
