//! The programs that a driver is given. Drivers compile each one, so there are few, and each is
//! launched in many ways.

use fastrand::Rng;
use opdock_plugin::program::InputKind::{self, Position, Tensor, Uniform};
use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{DType, Reduction, Type};

use super::Effort;
use super::contraction::{self, Promise};
use super::data::{Palette, pick};
use super::sketch::Sketch;
use crate::description::Limits;

/// The most outputs of a program that tests instructions side by side.
const PACKED: usize = 8;

pub(super) fn all(limits: &Limits, seed: u64, thorough: bool) -> Vec<(Program, Effort)> {
    let mut programs = Vec::new();
    let mut add = |new: Vec<Program>, sweep, slow, long| {
        for program in new {
            let operands = program.inputs().len() + program.outputs().len();
            let operands = if slow { operands.min(4) } else { 0 };
            programs.push((
                program,
                Effort {
                    sweep,
                    operands,
                    slow,
                    huge: long && thorough,
                    tiled: long,
                    longest_row: None,
                    large: false,
                },
            ));
        }
    };
    for (index, &dtype) in limits.declared.dtypes.iter().enumerate() {
        add(copy(limits, dtype), 26, true, index == 0);
        add(update(limits, dtype), 39, true, false);
        add(reductions(limits, dtype, &[Reduction::Sum]), 26, true, false);
        add(reductions(limits, dtype, Reduction::ALL), 39, thorough, false);
        add(fill(limits, dtype), 13, false, false);
        add(conversions(limits, dtype), 7, false, false);
    }
    let random = &mut Rng::with_seed(seed);
    for &ty in &limits.types {
        add(instructions(limits, ty, Tensor).packed(PACKED), 13, false, false);
        add(
            instructions(limits, ty, Uniform).packed(if thorough { PACKED } else { 32 }),
            2,
            false,
            false,
        );
        add(literals(limits, ty, random), 4, false, false);
    }
    add(positions(limits), 26, false, false);
    let sizes =
        (0..if thorough { 200 } else { 36 }).map(|turn: usize| (1 + turn % 4, 3 + turn % 18));
    let plain = sizes.clone().chain([(3, 150), (14, 40)]).map(|size| (size, Extras::default()));
    let has_barrier = limits.opcodes.contains(&Opcode::Barrier);
    let with_barriers = sizes
        .step_by(5)
        .filter(|_| has_barrier)
        .map(|size| (size, Extras { barriers: true, rows: false }));
    for ((operands, length), extras) in plain.chain(with_barriers) {
        // The largest two shrink until they fit, so that they end near the driver's limits.
        let attempt = |turn: usize| {
            arbitrary(
                limits,
                random,
                (operands * (200 - turn)).div_ceil(200),
                (length * (200 - turn)).div_ceil(200),
                extras,
            )
        };
        add((0..200).find_map(attempt).into_iter().collect(), 7, false, false);
    }
    for promise in Promise::all(limits) {
        for &ty in limits.types.iter().filter(|ty| ty.is_float()) {
            for (kind, sweep) in [(Tensor, 13), (Uniform, 2)] {
                let additions = contraction::additions(limits, ty, kind, promise);
                add(additions.packed(PACKED), sweep, false, false);
            }
            add(contraction::sum(limits, ty, promise).into_iter().collect(), 39, false, false);
        }
    }
    programs
}

/// Whether an opcode is tested side by side with the others. Barriers and reductions have
/// programs of their own, so that a driver which lacks them loses no other case.
fn is_common(opcode: Opcode) -> bool {
    opcode.arity() > 0 && !matches!(opcode, Opcode::Barrier | Opcode::Reduce)
}

