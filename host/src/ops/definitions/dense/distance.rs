//! Distances between rows. They are summed from differences, which unlike a matrix product keeps
//! small distances accurate, and no difference is ever stored.

use opdock_base::layout::broadcast;
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::program::InputKind;
use smallvec::smallvec;

use super::product::split_batch;
use super::reduce::finish;
use crate::ops::batching::defined;
use crate::ops::definitions::norm::Order;
use crate::ops::program::{Builder, Compiled, Expr, Graph, Store};
use crate::ops::router::{Group, Launches};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let cdist = "_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor";
    table
        .define(cdist, plan_cdist, sample_cdist, Bound::Sums)
        .means("Gives the p-norm distance from each row of x1 to each row of x2.")
        .batched(&[defined]);
    let pdist = "_pdist_forward(Tensor self, float p=2.) -> Tensor";
    table
        .define(pdist, plan_pdist, sample_pdist, Bound::Sums)
        .means("Gives the p-norm distance between each pair of rows of self.");
}

fn order(p: f64) -> Result<Order> {
    ensure!(p >= 0.0, "p is {p}, but must not be negative");
    Ok(Order(p))
}

/// ATen takes the narrow floats only where it has nothing to compute.
fn check_dtype(points: &Tensor, name: &str, computes: bool) -> Result<()> {
    let dtypes = if computes { DTypes::of(&[DType::F32, DType::F64]) } else { DTypes::FLOATS };
    dtypes.check(points.dtype(), name)
}

/// Unlike a norm's, ATen's count of differing coordinates is NaN if one of them is.
fn term(order: Order, difference: Expr<'_>) -> Expr<'_> {
    if order.0 == 0.0 { difference.abs().ceil().min(1) } else { order.term(difference) }
}

fn rooted(totals: Tensor, order: Order) -> Result<Tensor> {
    if order.has_root() { finish(&totals, totals.dtype(), |x| order.root(x)) } else { Ok(totals) }
}

fn plan_cdist(args: Args<'_>) -> Result<Plan<'_>> {
    let (x1, x2, p, mode): (&Tensor, &Tensor, f64, Option<i64>) = args.unpack()?;
    let (order, dtype) = (order(p)?, x1.dtype());
    check_dtype(x1, "x1", x1.numel() > 0 && x2.numel() > 0)?;
    ensure!(matches!(mode, None | Some(0..=2)), "compute_mode must be 0, 1 or 2");
    let mismatch = || invalid!("x1 ({x1:?}) and x2 ({x2:?}) do not hold rows of one kind");
    let ((batch1, &[rows1, width]), (batch2, &[rows2, width2])) =
        (split_batch(x1), split_batch(x2))
    else {
        return Err(mismatch());
    };
    let mut shape = (broadcast(batch1, batch2).ok())
        .filter(|_| (width, dtype) == (width2, x2.dtype()))
        .ok_or_else(mismatch)?;
    shape.extend([rows1, rows2]);
    Ok(Plan::new([OutputMeta::new(&shape, dtype)?], move || {
        if width == 0 {
            return Tensor::zeros(args.device, &shape, dtype);
        }
        let program = Builder::new(args.device);
        let mut difference = program.load(&x1.unsqueeze(-2)?) - program.load(&x2.unsqueeze(-3)?);
        if p == f64::INFINITY {
            // ATen's greatest difference passes over NaN, here alone.
            difference = difference.is_nan().select(0, difference);
        }
        let terms = term(order, difference);
        rooted(program.reduce(order.reduction(), terms, &[-1], false, dtype)?, order)
    }))
}

fn plan_pdist(args: Args<'_>) -> Result<Plan<'_>> {
    let (points, p): (&Tensor, f64) = args.unpack()?;
    let (order, dtype) = (order(p)?, points.dtype());
    let &[rows, width] = points.shape() else {
        return Err(invalid!("self ({points:?}) must have rank 2"));
    };
    check_dtype(points, "self", rows > 1 && width > 0)?;
    let pairs = rows.saturating_mul(rows - 1) / 2;
    Ok(Plan::new([OutputMeta::new(&[pairs], dtype)?], move || {
        if width == 0 {
            return Tensor::zeros(args.device, &[pairs], dtype);
        }
        let graph = Graph::default();
        let [a, b] = [(); 2].map(|()| graph.input(InputKind::Tensor, dtype));
        let store = Store::reducing(order.reduction(), term(order, a - b), dtype);
        let Compiled { program, scalars, .. } = graph.finish(&[store])?;

        // One launch, with a group for each row and those after it.
        let totals = Tensor::empty(args.device, &[pairs, 1], dtype)?;
        let operands = (1..rows).map(|next| {
            let later = rows - next;
            let output = totals.narrow(0, pairs - later * (later + 1) / 2, later)?;
            Ok([points.narrow(0, next, later)?, points.select(0, next - 1)?, output])
        });
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let mut launches = Launches::new(operands.len());
        for [later, row, output] in &operands {
            let operands = smallvec![later.into(), row.into(), output.into()];
            let group = Group::new(later.shape(), operands, scalars.clone());
            launches.push(output.device(), &program, Group { reduced: 0b10, ..group });
        }
        launches.run()?;
        rooted(totals.view(&[pairs])?, order)
    }))
}

/// Points that have about as many pairs as a tensor has elements.
fn sample_points(s: &mut Sampler<'_>, batch: i64, width: i64) -> Result<Tensor> {
    let rows = s.int(2..=s.size.isqrt().max(2));
    s.tensor_in(&[batch, rows, width], -8.0..8.0)
}

fn sample_order(s: &mut Sampler<'_>) -> f64 {
    s.pick(&[2.0, 2.0, 1.0, 0.0, 3.0, f64::INFINITY])
}

fn sample_cdist(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (batch, width) = (s.int(1..=2), s.int(1..=9));
    let (x1, x2) = (sample_points(s, batch, width)?, sample_points(s, 1, width)?);
    Ok(values![x1, x2.select(0, 0)?, sample_order(s), 2])
}

fn sample_pdist(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let width = s.int(1..=9);
    Ok(values![sample_points(s, 1, width)?.select(0, 0)?, sample_order(s)])
}
