//! The driver API, but for modules: devices, contexts, streams, memory and events.

use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::gpu::{
    CONTEXTS, GPUS, Gpu, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, Status, Stream,
    TOTAL_MEMORY, current,
};

const NOT_INITIALIZED: u32 = 3;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const NOT_READY: u32 = 600;

const MULTIPROCESSOR_COUNT: u32 = 16;
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const COMPUTE_CAPABILITY_MINOR: u32 = 76;
const MEMORY_POOLS_SUPPORTED: u32 = 115;

const DISABLE_TIMING: u32 = 2;

static STARTED: AtomicBool = AtomicBool::new(false);

struct Event {
    is_timed: bool,
    stream: usize,
    /// When its stream came to it.
    reached: Option<Instant>,
    /// It has been asked after. The next time, the stream runs up to it, so that polling ends.
    is_polled: bool,
}

/// Runs its stream's work up to an event, and no further.
fn reach(gpu: &mut Gpu, event: usize) -> Status {
    let stream = gpu.get::<Event>(event)?.stream;
    gpu.run_until(stream, |gpu| gpu.get::<Event>(event).is_ok_and(|it| it.reached.is_some()))
}

fn on_device<T>(device: i32, act: impl FnOnce(&mut Gpu) -> Status<T>) -> Status<T> {
    if !STARTED.load(Ordering::Relaxed) {
        return Err(NOT_INITIALIZED);
    }
    act(GPUS.lock().get_mut(device as usize).ok_or(INVALID_DEVICE)?)
}

/// Queues a copy, whose addresses `on_gpu` must then lie in allocations.
///
/// # Safety
/// The other address is valid until the stream has been waited for.
unsafe fn copy(to: usize, from: usize, bytes: usize, stream: usize, on_gpu: Vec<usize>) -> Status {
    current(|gpu| {
        gpu.enqueue(stream, move |gpu| {
            on_gpu.into_iter().try_for_each(|address| gpu.check_range(address, bytes))?;
            // SAFETY: each range has been checked, or vouched for.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            Ok(())
        })
    })
}

