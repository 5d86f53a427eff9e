//! The device under test. Nothing is pooled, staged or deferred, and nothing waits unless told to.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, ensure};
use opdock_base::layout::Layout;
use opdock_base::{Decline, Error, Result, Stop, invalid, or_declined};
use opdock_driver::{
    Allocator, Buffer, Event, Group, KernelOperands, Lease, Pinned, Plugin, Prepared, Stream,
    Strided,
};
use opdock_plugin::program::Program;
use opdock_plugin::{DType, Options};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// The reason for declining, or what the driver did.
pub(crate) type Attempt<T = ()> = std::result::Result<T, String>;

/// Threads may share one. Only their allocations then reach the driver at the same time.
pub(crate) struct Device {
    pub(crate) driver: opdock_driver::Device,
    pub(crate) options: Options,
    state: Mutex<State>,
}

struct State {
    stream: Stream,
    programs: FxHashMap<Program, std::result::Result<Prepared, Decline>>,
    /// Used again by later launches, so a driver finds it dirty, and no `free` waits for its work.
    scratch: Vec<Arc<Buffer>>,
    /// The number and the name of each submission since the last wait.
    in_flight: Vec<(u64, &'static str)>,
}

/// An operand, which has elements and lies within its buffer.
pub(crate) struct Region<'a> {
    buffer: &'a Buffer,
    layout: Layout,
    dtype: DType,
}

/// An output whose size the kernel chooses.
pub(crate) struct SizedOutput {
    /// Its place among the kernel's outputs.
    pub(crate) index: usize,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<i64>,
    /// `None` until the kernel has asked for it.
    pub(crate) buffer: Option<Arc<Buffer>>,
}

impl<'a> Region<'a> {
    pub(crate) fn new(buffer: &'a Buffer, layout: Layout, dtype: DType) -> anyhow::Result<Self> {
        let fits =
            layout.numel() > 0 && layout.span().end as usize <= buffer.bytes() / dtype.size();
        ensure!(fits, "a view is empty, or does not fit its storage");
        Ok(Self { buffer, layout, dtype })
    }
}

impl Strided for Region<'_> {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn buffer(&self) -> &Buffer {
        self.buffer
    }
}

impl Device {
    pub(crate) fn open(plugin: &Plugin, index: usize, options: Options) -> Result<Self> {
        let (driver, stream) = opdock_driver::Device::open(plugin, index, &options)?;
        let (programs, scratch, in_flight) = Default::default();
        Ok(Self {
            driver,
            options,
            state: Mutex::new(State { stream, programs, scratch, in_flight }),
        })
    }

    /// The same device, opened anew.
    pub(crate) fn reopen(&self) -> Result<Self> {
        Self::open(self.driver.plugin(), self.driver.index(), self.options.clone())
    }

