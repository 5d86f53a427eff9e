//! Binds expressions to tensors, and runs them.

use std::cell::RefCell;

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout, axes, axis, broadcast};
use opdock_driver::PROGRAMS;
use opdock_plugin::program::InputKind;
use opdock_plugin::{DType, Reduction, Type};
use smallvec::SmallVec;

use super::{Compiled, Expr, Graph, Store, identity};
use crate::ops::router::{self, Group, Operand};
use crate::{Device, Result, Scalar, Tensor};

/// Makes [`Expr`]s from tensors on one device, and runs them.
///
/// A run broadcasts the inputs that its expressions use. Rust numbers in an expression are
/// parameters of the launch, so building the same expression with other numbers compiles nothing.
pub struct Builder {
    pub(super) device: Device,
    pub(super) graph: Graph,
    /// One for each input of the graph.
    pub(super) sources: RefCell<Vec<Source>>,
}

#[derive(Clone)]
pub(super) enum Source {
    Tensor(Tensor),
    /// A bad shape is reported by the run, so that expressions need no `?`.
    Position(Result<Layout>),
}

/// The operands of one run, before its outputs.
pub(super) struct Bound<'a> {
    pub(super) compiled: Compiled,
    inputs: Vec<Operand<'a>>,
    /// The inputs that are tensors.
    pub(super) tensors: Vec<&'a Tensor>,
    pub(super) shape: Dims,
}

