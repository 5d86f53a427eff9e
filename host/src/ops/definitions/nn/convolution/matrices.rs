//! Images and weights as batches of matrices, without a copy where their strides allow.

use opdock_base::layout::Dims;

use super::products::Convolution;
use crate::ops::definitions::core::matmul_add;
use crate::{DType, MemoryFormat, Result, Tensor};

/// How the operands of one product become matrices.
///
/// Images `[N, C, taps..., outputs...]`, with or without the taps, have a row for each channel of a
/// group and each of its taps, and a column for each output.
#[derive(Clone, Copy)]
pub(super) struct Matrices<'a> {
    pub(super) convolution: &'a Convolution,
    /// Each image is a matrix, and there is one group. Else each group is, with all the images side
    /// by side.
    pub(super) by_image: bool,
}

impl Matrices<'_> {
    fn is_channels_last(self) -> bool {
        self.convolution.format != MemoryFormat::Contiguous
    }

    /// The dimensions of `[_, _, channels, taps...]` from the channels on, in the order of the rows.
    /// It is their order in memory, so that copies move whole runs.
    fn rows(self, rank: usize) -> Dims {
        let mut rows: Dims = (2..rank as i64).collect();
        rows.rotate_left(self.is_channels_last().into());
        rows
    }

    /// The dimensions of grouped images that count the matrices, the rows and the columns.
    fn image_dims(self, rank: usize) -> [Dims; 3] {
        let first_output = rank - self.convolution.window.rank();
        let (rows, outputs) = (self.rows(first_output), first_output as i64..rank as i64);
        match self.by_image {
            true => [Dims::from_slice(&[0, 1]), rows, outputs.collect()],
            false => [Dims::from_slice(&[1]), rows, [0].into_iter().chain(outputs).collect()],
        }
    }

    /// Likewise for a grouped weight, which has a row for each filter.
    fn weight_dims(self, rank: usize) -> [Dims; 3] {
        [Dims::from_slice(&[0]), Dims::from_slice(&[1]), self.rows(rank)]
    }

    pub(super) fn of_images(self, images: &Tensor) -> Result<Tensor> {
        let grouped = self.convolution.grouped(images, 1)?;
        merged(&grouped, &self.image_dims(grouped.rank()), self.is_channels_last())
    }

    /// Whether [`of_images`](Self::of_images) is a view.
    pub(super) fn views(self, images: &Tensor) -> Result<bool> {
        let grouped = self.convolution.grouped(images, 1)?;
        Ok(viewed(&grouped, &self.image_dims(grouped.rank()))?.is_some())
    }

    /// `[groups, filters, rows]`.
    pub(super) fn of_weight(self, weight: &Tensor) -> Result<Tensor> {
        let grouped = self.convolution.grouped(weight, 0)?;
        merged(&grouped, &self.weight_dims(grouped.rank()), false)
    }

    /// The reverse of [`of_weight`](Self::of_weight), as a view `[groups, filters, channels, taps...]`.
    pub(super) fn to_weight(self, matrices: &Tensor, channels: i64) -> Result<Tensor> {
        let Convolution { window, groups, .. } = self.convolution;
        let shape =
            window.shape(&[*groups, matrices.shape()[1], channels / groups], |it| it.kernel);
        split(matrices, &shape, &self.weight_dims(shape.len()))
    }

    /// `factors @ columns + bias` as images of that shape, with `[groups, rows, _]` for factors.
    /// With one group it comes out in the convolution's format.
    pub(super) fn multiply(
        self,
        [factors, columns]: [&Tensor; 2],
        bias: Option<&Tensor>,
        shape: &[i64],
        dtype: DType,
    ) -> Result<Tensor> {
        let groups = self.convolution.groups;
        let factors = factors.expand(&[columns.shape()[0], -1, -1])?;
        let bias_as = |shape: [i64; 3]| bias.map(|bias| bias.view(&shape)).transpose();
        let product = if self.is_channels_last() {
            let (a, b) = (columns.transpose(1, 2)?, factors.transpose(1, 2)?);
            matmul_add(&a, &b, bias_as([groups, 1, -1])?.as_ref(), dtype)?.transpose(1, 2)?
        } else {
            matmul_add(&factors, columns, bias_as([groups, -1, 1])?.as_ref(), dtype)?
        };
        let grouped = [&[shape[0], groups, shape[1] / groups], &shape[2..]].concat();
        split(&product, &grouped, &self.image_dims(grouped.len()))
    }
}

/// The extents of the matrices that those dimensions make.
fn extents(shape: &[i64], dims: &[Dims; 3]) -> [i64; 3] {
    dims.each_ref().map(|dims| dims.iter().map(|&dim| shape[dim as usize]).product())
}

/// A view as matrices, if they are row-major or column-major. Libraries take no others.
fn viewed(tensor: &Tensor, dims: &[Dims; 3]) -> Result<Option<Tensor>> {
    let shape @ [_, rows, columns] = extents(tensor.shape(), dims);
    let layout = tensor.layout().permute(&dims.concat())?.view(&shape)?.filter(|layout| {
        let (row, column) = ((rows, layout.strides()[1]), (columns, layout.strides()[2]));
        let is_inside = |(length, step): (i64, i64), (lines, pitch): (i64, i64)| {
            (length == 1 || step == 1) && (lines == 1 || pitch >= length)
        };
        is_inside(column, row) || is_inside(row, column)
    });
    layout.map(|layout| tensor.with_layout(layout)).transpose()
}

/// That view, or else a copy, which is column-major if asked.
fn merged(tensor: &Tensor, dims: &[Dims; 3], column_major: bool) -> Result<Tensor> {
    if let Some(view) = viewed(tensor, dims)? {
        return Ok(view);
    }
    let (mut dims, inner) = (dims.clone(), if column_major { 1 } else { 2 });
    dims.swap(inner, 2);
    let copy = tensor.permute(&dims.concat())?.contiguous()?;
    copy.view(&extents(tensor.shape(), &dims))?.transpose(inner as i64, 2)
}

/// The reverse of [`merged`], as a view.
fn split(matrices: &Tensor, shape: &[i64], dims: &[Dims; 3]) -> Result<Tensor> {
    let order = dims.concat();
    let mut places: Dims = (0..order.len() as i64).collect();
    places.sort_by_key(|&place| order[place as usize]);
    matrices.view(&order.iter().map(|&dim| shape[dim as usize]).collect::<Dims>())?.permute(&places)
}
