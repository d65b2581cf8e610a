//! Keeping from a back end what it has not claimed to understand, and might compute wrongly without a word.

use hotseat_backend_api::op::Activation;
use hotseat_backend_api::{DeviceInfo, ExpertShape, Result};

use crate::model::{Instruction, Layer};

pub(crate) fn check_experts(shape: &ExpertShape, device: &DeviceInfo) -> Result<()> {
    if shape.scaled && !device.extensions.expert_scales {
        return Err(device.unsupported("experts with scales of their own"));
    }
    check_activation(shape.activation, device)
}

/// Checks all of a layer but its routed experts, which may be on another device.
pub(super) fn check_layer(layer: &Layer, device: &DeviceInfo) -> Result<()> {
    for instruction in &layer.instructions {
        match *instruction {
            Instruction::Gate { activation, .. } | Instruction::ScaledGate { activation, .. } => {
                check_activation(activation, device)?;
            }
            Instruction::Attend { choice: Some(_), .. } if !device.extensions.sparse_attention => {
                return Err(device.unsupported("sparse attention"));
            }
            _ => {}
        }
    }
    Ok(())
}

fn check_activation(activation: Activation, device: &DeviceInfo) -> Result<()> {
    if activation == Activation::Gelu && !device.extensions.gelu {
        return Err(device.unsupported("GELU"));
    }
    Ok(())
}
