//! Hotseat's expert layer inside a model of your own: `cargo run --release -p candle-module [-- DEVICE]`.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_nn::{Module, RmsNorm};
use hotseat_runner::{CacheBudget, ExpertLayer, ExpertWeights, Options, Plugins};

const HIDDEN: usize = 256;
const WIDTH: usize = 256;
const EXPERTS: usize = 16;

/// Yours would have attention too.
struct Block {
    norm: RmsNorm,
    experts: ExpertLayer,
}

impl Module for Block {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        input + input.apply(&self.norm)?.apply(&self.experts)?
    }
}

fn random_layer() -> hotseat_runner::Result<ExpertWeights> {
    let random = |shape: &[usize], dtype| QTensor::quantize(&Tensor::randn(0f32, 0.05, shape, &Device::Cpu)?, dtype);
    let stack = |rows, cols| random(&[EXPERTS, rows, cols], GgmlDType::Q4K);
    let router = random(&[EXPERTS, HIDDEN], GgmlDType::F32)?;
    ExpertWeights::new(&router, &stack(WIDTH, HIDDEN)?, &stack(WIDTH, HIDDEN)?, &stack(HIDDEN, WIDTH)?)
}

fn main() -> hotseat_runner::Result<()> {
    let plugins = Plugins::new(hotseat_backend_cpu::CpuPlugin).with(hotseat_backend_wgpu::WgpuPlugin::default());
    let mut options = Options::default();
    (options.device, options.cache) = (std::env::args().nth(1), Some(CacheBudget::Bytes(2 << 20)));
    let layers = ExpertLayer::load(&[random_layer()?, random_layer()?], 4, &plugins, &options)?;
    println!("{}", layers[0].plan());

    let norm = RmsNorm::new(Tensor::ones(HIDDEN, DType::F32, &Device::Cpu)?, 1e-6);
    let model = layers
        .iter()
        .fold(candle_nn::seq(), |model, layer| model.add(Block { norm: norm.clone(), experts: layer.clone() }));
    let mut state = Tensor::randn(0f32, 1.0, (1, 1, HIDDEN), &Device::Cpu)?;
    for _ in 0..200 {
        state = model.forward(&state)?;
    }
    println!("{:?}", layers[0].counters());
    Ok(())
}