export! {
    fn cuInit(_flags: u32) {
        if GPUS.lock().is_empty() {
            return Err(NO_DEVICE);
        }
        STARTED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(version: *mut i32) {
        *version = 1000 * crate::major_release("DRIVER");
        Ok(())
    }

    fn cuGetErrorString(_status: u32, text: *mut *const c_char) {
        *text = c"an error of the test double".as_ptr();
        Ok(())
    }

    fn cuDeviceGetCount(count: *mut i32) {
        on_device(0, |_| Ok(()))?;
        *count = GPUS.lock().len() as i32;
        Ok(())
    }

    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        on_device(ordinal, |_| Ok(ordinal)).map(|found| *device = found)
    }

    fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        let text = on_device(device, |_| Ok(format!("Test double {device}\0")))?;
        name.copy_from(text.as_ptr(), text.len().min(capacity as usize));
        Ok(())
    }

    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: i32) {
        on_device(device, |_| Ok(TOTAL_MEMORY)).map(|total| *bytes = total)
    }

    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) {
        *value = on_device(device, |gpu| match attribute {
            MULTIPROCESSOR_COUNT => Ok(4),
            COMPUTE_CAPABILITY_MAJOR => Ok(gpu.architecture / 10),
            COMPUTE_CAPABILITY_MINOR => Ok(gpu.architecture % 10),
            MEMORY_POOLS_SUPPORTED => Ok((gpu.architecture >= 80).into()),
            _ => Err(INVALID_VALUE),
        })?;
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) {
        on_device(device, |gpu| {
            gpu.retained += 1;
            *context = device as usize + 1;
            Ok(())
        })
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        on_device(device, |gpu| {
            gpu.retained = gpu.retained.checked_sub(1).ok_or(INVALID_CONTEXT)?;
            if gpu.retained == 0 {
                gpu.reset();
            }
            Ok(())
        })
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        on_device(context as i32 - 1, |_| Ok(())).or(Err(INVALID_CONTEXT))?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: *mut usize) {
        CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT).map(|popped| *context = popped)
    }

    fn cuCtxGetCurrent(context: *mut usize) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0));
        Ok(())
    }

    fn cuStreamCreate(stream: *mut usize, _flags: u32) {
        current(|gpu| Ok(gpu.add(Stream::default()))).map(|handle| *stream = handle)
    }

    fn cuStreamSynchronize(stream: usize) {
        current(|gpu| gpu.synchronize(stream))
    }

    fn cuStreamDestroy_v2(stream: usize) {
        current(|gpu| gpu.synchronize(stream).and(gpu.remove::<Stream>(stream)))
    }

    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        current(|gpu| gpu.allocate(bytes)).map(|start| *address = start)
    }

    fn cuMemFree_v2(address: usize) {
        current(|gpu| gpu.free(address))
    }

    fn cuMemAllocAsync(address: *mut usize, bytes: usize, stream: usize) {
        *address = current(|gpu| gpu.get::<Stream>(stream).map(drop).and(gpu.allocate(bytes)))?;
        Ok(())
    }

    fn cuMemFreeAsync(address: usize, stream: usize) {
        current(|gpu| gpu.enqueue(stream, move |gpu| gpu.free(address)))
    }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        (*free, *total) = (current(|gpu| Ok(gpu.free_bytes()))?, TOTAL_MEMORY);
        Ok(())
    }

    fn cuMemAllocHost_v2(address: *mut usize, bytes: usize) {
        current(|gpu| gpu.allocate(bytes)).map(|start| *address = start)
    }

    fn cuMemFreeHost(address: usize) {
        current(|gpu| gpu.free(address))
    }

    fn cuMemcpyHtoDAsync_v2(target: usize, source: usize, bytes: usize, stream: usize) {
        copy(target, source, bytes, stream, vec![target])
    }

    fn cuMemcpyDtoHAsync_v2(target: usize, source: usize, bytes: usize, stream: usize) {
        copy(target, source, bytes, stream, vec![source])
    }

    fn cuMemcpyDtoDAsync_v2(target: usize, source: usize, bytes: usize, stream: usize) {
        copy(target, source, bytes, stream, vec![target, source])
    }

    fn cuEventCreate(event: *mut usize, flags: u32) {
        let new = Event { is_timed: flags & DISABLE_TIMING == 0, stream: 0, reached: None, is_polled: false };
        current(|gpu| Ok(gpu.add(new))).map(|handle| *event = handle)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        current(|gpu| {
            let own = gpu.get::<Event>(event)?;
            (own.stream, own.reached) = (stream, None);
            gpu.enqueue(stream, move |gpu| {
                // An event may be destroyed while it is queued.
                let _ = gpu.get::<Event>(event).map(|event| event.reached = Some(Instant::now()));
                Ok(())
            })
        })
    }

    fn cuEventQuery(event: usize) {
        current(|gpu| {
            let own = gpu.get::<Event>(event)?;
            let may_run = std::mem::replace(&mut own.is_polled, true) || own.reached.is_some();
            if may_run { reach(gpu, event) } else { Err(NOT_READY) }
        })
    }

    fn cuEventSynchronize(event: usize) {
        current(|gpu| reach(gpu, event))
    }

    fn cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        let moment = |event| current(|gpu| match gpu.get::<Event>(event)? {
            Event { is_timed: false, .. } => Err(INVALID_HANDLE),
            Event { reached, .. } => reached.ok_or(NOT_READY),
        });
        *milliseconds = (moment(end)? - moment(start)?).as_secs_f32() * 1e3;
        Ok(())
    }

    fn cuEventDestroy_v2(event: usize) {
        current(|gpu| gpu.remove::<Event>(event))
    }
}
