//! Makes a large call of an operator or a program from a model's shape.

use anyhow::{Context, ensure};
use fastrand::Rng;
use opdock::check::work::factors;
use opdock::internal::testing::{self, Steering, Use, plain};
use opdock::{DType, Device, Operator, Tensor, Value};
use opdock_base::layout::Layout;
use opdock_plugin::Reduction;
use opdock_plugin::program::{InputKind, Opcode, Program};

use crate::case::{
    Argument, Call, Code, Group, Operand, View, kept_shape, per_row_outputs, row_major, values,
};
use crate::description::Declared;
use crate::oracle;

/// The most elements in a view of a saved call.
const MOST_ELEMENTS: i64 = 1 << 31;

/// A call without data, and the dtype of each of its storages.
pub(crate) struct Outline {
    pub(crate) call: Call,
    pub(crate) dtypes: Vec<DType>,
}

impl Outline {
    /// Refuses one from a file that no data could be drawn for.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let meta = oracle::device().meta()?.clone();
        let blank = |view: &View| {
            let dtype = self.dtypes.get(view.storage).context("a view has no dtype")?;
            let layout = Layout::new(&view.shape, &view.strides, view.offset)?;
            ensure!((1..=MOST_ELEMENTS).contains(&layout.numel()), "a view is empty, or too large");
            Ok(Tensor::empty(&meta, &view.shape, *dtype)?)
        };
        match &self.call {
            Call::Kernel { op, args, .. } => {
                let operator = Operator::named(op)?;
                testing::kernel_results(operator, &meta, &values(operator, args, &blank)?)?;
            }
            Call::Launch { program, groups } => {
                let fits = |it: &Group| {
                    it.operands.iter().all(|own| {
                        own.view().is_some_and(|view| {
                            view.shape.is_empty() || view.shape.len() == it.shape.len()
                        })
                    }) && it.operands.len() == program.inputs().len() + program.outputs().len()
                };
                ensure!(
                    matches!(&groups[..], [group] if fits(group)),
                    "a group does not fit the program"
                );
            }
        }
        self.call.views().into_iter().try_for_each(|view| blank(view).map(drop))
    }
}

/// Gives each tensor a storage of its own, after a guard zone.
struct Storages<'a> {
    declared: &'a Declared,
    /// Tensors start where nothing but the declared alignment holds.
    is_shifted: bool,
    tensors: Vec<Tensor>,
}

impl Storages<'_> {
    fn view(&mut self, tensor: &Tensor) -> View {
        let known = self.tensors.iter().position(|it| it.shares_storage(tensor));
        let storage = known.unwrap_or(self.tensors.len());
        self.tensors.extend(known.is_none().then(|| tensor.clone()));
        let (alignment, size) = (self.declared.alignment, tensor.dtype().size());
        let offset =
            (alignment.max(256) + usize::from(self.is_shifted) * alignment.max(size)) / size;
        let strides = if self.declared.strided {
            tensor.strides().to_vec()
        } else {
            row_major(tensor.shape())
        };
        View { storage, offset: offset as i64, shape: tensor.shape().to_vec(), strides }
    }

    fn argument(&mut self, value: &Value) -> Argument {
        value.as_tensor().map_or_else(
            || Argument::Plain(plain::write(value)),
            |it| Argument::Tensor(self.view(it)),
        )
    }

    fn outline(self, call: Call) -> Outline {
        Outline { call, dtypes: self.tensors.iter().map(Tensor::dtype).collect() }
    }
}

/// The arguments of one call, on the device `meta`. They start as a sample's, whose tensors a family
/// replaces by name.
pub(super) struct Builder {
    operator: &'static Operator,
    meta: Device,
    dtype: DType,
    random: Rng,
    values: Vec<Value>,
}

/// A tensor whose dimensions lie in that order, the outermost first.
fn ordered(meta: &Device, shape: &[i64], order: &[usize], dtype: DType) -> Option<Tensor> {
    let stored = Vec::from_iter(order.iter().map(|&dim| shape[dim]));
    let places =
        (0..shape.len()).map(|dim| order.iter().position(|&it| it == dim).map(|it| it as i64));
    Tensor::empty(meta, &stored, dtype).ok()?.permute(&places.collect::<Option<Vec<_>>>()?).ok()
}

