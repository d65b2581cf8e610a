//! Real models' shapes over empty weights, since tiny models hide limits. The files are holes of up to 200 GB, which
//! only Unix leaves unallocated without being asked.

mod gemma;
mod glm;
mod header;
mod parts;
mod qwen;

use header::{Entry, Header};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_wgpu::WgpuPlugin;
use hotseat_checkpoint::Checkpoint;
use parts::Extent;

use super::kv::modern_machine;
use super::*;
use crate::model::Model;
use crate::{Calibration, Engine, Plugins};

const NGRAM_TABLE: &str = "per_layer_token_embd.weight";

/// A published model, and what has been worked out for it on paper. KV caches are of halves.
struct Real {
    header: fn(Extent) -> Header,
    /// Its weights in billions, without the n-gram table and multi-token prediction.
    billions: f64,
    /// In all layers that keep every position, an indexer's keys included.
    bytes_per_position: u64,
    /// In all sliding layers, whose window is 1,024.
    bytes_per_ring_position: u64,
    recurrent_floats: u64,
    /// The smaller of the two cards, in GiB, on which every layer's dense weights fit.
    dense_fits_gib: u64,
}

impl Real {
    /// A model whose layers all keep every position, and whose dense weights fit either card.
    fn plain(header: fn(Extent) -> Header, billions: f64, bytes_per_position: u64) -> Self {
        Self {
            header,
            billions,
            bytes_per_position,
            bytes_per_ring_position: 0,
            recurrent_floats: 0,
            dense_fits_gib: 12,
        }
    }

    fn check(&self) {
        self.check_plans();
        self.check_kernels();
    }

    fn check_plans(&self) {
        let header = (self.header)(Extent::Whole);
        let tensors = || header.tensors.iter().filter(|tensor| tensor.name != NGRAM_TABLE);
        let billions = tensors().map(Entry::weights).sum::<usize>() as f64 / 1e9;
        assert!((billions / self.billions - 1.0).abs() < 0.005, "{billions} billion weights");

        let file = header.write();
        let outline =
            Outline::new("real", &Model::read(&Checkpoint::open(file.path()).unwrap(), [DType::F16; 2]).unwrap());
        let counted: u64 = outline.parts().map(|part| outline.copies(part) * outline.load(part).bytes).sum();
        let embeddings = if outline.is_tied { 0 } else { outline.embedding_bytes };
        let stored: u64 = tensors().map(Entry::bytes).sum();
        // Tiles pad a small matrix, and some vectors are folded into others.
        assert!((counted + embeddings).abs_diff(stored) < stored / 500, "{counted} + {embeddings} of {stored} bytes");

        for card_gib in [12, 24] {
            let mut devices = modern_machine(card_gib << 10);
            devices[HOST].info.memory = Some(256 << 30);
            devices[HOST].info.free_memory = Some(250 << 30);
            let plan = plan(outline.clone(), &devices, as_on_the_command_line).unwrap();
            self.check_plan(&plan, card_gib);
        }
    }

    fn check_plan(&self, plan: &Plan, card_gib: u64) {
        let usable = (card_gib << 30) - (768 << 20);
        let used = plan.layout.footprints[1].total();
        assert!(used <= usable, "{plan}");
        let layers = &plan.layout.placement.layers;
        let is_whole_on_card = layers.iter().all(|place| place.device != HOST && place.experts != HOST);
        assert!(is_whole_on_card || used > usable / 5 * 4, "the card is not filled: {plan}");
        let dense_fits = self.dense_fits_gib <= card_gib;
        assert_eq!(layers.iter().all(|place| place.device != HOST), dense_fits, "{plan}");

        let context = plan.context() as u64;
        let ring = (1024 + plan.micro_batch().max(64) as u64).min(context);
        let expected =
            context * self.bytes_per_position + ring * self.bytes_per_ring_position + 4 * self.recurrent_floats;
        assert_eq!(plan.layout.footprints.iter().map(|footprint| footprint.kv).sum::<u64>(), expected, "{plan}");
    }

    /// wgpu without a driver computes nothing, but it and the back end check every kernel and every binding.
    fn check_kernels(&self) {
        let file = (self.header)(Extent::Sample).write();
        let options = Options {
            device: Some("wgpu0".into()),
            device_bytes: Some(12 << 30),
            gpu_layers: Some(99),
            context: Some(4096),
            micro_batch: Some(512),
            calibration: Calibration::Nominal,
            swa_full: false,
            warm_up: false,
            ..Options::default()
        };
        let plugins = Plugins::new(CpuPlugin).with(WgpuPlugin::noop());
        let mut engine = Engine::load(&Checkpoint::open(file.path()).unwrap(), &plugins, &options).unwrap();
        assert!(!places(engine.plan()).contains('0'), "some weights stay on the CPU: {:?}", engine.plan().warnings());

        // This goes round a ring, and the last micro-batch begins within an indexer's budget and ends beyond it.
        engine.prefill(&[7; 5 * 512]).unwrap();
        engine.decode(7).unwrap();
        let planned = engine.plan().layout.footprints[1].total();
        assert!(engine.device_peak_bytes() <= planned, "{} bytes, of {planned} planned", engine.device_peak_bytes());
    }
}

