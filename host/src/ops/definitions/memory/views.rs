//! The operators that make views, and so never reach a driver.

use opdock_base::ensure;
use opdock_base::layout::Dims;

use super::sample_any;
use crate::ops::sample::values;
use crate::ops::{Args, Sampler, Table};
use crate::{Result, Tensor, Value};

/// The most views that one split makes.
const MAX_PARTS: i64 = 1 << 20;

/// Enters views whose arguments unpack as the given patterns and types.
macro_rules! views {
    ($table:ident; $($schema:literal, $meaning:literal, |$($name:ident: $type:ty),*| $view:expr, $samples:expr;)*) => {$(
        let view = |args: Args<'_>| {
            let ($($name,)*): ($($type,)*) = args.unpack()?;
            $view.map(Value::from)
        };
        $table.define_view($schema, view, $samples).means($meaning);
    )*};
}

pub(super) fn define(table: &mut Table) {
    views! { table;
        "alias(Tensor(a) self) -> Tensor(a)",
            "Views all of self as it is.",
            |x: &Tensor| Ok(x),
            |s| Ok(values![sample_any(s)?]);
        "as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)",
            "Views the storage of self with the given size, strides and offset.",
            |x: &Tensor, shape: Dims, strides: Dims, offset: Option<i64>| x.as_strided(&shape, &strides, offset.unwrap_or(x.offset())),
            |s| Ok(values![s.tensor(&[16])?, [2, 3], [s.int(0..=4), s.int(0..=4)]]);
        "diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
            "Views the diagonal of two dimensions, as a new last dimension.",
            |x: &Tensor, offset: i64, dim1: i64, dim2: i64| x.diagonal(offset, dim1, dim2),
            |s| Ok(values![sample_cube(s)?, s.int(-2..=2), s.dim(3), s.dim(3)]);
        "expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)",
            "Views self repeated along dimensions of size 1, which get a stride of 0.",
            |x: &Tensor, shape: Dims| x.expand(&shape),
            |s| Ok(values![s.tensor(&[3, 1])?, [2, -1, s.int(0..=4)]]);
        "permute(Tensor(a) self, int[] dims) -> Tensor(a)",
            "Views self with its dimensions in another order.",
            |x: &Tensor, dims: Dims| x.permute(&dims),
            |s| Ok(values![sample_cube(s)?, s.pick(&[[2, 0, 1], [0, -1, 1]])]);
        "select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)",
            "Views one position along dim, and drops that dimension.",
            |x: &Tensor, dim: i64, index: i64| x.select(dim, index),
            |s| Ok(values![sample_cube(s)?, s.dim(3), s.int(-1..=1)]);
        "slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)",
            "Views every step-th position from start to end along dim.",
            |x: &Tensor, dim: i64, start: Option<i64>, end: Option<i64>, step: i64| x.slice(dim, start.unwrap_or(0), end.unwrap_or(i64::MAX), step),
            |s| Ok(values![sample_cube(s)?, s.dim(3), s.int(-4..=4), s.int(-4..=8), s.int(1..=3)]);
        "split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
            "Views consecutive pieces of one size along dim.",
            |x: &Tensor, size: i64, dim: i64| split_evenly(x, size, dim),
            |s| Ok(values![sample_cube(s)?, s.int(1..=3), s.dim(3)]);
        "split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
            "Views consecutive pieces of the given sizes along dim.",
            |x: &Tensor, sizes: Dims, dim: i64| split(x, &sizes, dim),
            |s| Ok(values![s.tensor(&[5, 2])?, [2, 0, 3]]);
        "squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)",
            "Views self without those of the given dimensions whose size is 1.",
            |x: &Tensor, dim: i64| x.squeeze(&[dim]),
            |s| Ok(values![sample_cube(s)?, s.dim(3)]);
        "squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)",
            "Views self without those of the given dimensions whose size is 1.",
            |x: &Tensor, dims: Dims| x.squeeze(&dims),
            |s| Ok(values![sample_cube(s)?, [0, -1]]);
        "t(Tensor(a) self) -> Tensor(a)",
            "Views a matrix with rows and columns exchanged.",
            |x: &Tensor| x.t(),
            |s| Ok(values![s.tensor(&[2, 3])?]);
        "transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
            "Views self with two dimensions exchanged.",
            |x: &Tensor, dim0: i64, dim1: i64| x.transpose(dim0, dim1),
            |s| Ok(values![sample_cube(s)?, s.dim(3), s.dim(3)]);
        "unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)",
            "Views the windows of that size along a dimension, step apart, as a new last dimension.",
            |x: &Tensor, dim: i64, size: i64, step: i64| x.unfold(dim, size, step),
            |s| Ok(values![sample_cube(s)?, s.dim(3), s.int(0..=2), s.int(1..=3)]);
        "unsqueeze(Tensor(a) self, int dim) -> Tensor(a)",
            "Views self with a new dimension of size 1.",
            |x: &Tensor, dim: i64| x.unsqueeze(dim),
            |s| Ok(values![sample_cube(s)?, s.dim(4)]);
        "view(Tensor(a) self, SymInt[] size) -> Tensor(a)",
            "Views the same elements in another shape.",
            |x: &Tensor, shape: Dims| x.view(&shape),
            |s| Ok(values![sample_cube(s)?, [1, -1]]);
    }
}

fn split(x: &Tensor, sizes: &[i64], dim: i64) -> Result<Vec<Tensor>> {
    ensure!(x.rank() > 0, "self is 0-dimensional");
    let (extent, total) =
        (x.size(dim)?, sizes.iter().try_fold(0_i64, |total, &size| total.checked_add(size)));
    ensure!(total == Some(extent), "split_sizes {sizes:?} do not add up to the extent {extent}");
    let mut start = 0;
    sizes.iter().map(|&size| x.narrow(dim, start, size).inspect(|_| start += size)).collect()
}

fn split_evenly(x: &Tensor, size: i64, dim: i64) -> Result<Vec<Tensor>> {
    let extent = x.size(dim)?;
    ensure!(
        size > 0 || (size, extent) == (0, 0),
        "split_size {size} cannot split an extent of {extent}"
    );
    let parts = if extent == 0 { 1 } else { (extent - 1) / size + 1 };
    ensure!(parts <= MAX_PARTS, "{parts} parts are over the limit of {MAX_PARTS}");
    split(x, &(0..parts).map(|part| size.min(extent - part * size)).collect::<Vec<_>>(), dim)
}

fn sample_cube(s: &mut Sampler<'_>) -> Result<Tensor> {
    let shape = s.shape(3..=3);
    s.tensor(&shape)
}
