//! The C slots of a Rust driver.
//!
//! Each slot's safety contract is the ABI's: the host passes live pointers, and only handles that
//! this driver made and that it has not given back. A device handle is a `Box<Opened<D>>`, a
//! buffer a `Box<D::Buffer>`, a prepared program a `Box<Prepared<D>>`, an event a `Box<D::Event>`
//! and a pinned block a `Box<Arc<PinnedBlock>>`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use opdock_abi::{
    self as abi, OpdockBuffer, OpdockCall, OpdockDevice, OpdockEvent, OpdockPinned, OpdockPrepared,
    OpdockStatus,
};

use crate::group::Counts;
use crate::program::Program;
use crate::value::slice;
use crate::{
    Context, DeviceCopy, Driver, Error, Events, FreeMemory, Groups, Kernel, KernelCall, Kernels,
    List, Operators, Options, PinnedBlock, PinnedMemory, PinnedRange, Programs, Properties, Result,
    Synchronize, Timing,
};

struct Opened<D: Driver> {
    driver: D,
    kernels: OnceLock<Vec<Kernel<D>>>,
}

struct Prepared<D: Programs> {
    prepared: D::Prepared,
    counts: Counts,
}

/// Runs a slot's body, and turns its error or panic into a status and a message.
///
/// # Safety
/// `call` is live.
#[inline]
unsafe fn answer(call: *mut OpdockCall, body: impl FnOnce() -> Result<()>) -> OpdockStatus {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return abi::OPDOCK_STATUS_OK,
        Ok(Err(error)) => error,
        Err(panic) => {
            let owned = panic.downcast_ref::<String>().map(String::as_str);
            let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
            Error::failed(format_args!("the driver panicked: {}", text.unwrap_or("no message")))
        }
    };
    // SAFETY: the caller's promise; the body, which may have used the call, has returned.
    report(unsafe { &mut *call }, &error)
}

#[cold]
fn report(call: &mut OpdockCall, error: &Error) -> OpdockStatus {
    let message = error.to_string();
    let fitting = &message[..message.floor_char_boundary(abi::OPDOCK_MESSAGE_CAPACITY - 1)];
    for (to, byte) in call.message.iter_mut().zip(fitting.bytes().chain([0])) {
        *to = byte as _;
    }
    call.failed_submission = error.submission;
    error.status
}

/// # Safety
/// `call` is live, and on this thread.
unsafe fn declare(call: *mut OpdockCall, subject: abi::OpdockSubject, properties: &Properties) {
    // SAFETY: the caller's promise; the list outlives the service's call.
    properties.with_raw(|raw| unsafe {
        ((*(*call).services).declare)(call, subject, raw.as_ptr(), raw.len())
    });
}

/// # Safety
/// `device` is an open device of `D`, for all of `'a`.
#[inline]
unsafe fn opened<'a, D: Driver>(device: OpdockDevice) -> &'a Opened<D> {
    // SAFETY: the caller's promise.
    unsafe { &*device.cast() }
}

/// Defines slots whose bodies rely on the module's contract, and on nothing else.
macro_rules! slots {
    ($(fn $name:ident<$d:ident: $bound:ident>($($argument:ident: $type:ty),*; $call:ident) $body:block)*) => {$(
        pub(crate) unsafe extern "C" fn $name<$d: $bound>(
            $($argument: $type,)*
            $call: *mut OpdockCall,
        ) -> OpdockStatus {
            // SAFETY: the host keeps the ABI's contract, as the module's docs state it.
            unsafe { answer($call, || $body) }
        }
    )*};
}

