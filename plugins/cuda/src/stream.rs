//! The stream of one open device, and the context that every call on it needs.

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstream, CUstream_flags};
use opdock_plugin::{Error, Result};
use parking_lot::Mutex;

use crate::status::{cuda, too_late};

/// A GPU's primary context. Other users of CUDA in the process, such as PyTorch, share it.
struct Context {
    device: CUdevice,
    raw: CUcontext,
}

impl Context {
    fn retain(device: CUdevice) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the device is the driver's, and the pointer is to a local.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        Ok(Self { device, raw })
    }

    fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.raw)) }.map(|()| Entered(PhantomData))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it is gone.
        note(unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.device)) });
    }
}

/// While this lives, the context is its thread's current one. The thread then gets back the one
/// that it had, so an application's own CUDA calls stay on the GPU that it chose.
pub(crate) struct Entered<'a>(PhantomData<(&'a Context, *const ())>);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context, and the pointer is to a temporary.
        note(unsafe { cuda!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) });
    }
}

pub(crate) struct Stream {
    raw: CUstream,
    /// A failure of queued work. CUDA tells only the first call that waits, which may be an upload.
    unreported: Mutex<Option<Error>>,
    has_pool: bool,
    context: Context,
}

// SAFETY: the driver API is thread-safe, and its handles serve any thread that enters their context.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn open(device: CUdevice, has_pool: bool) -> Result<Self> {
        let context = Context::retain(device)?;
        let entered = context.enter()?;
        let mut raw = ptr::null_mut();
        // It must neither wait for the application's default stream nor hold that up.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { cuda!(cuStreamCreate(&mut raw, flags)) }?;
        drop(entered);
        Ok(Self { raw, unreported: Mutex::default(), has_pool, context })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    /// Whether memory can be made and freed in its order.
    pub(crate) fn has_pool(&self) -> bool {
        self.has_pool
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.context.enter()
    }

    /// Waits for queued work. A failure in it is also kept for [`finish`](Self::finish).
    pub(crate) fn wait(&self) -> Result<()> {
        let _entered = self.enter()?;
        // Held throughout, so that `finish` cannot pass a failure that another thread has just met.
        let mut unreported = self.unreported.lock();
        // SAFETY: the stream is alive, and its context is current.
        unsafe { cuda!(cuStreamSynchronize(self.raw)) }.map_err(|error| {
            *unreported = Some(Error::failed(&error));
            too_late(error)
        })
    }

    /// Keeps for [`finish`](Self::finish) a failure of queued work that another call has met.
    pub(crate) fn keep_failure(&self, outcome: Result<()>) -> Result<()> {
        outcome
            .inspect_err(|error| *self.unreported.lock() = Some(Error::failed(error)))
            .map_err(too_late)
    }

    /// A failure that [`finish`](Self::finish) has yet to give.
    pub(crate) fn check_unreported(&self) -> Result<()> {
        self.unreported.lock().as_ref().map_or(Ok(()), |error| Err(Error::failed(error)))
    }

    /// Waits for queued work, and gives any failure since the last call.
    pub(crate) fn finish(&self) -> Result<()> {
        let waited = self.wait();
        let earlier = self.unreported.lock().take();
        waited.and(earlier.map_or(Ok(()), Err))
    }

    /// Gives a handle back, from a destructor. On a lost device that fails, and the handle goes
    /// with the context.
    pub(crate) fn release(&self, destroy: impl FnOnce() -> Result<()>) {
        note(self.enter().and_then(|_entered| destroy()));
    }

    /// Likewise for what CUDA does not keep for the queued work that uses it.
    pub(crate) fn release_when_idle(&self, free: impl FnOnce() -> Result<()>) {
        note(self.wait());
        self.release(free);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and `release` enters its context.
        self.release(|| unsafe { cuda!(cuStreamDestroy_v2(self.raw)) });
    }
}

fn note(cleanup: Result<()>) {
    if let Err(error) = cleanup {
        log::debug!("while cleaning up, {error}");
    }
}
