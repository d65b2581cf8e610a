//! What a prediction head takes of a GPU, and when it is left out.

use super::*;
use crate::plan::drafts::HeadOutline;
use crate::{DraftKind, DraftSources};

/// With look-up, and a head that is like a layer but for its dense weights.
fn with_head(dense_mib: u64) -> Outline {
    let model = medium();
    let mut block = model.layers[0].clone();
    block.dense.bytes = dense_mib << 20;
    let head = HeadOutline { block, buffers: model.buffers.clone(), has_experts_in_ram: true };
    Outline {
        drafts: DraftOutline { longest: 7, looks_up: true, head: Some(head), ..DraftOutline::default() },
        ..model
    }
}

fn auto(options: &mut Options) {
    options.drafts.sources = DraftSources::Auto;
    options.context = Some(4096);
}

fn sources(plan: &Plan) -> Vec<DraftKind> {
    plan.drafts().unwrap().sources
}

#[test]
fn a_head_takes_its_weights_and_its_kv_cache_from_the_expert_cache() {
    let card = machine(11_300, 400e9, 20e9);
    let without = plan(medium(), &card, auto).unwrap().memory();
    let plan = plan(with_head(32), &card, auto).unwrap();
    assert_ne!(plan.layout.placement.head.experts, HOST);
    assert_eq!(sources(&plan), [DraftKind::LookUp, DraftKind::PredictionHead]);
    let with = plan.memory();
    // A position is 2 heads of 2 × 128 halves, and the experts are 256 of 1,900 KiB.
    assert_eq!(with[1].weights_mib - without[1].weights_mib, 32.0 + 475.0);
    assert_eq!(with[1].kv_mib - without[1].kv_mib, 4.0);
    assert!((without[1].cache_mib - with[1].cache_mib - 511.0).abs() < 2.0);
    assert_eq!(plan.drafts().unwrap().head_mib, 511.0);

    let as_printed = super::plan(with_head(32), &card, |options| {
        auto(options);
        options.cpu_expert_layers = Some(usize::MAX);
        options.cache = Some(CacheBudget::Bytes(plan.cache().bytes()));
    });
    assert_eq!(as_printed.unwrap().layout.placement, plan.layout.placement);
}

#[test]
fn a_head_that_costs_more_cache_than_it_gains_is_left_out_unless_it_is_named() {
    let card = machine(11_300, 400e9, 20e9);
    let left_out = plan(with_head(6000), &card, auto).unwrap();
    assert_eq!(sources(&left_out), [DraftKind::LookUp]);
    assert_warns(&left_out, &["head is left out", "as much as its drafts gain", "--spec-type draft-mtp"]);
    assert_eq!(left_out.cache().bytes(), plan(medium(), &card, auto).unwrap().cache().bytes());

    let named = |options: &mut Options| options.drafts.sources = DraftSources::Named(vec![DraftKind::PredictionHead]);
    assert!(sources(&plan(with_head(6000), &card, named).unwrap()).contains(&DraftKind::PredictionHead));
}

#[test]
fn options_that_fit_without_the_head_are_not_refused_for_it() {
    let card = machine(11_300, 400e9, 20e9);
    let largest_cache = plan(medium(), &card, auto).unwrap().cache().bytes();
    let plan = plan(with_head(500), &card, |options| {
        auto(options);
        options.cache = Some(CacheBudget::Bytes(largest_cache));
        options.micro_batch = Some(plan(medium(), &card, auto).unwrap().micro_batch());
    });
    assert_warns(&plan.unwrap(), &["head is left out", "does not fit"]);
}

#[test]
fn a_heads_experts_stay_in_ram_under_cmoe_and_where_a_tuned_ncmoe_leaves_no_room() {
    let card = machine(11_300, 400e9, 20e9);
    let fewest_on_cpu = (0..40).find(|&layers| {
        plan(medium(), &card, |options| {
            auto(options);
            options.gpu_layers = Some(99);
            options.cpu_expert_layers = Some(layers);
        })
        .is_ok_and(|plan| plan.micro_batch() >= 512)
    });
    for layers in [usize::MAX, fewest_on_cpu.unwrap()] {
        let plan = plan(with_head(1), &card, |options| {
            auto(options);
            options.gpu_layers = Some(99);
            options.cpu_expert_layers = Some(layers);
        });
        let plan = plan.unwrap();
        assert!(sources(&plan).contains(&DraftKind::PredictionHead) && plan.layout.placement.head.experts == HOST);
    }
}

#[test]
fn a_head_is_left_out_if_the_weights_would_then_be_mapped() {
    let mut host = machine(0, 1.0, 1.0);
    host.truncate(1);
    let needed = plan(medium(), &host, auto).unwrap().layout.ram_to_start(&medium());
    host[HOST].info.free_memory = Some(needed + (100 << 20));
    let plan = plan(with_head(32), &host, auto).unwrap();
    assert!(plan.repack);
    assert_warns(&plan, &["head is left out", "too little RAM"]);
}

#[test]
fn a_drafted_token_pays_for_the_cached_experts_that_it_adds() {
    let read = 4e9;
    let with_cache = |bytes: u64| {
        let planned = plan(with_head(1), &machine(11_300, read, 20e9), |options| {
            options.gpu_layers = Some(99);
            options.cpu_expert_layers = Some(usize::MAX);
            options.cache = Some(CacheBudget::Bytes(bytes));
        });
        planned.unwrap()
    };
    // A quarter of the experts, which are taken to hit half the time.
    let cached = with_cache(40 * 64 * (1900 << 10));
    let added_seconds = cached.prices.token - with_cache(0).prices.token;
    // Of its 4 hits in each of 40 layers, three in five are new to the step.
    let reading_seconds = 40.0 * 4.0 * 0.6 * f64::from(1900 << 10) / read;
    assert!((added_seconds / reading_seconds - 1.0).abs() < 0.05, "{added_seconds} against {reading_seconds}");
}
