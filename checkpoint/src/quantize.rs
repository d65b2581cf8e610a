//! Quantising float weights once. The result is a GGUF file of the changed tensors alone, under their own names.

use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use candle_core::quantized::{GgmlDType, QTensor};
use hotseat_backend_api::DType;
use rayon::prelude::*;
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};

use crate::hub::{Stamp, hex};
use crate::{Error, Progress, Result, Tensor, Weights, files, gguf};

const VERSION_KEY: &str = "hotseat.quantized.version";
const VERSION: u32 = 1;
const WEIGHTS_PER_TASK: usize = 1 << 16;
/// A tensor is quantised and written in pieces, since an n-gram table can be larger than RAM.
const WEIGHTS_PER_PIECE: usize = if cfg!(test) { 2 } else { 2048 } * WEIGHTS_PER_TASK;

/// What float weights can be turned into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Every matrix in `Q8_0`.
    Q8_0,
    /// `Q4_K`, with embeddings and the output in `Q6_K`, and `Q8_0` where rows are no multiple of 256.
    Q4K,
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Q8_0 => "q8_0",
            Self::Q4K => "q4_k",
        })
    }
}

impl Quantization {
    /// Norms, biases and gates stay as they are: they are small, and an error in a router changes which experts run.
    /// An indexer stays because its errors change which tokens are seen, and the matrices that weigh residual streams
    /// because they are gates too. Latent attention's `kv_b` stays because half of it is used transposed.
    pub(crate) fn target(self, tensor: &Tensor) -> Option<(DType, GgmlDType)> {
        const KEPT: [&str; 30] = [
            "gate",
            "router",
            "ffn_gate_inp",
            "shared_expert_gate",
            "ffn_gate_inp_shexp",
            "in_proj_a",
            "in_proj_b",
            "ssm_alpha",
            "ssm_beta",
            "kv_b_proj",
            "attn_kv_b",
            "in_proj_ba",
            "ssm_ba",
            "ssm_beta_alpha",
            "b_proj",
            "indexer",
            "indexer_compressor_gate",
            "indexer_compressor_ape",
            "block_inject_weight",
            "hc_attn_inject",
            "hc_ffn_inject",
            "hc_attn_fn",
            "hc_ffn_fn",
            "visual",
            "vision_tower",
            "audio_tower",
            "multi_modal_projector",
            "embed_vision",
            "vision_embedder",
            "embed_audio",
        ];
        let named = |parts: &[&str]| tensor.name.split('.').any(|part| parts.contains(&part));
        let [.., _, cols] = tensor.shape[..] else { return None };
        if !tensor.dtype.is_float() || named(&KEPT) || tensor.name.ends_with("bias") || cols % 32 != 0 {
            return None;
        }
        Some(match self {
            Self::Q4K if cols % 256 == 0 && named(&["embed_tokens", "lm_head", "token_embd", "output"]) => {
                (DType::Q6_K, GgmlDType::Q6K)
            }
            Self::Q4K if cols % 256 == 0 => (DType::Q4_K, GgmlDType::Q4K),
            _ => (DType::Q8_0, GgmlDType::Q8_0),
        })
    }
}

type Job<'a> = (&'a Tensor, (DType, GgmlDType));

pub(crate) fn quantized(
    source: &Weights,
    quantization: Quantization,
    cache: &Path,
    progress: &Progress,
) -> Result<Weights> {
    let jobs: Vec<Job> =
        source.tensors.values().filter_map(|tensor| Some((tensor, quantization.target(tensor)?))).collect();
    let Some(first) = source.files.first().filter(|_| !jobs.is_empty()) else {
        let path = source.files.first().map_or(Path::new("the model"), |path| path);
        return Err(Error::invalid(path, "it has no float matrices to quantise; leave out --quantize"));
    };
    let stamps = source.files.iter().map(|file| Stamp::of(file)).collect::<Result<Vec<_>>>()?;
    let identity =
        hex(&Sha256::digest(serde_json::to_vec(&stamps).map_err(|error| Error::invalid(first, error))?)[..12]);
    let path = cache.join("quantized").join(format!("{identity}-{quantization}.gguf"));
    // One that is absent or damaged is made again, unless another process has done so meanwhile.
    let (metadata, stored) = gguf::open(&path).or_else(|_| {
        let _lock = files::lock(&path).map_err(Error::io(&path))?;
        gguf::open(&path).or_else(|_| write(&path, &jobs, progress).and_then(|()| gguf::open(&path)))
    })?;
    if metadata.integer(VERSION_KEY) != Some(VERSION.into()) {
        return Err(Error::invalid(&path, "a later version of Hotseat wrote it; upgrade, or delete it"));
    }
    let mut weights = source.clone();
    weights.tensors.extend(stored.tensors);
    Ok(weights)
}

