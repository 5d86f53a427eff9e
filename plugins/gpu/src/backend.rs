//! What a vendor writes.

use std::time::Duration;

use opdock_plugin::{DType, DeviceInfo, Error, Options, Result};

/// An open device with one in-order queue, and a compiler for [the dialect](crate#the-dialect).
///
/// [`allocate`](Self::allocate) may be called, and memory dropped, at any time and on any thread.
/// The other calls on one device come one at a time, though not always from the same thread.
/// Offsets are in bytes. The backend is dropped last, and with an empty queue.
pub trait Backend: Send + Sync + Sized + 'static {
    /// One allocation, aligned to 16 bytes or more. Queued work that uses it must survive its drop.
    type Memory: Send + Sync + 'static;
    /// A kernel that is ready to launch. It is not dropped while a launch of it is queued.
    type Kernel: Send + Sync + 'static;
    /// What is kept of a queued command, to learn its [`outcome`](Self::outcome).
    type Command: Send + 'static;

    /// The devices that can be opened, or an error that says what is missing.
    fn devices() -> Result<Vec<DeviceInfo>>;

    /// Opens the device with that index in [`devices`](Self::devices).
    fn open(index: usize, options: &Options) -> Result<(Self, Capabilities)>;

    /// Allocates at least one byte, or fails with [`Error::out_of_memory`].
    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;

    /// The bytes that no process holds now, for a driver that exports `FreeMemory`. At any time.
    fn free_memory(&self) -> Result<usize> {
        Err(Error::declined("the backend does not know how much memory is free"))
    }

    /// The address of an allocation, if kernels can follow addresses that they read. `Region` is
    /// then `u64`, and may be filled by an [`Argument::Word`]. One launch can so serve a list of
    /// tensors from any number of allocations.
    fn address(_memory: &Self::Memory) -> Option<u64> {
        None
    }

    /// Writes in order with queued work. It has read `source` when it returns.
    fn upload(&self, memory: &Self::Memory, offset: usize, source: &[u8]) -> Result<()>;

    /// Waits for queued work, and fills `target`.
    fn download(&self, memory: &Self::Memory, offset: usize, target: &mut [u8]) -> Result<()>;

    /// Queues a copy between two ranges that do not overlap, perhaps of one allocation.
    fn copy(
        &self,
        target: (&Self::Memory, usize),
        source: (&Self::Memory, usize),
        bytes: usize,
    ) -> Result<Self::Command>;

    /// Compiles a source text whose one kernel is `entry`. An error holds the compiler's log.
    fn compile(&self, entry: &str, source: &str) -> Result<Self::Kernel>;

    /// What [`load`](Self::load) needs to make the kernel again in another process.
    fn binary(&self, kernel: &Self::Kernel) -> Result<Vec<u8>>;

    /// Makes a kernel from an intact [`binary`](Self::binary). If it fails, the source is compiled.
    fn load(&self, entry: &str, binary: &[u8]) -> Result<Self::Kernel>;

    /// The most threads in a block of this kernel, which may be fewer than the device's limit. The
    /// driver then compiles its kernels for smaller blocks.
    fn max_threads(&self, _kernel: &Self::Kernel) -> usize {
        usize::MAX
    }

    /// Queues a kernel on fewer than 2³¹ `blocks`, each of `threads`, which is its `BLOCK`.
    ///
    /// # Safety
    /// The arguments are those of the kernel's parameters, and keep it within its buffers.
    unsafe fn launch(
        &self,
        kernel: &Self::Kernel,
        blocks: usize,
        threads: usize,
        arguments: &[Argument<'_, Self::Memory>],
    ) -> Result<Self::Command>;

    /// Queues `product = left × right` in the library that [`Capabilities::matmul_library`] names.
    /// `product` is contiguous. What it declines runs on the tiled kernel.
    fn matmul(
        &self,
        _left: &Matrices<'_, Self::Memory>,
        _right: &Matrices<'_, Self::Memory>,
        _product: &Matrices<'_, Self::Memory>,
    ) -> Result<Self::Command> {
        Err(Error::declined("the backend has no matmul library"))
    }

    /// As [`matmul`](Self::matmul), if [`Capabilities::matmul_library_adds`]. `out` has dense rows
    /// that may lie apart, and may be f32 where the factors are f16 or bf16. If it `accumulates`,
    /// the product is added to `out` before it is rounded. Else `out` is not read.
    fn matmul_add(
        &self,
        _left: &Matrices<'_, Self::Memory>,
        _right: &Matrices<'_, Self::Memory>,
        _out: &Matrices<'_, Self::Memory>,
        _accumulates: bool,
    ) -> Result<Self::Command> {
        Err(Error::declined("the backend's library does not add"))
    }

    /// Whether a command is ready for [`outcome`](Self::outcome), and its kernel may be dropped. It
    /// does not wait. If it never says so, the driver waits once in some thousands of commands.
    fn has_ended(&self, _command: &Self::Command) -> bool {
        false
    }

    /// Waits for queued work. An error here, unless it is [`Error::device_lost`] or an
    /// [`outcome`](Self::outcome) explains it, fails all the work that it waited for.
    fn finish(&self) -> Result<()>;

    /// How a command ended, after [`finish`](Self::finish) or [`has_ended`](Self::has_ended): with
    /// an error, or after so much time on the device.
    ///
    /// The time may be zero unless [`Options::profiling`] was set.
    fn outcome(&self, command: Self::Command) -> Result<Duration>;
}

