//! Key-value lists: what a driver declares, and the options of `open`.

use std::ffi::c_char;

use abi_stable::StableAbi;

use crate::OpdockValue;

/// One entry of a key-value list. A reader ignores keys and codes that it does not know.
///
/// The options of `open`, each of which may be missing:
///
/// | Key | Value | Meaning |
/// | --- | --- | --- |
/// | `threads` | integer | The most host threads to compute on. |
/// | `cache_folder` | text | Where compiled kernels may be kept. |
/// | `profiling` | bool | The host will call `busy_time`. |
/// | `DRIVER.NAME` | text | A setting of the vendor's own, as the application gave it: `acme.clock` for the driver `acme`. `open` ignores a name that it does not know, and fails for a value that it cannot use. Since ABI 1.1. |
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct OpdockProperty {
    /// A NUL-terminated name.
    pub key: *const c_char,
    /// Its value.
    pub value: OpdockValue,
}

/// What a list of properties describes. Only a key marked "required" must be there.
pub type OpdockSubject = u32;

/// A device. Its index is the number of devices that this call declared before it.
///
/// | Key | Value | Default | Meaning |
/// | --- | --- | --- | --- |
/// | `description` | text | empty | The hardware's identity. |
/// | `runtime_version` | text | empty | The version of the software beneath the driver. |
/// | `memory` | integer | unknown | Bytes in all. |
/// | `max_allocation` | integer | unknown | Bytes in the largest buffer. |
/// | `block_bytes` | integer | `memory` / 128, from 16 MiB to 1 GiB | About the most bytes of temporaries in each block that the host cuts attention, convolution and the like into. Small blocks stay in a cache, and large ones take few launches. Since ABI 1.1. |
/// | `dtypes` | integers | all ten | The dtypes that its kernels and programs load and store. Any other is only uploaded and downloaded. |
/// | `compute_types` | integers | all seven | The types of the values that it computes with. |
/// | `flushes_subnormals` | bool | false | A subnormal f32 or f64 may be read or written as zero. |
/// | `is_cpu` | bool | false | It computes on the host's own processor, so an application that asks for the best device gets an accelerator first. Since ABI 1.1. |
/// | `unavailable` | text | absent | Why it cannot be opened, and what would help. |
pub const OPDOCK_SUBJECT_DEVICE: OpdockSubject = 1;

/// A named kernel. Its index is the number of kernels that this call declared before it.
///
/// | Key | Value | Default | Meaning |
/// | --- | --- | --- | --- |
/// | `name` | text | required | The operator that it implements. |
/// | `dtypes` | integers | required | The dtypes that it takes: as operands if it is pointwise, else as its first tensor. |
/// | `strided` | bool | false | It takes any strides. Else every tensor is contiguous. |
/// | `alignment` | integer | 1 | Every tensor's offset is a multiple of this many bytes, a power of two. |
/// | `max_rank` | integer | 16 | The largest rank that it takes. |
/// | `in_place` | bool | false | A pointwise kernel's output may be the very view that an input is. |
/// | `immediates` | bool | false | Any operand of a pointwise kernel but the first may be a number. |
/// | `variants` | list of texts | one | Interchangeable implementations, the default first. |
/// | `reduced_precision` | bool | false | It is held to the suite's looser bounds. |
/// | `constraints` | integers | none | The extents that it takes, five integers for each constraint. Since ABI 1.1. |
///
/// A **constraint** is `argument, dimension, multiple, least, greatest`: along that dimension, each
/// tensor of that argument has an extent that is a multiple of `multiple`, at least `least`, and at
/// most `greatest` unless that is 0. Arguments count from 0, and a negative dimension from the end.
/// A dimension that a tensor lacks has extent 1. So `{0, 2, 64, 1, 4096}` on `core::matmul` says
/// that K is one of 64, 128, ... 4096. The host refuses a device whose constraints no call can meet.
///
/// The host pads or cuts the calls of a core kernel to fit, and gives any other call that does not
/// fit to the next route. A host of ABI 1.0 knows no constraints, so the kernel must check its
/// extents, and answer `OPDOCK_STATUS_DECLINED` outside them. The Rust SDK does that for it.
pub const OPDOCK_SUBJECT_KERNEL: OpdockSubject = 2;

/// The programs that a device runs. The host splits, expands or reroutes a program to fit.
///
/// | Key | Value | Default | Meaning |
/// | --- | --- | --- | --- |
/// | `opcodes` | integers | required | The instructions that it has, in each of the device's `compute_types`. |
/// | `reductions` | bool | false | A program may end in a reduction. |
/// | `max_rank` | integer | 16 | The largest rank of a group; at least 2. |
/// | `max_operands` | integer | no limit | Inputs and outputs together; at least 4. |
/// | `max_instructions` | integer | no limit | At least 8. |
/// | `variants` | list of texts | one | Interchangeable implementations, the default first. |
/// | `reduced_precision` | bool | false | It is held to the suite's looser bounds. |
/// | `never_contracts` | bool | false | In every variant, a product is rounded before an addition, subtraction or sum uses it. So the host fuses operators with no `OPDOCK_OP_BARRIER` between them. Since ABI 1.1. |
/// | `max_row` | integer | absent | It runs row programs, whose rows have at most this many elements; at least 1. It needs `reductions`, and `OPDOCK_OP_REDUCE` among its `opcodes`. The host cuts any other row program at each reduction. Since ABI 1.1. |
pub const OPDOCK_SUBJECT_PROGRAMS: OpdockSubject = 3;

/// An operator that a plugin brings. Its index is the number that this call declared before it.
///
/// | Key | Value | Default | Meaning |
/// | --- | --- | --- | --- |
/// | `schema` | text | required | In ATen's notation, under a namespace: `acme::horner(Tensor x, float[] coefficients) -> Tensor`. It returns `()`, new tensors, or one `Tensor[]`. |
pub const OPDOCK_SUBJECT_OPERATOR: OpdockSubject = 4;

/// One new, contiguous tensor that a call of a plugin's operator returns, in the schema's order.
///
/// | Key | Value | Default | Meaning |
/// | --- | --- | --- | --- |
/// | `dtype` | integer | required | Its dtype. |
/// | `shape` | integers | none | Its extents. With one of -1 its size depends on the data, and the kernel allocates it; not in a list. |
pub const OPDOCK_SUBJECT_OUTPUT: OpdockSubject = 5;
