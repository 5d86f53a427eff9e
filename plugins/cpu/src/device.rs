//! The device, and its side of the plugin contract.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    Context, DeviceCopy, DeviceInfo, Driver, Error, Events, FreeMemory, Groups, Kernel, Kernels,
    Options, ProgramInfo, Programs, Result, Timing,
};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::arena::Arena;
use crate::buffer::{Buffer, LINE, Shared};
use crate::gemm::Gemms;
use crate::pool::{Pool, Work};
use crate::program::{self, Prepared};
use crate::simd::Simd;

/// Blocks of this size stay in the last cache.
const BLOCK_BYTES: usize = 16 << 20;

pub(crate) struct Cpu {
    pub(crate) pool: Pool,
    pub(crate) gemms: Gemms,
    arena: Arena,
    /// The instruction sets of this machine, the widest first. Each is a variant of programs.
    levels: Vec<Simd>,
    /// Kept only when profiling, since reading the clock costs more than a small launch.
    busy_nanoseconds: Option<AtomicU64>,
}

impl Cpu {
    /// The instruction set that kernels use.
    pub(crate) fn simd(&self) -> Simd {
        self.levels[0]
    }

    #[inline]
    pub(crate) fn timed<T>(&self, work: impl FnOnce() -> T) -> T {
        let clock = self.busy_nanoseconds.as_ref().map(|busy| (busy, Instant::now()));
        let result = work();
        if let Some((busy, start)) = clock {
            busy.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
        result
    }

    /// # Safety
    /// Both ranges are valid and apart, and nothing else writes either meanwhile.
    unsafe fn copy_bytes(&self, target: *mut u8, source: *const u8, bytes: usize) {
        let (target, source) = (Shared::new(target), Shared::new(source.cast_mut()));
        self.pool.split(bytes.div_ceil(LINE), Work::picoseconds(bytes, 30), |lines| {
            let (start, end) = (lines.start * LINE, bytes.min(lines.end * LINE));
            // SAFETY: the caller's promise; each task has its own part of the ranges.
            unsafe { target.at(start).copy_from_nonoverlapping(source.at(start), end - start) }
        });
    }
}

impl Driver for Cpu {
    type Buffer = Buffer;

    fn devices() -> Result<Vec<DeviceInfo>> {
        let memory = MemoryRefreshKind::nothing().with_ram();
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(memory);
        let system = System::new_with_specifics(wanted)?;
        let model = system.cpus().first().map_or("CPU", |cpu| cpu.brand());
        let device = DeviceInfo::new(model).runtime_version(Simd::available()[0].name());
        let device = device.block_bytes(BLOCK_BYTES).is_cpu();
        Ok(vec![device.memory(system.total_memory().try_into().unwrap_or(usize::MAX))])
    }

    fn open(index: usize, options: &Options) -> Result<Self> {
        if index != 0 {
            return Err(Error::failed(format_args!("there is no CPU device {index}, only 0")));
        }
        // The option can only lower the host's limit, or the number of cores.
        let allowed = options.threads.or(available_parallelism().ok().map(NonZeroUsize::get));
        let asked = options.parse::<NonZeroUsize>("cpu.threads")?.map(NonZeroUsize::get);
        let pool = Pool::new(allowed.into_iter().chain(asked).min())?;
        let levels = Simd::available();
        Ok(Self {
            gemms: Gemms::new(levels[0], pool.threads())?,
            arena: Arena::default(),
            pool,
            levels,
            busy_nanoseconds: options.profiling.then(AtomicU64::default),
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.arena, bytes)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, source: &[u8]) -> Result<()> {
        let target = buffer.range(offset, source.len())?;
        // SAFETY: the range is in the buffer, which no slice of the host's points into.
        unsafe { self.copy_bytes(target, source.as_ptr(), source.len()) };
        Ok(())
    }

    fn download(&self, buffer: &Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        let source = buffer.range(offset, target.len())?;
        // SAFETY: the range is in the buffer, which no slice of the host's points into.
        unsafe { self.copy_bytes(target.as_mut_ptr(), source, target.len()) };
        Ok(())
    }
}

impl DeviceCopy for Cpu {
    fn copy(
        &self,
        target: (&Buffer, usize),
        source: (&Buffer, usize),
        bytes: usize,
        _: &Context<'_, Buffer>,
    ) -> Result<()> {
        let (target, source) = (target.0.range(target.1, bytes)?, source.0.range(source.1, bytes)?);
        // SAFETY: both ranges are in their buffers, and the host keeps them apart.
        self.timed(|| unsafe { self.copy_bytes(target, source, bytes) });
        Ok(())
    }
}

impl Timing for Cpu {
    fn busy_time(&self) -> Result<Duration> {
        let busy = self.busy_nanoseconds.as_ref();
        let busy =
            busy.ok_or_else(|| Error::declined("the device was opened without profiling"))?;
        Ok(Duration::from_nanos(busy.load(Ordering::Relaxed)))
    }
}

impl FreeMemory for Cpu {
    fn free_memory(&self) -> Result<usize> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        Ok(System::new_with_specifics(memory)?.available_memory().try_into().unwrap_or(usize::MAX))
    }
}

/// Its work has ended when each call returns, so an event is complete from the start.
impl Events for Cpu {
    type Event = Instant;

    fn record(&self, _: bool) -> Result<Instant> {
        Ok(Instant::now())
    }

    fn query(&self, _: &Instant) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self, _: &Instant) -> Result<()> {
        Ok(())
    }

    fn elapsed(&self, start: &Instant, end: &Instant) -> Result<Duration> {
        Ok(end.duration_since(*start))
    }
}

impl Kernels for Cpu {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        crate::kernels::all()
    }
}

impl Programs for Cpu {
    type Prepared = Prepared;

    fn programs(&self) -> ProgramInfo {
        let variants: Vec<_> = self.levels.iter().map(|level| level.name()).collect();
        let info = ProgramInfo::new(Opcode::ALL).reductions().max_row(program::MAX_ROW);
        info.never_contracts().variants(&variants)
    }

    fn prepare(&self, program: &Program) -> Result<Prepared> {
        Prepared::new(program, &self.levels)
    }

    #[inline]
    fn launch(
        &self,
        prepared: &Prepared,
        groups: Groups<'_, Buffer>,
        context: &Context<'_, Buffer>,
    ) -> Result<()> {
        let code = prepared.variant(context.variant())?;
        self.timed(|| program::launch(&self.pool, code, groups));
        Ok(())
    }
}
