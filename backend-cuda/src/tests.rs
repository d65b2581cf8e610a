mod extended;
mod known_routing;
mod optional;
mod real_sizes;

use std::sync::Arc;

use hotseat_backend_api::op::{Activation, DeltaHeads, Experts, Gate, KvCache};
use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, Op, Plugin, View, conformance};

use crate::CandleCpuPlugin;
use crate::backend::CandleBackend;
use crate::driver::emulator::Emulator;
use crate::driver::host::Host;
use crate::kernels::Cores;
use crate::slots::Arena;
use crate::trust::Family;

fn emulated(edit: fn(String) -> String) -> Option<CandleBackend<Host>> {
    emulated_on(Host::default(), edit)
}

fn emulated_on(mut host: Host, edit: fn(String) -> String) -> Option<CandleBackend<Host>> {
    host.emulator = Emulator::new(edit);
    if host.emulator.is_none() {
        conformance::skip("there is no C++ compiler");
        return None;
    }
    Some(CandleBackend::new(Arc::new(host), CandleCpuPlugin.devices().remove(0)))
}

fn assert_conforms(backend: &mut dyn Backend) {
    conformance::run_with_sequences(backend).unwrap_or_else(|failure| panic!("{failure}"));
    assert_eq!(backend.take_warnings(), [""; 0]);
}

#[test]
fn the_twins_conform() {
    assert_conforms(&mut *CandleCpuPlugin.open(&CandleCpuPlugin.devices()[0], &Default::default()).unwrap());
}

fn assert_trusted(backend: &mut CandleBackend<Host>, families: impl IntoIterator<Item = Family>) {
    for family in families {
        assert!(backend.kernels_for(family).is_some());
        assert_eq!(backend.take_warnings(), [""; 0]);
    }
}

#[test]
fn the_kernels_conform_when_emulated() {
    let Some(mut backend) = emulated(|source| source) else { return };
    assert_conforms(&mut backend);
}

#[test]
fn the_kernels_conform_without_tensor_cores_and_with_tokens_in_turns() {
    let mut host = Host::default();
    host.lacks_tensor_cores = true;
    let Some(mut backend) = emulated_on(host, |source| source) else { return };
    backend.launcher.most_converted_floats = 10_000;
    assert_conforms(&mut backend);
}

#[test]
fn the_kernels_pass_their_check_at_the_shapes_of_real_models() {
    let Some(mut backend) = emulated(|source| source) else { return };
    let mut latent = KvCache::new(20, 1, 576, 0);
    latent.latent = Some(512);
    let attention = [KvCache::new(64, 8, 64, 0), KvCache::new(16, 2, 256, 0), latent].map(Family::attention);
    assert_trusted(&mut backend, attention.into_iter().chain([Family::DeltaRule(DeltaHeads::new(2, 4, 128, 128))]));
}

#[test]
fn warps_may_share_a_key_that_does_not_divide_among_them() {
    let Some(mut backend) = emulated(|source| source) else { return };
    // Four warps share 18 fragments.
    let mut latent = KvCache::new(2, 1, 288, 0);
    latent.latent = Some(256);
    assert_eq!(backend.kernels_for(Family::attention(latent)), Some(Cores::Tensor), "{:?}", backend.take_warnings());
}

#[test]
fn a_wrong_kernel_is_reported_and_not_used() {
    let sabotage = |source: String| source.replace("(1 + expf(-x))", "(2 + expf(-x))");
    let Some(mut backend) = emulated(sabotage) else { return };
    let [input, output] = [2, 1].map(|width| View::new(backend.create_buffer(width).unwrap(), 1, width));
    backend.write(input, &[2f32.ln(), 3.0]).unwrap();
    let op = Gate::new(input.slice_columns(0..1), input.slice_columns(1..2), Activation::Silu, output);
    backend.enqueue(&Op::Gate(op)).unwrap();
    let mut gated = Vec::new();
    backend.read(&[output], &mut gated).unwrap();
    assert!((gated[0] - 2.0 * 2f32.ln()).abs() < 1e-6, "{gated:?}");

    let store = ExpertStore::new(vec![[(); 3].map(|()| Matrix::random(DType::Q8_0, 32, 32, 0).unwrap())]).unwrap();
    assert!(!backend.supports(&Op::Experts(Experts::sample(store.shape()))));
    let warnings = backend.take_warnings();
    let expected = ["the kernels for Rowwise", "the tensor-core kernels for Experts", "the kernels for Experts"];
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    assert!(warnings.iter().zip(expected).all(|(warning, part)| warning.contains(part)), "{warnings:?}");
}

