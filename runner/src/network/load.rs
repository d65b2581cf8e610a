//! Putting a model's weights where the plan says.

use std::sync::Arc;

use hotseat_backend_api::{ExpertStore, HostBytes, Matrix, MatrixId};
use hotseat_cache_policies::Geometry;

use super::ngram_table::TablePlace;
use super::{Ending, Layer, Network, NgramTable, Output, PredictionHead, Routed, Stage, extensions, forms};
use crate::device::Device;
use crate::disk::{DiskLayer, Files};
use crate::model::{self, Model, NgramWeights, Weight};
use crate::offload::Home;
use crate::plan::{HOST, Held, Locking, Part, Place, Plan};
use crate::tier::{HostExperts, OnDisk};
use crate::{Error, Options, Result};

pub(crate) struct Loaded {
    pub(crate) network: Network,
    /// The host's experts, from which a cache is filled.
    pub(crate) host_experts: HostExperts,
    pub(crate) warnings: Vec<String>,
}

/// What the plan calls a layer's weights.
struct LayerParts {
    dense: Part,
    experts: Part,
}

struct LoadedProduct {
    weights: Vec<Weight>,
    held: Held,
    matrices: Vec<MatrixId>,
}

impl LoadedProduct {
    fn is_of(&self, weights: &[Weight], held: Held) -> bool {
        let are_same = self.weights.iter().zip(weights).all(|(own, other)| own.is_same(other));
        are_same && self.weights.len() == weights.len() && self.held == held
    }
}

struct Loader<'a> {
    devices: &'a mut [Device],
    plan: &'a Plan,
    /// For each layer so far, its experts if they live in RAM.
    host_stores: Vec<Option<ExpertStore>>,
    /// The same if they stay on disk.
    disk_layers: Vec<Option<DiskLayer>>,
    files: Files,
    /// The next layer's router, if the host has loaded it already for a look-ahead.
    next_router: Option<LoadedProduct>,
    /// Why the system refused to lock weights in RAM. After one refusal no more are tried.
    lock_error: Option<std::io::Error>,
}

impl Network {
    pub(crate) fn load(model: Model, devices: &mut [Device], plan: &Plan, options: &Options) -> Result<Loaded> {
        let mut loader = Loader {
            devices,
            plan,
            host_stores: vec![None; model.layers.len()],
            disk_layers: model.layers.iter().map(|_| None).collect(),
            files: Files::new(plan.disk_reads).chosen_by(options.disk_reads),
            next_router: None,
            lock_error: None,
        };
        let mut layers = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            if options.interrupt.is_raised() {
                return Err(Error::Interrupted);
            }
            layers.push(loader.layer(
                index,
                layer,
                LayerParts { dense: Part::Dense(index), experts: Part::Experts(index) },
            )?);
        }

        let output_device = plan.layout.placement.output;
        let output_matrix = loader.prepare(output_device, &[model.output().read()?], loader.held(Part::Output))?;
        let is_tied = model.output.is_none();
        let embedding = if is_tied && (output_device == HOST || plan.repack) {
            // It is looked up in the output's copy, so that the host does not hold it twice.
            loader.lock(HOST, output_matrix.bytes());
            output_matrix.clone()
        } else {
            let held = if plan.repack { Held::Tiled } else { Held::Mapped };
            loader.prepare(HOST, &[model.embedding.read()?], held)?
        };
        let ending = loader.ending(Part::Output, &model.ending)?;
        let output = Output {
            device: output_device,
            scale: model.output().scale / model.config.logit_divisor,
            matrix: loader.devices[output_device].load_matrix(&output_matrix)?,
        };

        let prediction_head = match &model.prediction_head {
            Some(head) if plan.outline.drafts.head.is_some() => Some(loader.prediction_head(head)?),
            _ => None,
        };

        let embedding_scale = model.config.embedding_scale * model.embedding.scale;
        let ngrams = model.ngrams.as_ref().map(|weights| loader.ngram_table(weights)).transpose()?;

