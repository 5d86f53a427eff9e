//! Norms and maxima of each tensor in a list: two launches for the whole list.

use opdock_base::ensure;
use opdock_base::promote::{DTypes, promote};
use opdock_plugin::program::InputKind;
use opdock_plugin::{DType, Reduction};
use smallvec::smallvec;

use crate::ops::foreach::{at_entry, list_length, sample_shapes};
use crate::ops::program::{Compiled, Expr, Graph, Store};
use crate::ops::router::{Group, Launches};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let norm =
        "_foreach_norm.Scalar(Tensor[] self, Scalar ord=2, ScalarType? dtype=None) -> Tensor[]";
    table
        .define(norm, |args| plan_norms(args, true), sample_norms, Bound::Sums)
        .means(
            "Gives the vector norm of order ord of each tensor of a list, as gradient clipping \
             needs.",
        )
        .spanning_devices();
    let powsum =
        "_foreach_powsum.Scalar(Tensor[] self, Scalar ord=2, ScalarType? dtype=None) -> Tensor[]";
    table
        .define(powsum, |args| plan_norms(args, false), sample_norms, Bound::Sums)
        .means(
            "Gives the sum of |x| to the power ord over each tensor of a list: its norm before \
             the root is taken.",
        )
        .spanning_devices();
    let max = "_foreach_max(Tensor[] self) -> Tensor[]";
    table
        .define(max, plan_maxima, |s| Ok(values![sample_list(s)?]), Bound::Exact)
        .spanning_devices();
}

/// The order of a vector norm: `root(reduction(term(x)))`.
#[derive(Clone, Copy)]
pub(super) struct Order(pub(super) f64);

