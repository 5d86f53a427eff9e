//! Whatever program comes across the ABI, it is declined or reaches the driver well formed.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use fastrand::Rng;
use opdock_plugin::abi::{self, OpdockInput, OpdockInstruction, OpdockOutput};
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};
use opdock_plugin::{
    Context, DType, DeviceInfo, Driver, Groups, Options, ProgramInfo, Programs, Result, Table,
    Type, driver_table,
};

/// Relies on a program as a driver does. A panic in it is the status `FAILED`.
struct Trusting;

impl Driver for Trusting {
    type Buffer = ();

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(Vec::new())
    }

    fn open(_index: usize, _options: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    fn upload(&self, _buffer: &(), _offset: usize, _source: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&self, _buffer: &(), _offset: usize, _target: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

impl Programs for Trusting {
    type Prepared = ();

    fn programs(&self) -> ProgramInfo {
        ProgramInfo::new(Opcode::ALL)
    }

    fn prepare(&self, program: &Program) -> Result<()> {
        let (instructions, outputs) = (program.instructions(), program.outputs());
        for (index, own) in instructions.iter().enumerate() {
            assert!(own.operands().iter().all(|&operand| (operand as usize) < index));
            let slot = own.immediate as usize;
            assert!(match own.opcode {
                Opcode::Input => program.inputs()[slot].dtype.loads_as() == own.ty,
                Opcode::Scalar => slot < program.scalar_count() && index < program.prologue_count(),
                Opcode::Narrow => own.narrow_dtype().is_some(),
                Opcode::Reduce => own.reduction().is_some() && !program.reduces(),
                _ => true,
            });
        }
        assert!(outputs.iter().all(|own| program.type_of(own.value) == own.dtype.loads_as()));
        assert!(outputs.iter().all(|own| own.reduction.is_some() == program.reduces()));
        assert_eq!(program.dependences().len(), instructions.len());
        assert_eq!(program.to_string().lines().count(), instructions.len() + outputs.len());
        Ok(())
    }

    fn launch(&self, (): &(), _: Groups<'_, ()>, _: &Context<'_, ()>) -> Result<()> {
        Ok(())
    }
}

static TRUSTING: Table = driver_table!("trusting", Trusting: Programs);

/// A program's lists in the ABI's form.
#[derive(Debug)]
struct Lists {
    instructions: Vec<OpdockInstruction>,
    inputs: Vec<OpdockInput>,
    outputs: Vec<OpdockOutput>,
}

/// A well-typed program, grown from those random instructions that keep it so.
fn sound(rng: &mut Rng) -> Lists {
    let dtype = *rng.choice(DType::ALL).unwrap();
    let inputs = [InputKind::Uniform, InputKind::Tensor].map(|kind| Input::new(kind, dtype));
    let leaves = [(Opcode::Scalar, 0), (Opcode::Input, 0), (Opcode::Input, 1)];
    let mut instructions =
        leaves.map(|(opcode, slot)| Instruction::new(opcode, dtype.loads_as(), &[], slot)).to_vec();
    for _ in 0..30 {
        let operands = [(); 3].map(|()| rng.u32(..instructions.len() as u32));
        let ty = if rng.bool() { dtype.loads_as() } else { *rng.choice(Type::ALL).unwrap() };
        let opcode = *rng.choice(Opcode::ALL).unwrap();
        instructions.push(Instruction::new(opcode, ty, &operands, rng.u64(..12)));
        let outputs = vec![Output::new(2, dtype, None)];
        if Program::new(instructions.clone(), inputs.into(), outputs, 1).is_err() {
            instructions.pop();
        }
    }
    let raw = |own: &Instruction| OpdockInstruction {
        opcode: own.opcode.code(),
        dtype: own.ty.code(),
        operands: std::array::from_fn(|at| own.operands().get(at).copied().unwrap_or(0)),
        immediate: own.immediate,
    };
    let output =
        OpdockOutput { value: 2, dtype: dtype.code(), reduction: abi::OPDOCK_REDUCTION_NONE };
    Lists {
        instructions: instructions.iter().map(raw).collect(),
        inputs: inputs.map(|own| OpdockInput { kind: own.kind.code(), dtype: dtype.code() }).into(),
        outputs: vec![output; 2],
    }
}

fn damage(rng: &mut Rng, Lists { instructions, inputs, outputs }: &mut Lists) {
    for _ in 0..rng.usize(1..=3) {
        let word = [rng.u32(..6), rng.u32(..80), rng.u32(..), u32::MAX][rng.usize(..4)];
        let (index, side) = (rng.usize(..instructions.len()), rng.usize(..2));
        match rng.u8(..10) {
            0 => instructions[index].opcode = word,
            1 => instructions[index].dtype = word,
            2 => instructions[index].operands[rng.usize(..3)] = word,
            3 => instructions[index].immediate = u64::from(word) << (32 * side),
            4 => instructions.swap(index, side),
            5 => inputs[side].kind = word,
            6 => inputs[side].dtype = word,
            7 => outputs[side].value = word,
            8 => outputs[side].dtype = word,
            _ => outputs[side].reduction = word,
        }
    }
    match rng.u8(..12) {
        0 => instructions.truncate(rng.usize(..instructions.len())),
        1 => inputs.truncate(rng.usize(..2)),
        2 => outputs.truncate(rng.usize(..2)),
        _ => {}
    }
}

/// The status and the message of preparing it.
fn prepare(
    lists: &Lists,
    prologue_count: usize,
    scalar_count: usize,
) -> (abi::OpdockStatus, String) {
    let program = abi::OpdockProgram {
        instructions: lists.instructions.as_ptr(),
        instruction_count: lists.instructions.len(),
        prologue_count,
        inputs: lists.inputs.as_ptr(),
        input_count: lists.inputs.len(),
        outputs: lists.outputs.as_ptr(),
        output_count: lists.outputs.len(),
        scalar_count,
    };
    let call = &mut abi::OpdockCall {
        services: null(),
        host: null_mut(),
        submission: 0,
        failed_submission: 0,
        variant: 0,
        message: [0; abi::OPDOCK_MESSAGE_CAPACITY],
    };
    let (table, mut device, mut prepared) = (TRUSTING.raw(), null_mut(), null_mut());
    // SAFETY: each count is its list's length, each handle is used only between its making and its
    // release, and none of these slots reaches a service. The message ends in a zero.
    unsafe {
        assert_eq!(table.open.unwrap()(0, null(), 0, &mut device, call), abi::OPDOCK_STATUS_OK);
        let status = table.prepare_program.unwrap()(device, &program, &mut prepared, call);
        if status == abi::OPDOCK_STATUS_OK {
            table.release_program.unwrap()(device, prepared, call);
        }
        table.close.unwrap()(device, call);
        (status, CStr::from_ptr(call.message.as_ptr()).to_string_lossy().into())
    }
}

/// `OPDOCK_TEST_SEEDS` multiplies the cases.
#[test]
fn a_damaged_program_is_declined_with_a_cause_or_is_well_formed() {
    let factor = std::env::var("OPDOCK_TEST_SEEDS").map_or(1, |factor| factor.parse().unwrap());
    let (count, mut declined) = (3000 * factor, 0);
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let mut lists = sound(rng);
        assert_eq!(prepare(&lists, 2, 1), (abi::OPDOCK_STATUS_OK, String::new()), "seed {seed}");
        damage(rng, &mut lists);
        let [prologue, scalars] = [(); 2].map(|()| [0, 1, 2, 9, usize::MAX][rng.usize(..5)]);
        match prepare(&lists, prologue, scalars) {
            (abi::OPDOCK_STATUS_OK, _) => {}
            (abi::OPDOCK_STATUS_DECLINED, cause) if !cause.is_empty() => declined += 1,
            other => panic!("seed {seed}: {other:?} for {lists:?}"),
        }
    }
    assert!((count / 2..count).contains(&declined), "{declined} of {count} were declined");
}
