//! A device's in-order queue: every slot that reads or writes its buffers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use opdock_base::{Attempt, Decline, Error, Result, Stop};
use opdock_plugin::abi::{self, OpdockCall, OpdockStatus};
use opdock_plugin::program::Program;

use crate::arguments::{Encoder, KernelOperands};
use crate::buffer::{Buffer, Strided, raw_buffer};
use crate::event::Event;
use crate::groups::{self, Group};
use crate::handle::Handle;
use crate::pinned::Pinned;
use crate::services::{Allocator, Exchange, Record, Refusal, call_slot};

/// The right to give a device work. A failure of the driver names the slot, as in `upload`.
pub struct Stream {
    handle: Arc<Handle>,
    record: Record,
    submissions: u64,
    timed_events: u64,
}

/// A program that a driver has made ready to launch. It is released some time after this is dropped.
pub struct Prepared {
    raw: abi::OpdockPrepared,
    handle: Arc<Handle>,
}

// SAFETY: the handle is opaque to the host, and the ABI ties it to no thread.
unsafe impl Send for Prepared {}
// SAFETY: as above.
unsafe impl Sync for Prepared {}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.handle.retired.lock().push(self.raw);
    }
}

/// Queued work that failed after its call had returned.
pub struct LateFailure {
    /// Its [number](Stream::submissions), if the driver can tell which work it was.
    pub submission: Option<u64>,
    /// The driver's words.
    pub message: String,
}

impl Stream {
    pub(crate) fn new(handle: Arc<Handle>) -> Self {
        Self { handle, record: Record::default(), submissions: 0, timed_events: 0 }
    }

    /// The number of the latest call that writes. They are numbered from 1.
    pub fn submissions(&self) -> u64 {
        self.submissions
    }

    /// Writes bytes to a buffer, from that offset.
    pub fn upload(&mut self, target: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (source, length) = (bytes.as_ptr(), bytes.len());
        let target = target.checked(&*self.handle, offset + length);
        // SAFETY: the range lies within a live buffer of this device.
        let done = self.submit("upload", 0, None, |device, call| unsafe {
            call_slot!(
                device.table,
                upload(device.raw, target, offset as u64, source, length, call)
            )
        });
        self.required("upload", done)
    }

    /// Reads bytes of a buffer, from that offset, after all earlier work.
    pub fn download(&mut self, source: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (target, length) = (bytes.as_mut_ptr(), bytes.len());
        let (source, offset) = (source.checked(&*self.handle, offset + length), offset as u64);
        // SAFETY: the range lies within a live buffer of this device.
        let done = self.ask("download", |device, call| unsafe {
            call_slot!(device.table, download(device.raw, source, offset, target, length, call))
        });
        self.required("download", done)
    }

    /// Queues a copy of a range of a pinned block to a buffer, from that offset.
    pub fn upload_pinned(
        &mut self,
        (target, offset): (&Buffer, usize),
        source: &mut Pinned,
        range: Range<usize>,
    ) -> Result<()> {
        let (block, from, bytes) = (source.checked(&self.handle, &range), range.start, range.len());
        let (target, to) = (target.checked(&*self.handle, offset + bytes), offset as u64);
        // SAFETY: both ranges are live and this device's, and the block stays so until the copy ends.
        self.copy_pinned("upload_pinned", source, |device, call| unsafe {
            call_slot!(
                device.table,
                upload_pinned(device.raw, target, to, block, from, bytes, call)
            )
        })
    }

    /// Queues a copy to a range of a pinned block from a buffer, from that offset.
    pub fn download_pinned(
        &mut self,
        target: &mut Pinned,
        range: Range<usize>,
        (source, offset): (&Buffer, usize),
    ) -> Result<()> {
        let (block, to, bytes) = (target.checked(&self.handle, &range), range.start, range.len());
        let (source, from) = (source.checked(&*self.handle, offset + bytes), offset as u64);
        // SAFETY: both ranges are live and this device's, and the block stays so until the copy ends.
        self.copy_pinned("download_pinned", target, |device, call| unsafe {
            call_slot!(
                device.table,
                download_pinned(device.raw, block, to, source, from, bytes, call)
            )
        })
    }

