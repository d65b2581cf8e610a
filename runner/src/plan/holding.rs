//! How the host holds each part of a model: in the file, tiled, or wide.
//!
//! Widening comes after a layout's other needs, and takes only the RAM that those leave. So it never makes a model
//! stop fitting, and never shortens a context.

use std::collections::{BTreeMap, BTreeSet};

use super::choose::WORTHWHILE;
use super::layout::Layout;
use super::outline::{Outline, Part};
use super::{HOST, Planner};
use crate::calibration::{Form, TypeSpeeds};
use crate::{LoadMode, Widen};

/// What RAM holds of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Held {
    /// The file's rows: its own pages, or for experts that stay on disk the buffers that they are read into.
    Mapped,
    Tiled,
    /// The wide form of the matrices that have one, and tiles of the others.
    Wide,
    /// The wide form for the CPU's products, and tiles of everything for uploads or for looking embeddings up.
    WideAndTiled,
}

impl Held {
    /// The form that the CPU multiplies.
    pub(super) fn form(self) -> Form {
        match self {
            Self::Mapped => Form::Mapped,
            Self::Tiled => Form::Tiled,
            Self::Wide | Self::WideAndTiled => Form::Wide,
        }
    }
}

/// Why some weights are not widened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    NoCodebookWeights,
    Off,
    Mapped,
    OnDisk,
    NoRoom,
    NoGain,
    Unmeasured,
}

/// A part that has codebook matrices. The figures count only those, and all of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) part: Part,
    pub(super) narrow_bytes: u64,
    pub(super) wide_bytes: u64,
    /// The narrow bytes that were gathered into RAM, and so are held beside the wide form.
    gathered_bytes: u64,
    /// Absent unless all its types have been timed in both forms.
    seconds: Option<TokenSeconds>,
}

/// What decoding one token takes.
#[derive(Clone, Copy, Debug, Default)]
struct TokenSeconds {
    tiled: f64,
    wide: f64,
}

impl Candidate {
    pub(super) fn all(outline: &Outline, speeds: &TypeSpeeds) -> Vec<Self> {
        let candidate = |part| {
            let load = outline.load(part);
            Self {
                part,
                narrow_bytes: outline.copies(part) * load.widenable_bytes(),
                wide_bytes: outline.copies(part) * load.wide_bytes(),
                gathered_bytes: outline.copies(part) * load.gathered_widenable_bytes(),
                seconds: TokenSeconds::of(outline, part, speeds),
            }
        };
        outline.parts().map(candidate).filter(|candidate| candidate.wide_bytes > 0).collect()
    }

    /// Why `auto` would leave it narrow even with RAM to spare.
    fn objection(&self) -> Option<Obstacle> {
        match self.seconds {
            None => Some(Obstacle::Unmeasured),
            Some(seconds) if seconds.tiled > WORTHWHILE * seconds.wide => None,
            Some(_) => Some(Obstacle::NoGain),
        }
    }
}

impl TokenSeconds {
    fn of(outline: &Outline, part: Part, speeds: &TypeSpeeds) -> Option<Self> {
        let mut seconds = Self::default();
        for matrix in outline.load(part).widenable() {
            let weights = outline.uses(part) as f64 * matrix.weights();
            seconds.tiled += weights / speeds.get(matrix.dtype, Form::Tiled)?.decode;
            seconds.wide += weights / speeds.get(matrix.dtype, Form::Wide)?.decode;
        }
        Some(seconds)
    }
}

/// A candidate as one layout would hold it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    pub(super) candidate: Candidate,
    pub(super) held: Held,
}

impl Offer {
    /// The RAM that it takes beyond what the tiled part would.
    pub(super) fn extra_bytes(&self) -> u64 {
        let Candidate { narrow_bytes, wide_bytes, gathered_bytes, .. } = self.candidate;
        if self.held == Held::Wide { wide_bytes - narrow_bytes + gathered_bytes } else { wide_bytes }
    }

    /// The seconds that it saves a token for each extra byte.
    fn worth(&self) -> f64 {
        let saved = self.candidate.seconds.map_or(0.0, |seconds| seconds.tiled - seconds.wide);
        saved / self.extra_bytes() as f64
    }
}

/// How the host holds all of its parts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Holding {
    is_mapped: bool,
    /// The experts that stay on disk.
    on_disk: BTreeSet<Part>,
    /// The size of all the codebook matrices that the CPU multiplies, as the file stores them.
    pub(super) widenable_bytes: u64,
    pub(super) widened: BTreeMap<Part, Offer>,
    pub(super) obstacles: BTreeSet<Obstacle>,
    /// For each layer, the earlier one whose experts it borrows, and so holds alike.
    lenders: Vec<Option<usize>>,
}

