//! The ABI only grows, so no offset, size or code in this file may ever change.
//!
//! The offsets are those of 64-bit platforms. C and C++ compilers must find the same in the header.

#![cfg(target_pointer_width = "64")]

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use opdock_plugin::{C_HEADER, abi};

/// One number of the ABI: how C writes it, what Rust finds, and what it must be.
struct Pin {
    in_c: &'static str,
    in_rust: usize,
    pinned: usize,
}

macro_rules! layouts {
    ($($type:ident ($size:literal bytes) { $($field:ident: $offset:literal),* })*) => {
        &[$(
            Pin {
                in_c: concat!("sizeof(", stringify!($type), ")"),
                in_rust: size_of::<abi::$type>(),
                pinned: $size,
            },
            $(Pin {
                in_c: concat!("offsetof(", stringify!($type), ", ", stringify!($field), ")"),
                in_rust: offset_of!(abi::$type, $field),
                pinned: $offset,
            },)*
        )*]
    };
}

macro_rules! codes {
    ($($name:ident = $value:literal),*) => {
        &[$(Pin { in_c: stringify!($name), in_rust: abi::$name as usize, pinned: $value }),*]
    };
}

/// Only the two tables may grow, and only at their ends.
const LAYOUTS: &[Pin] = layouts! {
    OpdockPlugin (264 bytes) {
        size: 0, abi_version: 8, name: 16, version: 24, rust_layout: 32,
        list_devices: 40, open: 48, close: 56, allocate: 64, free: 72, upload: 80, download: 88,
        synchronize: 96, copy: 104, busy_time: 112, list_kernels: 120, run_kernel: 128,
        describe_programs: 136, prepare_program: 144, launch_program: 152, release_program: 160,
        list_operators: 168, infer_outputs: 176, free_memory: 184, record_event: 192,
        query_event: 200, wait_event: 208, elapsed_time: 216, release_event: 224,
        allocate_pinned: 232, free_pinned: 240, upload_pinned: 248, download_pinned: 256
    }
    OpdockServices (40 bytes) { size: 0, log: 8, declare: 16, scratch: 24, output: 32 }
    OpdockCall (552 bytes) {
        services: 0, host: 8, submission: 16, failed_submission: 24, variant: 32, message: 36
    }
    OpdockTensor (40 bytes) { buffer: 0, dtype: 8, rank: 12, offset: 16, shape: 24, strides: 32 }
    OpdockNumber (8 bytes) { integer: 0, real: 0 }
    OpdockValue (32 bytes) { tag: 0, number: 8, data: 16, length: 24 }
    OpdockProperty (40 bytes) { key: 0, value: 8 }
    OpdockKernelOperands (32 bytes) {
        arguments: 0, argument_count: 8, outputs: 16, output_count: 24
    }
    OpdockInstruction (32 bytes) { opcode: 0, dtype: 4, operands: 8, immediate: 24 }
    OpdockInput (8 bytes) { kind: 0, dtype: 4 }
    OpdockOutput (12 bytes) { value: 0, dtype: 4, reduction: 8 }
    OpdockProgram (64 bytes) {
        instructions: 0, instruction_count: 8, prologue_count: 16, inputs: 24, input_count: 32,
        outputs: 40, output_count: 48, scalar_count: 56
    }
    OpdockOperand (24 bytes) { buffer: 0, offset: 8, strides: 16 }
    OpdockGroup (32 bytes) { rank: 0, reduced_rank: 4, shape: 8, operands: 16, scalars: 24 }
};