#[test]
fn quantised_weights_without_a_working_kernel_are_refused_with_the_reason() {
    let sabotage = |source: String| source.replace("(1.0f / 127)", "(1.0f / 100)");
    let Some(mut backend) = emulated(sabotage) else { return };
    let error = backend.load_matrix(&Matrix::random(DType::Q8_0, 32, 32, 0).unwrap()).unwrap_err().to_string();
    assert!(error.contains("failed their check") && error.contains("-dev cpu"), "{error}");
}

#[test]
fn a_batch_whose_tokens_repeat_one_expert_gets_the_right_sums() {
    const SIZE: usize = 32;
    const TOP_K: usize = 8;
    let Some(mut backend) = emulated(|source| source) else { return };
    let store = ExpertStore::new(vec![[0, 1, 2].map(|seed| Matrix::random(DType::F32, SIZE, SIZE, seed).unwrap())]);
    let store = store.unwrap();
    let pool = backend.load_experts(&store).unwrap();
    let mut run = |tokens: usize, routing_row: &[f32]| {
        let [input, routing, output] = [&[1.0; SIZE], routing_row, &[0.0; SIZE]].map(|row| {
            let view = View::new(backend.create_buffer(tokens * row.len()).unwrap(), tokens, row.len());
            backend.write(view, &row.repeat(tokens)).unwrap();
            view
        });
        backend.enqueue(&Op::Experts(Experts::new(pool, store.shape(), input, routing, output, 1.0))).unwrap();
        let mut sums = Vec::new();
        backend.read(&[output], &mut sums).unwrap();
        sums
    };
    // Eight visits with an eighth of the weight each add up to one visit.
    let once = run(1, &[0.0, 1.0]);
    let repeated = run(100, &[[0.0; TOP_K], [0.125; TOP_K]].concat());
    let largest = once.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    assert!(repeated.iter().zip(once.iter().cycle()).all(|(got, want)| (got - want).abs() < 1e-4 * largest));
}

#[test]
fn plain_kernels_take_over_from_wrong_ones_for_the_tensor_cores() {
    let sabotage = |source: String| source.replace("OFFSET = 12582912", "OFFSET = 12582000");
    let Some(mut backend) = emulated(sabotage) else { return };
    assert_eq!(backend.kernels_for(Family::Dense(DType::Q8_0)), Some(Cores::Plain));
    let warnings = backend.take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("the tensor-core kernels for Dense"), "{warnings:?}");
}

#[test]
fn an_upload_waits_for_its_own_slots_last_reader_and_no_other() {
    use hotseat_backend_api::SlotWriter;
    let host = Arc::new(Host::default());
    let arena = Arc::new(Arena::new(&host, 2, 4, true).unwrap());
    let mut writer =
        crate::slots::StreamWriter { arena: Arc::clone(&arena), device: CandleCpuPlugin.devices().remove(0) };
    // The compute stream's events: 1 after zeroing, 2 after reading slot 0, and 3 after reading slot 1.
    [0, 1].iter().for_each(|&slot| arena.reading(Some(&[Some(slot)]), || Ok(())).unwrap());
    for (slot, reader) in [(0, 2), (1, 3)] {
        writer.write(slot, 0, &[7; 4]).unwrap();
        assert_eq!(host.streams().copies_follow, reader);
    }
    arena
        .reading(Some(&[None, Some(0)]), || {
            arena.bytes.to_vec1::<u8>().map(|bytes| assert_eq!(bytes, [7, 7, 7, 7, 0, 0, 0, 0]))
        })
        .unwrap();

    // Without a table any slot may be read.
    arena.reading(None, || arena.bytes.to_vec1::<u8>().map(|bytes| assert_eq!(bytes, [7; 8]))).unwrap();
}