/// The same tensor as a slice of one that is a little longer in that dimension.
fn sliced(
    meta: &Device,
    shape: &[i64],
    order: &[usize],
    dim: usize,
    dtype: DType,
) -> Option<Tensor> {
    let mut whole = shape.to_vec();
    // Rows keep their alignment, as in a slice of a fused projection.
    whole[dim] += if order.last() == Some(&dim) { 16 } else { 1 };
    ordered(meta, &whole, order, dtype)?.narrow(dim as i64, 0, shape[dim]).ok()
}

/// An operand of elementwise work: mostly dense, and else transposed, or a bias of some kind.
fn operand(meta: &Device, random: &mut Rng, shape: &[i64], dtype: DType) -> Option<Tensor> {
    let (mut order, mut own) = (Vec::from_iter(0..shape.len()), shape.to_vec());
    match (random.u8(..8), shape.len()) {
        (0, rank @ 2..) => order.swap(rank - 2, rank - 1),
        (1, rank @ 2..) => own[..rank - 1].fill(1),
        (2, rank @ 2..) => own[rank - 1] = 1,
        _ => {}
    }
    ordered(meta, &own, &order, dtype)?.expand(shape).ok()
}

impl Builder {
    fn op(&self) -> &'static str {
        self.operator.name()
    }

    /// Sets those of the arguments that the operator has. Each gets a value of its own.
    fn set<V: Into<Value>>(
        &mut self,
        names: &str,
        mut value: impl FnMut(&mut Self) -> Option<V>,
    ) -> Option<()> {
        for (slot, parameter) in testing::form(self.operator).parameters.iter().enumerate() {
            if names.split(' ').any(|name| name == parameter.name) {
                self.values[slot] = value(self)?.into();
            }
        }
        Some(())
    }

    fn option(&mut self, names: &str, value: impl Into<Value>) {
        let value = value.into();
        self.set(names, |_| Some(value.clone()));
    }

    fn dense(&self, shape: &[i64], dtype: DType) -> Option<Tensor> {
        Tensor::empty(&self.meta, shape, dtype).ok()
    }

    fn tensors(&mut self, names: &str, shape: &[i64]) -> Option<()> {
        self.set(names, |it| it.dense(shape, it.dtype))
    }

    /// As [`tensors`](Self::tensors), in the dtype that sums are kept in.
    fn statistics(&mut self, names: &str, shape: &[i64]) -> Option<()> {
        self.set(names, |it| it.dense(shape, it.wide()))
    }

    fn wide(&self) -> DType {
        if self.dtype.is_float() { self.dtype.loads_as().dtype() } else { self.dtype }
    }

    /// As [`tensors`](Self::tensors), all in that order of dimensions half of the time. One in six
    /// is a slice.
    fn often_permuted(&mut self, order: &[usize], all: &[(&str, &[i64])]) -> Option<()> {
        let order = if self.random.bool() { order.to_vec() } else { (0..order.len()).collect() };
        let tensor = |it: &mut Self, shape: &[i64]| match it.random.choice(&order[1..]) {
            Some(&dim) if it.random.u8(..6) == 0 && shape[dim] >= 16 => {
                sliced(&it.meta, shape, &order, dim, it.dtype)
            }
            _ => ordered(&it.meta, shape, &order, it.dtype),
        };
        all.iter().try_for_each(|(names, shape)| self.set(names, |it| tensor(it, shape)))
    }

    /// One of the gradients alone, which leaves more axes free, or all of them.
    fn gradients(&mut self, count: usize) {
        let only = self.random.usize(..3);
        self.option(
            "output_mask",
            Vec::from_iter((0..count).map(|at| only == 2 || only == at.min(1))),
        );
    }
}

