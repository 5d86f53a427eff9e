/* The opdock plugin ABI. Generated from the crate opdock-abi; do not edit.
 * Start at OpdockPlugin, which states the rules for every call.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef OPDOCK_H
#define OPDOCK_H

#include <stddef.h>
#include <stdint.h>

#define OPDOCK_ABI_VERSION "1.1.0"

struct OpdockCall;

// The most dimensions that a tensor has.
#define OPDOCK_MAX_RANK 16

// The size of `OpdockCall.message`.
#define OPDOCK_MESSAGE_CAPACITY 512

// The address of a pinned block is a multiple of this many bytes.
#define OPDOCK_PINNED_ALIGNMENT 64

// An element type, in the machine's byte order.
typedef uint32_t OpdockDType;

// Which fields of an `OpdockValue` hold it.
typedef uint32_t OpdockTag;

// What a list of properties describes. Only a key marked "required" must be there.
typedef uint32_t OpdockSubject;

// How a call ended. The host reads an unknown status as `OPDOCK_STATUS_FAILED`.
typedef uint32_t OpdockStatus;

// How much a log line matters.
typedef uint32_t OpdockLogLevel;

// How several values become one.
typedef uint32_t OpdockReduction;

// What an instruction computes from its operands `a`, `b` and `c`, which have the instruction's
// own type unless stated. "Numbers" are all types but bool.
//
// Integers wrap. Floats follow IEEE 754, NaN and infinity included, and a NaN's sign and payload
// are free. A driver may contract: fuse a multiplication with an addition, subtraction or sum that
// uses it, so that the product is not rounded. `OPDOCK_OP_BARRIER` forbids that for one value, and
// the property `never_contracts` gives it up for all.
typedef uint32_t OpdockOpcode;

// What an input gives for each element.
typedef uint32_t OpdockInputKind;

// A number whose kind is known from where it stands.
typedef union OpdockNumber {
  // For bool and the integer types.
  int64_t integer;
  // For the floating-point types.
  double real;
} OpdockNumber;

// An argument of a kernel, or the value of a property.
typedef struct OpdockValue {
  // An `OPDOCK_VALUE_` code.
  OpdockTag tag;
  // See the tag.
  union OpdockNumber number;
  // See the tag. May be null where `length` is 0.
  const void *data;
  // See the tag.
  size_t length;
} OpdockValue;

// One entry of a key-value list. A reader ignores keys and codes that it does not know.
//
// The options of `open`, each of which may be missing:
//
// | Key | Value | Meaning |
// | --- | --- | --- |
// | `threads` | integer | The most host threads to compute on. |
// | `cache_folder` | text | Where compiled kernels may be kept. |
// | `profiling` | bool | The host will call `busy_time`. |
// | `DRIVER.NAME` | text | A setting of the vendor's own, as the application gave it: `acme.clock` for the driver `acme`. `open` ignores a name that it does not know, and fails for a value that it cannot use. Since ABI 1.1. |
typedef struct OpdockProperty {
  // A NUL-terminated name.
  const char *key;
  // Its value.
  struct OpdockValue value;
} OpdockProperty;

// A handle from `allocate`. The host never looks behind it, and any value but null is allowed.
typedef void *OpdockBuffer;

// A view of a buffer. Element `i` lies `offset + sum(i[d] * strides[d])` elements into it.
//
// A tensor that reaches a driver has at least one element, and lies within its buffer.
typedef struct OpdockTensor {
  // Where the elements are.
  OpdockBuffer buffer;
  // What they are.
  OpdockDType dtype;
  // The length of `shape` and `strides`; 0 for a single element.
  uint32_t rank;
  // In elements.
  int64_t offset;
  // The extents, outermost first.
  const int64_t *shape;
  // In elements, never negative. An input's may be 0; an output never overlaps itself.
  const int64_t *strides;
} OpdockTensor;

// What the host does for a plugin. It lives as long as the process, and no entry is null.
//
// The table grows at its end: use a later entry only if `size` covers it. A service that takes
// a call must be used on the thread of that call, before it returns.
typedef struct OpdockServices {
  // `sizeof(OpdockServices)` as the host was built.
  size_t size;
  // Logs a NUL-terminated line, from any thread.
  void (*log)(OpdockLogLevel level, const char *line);
  // Describes one subject, from a slot that says it declares them. The host copies what it
  // keeps.
  void (*declare)(struct OpdockCall *call,
                  OpdockSubject subject,
                  const struct OpdockProperty *properties,
                  size_t count);
  // Lends a buffer with undefined content to the work of this `run_kernel` or
  // `launch_program`. The host takes it back, and may call `allocate` and `free` meanwhile. On
  // any status but OK, return that status; so ask before writing anything.
  OpdockStatus (*scratch)(struct OpdockCall *call, uint64_t bytes, OpdockBuffer *buffer);
  // Allocates output `index` of this `run_kernel`, one that arrived absent because its size
  // depends on the data. It is contiguous at offset 0, and `tensor` is valid until the call
  // returns; its buffer is null if it has no elements. Statuses are as for `scratch`.
  OpdockStatus (*output)(struct OpdockCall *call,
                         size_t index,
                         const int64_t *shape,
                         uint32_t rank,
                         struct OpdockTensor *tensor);
} OpdockServices;

// The last argument of every slot. The host owns it, and it lives until the slot returns.
typedef struct OpdockCall {
  // The same table that the entry was given.
  const struct OpdockServices *services;
  // The host's own state.
  void *host;
  // Names the work of an `upload`, `copy`, `run_kernel`, `launch_program`, `upload_pinned` or
  // `download_pinned`. It is above 0, and rises from call to call on a device.
  uint64_t submission;
  // Set with `OPDOCK_STATUS_DEFERRED_FAILURE`. Left at 0, it fails all the work since the last
  // `synchronize` that succeeded.
  uint64_t failed_submission;
  // Which of its declared variants a kernel or a program runs.
  uint32_t variant;
  // With any status but OK, the driver writes the cause here: UTF-8, NUL-terminated.
  char message[OPDOCK_MESSAGE_CAPACITY];
} OpdockCall;

// A handle from `open`.
typedef void *OpdockDevice;

// The operands of one call of a named kernel.
//
// Names and semantics are ATen's. The host has validated the call, and has staged each tensor to
// fit what the kernel declared. Tensors may share a buffer, but an output shares no element with
// another tensor, unless the kernel declared `in_place`.
//
// A **pointwise** kernel is named without overload or underscore (`mul`) and serves every form
// of its operator. Its arguments are those of the form that takes tensors (`mul.Tensor`). The
// operands have the output's shape and one dtype, but for a mask, which is bool. An operand that is a
// number may have any number's tag, and f16 and bf16 use it as an f32. `copy(src)`, `fill(value)`
// and `zero()` have no `self`, and `copy` converts between any two of its dtypes. The `value` of
// `fill` and `masked_fill` is always a number.
//
// **Any other** kernel has its operator's full name (`_foreach_mul_.Scalar`, `sort.stable`) and
// its schema's arguments, with the defaults filled in. There is one output for each value that
// the schema returns, but none for an argument that it mutates and returns. An output is absent
// if the call does not want it, or if its size depends on the data: see `OpdockServices.output`.
//
// A **custom** operator, which an application defines or a plugin brings, has a namespace
// (`acme::horner`). Its kernel follows the same two rules.
//
// The **core** is programs and the five kernels below, on which every operator can run. Their
// outputs are contiguous. An index is an i64. "Wide" means i32, i64, f32 or f64, since the host
// widens any other dtype first.
//
// `core::matmul(a [B, M, K], b [B, K, N]) -> [B, M, N]`, wide, f16 or bf16: one matrix product
// for each of B. f16 and bf16 accumulate in f32 at least, and round once. Integers wrap.
//
// `core::gather(source [O, N, I], index [O, M, I]) -> [O, M, I]`, any dtype:
// `out[o, m, i] = source[o, index[o, m, i], i]`, or zero where the index is not in `0..N`.
//
// `core::scatter(target [O, N, I], index [O, M, I], source [O, M, I], reduction) -> ()` combines
// each `source[o, m, i]` into `target[o, index[o, m, i], i]`, in any order, and skips an index
// that is not in `0..N`. `OPDOCK_REDUCTION_NONE` replaces, in any dtype, and any one of several
// duplicates wins. The other reductions are wide, and lose no duplicate.
//
// `core::scan(source [O, N, I], reduction) -> [O, N, I]`, wide: `out[o, n, i]` combines
// `source[o, 0..=n, i]`, associated in any way. The reduction is never `OPDOCK_REDUCTION_NONE`.
//
// `core::sort(keys [R, N], descending) -> (values [R, N], indices [R, N])`, wide: sorts each
// row, and gives the column that each value came from. Equal keys keep their order, descending
// too. -0 equals 0; every NaN equals every other and is above infinity, whatever its sign.
//
// **A product that keeps its width** is optional. Since ABI 1.1. Without it the host widens f16
// and bf16 factors to f32, wherever their product must not be rounded.
//
// `core::matmul_add(a [B, M, K], b [B, K, N], addend? [B, M, N], out [B, M, N]) -> ()`, in the
// dtypes of `core::matmul`: writes `a @ b + addend` to `out`, whose old content is ignored.
// `addend` and `out` each have the factors' dtype, or f32 if that is f16 or bf16. The sum, the
// addend included, is kept in f32 at least and rounded once. If the kernel is `strided`, `out` has
// any strides, and a bias is an addend with strides of 0. `addend` may be the very view that `out`
// is, which accumulates; no other argument shares an element with `out`.
//
// **Attention** has two optional kernels, on floats. Since ABI 1.1.
//
// `_attention(query [B, H, L, E], key [B, G, S, E], value [B, G, S, V], mask, dropout_p,
// is_causal, scale, seed, call) -> (output [B, H, L, V], logsumexp [B, H, L])`. G divides H, and
// query head `h` uses head `h / (H / G)` of `key` and `value`. The score of query `i` for key `j`
// is `scale * dot(query[i], key[j]) + mask[i, j]`. With `is_causal` it is -infinity where `j > i`.
// `logsumexp[i]` is `log(sum(exp(score[i])))`, in f32 (f64 for f64), or 0 if every score is
// -infinity. The weights are `exp(score[i, j] - logsumexp[i])`, and `output` is `(weights *
// factor) @ value`. Scores and sums are f32 at least. Weights, and the gradients of scores, may be
// rounded to the operands' dtype for a product.
//
// `mask` is absent, or has rank 4 and broadcasts to `[B, H, L, S]`. It is f32, of the operands'
// dtype, or bool, where true stands for 0 and false for -infinity.
//
// `factor` is dropout's. Each weight takes the first word of one block of Philox4x32-10. The key
// is the 64 bits of `seed`, and the counter those of the weight's row-major index in `[B, H, L,
// S]` and then those of `call`, low words first. `factor` is 0 if that word is below
// `floor(dropout_p * 2^32)`, and else `1 / (1 - dropout_p)`.
//
// `_attention_backward(query, key, value, mask, dropout_p, is_causal, scale, seed, call, output,
// logsumexp, grad_output, output_mask) -> (grad_query, grad_key, grad_value, grad_mask)` computes
// the weights and factors again, from `logsumexp` as given. The gradient of a score is
// `weights[i, j] * (factor[i, j] * dot(grad_output[i], value[j]) - dot(grad_output[i],
// output[i]))`. Each result has its operand's shape and dtype, and is absent unless its flag in
// `output_mask` is set.
//
// **Quantized weights** have three optional kernels, whose `dtypes` are those of `self`. Sums are
// f32 at least, and the scales have the dtype of `self`. Since ABI 1.1.
//
// `_weight_int8pack_mm(self [M, K], mat2 [N, K], scales [N]) -> [M, N]`, with `mat2` in i8:
// `out[m, n]` is `scales[n] * dot(self[m], mat2[n])`.
//
// `_weight_int4pack_mm(self [M, K], mat2 [N, K / 2], G, scales [K / G, N, 2]) -> [M, N]`, with
// `mat2` in u8, where G is 32, 64, 128 or 256. Byte `[n, j]` has the code of weight `[n, 2 * j]` in
// its high half, and that of `[n, 2 * j + 1]` in its low one. Weight `[n, k]` is `(code - 8) *
// scales[k / G, n, 0] + scales[k / G, n, 1]`, and may be rounded to the dtype of `self`.
//
// `w4a8_mm` has the same arguments, and first rounds `self` to 8 bits, so that it can multiply
// integers. Each 32 neighbours in a row share a `step`: their greatest magnitude divided by 127,
// but no less than 2^-126. An element `x` counts as `round(x / step) * step`, with ties to even,
// and that may be rounded to the dtype of `self`. An infinity in a row of `self` makes its results
// NaN. If `self` is f32, `scales` may also be bf16.
//
// **Rotary embedding** is an optional kernel, on floats. Since ABI 1.1.
//
// `rotary_embedding(input [.., E], cos [.., R], sin [.., R], interleaved) -> [.., E]`, with `2 * R
// <= E`. `cos` and `sin` broadcast over the other dimensions, and have the dtype of `input`, or f32
// if that is f16 or bf16. Angle `r` turns the features `(x, y)` at `r` and `r + R`, or at `2 * r`
// and `2 * r + 1` if `interleaved`, into `(x * cos - y * sin, x * sin + y * cos)`, computed in f32
// at least. Features from `2 * R` on are copied.
typedef struct OpdockKernelOperands {
  // In the schema's order.
  const struct OpdockValue *arguments;
  // The length of `arguments`.
  size_t argument_count;
  // Each a tensor, a list of tensors, or absent. Their content is undefined until written.
  const struct OpdockValue *outputs;
  // The length of `outputs`.
  size_t output_count;
} OpdockKernelOperands;

// Defines one value, which later instructions name by this one's index.
typedef struct OpdockInstruction {
  // An `OPDOCK_OP_` code.
  OpdockOpcode opcode;
  // The value's type: bool, i32, i64, u32, u64, f32 or f64.
  OpdockDType dtype;
  // `a`, `b` and `c`: earlier instructions. Those that the opcode lacks are 0.
  uint32_t operands[3];
  // See the opcode.
  uint64_t immediate;
} OpdockInstruction;

// One input of a program.
typedef struct OpdockInput {
  // An `OPDOCK_INPUT_` code.
  OpdockInputKind kind;
  // The dtype in memory; i64 for a position.
  OpdockDType dtype;
} OpdockInput;

// One output of a program.
typedef struct OpdockOutput {
  // The instruction to store. It has the type that `dtype` loads as.
  uint32_t value;
  // The dtype in memory. A store rounds to f16 or bf16, ties to even, and wraps an integer.
  OpdockDType dtype;
  // How to combine the values along the reduced dimensions before the store, which replaces
  // what was there. Either every output reduces or none does. Values that are reduced are i32,
  // i64, f32 or f64.
  OpdockReduction reduction;
} OpdockOutput;

// A typed, straight-line program. It holds no shape, stride or scalar: those come with a launch.
typedef struct OpdockProgram {
  // In the order of evaluation.
  const struct OpdockInstruction *instructions;
  // The length of `instructions`.
  size_t instruction_count;
  // This many leading instructions are the same for every element of a group, so they may be
  // evaluated once for it. Every scalar, constant and uniform input is among them.
  size_t prologue_count;
  // What `OPDOCK_OP_INPUT` reads.
  const struct OpdockInput *inputs;
  // The length of `inputs`.
  size_t input_count;
  // What the program stores.
  const struct OpdockOutput *outputs;
  // The length of `outputs`, at least 1.
  size_t output_count;
  // The number of scalars in each group.
  size_t scalar_count;
} OpdockProgram;

// A handle from `prepare_program`.
typedef void *OpdockPrepared;

// Where an input or output lies: as in `OpdockTensor`, with the shape of its group.
typedef struct OpdockOperand {
  // Null for a position.
  OpdockBuffer buffer;
  // In elements.
  int64_t offset;
  // One for each dimension of the group, in elements.
  const int64_t *strides;
} OpdockOperand;

// One set of operands, over whose shape a program runs. A launch takes a list of these.
//
// No group of a launch writes what another reads or writes, so they may run in any order. Within
// a group whose outputs have no `reduction`, an output may be the very view that an input is: read
// an element's inputs for the last time before storing its outputs, and likewise a row's. Outputs
// overlap nothing else.
//
// The host has merged the dimensions that it could. It orders the kept ones by the first output's
// strides, falling, and then the reduced ones by those of the first input that moves along them.
typedef struct OpdockGroup {
  // At least 1.
  uint32_t rank;
  // This many of the last dimensions are reduced. It is at least 1 in a row program, and in one
  // whose outputs have a `reduction`, and so strides of 0 along these. Else it is 0.
  uint32_t reduced_rank;
  // The extents, each at least 1.
  const int64_t *shape;
  // The program's inputs, then its outputs.
  const struct OpdockOperand *operands;
  // What `OPDOCK_OP_SCALAR` reads.
  const union OpdockNumber *scalars;
} OpdockGroup;

// A handle from `record_event`.
typedef void *OpdockEvent;

// A handle from `allocate_pinned`. It may be the block's address.
typedef void *OpdockPinned;

// A driver. The slots from `list_devices` to `download` are required; any other may be null.
//
// **Growth.** The table grows at its end, and a code never changes its meaning. A host reads as
// much of the table as both sides know, so any 1.x plugin loads in any 1.x host.
//
// **Ownership.** Every pointer that a slot is given belongs to the host and is valid until the
// slot returns. Handles belong to the driver. Nothing may unwind out of a slot.
//
// **Order.** An open device is one in-order queue. A driver with `synchronize` may return before
// the work is done; one without has finished when it returns.
//
// **Threads.** No handle is tied to a thread. `allocate` and `free` may be called at any time,
// from several threads at once and from within a service. A slot marked "at any time" may also
// run beside any other, itself included. The host calls a device's other slots one at a time.
// Slots of different open devices, and those that take no device, may all run at once, and one
// index may be open several times.
typedef struct OpdockPlugin {
  // `sizeof(OpdockPlugin)`.
  size_t size;
  // `OPDOCK_ABI_VERSION`.
  const char *abi_version;
  // Names the driver's devices: `name:0`, `name:1`. ASCII letters, digits, `_` and `-`.
  const char *name;
  // The driver's semantic version. Of two plugins with one name, the host takes the newer.
  const char *version;
  // Null in C. The Rust SDK points it at its type layouts, for the host to check.
  const void *rust_layout;
  // Declares each device as an `OPDOCK_SUBJECT_DEVICE`. If there can be none, it fails with a
  // message that says what is missing.
  OpdockStatus (*list_devices)(struct OpdockCall *call);
  // Opens the device with that index. For the options, see `OpdockProperty`.
  OpdockStatus (*open)(uint32_t index,
                       const struct OpdockProperty *options,
                       size_t option_count,
                       OpdockDevice *device,
                       struct OpdockCall *call);
  // Waits for queued work and closes the device. All that was made on it is already gone.
  OpdockStatus (*close)(OpdockDevice device, struct OpdockCall *call);
  // Makes a buffer of at least one byte, with undefined content, aligned as any of the
  // device's kernels needs. A size that it cannot give is `OPDOCK_STATUS_OUT_OF_MEMORY`.
  OpdockStatus (*allocate)(OpdockDevice device,
                           uint64_t bytes,
                           OpdockBuffer *buffer,
                           struct OpdockCall *call);
  // Gives a buffer back. Queued work that uses it must still finish.
  OpdockStatus (*free)(OpdockDevice device, OpdockBuffer buffer, struct OpdockCall *call);
  // Writes a non-empty byte range of a buffer. It has read `source` when it returns.
  OpdockStatus (*upload)(OpdockDevice device,
                         OpdockBuffer buffer,
                         uint64_t offset,
                         const uint8_t *source,
                         size_t bytes,
                         struct OpdockCall *call);
  // Waits for queued work, and reads a non-empty byte range of a buffer.
  OpdockStatus (*download)(OpdockDevice device,
                           OpdockBuffer buffer,
                           uint64_t offset,
                           uint8_t *target,
                           size_t bytes,
                           struct OpdockCall *call);
  // Waits for queued work. It reports each submission that failed once, one in each call, and
  // the host calls again until it succeeds. Work that was queued behind a failure still runs.
  OpdockStatus (*synchronize)(OpdockDevice device, struct OpdockCall *call);
  // Copies between two byte ranges on the device, which do not overlap.
  OpdockStatus (*copy)(OpdockDevice device,
                       OpdockBuffer target,
                       uint64_t target_offset,
                       OpdockBuffer source,
                       uint64_t source_offset,
                       uint64_t bytes,
                       struct OpdockCall *call);
  // Waits for queued work, and gives the nanoseconds that the device has spent on kernels and
  // programs since `open`. It may decline unless `open` had the option `profiling`.
  OpdockStatus (*busy_time)(OpdockDevice device, uint64_t *nanoseconds, struct OpdockCall *call);
  // Declares each named kernel as an `OPDOCK_SUBJECT_KERNEL`. It needs `run_kernel`.
  OpdockStatus (*list_kernels)(OpdockDevice device, struct OpdockCall *call);
  // Runs the kernel with that index.
  OpdockStatus (*run_kernel)(OpdockDevice device,
                             size_t kernel,
                             const struct OpdockKernelOperands *operands,
                             struct OpdockCall *call);
  // Declares one `OPDOCK_SUBJECT_PROGRAMS`. It needs the three slots that follow.
  OpdockStatus (*describe_programs)(OpdockDevice device, struct OpdockCall *call);
  // Makes a program ready to launch. Compiling may wait until its first launch.
  OpdockStatus (*prepare_program)(OpdockDevice device,
                                  const struct OpdockProgram *program,
                                  OpdockPrepared *prepared,
                                  struct OpdockCall *call);
  // Runs a program over one or more groups.
  OpdockStatus (*launch_program)(OpdockDevice device,
                                 OpdockPrepared prepared,
                                 const struct OpdockGroup *groups,
                                 size_t group_count,
                                 struct OpdockCall *call);
  // Gives a prepared program back. Queued launches of it must still finish.
  OpdockStatus (*release_program)(OpdockDevice device,
                                  OpdockPrepared prepared,
                                  struct OpdockCall *call);
  // Declares each operator that the plugin brings as an `OPDOCK_SUBJECT_OPERATOR`. It needs
  // `infer_outputs`. A kernel with the operator's name runs it.
  OpdockStatus (*list_operators)(struct OpdockCall *call);
  // The shape rule of the operator with that index: declares each tensor that the call returns
  // as an `OPDOCK_SUBJECT_OUTPUT`, or fails with a message that says what is wrong with the
  // call. The arguments are as in `OpdockKernelOperands` and have their schema's types, but a
  // tensor may be empty, and its buffer means nothing. No device need be open.
  OpdockStatus (*infer_outputs)(size_t index,
                                const struct OpdockValue *arguments,
                                size_t argument_count,
                                struct OpdockCall *call);
  // Gives the bytes that are free on the device now, after what every process holds: at most
  // its `memory`. It may decline. At any time. This slot and all below came with ABI 1.1.
  OpdockStatus (*free_memory)(OpdockDevice device, uint64_t *bytes, struct OpdockCall *call);
  // Makes an event, which is complete once all the work that is queued now has ended, in
  // success or failure. It does not wait. Unless `timed` is 0, the event also notes when the
  // device reached it; a driver that cannot may decline. It needs the four slots that follow.
  OpdockStatus (*record_event)(OpdockDevice device,
                               uint32_t timed,
                               OpdockEvent *event,
                               struct OpdockCall *call);
  // Sets `complete` to 1 if the event is, and else to 0. It does not wait, but it starts work
  // that the driver holds back, so that polling ends. At any time.
  OpdockStatus (*query_event)(OpdockDevice device,
                              OpdockEvent event,
                              uint32_t *complete,
                              struct OpdockCall *call);
  // Waits until the event is complete. If work before it has failed and `synchronize` has yet
  // to report that, it then gives `OPDOCK_STATUS_DEFERRED_FAILURE`, and `synchronize` still
  // reports the failure. It may do so for later work too. At any time.
  OpdockStatus (*wait_event)(OpdockDevice device, OpdockEvent event, struct OpdockCall *call);
  // Gives the time between two timed events that are complete, idle time included. `start` is
  // `end`, or was recorded before it. At any time.
  OpdockStatus (*elapsed_time)(OpdockDevice device,
                               OpdockEvent start,
                               OpdockEvent end,
                               uint64_t *nanoseconds,
                               struct OpdockCall *call);
  // Gives an event back, which need not be complete. At any time.
  OpdockStatus (*release_event)(OpdockDevice device, OpdockEvent event, struct OpdockCall *call);
  // Makes a block of at least one byte of the host's memory, which the device can copy to and
  // from while the host goes on. Its content is undefined, and the host reads and writes it at
  // `address`, a multiple of `OPDOCK_PINNED_ALIGNMENT`. A size that it cannot give is
  // `OPDOCK_STATUS_OUT_OF_MEMORY`. At any time. It needs events, and the three slots that
  // follow, none of which can decline.
  OpdockStatus (*allocate_pinned)(OpdockDevice device,
                                  size_t bytes,
                                  OpdockPinned *pinned,
                                  uint8_t **address,
                                  struct OpdockCall *call);
  // Gives back a block that no queued copy uses. At any time.
  OpdockStatus (*free_pinned)(OpdockDevice device, OpdockPinned pinned, struct OpdockCall *call);
  // Queues a copy of a non-empty byte range from a pinned block to a buffer, and does not wait.
  // The copy reads the block at its place in the queue, so after any earlier download to it.
  // The host does not write the range until a later event is complete.
  OpdockStatus (*upload_pinned)(OpdockDevice device,
                                OpdockBuffer target,
                                uint64_t target_offset,
                                OpdockPinned source,
                                size_t source_offset,
                                size_t bytes,
                                struct OpdockCall *call);
  // Queues a copy of a non-empty byte range from a buffer to a pinned block, and does not wait.
  // The host does not touch the range until a later event is complete.
  OpdockStatus (*download_pinned)(OpdockDevice device,
                                  OpdockPinned target,
                                  size_t target_offset,
                                  OpdockBuffer source,
                                  uint64_t source_offset,
                                  size_t bytes,
                                  struct OpdockCall *call);
} OpdockPlugin;

// The type of `opdock_plugin`. It may be called more than once, and returns a table that lives
// as long as the process. Work that can fail belongs in `list_devices` or `open`.
typedef const struct OpdockPlugin *(*OpdockEntry)(const struct OpdockServices *services);

// One byte, 0 or 1.
#define OPDOCK_DTYPE_BOOL 1

// `uint8_t`.
#define OPDOCK_DTYPE_U8 2

// `int8_t`.
#define OPDOCK_DTYPE_I8 3

// `int16_t`.
#define OPDOCK_DTYPE_I16 4

// `int32_t`.
#define OPDOCK_DTYPE_I32 5

// `int64_t`.
#define OPDOCK_DTYPE_I64 6

// IEEE 754 binary16.
#define OPDOCK_DTYPE_F16 7

// The upper half of a binary32.
#define OPDOCK_DTYPE_BF16 8

// `float`.
#define OPDOCK_DTYPE_F32 9

// `double`.
#define OPDOCK_DTYPE_F64 10

// `uint32_t`. Only inside programs: no tensor has it.
#define OPDOCK_DTYPE_U32 11

// `uint64_t`. Only inside programs: no tensor has it.
#define OPDOCK_DTYPE_U64 12

// An optional value that was left out.
#define OPDOCK_VALUE_ABSENT 0

// `number.integer`, 0 or 1.
#define OPDOCK_VALUE_BOOL 1

// `number.integer`. A dtype travels as its code.
#define OPDOCK_VALUE_INTEGER 2

// `number.real`.
#define OPDOCK_VALUE_REAL 3

// `data` points to `length` bytes of UTF-8, with no terminator.
#define OPDOCK_VALUE_TEXT 4

// `data` points to `length` of `int64_t`.
#define OPDOCK_VALUE_INTEGERS 5

// `data` points to one `OpdockTensor`.
#define OPDOCK_VALUE_TENSOR 6

// `data` points to `length` of `OpdockValue`.
#define OPDOCK_VALUE_LIST 7

// A device. Its index is the number of devices that this call declared before it.
//
// | Key | Value | Default | Meaning |
// | --- | --- | --- | --- |
// | `description` | text | empty | The hardware's identity. |
// | `runtime_version` | text | empty | The version of the software beneath the driver. |
// | `memory` | integer | unknown | Bytes in all. |
// | `max_allocation` | integer | unknown | Bytes in the largest buffer. |
// | `block_bytes` | integer | `memory` / 128, from 16 MiB to 1 GiB | About the most bytes of temporaries in each block that the host cuts attention, convolution and the like into. Small blocks stay in a cache, and large ones take few launches. Since ABI 1.1. |
// | `dtypes` | integers | all ten | The dtypes that its kernels and programs load and store. Any other is only uploaded and downloaded. |
// | `compute_types` | integers | all seven | The types of the values that it computes with. |
// | `flushes_subnormals` | bool | false | A subnormal f32 or f64 may be read or written as zero. |
// | `is_cpu` | bool | false | It computes on the host's own processor, so an application that asks for the best device gets an accelerator first. Since ABI 1.1. |
// | `unavailable` | text | absent | Why it cannot be opened, and what would help. |
#define OPDOCK_SUBJECT_DEVICE 1

// A named kernel. Its index is the number of kernels that this call declared before it.
//
// | Key | Value | Default | Meaning |
// | --- | --- | --- | --- |
// | `name` | text | required | The operator that it implements. |
// | `dtypes` | integers | required | The dtypes that it takes: as operands if it is pointwise, else as its first tensor. |
// | `strided` | bool | false | It takes any strides. Else every tensor is contiguous. |
// | `alignment` | integer | 1 | Every tensor's offset is a multiple of this many bytes, a power of two. |
// | `max_rank` | integer | 16 | The largest rank that it takes. |
// | `in_place` | bool | false | A pointwise kernel's output may be the very view that an input is. |
// | `immediates` | bool | false | Any operand of a pointwise kernel but the first may be a number. |
// | `variants` | list of texts | one | Interchangeable implementations, the default first. |
// | `reduced_precision` | bool | false | It is held to the suite's looser bounds. |
// | `constraints` | integers | none | The extents that it takes, five integers for each constraint. Since ABI 1.1. |
//
// A **constraint** is `argument, dimension, multiple, least, greatest`: along that dimension, each
// tensor of that argument has an extent that is a multiple of `multiple`, at least `least`, and at
// most `greatest` unless that is 0. Arguments count from 0, and a negative dimension from the end.
// A dimension that a tensor lacks has extent 1. So `{0, 2, 64, 1, 4096}` on `core::matmul` says
// that K is one of 64, 128, ... 4096. The host refuses a device whose constraints no call can meet.
//
// The host pads or cuts the calls of a core kernel to fit, and gives any other call that does not
// fit to the next route. A host of ABI 1.0 knows no constraints, so the kernel must check its
// extents, and answer `OPDOCK_STATUS_DECLINED` outside them. The Rust SDK does that for it.
#define OPDOCK_SUBJECT_KERNEL 2

// The programs that a device runs. The host splits, expands or reroutes a program to fit.
//
// | Key | Value | Default | Meaning |
// | --- | --- | --- | --- |
// | `opcodes` | integers | required | The instructions that it has, in each of the device's `compute_types`. |
// | `reductions` | bool | false | A program may end in a reduction. |
// | `max_rank` | integer | 16 | The largest rank of a group; at least 2. |
// | `max_operands` | integer | no limit | Inputs and outputs together; at least 4. |
// | `max_instructions` | integer | no limit | At least 8. |
// | `variants` | list of texts | one | Interchangeable implementations, the default first. |
// | `reduced_precision` | bool | false | It is held to the suite's looser bounds. |
// | `never_contracts` | bool | false | In every variant, a product is rounded before an addition, subtraction or sum uses it. So the host fuses operators with no `OPDOCK_OP_BARRIER` between them. Since ABI 1.1. |
// | `max_row` | integer | absent | It runs row programs, whose rows have at most this many elements; at least 1. It needs `reductions`, and `OPDOCK_OP_REDUCE` among its `opcodes`. The host cuts any other row program at each reduction. Since ABI 1.1. |
#define OPDOCK_SUBJECT_PROGRAMS 3

// An operator that a plugin brings. Its index is the number that this call declared before it.
//
// | Key | Value | Default | Meaning |
// | --- | --- | --- | --- |
// | `schema` | text | required | In ATen's notation, under a namespace: `acme::horner(Tensor x, float[] coefficients) -> Tensor`. It returns `()`, new tensors, or one `Tensor[]`. |
#define OPDOCK_SUBJECT_OPERATOR 4

// One new, contiguous tensor that a call of a plugin's operator returns, in the schema's order.
//
// | Key | Value | Default | Meaning |
// | --- | --- | --- | --- |
// | `dtype` | integer | required | Its dtype. |
// | `shape` | integers | none | Its extents. With one of -1 its size depends on the data, and the kernel allocates it; not in a list. |
#define OPDOCK_SUBJECT_OUTPUT 5

// Done, or queued.
#define OPDOCK_STATUS_OK 0

// Nothing was written, and the host takes the next route. It is the answer to any code or tag
// that the driver does not know. The seven required slots cannot decline.
#define OPDOCK_STATUS_DECLINED 1

// Nothing was written. The host empties its pool and tries once more.
#define OPDOCK_STATUS_OUT_OF_MEMORY 2

// The call failed, and what it should have written is undefined.
#define OPDOCK_STATUS_FAILED 3

// From `synchronize`: the queued work that `failed_submission` names has failed. From
// `wait_event`: `synchronize` has such a failure to report.
#define OPDOCK_STATUS_DEFERRED_FAILURE 4

// Every buffer's content is gone, and no copy touches a pinned block any more. `close` and the
// slots that give something back must still work, and the device may be opened again.
#define OPDOCK_STATUS_DEVICE_LOST 5

// Something failed.
#define OPDOCK_LOG_ERROR 1

// Something needs the user's attention.
#define OPDOCK_LOG_WARN 2

// Progress.
#define OPDOCK_LOG_INFO 3

// Detail for the driver's author.
#define OPDOCK_LOG_DEBUG 4

// They do not.
#define OPDOCK_REDUCTION_NONE 0

// Their sum, in any order and in at least their own precision. Integers wrap. A zero may
// have either sign.
#define OPDOCK_REDUCTION_SUM 1

// Their product, likewise.
#define OPDOCK_REDUCTION_PRODUCT 2

// The least, or NaN if any is NaN. Either of -0 and 0 may stand for both.
#define OPDOCK_REDUCTION_MIN 3

// The greatest, likewise.
#define OPDOCK_REDUCTION_MAX 4

// The current element of input `immediate`.
#define OPDOCK_OP_INPUT 1

// Scalar `immediate` of the group: its `real` rounded to a floating type, else its `integer`
// wrapped to the type. A bool is 0 or 1.
#define OPDOCK_OP_SCALAR 2

// `immediate` itself: the bits of a `double` that a floating type holds exactly, else an
// integer whose low bits count.
#define OPDOCK_OP_CONSTANT 3

// `a` converted from any type. To a float it rounds to nearest, ties to even. Between integers it
// extends by `a`'s signedness, or wraps. A float truncates to an integer, with any result (but no
// trap) for NaN or out of range. To bool it is `a != 0`, and from bool 0 or 1.
#define OPDOCK_OP_CAST 4

// The bits of `a`, a number of the same width.
#define OPDOCK_OP_BITCAST 5

// `a` stored as dtype `immediate` and loaded again: an f32 as f16 or bf16, an i32 as u8, i8 or i16.
#define OPDOCK_OP_NARROW 6

// `a ? b : c`, where `a` is a bool.
#define OPDOCK_OP_SELECT 7

// The rounding barrier: the float `a`, rounded to its type. No addition, subtraction or sum that
// uses it is fused with a multiplication that made `a`. Since ABI 1.1, and optional.
//
// The host puts it between one operator's product and the next operator's sum, so that both run
// in one program and give what they would in two. For a driver that has neither this opcode nor
// `never_contracts`, it launches two.
#define OPDOCK_OP_BARRIER 8

// `a` at every element of the row, combined by the `OpdockReduction` in `immediate`, on i32, i64,
// f32 or f64. Since ABI 1.1, and only for a driver that declares `max_row`.
//
// It makes its program a **row program**: softmax, a norm or its gradient in one launch that
// reads each input from memory once. A *row* is the elements of a group that differ only along
// the reduced dimensions. A value is *per element* if it depends on a tensor or position input
// other than through this opcode. Any other is the same along a row.
//
// No output of a row program has a `reduction`. One whose value is per element has the group's
// shape. Any other has one element for each row, and strides of 0 along the reduced dimensions.
#define OPDOCK_OP_REDUCE 9

// `a + b`, on numbers.
#define OPDOCK_OP_ADD 16

// `a - b`, on numbers.
#define OPDOCK_OP_SUB 17

// `a * b`, on numbers.
#define OPDOCK_OP_MUL 18

// `a / b`, on numbers, correctly rounded. Integers truncate; `a / 0` is 0 and `MIN / -1` is `MIN`.
#define OPDOCK_OP_DIV 19

// C's `fmod` or `%`, on numbers, exact. For integers, `a % 0` and `MIN % -1` are 0.
#define OPDOCK_OP_REM 20

// `-a`, on floats and signed integers.
#define OPDOCK_OP_NEG 21

// `|a|`, on floats and signed integers.
#define OPDOCK_OP_ABS 22

// The lesser number, or NaN if either is NaN. Either of -0 and 0 may stand for both.
#define OPDOCK_OP_MIN 23

// The greater number, likewise.
#define OPDOCK_OP_MAX 24

// C's `pow` on floats, within 16 ULP. On signed integers a negative power is 0, unless `a` is
// 1 or -1.
#define OPDOCK_OP_POW 25

// The upper half of the full product of two unsigned integers.
#define OPDOCK_OP_MUL_HIGH 26

// `a & b`, on integers and bool.
#define OPDOCK_OP_AND 32

// `a | b`, on integers and bool.
#define OPDOCK_OP_OR 33

// `a ^ b`, on integers and bool.
#define OPDOCK_OP_XOR 34

// `~a` on integers, `!a` on bool.
#define OPDOCK_OP_NOT 35

// `a << b`, on integers. It is 0 if `b`, read as unsigned, is the width or more.
#define OPDOCK_OP_SHL 36

// `a >> b`, on integers, arithmetic if signed. An oversized `b` shifts every bit out.
#define OPDOCK_OP_SHR 37

// The bool `a == b`, on numbers.
#define OPDOCK_OP_EQ 48

// The bool `a != b`, on numbers; true for NaN.
#define OPDOCK_OP_NE 49

// The bool `a < b`, on numbers.
#define OPDOCK_OP_LT 50

// The bool `a <= b`, on numbers.
#define OPDOCK_OP_LE 51

// Rounds a float down.
#define OPDOCK_OP_FLOOR 64

// Rounds a float up.
#define OPDOCK_OP_CEIL 65

// Rounds a float towards zero.
#define OPDOCK_OP_TRUNC 66

// Rounds a float to the nearest integer, ties to even.
#define OPDOCK_OP_ROUND 67

// C's `sqrt`, on floats, within 3 ULP.
#define OPDOCK_OP_SQRT 80

// C's `exp`, on floats, within 3 ULP.
#define OPDOCK_OP_EXP 81

// C's `expm1`, on floats, within 3 ULP.
#define OPDOCK_OP_EXPM1 82

// C's `log`, on floats, within 3 ULP.
#define OPDOCK_OP_LOG 83

// C's `log1p`, on floats, within 3 ULP.
#define OPDOCK_OP_LOG1P 84

// C's `log2`, on floats, within 3 ULP.
#define OPDOCK_OP_LOG2 85

// C's `log10`, on floats, within 3 ULP.
#define OPDOCK_OP_LOG10 86

// C's `sin`, on floats, within 4 ULP.
#define OPDOCK_OP_SIN 87

// C's `cos`, on floats, within 4 ULP.
#define OPDOCK_OP_COS 88

// C's `tan`, on floats, within 5 ULP.
#define OPDOCK_OP_TAN 89

// C's `tanh`, on floats, within 5 ULP.
#define OPDOCK_OP_TANH 90

// C's `atan2`, on floats, within 6 ULP.
#define OPDOCK_OP_ATAN2 91

// C's `erf`, on floats, within 16 ULP.
#define OPDOCK_OP_ERF 92

// C's `erfc`, on floats, within 16 ULP.
#define OPDOCK_OP_ERFC 93

// C's `lgamma`, on floats, within 16 ULP of the result or of 16, whichever is larger.
#define OPDOCK_OP_LGAMMA 94

// The element that its operand addresses. f16 and bf16 load as f32; u8, i8 and i16 as i32.
#define OPDOCK_INPUT_TENSOR 1

// Likewise, but every stride is 0, so the prologue may read it.
#define OPDOCK_INPUT_UNIFORM 2

// The i64 `offset + sum(i[d] * strides[d])` itself, with no buffer. This is how a program reads
// coordinates. Its offset and strides may be negative.
#define OPDOCK_INPUT_POSITION 3

// As a tensor, but every stride along the reduced dimensions is 0, so it may be read once for a
// row. Only a row program has one: see `OPDOCK_OP_REDUCE`. Since ABI 1.1.
#define OPDOCK_INPUT_ROW 4

#if defined(_WIN32)
#define OPDOCK_VISIBLE __declspec(dllexport)
#else
#define OPDOCK_VISIBLE __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
#define OPDOCK_EXPORT extern "C" OPDOCK_VISIBLE
#else
#define OPDOCK_EXPORT OPDOCK_VISIBLE
#endif

/* A plugin defines this one symbol: see OpdockEntry. */
OPDOCK_EXPORT const OpdockPlugin *opdock_plugin(const OpdockServices *services);

#endif
