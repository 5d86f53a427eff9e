//! Copies from the host that do not wait for the GPU.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use opdock_plugin::Result;

use crate::event::Event;
use crate::memory::{Locked, Memory};
use crate::status::cuda;
use crate::stream::Stream;

const SEGMENTS: usize = 8;
const SEGMENT_BYTES: usize = 4 << 20;

/// A ring of page-locked memory, where uploads stay until the stream comes to them. It waits only if
/// the stream is a whole lap behind.
pub(crate) struct Staging {
    ring: Locked,
    segment: usize,
    /// The bytes of that segment that are taken.
    used: usize,
    /// For each segment, the end of the copies from it in the last lap.
    ends: [Option<Event>; SEGMENTS],
    /// One serves every launch: the stream brings the next table only after the last has been read.
    table: Option<Memory>,
    stream: Arc<Stream>,
}

impl Staging {
    pub(crate) fn new(stream: &Arc<Stream>) -> Result<Self> {
        let (ring, ends) = (Locked::new(stream, SEGMENTS * SEGMENT_BYTES)?, Default::default());
        Ok(Self { ring, segment: 0, used: 0, ends, table: None, stream: stream.clone() })
    }

    /// Queues a copy. It has read `source` when it returns.
    ///
    /// # Safety
    /// There is room for `source` at `target`.
    pub(crate) unsafe fn upload(&mut self, target: CUdeviceptr, source: &[u8]) -> Result<()> {
        for (to, piece) in (target..).step_by(SEGMENT_BYTES).zip(source.chunks(SEGMENT_BYTES)) {
            let (from, _entered) = (self.stage(piece)?.cast(), self.stream.enter()?);
            // SAFETY: the caller vouches for the target, and the ring keeps the piece for a lap.
            unsafe { cuda!(cuMemcpyHtoDAsync_v2(to, from, piece.len(), self.stream.raw())) }?;
        }
        Ok(())
    }

    /// Queues a copy of the next launch's table, and gives its address on the GPU.
    pub(crate) fn upload_table(&mut self, words: &[i64]) -> Result<CUdeviceptr> {
        let bytes: &[u8] = bytemuck::cast_slice(words);
        let address = match &mut self.table {
            Some(table) if table.bytes() >= bytes.len() => table.at(0),
            slot => {
                let room = bytes.len().next_power_of_two().max(1 << 20);
                slot.insert(Memory::new(&self.stream, room)?).at(0)
            }
        };
        // SAFETY: the table is large enough.
        unsafe { self.upload(address, bytes) }.map(|()| address)
    }

    fn stage(&mut self, piece: &[u8]) -> Result<*const u8> {
        if piece.len() > SEGMENT_BYTES - self.used {
            self.ends[self.segment] = Some(Event::record(&self.stream, false)?);
            let next = (self.segment + 1) % SEGMENTS;
            self.ends[next].as_ref().map_or(Ok(()), Event::wait)?;
            (self.segment, self.used) = (next, 0);
        }
        // SAFETY: the range lies in the segment, and no queued copy reads that past `used`.
        let place = unsafe {
            let place = self.ring.address.as_ptr().add(self.segment * SEGMENT_BYTES + self.used);
            place.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
            place
        };
        self.used = (self.used + piece.len()).next_multiple_of(256);
        Ok(place)
    }
}

impl Drop for Staging {
    /// Queued copies may still read the ring.
    fn drop(&mut self) {
        self.stream.release_when_idle(|| Ok(()));
    }
}
