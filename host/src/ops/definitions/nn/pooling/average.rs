//! Average pooling.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{Drawn, average_spec, draw, sliding};
use crate::ops::batching::leading;
use crate::ops::definitions::nn::window::Window;
use crate::ops::definitions::nn::{allocate, check_operand, wide};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor",
            |args| plan_forward(args, 2),
            |s| sample(s, 2, false),
            Bound::Sums,
        )
        .means("Averages each sliding window of the spatial dimensions.")
        .batched(&[leading::folded]);
    table
        .define(
            "avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor",
            |args| plan_forward(args, 3),
            |s| sample(s, 3, false),
            Bound::Sums,
        )
        .means("Averages each sliding window of the spatial dimensions.")
        .batched(&[leading::folded]);
    table
        .define(
            "avg_pool2d_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor",
            |args| plan_backward(args, 2),
            |s| sample(s, 2, true),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
    table
        .define(
            "avg_pool3d_backward(Tensor grad_output, Tensor self, int[3] kernel_size, int[3] stride, int[3] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor",
            |args| plan_backward(args, 3),
            |s| sample(s, 3, true),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
}

struct Pool<'a> {
    input: &'a Tensor,
    window: Window,
    output_shape: Dims,
    counts_padding: bool,
    divisor: Option<i64>,
}

impl<'a> Pool<'a> {
    /// `args` start with `self`.
    fn new(args: Args<'a>, rank: usize) -> Result<Self> {
        let (input, (), (), (), ceil_mode, counts_padding, divisor): (&Tensor, _, _, _, _, _, _) =
            args.unpack()?;
        let (window, output_shape) = sliding(args, rank, &[1], ceil_mode)?;
        DTypes(DTypes::FLOATS.0 | DTypes::of(&[DType::I64]).0).check(input.dtype(), "self")?;
        ensure!(divisor != Some(0), "divisor_override is zero");
        // ATen asks this of volumes alone.
        ensure!(
            rank == 2 || window.0.iter().all(|axis| axis.kernel <= axis.input),
            "self ({input:?}) is smaller than kernel_size"
        );
        Ok(Self { input, window, output_shape, counts_padding, divisor })
    }

    /// What each output's sum is divided by.
    fn divisors(&self) -> Result<Tensor> {
        let (p, ty) = (Builder::new(self.input.device()), self.input.dtype().loads_as());
        let outputs = self.window.shape(&[], |axis| axis.output);
        if let Some(divisor) = self.divisor {
            return Tensor::full(self.input.device(), &outputs, divisor, ty.dtype());
        }
        let taps = self.window.0.iter().zip(0..).map(|(axis, dim)| {
            let margin = if self.counts_padding { axis.padding } else { 0 };
            let start = p.coordinate(&outputs, dim) * axis.stride - axis.padding;
            (start + axis.kernel).min(axis.input + margin) - start.max(-margin)
        });
        let count = taps.fold(p.number(1, ty), |count, taps| count * taps);
        p.map(count, ty.dtype())
    }
}

fn plan_forward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let pool = Pool::new(args, rank)?;
    let meta = average_spec(pool.input, &pool.output_shape, rank)?;
    Ok(Plan::new([meta.clone()], move || {
        let output = allocate(args.device, &meta)?;
        sum_windows(&pool.window, pool.input, Some(&pool.divisors()?), &output).map(|()| output)
    }))
}

/// Writes the sum of each window of `input` to `output`, over its divisor if there are any.
fn sum_windows(
    window: &Window,
    input: &Tensor,
    divisors: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    window.pieces(input).iter().try_for_each(|piece| {
        let p = Builder::new(input.device());
        let mut value = p.load(&piece.window.unfold(input, 0)?).over_row(Reduction::Sum);
        if let Some(divisors) = divisors {
            value = value / p.load(&piece.of_outputs(divisors)?);
        }
        p.store_rows(&window.tap_dims(), &[(value, &piece.of_outputs(output)?)])
    })
}

fn plan_backward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let ((grad,), pool) = (args.unpack()?, Pool::new(args.skip(1), rank)?);
    let input = pool.input;
    check_operand(grad, "grad_output", &pool.output_shape, input.dtype())?;
    let meta = average_spec(input, input.shape(), rank)?;
    Ok(Plan::new([meta.clone()], move || {
        let (p, window) = (Builder::new(args.device), &pool.window);
        let shares = p.map(p.load(grad) / p.load(&pool.divisors()?), wide(input))?;
        let Some(phases) = window.phases() else {
            let sums = Tensor::zeros(args.device, input.shape(), wide(input))?;
            return window.fold(&sums, &[&window.for_every_tap(&shares)?]).map(|()| sums);
        };
        let sums = allocate(args.device, &meta)?;
        if window.skips_phases() {
            sums.zero_()?;
        }
        for phase in phases {
            sum_windows(&phase.window, &shares, None, &phase.of_inputs(&sums)?)?;
        }
        Ok(sums)
    }))
}

fn sample(s: &mut Sampler<'_>, rank: usize, backward: bool) -> Result<Vec<Value>> {
    let Drawn { arguments, ceil_mode, output, .. } = draw(s, rank, 1)?;
    let grad = if backward { values![s.tensor(&output)?] } else { Vec::new() };
    let options = values![ceil_mode, s.flag(), s.pick(&[None, None, Some(3), Some(-2)])];
    Ok([grad, arguments, options].concat())
}
