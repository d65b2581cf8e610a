use hotseat_backend_api::op::{KvCache, State};
use hotseat_backend_api::{Backend, Op, View, conformance};

use super::*;
use crate::WgpuPlugin;
use crate::features::{Loading, Matrices};
use crate::kv_memory::BLOCK;
use crate::tests::params::assert_shader_takes;

const MATRICES: Matrices = Matrices { side: 16, widest_subgroup: 32, loading: Loading::Vectors };

#[test]
fn the_shaders_take_these_parameters() {
    let heads = Heads::from(&KvCache::new(4, 2, 64, 1));
    assert_shader_takes::<StoreKvParams>(Kernel::Attention(AttentionKernel::StoreKv(heads)));
    assert_shader_takes::<AttendParams>(Kernel::Attention(AttentionKernel::Attend {
        heads,
        quads: 1,
        is_sparse: false,
    }));
    assert_shader_takes::<MergeSplitsParams>(Kernel::Attention(AttentionKernel::MergeSplits(heads)));
}

/// The multiply-adds that attention cannot do without, for tokens at these positions.
fn least_work(shape: &KvCache, positions: Range<usize>) -> usize {
    let seen: usize = positions.map(|position| position + 1 - shape.first_seen(position)).sum();
    seen * shape.heads * (shape.head_dim + shape.value_dim())
}

#[test]
fn no_dispatch_exceeds_a_submission_at_any_depth_or_batch() {
    let context = 1 << 20;
    let mut windowed = KvCache::new(64, 8, 64, context);
    windowed.window = Some(128);
    let mut latent = KvCache::new(128, 1, 576, context);
    latent.latent = Some(512);
    let mut wide_window = KvCache::new(16, 8, 256, context);
    wide_window.window = Some(1024);
    let [grouped, wide] = [256, 512].map(|head_dim| KvCache::new(16, 2, head_dim, context));
    for shape in &[grouped, wide, windowed, wide_window, latent] {
        for most_work in [1 << 28, 1 << 32, 1 << 36] {
            for tokens in [1, 7, 512, 8192] {
                for position in [0, 1000, 40_000, context - tokens] {
                    for matrices in [None, Some(MATRICES)] {
                        let limits = Limits { most_work, matrices, is_software: false };
                        assert_within_limits(shape, position, tokens, limits);
                    }
                }
            }
        }
    }
}

#[test]
fn a_deep_batch_fills_the_gpu_on_matrices_and_a_decode_step_needs_no_more_scratch() {
    let shape = KvCache::new(16, 2, 256, 1 << 16);
    let limits = Limits { most_work: 1 << 35, matrices: Some(MATRICES), is_software: false };
    let step = Division::new(&shape, Seen::All { position: 40_000 }, 1, limits);
    assert_eq!(step.body, division::Body::Plain { quads: 2 });

    for (tokens, least_workgroups) in [(512, 120), (2048, 200), (4096, 200)] {
        let batch = Division::new(&shape, Seen::All { position: 32_768 }, tokens, limits);
        assert_eq!(batch.body, division::Body::OnMatrices(MATRICES));
        let turn = batch.turns().next().unwrap().len();
        let workgroups = batch.body.workgroups_per_kv_head(&shape, batch.seen, turn) * shape.kv_heads * batch.splits;
        assert!(workgroups >= least_workgroups, "{batch:?}");
        assert!(step.partial_floats <= batch.partial_floats);
    }
}

#[test]
fn partials_stay_within_what_a_memory_plan_leaves_for_them() {
    let shape = KvCache::new(16, 2, 256, 1 << 16);
    let limits = Limits { most_work: 1 << 35, matrices: Some(MATRICES), is_software: false };
    let bytes = |position, tokens| {
        size_of::<f32>() * Division::new(&shape, Seen::All { position }, tokens, limits).partial_floats
    };
    for position in [0, 1000, 60_000] {
        for tokens in [1, 4, 63] {
            assert_eq!(bytes(position, tokens), 4 << 20);
        }
        for tokens in [64, 512, 4096] {
            let copy_of_batch = size_of::<f32>() * tokens * shape.qkv_width();
            assert!(bytes(position, tokens) <= (4 << 20) + copy_of_batch / 2, "{tokens} tokens");
        }
    }
}

