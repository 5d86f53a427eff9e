//! A kernel that declares constraints as a driver in C does, with no SDK to enforce them.

use opdock_conformance::{Claim, Suite};
use opdock_plugin::abi::*;
use opdock_plugin::{Constraint, DType, KernelInfo, Table};

use crate::library::FLAWED;

/// The first two kernels of `FLAWED`, for rows of at most 40 elements. Beyond that `neg` is still
/// right, and `abs` is wrong. Neither declines.
unsafe extern "C" fn list_kernels(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus {
    extern "C" fn ignore(_: *mut OpdockCall, _: OpdockSubject, _: *const OpdockProperty, _: usize) {
    }
    // SAFETY: the device is the inner driver's, and the call is live. The inner driver must list its
    // kernels before it runs one, and does so to a copy of the call that nobody hears.
    unsafe {
        let services = (*call).services.read();
        let unheard = OpdockServices { declare: ignore, ..services };
        let mut copy = OpdockCall { services: &unheard, ..call.read() };
        for name in ["neg", "abs"] {
            let short = Constraint::on(0, 0).multiple_of(4).at_most(40);
            let kernel = KernelInfo::new(name, &[DType::F32]).max_rank(1).constraints(&[short]);
            kernel.to_properties().with_raw(|raw| {
                (services.declare)(call, OPDOCK_SUBJECT_KERNEL, raw.as_ptr(), raw.len())
            });
        }
        FLAWED.raw().list_kernels.unwrap()(device, &mut copy)
    }
}

#[test]
fn outside_its_constraints_a_kernel_must_decline_or_be_right() {
    // SAFETY: the one new slot keeps the contract.
    let table = unsafe {
        Table::from_raw(OpdockPlugin { list_kernels: Some(list_kernels), ..*FLAWED.raw() })
    };
    let folder = tempfile::tempdir().unwrap();
    let suite = Suite::linked(&table).in_process().failures(folder.path());
    let report = suite.filter("/f32").unwrap().run().unwrap();
    let [abs, neg]: &[Claim; 2] = report.certificate().claims[..].try_into().unwrap();
    assert!(neg.holds() && neg.passed > 50 && neg.declined == 0, "{report}");
    assert!(abs.passed > 50, "{report}");
    let fault = abs.fault.as_deref().unwrap();
    assert!(fault.contains("at most 40, so it should have declined"), "{fault}");
}