        let mut warnings = loader.files.take_warnings();
        warnings.extend(loader.lock_warning());
        let on_disk = plan.ram_cache().map(|cache| OnDisk::new(loader.disk_layers, cache, options.timeline.clone()));
        let host_experts = HostExperts::new(loader.host_stores, on_disk.transpose()?);
        let network = Self {
            stages: stages(&layers),
            config: model.config,
            ropes: model.ropes,
            embedding,
            embedding_scale,
            ngrams,
            layers,
            ending,
            output,
            prediction_head,
        };
        Ok(Loaded { network, host_experts, warnings })
    }
}

fn stages(layers: &[Layer]) -> Vec<Stage> {
    let stage = |layers: &[Layer]| {
        let first = &layers[0];
        Stage { device: first.place.device, layers: first.index..first.index + layers.len() }
    };
    layers.chunk_by(|a, b| a.place.device == b.place.device).map(stage).collect()
}

impl Loader<'_> {
    /// The index of what comes after the layers.
    fn after_layers(&self) -> usize {
        self.plan.outline.layers.len()
    }

    fn ending(&mut self, part: Part, ending: &model::Ending) -> Result<Ending> {
        let layer = self.dense_part(part, self.after_layers(), &ending.layer)?;
        Ok(Ending { layer, result: ending.result, hidden_state: ending.hidden_state })
    }

    fn prediction_head(&mut self, head: &model::PredictionHead) -> Result<PredictionHead> {
        let parts = LayerParts { dense: Part::Head, experts: Part::HeadExperts };
        let block = self.layer(self.after_layers(), &head.block, parts)?;
        Ok(PredictionHead { input: head.input, block, ending: self.ending(Part::Head, &head.ending)? })
    }

    fn layer(&mut self, index: usize, layer: &model::Layer, parts: LayerParts) -> Result<Layer> {
        let placement = &self.plan.layout.placement;
        let place = Place { device: placement.device_of(parts.dense), experts: placement.device_of(parts.experts) };
        let mut loaded = self.dense_part(parts.dense, index, layer)?;
        let mut instructions = std::mem::take(&mut loaded.for_needed_rows);
        if let Some(model::Routed { experts, input, scale, instructions_before }) = &layer.routed {
            extensions::check_experts(&experts.shape, self.devices[place.experts].backend.device())?;
            loaded.routed = Some(Routed {
                input: layer.scratch[*input],
                shape: experts.shape,
                home: self.experts(index, parts.experts, experts)?,
                scale: *scale,
                beside: instructions.split_off(*instructions_before),
            });
        }
        let for_needed_rows = instructions.split_off(layer.mixing_instructions());
        Ok(Layer { place, for_all_rows: instructions, for_needed_rows, ..loaded })
    }

    /// Puts a layer's routed experts on their device, or finds them in their files if they stay on disk.
    fn experts(&mut self, index: usize, part: Part, experts: &model::Experts) -> Result<Home> {
        let stays_on_disk = |cache: &Geometry| matches!(cache.shape().pools.get(index), Some(Some(_)));
        if self.plan.ram_cache().is_some_and(stays_on_disk) {
            self.disk_layers[index] = Some(experts.on_disk(&mut self.files)?);
            return Ok(Home::Disk);
        }
        let lender = self.plan.lenders.get(index).copied().flatten();
        let borrowed = lender.and_then(|lender| self.host_stores[lender].clone());
        let store = match borrowed {
            Some(store) => store,
            None => self.prepare_experts(part, experts.read()?)?,
        };
        let device = self.plan.layout.placement.device_of(part);
        let pool = self.devices[device].backend.load_experts(&store)?;
        // The head's experts are never cached.
        if device == HOST && part != Part::HeadExperts {
            self.host_stores[index] = Some(store);
        }
        Ok(Home::Pool(pool))
    }

    /// A layer without its routed experts, and with all its instructions for the needed rows.
    fn dense_part(&mut self, part: Part, index: usize, layer: &model::Layer) -> Result<Layer> {
        let device = self.plan.layout.placement.device_of(part);
        extensions::check_layer(layer, self.devices[device].backend.device())?;
        let products: Vec<Vec<MatrixId>> =
            layer.products.iter().map(|weights| self.load_product(part, weights)).collect::<Result<_>>()?;
        if let Some(router) = layer.signals.look_ahead.filter(|_| device == HOST) {
            let weights = layer.products[router.weights].clone();
            let matrices = products[router.weights].clone();
            self.next_router = Some(LoadedProduct { weights, held: self.held(part), matrices });
        }
        let vectors =
            layer.vectors.iter().map(|vector| self.devices[device].load_vector(vector)).collect::<Result<_>>()?;
        Ok(Layer {
            index,
            place: Place { device, experts: device },
            for_all_rows: Vec::new(),
            for_needed_rows: layer.instructions.clone(),
            routed: None,
            signals: layer.signals,
            products,
            vectors,
            scratch: layer.scratch.clone(),
        })
    }

    fn ngram_table(&mut self, weights: &NgramWeights) -> Result<Arc<NgramTable>> {
        let place = if self.plan.ngram_table_in_ram {
            TablePlace::Ram
        } else if self.plan.ram_cache().is_some() {
            TablePlace::File
        } else {
            TablePlace::Mapped
        };
        let table = NgramTable::load(weights, place)?;
        if !table.is_on_disk() {
            for matrix in table.matrices() {
                self.lock(HOST, matrix.bytes());
            }
        }
        Ok(Arc::new(table))
    }

    /// What goes to a GPU always passes through a tiled copy, which lets go of the file's pages.
    fn held(&self, part: Part) -> Held {
        let layout = &self.plan.layout;
        if layout.placement.device_of(part) == HOST { layout.holding.of(part) } else { Held::Tiled }
    }

    /// Loads matrices that multiply the same input. Tiled neighbours of one type become one, and so one kernel launch.
    fn load_product(&mut self, part: Part, weights: &[Weight]) -> Result<Vec<MatrixId>> {
        let device = self.plan.layout.placement.device_of(part);
        let held = self.held(part);
        if let Some(loaded) = self.next_router.as_ref().filter(|loaded| device == HOST && loaded.is_of(weights, held)) {
            return Ok(loaded.matrices.clone());
        }
        let matrices = weights.iter().map(Weight::read).collect::<Result<Vec<_>>>()?;
        let mut ids = Vec::new();
        for stack in matrices.chunk_by(|above, below| forms::is_tiled(above, held) && above.stacks_with(below)) {
            let matrix = self.prepare(device, stack, held)?;
            ids.push(self.devices[device].load_matrix(&matrix)?);
        }
        Ok(ids)
    }

    /// Makes one matrix, in the form in which a device takes it, of several that stack.
    fn prepare(&mut self, device: usize, stack: &[Matrix], held: Held) -> Result<Matrix> {
        let matrix = forms::matrix(stack, held)?;
        for bytes in forms::bytes_in_use(&matrix, held) {
            self.lock(device, bytes);
        }
        Ok(matrix)
    }

    fn prepare_experts(&mut self, part: Part, as_stored: ExpertStore) -> Result<ExpertStore> {
        let device = self.plan.layout.placement.device_of(part);
        let held = self.held(part);
        let store = forms::experts(as_stored, held)?;
        if let Some(all) = store.contiguous() {
            self.lock(device, all);
        }
        if held != Held::Tiled {
            let matrices = (0..store.experts()).flat_map(|expert| store.matrices(expert));
            for bytes in matrices.flat_map(|matrix| forms::bytes_in_use(matrix, held)) {
                self.lock(device, bytes);
            }
        }
        Ok(store)
    }

    /// Keeps weights that the CPU reads from being swapped out, if that is asked for. Only their own pages are locked:
    /// the rest of a mapped file may be weights that a GPU holds, or that have been copied.
    fn lock(&mut self, device: usize, weights: &HostBytes) {
        if device == HOST && self.plan.locking != Locking::Off && self.lock_error.is_none() {
            self.lock_error = weights.lock_pages().err();
        }
    }

    /// A failure that the plan foresaw has its warning already.
    fn lock_warning(&self) -> Option<String> {
        let error = self.lock_error.as_ref()?;
        (self.plan.locking != Locking::OverLimit).then(|| {
            format!("--mlock could not lock the weights in RAM ({error}), so they stay unlocked; raise RLIMIT_MEMLOCK with `ulimit -l`, or leave out --mlock")
        })
    }
}
