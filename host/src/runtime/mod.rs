//! The plugins, devices and settings of one application.

mod choice;
mod trust;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use opdock_base::ensure;
use opdock_driver::idle::META;
use opdock_driver::{Stream, reference};
use opdock_plugin::{Options, Table};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

pub use choice::Choice;
pub use trust::Certificates;

use crate::ops::custom::{Catalog, CustomOp};
use crate::ops::device::{RandomStream, Settings};
use crate::ops::router::CallObserver;
use crate::tuning::Tuning;
use crate::{Device, Error, Operator, Plugin, Result};

/// The linked drivers, the fastest first.
const BUILT_IN: &[Table] = &[
    #[cfg(feature = "cpu")]
    opdock_cpu_driver::DRIVER,
    reference::DRIVER,
];

/// The variable that [`Runtime::load_from_env`] reads.
const PLUGIN_PATH: &str = "OPDOCK_PLUGIN_PATH";

/// Loads plugins and opens their devices. Runtimes share nothing, and read no environment unasked.
///
/// It starts with the drivers `reference` and, with the default features, `cpu`.
pub struct Runtime {
    pub(crate) settings: Arc<Settings>,
    catalog: Arc<Catalog>,
    certificates: Certificates,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// Those that serve a name.
    plugins: Vec<Plugin>,
    /// Every file that has been loaded, once, so that its certificates hold however it is reached.
    files: Vec<Plugin>,
    devices: Vec<Device>,
    skipped: Vec<Error>,
}

/// The settings that a [`Runtime`] keeps for life.
#[must_use]
pub struct RuntimeBuilder {
    pub(crate) exec: opdock_exec::Settings,
    /// Hears of all calls from the start.
    pub(crate) observer: Option<Arc<dyn CallObserver>>,
    certificates: Certificates,
}

impl Default for RuntimeBuilder {
    fn default() -> Self {
        let exec = opdock_exec::Settings::new(open_host);
        Self { exec, observer: None, certificates: Certificates::default() }
    }
}

impl RuntimeBuilder {
    /// The most host threads that each device computes on. By default, one for each core.
    pub fn threads(mut self, count: usize) -> Self {
        self.exec.options.threads = Some(count.max(1));
        self
    }

    /// Where drivers may keep compiled kernels. By default, nowhere.
    pub fn cache_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.exec.options.cache_folder = Some(folder.into());
        self
    }

    /// Asks drivers to keep their [`busy_time`](Device::busy_time).
    pub fn profiling(mut self) -> Self {
        self.exec.options.profiling = true;
        self
    }

    /// Gives a driver a setting of its vendor's own, whose key is `DRIVER.NAME`: `cpu.threads`, say.
    /// A driver ignores a name that it does not know, and does not open for a value that it cannot use.
    pub fn option(mut self, key: &str, value: impl ToString) -> Result<Self> {
        let parts = key.split_once('.').filter(|_| !key.contains('\0'));
        let is_whole = parts.is_some_and(|(driver, name)| !driver.is_empty() && !name.is_empty());
        ensure!(is_whole, "the key of an option is DRIVER.NAME, such as cpu.threads, not {key:?}");
        self.exec.options.vendor.insert(key.into(), value.to_string());
        Ok(self)
    }

    /// The most bytes of unused buffers that each device keeps, with its host route. By default a quarter of its
    /// memory, or 1 GiB if it declares none.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.exec.pool_limit = Some(bytes);
        self
    }

    /// What to do about the certificates that lie beside plugins. By default they are honoured.
    pub fn certificates(mut self, policy: Certificates) -> Self {
        self.certificates = policy;
        self
    }

    /// The runtime.
    pub fn build(self) -> Runtime {
        self.build_with(Arc::default())
    }

    /// A runtime with those custom operators.
    pub(crate) fn build_with(self, catalog: Arc<Catalog>) -> Runtime {
        let linked = |table| opdock_driver::Plugin::linked(table).and_then(Plugin::new);
        let plugins =
            BUILT_IN.iter().map(|table| linked(table).expect("a built-in table is sound"));
        let registry = Mutex::new(Registry { plugins: plugins.collect(), ..Registry::default() });
        let settings = Settings::new(Arc::new(self.exec), Arc::downgrade(&catalog));
        self.observer.map(|observer| settings.observe(observer));
        Runtime { settings: Arc::new(settings), catalog, certificates: self.certificates, registry }
    }
}

