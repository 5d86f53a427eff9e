//! The memory that views share, and the views.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use opdock_base::Result;
use opdock_base::layout::{Layout, Overlap};
use opdock_driver::{Buffer, Strided};
use opdock_plugin::DType;

use crate::pool::Pool;

/// An input or output of a program.
pub type Operand<'a> = opdock_driver::Operand<'a, View>;
/// The operands of one run of a program.
pub type Group<'a> = opdock_driver::Group<'a, View>;
/// An argument or output of a named kernel.
pub type Argument<'a> = opdock_driver::Argument<'a, View>;
/// All that one call of a named kernel is given.
pub type KernelOperands<'a> = opdock_driver::KernelOperands<'a, View>;

/// Bytes on a device. It holds only the device's pool, to which its buffer goes back.
pub struct Storage {
    pool: Arc<Pool>,
    memory: Memory,
    bytes: usize,
    /// The layout and dtype that it was made for.
    original: (Layout, DType),
    writes: AtomicU64,
    /// The id of the call that gives it its first contents.
    creator: AtomicU64,
    /// The record of failure has an entry for it.
    marked: AtomicBool,
    /// Its index in the graph of pending work, unless that is left over from an earlier graph.
    graph_index: AtomicU32,
}

enum Memory {
    Allocated(Buffer),
    /// The buffer comes with the first launch that needs it, which for a temporary may be never.
    Lazy(OnceLock<Buffer>),
}

impl Storage {
    /// Its size.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Tells it from every other storage that is alive or weakly held.
    #[inline]
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// How many launches and uploads have written to it, the pending ones included.
    #[inline]
    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    /// Whether the call with that id gives it its first contents, as opposed to updating them.
    #[inline]
    pub(crate) fn is_result_of(&self, call: u64) -> bool {
        self.creator.load(Relaxed) == call
    }

    #[inline]
    pub(crate) fn set_creator(&self, call: u64) {
        self.creator.store(call, Relaxed);
    }

    #[inline]
    pub(crate) fn is_allocated(&self) -> bool {
        self.buffer().is_some()
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        match &self.memory {
            Memory::Allocated(buffer) => Some(buffer),
            Memory::Lazy(buffer) => buffer.get(),
        }
    }

    /// Whether a launch can use it as it is.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.is_allocated() && !self.is_marked()
    }

    /// Gives it a buffer from its pool.
    pub(crate) fn fill(&self, buffer: Buffer) {
        match &self.memory {
            Memory::Lazy(own) => own.set(buffer).unwrap_or_else(|spare| self.pool.give(spare)),
            Memory::Allocated(_) => self.pool.give(buffer),
        }
    }

    #[inline]
    pub(crate) fn is_marked(&self) -> bool {
        self.marked.load(Relaxed)
    }

    pub(crate) fn set_marked(&self, marked: bool) {
        self.marked.store(marked, Relaxed);
    }

    #[inline]
    pub(crate) fn graph_index(&self) -> u32 {
        self.graph_index.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_graph_index(&self, index: u32) {
        self.graph_index.store(index, Relaxed);
    }
}

impl AsRef<Buffer> for Storage {
    #[inline]
    fn as_ref(&self) -> &Buffer {
        self.buffer().expect("a storage is allocated before a driver sees it")
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        let buffer = match std::mem::replace(&mut self.memory, Memory::Lazy(OnceLock::new())) {
            Memory::Allocated(buffer) => Some(buffer),
            Memory::Lazy(buffer) => buffer.into_inner(),
        };
        if let Some(buffer) = buffer {
            self.pool.give(buffer);
        }
    }
}

/// A way to read a storage. It lies within the storage, unless it has no elements.
#[derive(Clone)]
pub struct View {
    storage: Arc<Storage>,
    /// `None` for the storage's original, so that a new tensor is a single heap allocation.
    derived: Option<Arc<(Layout, DType)>>,
}

impl View {
    /// A new storage that just holds `layout`. If it is `lazy`, it has no buffer until its first use.
    #[inline(always)]
    pub(crate) fn new(pool: &Arc<Pool>, layout: Layout, dtype: DType, lazy: bool) -> Result<Self> {
        let length = if layout.numel() == 0 { 0 } else { layout.span().end as usize };
        let bytes = length.saturating_mul(dtype.size());
        let memory = match lazy || bytes == 0 {
            true => pool.check_size(bytes).map(|()| Memory::Lazy(OnceLock::new()))?,
            false => Memory::Allocated(pool.take(bytes)?),
        };
        let storage = Storage {
            pool: pool.clone(),
            memory,
            bytes,
            original: (layout, dtype),
            writes: 0.into(),
            creator: 0.into(),
            marked: false.into(),
            graph_index: 0.into(),
        };
        Ok(Self { storage: Arc::new(storage), derived: None })
    }

    /// Another view of its storage, within which the caller has checked that it lies.
    pub fn reinterpret(&self, layout: Layout, dtype: DType) -> Self {
        Self { storage: self.storage.clone(), derived: Some(Arc::new((layout, dtype))) }
    }

    /// As [`reinterpret`](Self::reinterpret), in its own dtype.
    pub fn with_layout(&self, layout: Layout) -> Self {
        self.reinterpret(layout, self.dtype())
    }

    #[inline]
    fn parts(&self) -> &(Layout, DType) {
        self.derived.as_deref().unwrap_or(&self.storage.original)
    }

    /// Where its elements lie in the storage.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.parts().0
    }

    /// What its elements are.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.parts().1
    }

    /// The extents, outermost first.
    #[inline]
    pub fn shape(&self) -> &[i64] {
        self.layout().shape()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> i64 {
        self.layout().numel()
    }

    /// The memory that it reads.
    #[inline]
    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// Whether both read one storage.
    #[inline]
    pub fn shares_storage(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// Whether it reads its storage just as another view of that storage does.
    #[inline]
    pub(crate) fn reads_like(&self, other: &Self) -> bool {
        std::ptr::eq(self.parts(), other.parts()) || self.parts() == other.parts()
    }

    /// The bytes from its first element to its last. It has elements.
    #[inline]
    pub fn byte_span(&self) -> Range<usize> {
        let (span, size) = (self.layout().span(), self.dtype().size());
        span.start as usize * size..span.end as usize * size
    }

    /// Whether writing it replaces all that its storage holds.
    pub fn fills_storage(&self) -> bool {
        self.layout().is_dense() && self.byte_span().len() == self.storage.bytes()
    }

    /// Counts a write for the call with that id. Readers ask only whether the count has changed, so
    /// this needs no atomic addition.
    #[inline]
    pub(crate) fn count_write(&self, call: u64) {
        let (storage, earlier) = (&self.storage, self.storage.writes());
        // A call that fills the result of `empty` has made that tensor as much as if it were its own.
        if earlier == 0 && !storage.is_result_of(call) && self.fills_storage() {
            storage.set_creator(call);
        }
        storage.writes.store(earlier + 1, Relaxed);
    }

    /// How its elements relate to another view's.
    #[inline]
    pub fn overlap(&self, other: &Self) -> Overlap {
        if !self.shares_storage(other) {
            Overlap::Apart
        } else if self.dtype().size() == other.dtype().size() {
            self.layout().overlap(other.layout())
        } else {
            Overlap::Possible
        }
    }
}

impl Strided for View {
    #[inline]
    fn layout(&self) -> &Layout {
        self.layout()
    }

    #[inline]
    fn dtype(&self) -> DType {
        self.dtype()
    }

    #[inline]
    fn buffer(&self) -> &Buffer {
        (*self.storage).as_ref()
    }
}