/// The shapes are those of Qwen3.8-Flash-Next and GLM-5.3-Flash, with 512 pools of 4.
#[test]
fn sparse_attention_costs_its_budget_and_needs_no_scratch_for_its_context() {
    let context = 1 << 20;
    let most = 512 * 4 + 3;
    let mut latent = KvCache::new(64, 1, 512, context);
    latent.latent = Some(512);
    for mut shape in [KvCache::new(24, 2, 256, context), latent] {
        shape.sparse = true;
        let work_per_token = most * shape.heads * 2 * shape.head_dim;
        for matrices in [None, Some(MATRICES)] {
            let limits = Limits { most_work: 1 << 32, matrices, is_software: false };
            for tokens in [1, 7, 4096] {
                let division = Division::new(&shape, Seen::Chosen { most }, tokens, limits);
                let turn = division.turns().next().unwrap().len();
                let work = division.work(turn, division.splits);
                assert!((turn * work_per_token..turn * work_per_token * 11 / 10).contains(&work), "{division:?}");
                assert!(work <= limits.most_work, "{division:?}");
                let partials = turn * division.splits * shape.heads * (shape.value_dim() + 2);
                assert!(division.splits == 1 || partials <= division.partial_floats, "{division:?}");
            }
            let step = Division::new(&shape, Seen::Chosen { most }, 1, limits);
            assert!(step.splits >= 16, "{step:?}");
            let first_step = Division::new(&shape, Seen::All { position: 0 }, 1, limits);
            assert_eq!([first_step.partial_floats, step.partial_floats], [1 << 20; 2]);
        }
    }
}

fn assert_within_limits(shape: &KvCache, position: usize, tokens: usize, limits: Limits) {
    let division = Division::new(shape, Seen::All { position }, tokens, limits);
    let longest_turn = division.turns().map(|turn| turn.len()).max().unwrap();
    assert!(division.body.workgroups_per_kv_head(shape, division.seen, longest_turn) <= crate::ops::MAX_GROUPS);
    let mut announced = 0;
    for splits in division.launches() {
        let work = division.work(longest_turn, splits.len());
        assert!(work <= limits.most_work, "{division:?}");
        announced += work;
    }
    let end = position + tokens;
    assert!(announced >= least_work(shape, end - longest_turn..end), "{division:?}");
    let partials = longest_turn * division.splits * shape.heads * (shape.value_dim() + 2);
    assert!(division.splits == 1 || partials <= division.partial_floats, "{division:?}");
}

#[test]
fn a_small_budget_gives_the_same_answer_in_more_submissions() -> Result<()> {
    let shape = KvCache::new(4, 2, 64, 330);
    let tokens = 20;
    let position = shape.context - tokens;
    let one_block = shape.heads * BLOCK * 2 * shape.head_dim;
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, Ok)?;
        let mut put = |width: usize| -> Result<View> {
            let view = View::new(backend.create_buffer(shape.context * width)?, shape.context, width);
            let wave: Vec<f32> = (0..view.floats()).map(|at| (at as f32).sin()).collect();
            backend.write(view, &wave).map(|()| view)
        };
        let qkv = put(shape.qkv_width())?;
        let rotation = put(shape.head_dim)?;
        let output = put(shape.heads * shape.head_dim)?;
        let state = backend.create_state(&State::KvCache(shape))?;
        let from = |first: usize| {
            let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(first..shape.context));
            Op::Attention(Attention::new(qkv, rotation, RopePairs::Halves, state, first, 0.2, output))
        };
        let last_rows = output.slice_rows(position..shape.context);
        let mut want = Vec::new();
        backend.enqueue(&from(0))?;
        backend.read(&[last_rows], &mut want)?;

        // A token sees six blocks, so the first budget holds three tokens and the second a third of one.
        for most_work in [20 * one_block, 2 * one_block] {
            backend.executor.recorder.set_most_work(most_work);
            backend.write(last_rows, &vec![0.0; want.len()])?;
            let submits_before = backend.usage().submits;
            let mut got = Vec::new();
            backend.enqueue(&from(position))?;
            backend.read(&[last_rows], &mut got)?;

            let submits = (backend.usage().submits - submits_before) as usize;
            assert!(submits * most_work >= least_work(&shape, position..shape.context), "{submits} submissions");
            assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-3), "with {most_work}");
        }
    }
    Ok(())
}
