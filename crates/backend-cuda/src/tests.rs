use std::sync::Arc;

use hotseat_backend_api::op::{Activation, DeltaHeads, Experts, Gate, KvCache};
use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, Op, Plugin, View, conformance};

use crate::CandleCpuPlugin;
use crate::backend::CandleBackend;
use crate::driver::emulator::Emulator;
use crate::driver::host::Host;
use crate::slots::Arena;
use crate::trust::Family;

fn emulated(edit: fn(String) -> String) -> Option<CandleBackend<Host>> {
    let mut host = Host::default();
    host.emulator = Emulator::new(edit);
    if host.emulator.is_none() {
        conformance::skip("there is no C++ compiler");
        return None;
    }
    Some(CandleBackend::new(Arc::new(host), CandleCpuPlugin.devices().remove(0)))
}

fn assert_conforms(backend: &mut dyn Backend) {
    conformance::run(backend).unwrap_or_else(|failure| panic!("{failure}"));
    assert_eq!(backend.take_warnings(), [""; 0]);
}

#[test]
fn the_twins_conform() {
    assert_conforms(&mut *CandleCpuPlugin.open(&CandleCpuPlugin.devices()[0], &Default::default()).unwrap());
}

fn assert_trusted(backend: &mut CandleBackend<Host>, families: impl IntoIterator<Item = Family>) {
    families.into_iter().for_each(|family| assert!(backend.trusts(family), "{:?}", backend.take_warnings()));
}

#[test]
fn the_kernels_conform_when_emulated() {
    let Some(mut backend) = emulated(|source| source) else { return };
    assert_conforms(&mut backend);
    // The suite's products with some types go to candle, but experts of those types come to us.
    assert_trusted(&mut backend, DType::ALL.iter().copied().map(Family::Dense));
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
    assert!(warnings.len() == 2 && warnings[0].contains("Rowwise") && warnings[1].contains("Experts"), "{warnings:?}");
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
