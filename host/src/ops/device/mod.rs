//! Open devices, as operators and applications see them.

mod constraints;
mod event;
mod plugin;
mod settings;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opdock_base::promote::DTypes;
use opdock_base::{Result, ensure};
use opdock_driver::{Ability, Claim, Claims, Stream, idle, reference};
use opdock_exec::{Counters, Executor, Queue};
use opdock_plugin::{DType, DeviceInfo, KernelInfo, ProgramInfo};
use parking_lot::{Mutex, MutexGuard};

pub(crate) use constraints::check_constraints;
pub use event::Event;
pub use plugin::Plugin;
pub(crate) use plugin::{Allowed, Hardware};
pub(crate) use settings::{RandomStream, Settings};

use super::custom::{Catalog, is_custom_name};
use super::{Kernel, table};

/// An open device: one in-order queue, and a pool of buffers. Clones are the same device, and it
/// closes when the last of them and of its tensors is dropped.
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    /// The handles that a runtime gives out keep its custom operators defined. A tensor's does not,
    /// so an operator that has captured a tensor does not keep itself alive.
    _catalog: Option<Arc<Catalog>>,
}

struct Shared {
    plugin: Plugin,
    queue: Queue,
    settings: Arc<Settings>,
    purpose: Purpose,
    /// For each kernel of the operator table, the driver's index for it.
    claimed: Vec<Option<u32>>,
    host: OnceLock<Device>,
    stand_in: OnceLock<Mutex<Device>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Application,
    /// It runs the host route of another device.
    HostRoute,
    /// It declares what another device does and computes nothing, to find the routes of calls.
    StandIn,
    Meta,
}

impl Device {
    /// Takes over a device of `plugin` that has just been opened.
    pub(crate) fn new(
        plugin: &Plugin,
        opened: (opdock_driver::Device, Stream),
        settings: Arc<Settings>,
    ) -> Result<Self> {
        check_constraints(&opened.0, plugin.operators())?;
        plugin.admit(&opened.0)?;
        // A custom operator may be defined later, but a newer plugin may also know built-in ones
        // that this host does not.
        for name in opened.0.claims().kernels().iter().map(|claim| &claim.info.name) {
            if !is_custom_name(name) && table().kernel_named(name).is_none() {
                log::warn!("the kernel {name:?} names no operator, and will not be used");
            }
        }
        let executor = Arc::new(Executor::new(opened, settings.exec.clone()));
        Ok(Self::assemble(plugin.clone(), executor, settings, Purpose::Application))
    }

    fn assemble(
        plugin: Plugin,
        executor: Arc<Executor>,
        settings: Arc<Settings>,
        purpose: Purpose,
    ) -> Self {
        let claims = executor.device().claims();
        let claimed = table().kernel_names().map(|name| Some(claims.kernel(name)?.index as u32));
        let claimed = claimed.collect();
        // The reference computes in more digits than it stores, so fusion would change its values.
        let may_defer = purpose == Purpose::Application && plugin.name() != reference::NAME;
        let (queue, host, stand_in) =
            (Queue::new(executor, may_defer), OnceLock::new(), OnceLock::new());
        let shared = Shared { plugin, queue, settings, purpose, claimed, host, stand_in };
        Self { shared: Arc::new(shared), _catalog: None }
    }

    /// A device that serves the host itself.
    fn auxiliary(
        executor: Arc<Executor>,
        settings: Arc<Settings>,
        purpose: Purpose,
    ) -> Result<Self> {
        let plugin = Plugin::new(executor.device().plugin().clone())?;
        Ok(Self::assemble(plugin, executor, settings, purpose))
    }

    /// A handle that keeps those custom operators defined.
    pub(crate) fn keeping(&self, catalog: &Arc<Catalog>) -> Self {
        Self { shared: self.shared.clone(), _catalog: Some(catalog.clone()) }
    }

    /// A handle for a tensor to hold.
    #[inline]
    pub(crate) fn for_tensor(&self) -> Self {
        Self { shared: self.shared.clone(), _catalog: None }
    }

    /// `NAME:INDEX`.
    pub fn name(&self) -> &str {
        self.driver().name()
    }

    /// Its driver.
    pub fn plugin(&self) -> &Plugin {
        &self.shared.plugin
    }

    /// Its index among the driver's devices.
    pub fn index(&self) -> usize {
        self.driver().index()
    }

    /// What the driver declares about it.
    pub fn info(&self) -> &DeviceInfo {
        self.driver().info()
    }

    /// The named kernels that the driver declares.
    pub fn kernels(&self) -> impl Iterator<Item = &KernelInfo> {
        self.claims().kernels().iter().map(|claim| &claim.info)
    }

    /// The programs that the driver declares, if it runs any.
    pub fn programs(&self) -> Option<&ProgramInfo> {
        self.claims().programs().map(|claim| &claim.info)
    }

