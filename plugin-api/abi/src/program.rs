//! Programs: short lists of scalar instructions, run for every element of a list of tensors.

use abi_stable::StableAbi;

use crate::{OpdockBuffer, OpdockDType, OpdockNumber, OpdockReduction};

/// What an instruction computes from its operands `a`, `b` and `c`, which have the instruction's
/// own type unless stated. "Numbers" are all types but bool.
///
/// Integers wrap. Floats follow IEEE 754, NaN and infinity included, and a NaN's sign and payload
/// are free. A driver may contract: fuse a multiplication with an addition, subtraction or sum that
/// uses it, so that the product is not rounded. `OPDOCK_OP_BARRIER` forbids that for one value, and
/// the property `never_contracts` gives it up for all.
pub type OpdockOpcode = u32;
/// The current element of input `immediate`.
pub const OPDOCK_OP_INPUT: OpdockOpcode = 1;
/// Scalar `immediate` of the group: its `real` rounded to a floating type, else its `integer`
/// wrapped to the type. A bool is 0 or 1.
pub const OPDOCK_OP_SCALAR: OpdockOpcode = 2;
/// `immediate` itself: the bits of a `double` that a floating type holds exactly, else an
/// integer whose low bits count.
pub const OPDOCK_OP_CONSTANT: OpdockOpcode = 3;
/// `a` converted from any type. To a float it rounds to nearest, ties to even. Between integers it
/// extends by `a`'s signedness, or wraps. A float truncates to an integer, with any result (but no
/// trap) for NaN or out of range. To bool it is `a != 0`, and from bool 0 or 1.
pub const OPDOCK_OP_CAST: OpdockOpcode = 4;
/// The bits of `a`, a number of the same width.
pub const OPDOCK_OP_BITCAST: OpdockOpcode = 5;
/// `a` stored as dtype `immediate` and loaded again: an f32 as f16 or bf16, an i32 as u8, i8 or i16.
pub const OPDOCK_OP_NARROW: OpdockOpcode = 6;
/// `a ? b : c`, where `a` is a bool.
pub const OPDOCK_OP_SELECT: OpdockOpcode = 7;
/// The rounding barrier: the float `a`, rounded to its type. No addition, subtraction or sum that
/// uses it is fused with a multiplication that made `a`. Since ABI 1.1, and optional.
///
/// The host puts it between one operator's product and the next operator's sum, so that both run
/// in one program and give what they would in two. For a driver that has neither this opcode nor
/// `never_contracts`, it launches two.
pub const OPDOCK_OP_BARRIER: OpdockOpcode = 8;
/// `a` at every element of the row, combined by the `OpdockReduction` in `immediate`, on i32, i64,
/// f32 or f64. Since ABI 1.1, and only for a driver that declares `max_row`.
///
/// It makes its program a **row program**: softmax, a norm or its gradient in one launch that
/// reads each input from memory once. A *row* is the elements of a group that differ only along
/// the reduced dimensions. A value is *per element* if it depends on a tensor or position input
/// other than through this opcode. Any other is the same along a row.
///
/// No output of a row program has a `reduction`. One whose value is per element has the group's
/// shape. Any other has one element for each row, and strides of 0 along the reduced dimensions.
pub const OPDOCK_OP_REDUCE: OpdockOpcode = 9;
/// `a + b`, on numbers.
pub const OPDOCK_OP_ADD: OpdockOpcode = 16;
/// `a - b`, on numbers.
pub const OPDOCK_OP_SUB: OpdockOpcode = 17;
/// `a * b`, on numbers.
pub const OPDOCK_OP_MUL: OpdockOpcode = 18;
/// `a / b`, on numbers, correctly rounded. Integers truncate; `a / 0` is 0 and `MIN / -1` is `MIN`.
pub const OPDOCK_OP_DIV: OpdockOpcode = 19;
/// C's `fmod` or `%`, on numbers, exact. For integers, `a % 0` and `MIN % -1` are 0.
pub const OPDOCK_OP_REM: OpdockOpcode = 20;
/// `-a`, on floats and signed integers.
pub const OPDOCK_OP_NEG: OpdockOpcode = 21;
/// `|a|`, on floats and signed integers.
pub const OPDOCK_OP_ABS: OpdockOpcode = 22;
/// The lesser number, or NaN if either is NaN. Either of -0 and 0 may stand for both.
pub const OPDOCK_OP_MIN: OpdockOpcode = 23;
/// The greater number, likewise.
pub const OPDOCK_OP_MAX: OpdockOpcode = 24;
/// C's `pow` on floats, within 16 ULP. On signed integers a negative power is 0, unless `a` is
/// 1 or -1.
pub const OPDOCK_OP_POW: OpdockOpcode = 25;
/// The upper half of the full product of two unsigned integers.
pub const OPDOCK_OP_MUL_HIGH: OpdockOpcode = 26;
/// `a & b`, on integers and bool.
pub const OPDOCK_OP_AND: OpdockOpcode = 32;
/// `a | b`, on integers and bool.
pub const OPDOCK_OP_OR: OpdockOpcode = 33;
/// `a ^ b`, on integers and bool.
pub const OPDOCK_OP_XOR: OpdockOpcode = 34;
/// `~a` on integers, `!a` on bool.
pub const OPDOCK_OP_NOT: OpdockOpcode = 35;
/// `a << b`, on integers. It is 0 if `b`, read as unsigned, is the width or more.
pub const OPDOCK_OP_SHL: OpdockOpcode = 36;
/// `a >> b`, on integers, arithmetic if signed. An oversized `b` shifts every bit out.
pub const OPDOCK_OP_SHR: OpdockOpcode = 37;
/// The bool `a == b`, on numbers.
pub const OPDOCK_OP_EQ: OpdockOpcode = 48;
/// The bool `a != b`, on numbers; true for NaN.
pub const OPDOCK_OP_NE: OpdockOpcode = 49;
/// The bool `a < b`, on numbers.
pub const OPDOCK_OP_LT: OpdockOpcode = 50;
/// The bool `a <= b`, on numbers.
pub const OPDOCK_OP_LE: OpdockOpcode = 51;
/// Rounds a float down.
pub const OPDOCK_OP_FLOOR: OpdockOpcode = 64;
/// Rounds a float up.
pub const OPDOCK_OP_CEIL: OpdockOpcode = 65;
/// Rounds a float towards zero.
pub const OPDOCK_OP_TRUNC: OpdockOpcode = 66;
/// Rounds a float to the nearest integer, ties to even.
pub const OPDOCK_OP_ROUND: OpdockOpcode = 67;
/// C's `sqrt`, on floats, within 3 ULP.
pub const OPDOCK_OP_SQRT: OpdockOpcode = 80;
/// C's `exp`, on floats, within 3 ULP.
pub const OPDOCK_OP_EXP: OpdockOpcode = 81;
/// C's `expm1`, on floats, within 3 ULP.
pub const OPDOCK_OP_EXPM1: OpdockOpcode = 82;
/// C's `log`, on floats, within 3 ULP.
pub const OPDOCK_OP_LOG: OpdockOpcode = 83;
/// C's `log1p`, on floats, within 3 ULP.
pub const OPDOCK_OP_LOG1P: OpdockOpcode = 84;
/// C's `log2`, on floats, within 3 ULP.
pub const OPDOCK_OP_LOG2: OpdockOpcode = 85;
/// C's `log10`, on floats, within 3 ULP.
pub const OPDOCK_OP_LOG10: OpdockOpcode = 86;
/// C's `sin`, on floats, within 4 ULP.
pub const OPDOCK_OP_SIN: OpdockOpcode = 87;
/// C's `cos`, on floats, within 4 ULP.
pub const OPDOCK_OP_COS: OpdockOpcode = 88;
/// C's `tan`, on floats, within 5 ULP.
pub const OPDOCK_OP_TAN: OpdockOpcode = 89;
/// C's `tanh`, on floats, within 5 ULP.
pub const OPDOCK_OP_TANH: OpdockOpcode = 90;
/// C's `atan2`, on floats, within 6 ULP.
pub const OPDOCK_OP_ATAN2: OpdockOpcode = 91;
/// C's `erf`, on floats, within 16 ULP.
pub const OPDOCK_OP_ERF: OpdockOpcode = 92;
/// C's `erfc`, on floats, within 16 ULP.
pub const OPDOCK_OP_ERFC: OpdockOpcode = 93;
/// C's `lgamma`, on floats, within 16 ULP of the result or of 16, whichever is larger.
pub const OPDOCK_OP_LGAMMA: OpdockOpcode = 94;