impl Order {
    pub(super) fn term(self, x: Expr<'_>) -> Expr<'_> {
        match self.0 {
            0.0 => x.ne(0).cast(x.ty()),
            1.0 | f64::INFINITY | f64::NEG_INFINITY => x.abs(),
            2.0 => x * x,
            order => x.abs().pow(order),
        }
    }

    pub(super) fn reduction(self) -> Reduction {
        match self.0 {
            f64::INFINITY => Reduction::Max,
            f64::NEG_INFINITY => Reduction::Min,
            _ => Reduction::Sum,
        }
    }

    pub(super) fn has_root(self) -> bool {
        self.0.is_finite() && self.0 != 0.0 && self.0 != 1.0
    }

    pub(super) fn root(self, total: Expr<'_>) -> Expr<'_> {
        match self.0 {
            2.0 => total.sqrt(),
            order if self.has_root() => total.pow(1.0 / order),
            _ => total,
        }
    }

    /// Whether no elements have a norm, which is then 0.
    pub(super) fn allows_empty(self) -> bool {
        self.0 >= 0.0 && self.0.is_finite()
    }

    /// The dtype of the norm of `tensor`, given the one asked for.
    pub(super) fn result_dtype(tensor: &Tensor, asked: Option<DType>) -> Result<DType> {
        DTypes::FLOATS.check(tensor.dtype(), "self")?;
        let dtype = asked.unwrap_or(tensor.dtype());
        ensure!(
            promote(tensor.dtype(), dtype) == dtype,
            "dtype {dtype} would narrow self ({tensor:?})"
        );
        Ok(dtype)
    }
}

fn plan_norms(args: Args<'_>, rooted: bool) -> Result<Plan<'_>> {
    let (tensors, order, asked): (Vec<&Tensor>, f64, Option<DType>) = args.unpack()?;
    let order = Order(order);
    list_length([("self", tensors.len())])?;
    let mut dtypes = Vec::with_capacity(tensors.len());
    for (index, tensor) in tensors.iter().enumerate() {
        ensure!(
            !rooted || tensor.numel() > 0 || order.allows_empty(),
            "entry {index} is empty, and has no norm of order {}",
            order.0
        );
        // A sum of powers takes any tensor, given a floating dtype to convert it to.
        let converted = asked.filter(|dtype| !rooted && dtype.is_float());
        dtypes.push(
            converted
                .map_or_else(|| Order::result_dtype(tensor, asked), Ok)
                .map_err(at_entry(index))?,
        );
    }
    Ok(Plan::new([scalar_metas(&dtypes)?], move || {
        if !rooted {
            return each(&tensors, &dtypes, Some(Reduction::Sum), |x| {
                if order.0 == 2.0 { x * x } else { x.abs().pow(order.0) }
            });
        } else if !order.has_root() {
            return each(&tensors, &dtypes, Some(order.reduction()), |x| order.term(x));
        }
        let wide: Vec<DType> = dtypes.iter().map(|dtype| dtype.loads_as().dtype()).collect();
        let totals = each(&tensors, &wide, Some(order.reduction()), |x| order.term(x))?;
        each(&totals.iter().collect::<Vec<_>>(), &dtypes, None, |total| order.root(total))
    }))
}

fn plan_maxima(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensors,): (Vec<&Tensor>,) = args.unpack()?;
    list_length([("self", tensors.len())])?;
    let empty = tensors.iter().position(|tensor| tensor.numel() == 0);
    ensure!(empty.is_none(), "entry {} is empty, and has no maximum", empty.unwrap_or(0));
    let dtypes: Vec<DType> = tensors.iter().map(|tensor| tensor.dtype()).collect();
    Ok(Plan::new([scalar_metas(&dtypes)?], move || {
        each(&tensors, &dtypes, Some(Reduction::Max), |x| x)
    }))
}

fn scalar_metas(dtypes: &[DType]) -> Result<OutputMeta> {
    dtypes
        .iter()
        .map(|&dtype| OutputMeta::new(&[], dtype))
        .collect::<Result<_>>()
        .map(OutputMeta::List)
}

/// One element for each tensor: the reduction of `term`, or 0 for an empty one.
fn each(
    tensors: &[&Tensor],
    dtypes: &[DType],
    reduction: Option<Reduction>,
    term: impl Fn(Expr<'_>) -> Expr<'_>,
) -> Result<Vec<Tensor>> {
    let mut programs: Vec<((DType, DType), Compiled)> = Vec::new();
    let mut entries = Vec::with_capacity(tensors.len());
    for (tensor, &dtype) in tensors.iter().zip(dtypes) {
        let key = (tensor.dtype(), dtype);
        let known = programs.iter().position(|(known, _)| *known == key);
        if known.is_none() {
            let graph = Graph::default();
            let value = term(graph.input(InputKind::Tensor, tensor.dtype()).cast(dtype.loads_as()));
            let store = reduction.map_or(Store::new(value, dtype), |reduction| {
                Store::reducing(reduction, value, dtype)
            });
            programs.push((key, graph.finish(&[store])?));
        }
        let program = known.unwrap_or(programs.len() - 1);
        let stored = programs[program].1.program.outputs()[0].dtype;
        let output = match tensor.numel() {
            0 => Tensor::from_scalars(tensor.device(), &[Scalar::Int(0)], &[], stored)?,
            _ => Tensor::empty(tensor.device(), &[], stored)?,
        };
        entries.push((program, output));
    }
    let mut launches = Launches::new(tensors.len());
    for (&tensor, (program, output)) in tensors.iter().zip(&entries) {
        let Compiled { program, scalars, .. } = &programs[*program].1;
        let group =
            Group::new(tensor.shape(), smallvec![tensor.into(), output.into()], scalars.clone());
        launches.push(
            tensor.device(),
            program,
            Group { reduced: if reduction.is_some() { u32::MAX } else { 0 }, ..group },
        );
    }
    launches.run()?;
    entries
        .iter()
        .zip(dtypes)
        .map(|((_, output), &dtype)| output.reinterpret(output.layout().clone(), dtype))
        .collect()
}

fn sample_list(s: &mut Sampler<'_>) -> Result<Vec<Tensor>> {
    sample_shapes(s).iter().map(|shape| s.tensor(shape)).collect()
}

fn sample_norms(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    Ok(values![sample_list(s)?, s.pick(&[2.0, 2.0, 1.0, 0.0, 3.0, f64::INFINITY])])
}
