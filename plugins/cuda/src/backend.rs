//! Memory, compilation and launches on one CUDA stream.

use std::sync::Arc;
use std::time::Duration;

use opdock_gpu::{Argument, Asynchronous, Backend, Capabilities, Matrices};
use opdock_plugin::abi::OPDOCK_STATUS_DEVICE_LOST;
use opdock_plugin::{DeviceInfo, Error, Options, PinnedBlock, PinnedRange, Result};
use parking_lot::Mutex;

use crate::blas::LazyBlas;
use crate::compiler::Compiler;
use crate::devices::Device;
use crate::event::{Event, Span};
use crate::installation::Installation;
use crate::kernel::Kernel;
use crate::libraries::Cublas;
use crate::memory::{Locked, Memory};
use crate::staging::Staging;
use crate::status::cuda;
use crate::stream::Stream;

const MOST_PINNED_BYTES: usize = 1 << 46;

pub(crate) struct Cuda {
    stream: Arc<Stream>,
    compiler: Compiler,
    staging: Mutex<Staging>,
    cublas: Option<&'static Cublas>,
    blas: Mutex<LazyBlas>,
    total_memory: usize,
    profiling: bool,
}

impl Cuda {
    /// Runs what queues one command, in the context, and times it if that is wanted.
    fn command(&self, queue: impl FnOnce() -> Result<()>) -> Result<Option<Span>> {
        let _entered = self.stream.enter()?;
        match self.profiling {
            true => Span::around(&self.stream, queue).map(Some),
            false => queue().map(|()| None),
        }
    }
}

impl Backend for Cuda {
    type Memory = Memory;
    type Kernel = Kernel;
    type Command = Option<Span>;

    fn devices() -> Result<Vec<DeviceInfo>> {
        (0..Installation::get()?.gpus).map(|index| Ok(Device::get(index)?.info())).collect()
    }

    fn open(index: usize, options: &Options) -> Result<(Self, Capabilities)> {
        let device = Device::get(index)?;
        let compiler = device.compiler()?;
        let capabilities = device.capabilities(&compiler);
        let stream = Arc::new(Stream::open(device.handle, device.has_pool)?);
        let backend = Self {
            compiler,
            staging: Mutex::new(Staging::new(&stream)?),
            cublas: device.installation.cublas(),
            blas: Mutex::default(),
            total_memory: device.memory,
            profiling: options.profiling,
            stream,
        };
        Ok((backend, capabilities))
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        // CUDA may call an absurd size invalid, where the host must hear that it is too large.
        if bytes > self.total_memory {
            let cause = format!("{bytes} bytes are more than the GPU's {}", self.total_memory);
            return Err(Error::out_of_memory(cause));
        }
        Memory::new(&self.stream, bytes)
    }

