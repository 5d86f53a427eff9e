//! Programs on a driver that declares the narrowest limits.

use std::cell::{Cell, RefCell};

use opdock::optim::AdamW;
use opdock::program::{Builder, Reduction, Type};
use opdock::{DType, Device, ProgramInfo, Runtime, Tensor};
use opdock_plugin::Table;
use opdock_plugin::abi::*;
use opdock_plugin::program::Opcode::{self, *};

use crate::support::{close, counting, device, floats, read};

const MISSING: [Opcode; 9] = [Neg, Abs, Min, Max, Ne, Le, Ceil, Trunc, Tanh];
const CPU: &OpdockPlugin = opdock_cpu_driver::DRIVER.raw();

thread_local! {
    static OVERSTEPPED: Cell<bool> = const { Cell::new(false) };
    static DECLARED: RefCell<ProgramInfo> = RefCell::default();
}

unsafe extern "C" fn describe(_: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus {
    // SAFETY: the call is live, and the properties outlive the service.
    DECLARED.with_borrow(ProgramInfo::to_properties).with_raw(|raw| unsafe {
        ((*(*call).services).declare)(call, OPDOCK_SUBJECT_PROGRAMS, raw.as_ptr(), raw.len())
    });
    OPDOCK_STATUS_OK
}

unsafe extern "C" fn prepare(
    device: OpdockDevice,
    raw: *const OpdockProgram,
    prepared: *mut OpdockPrepared,
    call: *mut OpdockCall,
) -> OpdockStatus {
    // SAFETY: the host's arguments are live, and go on to the slot that they are meant for.
    unsafe {
        let instructions =
            std::slice::from_raw_parts((*raw).instructions, (*raw).instruction_count);
        let missing =
            instructions.iter().any(|at| MISSING.iter().any(|opcode| opcode.code() == at.opcode));
        OVERSTEPPED.set(
            OVERSTEPPED.get()
                || missing
                || instructions.len() > 8
                || (*raw).input_count + (*raw).output_count > 4,
        );
        CPU.prepare_program.unwrap()(device, raw, prepared, call)
    }
}

unsafe extern "C" fn launch(
    device: OpdockDevice,
    prepared: OpdockPrepared,
    groups: *const OpdockGroup,
    count: usize,
    call: *mut OpdockCall,
) -> OpdockStatus {
    // SAFETY: the host's arguments are live, and go on to the slot that they are meant for.
    unsafe {
        OVERSTEPPED.set(
            OVERSTEPPED.get()
                || std::slice::from_raw_parts(groups, count).iter().any(|group| group.rank > 2),
        );
        CPU.launch_program.unwrap()(device, prepared, groups, count, call)
    }
}

/// The CPU driver's device in strict mode, with other declarations for its programs.
fn declaring(info: ProgramInfo) -> opdock::Result<Device> {
    DECLARED.set(info);
    let table = OpdockPlugin {
        describe_programs: Some(describe),
        prepare_program: Some(prepare),
        launch_program: Some(launch),
        ..*CPU
    };
    let runtime = Runtime::new();
    runtime.set_strict(true);
    // SAFETY: every slot is the CPU driver's, or forwards to it.
    runtime.register(&unsafe { Table::from_raw(table) })?;
    runtime.device("cpu")
}

/// Runs `compute` within the limits, and compares it with the reference.
fn agrees(compute: impl Fn(&Device) -> Tensor) {
    let opcodes: Vec<Opcode> =
        Opcode::ALL.iter().copied().filter(|opcode| !MISSING.contains(opcode)).collect();
    let info =
        ProgramInfo::new(&opcodes).reductions().max_rank(2).max_operands(4).max_instructions(8);
    let [got, expected] =
        [declaring(info).unwrap(), device("reference")].map(|device| read(&compute(&device)));
    assert!(close(&got, &expected, 1e-5) && !OVERSTEPPED.get(), "{got:?}, not {expected:?}");
}

#[test]
fn missing_instructions_are_expanded() {
    let unary = [
        Tensor::neg,
        Tensor::abs,
        Tensor::ceil,
        Tensor::trunc,
        Tensor::tanh,
        Tensor::relu,
        |x: &Tensor| x.clamp(-1, 1)?.le(0)?.ne(true),
    ];
    for operator in unary {
        agrees(|device| {
            operator(&floats(device, &[-90.0, -1.5, -1e-5, 0.0, 0.25, 2.5, 90.0])).unwrap()
        });
    }
}

#[test]
fn a_long_program_is_split() {
    agrees(|device| {
        let params = [counting(device, &[2, 3]).t().unwrap()];
        let mut optimizer = AdamW::new(&params).unwrap();
        (0..2)
            .for_each(|_| optimizer.learning_rate(0.3).step(&[params[0].cos().unwrap()]).unwrap());
        params[0].clone()
    });
    agrees(|device| {
        let (shape, program) = ([3, 5], Builder::new(device));
        let mixed = (0..6).fold(program.index(&shape).cast(Type::U32), |bits, round| {
            (bits * 0x9E37_79B9 + round) ^ bits.mul_high(0xD251_1F53)
        });
        program.reduce(Reduction::Sum, mixed >> 20, &[1], false, DType::I64).unwrap()
    });
}

#[test]
fn dimensions_beyond_the_rank_become_groups() {
    agrees(|device| {
        counting(device, &[2, 3, 4, 5]).permute(&[2, 0, 3, 1]).unwrap().contiguous().unwrap()
    });
}

#[test]
fn a_malformed_max_row_is_refused_with_its_cause() {
    let refusals = [
        (ProgramInfo::new(Opcode::ALL).reductions().max_row(0), "max_row 0, but a row has"),
        (ProgramInfo::new(Opcode::ALL).max_row(64), "max_row 64, but not reductions"),
        (ProgramInfo::new(&[Input, Add]).reductions().max_row(64), "not the opcode reduce"),
    ];
    for (info, cause) in refusals {
        let error = declaring(info).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
