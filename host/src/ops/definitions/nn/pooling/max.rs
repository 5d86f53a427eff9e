//! Max pooling. An index counts the inputs of one channel in row-major order.

use opdock_base::layout::{Dims, Layout};
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{Drawn, draw, sliding};
use crate::ops::batching::leading;
use crate::ops::definitions::core::scatter;
use crate::ops::definitions::indices::check_range;
use crate::ops::definitions::nn::window::Window;
use crate::ops::definitions::nn::{allocate, check_operand, is_packed_as, squeezed_spec, wide};
use crate::ops::program::{Builder, Expr, identity};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Device, MemoryFormat, Result, Tensor, Value};

/// The index of a window that dilation lets miss the input altogether.
const NOWHERE: i64 = -1;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "max_pool2d_with_indices(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",
            |args| plan_forward(args, 2),
            |s| sample_forward(s, 2),
            Bound::Exact,
        )
        .means(
            "Gives the maximum of each sliding window of the spatial dimensions, and where it \
             was.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",
            |args| plan_forward(args, 3),
            |s| sample_forward(s, 3),
            Bound::Exact,
        )
        .means(
            "Gives the maximum of each sliding window of the spatial dimensions, and where it \
             was.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor",
            |args| plan_backward(args, 2),
            |s| sample_backward(s, 2),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
    table
        .define(
            "max_pool3d_with_indices_backward(Tensor grad_output, Tensor self, int[3] kernel_size, int[3] stride, int[3] padding, int[3] dilation, bool ceil_mode, Tensor indices) -> Tensor",
            |args| plan_backward(args, 3),
            |s| sample_backward(s, 3),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
}

/// The input, its window and the output's shape, from the arguments that start with `self`.
fn pool(args: Args<'_>, rank: usize) -> Result<(&Tensor, Window, Dims)> {
    let (input, (), (), (), dilation, ceil_mode): (_, _, _, _, Dims, _) = args.unpack()?;
    sliding(args, rank, &dilation, ceil_mode).map(|(window, shape)| (input, window, shape))
}

/// A result with its channels last if `like` has them so. Of a volume without a batch, ATen asks
/// that as of a batch of one.
fn pooled_spec(like: &Tensor, shape: &[i64], dtype: DType, rank: usize) -> Result<OutputMeta> {
    let format = MemoryFormat::ChannelsLast3d;
    match (rank, like.rank()) {
        (3, 4) if is_packed_as(&like.layout().unsqueeze(0)?, format) => {
            squeezed_spec(shape, dtype, 0, format)
        }
        (3, 4) => OutputMeta::new(shape, dtype),
        _ => OutputMeta::in_format(shape, dtype, like.layout().suggested_format()),
    }
}

fn plan_forward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (input, window, shape) = pool(args, rank)?;
    DTypes::NUMBERS.check(input.dtype(), "self")?;
    let [values, indices] =
        [input.dtype(), DType::I64].map(|it| pooled_spec(input, &shape, it, rank));
    let metas = [values?, indices?];
    Ok(Plan::new(metas.clone(), move || {
        let (values, indices) =
            (allocate(args.device, &metas[0])?, allocate(args.device, &metas[1])?);
        let (index, padding) = index_plane(args.device, &window.shape(&[], |axis| axis.input))?;
        for piece in window.pieces(input) {
            let (p, window) = (Builder::new(args.device), &piece.window);
            let windows = window.unfold(input, identity(Reduction::Max, input.dtype()))?;
            let [maximum, chosen] =
                greatest(&p, &windows, &window.unfold(&index, padding)?, padding);
            let (values, indices) = (piece.of_outputs(&values)?, piece.of_outputs(&indices)?);
            p.store_rows(&window.tap_dims(), &[(maximum, &values), (chosen, &indices)])?;
        }
        Ok((values, indices))
    }))
}