fn written(limits: &Limits, write: impl FnOnce(&mut Sketch<'_>)) -> Vec<Program> {
    let mut sketch = Sketch::new(limits);
    write(&mut sketch);
    sketch.packed(2 * PACKED)
}

fn copy(limits: &Limits, dtype: DType) -> Vec<Program> {
    written(limits, |sketch| {
        let value = sketch.load(Tensor, dtype);
        sketch.store_as(value, dtype, None);
    })
}

fn fill(limits: &Limits, dtype: DType) -> Vec<Program> {
    written(limits, |sketch| {
        let value = sketch.scalar(dtype.loads_as());
        sketch.store_as(value, dtype, None);
    })
}

/// `a + scalar * b`, which changes `a` again if it is applied twice.
fn update(limits: &Limits, dtype: DType) -> Vec<Program> {
    let [times, plus] =
        if dtype == DType::Bool { [Opcode::Or, Opcode::Xor] } else { [Opcode::Mul, Opcode::Add] };
    written(limits, |sketch| {
        let (a, b, scalar) = (
            sketch.load(Tensor, dtype),
            sketch.load(Tensor, dtype),
            sketch.scalar(dtype.loads_as()),
        );
        let step = sketch.apply(times, &[scalar, b]);
        let value = sketch.apply(plus, &[a, step]);
        sketch.store_as(value, dtype, None);
    })
}

fn reductions(limits: &Limits, dtype: DType, reductions: &[Reduction]) -> Vec<Program> {
    written(limits, |sketch| {
        let (value, total) =
            (sketch.load(Tensor, dtype), if dtype == DType::Bool { DType::I64 } else { dtype });
        reductions.iter().for_each(|&reduction| sketch.store_as(value, total, Some(reduction)));
    })
}

fn conversions(limits: &Limits, dtype: DType) -> Vec<Program> {
    written(limits, |sketch| {
        let value = sketch.load(Tensor, dtype);
        for &other in limits.declared.dtypes.iter().filter(|&&other| other != dtype) {
            sketch.store_as(value, other, None);
        }
    })
}

fn positions(limits: &Limits) -> Vec<Program> {
    written(limits, |sketch| {
        for _ in 0..2 {
            let position = sketch.load(Position, DType::I64);
            sketch.store(position);
        }
    })
}

/// Scalars and constants, as they are and as bounds.
fn literals(limits: &Limits, ty: Type, random: &mut Rng) -> Vec<Program> {
    written(limits, |sketch| {
        let (value, scalar, zero) =
            (sketch.operand(Tensor, ty), sketch.scalar(ty), sketch.constant(ty, 0));
        for bound in [scalar, zero] {
            let bounded = sketch
                .apply(if ty == Type::Bool { Opcode::Or } else { Opcode::Max }, &[value, bound]);
            sketch.store(bounded);
        }
        let hard = match ty.is_float() {
            true => [f64::NAN, f64::NEG_INFINITY, -0.0, 0.1, 1e-40].map(f64::to_bits),
            false => [1 << 63, 1 << 31, u64::MAX, (1 << 53) + 1, 1],
        };
        for word in hard.into_iter().chain([Palette::Wide.word(random, ty.dtype())]) {
            let constant = sketch.constant(ty, word);
            sketch.store(constant);
        }
    })
}

/// Every instruction on operands of that type, each with an output of its own.
fn instructions(limits: &Limits, ty: Type, kind: InputKind) -> Sketch<'_> {
    let mut sketch = Sketch::new(limits);
    let [a, b, condition] = [ty, ty, Type::Bool].map(|ty| sketch.operand(kind, ty));
    for &opcode in limits.opcodes.iter().filter(|&&opcode| is_common(opcode)) {
        let others =
            limits.types.iter().copied().filter(|&other| other != ty && opcode.applies_to(other));
        let values: Vec<u32> = match opcode {
            Opcode::Cast => others.map(|to| sketch.cast(a, to)).collect(),
            Opcode::Bitcast => others
                .filter(|to| to.size() == ty.size())
                .map(|to| sketch.push(opcode, to, &[a], 0))
                .collect(),
            Opcode::Narrow => narrow_dtypes(ty)
                .map(|dtype| sketch.push(opcode, ty, &[a], dtype.code().into()))
                .collect(),
            Opcode::Select => vec![sketch.apply(opcode, &[condition, a, b])],
            _ if opcode.applies_to(ty) => vec![sketch.apply(opcode, &[a, b])],
            _ => Vec::new(),
        };
        values.into_iter().for_each(|value| sketch.store(value));
    }
    sketch
}

fn narrow_dtypes(ty: Type) -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(move |dtype| dtype.is_narrow() && dtype.loads_as() == ty)
}