/// Defines one value, which later instructions name by this one's index.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpdockInstruction {
    /// An `OPDOCK_OP_` code.
    pub opcode: OpdockOpcode,
    /// The value's type: bool, i32, i64, u32, u64, f32 or f64.
    pub dtype: OpdockDType,
    /// `a`, `b` and `c`: earlier instructions. Those that the opcode lacks are 0.
    pub operands: [u32; 3],
    /// See the opcode.
    pub immediate: u64,
}

/// What an input gives for each element.
pub type OpdockInputKind = u32;
/// The element that its operand addresses. f16 and bf16 load as f32; u8, i8 and i16 as i32.
pub const OPDOCK_INPUT_TENSOR: OpdockInputKind = 1;
/// Likewise, but every stride is 0, so the prologue may read it.
pub const OPDOCK_INPUT_UNIFORM: OpdockInputKind = 2;
/// The i64 `offset + sum(i[d] * strides[d])` itself, with no buffer. This is how a program reads
/// coordinates. Its offset and strides may be negative.
pub const OPDOCK_INPUT_POSITION: OpdockInputKind = 3;
/// As a tensor, but every stride along the reduced dimensions is 0, so it may be read once for a
/// row. Only a row program has one: see `OPDOCK_OP_REDUCE`. Since ABI 1.1.
pub const OPDOCK_INPUT_ROW: OpdockInputKind = 4;

