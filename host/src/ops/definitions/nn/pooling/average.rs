//! Average pooling.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{Drawn, average_spec, draw, sliding};
use crate::ops::batching::leading;
use crate::ops::definitions::nn::window::Window;
use crate::ops::definitions::nn::{check_operand, wide};
use crate::ops::program::{Builder, Expr};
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
    fn divisors<'p>(&self, p: &'p Builder) -> Result<Expr<'p>> {
        let ty = self.input.dtype().loads_as();
        if let Some(divisor) = self.divisor {
            return Ok(p.number(divisor, ty));
        }
        let outputs = self.window.shape(&[], |axis| axis.output);
        let taps = self.window.0.iter().zip(0..).map(|(axis, dim)| {
            let margin = if self.counts_padding { axis.padding } else { 0 };
            let start = p.coordinate(&outputs, dim) * axis.stride - axis.padding;
            (start + axis.kernel).min(axis.input + margin) - start.max(-margin)
        });
        let count = taps.fold(p.number(1, ty), |count, taps| count * taps);
        Ok(p.load(&p.map(count, ty.dtype())?))
    }
}

fn plan_forward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let pool = Pool::new(args, rank)?;
    Ok(Plan::new([average_spec(pool.input, &pool.output_shape, rank)?], move || {
        let Pool { input, ref window, .. } = pool;
        let p = Builder::new(input.device());
        let taps = p.load(&window.unfold(input, 0)?);
        let sums = p.reduce(Reduction::Sum, taps, &window.tap_dims(), false, wide(input))?;
        p.map(p.load(&sums) / pool.divisors(&p)?, input.dtype())
    }))
}

fn plan_backward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let ((grad,), pool) = (args.unpack()?, Pool::new(args.skip(1), rank)?);
    let input = pool.input;
    check_operand(grad, "grad_output", &pool.output_shape, input.dtype())?;
    Ok(Plan::new([average_spec(input, input.shape(), rank)?], move || {
        let p = Builder::new(input.device());
        let shares = p.map(p.load(grad) / pool.divisors(&p)?, wide(input))?;
        let sums = Tensor::zeros(input.device(), input.shape(), wide(input))?;
        pool.window.fold(&sums, &[&pool.window.for_every_tap(&shares)?]).map(|()| sums)
    }))
}

fn sample(s: &mut Sampler<'_>, rank: usize, backward: bool) -> Result<Vec<Value>> {
    let Drawn { arguments, ceil_mode, output, .. } = draw(s, rank, 1)?;
    let grad = if backward { values![s.tensor(&output)?] } else { Vec::new() };
    let options = values![ceil_mode, s.flag(), s.pick(&[None, None, Some(3), Some(-2)])];
    Ok([grad, arguments, options].concat())
}
