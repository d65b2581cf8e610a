//! What the conformance suite cannot see of saving and freeing: the readback buffer's size, and the driver's memory.

use hotseat_backend_api::op::{Attention, KvCache, RopePairs, State};
use hotseat_backend_api::{Backend, DType, Op, Result, View, conformance};

use crate::WgpuPlugin;

#[test]
fn a_state_larger_than_the_readback_buffer_is_saved_without_allocating() -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, Ok)?;
        let shape = KvCache::new(3, 3, 128, 2500);
        let state = backend.create_state(&State::KvCache(shape))?;
        let tokens = 2100;
        let words: Vec<u32> = (0..shape.saved_bytes(tokens)? as u32 / 4).collect();
        let saved: &[u8] = bytemuck::cast_slice(&words);
        assert!(saved.len() > 3 << 20);

        let allocations = backend.usage().allocations;
        backend.write_state(state, tokens, saved)?;
        assert!(backend.read_state(state, tokens)? == saved);
        assert_eq!(backend.usage().allocations, allocations);
    }
    Ok(())
}

#[test]
fn a_compact_cache_takes_only_the_memory_that_its_shape_says() -> Result<()> {
    let mut ring = KvCache::new(2, 2, 96, 1 << 20);
    ring.window = Some(1024);
    ring.ring = Some(KvCache::ring_for(1024, 512));
    ring.key_type = DType::Q4_0;
    let mut latent = KvCache::new(2, 1, 576, 1024);
    latent.latent = Some(512);
    latent.values_in_keys = true;
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, Ok)?;
        for shape in [ring, latent] {
            let before = backend.usage().peak_bytes;
            backend.create_state(&State::KvCache(shape))?;
            let taken = (backend.usage().peak_bytes - before) as usize;
            assert!((shape.bytes()..=shape.bytes() + 16).contains(&taken), "{taken} bytes for {shape:?}");
        }
    }
    Ok(())
}

#[test]
fn what_is_freed_while_in_use_leaves_the_drivers_allocator() -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, Ok)?;
        let shape = KvCache::new(2, 1, 16, 1 << 16);
        let rotation = View::new(backend.create_buffer(16)?, 1, 16);
        let output = View::new(backend.create_buffer(32)?, 1, 32);
        for round in 0..3 {
            let state = backend.create_state(&State::KvCache(shape))?;
            let qkv = View::new(backend.create_buffer(1 << 20)?, 1, shape.qkv_width());
            backend.enqueue(&Op::Attention(Attention::new(qkv, rotation, RopePairs::Halves, state, 0, 1.0, output)))?;

            let wgpu_device = backend.executor.recorder.gpu.device.clone();
            // Metal's allocator gives no report.
            let Some(before) = wgpu_device.generate_allocator_report() else { break };
            backend.free_state(state)?;
            backend.free_buffer(qkv.buffer)?;
            let after = wgpu_device.generate_allocator_report().unwrap();
            let returned = before.total_allocated_bytes.saturating_sub(after.total_allocated_bytes);
            assert!(returned >= shape.bytes() as u64 + (4 << 20), "{returned} bytes in round {round}");
        }
    }
    Ok(())
}

/// A NaN stands for damaged weights, and the large number for an overflow. Neither may pass for a sound value.
#[test]
fn a_value_that_a_cache_cannot_hold_reaches_the_result() -> Result<()> {
    const DIMS: usize = 32;
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, Ok)?;
        let mut shape = KvCache::new(1, 1, DIMS, 64);
        let rotation = View::new(backend.create_buffer(DIMS)?, 1, DIMS);
        let qkv = View::new(backend.create_buffer(shape.qkv_width())?, 1, shape.qkv_width());
        let output = View::new(backend.create_buffer(DIMS)?, 1, DIMS);
        backend.write(rotation, &[0.0; DIMS])?;
        for (dtype, value) in [(DType::F16, 1e6), (DType::Q4_0, 1e6), (DType::Q8_0, f32::NAN), (DType::Q4_0, f32::NAN)]
        {
            shape.value_type = dtype;
            let state = backend.create_state(&State::KvCache(shape))?;
            // The row is a query, a key and a value.
            let mut row = [1.0; 3 * DIMS];
            row[2 * DIMS + 5] = value;
            backend.write(qkv, &row)?;
            backend.enqueue(&Op::Attention(Attention::new(qkv, rotation, RopePairs::Halves, state, 0, 1.0, output)))?;
            let mut result = Vec::new();
            backend.read(&[output], &mut result)?;
            assert!(result.iter().any(|float| !float.is_finite()), "{value} in {dtype} on {}", device.name);
        }
    }
    Ok(())
}
