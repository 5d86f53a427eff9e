//! The backend contract: one required trait, and one for each optional ability.

use std::time::Duration;

use crate::program::Program;
use crate::{
    Context, DeviceInfo, Groups, Kernel, Operator, Options, PinnedBlock, PinnedRange, ProgramInfo,
    Result,
};

/// An open device. Dropping it closes the device, after all its buffers and programs are gone.
///
/// [`allocate`](Self::allocate), [`free`](Self::free) and the methods marked "at any time" may be
/// called at any time, from any thread. The host makes all other calls on one device one at a
/// time. A panic is caught and becomes a failure of that call.
pub trait Driver: Send + Sync + Sized + 'static {
    /// A block of the device's memory.
    type Buffer: Send + Sync + 'static;

    /// The devices that can be opened, or an error that says what is missing.
    fn devices() -> Result<Vec<DeviceInfo>>;

    /// Opens the device with that index in [`devices`](Self::devices).
    fn open(index: usize, options: &Options) -> Result<Self>;

    /// Makes a buffer of at least one byte, or fails with
    /// [`out_of_memory`](crate::Error::out_of_memory). Its content need not be cleared.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Gives a buffer back. Queued work that uses it must still finish.
    fn free(&self, buffer: Self::Buffer) {
        drop(buffer);
    }

    /// Writes `source` at `offset` bytes into the buffer, in order with queued work.
    fn upload(&self, buffer: &Self::Buffer, offset: usize, source: &[u8]) -> Result<()>;

    /// Waits for queued work, and fills `target` from `offset` bytes into the buffer.
    fn download(&self, buffer: &Self::Buffer, offset: usize, target: &mut [u8]) -> Result<()>;
}

/// A driver whose calls may return before their work is done.
pub trait Synchronize: Driver {
    /// Waits for queued work. Each submission that failed is reported once, as
    /// [`deferred`](crate::Error::deferred); the host calls again until this succeeds.
    fn synchronize(&self) -> Result<()>;
}

/// A driver that copies bytes on the device.
pub trait DeviceCopy: Driver {
    /// Copies between two ranges that do not overlap, each a buffer and an offset in bytes. The
    /// buffer may be the same.
    fn copy(
        &self,
        target: (&Self::Buffer, usize),
        source: (&Self::Buffer, usize),
        bytes: usize,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()>;
}

/// A driver that times its own work.
pub trait Timing: Driver {
    /// Waits for queued work, and gives the time spent on kernels and programs since the device
    /// was opened. It may decline unless [`Options::profiling`] was set.
    fn busy_time(&self) -> Result<Duration>;
}

/// A driver that knows how much of its device's memory is free.
pub trait FreeMemory: Driver {
    /// The bytes that no process holds now. It may decline. At any time.
    fn free_memory(&self) -> Result<usize>;
}

/// A driver that marks points in its queue, so that the host can wait for part of the work, and
/// time it.
pub trait Events: Driver {
    /// A point in the queue. It may be dropped at any time, complete or not.
    type Event: Send + Sync + 'static;

    /// An event that is complete once all the work that is queued now has ended, in success or
    /// failure. It does not wait. If it cannot keep the time, it declines a `timed` one.
    fn record(&self, timed: bool) -> Result<Self::Event>;

    /// Whether an event is complete. It does not wait, but starts any work that is held back. At
    /// any time.
    fn query(&self, event: &Self::Event) -> Result<bool>;

    /// Waits until an event is complete. If earlier work has failed and
    /// [`synchronize`](Synchronize::synchronize) has yet to report that, it then gives any
    /// [`deferred`](crate::Error::deferred) error. At any time.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// The time between two timed events that are complete, of which `start` is not the later. At
    /// any time.
    fn elapsed(&self, start: &Self::Event, end: &Self::Event) -> Result<Duration>;
}

/// A driver whose copies to and from the host do not wait. Export it with [`Events`].
pub trait PinnedMemory: Events {
    /// Makes a block of at least one byte, or fails with
    /// [`out_of_memory`](crate::Error::out_of_memory). At any time.
    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock>;

    /// Queues a copy of `source` to a buffer, at an offset in bytes. The copy reads `source` when
    /// its turn comes, and no sooner.
    fn upload_pinned(
        &self,
        target: (&Self::Buffer, usize),
        source: PinnedRange,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()>;

    /// Queues a copy that fills `target` from a buffer, at an offset in bytes.
    fn download_pinned(
        &self,
        target: PinnedRange,
        source: (&Self::Buffer, usize),
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()>;
}

/// A driver with kernels of its own, for any operators.
///
/// [`OpdockKernelOperands`](crate::abi::OpdockKernelOperands) says what each one is given.
pub trait Kernels: Driver {
    /// The kernels of this device. It is called once.
    fn kernels(&self) -> Vec<Kernel<Self>>;
}

/// A driver that brings operators of its own. The kernel with an operator's name runs it.
pub trait Operators: Kernels {
    /// The same for all of its devices.
    const OPERATORS: &'static [Operator];
}

/// A driver that runs [programs](crate::program), and so every pointwise operator, reduction,
/// `_foreach_` variant and fused optimizer.
pub trait Programs: Driver {
    /// A program that is ready to launch. Queued launches must survive its drop.
    type Prepared: Send + Sync + 'static;

    /// The instructions and sizes that [`prepare`](Self::prepare) takes.
    fn programs(&self) -> ProgramInfo;

    /// Makes a program ready. The host keeps the result for as long as it is in use.
    fn prepare(&self, program: &Program) -> Result<Self::Prepared>;

    /// Runs a program over each of `groups`, in any order.
    fn launch(
        &self,
        prepared: &Self::Prepared,
        groups: Groups<'_, Self::Buffer>,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()>;
}
