//! Named kernels, and the five of them that complete the core.

use abi_stable::StableAbi;

use crate::OpdockValue;

/// The operands of one call of a named kernel.
///
/// Names and semantics are ATen's. The host has validated the call, and has staged each tensor to
/// fit what the kernel declared. Tensors may share a buffer, but an output shares no element with
/// another tensor, unless the kernel declared `in_place`.
///
/// A **pointwise** kernel is named without overload or underscore (`mul`) and serves every form
/// of its operator. Its arguments are those of the form that takes tensors (`mul.Tensor`). The
/// operands have the output's shape and one dtype, but for a mask, which is bool. An operand that is a
/// number may have any number's tag, and f16 and bf16 use it as an f32. `copy(src)`, `fill(value)`
/// and `zero()` have no `self`, and `copy` converts between any two of its dtypes. The `value` of
/// `fill` and `masked_fill` is always a number.
///
/// **Any other** kernel has its operator's full name (`_foreach_mul_.Scalar`, `sort.stable`) and
/// its schema's arguments, with the defaults filled in. There is one output for each value that
/// the schema returns, but none for an argument that it mutates and returns. An output is absent
/// if the call does not want it, or if its size depends on the data: see `OpdockServices.output`.
///
/// A **custom** operator, which an application defines or a plugin brings, has a namespace
/// (`acme::horner`). Its kernel follows the same two rules.
///
/// The **core** is programs and the five kernels below, on which every operator can run. Their
/// outputs are contiguous. An index is an i64. "Wide" means i32, i64, f32 or f64, since the host
/// widens any other dtype first.
///
/// `core::matmul(a [B, M, K], b [B, K, N]) -> [B, M, N]`, wide, f16 or bf16: one matrix product
/// for each of B. f16 and bf16 accumulate in f32 at least, and round once. Integers wrap.
///
/// `core::gather(source [O, N, I], index [O, M, I]) -> [O, M, I]`, any dtype:
/// `out[o, m, i] = source[o, index[o, m, i], i]`, or zero where the index is not in `0..N`.
///
/// `core::scatter(target [O, N, I], index [O, M, I], source [O, M, I], reduction) -> ()` combines
/// each `source[o, m, i]` into `target[o, index[o, m, i], i]`, in any order, and skips an index
/// that is not in `0..N`. `OPDOCK_REDUCTION_NONE` replaces, in any dtype, and any one of several
/// duplicates wins. The other reductions are wide, and lose no duplicate.
///
/// `core::scan(source [O, N, I], reduction) -> [O, N, I]`, wide: `out[o, n, i]` combines
/// `source[o, 0..=n, i]`, associated in any way. The reduction is never `OPDOCK_REDUCTION_NONE`.
///
/// `core::sort(keys [R, N], descending) -> (values [R, N], indices [R, N])`, wide: sorts each
/// row, and gives the column that each value came from. Equal keys keep their order, descending
/// too. -0 equals 0; every NaN equals every other and is above infinity, whatever its sign.
///
/// **A product that keeps its width** is optional. Since ABI 1.1. Without it the host widens f16
/// and bf16 factors to f32, wherever their product must not be rounded.
///
/// `core::matmul_add(a [B, M, K], b [B, K, N], addend? [B, M, N], out [B, M, N]) -> ()`, in the
/// dtypes of `core::matmul`: writes `a @ b + addend` to `out`, whose old content is ignored.
/// `addend` and `out` each have the factors' dtype, or f32 if that is f16 or bf16. The sum, the
/// addend included, is kept in f32 at least and rounded once. If the kernel is `strided`, `out` has
/// any strides, and a bias is an addend with strides of 0. `addend` may be the very view that `out`
/// is, which accumulates; no other argument shares an element with `out`.
///
/// **Attention** has two optional kernels, on floats. Since ABI 1.1.
///
/// `_attention(query [B, H, L, E], key [B, G, S, E], value [B, G, S, V], mask, dropout_p,
/// is_causal, scale, seed, call) -> (output [B, H, L, V], logsumexp [B, H, L])`. G divides H, and
/// query head `h` uses head `h / (H / G)` of `key` and `value`. The score of query `i` for key `j`
/// is `scale * dot(query[i], key[j]) + mask[i, j]`. With `is_causal` it is -infinity where `j > i`.
/// `logsumexp[i]` is `log(sum(exp(score[i])))`, in f32 (f64 for f64), or 0 if every score is
/// -infinity. The weights are `exp(score[i, j] - logsumexp[i])`, and `output` is `(weights *
/// factor) @ value`. Scores and sums are f32 at least. Weights, and the gradients of scores, may be
/// rounded to the operands' dtype for a product.
///
/// `mask` is absent, or has rank 4 and broadcasts to `[B, H, L, S]`. It is f32, of the operands'
/// dtype, or bool, where true stands for 0 and false for -infinity.
///
/// `factor` is dropout's. Each weight takes the first word of one block of Philox4x32-10. The key
/// is the 64 bits of `seed`, and the counter those of the weight's row-major index in `[B, H, L,
/// S]` and then those of `call`, low words first. `factor` is 0 if that word is below
/// `floor(dropout_p * 2^32)`, and else `1 / (1 - dropout_p)`.
///
/// `_attention_backward(query, key, value, mask, dropout_p, is_causal, scale, seed, call, output,
/// logsumexp, grad_output, output_mask) -> (grad_query, grad_key, grad_value, grad_mask)` computes
/// the weights and factors again, from `logsumexp` as given. The gradient of a score is
/// `weights[i, j] * (factor[i, j] * dot(grad_output[i], value[j]) - dot(grad_output[i],
/// output[i]))`. Each result has its operand's shape and dtype, and is absent unless its flag in
/// `output_mask` is set.
///
/// **Quantized weights** have three optional kernels, whose `dtypes` are those of `self`. Sums are
/// f32 at least, and the scales have the dtype of `self`. Since ABI 1.1.
///
/// `_weight_int8pack_mm(self [M, K], mat2 [N, K], scales [N]) -> [M, N]`, with `mat2` in i8:
/// `out[m, n]` is `scales[n] * dot(self[m], mat2[n])`.
///
/// `_weight_int4pack_mm(self [M, K], mat2 [N, K / 2], G, scales [K / G, N, 2]) -> [M, N]`, with
/// `mat2` in u8, where G is 32, 64, 128 or 256. Byte `[n, j]` has the code of weight `[n, 2 * j]` in
/// its high half, and that of `[n, 2 * j + 1]` in its low one. Weight `[n, k]` is `(code - 8) *
/// scales[k / G, n, 0] + scales[k / G, n, 1]`, and may be rounded to the dtype of `self`.
///
/// `w4a8_mm` has the same arguments, and first rounds `self` to 8 bits, so that it can multiply
/// integers. Each 32 neighbours in a row share a `step`: their greatest magnitude divided by 127,
/// but no less than 2^-126. An element `x` counts as `round(x / step) * step`, with ties to even,
/// and that may be rounded to the dtype of `self`. An infinity in a row of `self` makes its results
/// NaN. If `self` is f32, `scales` may also be bf16.
///
/// **Rotary embedding** is an optional kernel, on floats. Since ABI 1.1.
///
/// `rotary_embedding(input [.., E], cos [.., R], sin [.., R], interleaved) -> [.., E]`, with `2 * R
/// <= E`. `cos` and `sin` broadcast over the other dimensions, and have the dtype of `input`, or f32
/// if that is f16 or bf16. Angle `r` turns the features `(x, y)` at `r` and `r + R`, or at `2 * r`
/// and `2 * r + 1` if `interleaved`, into `(x * cos - y * sin, x * sin + y * cos)`, computed in f32
/// at least. Features from `2 * R` on are copied.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct OpdockKernelOperands {
    /// In the schema's order.
    pub arguments: *const OpdockValue,
    /// The length of `arguments`.
    pub argument_count: usize,
    /// Each a tensor, a list of tensors, or absent. Their content is undefined until written.
    pub outputs: *const OpdockValue,
    /// The length of `outputs`.
    pub output_count: usize,
}

/// How several values become one.
pub type OpdockReduction = u32;
/// They do not.
pub const OPDOCK_REDUCTION_NONE: OpdockReduction = 0;
/// Their sum, in any order and in at least their own precision. Integers wrap. A zero may
/// have either sign.
pub const OPDOCK_REDUCTION_SUM: OpdockReduction = 1;
/// Their product, likewise.
pub const OPDOCK_REDUCTION_PRODUCT: OpdockReduction = 2;
/// The least, or NaN if any is NaN. Either of -0 and 0 may stand for both.
pub const OPDOCK_REDUCTION_MIN: OpdockReduction = 3;
/// The greatest, likewise.
pub const OPDOCK_REDUCTION_MAX: OpdockReduction = 4;