fn as_on_the_command_line(options: &mut Options) {
    options.default_context = 32_768;
    options.swa_full = false;
}

/// The bytes that one position takes in so many layers: a key and a value of halves for each head.
fn kv(layers: u64, heads: u64, dim: u64) -> u64 {
    layers * heads * 2 * dim * 2
}

/// A delta net's square of 128 for each value head, and its convolution's last three inputs.
fn delta_net_floats(key_heads: u64, value_heads: u64) -> u64 {
    value_heads * 128 * 128 + 3 * (2 * key_heads + value_heads) * 128
}

/// A key of 128 floats for each pool of 4 tokens.
const INDEX_BYTES_PER_POSITION: u64 = 128 * 4 / 4;

#[test]
fn flash_next() {
    let bytes_per_position = kv(12, 2, 256) + 12 * INDEX_BYTES_PER_POSITION;
    // An unfinished pool has room for 4 keys. The n-grams' convolution looks 9 tokens back, in 4 streams.
    let recurrent_floats = 36 * delta_net_floats(16, 48) + 12 * 4 * 128 + 9 * 4 * 2560;
    Real { recurrent_floats, ..Real::plain(qwen::flash_next, 125.7, bytes_per_position) }.check();
}

#[test]
fn glm5_flash() {
    // The latent vector of 512 halves is stored once.
    let bytes_per_position = 11 * (512 * 2 + INDEX_BYTES_PER_POSITION);
    // An unfinished pool has room for 4 keys and their gates.
    let recurrent_floats = 34 * delta_net_floats(64, 64) + 11 * 4 * 2 * 128;
    Real { recurrent_floats, ..Real::plain(glm::glm5_flash, 313.3, bytes_per_position) }.check();
}

#[test]
fn gemma4_26b() {
    Real { bytes_per_ring_position: kv(25, 8, 256), ..Real::plain(gemma::gemma4_26b, 25.2, kv(5, 2, 512)) }.check();
}

#[test]
fn gemma3_27b() {
    let global = Real::plain(gemma::gemma3_27b, 27.0, kv(10, 16, 128));
    Real { bytes_per_ring_position: kv(52, 16, 128), dense_fits_gib: 24, ..global }.check();
}

#[test]
fn qwen3_next_80b() {
    let recurrent_floats = 36 * delta_net_floats(16, 32);
    Real { recurrent_floats, ..Real::plain(qwen::qwen3_next_80b, 79.7, kv(12, 2, 256)) }.check();
}

#[test]
fn glm4_air() {
    Real::plain(glm::glm4_air, 106.9, kv(46, 8, 128)).check();
}

#[test]
fn glm4_355b() {
    Real::plain(glm::glm4_355b, 352.8, kv(92, 8, 128)).check();
}

#[test]
fn qwen3_vl_32b() {
    Real { dense_fits_gib: 24, ..Real::plain(qwen::qwen3_vl_32b, 32.8, kv(64, 8, 128)) }.check();
}

#[test]
fn qwen3_vl_30b() {
    Real::plain(qwen::qwen3_vl_30b, 30.5, kv(48, 4, 128)).check();
}

#[test]
fn qwen3_vl_235b() {
    Real::plain(qwen::qwen3_vl_235b, 235.1, kv(94, 4, 128)).check();
}

#[test]
#[ignore = "takes 3 GB of RAM, and half a minute to make the weights"]
fn the_synthetic_models_have_the_real_shapes_and_finite_logits() {
    let in_first_layers =
        |name: &str| !name.starts_with("blk.") || (0..4).any(|n| name.starts_with(&format!("blk.{n}.")));
    for (name, header) in
        [("qwen3.8-flash-next", qwen::flash_next(Extent::Whole)), ("glm-5.3-flash", glm::glm5_flash(Extent::Whole))]
    {
        let checkpoint = Checkpoint::synthetic(&format!("{name}:layers=4")).unwrap();
        let mut weights = checkpoint.weights().unwrap();
        for real in header.tensors.iter().filter(|tensor| in_first_layers(&tensor.name)) {
            let synthetic = weights.take(&real.name).unwrap();
            assert!(real.name == NGRAM_TABLE || synthetic.shape() == real.shape, "{}", real.name);
        }
        assert_eq!(weights.names().next(), None);

        let options = Options { load_mode: LoadMode::Mapped, warm_up: false, ..Options::default() };
        let mut engine = Engine::load(&checkpoint, &Plugins::new(CpuPlugin), &options).unwrap();
        let logits: Vec<f32> = engine.prefill(&[5, 17, 99_000]).unwrap().to_vec1().unwrap();
        // A normalised stream meets rows of about unit length.
        let deviation = (logits.iter().map(|logit| logit * logit).sum::<f32>() / logits.len() as f32).sqrt();
        assert!((0.1..10.0).contains(&deviation), "{name}: {deviation}");
    }
}
