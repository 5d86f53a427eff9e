//! Convolution in one to three dimensions, plain or transposed, and its backward pass.

mod dense;
mod depthwise;
mod matrices;
mod products;
mod samples;

use opdock_base::layout::{self, Dims};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::Reduction;

use self::products::Convolution;
use super::window::{Settings, setting};
use super::{check_operand, masked, squeezed_spec, wanted};
use crate::ops::batching::leading;
use crate::ops::batching::products::grouped;
use crate::ops::program::Builder;
use crate::ops::{Args, Bound, OutputMeta, Plan, Table};
use crate::{MemoryFormat, Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
            plan_forward,
            samples::forward,
            Bound::Sums,
        )
        .means(
            "Slides the filters in weight over input and adds bias, or does the transpose of \
             that.",
        )
        .batched(&[leading::folded, grouped]);
    table
        .define(
            "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
            plan_backward,
            samples::backward,
            Bound::Sums,
        )
        .means(
            "Gives the gradients of a convolution's input, weight and bias, as far as \
             output_mask asks for them.",
        )
        .batched(&[grouped]);
}

/// A valid call. A transposed convolution is the adjoint of the plain one from its output to its
/// input, with the same weight.
struct Checked {
    plain: Convolution,
    transposed: bool,
    output_shape: Dims,
}

impl Checked {
    /// `settings` are the arguments from `stride` on.
    fn new(input: &Tensor, weight: &Tensor, settings: Args<'_>) -> Result<Self> {
        let (stride, padding, dilation, transposed, extra, groups): (
            Dims,
            Dims,
            Dims,
            bool,
            Dims,
            i64,
        ) = settings.unpack()?;
        let channels = output_channels(input, weight, transposed, groups)?;
        let (kernel, extents) = (&weight.shape()[2..], &input.shape()[2..]);
        let settings = Settings { kernel, stride: &stride, padding: &padding, dilation: &dilation };
        let extra = setting(&extra, "output_padding", kernel.len(), 0)?;
        let mut window =
            if transposed { settings.over(extents)? } else { settings.slide(extents, false)? };
        for (axis, extra) in window.0.iter_mut().zip(extra).filter(|_| transposed) {
            ensure!(
                extra < axis.stride.max(axis.dilation),
                "output_padding {extra} must be less than the stride or the dilation"
            );
            let grown = (axis.input - 1).checked_mul(axis.stride);
            let grown =
                grown.and_then(|far| far.checked_add(axis.span() + extra - 2 * axis.padding));
            axis.output = axis.input;
            axis.input = grown.filter(|&extent| extent > 0).ok_or_else(|| {
                invalid!(
                    "input ({input:?}) has no output with stride {stride:?} and padding {padding:?}"
                )
            })?;
        }
        let output_shape = window.shape(&[input.shape()[0], channels], |axis| {
            if transposed { axis.input } else { axis.output }
        });
        layout::count(&output_shape)?;
        let format = match input.layout().suggested_format() {
            MemoryFormat::Contiguous => weight.layout().suggested_format(),
            format => format,
        };
        Ok(Self { plain: Convolution { window, groups, format }, transposed, output_shape })
    }
}

/// ATen treats a sequence as a contiguous image of height 1, so there the weight alone decides.
fn result_spec(shape: &[i64], weight: &Tensor, format: MemoryFormat) -> Result<OutputMeta> {
    if shape.len() > 3 {
        return OutputMeta::in_format(shape, weight.dtype(), format);
    }
    squeezed_spec(shape, weight.dtype(), 2, weight.layout().unsqueeze(2)?.suggested_format())
}

fn output_channels(input: &Tensor, weight: &Tensor, transposed: bool, groups: i64) -> Result<i64> {
    DTypes::NUMBERS.check(input.dtype(), "input")?;
    ensure!((3..=5).contains(&weight.rank()), "weight ({weight:?}) must have rank 3, 4 or 5");
    ensure!(
        (input.rank(), input.dtype()) == (weight.rank(), weight.dtype()),
        "input ({input:?}) must have the rank and dtype of weight ({weight:?})"
    );
    let (filters, depth, channels) = (weight.shape()[0], weight.shape()[1], input.shape()[1]);
    ensure!(
        (1..=filters).contains(&groups) && filters % groups == 0,
        "weight ({weight:?}) does not divide into {groups} groups"
    );
    let (taken, given) =
        if transposed { (filters, depth * groups) } else { (depth * groups, filters) };
    ensure!(
        channels == taken,
        "input ({input:?}) must have {taken} channels for weight ({weight:?}) in {groups} groups"
    );
    ensure!(
        input.numel() > 0 || input.shape()[..2].contains(&0),
        "input ({input:?}) may be empty only in its batch or its channels"
    );
    // ATen's rule: no channels in, no channels out.
    Ok(if channels == 0 { 0 } else { given })
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, weight, bias): (&Tensor, &Tensor, Option<&Tensor>) = args.unpack()?;
    let Checked { plain, transposed, output_shape } = Checked::new(input, weight, args.skip(3))?;
    if let Some(bias) = bias {
        let channels = if transposed { output_shape[1] } else { weight.shape()[0] };
        check_operand(bias, "bias", &[channels], input.dtype())?;
    }
    let meta = result_spec(&output_shape, weight, plain.format)?;
    Ok(Plan::new([meta], move || match transposed {
        true => plain.adjoint(input, weight, bias),
        false => plain.apply(input, weight, bias),
    }))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, weight): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (output_mask,) = args.skip(10).unpack()?;
    let wanted = wanted(output_mask)?;
    let Checked { plain, transposed, output_shape } = Checked::new(input, weight, args.skip(4))?;
    let dtype = input.dtype();
    DTypes::FLOATS.check(dtype, "input")?;
    check_operand(grad, "grad_output", &output_shape, dtype)?;
    // In ATen an input without channels gives an output without any, whatever the bias has.
    let filters = if transposed { weight.shape()[1] * plain.groups } else { weight.shape()[0] };
    let metas = [
        result_spec(input.shape(), weight, plain.format)?,
        result_spec(weight.shape(), weight, plain.format)?,
        OutputMeta::new(&[filters], dtype)?,
    ];
    Ok(Plan::new(masked(metas, wanted), move || {
        let of_input = || match transposed {
            _ if grad.numel() == 0 => Tensor::zeros(input.device(), input.shape(), dtype),
            true => plain.apply(grad, weight, None),
            false => plain.adjoint(grad, weight, None),
        };
        let of_weight = || match transposed {
            _ if grad.numel() == 0 => Tensor::zeros(input.device(), weight.shape(), dtype),
            true => plain.weight_gradient(grad, input),
            false => plain.weight_gradient(input, grad),
        };
        let of_bias = || {
            if grad.numel() == 0 {
                return Tensor::zeros(input.device(), &[filters], dtype);
            }
            let p = Builder::new(grad.device());
            let others: Dims = (0..grad.rank() as i64).filter(|&dim| dim != 1).collect();
            p.reduce(Reduction::Sum, p.load(grad), &others, false, dtype)
        };
        Ok((
            wanted[0].then(of_input).transpose()?,
            wanted[1].then(of_weight).transpose()?,
            wanted[2].then(of_bias).transpose()?,
        ))
    }))
}
