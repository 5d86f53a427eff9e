//! Markers in the queue, and buffers that stay mapped into the host's memory.

use std::ptr::{self, NonNull};
use std::time::Duration;

use ocl::core::{self, CommandQueue, Event, MapFlags, Mem, MemFlags, MemMap, ProfilingInfo};
use ocl::ffi;
use opdock_gpu::Asynchronous;
use opdock_plugin::abi::OPDOCK_PINNED_ALIGNMENT;
use opdock_plugin::{Error, PinnedBlock, PinnedRange, Result};

use crate::backend::{Command, NO_EVENT, NO_WAIT, OpenCl, has_ended, time};
use crate::status::{after_queueing, convert};

/// Drivers lock the pages of a buffer that they allocate on the host, and copy from those directly.
struct Mapped {
    map: MemMap<u8>,
    buffer: Mem,
    queue: CommandQueue,
}

// SAFETY: nothing can be done with it but to drop it.
unsafe impl Sync for Mapped {}

impl Drop for Mapped {
    fn drop(&mut self) {
        let Self { map, buffer, queue } = self;
        let unmapped = core::enqueue_unmap_mem_object(queue, &*buffer, map, NO_WAIT, NO_EVENT);
        if let Err(error) = unmapped.and_then(|()| core::finish(queue)) {
            log::debug!("while freeing pinned memory, {}", convert(error));
        }
    }
}

impl OpenCl {
    /// Runs what queues one command and fills its event. `ocl`'s own copies take slices, which the
    /// host's memory may not become before the copy's turn.
    fn enqueue(&self, name: &str, call: impl FnOnce(*mut ffi::cl_event) -> i32) -> Result<Command> {
        let mut raw = ptr::null_mut();
        match call(&mut raw) {
            // SAFETY: the call has made this event, whose one reference is now ours.
            ffi::CL_SUCCESS => self.submit(unsafe { Event::from_raw_create_ptr(raw) }, None),
            status => Err(Error::failed(format_args!("{name} gave the status {status}"))),
        }
    }
}

impl Asynchronous for OpenCl {
    type Event = Event;

    fn record(&self, _timed: bool) -> Result<Event> {
        let mut event = Event::null();
        core::enqueue_marker_with_wait_list(&self.queue, NO_WAIT, Some(&mut event), None)
            .map_err(convert)?;
        core::flush(&self.queue).map_err(after_queueing).map(|()| event)
    }

    fn query(&self, event: &Event) -> Result<bool> {
        Ok(has_ended(event))
    }

    fn wait(&self, event: &Event) -> Result<()> {
        core::wait_for_event(event).map_err(after_queueing)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let (start, end) = (time(start, ProfilingInfo::End)?, time(end, ProfilingInfo::End)?);
        Ok(Duration::from_nanos(end.saturating_sub(start)))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock> {
        let (room, queue) =
            (bytes.saturating_add(OPDOCK_PINNED_ALIGNMENT), self.mapping_queue.clone());
        let (flags, access) = (MemFlags::ALLOC_HOST_PTR, MapFlags::READ | MapFlags::WRITE);
        // SAFETY: no host memory is lent to the buffer. The map lasts until `Mapped` is dropped, and
        // has room for the block after its first aligned byte.
        unsafe {
            let buffer =
                core::create_buffer::<_, u8>(&self.context, flags, room, None).map_err(convert)?;
            let map = core::enqueue_map_buffer::<u8, _, _, _>(
                &queue, &buffer, true, access, 0, room, NO_WAIT, NO_EVENT,
            );
            let mut mapped = Mapped { map: map.map_err(convert)?, buffer, queue };
            let start = mapped.map.as_mut_ptr();
            let address = NonNull::new(start.add(start.align_offset(OPDOCK_PINNED_ALIGNMENT)));
            let address = address.ok_or_else(|| Error::failed("OpenCL mapped nothing"))?;
            Ok(PinnedBlock::from_raw(address, bytes, mapped))
        }
    }

    fn upload_pinned(
        &self,
        (target, offset): (&Mem, usize),
        source: PinnedRange,
    ) -> Result<Command> {
        let (queue, target, from) = (self.queue.as_ptr(), target.as_ptr(), source.as_ptr().cast());
        // SAFETY: both ranges have been checked, and the host keeps its own until the copy has run.
        self.enqueue("clEnqueueWriteBuffer", |event| unsafe {
            ffi::clEnqueueWriteBuffer(
                queue,
                target,
                0,
                offset,
                source.bytes(),
                from,
                0,
                ptr::null(),
                event,
            )
        })
    }

    fn download_pinned(
        &self,
        target: PinnedRange,
        (source, offset): (&Mem, usize),
    ) -> Result<Command> {
        let (queue, source, to) = (self.queue.as_ptr(), source.as_ptr(), target.as_ptr().cast());
        // SAFETY: both ranges have been checked, and the host keeps its own until the copy has run.
        self.enqueue("clEnqueueReadBuffer", |event| unsafe {
            ffi::clEnqueueReadBuffer(
                queue,
                source,
                0,
                offset,
                target.bytes(),
                to,
                0,
                ptr::null(),
                event,
            )
        })
    }
}
