//! A layer's experts on disk: which reads some of them take, and what the filled buffers then hold.
//!
//! A direct read must start and end on a block of the disk, and a matrix does neither. So a piece's buffer holds the
//! blocks that cover it, and the matrix is a view into that:
//!
//! ```text
//! file     … gate 6 ──┬───── gate 7 ─────┬── gate 8 …
//! blocks      │     │     │     │     │     │     │
//! buffer            └─┴───── gate 7 ─────┴──┘
//! ```

use std::ops::Range;
use std::sync::Arc;

use hotseat_backend_api::{ExpertShape, ExpertStore, HostBytes, Layout, Matrix};

use super::file::{DiskFile, FailedRead};
use super::part::Part;
use super::system::LEAST_ALIGNMENT;
use super::{Files, Role, Scratch, StoredExperts, reorder};
use crate::Result;

/// A layer's routed experts, in open files.
pub(crate) struct DiskLayer {
    shape: ExpertShape,
    experts: usize,
    /// In the order gate, up, down.
    parts: Vec<Part>,
    scales: Vec<[f32; 3]>,
    /// The files that the parts lie in, without repeats.
    files: Vec<Arc<DiskFile>>,
    alignment: usize,
    /// The most buffer that the pieces of any one expert take.
    expert_buffer_bytes: usize,
}

/// One expert's matrix of one [`Part`].
#[derive(Clone, Debug)]
struct Span {
    part: usize,
    expert: usize,
    /// An index into [`DiskLayer::files`].
    file: usize,
    file_range: Range<u64>,
    /// Where it starts in its piece's buffer.
    buffer_offset: usize,
}

/// Neighbouring matrices that one thread reads into one buffer. That takes one read, unless they must be reordered.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// At least one, all in one file and in its order.
    spans: Vec<Span>,
    /// From the aligned start of the read to the end of the last matrix.
    file_range: Range<u64>,
    is_reordered: bool,
    buffer_bytes: usize,
    file_bytes: usize,
}

impl Piece {
    /// The size of its buffer, which is a multiple of the layer's alignment.
    pub(crate) fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// The size of its weights. The padding that is read with them is left out, since it depends on the disk.
    pub(crate) fn file_bytes(&self) -> usize {
        self.file_bytes
    }
}

impl DiskLayer {
    pub(crate) fn open(shape: ExpertShape, stored: &StoredExperts, open_files: &mut Files) -> Result<Self> {
        let parts = stored.parts.iter().map(|part| Part::open(&shape, part, open_files));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let mut files: Vec<Arc<DiskFile>> = Vec::new();
        for file in parts.iter().flat_map(Part::files) {
            if !files.iter().any(|known| Arc::ptr_eq(known, file)) {
                files.push(Arc::clone(file));
            }
        }
        let alignment = files.iter().map(|file| file.alignment()).fold(LEAST_ALIGNMENT, usize::max);
        let experts = stored.experts;
        let scales = stored.scales.clone();
        let mut layer = Self { shape, experts, parts, scales, files, alignment, expert_buffer_bytes: 0 };
        let buffer_of = |expert| layer.pieces(expert..expert + 1).iter().map(Piece::buffer_bytes).sum();
        layer.expert_buffer_bytes = (0..experts).map(buffer_of).max().unwrap_or(0);
        Ok(layer)
    }

    pub(crate) fn shape(&self) -> ExpertShape {
        self.shape
    }

    pub(crate) fn experts(&self) -> usize {
        self.experts
    }

    /// A power of two from 512 to 4,096, of which every buffer's address must be a multiple.
    pub(crate) fn alignment(&self) -> usize {
        self.alignment
    }

    /// Enough for the buffers of all the pieces of any run of this many experts. It is a multiple of the alignment.
    pub(crate) fn buffer_bytes(&self, run_len: usize) -> usize {
        // Joining pieces never adds padding.
        run_len * self.expert_buffer_bytes
    }

    /// The reads for a run of neighbouring experts, in file order, as few and as large as the layout allows.
    pub(crate) fn pieces(&self, run: Range<usize>) -> Vec<Piece> {
        let mut spans = Vec::with_capacity(self.parts.len() * run.len());
        for part in 0..self.parts.len() {
            spans.extend(run.clone().map(|expert| self.span(part, expert)));
        }
        spans.sort_by_key(|span| (span.file, span.file_range.start));

        let mut pieces: Vec<Piece> = Vec::with_capacity(self.parts.len());
        for span in spans {
            match pieces.last_mut() {
                Some(piece) if self.can_extend(piece, &span) => self.extend(piece, span),
                _ => pieces.push(self.piece_of(span)),
            }
        }
        pieces
    }

    fn span(&self, part: usize, expert: usize) -> Span {
        let (holder, _) = self.parts[part].holder_of(expert);
        let file = self.files.iter().position(|file| Arc::ptr_eq(file, &holder.weights.file));
        let file = file.expect("the layer lists every file of its parts");
        Span { part, expert, file, file_range: self.parts[part].file_range(expert), buffer_offset: 0 }
    }

    fn block_start(&self, offset: u64) -> u64 {
        offset - offset % self.alignment as u64
    }