    /// Runs a slot that queues a copy, and keeps its block from the host until that has ended.
    fn copy_pinned(
        &mut self,
        name: &'static str,
        block: &mut Pinned,
        slot: impl FnOnce(&Handle, *mut OpdockCall) -> OpdockStatus,
    ) -> Result<()> {
        let done = self.submit(name, 0, None, slot);
        let done = self.required(name, done);
        // Any other failure may have left part of the copy queued.
        if matches!(done, Err(Error::OutOfMemory { .. })) {
            return done;
        }
        let fence = self.record_event(false);
        let fence = self.required("record_event", fence).map_err(|error| match error {
            // Running out of memory would promise that nothing was written.
            Error::OutOfMemory { message, .. } => Error::driver(&self.handle.name, name, message),
            other => other,
        });
        block.fence = Some(fence);
        done.and(block.fence().map(drop))
    }

    /// An event after all the work so far. With `timed` it notes when the device reaches it.
    pub fn record_event(&mut self, timed: bool) -> Attempt<Event> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the device is open, and this is its one stream.
        self.ask("record_event", |device, call| unsafe {
            call_slot!(device.table, record_event(device.raw, timed.into(), &mut raw, call))
        })?;
        self.timed_events += u64::from(timed);
        // SAFETY: the driver has just made it.
        Ok(unsafe { Event::new(raw, self.handle.clone(), timed.then_some(self.timed_events)) })
    }

    /// Copies between two ranges that do not overlap, each given as a buffer and an offset.
    pub fn copy(
        &mut self,
        (target, to): (&Buffer, usize),
        (source, from): (&Buffer, usize),
        bytes: usize,
    ) -> Attempt {
        let target = target.checked(&*self.handle, to + bytes);
        let source = source.checked(&*self.handle, from + bytes);
        let [to, from, bytes] = [to, from, bytes].map(|count| count as u64);
        // SAFETY: both ranges lie within live buffers of this device.
        self.submit("copy", 0, None, |device, call| unsafe {
            call_slot!(device.table, copy(device.raw, target, to, source, from, bytes, call))
        })
    }

    /// Runs one variant of the driver's kernel with that index.
    pub fn run_kernel<T: Strided>(
        &mut self,
        (index, variant): (usize, u32),
        operands: &KernelOperands<'_, T>,
        allocator: &mut dyn Allocator,
    ) -> Attempt {
        let owner = self.handle.clone();
        let mut encoder = Encoder::new(|view: &T| raw_buffer(view, &*owner));
        let arguments = encoder.values(&operands.arguments);
        let outputs = encoder.values(&operands.outputs);
        let raw = abi::OpdockKernelOperands {
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
        };
        // SAFETY: the encoder and the operands own all that `raw` points to, and each tensor lies
        // within a live buffer of this device.
        self.submit("run_kernel", variant, Some(allocator), |device, call| unsafe {
            call_slot!(device.table, run_kernel(device.raw, index, &raw, call))
        })
    }

    /// Makes a program ready to launch.
    pub fn prepare(&mut self, program: &Program) -> Attempt<Prepared> {
        self.release_programs();
        let mut raw = std::ptr::null_mut();
        program.with_raw(|program| {
            // SAFETY: the program is live and well-typed.
            self.ask("prepare_program", |device, call| unsafe {
                call_slot!(device.table, prepare_program(device.raw, program, &mut raw, call))
            })
        })?;
        Ok(Prepared { raw, handle: self.handle.clone() })
    }

    /// Releases the programs that have been dropped.
    pub fn release_programs(&mut self) {
        // SAFETY: every other slot that must run alone needs this stream.
        unsafe { self.handle.release_retired() };
    }

    /// Launches one variant of `program`, which was `prepared`, over groups of at most `max_rank`.
    #[inline]
    pub fn launch<T: Strided>(
        &mut self,
        (program, prepared, variant): (&Program, &Prepared, u32),
        groups: &[Group<'_, T>],
        max_rank: usize,
        allocator: &mut dyn Allocator,
    ) -> Attempt {
        assert!(Arc::ptr_eq(&prepared.handle, &self.handle), "a program runs on its own device");
        groups::with_raw(program, groups, max_rank, &prepared.handle, |raw| {
            let (prepared, groups, count) = (prepared.raw, raw.as_ptr(), raw.len());
            // SAFETY: the program is live, and each operand lies within a buffer of this device.
            self.submit("launch_program", variant, Some(allocator), |device, call| unsafe {
                call_slot!(device.table, launch_program(device.raw, prepared, groups, count, call))
            })
        })
    }

    /// Waits for queued work, and gives one failure in it that the driver has not yet reported.
    pub fn synchronize(&mut self) -> Result<Option<LateFailure>> {
        self.handle.check_alive()?;
        let Some(slot) = self.handle.table.synchronize else { return Ok(None) };
        (self.record.0.submission, self.record.0.variant) = (0, 0);
        // SAFETY: the device is open, and this is its one stream.
        let waited = self
            .record
            .call(&mut Exchange::default(), |call| unsafe { slot(self.handle.raw, call) });
        match waited {
            Ok(()) => Ok(None),
            Err(refusal) if refusal.status == abi::OPDOCK_STATUS_DEVICE_LOST => {
                Err(self.handle.error("synchronize", refusal))
            }
            Err(Refusal { status, message }) => {
                let named = status == abi::OPDOCK_STATUS_DEFERRED_FAILURE;
                let submission =
                    Some(self.record.0.failed_submission).filter(|&it| named && it > 0);
                Ok(Some(LateFailure { submission, message }))
            }
        }
    }

    /// The time that the device has spent on kernels and programs, if the driver keeps it.
    pub fn busy_time(&mut self) -> Result<Option<Duration>> {
        let mut nanoseconds = 0;
        // SAFETY: the device is open, and this is its one stream.
        let read = self.ask("busy_time", |device, call| unsafe {
            call_slot!(device.table, busy_time(device.raw, &mut nanoseconds, call))
        });
        Ok(opdock_base::or_declined(read)?.ok().map(|()| Duration::from_nanos(nanoseconds)))
    }

    /// Runs a slot that writes no buffer.
    fn ask(
        &mut self,
        name: &'static str,
        slot: impl FnOnce(&Handle, *mut OpdockCall) -> OpdockStatus,
    ) -> Attempt {
        (self.record.0.submission, self.record.0.variant) = (0, 0);
        self.call(name, None, slot)
    }

    /// Runs a slot that writes, under the next number.
    #[inline]
    fn submit(
        &mut self,
        name: &'static str,
        variant: u32,
        allocator: Option<&mut dyn Allocator>,
        slot: impl FnOnce(&Handle, *mut OpdockCall) -> OpdockStatus,
    ) -> Attempt {
        self.submissions += 1;
        (self.record.0.submission, self.record.0.variant) = (self.submissions, variant);
        self.call(name, allocator, slot)
    }

    #[inline]
    fn call(
        &mut self,
        name: &'static str,
        allocator: Option<&mut dyn Allocator>,
        slot: impl FnOnce(&Handle, *mut OpdockCall) -> OpdockStatus,
    ) -> Attempt {
        self.handle.check_alive()?;
        let mut exchange = Exchange::new(allocator.map(|allocator| allocator as _));
        let done = self.record.call(&mut exchange, |call| slot(&self.handle, call));
        done.map_err(|refusal| self.stop(name, refusal, exchange.failure()))
    }

    #[cold]
    fn stop(&self, name: &'static str, refusal: Refusal, service: Option<Error>) -> Stop {
        match (refusal.status, service) {
            (abi::OPDOCK_STATUS_DECLINED, _) => Decline::Driver(refusal.message.into()).into(),
            // The allocator's own error has the size that was asked for.
            (abi::OPDOCK_STATUS_OUT_OF_MEMORY, Some(error)) => error.into(),
            _ => self.handle.error(name, refusal).into(),
        }
    }

    /// For the slots that have no other route, and so may not decline.
    fn required<T>(&self, name: &'static str, done: Attempt<T>) -> Result<T> {
        let refused =
            |decline: Decline| Error::driver(&self.handle.name, name, decline.to_string());
        opdock_base::or_declined(done)?.map_err(refused)
    }
}
