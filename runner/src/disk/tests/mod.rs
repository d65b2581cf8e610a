//! Reads from real files, against the same files through their mappings.

mod faults;
mod layouts;
mod measurement;
#[cfg(target_os = "linux")]
mod page_cache;
mod partial_reads;

use std::ops::Range;
use std::path::Path;

use hotseat_backend_api::{DType, HostBytes, HostMemory, Matrix};
use hotseat_checkpoint::Checkpoint;

use super::{DiskLayer, Files, ReadMode, Scratch};
use crate::Result;
use crate::model::{Experts, Model};

const MODES: [ReadMode; 2] = [ReadMode::Direct, ReadMode::Ordinary];

fn model_of(checkpoint: &Checkpoint) -> Model {
    Model::read(checkpoint, [DType::F32; 2]).unwrap()
}

fn model_at(path: &Path) -> Model {
    model_of(&Checkpoint::open(path).unwrap())
}

fn routed_layers(model: &Model) -> Vec<&Experts> {
    model.layers.iter().filter_map(|layer| Some(&layer.routed.as_ref()?.experts)).collect()
}

fn first_layer(model: &Model, files: &mut Files) -> Result<DiskLayer> {
    routed_layers(model)[0].on_disk(files)
}

/// Reads into buffers that hold rubbish, and are no better aligned than the layer asks.
fn read_run(layer: &DiskLayer, run: Range<usize>) -> Result<Vec<[Matrix; 3]>> {
    let alignment = layer.alignment();
    let mut scratch = Scratch::default();
    let mut buffers: Vec<HostBytes> = Vec::new();
    for piece in layer.pieces(run.clone()) {
        let mut memory = HostMemory::new(alignment + piece.buffer_bytes())?;
        memory.fill(0xa5);
        layer.read(&piece, &mut memory[alignment..], &mut scratch)?;
        buffers.push(memory.freeze()?.slice(alignment..alignment + piece.buffer_bytes()).unwrap());
    }
    layer.matrices(run, &buffers)
}

fn bytes_of(matrices: &[Matrix; 3]) -> [&[u8]; 3] {
    matrices.each_ref().map(|matrix| &matrix.bytes()[..])
}
