//! What weights cost the CPU, by their types and the form that they are held in, and which rates that needs measured.

use hotseat_backend_api::DType;
use hotseat_backend_api::wide::WideForm;

use super::outline::{Load, Outline};
use crate::calibration::{Form, TypeSpeeds, Wanted, shape_factor};
use crate::{LoadMode, Options, RamCacheSize, Speeds, Widen};

/// A type of which a model has less is not worth timing, unless it may be widened.
const LEAST_TIMED_BYTES: u64 = 16 << 20;

/// In seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// For one token, which has to wait for the weights to be read and unpacked.
    pub(crate) decode: f64,
    /// For each token of a large batch.
    pub(crate) per_token: f64,
}

impl Cost {
    /// Under [`Form::Wide`], the matrices that have no wide form are tiled.
    pub(super) fn on_host(load: &Load, form: Form, by_type: &TypeSpeeds, speeds: &Speeds) -> Self {
        let mut cost = Self::default();
        let mut untimed_bytes = load.bytes;
        let mut untimed_work = load.work;
        for matrix in &load.matrices {
            let rates = by_type.get(matrix.dtype, form).or_else(|| by_type.get(matrix.dtype, Form::Tiled));
            let Some(rates) = rates else { continue };
            let factor = shape_factor(matrix.rows, matrix.cols);
            // One token has to read or look up every weight, which is no faster in a large matrix.
            cost.decode += factor.max(1.0) * matrix.weights() / rates.decode;
            cost.per_token += factor * matrix.weights() / rates.batch;
            untimed_bytes -= matrix.bytes();
            untimed_work -= matrix.work();
        }
        // The rest goes by the speeds of `Q4_K`. A CPU unpacks fewer bits no faster than it reads four.
        cost.decode += untimed_work.max(untimed_bytes as f64) / speeds.read;
        cost.per_token += untimed_work / speeds.batch;
        cost
    }

    pub(super) fn on_gpu(load: &Load, speeds: &Speeds) -> Self {
        Self { decode: load.bytes as f64 / speeds.read, per_token: load.work / speeds.batch }
    }

    pub(super) fn seconds(self, tokens: f64) -> f64 {
        self.decode.max(tokens * self.per_token)
    }
}

impl Outline {
    /// The rates that predicting this model's speed takes, on a host with so much RAM available.
    pub(crate) fn rates_to_predict(&self, options: &Options, available_ram: Option<u64>) -> Vec<Wanted> {
        // Scratch memory and the embeddings need some of the RAM too.
        let may_not_fit = available_ram.is_some_and(|available| self.bytes_of(|_| true) > available / 10 * 8);
        let has_ram_cache = matches!(options.ram_cache, RamCacheSize::Bytes(_));
        let mut wanted = Vec::new();
        for &dtype in DType::ALL {
            let mut forms = match options.load_mode {
                LoadMode::Mapped => vec![Form::Mapped],
                // A RAM cache holds experts as the file does.
                _ if has_ram_cache => vec![Form::Mapped, Form::Tiled],
                LoadMode::Auto if may_not_fit => vec![Form::Mapped, Form::Tiled],
                LoadMode::Auto | LoadMode::Copied => vec![Form::Tiled],
            };
            if self.may_widen(dtype, options) {
                forms.push(Form::Wide);
            } else if self.bytes_of(|own| own == dtype) < LEAST_TIMED_BYTES {
                continue;
            }
            wanted.push(Wanted { dtype, forms });
        }
        wanted
    }

    /// The rates that choosing what to widen takes, where nothing else is to be chosen.
    pub(crate) fn rates_to_widen(&self, options: &Options) -> Vec<Wanted> {
        let types = DType::ALL.iter().filter(|&&dtype| options.widen == Widen::Auto && self.may_widen(dtype, options));
        types.map(|&dtype| Wanted { dtype, forms: vec![Form::Tiled, Form::Wide] }).collect()
    }

    fn may_widen(&self, dtype: DType, options: &Options) -> bool {
        options.widen != Widen::Off
            && options.load_mode != LoadMode::Mapped
            && WideForm::of(dtype).is_some()
            && self.bytes_of(|own| own == dtype) > 0
    }

    /// The size of all the matrices of some types that are multiplied.
    fn bytes_of(&self, is_counted: impl Fn(DType) -> bool) -> u64 {
        let mut bytes = 0;
        for part in self.parts() {
            let matrices = self.load(part).matrices.iter().filter(|matrix| is_counted(matrix.dtype));
            bytes += self.copies(part) * matrices.map(|matrix| matrix.bytes()).sum::<u64>();
        }
        bytes
    }
}
