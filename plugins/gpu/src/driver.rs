//! The driver that a backend becomes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use opdock_plugin::program::Program;
use opdock_plugin::{
    Context, DeviceCopy, DeviceInfo, Driver, Error, FreeMemory, Groups, Kernel, Kernels, Options,
    ProgramInfo, Programs, Result, Synchronize, Timing,
};

use crate::cache::Cache;
use crate::memory::{Heap, Place};
use crate::queue::Queue;
use crate::submission::Submission;
use crate::{Backend, Buffer, Capabilities, Prepared, kernels, program};

/// The opdock driver for backend `B`. It implements the optional traits, those for events and
/// pinned memory if `B` is [`Asynchronous`](crate::Asynchronous).
pub struct Gpu<B: Backend> {
    pub(crate) capabilities: Capabilities,
    pub(crate) queue: Queue<B>,
    pub(crate) cache: Cache<B>,
    pub(crate) program_variants: Vec<program::Variant>,
    /// What every kernel so far has allowed a block.
    pub(crate) most_threads: AtomicUsize,
    heap: Heap<B::Memory>,
    profiling: bool,
    /// Last, so that it outlives all that it made.
    pub(crate) backend: Arc<B>,
}

impl<B: Backend> Gpu<B> {
    pub(crate) fn read(&self, place: Place<'_, B::Memory>, target: &mut [u8]) -> Result<()> {
        log::debug!("waited to read {} bytes", target.len());
        self.backend.download(place.memory, place.offset, target)
    }
}

impl<B: Backend> Driver for Gpu<B> {
    type Buffer = Buffer<B::Memory>;

    fn devices() -> Result<Vec<DeviceInfo>> {
        B::devices()
    }

    fn open(index: usize, options: &Options) -> Result<Self> {
        let (backend, capabilities) = B::open(index, options)?;
        let (backend, folder) = (Arc::new(backend), options.cache_folder.as_deref());
        Ok(Self {
            most_threads: AtomicUsize::new(1 << capabilities.max_threads.max(1).ilog2()),
            queue: Queue::new(),
            cache: Cache::new(backend.clone(), capabilities.clone(), folder)?,
            program_variants: program::variants(&capabilities),
            heap: Heap::new(capabilities.slab_bytes),
            profiling: options.profiling,
            capabilities,
            backend,
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        self.heap.allocate(bytes, |bytes| self.backend.allocate(bytes))
    }

    fn free(&self, buffer: Self::Buffer) {
        log::debug!("freed a buffer");
        self.heap.free(buffer);
    }

    fn upload(&self, buffer: &Self::Buffer, offset: usize, source: &[u8]) -> Result<()> {
        let place = buffer.range(offset, source.len())?;
        self.backend.upload(place.memory, place.offset, source)
    }

    fn download(&self, buffer: &Self::Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        self.read(buffer.range(offset, target.len())?, target)
    }
}

impl<B: Backend> Drop for Gpu<B> {
    fn drop(&mut self) {
        if let Err(error) = self.queue.synchronize(&self.backend) {
            log::warn!("work had failed on a device that was closed: {error}");
        }
    }
}

impl<B: Backend> Synchronize for Gpu<B> {
    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize(&self.backend)
    }
}

impl<B: Backend> DeviceCopy for Gpu<B> {
    fn copy(
        &self,
        (target, target_offset): (&Self::Buffer, usize),
        (source, source_offset): (&Self::Buffer, usize),
        bytes: usize,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()> {
        let target = target.range(target_offset, bytes)?;
        let source = source.range(source_offset, bytes)?;
        Submission::run(self, context, |submission| submission.copy(target, source, bytes))
    }
}

impl<B: Backend> Timing for Gpu<B> {
    fn busy_time(&self) -> Result<Duration> {
        if !self.profiling {
            return Err(Error::declined("the device was opened without profiling"));
        }
        self.queue.busy_time(&self.backend)
    }
}

impl<B: Backend> FreeMemory for Gpu<B> {
    fn free_memory(&self) -> Result<usize> {
        self.backend.free_memory()
    }
}

impl<B: Backend> Kernels for Gpu<B> {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        kernels::all(&self.capabilities)
    }
}

impl<B: Backend> Programs for Gpu<B> {
    type Prepared = Prepared;

    fn programs(&self) -> ProgramInfo {
        program::info(&self.program_variants)
    }

    fn prepare(&self, program: &Program) -> Result<Prepared> {
        Prepared::new(program, &self.capabilities)
    }

    fn launch(
        &self,
        prepared: &Prepared,
        groups: Groups<'_, Self::Buffer>,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()> {
        Submission::run(self, context, |submission| program::launch(submission, prepared, groups))
    }
}
