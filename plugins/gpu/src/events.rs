//! Events and pinned memory, for a backend that has them.

use std::time::Duration;

use opdock_plugin::abi::OPDOCK_STATUS_DEVICE_LOST;
use opdock_plugin::{Context, Error, Events, PinnedBlock, PinnedMemory, PinnedRange, Result};

use crate::submission::Submission;
use crate::{Backend, Gpu};

/// A backend whose [`Gpu`] can export [`Events`] and [`PinnedMemory`].
///
/// All but [`record`](Self::record) and the two copies may be called at any time, and so may
/// [`Backend::has_ended`] and [`Backend::outcome`].
pub trait Asynchronous: Backend {
    /// A point in the queue. It may be dropped at any time.
    type Event: Send + Sync + 'static;

    /// Marks the end of the work that is queued now, and does not wait.
    fn record(&self, timed: bool) -> Result<Self::Event>;

    /// Whether the device has come to an event.
    fn query(&self, event: &Self::Event) -> Result<bool>;

    /// Waits for an event. It fails if it learns that earlier work did.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// The time between two timed events that are complete.
    fn elapsed(&self, start: &Self::Event, end: &Self::Event) -> Result<Duration>;

    /// Allocates memory of the host that the device can copy to and from by itself.
    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock>;

    /// Queues a copy to the device. The host keeps `source` alive until it has ended.
    fn upload_pinned(
        &self,
        target: (&Self::Memory, usize),
        source: PinnedRange,
    ) -> Result<Self::Command>;

    /// Queues a copy from the device. The host keeps `target` alive until it has ended.
    fn download_pinned(
        &self,
        target: PinnedRange,
        source: (&Self::Memory, usize),
    ) -> Result<Self::Command>;
}

impl<B: Asynchronous> Events for Gpu<B> {
    type Event = B::Event;

    fn record(&self, timed: bool) -> Result<B::Event> {
        self.backend.record(timed)
    }

    fn query(&self, event: &B::Event) -> Result<bool> {
        self.backend.query(event)
    }

    fn wait(&self, event: &B::Event) -> Result<()> {
        log::debug!("waited for an event");
        self.backend.wait(event).map_err(|error| match error.status() {
            OPDOCK_STATUS_DEVICE_LOST => error,
            _ => Error::deferred(None, error),
        })?;
        self.queue.check_ended(&self.backend)
    }

    fn elapsed(&self, start: &B::Event, end: &B::Event) -> Result<Duration> {
        self.backend.elapsed(start, end)
    }
}

impl<B: Asynchronous> PinnedMemory for Gpu<B> {
    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock> {
        self.backend.allocate_pinned(bytes)
    }

    fn upload_pinned(
        &self,
        (target, offset): (&Self::Buffer, usize),
        source: PinnedRange,
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()> {
        let place = target.range(offset, source.bytes())?;
        let copy = || self.backend.upload_pinned((place.memory, place.offset), source.clone());
        Submission::run(self, context, |submission| submission.record(copy()?))
    }

    fn download_pinned(
        &self,
        target: PinnedRange,
        (source, offset): (&Self::Buffer, usize),
        context: &Context<'_, Self::Buffer>,
    ) -> Result<()> {
        let place = source.range(offset, target.bytes())?;
        let copy = || self.backend.download_pinned(target.clone(), (place.memory, place.offset));
        Submission::run(self, context, |submission| submission.record(copy()?))
    }
}
