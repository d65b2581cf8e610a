//! The weight types that a back end may lack, and experts with factors of their own.

use crate::conformance::cases::{self, EXPERTS, NEWER_TYPES, Routing};
use crate::conformance::{Outcome, Rig};
use crate::op::{Activation, Experts};
use crate::{DType, Error, ExpertStore, Op};

pub(super) fn types(rig: &mut Rig) -> Outcome {
    for dtype in NEWER_TYPES {
        let store = cases::random_experts(rig, [dtype; 3])?;
        if !rig.backend.supports(&Op::Experts(Experts::sample(store.shape()))) {
            return Err(rig.declined(&format!("{dtype} weights")).into());
        }
        cases::matmul_of_type(rig, dtype, 0)?;
        everywhere(rig, &store)?;
    }
    Ok(())
}

pub(super) fn scaled_experts(rig: &mut Rig) -> Outcome {
    rig.require_extension("scaled experts with GELU", |claimed| claimed.expert_scales && claimed.gelu)?;
    for dtypes in [[DType::F16; 3], [DType::Q8_0, DType::Q8_0, DType::Q4_0]] {
        let mut store = cases::random_experts(rig, dtypes)?.with_activation(Activation::Gelu);
        if dtypes[0].is_float() {
            store = store.with_biases(rig.random(EXPERTS, 2 * 40 + 72).concat())?;
        }
        let scales = rig.random(EXPERTS, 3).iter().map(|row| [2.0 + row[0], 1.5 + row[1], row[2] - 2.0]).collect();
        everywhere(rig, &store.with_scales(scales)?)?;
    }
    Ok(())
}

/// A GPU has other kernels for a whole layer, for experts that the host lists, and for a few hits in a cache.
fn everywhere(rig: &mut Rig, store: &ExpertStore) -> Outcome {
    let tiled = rig.backend.load_experts(&store.to_tiled()?)?;
    cases::expect_experts_for(rig, store, tiled, None, &[1, 2, 67], Routing::OnDevice)?;
    let untiled = rig.backend.load_experts(store)?;
    let some = [Some(0), None, Some(2), None, Some(4)];
    cases::expect_experts_for(rig, store, untiled, Some(&some), &[1, 3, 150], Routing::AlsoOnHost)?;

    let (pool, mut writer) = match rig.backend.create_slots(2, store.shape().bytes()) {
        Err(Error::Unsupported { .. }) => return Ok(()),
        created => created?,
    };
    writer.write_all(&[(0, store.slot_bytes(3, &mut Vec::new())), (1, store.slot_bytes(1, &mut Vec::new()))])?;
    let table = [None, Some(1), None, Some(0), None];
    cases::expect_experts_for(rig, store, pool, Some(&table), &[2], Routing::AlsoOnHost)?;
    Ok(writer.finish()?)
}