impl Holding {
    /// How a part is held if it is on the host.
    pub(crate) fn of(&self, part: Part) -> Held {
        match self.widened.get(&self.owner(part)) {
            Some(offer) => offer.held,
            None if self.is_mapped || self.on_disk.contains(&part) => Held::Mapped,
            None => Held::Tiled,
        }
    }

    pub(super) fn extra_bytes(&self) -> u64 {
        self.widened.values().map(Offer::extra_bytes).sum()
    }

    fn owner(&self, part: Part) -> Part {
        match part {
            Part::Experts(layer) => Part::Experts(self.lenders[layer].unwrap_or(layer)),
            _ => part,
        }
    }

    /// Takes the offers that are worth the most, as far as there is room.
    fn fill(&mut self, mut offers: Vec<Offer>, mut room: u64) {
        offers.sort_by(|a, b| b.worth().total_cmp(&a.worth()));
        for offer in offers {
            if let Some(left) = room.checked_sub(offer.extra_bytes()) {
                room = left;
                self.widened.insert(offer.candidate.part, offer);
            } else {
                self.obstacles.insert(Obstacle::NoRoom);
            }
        }
    }
}

impl Planner<'_> {
    /// For a layout whose footprints do not count any widening yet.
    pub(super) fn holding(&self, layout: &Layout) -> Holding {
        let layers_on_disk = (0..self.outline.layers.len()).filter(|&layer| layout.is_on_disk(layer));
        let mut holding = Holding {
            is_mapped: !self.copies_weights(layout),
            on_disk: layers_on_disk.map(Part::Experts).collect(),
            lenders: self.lenders(&layout.placement),
            ..Holding::default()
        };
        let mut offers = Vec::new();
        for &candidate in &self.candidates {
            let part = candidate.part;
            if layout.placement.device_of(part) != HOST || holding.owner(part) != part {
                continue;
            }
            holding.widenable_bytes += candidate.narrow_bytes;
            if let Some(obstacle) = self.obstacle(&candidate, &holding) {
                holding.obstacles.insert(obstacle);
            } else {
                let held = if self.needs_narrow_form(layout, part) { Held::WideAndTiled } else { Held::Wide };
                offers.push(Offer { candidate, held });
            }
        }
        if holding.widenable_bytes == 0 {
            holding.obstacles.insert(Obstacle::NoCodebookWeights);
        }
        holding.fill(offers, self.room_to_widen(layout));
        holding
    }

    fn obstacle(&self, candidate: &Candidate, holding: &Holding) -> Option<Obstacle> {
        match self.options.widen {
            Widen::Off => Some(Obstacle::Off),
            _ if self.options.load_mode == LoadMode::Mapped => Some(Obstacle::Mapped),
            _ if holding.on_disk.contains(&candidate.part) => Some(Obstacle::OnDisk),
            // They are mapped because not even the narrow weights fit.
            _ if holding.is_mapped => Some(Obstacle::NoRoom),
            Widen::Auto => candidate.objection(),
            Widen::On => None,
        }
    }

    /// Whether anything but the CPU's products reads a part.
    fn needs_narrow_form(&self, layout: &Layout, part: Part) -> bool {
        match part {
            Part::Dense(_) | Part::Head | Part::HeadExperts => false,
            Part::Experts(layer) => layout.may_upload(layer),
            Part::Output => self.outline.is_tied,
        }
    }

    /// The RAM that is left with the context full. What an automatic RAM cache leaves is not to spare.
    fn spare_ram(&self, layout: &Layout) -> u64 {
        if layout.has_automatic_ram_cache() {
            return 0;
        }
        self.available_ram().saturating_sub(layout.ram_when_full(self.outline))
    }

    fn room_to_widen(&self, layout: &Layout) -> u64 {
        if self.options.widen == Widen::Auto { self.room_for_extras(layout) } else { self.spare_ram(layout) }
    }

    /// What may be taken of the spare RAM without being asked for.
    pub(super) fn room_for_extras(&self, layout: &Layout) -> u64 {
        let room = self.spare_ram(layout).saturating_sub(self.ram_margin());
        // Weights that can be locked stay so.
        let lock_limit = self.devices[HOST].lock_limit.filter(|_| self.options.lock_memory);
        let lockable = lock_limit.and_then(|limit| limit.checked_sub(layout.footprints[HOST].weights));
        room.min(lockable.unwrap_or(u64::MAX))
    }
}