slots! {
    fn list_devices<D: Driver>(; call) {
        for device in D::devices()? {
            declare(call, abi::OPDOCK_SUBJECT_DEVICE, &device.to_properties());
        }
        Ok(())
    }

    fn open<D: Driver>(
        index: u32, options: *const abi::OpdockProperty, count: usize, device: *mut OpdockDevice;
        call
    ) {
        let options = Options::from_properties(&Properties::from_raw(options, count));
        let opened = Opened { driver: D::open(index as usize, &options)?, kernels: OnceLock::new() };
        *device = Box::into_raw(Box::new(opened)).cast();
        Ok(())
    }

    fn close<D: Driver>(device: OpdockDevice; call) {
        drop(Box::from_raw(device.cast::<Opened<D>>()));
        Ok(())
    }

    fn allocate<D: Driver>(device: OpdockDevice, bytes: u64, buffer: *mut OpdockBuffer; call) {
        let bytes = usize::try_from(bytes).map_err(Error::out_of_memory)?;
        *buffer = Box::into_raw(Box::new(opened::<D>(device).driver.allocate(bytes)?)).cast();
        Ok(())
    }

    fn free<D: Driver>(device: OpdockDevice, buffer: OpdockBuffer; call) {
        opened::<D>(device).driver.free(*Box::from_raw(buffer.cast()));
        Ok(())
    }

    fn upload<D: Driver>(
        device: OpdockDevice, buffer: OpdockBuffer, offset: u64, source: *const u8, bytes: usize;
        call
    ) {
        opened::<D>(device).driver.upload(&*buffer.cast(), offset as usize, slice(source, bytes))
    }

    fn download<D: Driver>(
        device: OpdockDevice, buffer: OpdockBuffer, offset: u64, target: *mut u8, bytes: usize;
        call
    ) {
        let target = std::slice::from_raw_parts_mut(target, bytes);
        opened::<D>(device).driver.download(&*buffer.cast(), offset as usize, target)
    }

    fn synchronize<D: Synchronize>(device: OpdockDevice; call) {
        opened::<D>(device).driver.synchronize()
    }

    fn copy<D: DeviceCopy>(
        device: OpdockDevice, target: OpdockBuffer, target_offset: u64,
        source: OpdockBuffer, source_offset: u64, bytes: u64;
        call
    ) {
        let target = (&*target.cast(), target_offset as usize);
        let source = (&*source.cast(), source_offset as usize);
        opened::<D>(device).driver.copy(target, source, bytes as usize, &Context::new(call))
    }

    fn busy_time<D: Timing>(device: OpdockDevice, nanoseconds: *mut u64; call) {
        *nanoseconds = opened::<D>(device).driver.busy_time()?.as_nanos().try_into()?;
        Ok(())
    }

    fn list_kernels<D: Kernels>(device: OpdockDevice; call) {
        let Opened { driver, kernels } = opened::<D>(device);
        for kernel in kernels.get_or_init(|| driver.kernels()) {
            declare(call, abi::OPDOCK_SUBJECT_KERNEL, &kernel.info.to_properties());
        }
        Ok(())
    }

    fn run_kernel<D: Kernels>(
        device: OpdockDevice, index: usize, operands: *const abi::OpdockKernelOperands;
        call
    ) {
        let (Opened { driver, kernels }, operands) = (opened::<D>(device), &*operands);
        let kernel = kernels.get().and_then(|kernels| kernels.get(index));
        let kernel = kernel.ok_or_else(|| Error::declined(format!("no kernel {index}")))?;
        let arguments = List::new(slice(operands.arguments, operands.argument_count));
        let outputs = List::new(slice(operands.outputs, operands.output_count));
        kernel.run(driver, &KernelCall { arguments, outputs, context: Context::new(call) })
    }

    fn describe_programs<D: Programs>(device: OpdockDevice; call) {
        let info = opened::<D>(device).driver.programs();
        declare(call, abi::OPDOCK_SUBJECT_PROGRAMS, &info.to_properties());
        Ok(())
    }

    fn prepare_program<D: Programs>(
        device: OpdockDevice, program: *const abi::OpdockProgram, handle: *mut OpdockPrepared;
        call
    ) {
        let program = Program::from_raw(&*program)?;
        let counts = Counts {
            inputs: program.inputs().len(),
            outputs: program.outputs().len(),
            scalars: program.scalar_count(),
        };
        let prepared = opened::<D>(device).driver.prepare(&program)?;
        *handle = Box::into_raw(Box::new(Prepared::<D> { prepared, counts })).cast();
        Ok(())
    }

    fn launch_program<D: Programs>(
        device: OpdockDevice, handle: OpdockPrepared, groups: *const abi::OpdockGroup, count: usize;
        call
    ) {
        let Prepared { prepared, counts } = &*handle.cast::<Prepared<D>>();
        let groups = Groups::new(slice(groups, count), *counts);
        opened::<D>(device).driver.launch(prepared, groups, &Context::new(call))
    }

    fn release_program<D: Programs>(_device: OpdockDevice, handle: OpdockPrepared; call) {
        drop(Box::from_raw(handle.cast::<Prepared<D>>()));
        Ok(())
    }

    fn list_operators<D: Operators>(; call) {
        for operator in D::OPERATORS {
            declare(call, abi::OPDOCK_SUBJECT_OPERATOR, &operator.to_properties());
        }
        Ok(())
    }

    fn infer_outputs<D: Operators>(
        index: usize, arguments: *const abi::OpdockValue, count: usize;
        call
    ) {
        let operator = D::OPERATORS.get(index);
        let operator = operator.ok_or_else(|| Error::declined(format!("no operator {index}")))?;
        for output in (operator.rule)(&List::new(slice(arguments, count)))? {
            declare(call, abi::OPDOCK_SUBJECT_OUTPUT, &output.to_properties());
        }
        Ok(())
    }

    fn free_memory<D: FreeMemory>(device: OpdockDevice, bytes: *mut u64; call) {
        *bytes = opened::<D>(device).driver.free_memory()? as u64;
        Ok(())
    }

    fn record_event<D: Events>(device: OpdockDevice, timed: u32, event: *mut OpdockEvent; call) {
        *event = Box::into_raw(Box::new(opened::<D>(device).driver.record(timed != 0)?)).cast();
        Ok(())
    }

    fn query_event<D: Events>(device: OpdockDevice, event: OpdockEvent, complete: *mut u32; call) {
        *complete = opened::<D>(device).driver.query(&*event.cast())?.into();
        Ok(())
    }

    fn wait_event<D: Events>(device: OpdockDevice, event: OpdockEvent; call) {
        opened::<D>(device).driver.wait(&*event.cast())
    }

    fn elapsed_time<D: Events>(
        device: OpdockDevice, start: OpdockEvent, end: OpdockEvent, nanoseconds: *mut u64;
        call
    ) {
        let elapsed = opened::<D>(device).driver.elapsed(&*start.cast(), &*end.cast())?;
        *nanoseconds = elapsed.as_nanos().try_into()?;
        Ok(())
    }

    fn release_event<D: Events>(_device: OpdockDevice, event: OpdockEvent; call) {
        drop(Box::from_raw(event.cast::<D::Event>()));
        Ok(())
    }

    fn allocate_pinned<D: PinnedMemory>(
        device: OpdockDevice, bytes: usize, pinned: *mut OpdockPinned, address: *mut *mut u8;
        call
    ) {
        let block = opened::<D>(device).driver.allocate_pinned(bytes)?;
        *address = block.checked_address(bytes)?;
        *pinned = Box::into_raw(Box::new(Arc::new(block))).cast();
        Ok(())
    }

    fn upload_pinned<D: PinnedMemory>(
        device: OpdockDevice, target: OpdockBuffer, target_offset: u64,
        source: OpdockPinned, source_offset: usize, bytes: usize;
        call
    ) {
        let target = (&*target.cast(), target_offset as usize);
        let source = PinnedRange::new(&*source.cast(), source_offset, bytes)?;
        opened::<D>(device).driver.upload_pinned(target, source, &Context::new(call))
    }

    fn download_pinned<D: PinnedMemory>(
        device: OpdockDevice, target: OpdockPinned, target_offset: usize,
        source: OpdockBuffer, source_offset: u64, bytes: usize;
        call
    ) {
        let target = PinnedRange::new(&*target.cast(), target_offset, bytes)?;
        let source = (&*source.cast(), source_offset as usize);
        opened::<D>(device).driver.download_pinned(target, source, &Context::new(call))
    }
}

/// The one slot that is the same for every driver.
pub(crate) unsafe extern "C" fn free_pinned(
    _device: OpdockDevice,
    pinned: OpdockPinned,
    call: *mut OpdockCall,
) -> OpdockStatus {
    // SAFETY: the host keeps the ABI's contract, as the module's docs state it.
    unsafe {
        answer(call, || {
            drop(Box::from_raw(pinned.cast::<Arc<PinnedBlock>>()));
            Ok(())
        })
    }
}