/// One input of a program.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpdockInput {
    /// An `OPDOCK_INPUT_` code.
    pub kind: OpdockInputKind,
    /// The dtype in memory; i64 for a position.
    pub dtype: OpdockDType,
}

/// One output of a program.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpdockOutput {
    /// The instruction to store. It has the type that `dtype` loads as.
    pub value: u32,
    /// The dtype in memory. A store rounds to f16 or bf16, ties to even, and wraps an integer.
    pub dtype: OpdockDType,
    /// How to combine the values along the reduced dimensions before the store, which replaces
    /// what was there. Either every output reduces or none does. Values that are reduced are i32,
    /// i64, f32 or f64.
    pub reduction: OpdockReduction,
}

/// A typed, straight-line program. It holds no shape, stride or scalar: those come with a launch.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpdockProgram {
    /// In the order of evaluation.
    pub instructions: *const OpdockInstruction,
    /// The length of `instructions`.
    pub instruction_count: usize,
    /// This many leading instructions are the same for every element of a group, so they may be
    /// evaluated once for it. Every scalar, constant and uniform input is among them.
    pub prologue_count: usize,
    /// What `OPDOCK_OP_INPUT` reads.
    pub inputs: *const OpdockInput,
    /// The length of `inputs`.
    pub input_count: usize,
    /// What the program stores.
    pub outputs: *const OpdockOutput,
    /// The length of `outputs`, at least 1.
    pub output_count: usize,
    /// The number of scalars in each group.
    pub scalar_count: usize,
}

/// Where an input or output lies: as in `OpdockTensor`, with the shape of its group.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpdockOperand {
    /// Null for a position.
    pub buffer: OpdockBuffer,
    /// In elements.
    pub offset: i64,
    /// One for each dimension of the group, in elements.
    pub strides: *const i64,
}

/// One set of operands, over whose shape a program runs. A launch takes a list of these.
///
/// No group of a launch writes what another reads or writes, so they may run in any order. Within
/// a group whose outputs have no `reduction`, an output may be the very view that an input is: read
/// an element's inputs for the last time before storing its outputs, and likewise a row's. Outputs
/// overlap nothing else.
///
/// The host has merged the dimensions that it could. It orders the kept ones by the first output's
/// strides, falling, and then the reduced ones by those of the first input that moves along them.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct OpdockGroup {
    /// At least 1.
    pub rank: u32,
    /// This many of the last dimensions are reduced. It is at least 1 in a row program, and in one
    /// whose outputs have a `reduction`, and so strides of 0 along these. Else it is 0.
    pub reduced_rank: u32,
    /// The extents, each at least 1.
    pub shape: *const i64,
    /// The program's inputs, then its outputs.
    pub operands: *const OpdockOperand,
    /// What `OPDOCK_OP_SCALAR` reads.
    pub scalars: *const OpdockNumber,
}