pub(super) fn kernel(
    (operator, dtype): (&'static Operator, DType),
    (declared, is_shifted): (&Declared, bool),
    seed: u64,
    build: impl FnOnce(&mut Builder) -> Option<()>,
) -> Option<Outline> {
    let (device, form) = (oracle::device(), testing::form(operator));
    let elements = &|dtype: DType, count| vec![0; count * dtype.size()];
    let steering = Steering { seed, size: 8, long: false, elements };
    let mut values = testing::sample(operator, &device, dtype, steering).ok()?;
    values
        .iter_mut()
        .filter(|it| !form.pointwise && it.as_tensor().is_some())
        .for_each(|it| *it = Value::None);
    let (meta, random) = (device.meta().ok()?.clone(), Rng::with_seed(seed));
    let mut builder = Builder { operator, meta, dtype, random, values };
    build(&mut builder)?;
    let Builder { meta, values, .. } = builder;
    let outputs = testing::outputs(operator, &meta, dtype, &values).ok()?;
    let mut storages = Storages { declared, is_shifted, tensors: Vec::new() };
    let outputs = Vec::from_iter(outputs.iter().map(|output| storages.argument(output)));
    let args = form.parameters.iter().zip(&values).map(|(parameter, value)| {
        let is_output = parameter.usage == Use::Template;
        (
            parameter.name.to_owned(),
            if is_output { outputs[0].clone() } else { storages.argument(value) },
        )
    });
    let call = Call::Kernel { op: operator.name().to_owned(), args: args.collect(), outputs };
    call.views()
        .iter()
        .all(|view| view.shape.len() <= declared.max_rank)
        .then(|| storages.outline(call))
}

pub(super) fn product(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let (&[batch, rows, depth, columns], [left, right]) = (shape.as_array()?, factors(b.op())?);
    let outer = match b.op() {
        "addmv" => {
            (batch * rows == 1).then_some(())?;
            b.often_permuted(&[1, 0], &[(left, &[columns, depth])])?;
            return b.tensors("self", &[columns]).and(b.tensors(right, &[depth]));
        }
        "linear" => {
            b.tensors("weight", &[columns, depth]).and(b.tensors("bias", &[columns]))?;
            return b.tensors(left, &[batch, rows, depth]);
        }
        "mm" | "addmm" => (batch == 1).then_some(&[][..])?,
        _ => &[batch],
    };
    let matrices = |rows, columns| [outer, &[rows, columns]].concat();
    let transposed = if outer.is_empty() { &[1, 0][..] } else { &[0, 2, 1] };
    if left != "self" {
        let addend = if b.random.bool() { vec![columns] } else { matrices(rows, columns) };
        b.tensors("self", &addend)?;
    }
    b.often_permuted(transposed, &[(left, &matrices(rows, depth))])?;
    b.often_permuted(transposed, &[(right, &matrices(depth, columns))])?;
    // One weight for a batch of sequences, which a kernel takes for one tall matrix if it can.
    if batch > 1 && b.random.u8(..3) == 0 {
        let weight = b.dense(&[depth, columns], b.dtype)?.expand(&matrices(depth, columns)).ok()?;
        let sequences = sliced(&b.meta, &matrices(rows, depth), &[0, 1, 2], 1, b.dtype);
        b.set(right, |_| Some(weight.clone()))?;
        if b.random.u8(..4) > 0 {
            b.set(left, |_| sequences.clone())?;
        }
    }
    if b.random.u8(..4) > 0 {
        b.option("alpha beta", 1);
    }
    let dtype = if b.random.bool() { b.dtype } else { b.wide() };
    let (out, bias) = (b.dense(&matrices(rows, columns), dtype)?, b.dense(&[columns], b.dtype)?);
    let addends = [Value::None, bias.expand(out.shape()).ok()?.into(), out.clone().into()];
    b.set("addend", |it| it.random.choice(addends.clone()))?;
    b.set("out", |_| Some(out.clone()))
}

pub(super) fn quantized(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let &[rows, mut depth, columns] = shape.as_array()?;
    let codes = match b.op() {
        "_int_mm" => ordered(&b.meta, &[depth, columns], &[1, 0], DType::I8),
        "_weight_int8pack_mm" => b.dense(&[columns, depth], DType::I8),
        _ => {
            let group: i64 = b.random.choice([32, 32, 64, 128, 256])?;
            depth = (depth + group - 1) / group * group;
            b.option("qGroupSize", group);
            let is_narrow = b.op() == "w4a8_mm" && b.dtype == DType::F32 && b.random.bool();
            let dtype = if is_narrow { DType::BF16 } else { b.dtype };
            let affine = b.dense(&[depth / group, columns, 2], dtype)?;
            b.set("qScaleAndZeros", |_| Some(affine.clone()))?;
            b.dense(&[columns, depth / 2], DType::U8)
        }
    };
    b.set("mat2", |_| codes.clone())?;
    b.tensors("self", &[rows, depth]).and(b.tensors("scales", &[columns]))
}

pub(super) fn convolution(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let &[images, groups, channels, filters, height, width, kernel, stride] = shape.as_array()?;
    let (transposed, stride) = (stride < 0, stride.abs());
    let padding = if kernel == stride { 0 } else { (kernel - 1) / 2 };
    let output = |input: i64| match transposed {
        true => (input - 1) * stride + kernel - 2 * padding,
        false => (input + 2 * padding - kernel) / stride + 1,
    };
    let pair = if transposed { [groups * channels, filters] } else { [groups * filters, channels] };
    b.often_permuted(
        &[0, 2, 3, 1],
        &[
            ("input", &[images, groups * channels, height, width]),
            ("weight", &[pair[0], pair[1], kernel, kernel]),
            ("grad_output", &[images, groups * filters, output(height), output(width)]),
        ],
    )?;
    if b.random.bool() {
        b.tensors("bias", &[groups * filters])?;
    }
    for (name, value) in
        [("stride", stride), ("padding", padding), ("dilation", 1), ("output_padding", 0)]
    {
        b.option(name, [value; 2]);
    }
    b.option("bias_sizes", [groups * filters]);
    b.option("transposed", transposed);
    b.option("groups", groups);
    b.gradients(3);
    Some(())
}

/// What keeps keys from queries, as a shape's last number says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hiding {
    Nothing,
    Causality,
    Mask,
    CausalityAndDropout,
}