    fn piece_of(&self, span: Span) -> Piece {
        let start = self.block_start(span.file_range.start);
        let is_reordered = self.parts[span.part].is_reordered(span.expert);
        let mut piece =
            Piece { spans: Vec::new(), file_range: start..start, is_reordered, buffer_bytes: 0, file_bytes: 0 };
        self.extend(&mut piece, span);
        piece
    }

    /// Two matrices are neighbours if no whole block lies between them, so a file's own padding does not part them.
    fn can_extend(&self, piece: &Piece, next: &Span) -> bool {
        let first = &piece.spans[0];
        let is_neighbour = first.file == next.file
            && self.block_start(next.file_range.start) <= piece.file_range.end.next_multiple_of(self.alignment as u64);
        let is_reordered = self.parts[next.part].is_reordered(next.expert);
        // Reordered matrices are read one by one anyway, and different parts may as well go to different threads.
        is_neighbour && is_reordered == piece.is_reordered && (!is_reordered || first.part == next.part)
    }

    fn extend(&self, piece: &mut Piece, span: Span) {
        let bytes = self.parts[span.part].bytes();
        let buffer_offset = if piece.is_reordered {
            piece.file_bytes
        } else {
            (span.file_range.start - piece.file_range.start) as usize
        };
        piece.file_range.end = piece.file_range.end.max(span.file_range.end);
        piece.buffer_bytes = piece.buffer_bytes.max((buffer_offset + bytes).next_multiple_of(self.alignment));
        piece.file_bytes += bytes;
        piece.spans.push(Span { buffer_offset, ..span });
    }

    /// Reads one of this layer's pieces into its aligned buffer, and waits for it. After an error `out` must not be used.
    pub(crate) fn read(&self, piece: &Piece, out: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let out = &mut out[..piece.buffer_bytes];
        if piece.is_reordered {
            for span in &piece.spans {
                let part = &self.parts[span.part];
                reorder::read(part, span.expert, &mut out[span.buffer_offset..][..part.bytes()], scratch)?;
            }
            return Ok(());
        }
        let (file, file_range) = self.place_of(piece);
        file.read(file_range, out).map_err(|failed| self.error(piece, failed))
    }

    /// A piece's file, and its bytes there from an aligned start.
    pub(super) fn place_of(&self, piece: &Piece) -> (&DiskFile, Range<u64>) {
        (&self.files[piece.spans[0].file], piece.file_range.clone())
    }

    /// Names the tensor that the read had reached.
    pub(super) fn error(&self, piece: &Piece, failed: FailedRead) -> crate::Error {
        let span = piece.spans.iter().find(|span| failed.at < span.file_range.end).unwrap_or(&piece.spans[0]);
        let (holder, _) = self.parts[span.part].holder_of(span.expert);
        holder.weights.file.error(&holder.weights.name, failed.fault).into()
    }

    /// Each expert's gate, up and down, as views of the filled buffers of the run's [`pieces`](Self::pieces).
    pub(crate) fn matrices(&self, run: Range<usize>, buffers: &[HostBytes]) -> Result<Vec<[Matrix; 3]>> {
        let misfit =
            || hotseat_backend_api::Error::Invalid(format!("{buffers:?} are not the pieces of experts {run:?}"));
        let pieces = self.pieces(run.clone());
        if pieces.len() != buffers.len() {
            return Err(misfit().into());
        }
        let mut experts: Vec<[Option<Matrix>; 3]> = vec![[None, None, None]; run.len()];
        for (piece, buffer) in pieces.iter().zip(buffers) {
            for span in &piece.spans {
                let part = &self.parts[span.part];
                let bytes = buffer.slice(span.buffer_offset..span.buffer_offset + part.bytes()).ok_or_else(misfit)?;
                let matrix = Matrix::new(part.dtype, part.rows, part.cols, Layout::Rows, bytes)?;
                let [gate, up, down] = &mut experts[span.expert - run.start];
                match part.role {
                    Role::Gate => *gate = Some(matrix),
                    Role::Up => *up = Some(matrix),
                    Role::Down => *down = Some(matrix),
                    Role::GateAndUp => {
                        *gate = Some(matrix.slice_rows(0..self.shape.width)?);
                        *up = Some(matrix.slice_rows(self.shape.width..part.rows)?);
                    }
                }
            }
        }
        let complete =
            |expert: [Option<Matrix>; 3]| expert.map(|matrix| matrix.expect("the parts have all three roles"));
        Ok(experts.into_iter().map(complete).collect())
    }

    /// A store of just these experts, in this order, with their biases and scales and the layer's activation.
    pub(crate) fn store(&self, ids: &[u16], matrices: Vec<[Matrix; 3]>) -> Result<ExpertStore> {
        let experts = || ids.iter().copied().map(usize::from);
        let mut store = ExpertStore::new(matrices)?.with_activation(self.shape.activation);
        if self.shape.scaled {
            store = store.with_scales(experts().map(|expert| self.scales[expert]).collect())?;
        }
        if self.shape.biased {
            let rows: usize = self.parts.iter().map(|part| part.rows).sum();
            let mut biases = Vec::with_capacity(ids.len() * rows);
            for expert in experts() {
                for part in &self.parts {
                    biases.extend_from_slice(part.biases(expert));
                }
            }
            store = store.with_biases(biases)?;
        }
        Ok(store)
    }
}
