//! The pretended GPUs, and all that their contexts hold.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

pub(crate) type Status<T = ()> = Result<T, u32>;

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
pub(crate) const INVALID_CONTEXT: u32 = 201;
pub(crate) const INVALID_HANDLE: u32 = 400;
pub(crate) const ILLEGAL_ADDRESS: u32 = 700;

/// Pages cost nothing until they are touched.
pub(crate) const TOTAL_MEMORY: usize = 80 << 30;
/// The bytes after an allocation that fault.
const GUARD: usize = 64 << 10;

pub(crate) static GPUS: LazyLock<Mutex<Vec<Gpu>>> = LazyLock::new(|| {
    let gpu = |architecture: &str| Gpu {
        architecture: architecture.parse().expect("an architecture is a number"),
        ..Gpu::default()
    };
    Mutex::new(crate::setting("GPUS", "90").split_whitespace().map(gpu).collect())
});

thread_local! {
    /// This thread's stack of contexts. A context is its GPU's index plus one.
    pub(crate) static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(crate) struct Gpu {
    pub(crate) architecture: i32,
    pub(crate) retained: usize,
    pub(crate) next_failure: Option<u32>,
    sticky: Option<u32>,
    objects: BTreeMap<usize, Box<dyn Any + Send>>,
    /// The size of each allocation, by its address.
    allocations: BTreeMap<usize, usize>,
}

type Work = Box<dyn FnOnce(&mut Gpu) -> Status + Send>;

#[derive(Default)]
pub(crate) struct Stream(VecDeque<Work>);

/// Acts on the GPU of this thread's current context.
pub(crate) fn current<T>(act: impl FnOnce(&mut Gpu) -> Status<T>) -> Status<T> {
    let context = CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
    match &mut GPUS.lock()[context - 1] {
        Gpu { retained: 0, .. } => Err(INVALID_CONTEXT),
        Gpu { sticky: Some(status), .. } => Err(*status),
        gpu => act(gpu),
    }
}

impl Gpu {
    /// Gives a handle that no GPU has had before.
    pub(crate) fn add(&mut self, object: impl Any + Send) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0x100);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.objects.insert(handle, Box::new(object));
        handle
    }

    pub(crate) fn get<T: Any>(&mut self, handle: usize) -> Status<&mut T> {
        self.objects.get_mut(&handle).and_then(|object| object.downcast_mut()).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn remove<T: Any>(&mut self, handle: usize) -> Status {
        self.get::<T>(handle)?;
        self.objects.remove(&handle);
        Ok(())
    }

    pub(crate) fn enqueue(
        &mut self,
        stream: usize,
        work: impl FnOnce(&mut Self) -> Status + Send + 'static,
    ) -> Status {
        self.get::<Stream>(stream)?.0.push_back(Box::new(work));
        Ok(())
    }

    pub(crate) fn synchronize(&mut self, stream: usize) -> Status {
        self.run_until(stream, |_| false)
    }

    /// Runs a stream's work. Of failures, only an illegal address keeps the rest from running.
    pub(crate) fn run_until(
        &mut self,
        stream: usize,
        is_done: impl Fn(&mut Self) -> bool,
    ) -> Status {
        let mut first = Ok(());
        while !is_done(self)
            && let Some(work) = self.get::<Stream>(stream)?.0.pop_front()
        {
            let status = self.next_failure.take().map_or_else(|| work(self), Err);
            if status == Err(ILLEGAL_ADDRESS) {
                self.sticky = status.err();
                return status;
            }
            first = first.and(status);
        }
        first
    }

    pub(crate) fn free_bytes(&self) -> usize {
        TOTAL_MEMORY - self.allocations.values().sum::<usize>()
    }

    /// Memory whose start is garbage.
    pub(crate) fn allocate(&mut self, bytes: usize) -> Status<usize> {
        if bytes == 0 || bytes > isize::MAX as usize {
            return Err(INVALID_VALUE);
        }
        if bytes > self.free_bytes() {
            return Err(OUT_OF_MEMORY);
        }
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the pages are new, and are written only once they have become writable.
        let pages = unsafe {
            let pages = libc::mmap(ptr::null_mut(), bytes + GUARD, libc::PROT_NONE, flags, -1, 0);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            if pages == libc::MAP_FAILED || libc::mprotect(pages, bytes, access) != 0 {
                return Err(OUT_OF_MEMORY);
            }
            pages.cast::<u8>().write_bytes(0xcd, bytes.min(1 << 20));
            pages
        };
        self.allocations.insert(pages as usize, bytes);
        Ok(pages as usize)
    }

    /// Work that still uses the memory will fault.
    pub(crate) fn free(&mut self, address: usize) -> Status {
        let bytes = self.allocations.remove(&address).ok_or(INVALID_VALUE)?;
        // SAFETY: the pages are those of an allocation, to which Rust holds no reference.
        unsafe { libc::munmap(address as _, bytes + GUARD) };
        Ok(())
    }

    pub(crate) fn check_range(&self, address: usize, bytes: usize) -> Status {
        let (start, size) =
            self.allocations.range(..=address).next_back().ok_or(ILLEGAL_ADDRESS)?;
        if address + bytes <= start + size { Ok(()) } else { Err(ILLEGAL_ADDRESS) }
    }

    /// What the last release of its context does.
    pub(crate) fn reset(&mut self) {
        let leaked = self.objects.len() + self.allocations.len();
        assert!(leaked == 0 || self.sticky.is_some(), "{leaked} handles outlived their context");
        *self = Self { architecture: self.architecture, ..Self::default() };
    }
}
