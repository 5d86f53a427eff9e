//! Memory, compilation and launches on one OpenCL queue.

use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ocl::core::{
    self, ArgVal, CommandExecutionStatus, CommandQueue, CommandQueueProperties, Context,
    ContextProperties, DeviceId, Event, KernelWorkGroupInfo, KernelWorkGroupInfoResult, Mem,
    MemFlags, OclPrm, ProfilingInfo, Program, ProgramInfo, ProgramInfoResult,
};
use opdock_gpu::{Argument, Backend, Capabilities};
use opdock_plugin::{DeviceInfo, Error, Options, Result};
use parking_lot::Mutex;

use crate::devices;
use crate::status::{after_queueing, convert};

/// The queue is in order, so no command waits for an event.
pub(crate) const NO_WAIT: Option<&Event> = None;
pub(crate) const NO_EVENT: Option<&mut Event> = None;

/// The most bytes of uploads that wait in buffers of their own for their turn in the queue.
const MOST_STAGED_BYTES: usize = 64 << 20;

pub(crate) struct OpenCl {
    pub(crate) queue: CommandQueue,
    /// Maps pinned memory, which in the other queue would wait for all its work.
    pub(crate) mapping_queue: CommandQueue,
    pub(crate) context: Context,
    device: DeviceId,
    build_options: CString,
    /// Of uploads since the queue was last seen to be empty.
    staged_bytes: AtomicUsize,
    profiling: bool,
}

pub(crate) struct Kernel {
    /// Arguments are state of the kernel, from being set until it is enqueued.
    handle: Mutex<core::Kernel>,
    program: Program,
}

pub(crate) struct Command {
    event: Event,
    _table: Option<Mem>,
}

impl OpenCl {
    fn build(&self, entry: &str, program: core::Result<Program>) -> Result<Kernel> {
        let program = program.map_err(convert)?;
        core::build_program(&program, Some(&[self.device]), &self.build_options, None, None)
            .map_err(convert)?;
        let handle = core::create_kernel(&program, entry).map_err(convert)?;
        Ok(Kernel { handle: Mutex::new(handle), program })
    }

    /// Starts a command, which a driver may otherwise hold back until the host waits.
    pub(crate) fn submit(&self, event: Event, table: Option<Mem>) -> Result<Command> {
        core::flush(&self.queue).map_err(after_queueing)?;
        Ok(Command { event, _table: table })
    }

    /// A buffer that holds a copy of `content` at once, whatever is in the queue.
    fn holding<T: OclPrm>(&self, content: &[T]) -> Result<Mem> {
        let flags = MemFlags::READ_ONLY | MemFlags::COPY_HOST_PTR;
        // SAFETY: the content is copied before the call returns.
        unsafe { core::create_buffer(&self.context, flags, content.len(), Some(content)) }
            .map_err(convert)
    }
}

/// Whether it has ended well or badly. A failed command's status is one that `ocl` takes for an error.
pub(crate) fn has_ended(event: &Event) -> bool {
    matches!(core::event_status(event), Ok(CommandExecutionStatus::Complete) | Err(_))
}

/// In nanoseconds on the device's clock.
pub(crate) fn time(event: &Event, moment: ProfilingInfo) -> Result<u64> {
    core::get_event_profiling_info(event, moment).and_then(|it| it.time()).map_err(convert)
}

