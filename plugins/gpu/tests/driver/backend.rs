//! A backend that runs nothing. It records what it is asked, and fails when it is told to.

use std::cell::RefCell;
use std::sync::Mutex;
use std::time::Duration;

use opdock::{Device, RuntimeBuilder};
use opdock_gpu::{Argument, Backend, Capabilities, Gpu, Matrices};
use opdock_plugin::{DType, DeviceInfo, Error, Options, Result, driver_table};

/// Each test has a thread, and so a script, of its own.
#[derive(Default)]
pub(crate) struct Script {
    pub(crate) launched: Vec<String>,
    pub(crate) compiled: usize,
    pub(crate) loaded: usize,
    pub(crate) finishes: usize,
    /// Commands that are queued while this is set fail on the device.
    pub(crate) faulty: bool,
    /// What the next `finish` gives.
    pub(crate) finish_error: Option<Error>,
    /// The launch with this index is refused for lack of memory.
    pub(crate) no_memory_at: Option<usize>,
    pub(crate) refuses_binaries: bool,
    /// Commands end as soon as they are queued.
    pub(crate) is_quick: bool,
    /// What any kernel allows a block, if that is less than the device does.
    pub(crate) kernel_threads: Option<usize>,
    pub(crate) most_threads_launched: usize,
}

/// The compiler's own thread takes this for each kernel, so a test can hold it up.
pub(crate) static COMPILER: Mutex<()> = Mutex::new(());

thread_local! {
    static SCRIPT: RefCell<Script> = RefCell::default();
}

pub(crate) fn script<T>(access: impl FnOnce(&mut Script) -> T) -> T {
    SCRIPT.with_borrow_mut(access)
}

/// Opens a device whose allocations have addresses, or do not.
pub(crate) fn open<const ADDRESSES: bool>(runtime: RuntimeBuilder) -> Device {
    let table = driver_table!(
        "recorder",
        Gpu<Recorder<ADDRESSES>>: Synchronize + DeviceCopy + Timing + Kernels + Programs
    );
    let runtime = runtime.build();
    runtime.set_strict(true);
    // The driver is under test, so each call should reach it at once and as it is.
    runtime.set_fusion(false);
    runtime.register(&table).unwrap();
    runtime.device("recorder").unwrap()
}

struct Recorder<const ADDRESSES: bool>;

/// Whether the command will fail.
fn queue(name: &str) -> Result<bool> {
    script(|script| {
        if script.no_memory_at.take_if(|index| *index == script.launched.len()).is_some() {
            return Err(Error::out_of_memory("no room for the table"));
        }
        script.launched.push(name.to_owned());
        Ok(script.faulty)
    })
}

impl<const ADDRESSES: bool> Backend for Recorder<ADDRESSES> {
    type Memory = ();
    type Kernel = String;
    type Command = bool;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("a recorder")])
    }

    fn open(_: usize, options: &Options) -> Result<(Self, Capabilities)> {
        let mut capabilities = Capabilities::new("recorder", "");
        capabilities.matmul_library = Some("library".into());
        capabilities.compiles_concurrently = options.vendor.contains_key("recorder.concurrent");
        Ok((Self, capabilities))
    }

    fn allocate(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn address((): &()) -> Option<u64> {
        ADDRESSES.then_some(4096)
    }

    fn upload(&self, (): &(), _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&self, (): &(), _: usize, target: &mut [u8]) -> Result<()> {
        target.fill(0);
        Ok(())
    }

    fn copy(&self, _: (&(), usize), _: (&(), usize), _: usize) -> Result<bool> {
        queue("copy")
    }

    fn compile(&self, entry: &str, _: &str) -> Result<String> {
        if std::thread::current().name() == Some("opdock-compiler") {
            drop(COMPILER.lock());
        }
        script(|script| script.compiled += 1);
        Ok(entry.to_owned())
    }

    fn binary(&self, kernel: &String) -> Result<Vec<u8>> {
        Ok(kernel.clone().into())
    }

    fn load(&self, _: &str, binary: &[u8]) -> Result<String> {
        if script(|script| script.refuses_binaries) {
            return Err(Error::failed("it is for another driver"));
        }
        script(|script| script.loaded += 1);
        Ok(String::from_utf8(binary.to_vec())?)
    }

    unsafe fn launch(
        &self,
        kernel: &String,
        _: usize,
        threads: usize,
        _: &[Argument<'_, ()>],
    ) -> Result<bool> {
        script(|script| script.most_threads_launched = script.most_threads_launched.max(threads));
        queue(kernel)
    }

    fn matmul(
        &self,
        left: &Matrices<'_, ()>,
        _: &Matrices<'_, ()>,
        _: &Matrices<'_, ()>,
    ) -> Result<bool> {
        if left.dtype == DType::F32 { queue("library") } else { Err(Error::declined("not f32")) }
    }

    fn max_threads(&self, _: &String) -> usize {
        script(|script| script.kernel_threads.unwrap_or(usize::MAX))
    }

    fn has_ended(&self, _: &bool) -> bool {
        script(|script| script.is_quick)
    }

    fn finish(&self) -> Result<()> {
        script(|script| {
            script.finishes += 1;
            script.finish_error.take().map_or(Ok(()), Err)
        })
    }

    fn outcome(&self, fails: bool) -> Result<Duration> {
        if fails { Err(Error::failed("a fault")) } else { Ok(Duration::from_millis(1)) }
    }
}
