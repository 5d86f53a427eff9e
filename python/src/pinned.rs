//! The pinned buffers that PyTorch holds, by their addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use opdock::PinnedBuffer;
use parking_lot::Mutex;

use crate::error::{Status, raise, reported};
use crate::interface::Out;
use crate::runtime;

type Shared = Arc<Mutex<PinnedBuffer>>;

/// Each with its size.
static BUFFERS: Mutex<BTreeMap<usize, (Shared, usize)>> = Mutex::new(BTreeMap::new());

pub(crate) extern "C" fn pin(index: i32, bytes: usize, address: Out<'_, usize>) -> Status {
    reported(|| {
        // Even an empty one needs an address of its own.
        let (device, bytes) = (runtime::device(index)?, bytes.max(1));
        let mut buffer = PinnedBuffer::new(device, bytes).map_err(raise)?;
        let start = buffer.as_mut_slice::<u8>().map_err(raise)?.as_mut_ptr().expose_provenance();
        BUFFERS.lock().insert(*address.write(start), (Arc::new(buffer.into()), bytes));
        Ok(())
    })
}

pub(crate) extern "C" fn unpin(address: usize) {
    if !runtime::is_forked() {
        // Freeing it may wait for a driver, which must not hold up other look-ups.
        let _buffer = BUFFERS.lock().remove(&address);
    }
}

pub(crate) extern "C" fn is_pinned(address: usize) -> bool {
    containing(address).is_some()
}

/// The buffer that an address lies in, and the offset there.
pub(crate) fn containing(address: usize) -> Option<(Shared, usize)> {
    // A thread of the parent may have held the lock.
    let buffers = (!runtime::is_forked()).then(|| BUFFERS.lock())?;
    let (start, (buffer, bytes)) = buffers.range(..=address).next_back()?;
    (address - start < *bytes).then(|| (buffer.clone(), address - start))
}
