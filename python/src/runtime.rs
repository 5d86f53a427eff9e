//! The process's one runtime, and the devices that PyTorch knows by index.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use opdock::internal::framework;
use opdock::{Device, Error, Runtime, RuntimeBuilder};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::raise;
use crate::interface::META;
use crate::memory;

/// Autograd keeps a thread for each, open or not.
pub(crate) const MAX_DEVICES: usize = 32;

static RUNTIME: LazyLock<opdock::Result<Runtime>> = LazyLock::new(|| {
    // Not Python's `logging`: the host logs under its locks, where waiting for the GIL could deadlock.
    _ = env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format_timestamp(None)
        .try_init();
    let cache = env::var_os("OPDOCK_CACHE").map(PathBuf::from);
    let cache = cache.or_else(|| Some(dirs::cache_dir()?.join("opdock")));
    // `torchrun` shares the cores among its ranks with this variable.
    let threads = env::var("OMP_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let builder = cache.into_iter().fold(Runtime::builder(), RuntimeBuilder::cache_folder);
    let builder = threads.into_iter().fold(builder, RuntimeBuilder::threads);
    let runtime = builder.profile_from_env()?.check_from_env()?.build();
    runtime.load_from_env();
    Ok(runtime)
});

/// In the order of opening. An index stands for its device for good.
static DEVICES: [OnceLock<Device>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// It knows every operator, and computes only shapes.
static SHAPES: LazyLock<opdock::Result<Device>> =
    LazyLock::new(|| RUNTIME.as_ref().map_err(Error::clone)?.device("meta"));
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) fn runtime() -> PyResult<&'static Runtime> {
    RUNTIME.as_ref().map_err(|error| raise(error.clone()))
}

pub(crate) fn opened() -> impl Iterator<Item = &'static Device> {
    DEVICES.iter().map_while(OnceLock::get)
}

/// A driver's threads and contexts do not survive a fork.
#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub(crate) fn check_process() -> PyResult<()> {
    if is_forked() {
        let advice = "a forked process cannot use opdock's devices; start it with 'spawn'";
        return Err(PyRuntimeError::new_err(advice));
    }
    Ok(())
}

/// The device with that index. The first is `cpu`, unless another was opened before its first use.
#[inline]
pub(crate) fn device(index: i32) -> PyResult<&'static Device> {
    if index == META {
        return SHAPES.as_ref().map_err(|error| raise(error.clone()));
    }
    check_process()?;
    if index == 0 && DEVICES[0].get().is_none() {
        open("cpu")?;
    }
    DEVICES.get(index as usize).and_then(OnceLock::get).ok_or_else(|| {
        let known = device_names().join(", ");
        PyRuntimeError::new_err(format!(
            "there is no opdock:{index}; the open devices are [{known}]"
        ))
    })
}

#[inline]
pub(crate) fn index_of(device: &Device) -> PyResult<i32> {
    let index = opened().position(|known| known == device).map(|index| index as i32);
    let index = index.or_else(|| device.is_meta().then_some(META));
    index.ok_or_else(|| PyRuntimeError::new_err(format!("{device} has no index in PyTorch")))
}

/// Opens the device `NAME[:INDEX]`, and gives its index in PyTorch.
#[pyfunction]
pub(crate) fn open(name: &str) -> PyResult<usize> {
    check_process()?;
    let device = runtime()?.device(name).map_err(raise)?;
    let index = DEVICES.iter().position(|slot| *slot.get_or_init(|| device.clone()) == device);
    index
        .ok_or_else(|| PyRuntimeError::new_err(format!("a process can open {MAX_DEVICES} devices")))
}

/// Loads a plugin, and gives its driver's name.
#[pyfunction]
pub(crate) fn load(path: PathBuf) -> PyResult<String> {
    Ok(runtime()?.load(path).map_err(raise)?.name().to_owned())
}

#[pyfunction]
pub(crate) fn drivers() -> PyResult<Vec<String>> {
    Ok(runtime()?.plugins().iter().map(|plugin| plugin.name().to_owned()).collect())
}

#[pyfunction]
pub(crate) fn device_names() -> Vec<&'static str> {
    opened().map(Device::name).collect()
}