    fn free_memory(&self) -> Result<usize> {
        let (_entered, mut free, mut total) = (self.stream.enter()?, 0, 0);
        // SAFETY: the context is current, and the pointers are to locals.
        unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    fn address(memory: &Memory) -> Option<u64> {
        Some(memory.at(0))
    }

    fn upload(&self, memory: &Memory, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the shared driver has checked the range.
        unsafe { self.staging.lock().upload(memory.at(offset), source) }
    }

    fn download(&self, memory: &Memory, offset: usize, target: &mut [u8]) -> Result<()> {
        let _entered = self.stream.enter()?;
        let (to, from, stream) = (target.as_mut_ptr().cast(), memory.at(offset), self.stream.raw());
        // SAFETY: the shared driver has checked the range, and the target is lent until the wait ends.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(to, from, target.len(), stream)) }?;
        self.stream.wait()
    }

    fn copy(
        &self,
        (target, to): (&Memory, usize),
        (source, from): (&Memory, usize),
        bytes: usize,
    ) -> Result<Option<Span>> {
        let (to, from) = (target.at(to), source.at(from));
        // SAFETY: the shared driver has checked both ranges, and memory is freed after its last use.
        self.command(|| unsafe { cuda!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream.raw())) })
    }

    fn compile(&self, entry: &str, source: &str) -> Result<Kernel> {
        Kernel::load(&self.stream, entry, self.compiler.compile(entry, source)?)
    }

    fn binary(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        Ok(kernel.image.clone())
    }

    fn load(&self, entry: &str, binary: &[u8]) -> Result<Kernel> {
        Kernel::load(&self.stream, entry, binary.to_vec())
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        blocks: usize,
        threads: usize,
        arguments: &[Argument<'_, Memory>],
    ) -> Result<Option<Span>> {
        let (blocks, threads) = (blocks.try_into()?, threads.try_into()?);
        // SAFETY: `command` enters the context, and the caller vouches for the arguments.
        self.command(|| unsafe { kernel.launch(blocks, threads, arguments, &self.staging) })
    }

    fn matmul(
        &self,
        left: &Matrices<'_, Memory>,
        right: &Matrices<'_, Memory>,
        product: &Matrices<'_, Memory>,
    ) -> Result<Option<Span>> {
        self.matmul_add(left, right, product, false)
    }

    fn matmul_add(
        &self,
        left: &Matrices<'_, Memory>,
        right: &Matrices<'_, Memory>,
        out: &Matrices<'_, Memory>,
        accumulates: bool,
    ) -> Result<Option<Span>> {
        let library = self.cublas.ok_or_else(|| Error::declined("there is no cuBLAS"))?;
        let mut lazy = self.blas.lock();
        let blas = lazy.get(library, &self.stream)?;
        self.command(|| blas.multiply([left, right, out], accumulates))
    }

    /// A kernel waits for the stream when it is dropped, so only a timed command must have run.
    fn has_ended(&self, command: &Option<Span>) -> bool {
        command.as_ref().is_none_or(|span| span.end.is_complete().unwrap_or(true))
    }

    fn finish(&self) -> Result<()> {
        self.stream.finish()
    }

    /// CUDA does not say which command failed, so only `finish` reports failures.
    fn outcome(&self, command: Option<Span>) -> Result<Duration> {
        let timed = command.map_or(Ok(Duration::ZERO), |span| span.end.since(&span.start));
        Ok(timed
            .inspect_err(|error| log::warn!("a command is untimed: {error}"))
            .unwrap_or_default())
    }
}

impl Asynchronous for Cuda {
    type Event = Event;

    fn record(&self, timed: bool) -> Result<Event> {
        Event::record(&self.stream, timed)
    }

    /// Work that has failed has ended too, unless it took the device with it.
    fn query(&self, event: &Event) -> Result<bool> {
        let is_lost = |error: &Error| error.status() == OPDOCK_STATUS_DEVICE_LOST;
        event.is_complete().or_else(|error| if is_lost(&error) { Err(error) } else { Ok(true) })
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.wait().and_then(|()| self.stream.check_unreported())
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        end.since(start)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock> {
        // As in `allocate`, CUDA may call an absurd size invalid.
        if bytes > MOST_PINNED_BYTES {
            return Err(Error::out_of_memory(format!("no host can lock {bytes} bytes")));
        }
        let locked = Locked::new(&self.stream, bytes)?;
        // SAFETY: that many bytes are the block's alone, until `locked` is dropped.
        Ok(unsafe { PinnedBlock::from_raw(locked.address, bytes, locked) })
    }

    fn upload_pinned(
        &self,
        (target, offset): (&Memory, usize),
        source: PinnedRange,
    ) -> Result<Option<Span>> {
        let (to, from, stream) = (target.at(offset), source.as_ptr().cast(), self.stream.raw());
        let _entered = self.stream.enter()?;
        // SAFETY: both ranges have been checked, and the host keeps its own until the copy has run.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(to, from, source.bytes(), stream)) }.map(|()| None)
    }

    fn download_pinned(
        &self,
        target: PinnedRange,
        (source, offset): (&Memory, usize),
    ) -> Result<Option<Span>> {
        let (to, from, stream) = (target.as_ptr().cast(), source.at(offset), self.stream.raw());
        let _entered = self.stream.enter()?;
        // SAFETY: both ranges have been checked, and the host keeps its own until the copy has run.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(to, from, target.bytes(), stream)) }.map(|()| None)
    }
}