pub(super) fn attention(b: &mut Builder, shape: &[i64]) -> Option<()> {
    use Hiding::*;
    let &[batch, groups, sharers, queries, keys, features, hiding] = shape.as_array()?;
    let hiding = [Nothing, Causality, Mask, CausalityAndDropout][hiding as usize];
    let (heads, keys) = (groups * sharers, if keys == 0 { queries } else { keys });
    b.often_permuted(
        &[0, 2, 1, 3],
        &[
            ("query output grad_output", &[batch, heads, queries, features]),
            ("key value", &[batch, groups, keys, features]),
        ],
    )?;
    b.statistics("logsumexp", &[batch, heads, queries])?;
    if hiding == Mask {
        let dtype = if b.random.bool() { DType::Bool } else { b.dtype };
        b.set("mask attn_mask", |it| it.dense(&[batch, 1, queries, keys], dtype))?;
    }
    // ATen's operator draws its own random numbers, so no kernel of it is given dropout.
    (hiding != CausalityAndDropout || b.op().starts_with('_')).then_some(())?;
    b.option("dropout_p", if hiding == CausalityAndDropout { 0.1 } else { 0.0 });
    b.option("is_causal", matches!(hiding, Causality | CausalityAndDropout));
    b.option("scale", (features as f64).sqrt().recip());
    b.option("enable_gqa", sharers > 1);
    b.option("output_mask", [true, true, true, false]);
    Some(())
}

pub(super) fn rows(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let (&[outer, length, inner], schema) = (shape.as_array()?, b.operator.schema());
    let own = if inner == 1 && b.op() != "core::scan" { &shape[..2] } else { shape };
    let is_only_last = schema.contains("normalized_shape") || b.op() == "rotary_embedding";
    (inner == 1 || !is_only_last).then_some(())?;
    b.tensors("self input source keys output grad_output grad_out", own)?;
    b.tensors("weight bias", &[length]).and(b.tensors("cos sin", &[outer, length / 2]))?;
    b.statistics("mean rstd", &[outer, 1])?;
    let dim = if inner == 1 && b.random.bool() { -1 } else { 1 };
    b.option("dim", if schema.contains("int[1]") { Value::from([dim]) } else { dim.into() });
    b.option("normalized_shape", [length]);
    b.set("k", |it| it.random.choice([1, 50, 1000]).map(|k: i64| k.min(length)))?;
    b.set("reduction", |it| it.random.choice([Reduction::Sum, Reduction::Sum, Reduction::Max]))?;
    b.option("input_dtype", b.dtype);
    b.option("dtype", Value::None);
    b.option("half_to_float", false);
    b.option("sorted", true);
    b.gradients(if b.op().starts_with("_fused") { 2 } else { 3 });
    Some(())
}