/// Marks this process as a fork, if its parent had opened a device.
#[pyfunction]
pub(crate) fn forked() {
    FORKED.store(opened().next().is_some(), Ordering::Relaxed);
}

/// Waits for one device, or for all. The first failure is raised, with any others as its notes.
#[pyfunction]
#[pyo3(signature = (index=None))]
pub(crate) fn synchronize(py: Python<'_>, index: Option<i32>) -> PyResult<()> {
    check_process()?;
    let only = index.map(device).transpose()?;
    let wait = || -> Vec<Error> {
        let failure = |device: &Device| device.synchronize().err();
        match only {
            Some(device) => failure(device).into_iter().collect(),
            None => opened().filter(|device| !is_replaced(device)).filter_map(failure).collect(),
        }
    };
    // A linked driver works on the caller's thread, so there is nothing to wait for but that.
    let queued = opened().any(|device| device.plugin().path().is_some());
    let mut failures = if queued { py.detach(wait) } else { wait() }.into_iter();
    let Some(first) = failures.next().map(raise) else { return Ok(()) };
    failures.try_for_each(|other| first.add_note(py, other.to_string()))?;
    Err(first)
}

/// Whether it is lost and has been opened anew, under a later index.
fn is_replaced(device: &Device) -> bool {
    let mut later = opened().skip_while(|&known| known != device).skip(1);
    device.is_lost() && later.any(|known| known.name() == device.name())
}

#[pyfunction]
pub(crate) fn set_strict(strict: bool) -> PyResult<()> {
    runtime().map(|runtime| runtime.set_strict(strict))
}

/// Whether elementwise work waits to be fused with what follows it; it does by default.
#[pyfunction]
pub(crate) fn set_fusion(fuse: bool) -> PyResult<()> {
    runtime().map(|runtime| runtime.set_fusion(fuse))
}

/// Whether operators check a caller's indices, which costs a small read; they do by default.
#[pyfunction]
pub(crate) fn set_index_checks(check: bool) -> PyResult<()> {
    runtime().map(|runtime| runtime.set_index_checks(check))
}

/// Counts a round trip to PyTorch's CPU, or raises in strict mode.
#[pyfunction]
pub(crate) fn leave(py: Python<'_>, index: i32, operator: &str, reason: &str) -> PyResult<()> {
    // The host keeps operators' names for good. There are only so many.
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(operator).copied().unwrap_or_else(|| operator.to_owned().leak());
    names.insert(name);
    drop(names);
    let device = device(index)?;
    py.detach(|| framework::leave(device, name, reason)).map_err(raise)
}

#[pyfunction]
pub(crate) fn random_state() -> PyResult<(u64, u64)> {
    runtime().map(framework::random_state)
}

#[pyfunction]
pub(crate) fn take_random_state() -> PyResult<(u64, u64)> {
    runtime().map(framework::take_random_state)
}

#[pyfunction]
pub(crate) fn set_random_state(seed: u64, calls: u64) -> PyResult<()> {
    runtime().map(|runtime| framework::set_random_state(runtime, (seed, calls)))
}

#[pyfunction]
pub(crate) fn counters(index: i32) -> PyResult<BTreeMap<&'static str, u64>> {
    let counters = device(index)?.counters();
    Ok(BTreeMap::from([
        ("launches", counters.launches),
        ("declined", counters.declined),
        ("host_trips", counters.host_trips),
        ("small_reads", counters.small_reads),
        ("bytes_uploaded", counters.bytes_uploaded),
        ("bytes_downloaded", counters.bytes_downloaded),
        ("allocations", counters.allocations),
        ("bytes_in_use", counters.bytes_in_use as u64),
        ("peak_bytes_in_use", counters.peak_bytes_in_use as u64),
        ("bytes_pooled", counters.bytes_pooled as u64),
    ]))
}

/// A device's name, its hardware's description and its bytes of memory.
#[pyfunction]
pub(crate) fn describe(index: i32) -> PyResult<(&'static str, &'static str, usize)> {
    device(index).map(|device| (device.name(), &*device.info().description, memory::total(device)))
}