/// Writes beside `path` and renames, so that the file is whole or absent. What a kill has left there is overwritten.
fn write(path: &Path, jobs: &[Job], progress: &Progress) -> Result<()> {
    let (partial, failed) = (path.with_extension("partial"), Error::io(path));
    let mut file = NamedTempFile::from_parts(
        File::create(&partial).map_err(&failed)?,
        TempPath::try_from_path(partial).map_err(&failed)?,
    );
    let mut out = BufWriter::new(&mut file);
    let entries: Vec<_> = jobs.iter().map(|(tensor, (dtype, _))| (&*tensor.name, &*tensor.shape, *dtype)).collect();
    out.write_all(&gguf::header(&[(VERSION_KEY, VERSION)], &entries)).map_err(&failed)?;

    let (mut done, total) = (0, jobs.iter().map(|(tensor, _)| tensor.bytes.len() as u64).sum());
    for &(tensor, (_, target)) in jobs {
        let rows = tensor.rows()?;
        let mut written = 0;
        for floats in rows.chunks(tensor.dtype.row_bytes(WEIGHTS_PER_PIECE)) {
            let blocks = quantize(floats, tensor.dtype, target)
                .map_err(|error| tensor.error(format!("cannot quantise it: {error}")))?;
            out.write_all(&blocks).map_err(&failed)?;
            written += blocks.len();
            tensor.bytes.release();
            done += floats.len() as u64;
            progress.report("quantising", done, total);
        }
        out.write_all(&vec![0; written.next_multiple_of(gguf::ALIGNMENT) - written]).map_err(&failed)?;
    }
    out.flush().map_err(&failed)?;
    drop(out);
    file.as_file().sync_all().map_err(&failed)?;
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

fn quantize(floats: &[u8], dtype: DType, target: GgmlDType) -> candle_core::Result<Vec<u8>> {
    let tasks = floats.par_chunks(dtype.row_bytes(WEIGHTS_PER_TASK)).map(|bytes| {
        let count = bytes.len() / dtype.block_bytes() * dtype.block_weights();
        let mut values = vec![0.0; count];
        dtype.dequantize(bytes, &mut values);
        let values = candle_core::Tensor::from_vec(values, count, &candle_core::Device::Cpu)?;
        Ok(QTensor::quantize(&values, target)?.data()?.into_owned())
    });
    Ok(tasks.collect::<candle_core::Result<Vec<_>>>()?.concat())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use hotseat_backend_api::Matrix;

    use super::*;

    #[test]
    fn quantises_once_and_stays_close() {
        let folder = tempfile::tempdir().unwrap();
        let mut source = Weights { files: vec![folder.path().join("source")], ..Weights::default() };
        std::fs::write(&source.files[0], "").unwrap();
        let cases = [
            ("lm_head.weight", 256, DType::Q6_K, 0.03),
            ("mlp.up_proj.weight", 512, DType::Q4_K, 0.09),
            ("mlp.down_proj.weight", 96, DType::Q8_0, 0.006),
            ("mlp.gate.weight", 256, DType::BF16, 0.0),
        ];
        for (name, cols, ..) in cases {
            let bytes = Matrix::random(DType::BF16, 301, cols, 0).unwrap().bytes().clone();
            source.insert(Tensor::new(name.into(), vec![301, cols], DType::BF16, bytes));
        }
        let reports = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&reports);
        let progress = Progress::new(move |_, _, _| _ = counted.fetch_add(1, Ordering::Relaxed));
        quantized(&source, Quantization::Q4K, folder.path(), &progress).unwrap();
        let weights = quantized(&source, Quantization::Q4K, folder.path(), &progress).unwrap();
        // The widest of the three matrices is two pieces.
        assert_eq!(reports.load(Ordering::Relaxed), 4);

        // As after a kill, and a copy that was cut short.
        let kept =
            || Vec::from_iter(folder.path().join("quantized").read_dir().unwrap().map(|file| file.unwrap().path()));
        let path = kept()[0].with_extension("gguf");
        std::fs::rename(&path, folder.path().join("still mapped")).unwrap();
        [&path, &path.with_extension("partial")]
            .map(|path| std::fs::write(path, "GGUF"))
            .into_iter()
            .for_each(|written| written.unwrap());
        quantized(&source, Quantization::Q4K, folder.path(), &progress).unwrap();
        assert!(reports.load(Ordering::Relaxed) == 8 && !path.with_extension("partial").exists());

        for (name, cols, dtype, tolerance) in cases {
            let [got, want] = [&weights, &source].map(|weights| weights.tensors[name].matrix(&[301, cols]).unwrap());
            let squares: f32 = got.to_f32().iter().zip(want.to_f32()).map(|(got, want)| (got - want).powi(2)).sum();
            assert_eq!(got.dtype(), dtype);
            assert!((squares / 301.0).sqrt() <= tolerance, "{name}: {}", (squares / 301.0).sqrt());
        }
    }
}