    /// Like the host, it asks for a byte at least, and for no more than the driver declares.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let info = self.driver.info();
        let largest = info.max_allocation.or(info.memory).unwrap_or(isize::MAX as usize);
        if bytes > largest {
            let message = format!("its largest buffer has {largest}");
            return Err(Error::out_of_memory(self.driver.name(), bytes, message));
        }
        self.driver.allocate(bytes.max(1))
    }

    /// A new buffer that holds these bytes.
    pub(crate) fn store(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        self.upload(&buffer, 0, bytes).map(|()| buffer)
    }

    pub(crate) fn upload(&self, target: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.submit("upload", |state| Ok(state.stream.upload(target, offset, bytes)?)).map(drop)
    }

    /// It leaves all waiting to the driver.
    pub(crate) fn download(&self, source: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.state.lock().stream.download(source, offset, bytes)
    }

    pub(crate) fn upload_pinned(
        &self,
        target: (&Buffer, usize),
        source: &mut Pinned,
        range: Range<usize>,
    ) -> Result<()> {
        let copy = |state: &mut State| Ok(state.stream.upload_pinned(target, source, range)?);
        self.submit("upload_pinned", copy).map(drop)
    }

    pub(crate) fn download_pinned(
        &self,
        target: &mut Pinned,
        range: Range<usize>,
        source: (&Buffer, usize),
    ) -> Result<()> {
        let copy = |state: &mut State| Ok(state.stream.download_pinned(target, range, source)?);
        self.submit("download_pinned", copy).map(drop)
    }

    pub(crate) fn record_event(&self, timed: bool) -> Result<Attempt<Event>> {
        let recorded = or_declined(self.state.lock().stream.record_event(timed))?;
        Ok(recorded.map_err(|decline| decline.to_string()))
    }

    /// Each range is given as a buffer and an offset.
    pub(crate) fn copy(
        &self,
        target: (&Buffer, usize),
        source: (&Buffer, usize),
        bytes: usize,
    ) -> Result<Attempt> {
        self.submit("copy", |state| state.stream.copy(target, source, bytes))
    }

    /// Runs one variant of the kernel of that name, for a call of `operator`.
    pub(crate) fn run_kernel(
        &self,
        operator: &'static str,
        (kernel, variant): (&str, u32),
        operands: &KernelOperands<'_, Region<'_>>,
        sized: &mut [SizedOutput],
    ) -> anyhow::Result<Attempt> {
        let claim = self.driver.claims().kernel(kernel);
        let claim = claim.with_context(|| format!("{} lacks the kernel {kernel}", self.driver))?;
        Ok(self.submit(operator, |State { stream, scratch, .. }| {
            let memory = &mut LaunchMemory { device: self, scratch, sized };
            stream.run_kernel((claim.index, variant), operands, memory)
        })?)
    }

    /// Launches one variant of a program, unless that is more than the driver declares.
    pub(crate) fn launch(
        &self,
        program: &Program,
        variant: u32,
        groups: &[Group<'_, Region<'_>>],
    ) -> Result<Attempt> {
        self.submit("a program", |State { stream, programs, scratch, .. }| {
            let claim = self.driver.claims().programs().ok_or(Decline::NoPrograms)?;
            if !claim.takes_whole(program) {
                return Err(claim
                    .lack(program)
                    .map_or(Decline::TooLarge, Decline::ProgramsLack)
                    .into());
            } else if program.is_row_program()
                && !groups.iter().all(|group| claim.holds_row(group.row_length()))
            {
                return Err(Decline::ProgramsLack("rows that long").into());
            } else if !programs.contains_key(program) {
                programs.insert(program.clone(), or_declined(stream.prepare(program))?);
            }
            let prepared = programs[program].as_ref().map_err(Decline::clone)?;
            let memory = &mut LaunchMemory { device: self, scratch, sized: &mut [] };
            stream.launch((program, prepared, variant), groups, claim.info.max_rank, memory)
        })
    }

    /// Frees the programs and the scratch, with any work on them still in flight.
    pub(crate) fn release(&self) {
        let state = &mut *self.state.lock();
        state.programs.clear();
        state.stream.release_programs();
        state.scratch.clear();
    }

    /// Only tests that the driver answers.
    pub(crate) fn read_busy_time(&self) -> Result<()> {
        self.state.lock().stream.busy_time().map(drop)
    }

    /// Waits for queued work, and gives the first failure in it. The others are forgotten.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let State { stream, in_flight, .. } = &mut *self.state.lock();
        let (in_flight, mut first) = (std::mem::take(in_flight), None);
        // Each submission fails once at most.
        for _ in 0..=in_flight.len() {
            let Some(late) = stream.synchronize()? else { break };
            let is_suspect =
                |work: &&(u64, _)| in_flight.len() == 1 || Some(work.0) == late.submission;
            let work = in_flight.iter().find(is_suspect).map_or("queued work", |work| work.1);
            first.get_or_insert(Error::driver(self.driver.name(), work, late.message));
        }
        first.map_or(Ok(()), Err)
    }

    /// Runs a slot that writes. Its failure, now or later, is blamed on `name`.
    fn submit(
        &self,
        name: &'static str,
        slot: impl FnOnce(&mut State) -> opdock_base::Attempt,
    ) -> Result<Attempt> {
        let state = &mut *self.state.lock();
        match slot(state) {
            Ok(()) => {
                state.in_flight.push((state.stream.submissions(), name));
                Ok(Ok(()))
            }
            Err(Stop::Declined(Decline::Driver(message))) => Ok(Err(message.to_string())),
            Err(Stop::Declined(decline)) => Ok(Err(decline.to_string())),
            Err(Stop::Failed(Error::Driver { device, message, .. })) => {
                Err(Error::driver(&device, name, message))
            }
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

/// Serves a driver's requests for memory during one launch.
struct LaunchMemory<'a> {
    device: &'a Device,
    scratch: &'a mut Vec<Arc<Buffer>>,
    sized: &'a mut [SizedOutput],
}

impl Allocator for LaunchMemory<'_> {
    fn scratch(&mut self, bytes: usize) -> Result<Lease> {
        let is_lent = |buffer: &Arc<Buffer>| Arc::strong_count(buffer) > 1;
        if let Some(spare) = self.scratch.iter().find(|it| !is_lent(it) && it.bytes() >= bytes) {
            return Ok(spare.clone());
        }
        self.scratch.retain(is_lent);
        Ok(self.scratch.push_mut(self.device.allocate(bytes)?.into()).clone())
    }

    fn output(&mut self, index: usize, layout: &Layout) -> Result<(Lease, DType)> {
        let output = self.sized.iter_mut().find(|output| output.index == index);
        let output = output.ok_or_else(|| invalid!("the host has allocated output {index}"))?;
        let bytes = (layout.numel() as usize).saturating_mul(output.dtype.size());
        let buffer = Arc::new(self.device.allocate(bytes)?);
        (output.shape, output.buffer) = (layout.shape().to_vec(), Some(buffer.clone()));
        Ok((buffer, output.dtype))
    }
}
