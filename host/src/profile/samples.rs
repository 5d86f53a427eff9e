//! An operator's sample calls, run with the profiler on a device that nobody else uses.

use opdock_driver::reference;

use super::needs::CORE;
use super::{Event, switch};
use crate::ops::Sampler;
use crate::{DType, Device, Error, Operator, Result, Route, Runtime, Value};

/// As many as [`Device::routes`] draws.
const DRAWS: u64 = 8;

/// One valid sample call, and what it came down to. An operator has none in a dtype that it refuses.
pub(crate) struct DryRun {
    pub(crate) arguments: Vec<Value>,
    pub(crate) route: Route,
    /// Why it would leave the device, if it would.
    pub(crate) lack: Option<String>,
    /// In the order in which they ended.
    pub(crate) events: Vec<Event>,
}

impl DryRun {
    /// On a stand-in for that device, which holds no data.
    pub(crate) fn like(
        device: &Device,
        operator: &'static Operator,
        dtype: DType,
    ) -> Result<Vec<Self>> {
        Self::on(&device.new_stand_in()?, operator, dtype)
    }

    /// With the six core kernels and no other, and with data, so that a call shows its whole
    /// definition. The custom operators are those of `like`, if that is given.
    pub(crate) fn on_core(
        like: Option<&Device>,
        operator: &'static Operator,
        dtype: DType,
    ) -> Result<Vec<Self>> {
        let runtime = Runtime::builder().build_with(like.map(Device::catalog).unwrap_or_default());
        runtime.set_strict(true);
        let device = runtime.device(reference::NAME)?;
        for optional in device.kernels().filter(|kernel| !CORE.contains(&&*kernel.name)) {
            device.disable_kernel(&optional.name, DType::ALL)?;
        }
        Self::on(&device, operator, dtype)
    }

    fn on(device: &Device, operator: &'static Operator, dtype: DType) -> Result<Vec<Self>> {
        let mut runs = Vec::new();
        for seed in 0..DRAWS {
            let Ok(arguments) = operator.sample(&mut Sampler::small(device, dtype, seed)) else {
                continue;
            };
            switch::start(device.settings())?;
            let (result, route) = Route::apart(|| operator.call(device, arguments.clone(), &[]));
            let events = switch::stop(device.settings())?.events;
            let (route, lack) = match result {
                Ok(_) => (route, None),
                Err(Error::Strict { reason, .. }) => (Route::Host, Some(reason)),
                Err(_) => continue,
            };
            runs.push(Self { arguments, route, lack, events });
        }
        Ok(runs)
    }
}
