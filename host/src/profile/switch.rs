//! Turns a runtime's profiler on and off.

use std::any::Any;
use std::sync::Arc;

use opdock_base::{ensure, invalid};

use super::Profile;
use super::file::ProfileFile;
use super::recording::Recording;
use crate::ops::device::Settings;
use crate::{Result, Runtime, RuntimeBuilder};

/// The variable that [`RuntimeBuilder::profile_from_env`] reads.
const VARIABLE: &str = "OPDOCK_PROFILE";

pub(super) fn start(settings: &Settings) -> Result<()> {
    let started = settings.observe(Arc::new(Recording::new(None)));
    ensure!(started, "the runtime is recording a profile already");
    Ok(())
}

pub(super) fn stop(settings: &Settings) -> Result<Profile> {
    let observer = settings.unobserve().map(|observer| observer as Arc<dyn Any>);
    let profile = observer.and_then(|observer| observer.downcast_ref().map(Recording::finish));
    profile.ok_or_else(|| invalid!("the runtime is recording no profile"))
}

impl Runtime {
    /// Starts to record the calls of all threads on this runtime's devices. It is an error if it
    /// is recording already.
    ///
    /// Device time is by the driver's own clock if the runtime was built with
    /// [`profiling`](RuntimeBuilder::profiling), and else by the host's.
    pub fn start_profile(&self) -> Result<()> {
        self.flush();
        start(&self.settings)
    }

    /// Stops recording, and gives the calls that have ended since the start.
    pub fn stop_profile(&self) -> Result<Profile> {
        self.flush();
        stop(&self.settings)
    }

    /// Whether it is recording a profile.
    pub fn is_profiling(&self) -> bool {
        self.settings.observer.is_on()
    }
}

impl RuntimeBuilder {
    /// If `OPDOCK_PROFILE` names a file, records a profile from the start. It is saved there, and
    /// its table printed to standard error, by [`stop_profile`](Runtime::stop_profile) or when the
    /// runtime and all its devices and tensors have been dropped. A run that calls no operator,
    /// such as one that fails to start, leaves the file as it was.
    pub fn profile_from_env(mut self) -> Result<Self> {
        let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else {
            return Ok(self);
        };
        let file = ProfileFile::open(path.as_ref())?;
        self.observer = Some(Arc::new(Recording::new(Some(file))));
        Ok(self.profiling())
    }
}