/// The index of each input of one channel, and an index for padding that loses to them all.
pub(super) fn index_plane(device: &Device, plane: &[i64]) -> Result<(Tensor, i64)> {
    let (p, padding) = (Builder::new(device), plane.iter().product::<i64>());
    let dtype = if padding < i32::MAX.into() { DType::I32 } else { DType::I64 };
    Ok((p.map(p.index(plane), dtype)?, padding))
}

/// The maximum of each row of `windows`, and its index, from the same windows of the plane.
pub(super) fn greatest<'p>(
    p: &'p Builder,
    windows: &Tensor,
    plane: &Tensor,
    padding: i64,
) -> [Expr<'p>; 2] {
    let (x, index) = (p.load(windows), p.load(plane));
    let maximum = x.over_row(Reduction::Max);
    // The least key belongs to the last NaN, or else to the first of the greatest.
    let key = x.is_nan().select(!index, x.eq(maximum).select(index, padding));
    let key = key.over_row(Reduction::Min);
    [maximum, key.eq(padding).select(NOWHERE, key.max(!key))]
}

fn plan_backward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (input, _, shape) = pool(args.skip(1), rank)?;
    let ((grad,), (indices,)): ((&Tensor,), (&Tensor,)) = (args.unpack()?, args.skip(7).unpack()?);
    DTypes::FLOATS.check(input.dtype(), "self")?;
    check_operand(grad, "grad_output", &shape, input.dtype())?;
    let like = if (rank, input.rank()) == (3, 4) { grad } else { input };
    plan_scatter(
        pooled_spec(like, input.shape(), input.dtype(), rank)?,
        [grad, input, indices],
        rank,
    )
}

/// Sums each element of `grad` into the input that its index names.
pub(super) fn plan_scatter(
    meta: OutputMeta,
    [grad, input, indices]: [&Tensor; 3],
    rank: usize,
) -> Result<Plan<'_>> {
    check_operand(indices, "indices", grad.shape(), DType::I64)?;
    let plane = input.shape()[input.rank() - rank..].iter().product();
    let plan = Plan::new([meta], move || {
        let is_batch = input.rank() == rank + 2;
        let format =
            if is_batch { input.layout().suggested_format() } else { MemoryFormat::Contiguous };
        let sums = Tensor::allocate(
            input.device(),
            Layout::in_format(input.shape(), format)?,
            wide(input),
        )?;
        sums.zero_()?;
        // As `[outer, positions, inner]`, with the channels where they lie.
        let lines = |tensor: &Tensor| match format {
            MemoryFormat::Contiguous => tensor.reshape(&[input.numel() / plane, -1, 1]),
            _ => tensor.reshape(&[input.shape()[0], input.shape()[1], -1])?.transpose(1, 2),
        };
        scatter(&lines(&sums)?, &lines(indices)?, &lines(grad)?, Some(Reduction::Sum))?;
        Ok(sums)
    });
    Ok(plan.checking(move || check_range(indices, "indices", 0..plane, Some(NOWHERE))))
}

fn sample_forward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let Drawn { arguments, dilation, ceil_mode, .. } = draw(s, rank, 2)?;
    Ok([arguments, values![dilation, ceil_mode]].concat())
}

/// A kernel may look for an index within its own window alone, so the indices are real ones.
fn sample_backward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let Drawn { arguments, dilation, ceil_mode, output, window } = draw(s, rank, 2)?;
    let outputs = &output[output.len() - rank..];
    let mut at = 0;
    let indices = s.filled(&output, DType::I64, |s| {
        let (mut index, mut inside) = (0, outputs.iter().product::<i64>());
        for axis in &window.0 {
            inside /= axis.output;
            let start = at / inside % axis.output * axis.stride - axis.padding;
            let taps = (0..axis.kernel).map(|tap| start + tap * axis.dilation);
            let taps: Vec<i64> = taps.filter(|tap| (0..axis.input).contains(tap)).collect();
            index = index * axis.input + s.pick(&taps);
        }
        at += 1;
        index.into()
    })?;
    Ok([values![s.tensor(&output)?], arguments, values![dilation, ceil_mode, indices]].concat())
}