/// Opens a device in the variants that tuning has chosen for it.
fn open_tuned(
    plugin: &opdock_driver::Plugin,
    index: usize,
    options: &Options,
) -> Result<(opdock_driver::Device, Stream)> {
    let opened = opdock_driver::Device::open(plugin, index, options)?;
    Tuning::restore(&opened.0, options);
    Ok(opened)
}

fn open_host(options: &Options) -> Result<(opdock_driver::Device, Stream)> {
    open_tuned(&opdock_driver::Plugin::linked(&BUILT_IN[0])?, 0, options)
}

/// Whether a file's name ends in `.so`, or in that and the numbers of a version.
fn is_library(path: &Path) -> bool {
    let (Some(stem), Some(end)) = (path.file_stem(), path.extension()) else { return false };
    let is_number = !end.is_empty() && end.as_encoded_bytes().iter().all(u8::is_ascii_digit);
    end == std::env::consts::DLL_EXTENSION || (is_number && is_library(stem.as_ref()))
}

impl Default for Runtime {
    fn default() -> Self {
        Self::new()
    }
}

impl Runtime {
    /// A runtime with the default settings.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// A runtime with other settings.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// Makes the host route an error. Operators may still read sizes, flags and step counts.
    pub fn set_strict(&self, strict: bool) {
        self.settings.exec.strict.store(strict, Ordering::Relaxed);
    }

    /// Whether elementwise work waits to be fused with what follows it; it does by default.
    pub fn set_fusion(&self, fuse: bool) {
        self.settings.exec.eager.store(!fuse, Ordering::Relaxed);
    }

