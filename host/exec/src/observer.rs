//! How a profiler hears of a device's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use opdock_base::Decline;
use opdock_base::program::Traced;
use opdock_driver::Device;
use opdock_plugin::DType;
use parking_lot::Mutex;

/// Is told of work on the thread that does it, and must not use the device.
pub trait Observer: Send + Sync {
    /// An activity that `began` then has just ended. With `on_host_route`, `device` runs the
    /// innermost open trip.
    fn record(&self, device: &Device, on_host_route: bool, began: Instant, activity: Activity<'_>);

    /// Opens a scope, to which the activities until [`leave`](Self::leave) belong.
    fn enter(&self, device: &Device, scope: Scope<'_>);

    /// Closes this thread's innermost scope.
    fn leave(&self);
}

/// What a driver is asked to run.
#[derive(Clone, Copy)]
pub enum Launch<'a> {
    /// A program.
    Program(&'a Traced),
    /// A named kernel, with the dtype of its first tensor.
    Kernel(&'a str, DType),
    /// The slot `copy`.
    Copy,
}

/// One call to a driver.
pub enum Activity<'a> {
    /// The host has waited for it.
    Launch {
        /// What ran.
        work: Launch<'a>,
        /// By the driver's clock, if it keeps one.
        device_time: Duration,
        /// What the driver seems to have spent compiling.
        compile_time: Duration,
    },
    /// Of that many bytes.
    Upload(usize),
    /// Of that many bytes.
    Download(usize),
    /// Of a program.
    Prepare,
}

/// Activities that belong together.
pub enum Scope<'a> {
    /// The launch of these operators' pending work, which is no part of the call that needs it.
    Fused(&'a [&'static str]),
    /// A round trip on the host route, for that reason.
    Trip(&'a Decline),
}

/// Leaves its scope when it is dropped.
#[must_use]
pub(crate) struct Entered(Option<Arc<dyn Observer>>);

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.take().inspect(|observer| observer.leave());
    }
}

/// An observer that can be put in and taken out. While there is none, asking costs one load.
pub struct Switch<T: ?Sized> {
    on: AtomicBool,
    observer: Mutex<Option<Arc<T>>>,
}

impl<T: ?Sized> Default for Switch<T> {
    fn default() -> Self {
        Self { on: false.into(), observer: None.into() }
    }
}

impl<T: ?Sized> Switch<T> {
    /// Whether there is an observer.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    /// The observer, if there is one.
    #[inline]
    pub fn get(&self) -> Option<Arc<T>> {
        if self.is_on() { self.observer.lock().clone() } else { None }
    }

    /// Puts an observer in, unless there is one already.
    pub fn try_insert(&self, observer: Arc<T>) -> bool {
        let mut current = self.observer.lock();
        let vacant = current.is_none();
        current.get_or_insert(observer);
        self.on.store(true, Ordering::Relaxed);
        vacant
    }

    /// Takes the observer out.
    pub fn take(&self) -> Option<Arc<T>> {
        let mut current = self.observer.lock();
        self.on.store(false, Ordering::Relaxed);
        current.take()
    }
}

impl Switch<dyn Observer> {
    pub(crate) fn enter(&self, device: &Device, scope: Scope<'_>) -> Entered {
        Entered(self.get().inspect(|observer| observer.enter(device, scope)))
    }
}
