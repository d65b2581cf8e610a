//! The longest loops that the back end accepts. lavapipe cuts a longer one short without a word.

mod families;
mod sparse;

use hotseat_backend_api::op::{Attention, DeltaHeads, DeltaRule, KvCache, RopePairs, Route, State};
use hotseat_backend_api::{Backend, Error, Op, OpenOptions, Plugin, Result, View, conformance};

use crate::WgpuPlugin;

fn on_every_device(test: impl Fn(&mut dyn Backend) -> Result<()>) -> Result<()> {
    let plugin = WgpuPlugin::default();
    let devices = conformance::devices_or_skip(&plugin);
    devices.iter().try_for_each(|device| test(&mut *plugin.open(device, &OpenOptions::default())?))
}

fn put(backend: &mut dyn Backend, rows: usize, width: usize, value: impl Fn(usize) -> f32) -> Result<View> {
    let view = View::new(backend.create_buffer(rows * width)?, rows, width);
    backend.write(view, &(0..rows * width).map(value).collect::<Vec<_>>())?;
    Ok(view)
}

fn read(backend: &mut dyn Backend, view: View) -> Result<Vec<f32>> {
    let mut out = Vec::new();
    backend.read(&[view], &mut out).map(|()| out)
}

/// Requires each value to be within `tolerance` of what `want` gives for its index.
#[track_caller]
fn assert_near(got: &[f32], want: impl Fn(usize) -> f32, tolerance: f32) {
    for (at, got) in got.iter().enumerate() {
        assert!((got - want(at)).abs() <= tolerance, "{got} is not {}, at {at}", want(at));
    }
}

#[test]
fn attention_reaches_the_end_of_its_longest_split_and_then_decodes_without_allocating() -> Result<()> {
    on_every_device(|backend| {
        // So many query rows that the positions are not split.
        for (heads, kv_heads, head_dim, latent, window, tokens) in
            [(128, 1, 576, Some(512), None, 5), (16, 2, 256, None, None, 97), (64, 8, 64, None, Some(128), 33)]
        {
            let mut shape = KvCache::new(heads, kv_heads, head_dim, 2048);
            (shape.latent, shape.window) = (latent, window);
            let state = backend.create_state(&State::KvCache(shape))?;
            let qkv = put(backend, tokens, shape.qkv_width(), |_| 1.0)?;
            let rotation = put(backend, tokens, 64, |_| 0.0)?;
            let (output, start) = (put(backend, tokens, heads * shape.value_dim(), |_| 0.0)?, shape.context - tokens);
            // All scores are equal, so a result is the share of ones among the values that its token sees.
            let allocations = [0, tokens - 1].map(|first| {
                let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(first..tokens));
                let op = Attention::new(qkv, rotation, RopePairs::Halves, state, start + first, 0.0, output);
                backend.enqueue(&Op::Attention(op))?;
                for (position, row) in (op.position..).zip(read(backend, output)?.chunks(output.width)) {
                    let share = (position + 1 - start) as f32 / (position + 1 - shape.first_seen(position)) as f32;
                    assert!(row.iter().all(|value| (value / share - 1.0).abs() < 1e-5), "{shape:?} at {position}");
                }
                Ok::<_, Error>(backend.usage().allocations)
            });
            let [after_prefill, after_decode] = allocations;
            assert_eq!(after_prefill?, after_decode?, "{shape:?}");
        }
        Ok(())
    })
}

#[test]
fn the_widest_router_ranks_every_expert() -> Result<()> {
    on_every_device(|backend| {
        let (logits, bias) = (put(backend, 1, 2048, |at| at as f32 / 1024.0)?, put(backend, 1, 2048, |_| 0.0)?);
        for groups in [None, Some(1024)] {
            let routing = put(backend, 1, 2 * 256, |_| 0.0)?;
            let op = Route::new(logits, routing, false);
            backend.enqueue(&Op::Route(groups.map_or(op, |groups| op.by_sigmoid(bias, groups, groups / 2))))?;
            let ids: Vec<f32> = (2048 - 256..2048).rev().map(|id| id as f32).collect();
            assert_eq!(read(backend, routing)?[..256], ids, "{groups:?}");
        }
        Ok(())
    })
}

#[test]
fn the_longest_delta_key_gives_a_batch_what_it_gives_single_tokens() -> Result<()> {
    on_every_device(|backend| {
        let (tokens, wave) = (260, |at: usize| (at as f32).sin());
        let op = |backend: &mut dyn Backend, heads: DeltaHeads| {
            let qkv = put(backend, tokens, heads.qkv_width(), wave)?;
            let inputs = [qkv, put(backend, tokens, 2, wave)?, put(backend, 1, 2, |_| -0.1)?];
            let (state, output) = (put(backend, 1, heads.state_floats(), wave)?, put(backend, tokens, 8, wave)?);
            Ok::<_, Error>(DeltaRule::new(heads, inputs, state, false, output))
        };
        let heads = DeltaHeads::new(1, 1, 256, 8);
        let (batch, singly) = (op(backend, heads)?, op(backend, heads)?);
        backend.enqueue(&Op::DeltaRule(batch))?;
        for token in 0..tokens {
            let mut one = singly;
            [one.qkv, one.gates, one.output] =
                [one.qkv, one.gates, one.output].map(|view| view.slice_rows(token..token + 1));
            backend.enqueue(&Op::DeltaRule(one))?;
        }
        assert_eq!(read(backend, batch.output)?, read(backend, singly.output)?);

        let longer = Op::DeltaRule(op(backend, DeltaHeads::new(1, 1, 264, 8))?);
        assert!(!backend.supports(&longer) && matches!(backend.enqueue(&longer), Err(Error::Unsupported { .. })));
        Ok(())
    })
}