/// What fills one parameter of a kernel.
#[derive(Debug)]
pub enum Argument<'a, M> {
    /// A `Region`.
    Memory(&'a M),
    /// An `i64`.
    Word(i64),
    /// `TABLE_PARAMETER`: words for this launch alone, which the backend copies to the device. A
    /// single tensor takes some dozens, and a list as many for each entry.
    Table(&'a [i64]),
}

/// A batch of matrices, for [`Backend::matmul`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Matrices<'a, M> {
    /// Where they are.
    pub memory: &'a M,
    /// In bytes.
    pub offset: usize,
    /// The same for both factors.
    pub dtype: DType,
    /// Batch, rows and columns.
    pub shape: [i64; 3],
    /// In elements. Any of an input's may be 0.
    pub strides: [i64; 3],
}

/// What the shared driver must know about an open device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// All that a binary depends on beside its source: hardware, compiler version and options.
    pub identity: String,
    /// The source text that defines [the dialect](crate#the-dialect).
    pub dialect: String,
    /// How many multiprocessors or cores run blocks at once. The default is 1.
    pub compute_units: usize,
    /// The most threads in a block. The default is 256.
    pub max_threads: usize,
    /// The device is a CPU, which is best served by blocks of one thread. The default is false.
    pub prefers_serial: bool,
    /// It computes in f64. The default is true.
    pub f64: bool,
    /// It has `compare_and_swap_u64`. The default is true.
    pub atomics_64: bool,
    /// Buffers of up to a sixteenth of this many bytes share allocations of this size. With 0,
    /// each has its own. The default is 64 MiB.
    pub slab_bytes: usize,
    /// The name of the default matmul variant, if [`Backend::matmul`] is there to run it.
    pub matmul_library: Option<String>,
    /// [`Backend::matmul_add`] is there too. The default is false.
    pub matmul_library_adds: bool,
    /// The most bytes of `SHARED` arrays in a kernel. The default is 16 KiB, which is also the least.
    pub shared_bytes: usize,
    /// A second thread may compile, load and inspect kernels during any other call, so that a launch
    /// need not wait for the compiler. The default is false.
    pub compiles_concurrently: bool,
}

impl Capabilities {
    /// The defaults, with that [`identity`](Self::identity) and [`dialect`](Self::dialect).
    pub fn new(identity: impl Into<String>, dialect: impl Into<String>) -> Self {
        Self {
            identity: identity.into(),
            dialect: dialect.into(),
            compute_units: 1,
            max_threads: 256,
            prefers_serial: false,
            f64: true,
            atomics_64: true,
            slab_bytes: 64 << 20,
            matmul_library: None,
            matmul_library_adds: false,
            shared_bytes: 16 << 10,
            compiles_concurrently: false,
        }
    }
}