const CODES: &[Pin] = codes! {
    OPDOCK_MAX_RANK = 16, OPDOCK_MESSAGE_CAPACITY = 512, OPDOCK_PINNED_ALIGNMENT = 64,

    OPDOCK_DTYPE_BOOL = 1, OPDOCK_DTYPE_U8 = 2, OPDOCK_DTYPE_I8 = 3, OPDOCK_DTYPE_I16 = 4,
    OPDOCK_DTYPE_I32 = 5, OPDOCK_DTYPE_I64 = 6, OPDOCK_DTYPE_F16 = 7, OPDOCK_DTYPE_BF16 = 8,
    OPDOCK_DTYPE_F32 = 9, OPDOCK_DTYPE_F64 = 10, OPDOCK_DTYPE_U32 = 11, OPDOCK_DTYPE_U64 = 12,

    OPDOCK_VALUE_ABSENT = 0, OPDOCK_VALUE_BOOL = 1, OPDOCK_VALUE_INTEGER = 2, OPDOCK_VALUE_REAL = 3,
    OPDOCK_VALUE_TEXT = 4, OPDOCK_VALUE_INTEGERS = 5, OPDOCK_VALUE_TENSOR = 6,
    OPDOCK_VALUE_LIST = 7,

    OPDOCK_SUBJECT_DEVICE = 1, OPDOCK_SUBJECT_KERNEL = 2, OPDOCK_SUBJECT_PROGRAMS = 3,
    OPDOCK_SUBJECT_OPERATOR = 4, OPDOCK_SUBJECT_OUTPUT = 5,

    OPDOCK_STATUS_OK = 0, OPDOCK_STATUS_DECLINED = 1, OPDOCK_STATUS_OUT_OF_MEMORY = 2,
    OPDOCK_STATUS_FAILED = 3, OPDOCK_STATUS_DEFERRED_FAILURE = 4, OPDOCK_STATUS_DEVICE_LOST = 5,

    OPDOCK_LOG_ERROR = 1, OPDOCK_LOG_WARN = 2, OPDOCK_LOG_INFO = 3, OPDOCK_LOG_DEBUG = 4,

    OPDOCK_REDUCTION_NONE = 0, OPDOCK_REDUCTION_SUM = 1, OPDOCK_REDUCTION_PRODUCT = 2,
    OPDOCK_REDUCTION_MIN = 3, OPDOCK_REDUCTION_MAX = 4,

    OPDOCK_OP_INPUT = 1, OPDOCK_OP_SCALAR = 2, OPDOCK_OP_CONSTANT = 3, OPDOCK_OP_CAST = 4,
    OPDOCK_OP_BITCAST = 5, OPDOCK_OP_NARROW = 6, OPDOCK_OP_SELECT = 7, OPDOCK_OP_ADD = 16,
    OPDOCK_OP_SUB = 17, OPDOCK_OP_MUL = 18, OPDOCK_OP_DIV = 19, OPDOCK_OP_REM = 20,
    OPDOCK_OP_NEG = 21, OPDOCK_OP_ABS = 22, OPDOCK_OP_MIN = 23, OPDOCK_OP_MAX = 24,
    OPDOCK_OP_POW = 25, OPDOCK_OP_MUL_HIGH = 26, OPDOCK_OP_AND = 32, OPDOCK_OP_OR = 33,
    OPDOCK_OP_XOR = 34, OPDOCK_OP_NOT = 35, OPDOCK_OP_SHL = 36, OPDOCK_OP_SHR = 37,
    OPDOCK_OP_EQ = 48, OPDOCK_OP_NE = 49, OPDOCK_OP_LT = 50, OPDOCK_OP_LE = 51,
    OPDOCK_OP_FLOOR = 64, OPDOCK_OP_CEIL = 65, OPDOCK_OP_TRUNC = 66, OPDOCK_OP_ROUND = 67,
    OPDOCK_OP_SQRT = 80, OPDOCK_OP_EXP = 81, OPDOCK_OP_EXPM1 = 82, OPDOCK_OP_LOG = 83,
    OPDOCK_OP_LOG1P = 84, OPDOCK_OP_LOG2 = 85, OPDOCK_OP_LOG10 = 86, OPDOCK_OP_SIN = 87,
    OPDOCK_OP_COS = 88, OPDOCK_OP_TAN = 89, OPDOCK_OP_TANH = 90, OPDOCK_OP_ATAN2 = 91,
    OPDOCK_OP_ERF = 92, OPDOCK_OP_ERFC = 93, OPDOCK_OP_LGAMMA = 94, OPDOCK_OP_BARRIER = 8,
    OPDOCK_OP_REDUCE = 9, OPDOCK_INPUT_ROW = 4,

    OPDOCK_INPUT_TENSOR = 1, OPDOCK_INPUT_UNIFORM = 2, OPDOCK_INPUT_POSITION = 3
};

#[test]
fn rust_has_the_pinned_offsets_and_codes() {
    for Pin { in_c, in_rust, pinned } in LAYOUTS.iter().chain(CODES) {
        assert_eq!(in_rust, pinned, "{in_c}");
    }
    assert_eq!(abi::ENTRY_SYMBOL, c"opdock_plugin");
}

#[test]
fn every_code_and_struct_of_the_header_is_pinned() {
    let is_pinned = |in_c: &str| LAYOUTS.iter().chain(CODES).any(|pin| pin.in_c == in_c);
    let mut found = 0;
    for line in C_HEADER.lines() {
        let in_c = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", name, value] if value.parse::<u64>().is_ok() => name.to_owned(),
            ["typedef", "struct" | "union", name, "{"] => format!("sizeof({name})"),
            _ => continue,
        };
        assert!(is_pinned(&in_c), "{in_c} is not pinned");
        found += 1;
    }
    let structs = LAYOUTS.iter().filter(|pin| pin.in_c.starts_with("sizeof")).count();
    assert_eq!(found, CODES.len() + structs);
}

/// Rust links through `cc`, so it is there wherever these tests build.
#[test]
fn the_header_is_c99_with_the_same_numbers() {
    compile("cc", &["-x", "c", "-std=c99"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_header_is_cpp_with_the_same_numbers() {
    compile("c++", &["-x", "c++", "-std=c++11"]);
}

fn compile(compiler: &str, language: &[&str]) {
    // C99 has no static assertion, but refuses an array of negative size.
    let pins = LAYOUTS.iter().chain(CODES).enumerate().map(|(index, Pin { in_c, pinned, .. })| {
        format!("typedef char pin_{index}[{in_c} == {pinned} ? 1 : -1];\n")
    });
    // Twice, to try the include guard.
    let source = format!("{C_HEADER}{C_HEADER}{}", pins.collect::<String>());
    let mut child = Command::new(compiler)
        .args(language)
        .args(["-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {compiler}: {error}"));
    child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success(), "{compiler} refused the header");
}
