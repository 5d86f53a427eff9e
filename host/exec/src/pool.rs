//! Keeps freed buffers for reuse. A device works in order, so work in flight on one does no harm.
//!
//! Freeing is slow on a GPU, where it waits for the device. So a buffer is freed only to make room:
//! at the pool's limit, or when an allocation fails. The one that has been unused longest goes first.

use std::collections::VecDeque;
use std::sync::Arc;

use opdock_base::{Error, Result};
use opdock_driver::{Buffer, Device};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::counters::Counters;

const DEFAULT_LIMIT: usize = 1 << 30;
const SMALLEST_BUFFER: usize = 64;

/// Allocates on one device.
pub(crate) struct Pool {
    device: Arc<Device>,
    side: Side,
    largest: usize,
    /// A device and its host route share one, and so share its limit and are emptied together.
    stock: Arc<Mutex<Stock>>,
}

/// Where a buffer lives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    Device,
    HostRoute,
}

#[derive(Default)]
struct Stock {
    limit: usize,
    /// By side and size, the oldest first, each with the `clock` at which it came back.
    unused: FxHashMap<(Side, usize), VecDeque<(u64, Buffer)>>,
    /// The one that came back last, and is not among them yet. It is often the next to be taken.
    latest: Option<(Side, Buffer)>,
    unused_bytes: usize,
    clock: u64,
    usage: [Usage; 2],
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    peak_bytes: usize,
    allocations: u64,
}

/// Rounds up by an eighth at most, so that similar sizes share buffers. `bytes` is not 0.
#[inline]
pub(crate) fn size_class(bytes: usize) -> usize {
    let step = (1 << bytes.ilog2() >> 3).max(SMALLEST_BUFFER);
    bytes.saturating_add(step - 1) & !(step - 1)
}

impl Stock {
    #[inline]
    fn lend(&mut self, side: Side, buffer: Buffer) -> Buffer {
        let usage = &mut self.usage[side as usize];
        usage.bytes += buffer.bytes();
        usage.peak_bytes = usage.peak_bytes.max(usage.bytes);
        buffer
    }

    #[inline]
    fn reuse(&mut self, side: Side, bytes: usize) -> Option<Buffer> {
        let buffer = match self.latest.take_if(|(own, it)| (*own, it.bytes()) == (side, bytes)) {
            Some((_, buffer)) => buffer,
            None => self.unused.get_mut(&(side, bytes))?.pop_back()?.1,
        };
        self.unused_bytes -= bytes;
        Some(self.lend(side, buffer))
    }

    #[inline]
    fn shelve_latest(&mut self) {
        if let Some((side, buffer)) = self.latest.take() {
            self.clock += 1;
            self.unused.entry((side, buffer.bytes())).or_default().push_back((self.clock, buffer));
        }
    }

    /// Takes out the oldest buffers until `kept` bytes or fewer are left. The caller frees them
    /// once it has unlocked the stock.
    #[cold]
    fn evict(&mut self, kept: usize) -> Vec<Buffer> {
        self.shelve_latest();
        let mut evicted = Vec::new();
        while self.unused_bytes > kept {
            self.unused.retain(|_, buffers| !buffers.is_empty());
            let oldest = self.unused.values_mut().min_by_key(|buffers| buffers[0].0);
            let (_, buffer) = oldest.and_then(VecDeque::pop_front).expect("some buffer is unused");
            self.unused_bytes -= buffer.bytes();
            evicted.push(buffer);
        }
        evicted
    }
}

impl Pool {
    pub(crate) fn new(device: Arc<Device>, limit: Option<usize>) -> Self {
        let limit = limit.or(device.info().memory.map(|bytes| bytes / 4)).unwrap_or(DEFAULT_LIMIT);
        Self::on(device, Side::Device, Arc::new(Stock { limit, ..Stock::default() }.into()))
    }

    /// The pool of the device that runs this one's host route.
    pub(crate) fn for_host_route(&self, host: Arc<Device>) -> Self {
        Self::on(host, Side::HostRoute, self.stock.clone())
    }

