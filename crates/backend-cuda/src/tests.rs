use std::sync::Arc;

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, Op, Plugin, View, conformance};

use crate::CandleCpuPlugin;
use crate::backend::CandleBackend;
use crate::driver::emulator::Emulator;
use crate::driver::host::Host;
use crate::slots::Arena;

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

#[test]
fn the_kernels_conform_when_emulated() {
    emulated(|source| source).iter_mut().for_each(|backend| assert_conforms(backend));
}

#[test]
fn a_wrong_kernel_is_reported_and_not_used() {
    let sabotage = |source: String| source.replace("(1 + expf(-gate[0]))", "(2 + expf(-gate[0]))");
    let Some(mut backend) = emulated(sabotage) else { return };
    let [input, output] = [2, 1].map(|width| View::new(backend.create_buffer(width).unwrap(), 1, width));
    backend.write(input, &[2f32.ln(), 3.0]).unwrap();
    backend.enqueue(&Op::Gate(hotseat_backend_api::op::Gate::new(input, output))).unwrap();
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
    let arena = Arc::new(Arena::new(&host, 2, 4).unwrap());
    let mut writer =
        crate::slots::StreamWriter { arena: Arc::clone(&arena), device: CandleCpuPlugin.devices().remove(0) };
    // The compute stream's events: 1 after zeroing, 2 after reading slot 0, and 3 after reading slot 1.
    [0, 1].iter().for_each(|&slot| arena.reading(&[Some(slot)], || Ok(())).unwrap());
    for (slot, reader) in [(0, 2), (1, 3)] {
        writer.write(slot, 0, &[7; 4]).unwrap();
        assert_eq!(host.streams().copies_follow, reader);
    }
    arena
        .reading(&[None, Some(0)], || {
            arena.bytes.to_vec1::<u8>().map(|bytes| assert_eq!(bytes, [7, 7, 7, 7, 0, 0, 0, 0]))
        })
        .unwrap();
}
