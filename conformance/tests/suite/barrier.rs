//! A driver that lists every opcode, and declines the one that ABI 1.0 lacks.

use opdock_conformance::Suite;
use opdock_plugin::Table;
use opdock_plugin::abi::*;

const CPU: OpdockPlugin = *opdock_cpu_driver::DRIVER.raw();

unsafe extern "C" fn prepare_without_barriers(
    device: OpdockDevice,
    program: *const OpdockProgram,
    prepared: *mut OpdockPrepared,
    call: *mut OpdockCall,
) -> OpdockStatus {
    // SAFETY: the host passes a valid program, and the CPU's slot gets what this one was given.
    unsafe {
        let OpdockProgram { instructions, instruction_count, .. } = *program;
        let instructions = std::slice::from_raw_parts(instructions, instruction_count);
        if instructions.iter().any(|instruction| instruction.opcode == OPDOCK_OP_BARRIER) {
            return OPDOCK_STATUS_DECLINED;
        }
        CPU.prepare_program.unwrap()(device, program, prepared, call)
    }
}

#[test]
fn declining_every_barrier_fails_no_claim() {
    let prepare_program = Some(prepare_without_barriers as _);
    let plugin = OpdockPlugin { name: c"older".as_ptr(), prepare_program, ..CPU };
    // SAFETY: it is the CPU's table, with a slot that declines before it does anything.
    let driver = unsafe { Table::from_raw(plugin) };
    let report = Suite::linked(&driver).filter("^program/f64$").unwrap().run().unwrap();
    let [claim] = &report.certificate().claims[..] else { panic!("{report}") };
    assert!(claim.holds() && claim.declined > 0, "{report}");
}