/// What a random program has beside the common instructions.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    /// A barrier follows each floating-point product, and some other floats.
    pub(super) barriers: bool,
    /// Some inputs are one for each row, and some values are reduced over it.
    pub(super) rows: bool,
}

/// A random program of about that many inputs and instructions.
pub(super) fn arbitrary(
    limits: &Limits,
    random: &mut Rng,
    inputs: usize,
    length: usize,
    Extras { barriers, rows }: Extras,
) -> Option<Program> {
    use Opcode::*;
    let (mut sketch, stored) = (Sketch::new(limits), &limits.declared.dtypes);
    let main = random.choice(stored).copied()?;
    let mut unused = Vec::new();
    for index in 0..inputs {
        let dtype = if random.u8(..3) == 0 { pick(random, stored) } else { main };
        unused.push(match random.u8(..8) {
            0 if index > 0 => sketch.load(Position, DType::I64),
            1 | 2 if index > 0 => sketch.load(Uniform, dtype),
            3 | 4 if index > 0 && rows => sketch.load(InputKind::Row, dtype),
            _ => sketch.load(Tensor, dtype),
        });
    }
    // Plain arithmetic is what drivers combine and fuse, and it keeps a long chain in range.
    let plain = [Add, Sub, Mul, Add, Mul, Select, Xor];
    for _ in 0..length {
        let first = match unused.len() {
            0 => random.u32(..sketch.instructions.len() as u32),
            count => unused.swap_remove(random.usize(..count)),
        };
        let (ty, pool) = (
            sketch.type_of(first),
            if length > 30 || random.bool() { &plain } else { &limits.opcodes[..] },
        );
        let usable = |opcode: &&Opcode| {
            is_common(**opcode) && opcode.applies_to(ty) && limits.opcodes.contains(opcode)
        };
        let opcode =
            random.choice(pool.iter().filter(usable).collect::<Vec<_>>()).copied().unwrap_or(Cast);
        let mut other = |sketch: &mut Sketch<'_>, ty: Type| {
            let value = match random.u8(..6) {
                _ if !unused.is_empty() && random.bool() => unused.swap_remove(0),
                0 => sketch.scalar(ty),
                1 => sketch.constant(ty, Palette::Moderate.word(random, ty.dtype())),
                _ => random.u32(..sketch.instructions.len() as u32),
            };
            sketch.cast(value, ty)
        };
        let value = match opcode {
            Cast | Bitcast => sketch.cast(first, pick(random, &limits.types)),
            Narrow => sketch.push(
                opcode,
                ty,
                &[first],
                random.choice(narrow_dtypes(ty).collect::<Vec<_>>())?.code().into(),
            ),
            Select => {
                let operands = [other(&mut sketch, Type::Bool), first, other(&mut sketch, ty)];
                sketch.apply(opcode, &operands)
            }
            _ if opcode.arity() == 1 => sketch.apply(opcode, &[first]),
            _ => {
                let mut operands = [first, other(&mut sketch, ty)];
                random.shuffle(&mut operands);
                sketch.apply(opcode, &operands)
            }
        };
        let rounded =
            barriers && sketch.type_of(value).is_float() && (opcode == Mul || random.bool());
        let value = if rounded { sketch.apply(Barrier, &[value]) } else { value };
        unused.push(value);
        if rows && Reduce.applies_to(sketch.type_of(value)) && random.u8(..4) == 0 {
            unused.push(sketch.reduce(pick(random, Reduction::ALL), value));
        }
    }
    let reduces = !rows && limits.reductions && random.u8(..4) == 0;
    unused.extend(
        (0..random.usize(..=inputs / 2 + 1))
            .map(|_| random.u32(..sketch.instructions.len() as u32)),
    );
    for value in unused {
        let ty = sketch.type_of(value);
        let fitting = |dtype: &&DType| {
            if reduces && ty == Type::Bool {
                dtype.is_integer()
            } else {
                dtype.loads_as() == ty.dtype().loads_as()
            }
        };
        let dtype = random
            .choice(stored.iter().filter(fitting).collect::<Vec<_>>())
            .copied()
            .unwrap_or(main);
        sketch.store_as(value, dtype, reduces.then(|| pick(random, Reduction::ALL)));
    }
    sketch.finish()
}
