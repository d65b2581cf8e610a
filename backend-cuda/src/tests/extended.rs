//! What only some model families need.

use hotseat_backend_api::op::{ChoosePools, KvCache, State};
use hotseat_backend_api::{Backend, DType, Op, Plugin, conformance};

use super::real_sizes::{put, read, twins};
use super::{assert_trusted, emulated, emulated_on};
use crate::CandleCpuPlugin;
use crate::backend::Way;
use crate::driver::host::Host;
use crate::kernels::Cores;
use crate::trust::Family;

fn assert_conforms(backend: &mut dyn Backend, filters: &[&str]) {
    for filter in filters {
        conformance::run_extended(backend, filter).unwrap_or_else(|failure| panic!("{failure}"));
    }
    assert_eq!(backend.take_warnings(), [""; 0]);
}

#[test]
fn the_twins_conform() {
    assert_conforms(&mut *CandleCpuPlugin.open(&CandleCpuPlugin.devices()[0], &Default::default()).unwrap(), &[""]);
}

#[test]
fn the_kernels_conform_when_emulated() {
    let Some(mut backend) = emulated(|source| source) else { return };
    assert_conforms(&mut backend, &[""]);
}

/// Only the cases that then take other kernels, or other turns.
#[test]
fn the_kernels_conform_without_tensor_cores_and_with_tokens_in_turns() {
    let mut host = Host::default();
    host.lacks_tensor_cores = true;
    let Some(mut backend) = emulated_on(host, |source| source) else { return };
    // Long heads take tiles of 128 positions, which straddle the end of the check's ring.
    assert_trusted(&mut backend, [Family::attention(KvCache::new(2, 1, 512, 0))]);
    backend.way = Way::Kernels(Cores::Plain);
    backend.launcher.most_converted_floats = 1000;
    assert_conforms(&mut backend, &["weight types", "sparse attention", "choose pools"]);
}

#[test]
fn attention_passes_its_check_at_the_shapes_of_gemma_4_and_glm_5() {
    let Some(mut backend) = emulated(|source| source) else { return };
    let mut latent = KvCache::new(64, 1, 512, 0);
    latent.latent = Some(512);
    latent.values_in_keys = true;
    assert_trusted(&mut backend, [Family::attention(KvCache::new(16, 2, 512, 0)), Family::sparse_attention(latent)]);
}

#[test]
fn a_cache_holds_the_bytes_that_its_shape_promises() {
    let mut shape = KvCache::new(2, 1, 96, 1000);
    shape.latent = Some(64);
    shape.values_in_keys = true;
    shape.key_type = DType::Q4_0;
    shape.value_type = DType::Q4_0;
    shape.window = Some(10);
    shape.ring = Some(128);
    let mut backend = twins();
    let state = backend.create_state(&State::KvCache(shape)).unwrap();
    let memory = &backend.states[state.0];
    assert!(memory.values.is_none());
    // 48 bytes of nibbles, and three scales in two words.
    assert_eq!(memory.keys.elements.dims(), [1, 128, 48]);
    assert_eq!(memory.keys.scales.as_ref().unwrap().dims(), [1, 128, 4]);
    assert_eq!(shape.bytes(), 128 * (48 + 8));
}

#[test]
fn scores_that_are_not_numbers_still_give_ascending_complete_pools() {
    const POOLS: usize = 50;
    let Some(mut backend) = emulated(|source| source) else { return };
    backend.way = Way::Kernels(Cores::Plain);
    let odd = [f32::NAN, f32::INFINITY, 0.0, -1.0, f32::MAX];
    let keys = put(&mut backend, POOLS, &Vec::from_iter((0..POOLS * 8).map(|at| odd[at / 8 % odd.len()])));
    let queries = put(&mut backend, 3, &[1.0; 3 * 8]);
    let output = put(&mut backend, 3, &[-1.0; 3 * 30]);
    let mut op = ChoosePools::new(queries, keys, 1, POOLS - 3, output);
    op.head_weights = Some(put(&mut backend, 3, &[f32::NAN, 0.0, -1.0]));
    backend.enqueue(&Op::ChoosePools(op)).unwrap();
    for (row, pools) in read(&mut backend, output).chunks(output.width).enumerate() {
        assert!(pools.is_sorted_by(|a, b| a < b), "{pools:?}");
        assert!(pools.iter().all(|pool| (0.0..op.candidates(row) as f32).contains(pool)), "{pools:?}");
    }
}

#[test]
fn a_wrong_tie_and_an_addend_that_is_not_cleared_fail_the_check() {
    let sabotage = |source: String| {
        source.replace("addend[column] = 0;", "").replace("tied < cut.chosen", "tied > 0 && tied <= cut.chosen")
    };
    let Some(mut backend) = emulated(sabotage) else { return };
    assert_eq!(backend.kernels_for(Family::ChoosePools { heads: 1, dim: 8 }), None);
    assert_eq!(backend.kernels_for(Family::NormAdd), None);
    let warnings = backend.take_warnings();
    assert!(warnings.len() == 2 && warnings.iter().all(|warning| warning.contains("off by")), "{warnings:?}");
}