    /// Switches a kernel off for those dtypes, so that its calls take the next route. The name
    /// `program` stands for the driver's programs. `row_program` stands for its row programs, which
    /// are then cut at their reductions in every dtype.
    pub fn disable_kernel(&self, name: &str, dtypes: &[DType]) -> Result<()> {
        self.flush();
        let found = self.claims().disable(name, DTypes::of(dtypes));
        ensure!(found, "{self} has no kernel named {name:?}");
        Ok(())
    }

    /// Waits for all its work, and gives a failure in it that has not been reported yet.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        self.queue().synchronize()
    }

    /// The time that it has spent on kernels and programs, if the driver keeps it. See
    /// [`RuntimeBuilder::profiling`](crate::RuntimeBuilder::profiling).
    pub fn busy_time(&self) -> Result<Option<Duration>> {
        self.flush().busy_time()
    }

    /// What it has done since it was opened. Pending work is launched first.
    pub fn counters(&self) -> Counters {
        self.queue().counters()
    }

    /// The bytes of its memory that no process holds, if the driver tells. The buffers in its pool
    /// count as held.
    pub fn free_memory(&self) -> Result<Option<usize>> {
        if !self.claims().has(Ability::FreeMemory) {
            return Ok(None);
        }
        let all = self.info().memory.unwrap_or(usize::MAX);
        Ok(self.driver().free_memory()?.map(|bytes| bytes.min(all as u64) as usize))
    }

    /// Frees its unused buffers, the pinned ones and those of its host route too.
    pub fn empty_pool(&self) {
        self.queue().empty_pool();
    }

    /// Whether the driver has reported it lost.
    pub fn is_lost(&self) -> bool {
        self.driver().check_alive().is_err()
    }

    /// Its runtime's device `meta`, which allocates nothing. An operator validates its call there as
    /// usual and returns tensors of the right shapes, strides and dtypes. Reading one is an error,
    /// and so is a result whose size depends on the data.
    pub fn meta(&self) -> Result<&Self> {
        if self.is_meta() { Ok(self) } else { self.settings().meta() }
    }

    /// Whether it is [`meta`](Self::meta).
    #[inline]
    pub fn is_meta(&self) -> bool {
        self.purpose() == Purpose::Meta
    }

    #[inline]
    pub(crate) fn purpose(&self) -> Purpose {
        self.shared.purpose
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Queue {
        &self.shared.queue
    }

    /// Launches all that is pending, and gives the executor for work that must come after it.
    #[inline]
    pub(crate) fn flush(&self) -> &Executor {
        self.queue().flush()
    }

    #[inline]
    pub(crate) fn driver(&self) -> &opdock_driver::Device {
        self.queue().executor().device()
    }

    #[inline]
    pub(crate) fn claims(&self) -> &Claims {
        self.driver().claims()
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// Its runtime's custom operators. There are none once nothing keeps them defined.
    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.settings().catalog.upgrade().unwrap_or_default()
    }

    /// The driver's claim of a kernel, if it makes one.
    #[inline]
    pub(crate) fn claim(&self, kernel: Option<Kernel>) -> Option<&Claim> {
        let Kernel { name, index } = kernel?;
        match index {
            Some(index) => {
                self.shared.claimed[index].map(|at| &self.claims().kernels()[at as usize])
            }
            None => self.claims().kernel(name),
        }
    }

    /// The device that runs this one's host route.
    pub(crate) fn host(&self) -> Result<&Self> {
        if let Some(host) = self.shared.host.get() {
            return Ok(host);
        }
        let (executor, settings) = (self.queue().executor().host()?, &self.shared.settings);
        let host = Self::auxiliary(executor.clone(), settings.clone(), Purpose::HostRoute)?;
        Ok(self.shared.host.get_or_init(|| host))
    }

    /// A device on which calls take the routes that they would here, unless the driver declines.
    pub(crate) fn new_stand_in(&self) -> Result<Self> {
        let executor = Arc::new(self.queue().executor().stand_in()?);
        let settings = self.settings().without_data(executor.settings().clone());
        Self::auxiliary(executor, settings, Purpose::StandIn)
    }

    /// The [stand-in](Self::new_stand_in) that it keeps for dry runs, for this thread alone.
    pub(crate) fn stand_in(&self) -> Result<MutexGuard<'_, Self>> {
        if let Some(stand_in) = self.shared.stand_in.get() {
            return Ok(stand_in.lock());
        }
        let stand_in = self.new_stand_in()?;
        Ok(self.shared.stand_in.get_or_init(|| stand_in.into()).lock())
    }
}

impl Settings {
    /// The device `meta`, opened on first use.
    pub(crate) fn meta(&self) -> Result<&Device> {
        if let Some(meta) = self.meta.get() {
            return Ok(meta);
        }
        let defaults = opdock_exec::Settings::new(self.exec.open_host);
        let exec = Arc::new(opdock_exec::Settings { pool_limit: Some(0), ..defaults });
        let executor = Arc::new(Executor::new(idle::meta()?, exec.clone()));
        let meta = Device::auxiliary(executor, self.without_data(exec), Purpose::Meta)?;
        Ok(self.meta.get_or_init(|| meta))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
