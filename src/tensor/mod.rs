//! Tensors: a shape over part of a storage. A tensor belongs to one thread; queued work holds its
//! [`Buffer`].

mod arithmetic;
pub mod dlpack;
pub mod file;
mod index;
mod recorded;
mod resize;
mod shape;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use recorded::RecordedTensor;
pub use resize::Resize;
pub use shape::{MAX_DIMENSIONS, MAX_ELEMENTS, Shape};

use crate::device::{Address, DType, Device, Scalar, Update};
use crate::error::Result;
use crate::memory::{Buffer, Memory, Method, Place};
use crate::refuse;

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// What a tensor and its views all refer to. Growing it swaps the memory, so that the views follow.
type Storage = RefCell<Arc<Memory>>;

struct Inner {
    storage: Rc<Storage>,
    /// Where it starts in the storage, in elements.
    offset: usize,
    shape: RefCell<Shape>,
    /// The shape's count, where it is cheap to reach.
    count: Cell<usize>,
    dtype: DType,
    device: Device,
    is_view: bool,
    /// Whether the program has freed it. A plan may still hold it then.
    is_freed: Cell<bool>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
    }
}

/// A clone is the same tensor.
#[derive(Clone)]
pub struct Tensor(Rc<Inner>);

impl Tensor {
    fn new(storage: Rc<Storage>, offset: usize, shape: Shape, dtype: DType, is_view: bool) -> Self {
        LIVE.fetch_add(1, Relaxed);
        let device = storage.borrow().device();
        let count = Cell::new(shape.count());
        Self(Rc::new(Inner {
            storage,
            offset,
            shape: RefCell::new(shape),
            count,
            dtype,
            device,
            is_view,
            is_freed: Cell::new(false),
        }))
    }

    /// A tensor that is all of `memory`.
    fn with_memory(memory: Arc<Memory>, shape: Shape, dtype: DType) -> Self {
        Self::new(Rc::new(RefCell::new(memory)), 0, shape, dtype, false)
    }

    /// How many tensors there are in the process, views included.
    pub fn live() -> usize {
        LIVE.load(Relaxed)
    }

    pub fn empty(shape: Shape, dtype: DType, place: impl Into<Place>) -> Result<Self> {
        let memory = Memory::allocate(place, shape.count() * dtype.size())?;
        Ok(Self::with_memory(memory, shape, dtype))
    }

    pub fn zeros(shape: Shape, dtype: DType, place: impl Into<Place>) -> Result<Self> {
        let memory = Memory::allocate(place, shape.count() * dtype.size())?;
        Self::zeros_in(memory, shape, dtype)
    }

    /// A tensor of zeros that is all of `memory`, which has just been made.
    pub fn zeros_in(memory: Arc<Memory>, shape: Shape, dtype: DType) -> Result<Self> {
        let tensor = Self::with_memory(memory, shape, dtype);
        zero_fresh(&tensor.buffer())?;
        Ok(tensor)
    }

    /// A tensor over memory that `owner` keeps alive. An error is a sentence that lacks its
    /// subject, the pointer.
    ///
    /// # Safety
    /// In host memory, the elements at `address` are valid for as long as `owner` lives.
    pub unsafe fn wrap(
        address: Address,
        shape: Shape,
        dtype: DType,
        device: Device,
        owner: Box<dyn Send>,
    ) -> Result<Self> {
        if !address.get().is_multiple_of(dtype.size()) {
            refuse!(
                "is {address}, but {dtype} elements must be aligned to {} bytes",
                dtype.size()
            );
        }
        let bytes = shape.count() * dtype.size();
        // SAFETY: these are the bytes of the elements that the caller's `owner` keeps valid.
        let memory = unsafe { Memory::wrap(device, address, bytes, owner) }?;
        Ok(Self::with_memory(memory, shape, dtype))
    }

    pub fn shape(&self) -> Shape {
        self.0.shape.borrow().clone()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.count.get()
    }

    pub fn byte_len(&self) -> usize {
        self.count() * self.dtype().size()
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.0.device
    }

    #[inline]
    pub fn buffer(&self) -> Buffer {
        Buffer::new(
            self.0.storage.borrow().clone(),
            self.dtype(),
            self.0.offset,
            self.count(),
        )
    }

    /// Whether others may use its memory: it is wrapped, or was exported.
    #[inline]
    pub fn is_foreign(&self) -> bool {
        self.0.storage.borrow().is_foreign()
    }

    pub fn is_registered(&self) -> bool {
        self.0.storage.borrow().registration().is_some()
    }

    /// Lets go of it for good, so that a plan which has it no longer runs.
    pub fn free(self) {
        self.0.is_freed.set(true);
    }

    pub fn has_same_storage(&self, other: &Tensor) -> bool {
        Rc::ptr_eq(&self.0.storage, &other.0.storage)
    }

    /// A view from element `first`, which the caller has checked to fit.
    fn view_from(&self, first: usize, shape: Shape) -> Self {
        Self::new(
            self.0.storage.clone(),
            self.0.offset + first,
            shape,
            self.dtype(),
            true,
        )
    }

    pub fn view(&self, shape: Shape) -> Result<Self> {
        if shape.count() != self.count() {
            refuse!(
                "the shape {shape} has {} elements but the tensor has {}",
                shape.count(),
                self.count()
            );
        }
        Ok(self.view_from(0, shape))
    }

    /// A view of `rows` rows from row `first`.
    pub fn narrow(&self, first: usize, rows: usize) -> Result<Self> {
        let shape = self.shape();
        if shape.dims().is_empty() {
            refuse!("a scalar has no rows");
        } else if first.saturating_add(rows) > shape.rows() {
            refuse!(
                "{rows} rows from row {} are out of range: the tensor has {}",
                first + 1,
                shape.rows()
            );
        }
        Ok(self.view_from(first * shape.row_elements(), shape.with_rows(rows)?))
    }

    /// A view of one row, with one dimension less.
    pub fn select(&self, row: usize) -> Result<Self> {
        self.narrow(row, 1)?.view(self.shape().row())
    }

    /// A flat view of both, if `next` starts where this one ends in one storage.
    pub fn span(&self, next: &Tensor) -> Option<Self> {
        let end = self.0.offset + self.count();
        if !self.has_same_storage(next) || next.0.offset != end {
            return None;
        }
        let shape = Shape::new(&[self.count() + next.count()]).ok()?;
        Some(self.view_from(0, shape))
    }

    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.buffer().byte_slice(offset, bytes.len()).read(bytes)
    }

    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.buffer().byte_slice(offset, bytes.len()).write(bytes)
    }

    /// The element at `index`, counted through all dimensions.
    pub fn get(&self, index: usize) -> Result<Scalar> {
        let size = self.dtype().size();
        let bytes = &mut [0; 8][..size];
        self.read_bytes(index * size, bytes)?;
        Ok(self.dtype().decode(bytes))
    }
}

/// Zeroes memory that was just allocated. Host memory comes that way.
fn zero_fresh(fresh: &Buffer) -> Result<()> {
    if fresh.device().gpu().is_some() {
        Method::update(fresh.clone(), Update::Fill, Scalar::Whole(0), fresh.clone()).run()
    } else {
        Ok(())
    }
}
