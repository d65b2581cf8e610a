//! What a prediction head takes of a GPU, and when it is left out.

use super::*;
use crate::plan::drafts::HeadOutline;
use crate::{DraftKind, DraftSources};

/// With look-up, and a head that is like a layer but for its dense weights.
fn with_head(dense_mib: u64) -> Outline {
    let model = medium();
    let mut block = model.layers[0].clone();
    block.dense.bytes = dense_mib << 20;
    let head = HeadOutline { block, buffers: model.buffers.clone() };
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
    assert_eq!(sources(&plan), [DraftKind::LookUp, DraftKind::PredictionHead]);
    let with = plan.memory();
    // A position is 2 heads of 2 × 128 halves, and the experts are 256 of 1,900 KiB.
    assert_eq!(with[1].weights_mib - without[1].weights_mib, 32.0);
    assert_eq!(with[1].kv_mib - without[1].kv_mib, 4.0);
    assert_eq!(with[HOST].weights_mib - without[HOST].weights_mib, 475.0);
    assert!((without[1].cache_mib - with[1].cache_mib - 36.0).abs() < 2.0);
    assert_eq!(plan.drafts().unwrap().head_mib, 511.0);
}

#[test]
fn a_head_that_costs_more_cache_than_it_gains_is_left_out_unless_it_is_named() {
    let card = machine(11_300, 400e9, 20e9);
    let left_out = plan(with_head(6000), &card, auto).unwrap();
    assert_eq!(sources(&left_out), [DraftKind::LookUp]);
    assert_warns(&left_out, &["head is left out", "cost more than its drafts gain", "--spec-type draft-mtp"]);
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