    /// Defines an operator on all of this runtime's devices, and on no other's. It stays defined
    /// while the runtime, or a device that was got from it, is alive.
    pub fn define(&self, operator: CustomOp) -> Result<&'static Operator> {
        self.catalog.define(operator)
    }

    /// Whether operators check a caller's indices, which costs a small read; they do by default.
    /// Unchecked, an index out of range gives an unspecified result, but no stray access.
    pub fn set_index_checks(&self, check: bool) {
        self.settings.trust_indices.store(!check, Ordering::Relaxed);
    }

    /// Restarts the random numbers. The same calls then give the same bits on every device.
    pub fn set_seed(&self, seed: u64) {
        *self.settings.random.lock() = RandomStream { seed, index: 0 };
    }

    /// Loads one plugin, which is native code with this process's rights. It is held to the
    /// [certificates](Certificates) that lie beside it.
    ///
    /// Of two drivers with one name, the newer version serves that name from then on, or the one
    /// loaded last if they tie. [`open`](Self::open) reaches either.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Plugin> {
        self.add(self.load_honouring(path.as_ref())?)
    }

    /// The plugin in a file, which does not serve its name yet.
    fn load_file(&self, path: &Path) -> Result<Plugin> {
        let (driver, files) = (opdock_driver::Plugin::load(path)?, &mut self.registry.lock().files);
        match files.iter().find(|known| known.path() == driver.path()) {
            Some(known) => Ok(known.clone()),
            None => Ok(files.push_mut(Plugin::new(driver)?).clone()),
        }
    }

    /// Adds a driver that is linked into this program, as [`load`](Self::load) would.
    pub fn register(&self, table: &Table) -> Result<Plugin> {
        self.add(Plugin::new(opdock_driver::Plugin::linked(table)?)?)
    }

    /// Loads each library in a folder, such as `libx.so` or `libx.so.1`, once however many links
    /// lead to it. A bad one is logged and kept in [`skipped`](Self::skipped).
    pub fn load_folder(&self, folder: impl AsRef<Path>) -> Result<Vec<Plugin>> {
        let folder = folder.as_ref();
        let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| Error::load(folder, error))?;
        let mut paths: Vec<PathBuf> = entries.iter().map(|entry| entry.path()).collect();
        paths.retain(|path| is_library(path));
        paths.sort();
        let mut seen = FxHashSet::default();
        paths.retain(|path| path.canonicalize().map_or(true, |file| seen.insert(file)));
        Ok(paths
            .iter()
            .filter_map(|path| self.load(path).map_err(|error| self.skip(error)).ok())
            .collect())
    }

    /// Loads the files and folders in `OPDOCK_PLUGIN_PATH`, which are separated as in `PATH`. An
    /// empty entry is ignored: it never stands for the working directory.
    pub fn load_from_env(&self) -> Vec<Plugin> {
        let list = std::env::var_os(PLUGIN_PATH).unwrap_or_default();
        let paths = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
        let loaded = paths.map(|path| match path.is_dir() {
            true => self.load_folder(path),
            false => self.load(path).map(|plugin| vec![plugin]),
        });
        loaded
            .filter_map(|plugins| plugins.map_err(|error| self.skip(error)).ok())
            .flatten()
            .collect()
    }

    /// The plugins that serve a name.
    pub fn plugins(&self) -> Vec<Plugin> {
        self.registry.lock().plugins.clone()
    }

    /// Why each file in a folder or in the environment was passed over, and each driver that another
    /// of its name has displaced.
    pub fn skipped(&self) -> Vec<Error> {
        self.registry.lock().skipped.clone()
    }

    /// The device `NAME` or `NAME:INDEX`. It is opened on first use, and again if it was lost.
    /// The name `meta` gives [`Device::meta`].
    pub fn device(&self, name: &str) -> Result<Device> {
        if name.strip_suffix(":0").unwrap_or(name) == META {
            return self.settings.meta().map(|meta| meta.keeping(&self.catalog));
        }
        let unavailable = |reason: String| Error::no_device(name, reason);
        let (driver, index) = name.split_once(':').unwrap_or((name, "0"));
        let index = index.parse().map_err(|_| unavailable(format!("{index:?} is not an index")))?;
        let mut registry = self.registry.lock();
        let Some(plugin) = registry.plugins.iter().find(|plugin| plugin.name() == driver).cloned()
        else {
            let known: Vec<&str> = registry.plugins.iter().map(Plugin::name).collect();
            return Err(unavailable(format!("the drivers loaded are {}", known.join(", "))));
        };
        registry.devices.retain(|device| !device.is_lost());
        let same = |device: &&Device| device.plugin().name() == driver && device.index() == index;
        if let Some(device) = registry.devices.iter().find(same) {
            return Ok(device.clone());
        }
        let device = self.open(&plugin, index)?;
        registry.devices.push(device.clone());
        Ok(device)
    }

    /// Launches the pending work of the devices that it has handed out by name.
    pub(crate) fn flush(&self) {
        let devices = self.registry.lock().devices.clone();
        devices.iter().for_each(|device| _ = device.flush());
    }

    /// Opens a plugin's device anew, with a queue, a pool and counters of its own. It heeds the
    /// plugin's certificate, if it has one.
    pub fn open(&self, plugin: &Plugin, index: usize) -> Result<Device> {
        let opened = open_tuned(plugin.driver(), index, &self.settings.exec.options)?;
        Ok(Device::new(plugin, opened, self.settings.clone())?.keeping(&self.catalog))
    }

    /// Makes a certified device's driver serve its name, whatever its version.
    fn adopt(&self, device: &Device) -> Result<()> {
        let name = device.plugin().name();
        let same_file = |known: &Plugin| known.path() == device.plugin().path();
        let mut registry = self.registry.lock();
        registry.plugins.retain(|known| known.name() != name || name == reference::NAME);
        registry.devices.retain(|open| {
            open.plugin().name() != name
                || (same_file(open.plugin()) && open.index() != device.index())
        });
        drop(registry);
        self.add(device.plugin().clone())?;
        self.registry.lock().devices.push(device.clone());
        Ok(())
    }

    fn add(&self, plugin: Plugin) -> Result<Plugin> {
        let refusal = |reason: String| plugin.driver().unusable(reason);
        if [reference::NAME, META].contains(&plugin.name()) {
            return Err(refusal(format!("the name {:?} is the host's own", plugin.name())));
        }
        let Registry { plugins, devices, skipped, .. } = &mut *self.registry.lock();
        let known = plugins.iter_mut().find(|known| known.name() == plugin.name());
        let newer = |known: &&&mut Plugin| known.version().cmp_precedence(plugin.version()).is_gt();
        if known.as_ref().is_some_and(|it| it.path().is_some() && it.path() == plugin.path()) {
            return Ok(plugin);
        } else if let Some(known) = known.as_ref().filter(newer) {
            log::warn!("{plugin:?} is older than {known:?}, which stays in use");
            skipped.extend(plugin.path().map(|_| refusal(format!("it is older than {known:?}"))));
            return Ok(plugin);
        }
        self.catalog.adopt(&plugin).map_err(|clash| refusal(clash.to_string()))?;
        match known {
            Some(known) => {
                log::info!("{plugin:?} replaces {known:?}");
                let reason = format!("{plugin:?} has replaced it");
                skipped.extend(known.path().map(|path| Error::load(path, reason)));
                devices.retain(|device| device.plugin().name() != plugin.name());
                *known = plugin.clone();
            }
            None => plugins.push(plugin.clone()),
        }
        Ok(plugin)
    }

    fn skip(&self, error: Error) {
        log::warn!("{error}");
        self.registry.lock().skipped.push(error);
    }
}
