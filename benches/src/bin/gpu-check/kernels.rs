//! Each decode kernel's share of the device's bandwidth.

use std::time::Instant;

use anyhow::Result;
use hotseat_backend_api::op::{self, DeltaHeads, KvCache, RopePairs, State};
use hotseat_backend_api::{Backend, DType, DeviceKind, ExpertStore, Matrix, Op, View};

type Open<'a> = &'a dyn Fn() -> hotseat_backend_api::Result<Box<dyn Backend>>;
/// Sets a kernel up, and returns its bytes a second.
type Case<'a> = &'a dyn Fn(&mut Rig) -> Result<f64>;

const HIDDEN: usize = 2048;
const DEPTH: usize = 8192;

pub(crate) fn report(open: Open) -> Result<()> {
    // A device of its own for each, since a back end frees nothing.
    let measure = |case: Case| case(&mut Rig(open()?));
    let limit = measure(&Rig::add)?;
    println!("| Kernel, one token | GB/s | Of the bandwidth |\n|---|--:|--:|");
    let row = |name: &str, rate: f64| println!("| {name} | {:.1} | {:.0}% |", rate / 1e9, 100.0 * rate / limit);
    row("bandwidth, by adding large buffers", limit);
    for &dtype in DType::ALL {
        row(&format!("matmul, {dtype}, 5,120 × 2,048"), measure(&|rig| rig.matmul(dtype))?);
    }
    row("8 experts, Q4_K", measure(&Rig::experts)?);
    row("attention at depth 8,192", measure(&|rig| rig.attention(KvCache::new(32, 4, 128, DEPTH)))?);
    let mut latent = KvCache::new(20, 1, 576, DEPTH);
    latent.latent = Some(512);
    row("latent attention at depth 8,192", measure(&|rig| rig.attention(latent))?);
    row("delta rule, 32 heads of 128 × 128", measure(&Rig::delta_rule)?);
    println!();
    Ok(())
}

struct Rig(Box<dyn Backend>);

impl Rig {
    fn view(&mut self, rows: usize, width: usize) -> Result<View> {
        Ok(View::new(self.0.create_buffer(rows * width)?, rows, width))
    }

    /// How many things of this size outgrow any GPU's cache together.
    fn copies(&self, bytes: usize) -> usize {
        if self.0.device().kind == DeviceKind::Software { 1 } else { (384usize << 20).div_ceil(bytes) }
    }

    /// The best of a few passes over operations that each move `bytes`.
    fn rate(&mut self, ops: &[Op], bytes: usize) -> Result<f64> {
        let probe = self.view(1, 4)?;
        (0..5).try_fold(0.0, |best: f64, _| {
            let start = Instant::now();
            ops.iter().try_for_each(|op| self.0.enqueue(op))?;
            self.0.read(&[probe], &mut Vec::new())?;
            Ok(best.max((ops.len() * bytes) as f64 / start.elapsed().as_secs_f64()))
        })
    }

    fn add(&mut self) -> Result<f64> {
        const SIDE: usize = 4096;
        let bytes = SIDE * SIDE * size_of::<f32>();
        let add = |_| Ok(Op::Add(op::Add::new(self.view(SIDE, SIDE)?, self.view(SIDE, SIDE)?)));
        let ops = (0..3).map(add).collect::<Result<Vec<_>>>()?;
        self.rate(&ops.repeat(self.copies(bytes)), 3 * bytes)
    }

    fn matmul(&mut self, dtype: DType) -> Result<f64> {
        let matrix = Matrix::random(dtype, 5120, HIDDEN, 0)?.to_tiled()?;
        let ids = (0..self.copies(matrix.tiled_bytes()))
            .map(|_| self.0.load_matrix(&matrix))
            .collect::<Result<Vec<_>, _>>()?;
        let (input, output) = (self.view(1, HIDDEN)?, self.view(1, matrix.rows())?);
        let ops: Vec<_> = ids.chunks(1).map(|id| Op::Matmul(op::Matmul::new(input, id, output))).collect();
        self.rate(&ops, matrix.tiled_bytes())
    }

    fn experts(&mut self) -> Result<f64> {
        let (wide, tall) = (Matrix::random(DType::Q4_K, 768, HIDDEN, 0)?, Matrix::random(DType::Q4_K, HIDDEN, 768, 1)?);
        let store = ExpertStore::new(vec![[wide.clone(), wide, tall]; 8])?.to_tiled()?;
        let (input, routing, output) = (self.view(1, HIDDEN)?, self.view(1, 16)?, self.view(1, HIDDEN)?);
        self.0.write(routing, &Vec::from_iter((0..8u8).map(f32::from).chain([0.125; 8])))?;
        let (bytes, shape) = (8 * store.shape().bytes(), store.shape());
        let layers = 0..self.copies(bytes);
        let op =
            |_| Ok(Op::Experts(op::Experts::new(self.0.load_experts(&store)?, shape, input, routing, output, 1.0)));
        let ops = layers.map(op).collect::<Result<Vec<_>>>()?;
        self.rate(&ops, bytes)
    }

    fn attention(&mut self, shape: KvCache) -> Result<f64> {
        let (qkv, rotation) = (self.view(1, shape.qkv_width())?, self.view(1, shape.query_columns(0)[0].len())?);
        let output = self.view(1, shape.heads * shape.value_dim())?;
        let layers = 0..self.copies(shape.bytes());
        let op = |_| {
            let state = self.0.create_state(&State::KvCache(shape))?;
            Ok(Op::Attention(op::Attention::new(
                qkv,
                rotation,
                RopePairs::Halves,
                state,
                shape.context - 1,
                0.1,
                output,
            )))
        };
        let ops = layers.map(op).collect::<Result<Vec<_>>>()?;
        self.rate(&ops, shape.bytes())
    }

    fn delta_rule(&mut self) -> Result<f64> {
        let heads = DeltaHeads::new(16, 32, 128, 128);
        let inputs = [self.view(1, heads.qkv_width())?, self.view(1, 2 * 32)?, self.view(1, 2 * 32)?];
        let (output, bytes) = (self.view(1, 32 * 128)?, heads.state_floats() * size_of::<f32>());
        let layers = 0..self.copies(bytes);
        let op = |_| {
            let state = self.view(1, heads.state_floats())?;
            Ok(Op::DeltaRule(op::DeltaRule::new(heads, inputs, state, false, output)))
        };
        let ops = layers.map(op).collect::<Result<Vec<_>>>()?;
        // The state is read and written.
        self.rate(&ops, 2 * bytes)
    }
}