    fn on(device: Arc<Device>, side: Side, stock: Arc<Mutex<Stock>>) -> Self {
        let info = device.info();
        let largest = info.max_allocation.or(info.memory).unwrap_or(isize::MAX as usize);
        Self { device, side, largest, stock }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// A buffer of at least `bytes`, which is not 0. It must come back to [`give`](Self::give).
    #[inline]
    pub(crate) fn take(&self, bytes: usize) -> Result<Buffer> {
        let rounded = size_class(bytes).min(self.largest).max(bytes);
        let reused = self.stock.lock().reuse(self.side, rounded);
        reused.map_or_else(|| self.allocate(bytes, rounded), Ok)
    }

    /// Refuses a size that no buffer of the device has.
    #[inline]
    pub(crate) fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes > self.largest {
            let message = format!("its largest buffer has {}", self.largest);
            return Err(self.with_usage(Error::out_of_memory(self.device.name(), bytes, message)));
        }
        Ok(())
    }

    #[inline(never)]
    fn allocate(&self, bytes: usize, rounded: usize) -> Result<Buffer> {
        self.check_size(bytes)?;
        // A device that is nearly full was given the exact size, and may have it back by now.
        if let Some(buffer) = self.stock.lock().reuse(self.side, bytes) {
            return Ok(buffer);
        }
        let (mut allocated, mut room) = (self.device.allocate(rounded), bytes);
        while let Err(Error::OutOfMemory { .. }) = allocated {
            let left = self.free_oldest(room);
            allocated = self.device.allocate(bytes);
            // Freed buffers need not lie side by side, so each round frees more.
            room = room.saturating_mul(2);
            if left == 0 {
                break;
            }
        }
        let buffer = allocated.map_err(|error| self.with_usage(error))?;
        let mut stock = self.stock.lock();
        stock.usage[self.side as usize].allocations += 1;
        Ok(stock.lend(self.side, buffer))
    }

    #[inline]
    pub(crate) fn give(&self, buffer: Buffer) {
        let (mut stock, bytes) = (self.stock.lock(), buffer.bytes());
        stock.usage[self.side as usize].bytes -= bytes;
        let Some(kept) = stock.limit.checked_sub(bytes) else { return drop((stock, buffer)) };
        let evicted = (stock.unused_bytes > kept).then(|| stock.evict(kept));
        stock.shelve_latest();
        stock.latest = Some((self.side, buffer));
        stock.unused_bytes += bytes;
        drop((stock, evicted));
    }

    /// Frees at least that many unused bytes if there are as many, and gives how many are left.
    fn free_oldest(&self, bytes: usize) -> usize {
        let mut stock = self.stock.lock();
        let kept = stock.unused_bytes.saturating_sub(bytes);
        let (evicted, left) = (stock.evict(kept), stock.unused_bytes);
        drop((stock, evicted));
        left
    }

    pub(crate) fn empty(&self) {
        self.free_oldest(usize::MAX);
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        self.stock.lock().usage[self.side as usize].bytes
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        self.stock.lock().usage[self.side as usize].peak_bytes
    }

    pub(crate) fn reset_peak(&self) {
        let usage = &mut self.stock.lock().usage[self.side as usize];
        usage.peak_bytes = usage.bytes;
    }

    /// Tells an out-of-memory error how much is in use.
    #[cold]
    pub(crate) fn with_usage(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory { in_use, .. } = &mut error {
            *in_use = self.bytes_in_use();
        }
        error
    }

    pub(crate) fn count(&self, counters: &mut Counters) {
        let stock = self.stock.lock();
        let Usage { bytes, peak_bytes, allocations } = stock.usage[self.side as usize];
        (counters.bytes_in_use, counters.peak_bytes_in_use) = (bytes, peak_bytes);
        (counters.allocations, counters.bytes_pooled) = (allocations, stock.unused_bytes);
    }
}
