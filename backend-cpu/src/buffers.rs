//! The buffers of activations, which operations borrow.

use std::cell::{Ref, RefCell, RefMut};

use hotseat_backend_api::{BufferId, HostMemory, IdTable, Result, View};

use crate::pool::Grid;

/// [`Op::check`](hotseat_backend_api::Op::check) keeps what is written apart from what is read, so borrows never clash.
pub(crate) struct Buffers(IdTable<RefCell<HostMemory>>);

impl Buffers {
    pub(crate) fn new() -> Self {
        Self(IdTable::new("buffer"))
    }

    pub(crate) fn create(&mut self, floats: usize) -> Result<BufferId> {
        let memory = HostMemory::new(floats.saturating_mul(size_of::<f32>()))?;
        Ok(BufferId(self.0.insert(RefCell::new(memory))))
    }

    pub(crate) fn free(&mut self, id: BufferId) -> Result<()> {
        self.0.remove(id.0).map(drop)
    }

    /// The size of a buffer, which is zero if there is none.
    pub(crate) fn floats(&self, id: BufferId) -> usize {
        self.0.get(id.0).map_or(0, |buffer| buffer.borrow().len() / size_of::<f32>())
    }

    /// The whole of a view's buffer.
    pub(crate) fn read(&self, view: View) -> Ref<'_, [f32]> {
        Ref::map(self.0[view.buffer.0].borrow(), |bytes| bytemuck::cast_slice(bytes))
    }

    /// A view's first row.
    pub(crate) fn read_row(&self, view: View) -> Ref<'_, [f32]> {
        Ref::map(self.read(view), |floats| &floats[view.row(0)])
    }

    /// The whole of a view's buffer.
    pub(crate) fn write(&self, view: View) -> RefMut<'_, [f32]> {
        RefMut::map(self.0[view.buffer.0].borrow_mut(), |bytes| bytemuck::cast_slice_mut(bytes))
    }

    /// A view's rows.
    pub(crate) fn rows(&self, view: View) -> Rows<'_> {
        Rows { buffer: self.read(view), view }
    }
}

/// A view whose buffer is borrowed for reading.
pub(crate) struct Rows<'a> {
    buffer: Ref<'a, [f32]>,
    view: View,
}

impl Rows<'_> {
    /// The same in a form that threads can share.
    pub(crate) fn grid(&self) -> Grid<'_, f32> {
        Grid::of(&self.buffer, self.view)
    }
}