impl Backend for OpenCl {
    type Memory = Mem;
    type Kernel = Kernel;
    type Command = Command;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(devices::all()?.iter().map(devices::Device::info).collect())
    }

    fn open(index: usize, options: &Options) -> Result<(Self, Capabilities)> {
        let found = devices::all()?;
        let device = found.get(index).ok_or_else(|| {
            Error::failed(format_args!("there is no OpenCL device {index}, of {}", found.len()))
        })?;
        if let Some(obstacle) = device.obstacle() {
            return Err(Error::failed(obstacle));
        }
        let properties = ContextProperties::new().platform(device.platform);
        let context = core::create_context(Some(&properties), &[device.id], None, None);
        let context = context.map_err(convert)?;
        // An application may ask for a timed event at any point.
        let timed = Some(CommandQueueProperties::PROFILING_ENABLE);
        let queue = |flags| core::create_command_queue(&context, device.id, flags).map_err(convert);
        let backend = Self {
            queue: queue(timed)?,
            mapping_queue: queue(None)?,
            staged_bytes: AtomicUsize::new(0),
            context,
            device: device.id,
            build_options: CString::new(device.build_options())?,
            profiling: options.profiling,
        };
        Ok((backend, device.capabilities()))
    }

    fn allocate(&self, bytes: usize) -> Result<Mem> {
        // SAFETY: no host memory is lent to the buffer.
        let memory = unsafe {
            core::create_buffer::<_, u8>(&self.context, MemFlags::READ_WRITE, bytes, None)
        };
        let memory = memory.map_err(convert)?;
        // Drivers find room only at a buffer's first use, and the host can recover only here.
        static TOUCH: [u8; 1] = [0];
        // SAFETY: the source is static, so it outlives a write that does not block.
        unsafe {
            core::enqueue_write_buffer(&self.queue, &memory, false, 0, &TOUCH, NO_WAIT, NO_EVENT)
        }
        .map_err(convert)?;
        Ok(memory)
    }

    fn upload(&self, memory: &Mem, offset: usize, source: &[u8]) -> Result<()> {
        let staged = self.staged_bytes.fetch_add(source.len(), Ordering::Relaxed) + source.len();
        // OpenCL keeps the buffer until the copy has run. With no room for one, the caller waits.
        if staged <= MOST_STAGED_BYTES
            && let Ok(buffer) = self.holding(source)
        {
            return self.copy((memory, offset), (&buffer, 0), source.len()).map(drop);
        }
        log::debug!("waited to write {} bytes", source.len());
        self.staged_bytes.store(0, Ordering::Relaxed);
        // SAFETY: the call blocks until it has read the source.
        unsafe {
            core::enqueue_write_buffer(&self.queue, memory, true, offset, source, NO_WAIT, NO_EVENT)
        }
        .map_err(after_queueing)
    }

    fn download(&self, memory: &Mem, offset: usize, target: &mut [u8]) -> Result<()> {
        self.staged_bytes.store(0, Ordering::Relaxed);
        // SAFETY: the call blocks until it has filled the target.
        unsafe {
            core::enqueue_read_buffer(&self.queue, memory, true, offset, target, NO_WAIT, NO_EVENT)
        }
        .map_err(after_queueing)
    }

    fn copy(
        &self,
        (target, to): (&Mem, usize),
        (source, from): (&Mem, usize),
        bytes: usize,
    ) -> Result<Command> {
        let mut event = Event::null();
        let (queue, new) = (&self.queue, Some(&mut event));
        core::enqueue_copy_buffer::<u8, _, _, _>(
            queue, source, target, from, to, bytes, NO_WAIT, new,
        )
        .map_err(convert)?;
        self.submit(event, None)
    }

    fn compile(&self, entry: &str, source: &str) -> Result<Kernel> {
        self.build(entry, core::create_program_with_source(&self.context, &[CString::new(source)?]))
    }

    fn binary(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        match core::get_program_info(&kernel.program, ProgramInfo::Binaries).map_err(convert)? {
            ProgramInfoResult::Binaries(binaries) if !binaries.is_empty() => Ok(binaries.concat()),
            _ => Err(Error::failed("OpenCL gave no binary")),
        }
    }

    fn load(&self, entry: &str, binary: &[u8]) -> Result<Kernel> {
        self.build(
            entry,
            core::create_program_with_binary(&self.context, &[self.device], &[binary]),
        )
    }

    fn max_threads(&self, kernel: &Kernel) -> usize {
        let (handle, key) = (kernel.handle.lock(), KernelWorkGroupInfo::WorkGroupSize);
        match core::get_kernel_work_group_info(&handle, self.device, key) {
            Ok(KernelWorkGroupInfoResult::WorkGroupSize(threads)) => threads,
            _ => usize::MAX,
        }
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        blocks: usize,
        threads: usize,
        arguments: &[Argument<'_, Mem>],
    ) -> Result<Command> {
        let handle = kernel.handle.lock();
        let mut table = None;
        for (index, argument) in (0..).zip(arguments) {
            let value = match argument {
                Argument::Memory(memory) => ArgVal::mem(memory),
                Argument::Word(word) => ArgVal::scalar(word),
                Argument::Table(words) => ArgVal::mem(table.insert(self.holding(words)?)),
            };
            core::set_kernel_arg(&handle, index, value).map_err(convert)?;
        }
        let (global, local) = ([blocks * threads, 1, 1], Some([threads, 1, 1]));
        let mut event = Event::null();
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            core::enqueue_kernel(
                &self.queue,
                &handle,
                1,
                None,
                &global,
                local,
                NO_WAIT,
                Some(&mut event),
            )
        }
        .map_err(convert)?;
        self.submit(event, table)
    }

    fn finish(&self) -> Result<()> {
        self.staged_bytes.store(0, Ordering::Relaxed);
        core::finish(&self.queue).map_err(after_queueing)
    }

    fn has_ended(&self, command: &Command) -> bool {
        has_ended(&command.event)
    }

    fn outcome(&self, Command { event, .. }: Command) -> Result<Duration> {
        if !matches!(core::event_status(&event), Ok(CommandExecutionStatus::Complete)) {
            return Err(Error::failed("an OpenCL command ended abnormally"));
        }
        if !self.profiling {
            return Ok(Duration::ZERO);
        }
        let (start, end) = (time(&event, ProfilingInfo::Start)?, time(&event, ProfilingInfo::End)?);
        Ok(Duration::from_nanos(end.saturating_sub(start)))
    }
}
