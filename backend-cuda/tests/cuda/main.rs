//! What needs the CUDA toolkit. None of it needs a GPU, but any that is present is used.

mod assembly;
#[cfg(target_os = "linux")]
mod decoding;
#[cfg(target_os = "linux")]
mod faults;
#[cfg(target_os = "linux")]
mod graphs;
#[cfg(target_os = "linux")]
mod mock;
#[cfg(target_os = "linux")]
mod transfers;

use hotseat_backend_api::{Plugin, conformance};
use hotseat_backend_cuda::CudaPlugin;

#[test]
fn every_gpu_conforms_or_the_lack_of_one_is_explained() {
    let devices = CudaPlugin.devices();
    assert!(!devices.is_empty() || CudaPlugin.trouble().is_some_and(|trouble| trouble.contains("CUDA_ERROR")));
    for device in devices {
        let mut backend = CudaPlugin.open(&device, &Default::default()).unwrap();
        conformance::run_with_sequences(&mut *backend).unwrap_or_else(|failure| panic!("{}: {failure}", device.name));
        conformance::run_extended(&mut *backend, "").unwrap_or_else(|failure| panic!("{}: {failure}", device.name));
        assert_eq!(backend.take_warnings(), [""; 0]);
    }
}
