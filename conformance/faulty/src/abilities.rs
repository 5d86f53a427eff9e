//! The driver's events, pinned memory and free memory, each with its device's slip, if it has one.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use opdock_plugin::{
    Context, Error, Events, FreeMemory, PinnedBlock, PinnedMemory, PinnedRange, Result,
};

use crate::cpu::Block;
use crate::defects::{MEMORY, Slip};
use crate::device::{BYTES, Faulty};
use crate::queue::{Event, Queue};

const RING: usize = 1024;

impl FreeMemory for Faulty {
    fn free_memory(&self) -> Result<usize> {
        let free = BYTES.saturating_sub(self.allocated.load(Ordering::Relaxed));
        Ok(match self.slip() {
            Some(Slip::FreeKibibytes) => free >> 10,
            Some(Slip::FreeOfAllDevices) => free + BYTES,
            _ => free,
        })
    }
}

impl Events for Faulty {
    type Event = Event;

    fn record(&self, _: bool) -> Result<Event> {
        let mut event = Event::default();
        if self.slip() == Some(Slip::EventRing) {
            let mut ring = self.ring.lock();
            if ring.len() == RING {
                event = ring.remove(0);
            }
            ring.push(event.clone());
        }
        match self.slip() {
            Some(Slip::EventOnIdleStream) => Queue::default().record(&event),
            _ => self.queue.record(&event),
        }
        Ok(event)
    }

    /// Each poll gets one step further.
    fn query(&self, event: &Event) -> Result<bool> {
        Ok(self.queue.run_to(event, usize::from(self.slip() != Some(Slip::PollStartsNothing))))
    }

    fn wait(&self, event: &Event) -> Result<()> {
        let patience = if self.slip() == Some(Slip::WaitTimesOut) { 8 } else { usize::MAX };
        self.queue.run_to(event, patience);
        self.queue.failure().map_or(Ok(()), |cause| Err(Error::deferred(None, cause)))
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let [Some(start), Some(end)] = [start, end].map(|event| *event.lock()) else {
            return Err(Error::failed("an event is not complete"));
        };
        Ok(match self.slip() {
            Some(Slip::Microseconds) => (end.at - start.at) / 1000,
            Some(Slip::IdleTimeLeftOut) => end.busy - start.busy,
            _ => end.at - start.at,
        })
    }
}

impl PinnedMemory for Faulty {
    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock> {
        let block = PinnedBlock::new(bytes)?;
        if self.slip() != Some(Slip::NeverUnpinned) {
            return Ok(block);
        }
        let pages = vec![0_u8; bytes + 64].leak();
        let start = pages.as_ptr().align_offset(64);
        // SAFETY: that many bytes lie behind the address, and nothing else has or frees them.
        Ok(unsafe { PinnedBlock::from_raw(NonNull::from(&mut pages[start..]).cast(), bytes, ()) })
    }

    fn upload_pinned(
        &self,
        (target, offset): (&Arc<Block>, usize),
        source: PinnedRange,
        _: &Context<'_, Arc<Block>>,
    ) -> Result<()> {
        let read = move || {
            let mut bytes = vec![0; source.bytes()];
            source.read(&mut bytes);
            bytes
        };
        let early = (self.slip() == Some(Slip::UploadReadsEarly)).then(&read);
        let wraps = self.slip() == Some(Slip::OffsetOf31Bits);
        let (target, offset) = (target.clone(), if wraps { offset % (1 << 31) } else { offset });
        self.submit(MEMORY, move || target.upload(offset, &early.unwrap_or_else(read)))
    }

    fn download_pinned(
        &self,
        target: PinnedRange,
        (source, offset): (&Arc<Block>, usize),
        _: &Context<'_, Arc<Block>>,
    ) -> Result<()> {
        let (source, slip) = (source.clone(), self.slip());
        let copy = move || {
            let mut bytes = vec![0; target.bytes()];
            target.read(&mut bytes);
            let in_words = slip == Some(Slip::DownloadOfWords) && bytes.len() > 64;
            let length = if in_words { bytes.len() & !3 } else { bytes.len() };
            source.download(offset, &mut bytes[..length]).map(|()| target.write(&bytes))
        };
        if slip == Some(Slip::DownloadOnOwnStream) { copy() } else { self.submit(MEMORY, copy) }
    }
}
