//! The state that belongs to a runtime, and that its devices reach.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use opdock_exec::observer::Switch;
use parking_lot::Mutex;

use super::Device;
use crate::ops::custom::Catalog;
use crate::ops::router::CallObserver;

/// What a runtime's devices share.
pub(crate) struct Settings {
    pub(crate) exec: Arc<opdock_exec::Settings>,
    /// Weak, since a custom operator may have captured a tensor, which holds its device.
    pub(crate) catalog: Weak<Catalog>,
    pub(crate) observer: Switch<dyn CallObserver>,
    pub(crate) trust_indices: AtomicBool,
    pub(crate) random: Mutex<RandomStream>,
    /// How many streams have been taken. Unlike their index, no seeding resets it.
    pub(crate) draws: AtomicU64,
    pub(super) meta: OnceLock<Device>,
}

/// Names the random bits of one call: no two calls after a seeding share a stream.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RandomStream {
    pub(crate) seed: u64,
    pub(crate) index: u64,
}

impl Settings {
    pub(crate) fn new(exec: Arc<opdock_exec::Settings>, catalog: Weak<Catalog>) -> Self {
        let (observer, trust_indices, random, draws, meta) = Default::default();
        Self { exec, catalog, observer, trust_indices, random, draws, meta }
    }

    /// For a device that holds no data to check. It shares only the custom operators, so its calls
    /// are in no profile and draw none of the runtime's random numbers.
    pub(super) fn without_data(&self, exec: Arc<opdock_exec::Settings>) -> Arc<Self> {
        Arc::new(Self { trust_indices: true.into(), ..Self::new(exec, self.catalog.clone()) })
    }

    /// Lets an observer hear of all calls and launches, unless there is one already.
    pub(crate) fn observe(&self, observer: Arc<dyn CallObserver>) -> bool {
        self.observer.try_insert(observer.clone()) && self.exec.observer.try_insert(observer)
    }

    /// Takes the observer away.
    pub(crate) fn unobserve(&self) -> Option<Arc<dyn CallObserver>> {
        self.exec.observer.take();
        self.observer.take()
    }

    pub(crate) fn checks_indices(&self) -> bool {
        !self.trust_indices.load(Ordering::Relaxed)
    }

    pub(crate) fn next_stream(&self) -> RandomStream {
        self.draws.fetch_add(1, Ordering::Relaxed);
        let mut random = self.random.lock();
        let next = RandomStream { index: random.index.wrapping_add(1), ..*random };
        std::mem::replace(&mut random, next)
    }
}