impl Builder {
    /// A builder for tensors on that device.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), graph: Graph::default(), sources: RefCell::default() }
    }

    /// A tensor's elements. f16 and bf16 load as f32; u8, i8 and i16 as i32.
    pub fn load(&self, tensor: &Tensor) -> Expr<'_> {
        self.sources.borrow_mut().push(Source::Tensor(tensor.clone()));
        self.graph.input(InputKind::Tensor, tensor.dtype())
    }

    /// A number of that type.
    pub fn number(&self, number: impl Into<Scalar>, ty: Type) -> Expr<'_> {
        self.graph.scalar(number.into(), ty)
    }

    /// Each element's coordinate along one dimension of `shape`, as an i64.
    pub fn coordinate(&self, shape: &[i64], dim: i64) -> Expr<'_> {
        self.affine(axis(dim, shape.len()).and_then(|dim| {
            let strides: Dims = (0..shape.len()).map(|other| i64::from(other == dim)).collect();
            Layout::affine(shape, &strides, 0)
        }))
    }

    /// Each element's row-major index in `shape`, as an i64.
    pub fn index(&self, shape: &[i64]) -> Expr<'_> {
        self.affine(Layout::contiguous(shape))
    }

    /// `offset` plus each coordinate in `shape` times its stride, which may be negative, as an i64.
    pub fn position(&self, shape: &[i64], strides: &[i64], offset: i64) -> Expr<'_> {
        self.affine(Layout::affine(shape, strides, offset))
    }

    fn affine(&self, layout: Result<Layout>) -> Expr<'_> {
        self.sources.borrow_mut().push(Source::Position(layout));
        self.graph.input(InputKind::Position, DType::I64)
    }

    /// A new tensor of `value`, converted to `dtype`. Its dimensions lie in the inputs' order.
    pub fn map(&self, value: Expr<'_>, dtype: DType) -> Result<Tensor> {
        self.map_many([(value, dtype)]).map(|[tensor]| tensor)
    }

    /// Several new tensors of one shape, in one launch.
    pub fn map_many<const N: usize>(&self, values: [(Expr<'_>, DType); N]) -> Result<[Tensor; N]> {
        let stores = values.map(|(value, dtype)| Store::new(value, dtype));
        if let Some(batch) = self.revealed(&stores, &[])? {
            return batch.hide(self.map_many(values)?);
        }
        self.run(&stores, |bound| {
            let layout =
                Layout::following(&bound.shape, bound.tensors.iter().map(|it| it.layout()))?;
            let outputs = self.allocate(&layout, values.map(|(_, dtype)| dtype))?;
            self.launch(&bound, 0, outputs.iter()).map(|()| outputs)
        })
    }

    /// Writes values to tensors of one shape, to which the inputs broadcast. A target may be an
    /// input, but may not partly overlap one.
    pub fn store(&self, values: &[(Expr<'_>, &Tensor)]) -> Result<()> {
        let stores: Vec<_> =
            values.iter().map(|&(value, target)| Store::new(value, target.dtype())).collect();
        if let Some(batch) = self.revealed(&stores, values)? {
            return batch.store(values, |values| self.store(values));
        }
        let targets = values.iter().map(|&(_, target)| target);
        self.run(&stores, |bound| {
            let shape = values[0].1.shape();
            for target in targets.clone() {
                target.check_on(&self.device, "a target")?;
                ensure!(
                    target.shape() == shape && *broadcast(&bound.shape, shape)? == *shape,
                    "values of shape {:?} cannot be stored in {target:?}",
                    bound.shape
                );
            }
            let bound = Bound { shape: shape.into(), ..bound };
            router::guard_writes(targets.clone(), || self.launch(&bound, 0, targets.clone()))
        })
    }

    /// A new contiguous tensor of `value` combined along `dims`, which may be none.
    ///
    /// Values are converted to the type that `dtype` loads as, and combined in it. For bool, a sum
    /// or maximum is "any" and a product or minimum is "all". With nothing to combine, the result
    /// is the reduction's identity.
    pub fn reduce(
        &self,
        reduction: Reduction,
        value: Expr<'_>,
        dims: &[i64],
        keepdim: bool,
        dtype: DType,
    ) -> Result<Tensor> {
        self.reduce_many([(reduction, value, dtype)], dims, keepdim).map(|[tensor]| tensor)
    }

    /// Several reductions along the same dimensions, in one launch.
    pub fn reduce_many<const N: usize>(
        &self,
        values: [(Reduction, Expr<'_>, DType); N],
        dims: &[i64],
        keepdim: bool,
    ) -> Result<[Tensor; N]> {
        let stores =
            values.map(|(reduction, value, dtype)| Store::reducing(reduction, value, dtype));
        if let Some(batch) = self.revealed(&stores, &[])? {
            return batch.hide(self.reduce_many(values, &batch.shifted(dims)?, keepdim)?);
        }
        self.run(&stores, |bound| {
            let reduced = mask(dims, bound.shape.len())?;
            let extents = bound
                .shape
                .iter()
                .enumerate()
                .map(|(dim, &extent)| (reduced >> dim & 1 == 1, extent));
            let kept: Dims =
                extents.clone().map(|(reduced, extent)| if reduced { 1 } else { extent }).collect();
            let mut outputs =
                self.allocate(&Layout::contiguous(&kept)?, stores.map(|store| store.dtype))?;
            if bound.shape.contains(&0) {
                for (output, (reduction, _, dtype)) in outputs.iter().zip(values) {
                    output.fill_(identity(reduction, dtype))?;
                }
            }
            self.launch(&bound, reduced, outputs.iter())?;
            let shape = if keepdim {
                kept
            } else {
                extents.filter(|dim| !dim.0).map(|dim| dim.1).collect()
            };
            for (output, (_, _, dtype)) in outputs.iter_mut().zip(values) {
                *output = output.reinterpret(Layout::contiguous(&shape)?, dtype)?;
            }
            Ok(outputs)
        })
    }

    fn run<T>(
        &self,
        stores: &[Store<'_>],
        launch: impl FnOnce(Bound<'_>) -> Result<T>,
    ) -> Result<T> {
        self.bind(
            || self.graph.finish(stores),
            |bound| {
                let has_rows = bound.compiled.program.is_row_program();
                ensure!(!has_rows, "an expression with over_row needs map_rows or store_rows");
                launch(bound)
            },
        )
    }

    /// Gives a program its inputs, and launches it as part of the running operator or as its own.
    pub(super) fn bind<T>(
        &self,
        compile: impl FnOnce() -> Result<Compiled>,
        launch: impl FnOnce(Bound<'_>) -> Result<T>,
    ) -> Result<T> {
        let sources = self.sources.borrow();
        let bind_and_launch = || {
            let mut bound = Bound {
                compiled: compile()?,
                inputs: Vec::new(),
                tensors: Vec::new(),
                shape: Dims::new(),
            };
            for &input in &bound.compiled.inputs {
                let operand = match &sources[input] {
                    Source::Tensor(tensor) => {
                        tensor.check_on(&self.device, "an input")?;
                        (*bound.tensors.push_mut(tensor)).into()
                    }
                    Source::Position(layout) => {
                        Operand::position(layout.as_ref().map_err(Clone::clone)?)
                    }
                };
                bound.shape = broadcast(&bound.shape, operand.layout().shape())?;
                bound.inputs.push(operand);
            }
            opdock_base::layout::count(&bound.shape)?;
            launch(bound)
        };
        if router::in_operator() {
            bind_and_launch()
        } else {
            router::scoped(PROGRAMS, None, &self.device, bind_and_launch)
        }
    }

    fn allocate<const N: usize>(&self, layout: &Layout, dtypes: [DType; N]) -> Result<[Tensor; N]> {
        let tensors =
            dtypes.into_iter().map(|dtype| Tensor::for_result(&self.device, layout.clone(), dtype));
        Ok(tensors.collect::<Result<Vec<_>>>()?.try_into().expect("one tensor for each dtype"))
    }

    pub(super) fn launch<'a>(
        &self,
        bound: &Bound<'_>,
        reduced: u32,
        outputs: impl Iterator<Item = &'a Tensor> + Clone,
    ) -> Result<()> {
        let written = outputs.clone().map(|output| output as &Tensor);
        let may_alias = router::check_overlaps(bound.tensors.iter().copied(), written)?;
        let Compiled { program, scalars, .. } = &bound.compiled;
        let mut operands = SmallVec::from_slice(&bound.inputs);
        for output in outputs {
            operands.push(output.into());
        }
        let group = Group { reduced, ..Group::new(&bound.shape, operands, scalars.clone()) };
        if group.is_empty() {
            Ok(())
        } else {
            router::launch(&self.device, program, &group, may_alias)
        }
    }
}

/// A bit for each of `dims`.
pub(super) fn mask(dims: &[i64], rank: usize) -> Result<u32> {
    Ok(axes(dims, rank)?.iter().fold(0, |mask, dim| mask | 1 << dim))
}