pub(super) fn images(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let &[images, channels, height, width] = shape.as_array()?;
    b.often_permuted(&[0, 2, 3, 1], &[("self input grad_out", shape)])?;
    b.tensors("weight bias running_mean running_var save_mean save_invstd", &[channels])?;
    b.tensors("mean rstd", &[images, 32])?;
    for (name, value) in [("N", images), ("C", channels), ("HxW", height * width), ("group", 32)] {
        b.option(name, value);
    }
    for (name, value) in [("kernel_size", 3), ("stride", 2), ("padding", 1), ("dilation", 1)] {
        b.option(name, [value; 2]);
    }
    b.option(
        "output_size",
        if b.op().starts_with("upsample") { [2 * height, 2 * width] } else { [1, 1] },
    );
    b.option("scales_h scales_w", Value::None);
    b.gradients(3);
    Some(())
}

pub(super) fn indexing(b: &mut Builder, shape: &[i64]) -> Option<()> {
    let &[outer, length, inner, count] = shape.as_array()?;
    if b.op().starts_with("embedding") {
        (outer == 1).then_some(())?;
        b.tensors("weight", &[length, inner]).and(b.tensors("grad_output", &[count, inner]))?;
        b.option("num_weights", length);
        b.option("padding_idx", -1);
        return b.set("indices", |it| it.dense(&[count], DType::I64));
    }
    // As in an embedding, one index serves a whole row.
    b.set("index", |it| {
        it.dense(&[outer, count, 1], DType::I64)?.expand(&[outer, count, inner]).ok()
    })?;
    let is_gather = b.op() == "core::gather";
    b.tensors("source", &[outer, if is_gather { length } else { count }, inner])?;
    let sums = !b.dtype.is_narrow() && b.dtype != DType::Bool && b.random.u8(..4) > 0;
    b.option("reduction", if sums { Reduction::Sum.into() } else { Value::from(0) });
    b.tensors("target", &[outer, length, inner])
}

pub(super) fn pointwise(b: &mut Builder, shape: &[i64]) -> Option<()> {
    for slot in 0..b.values.len() {
        let Some(dtype) = b.values[slot].as_tensor().map(Tensor::dtype) else { continue };
        b.values[slot] = operand(&b.meta, &mut b.random, shape, dtype)?.into();
    }
    Some(())
}

/// A program with rows has them along the middle of three extents, or else across it, as batch
/// normalization has. There is none for a program that reads positions, which do not repeat.
pub(super) fn launch(
    program: &Program,
    (declared, is_shifted): (&Declared, bool),
    seed: u64,
    extents: &[i64],
) -> Option<Outline> {
    let (meta, mut random) = (oracle::device().meta().ok()?.clone(), Rng::with_seed(seed));
    let (mut shape, is_across) =
        (extents.to_vec(), extents.iter().all(|&it| it > 1) && random.bool());
    let mut reduced = if !program.has_rows() {
        0
    } else if is_across {
        0b101
    } else {
        0b010
    };
    if shape[2] == 1 {
        shape.pop();
    } else if shape[0] == 1 || declared.max_rank < 3 {
        (shape, reduced) = (shape[1..].to_vec(), reduced >> 1);
    }
    if let Some(max_row) = declared.max_row {
        super::super::launch::shorten_rows(&mut shape, reduced, max_row);
    }
    let kept = kept_shape(&shape, reduced);
    let mut storages = Storages { declared, is_shifted, tensors: Vec::new() };
    let mut operands = Vec::new();
    for input in program.inputs() {
        let tensor = match input.kind {
            InputKind::Position => None,
            InputKind::Uniform => Tensor::empty(&meta, &[], input.dtype).ok(),
            InputKind::Row => Tensor::empty(&meta, &kept, input.dtype).ok(),
            _ if program.has_rows() && operands.is_empty() => {
                Tensor::empty(&meta, &shape, input.dtype).ok()
            }
            _ => operand(&meta, &mut random, &shape, input.dtype),
        };
        operands.push(Operand::Tensor(storages.view(&tensor?)));
    }
    for (output, per_row) in program.outputs().iter().zip(per_row_outputs(program)) {
        let tensor =
            Tensor::empty(&meta, if per_row { &kept } else { &shape }, output.dtype).ok()?;
        operands.push(Operand::Tensor(storages.view(&tensor)));
    }
    let mut scalars = vec![1.into(); program.scalar_count()];
    for read in
        program.instructions().iter().filter(|at| at.opcode == Opcode::Scalar && at.ty.is_float())
    {
        scalars[read.immediate as usize] = (0.25 + random.f64()).into();
    }
    let groups = vec![Group { shape, reduced, operands, scalars }];
    Some(storages.outline(Call::Launch { program: Code(program.clone()), groups }))
}
