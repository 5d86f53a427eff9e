//! The CPU driver with constraints added. A call outside them fails, where a real driver would
//! decline, so a test that passes has made none.

use std::cell::RefCell;

use opdock::{Device, KernelInfo, Runtime};
use opdock_plugin::abi::*;
use opdock_plugin::{Constraint, Properties, Table};

thread_local! {
    /// In the order of its indices. Each test has a thread, and one such device at a time.
    static KERNELS: RefCell<Vec<KernelInfo>> = const { RefCell::new(Vec::new()) };
    /// The name of a kernel, and the integers that it declares as its constraints.
    static ADDED: RefCell<(&'static str, Vec<i64>)> = const { RefCell::new(("", Vec::new())) };
}

const INNER: &OpdockPlugin = opdock_cpu_driver::DRIVER.raw();

unsafe extern "C" fn declare(
    listing: *mut OpdockCall,
    subject: OpdockSubject,
    properties: *const OpdockProperty,
    count: usize,
) {
    // SAFETY: `list_kernels` made this call, which leads to the host's, and the list is the SDK's.
    unsafe {
        let mut all = std::slice::from_raw_parts(properties, count).to_vec();
        let read =
            |all: &[_]| KernelInfo::from_properties(&Properties::from_raw(all.as_ptr(), all.len()));
        let (name, integers) = ADDED.with_borrow(Clone::clone);
        if read(&all).name == name {
            let (key, value) = (c"constraints".as_ptr(), OpdockValue::integers(&integers));
            all.push(OpdockProperty { key, value });
        }
        KERNELS.with_borrow_mut(|kernels| kernels.push(read(&all)));
        let call = (*listing).host.cast::<OpdockCall>();
        ((*(*call).services).declare)(call, subject, all.as_ptr(), all.len());
    }
}

unsafe extern "C" fn list_kernels(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus {
    KERNELS.take();
    // SAFETY: the device is the inner driver's, which only declares in this slot.
    unsafe {
        let services = OpdockServices { declare, ..*(*call).services };
        let mut listing = OpdockCall { services: &services, host: call.cast(), ..call.read() };
        INNER.list_kernels.unwrap()(device, &mut listing)
    }
}

unsafe extern "C" fn run_kernel(
    device: OpdockDevice,
    index: usize,
    operands: *const OpdockKernelOperands,
    call: *mut OpdockCall,
) -> OpdockStatus {
    // SAFETY: the host's operands are as the ABI describes them, and go on unchanged.
    unsafe {
        let is_met = |constraint: &Constraint| {
            let argument = &*(*operands).arguments.add(constraint.argument);
            argument.tag != OPDOCK_VALUE_TENSOR || {
                let tensor = &*argument.data.cast::<OpdockTensor>();
                constraint.admits(std::slice::from_raw_parts(tensor.shape, tensor.rank as usize))
            }
        };
        match KERNELS.with_borrow(|kernels| kernels[index].constraints.iter().all(is_met)) {
            true => INNER.run_kernel.unwrap()(device, index, operands, call),
            false => OPDOCK_STATUS_FAILED,
        }
    }
}

/// A runtime in strict mode, and its device whose `kernel` declares those integers.
pub(super) fn constrained(
    kernel: &'static str,
    integers: &[i64],
) -> opdock::Result<(Runtime, Device)> {
    ADDED.set((kernel, integers.to_vec()));
    let table = OpdockPlugin {
        name: c"constrained".as_ptr(),
        list_kernels: Some(list_kernels),
        run_kernel: Some(run_kernel),
        ..*INNER
    };
    let runtime = Runtime::new();
    runtime.set_strict(true);
    // SAFETY: both slots forward to a driver that keeps the contract, or fail.
    runtime.register(&unsafe { Table::from_raw(table) })?;
    runtime.device("constrained").map(|device| (runtime, device))
}
