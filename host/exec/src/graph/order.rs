//! The order in which a step visits its operands' elements: row-major over the step's shape.
//!
//! Two views that visit the same elements in the same order differ only by a reshape or a
//! broadcast, so they share a slot. A step that would read a pending value in another order has its
//! dimensions split and permuted until it does not.

use opdock_base::MAX_RANK;
use opdock_base::layout::{Dims, Layout};
use opdock_base::program::Traced;
use smallvec::SmallVec;

use super::regions::Access;
use super::{Graph, Place};
use crate::storage::{Group, View};

/// Extents and strides, innermost first.
pub(crate) type Runs = SmallVec<[(i64, i64); 4]>;

/// The dimensions along which a layout moves, merged where they step evenly.
pub(crate) fn runs(layout: &Layout) -> Runs {
    let mut runs = Runs::new();
    for (&extent, &stride) in layout.shape().iter().zip(layout.strides()).rev() {
        match runs.last_mut() {
            _ if extent == 1 || stride == 0 => {}
            Some((length, step)) if *length * *step == stride => *length *= extent,
            _ => runs.push((extent, stride)),
        }
    }
    runs
}

/// Whether two views of one storage visit the same elements in the same order.
pub(super) fn is_same_order(a: &View, b: &View) -> bool {
    (a.dtype(), a.layout().offset()) == (b.dtype(), b.layout().offset())
        && runs(a.layout()) == runs(b.layout())
}

/// How one operand moves over a shape, as a bit for each dimension of several elements.
#[derive(Clone, Copy, Default)]
pub(super) struct Motion {
    /// It stays put along the dimension.
    pub(super) broadcast: u32,
    /// The dimension does not merge with the next inner one.
    pub(super) breaks: u32,
}

impl Motion {
    #[inline]
    pub(super) fn of(layout: &Layout, shape: &[i64], numel: i64) -> Self {
        let mut motion = Self::default();
        if layout.is_contiguous() && layout.numel() == numel {
            return motion;
        }
        let mut even_stride = None;
        for (dim, &extent) in shape.iter().enumerate().rev().filter(|(_, extent)| **extent > 1) {
            let stride = layout.broadcast_stride(shape.len(), dim);
            motion.broadcast |= u32::from(stride == 0) << dim;
            motion.breaks |= u32::from(even_stride.is_some_and(|even| even != stride)) << dim;
            even_stride = Some(stride * extent);
        }
        motion
    }
}

/// One dimension of a group, or a factor of it.
#[derive(Clone, Copy)]
struct Factor {
    dim: usize,
    extent: i64,
    /// The steps along `dim` that one step along the factor takes.
    weight: i64,
}

/// A group with its dimensions in another order.
pub(super) struct Permuted {
    shape: Dims,
    reduced: u32,
    places: Vec<Place>,
}

impl Permuted {
    fn new(group: &Group<'_>, order: &[Factor]) -> Option<Self> {
        let rank = group.shape.len();
        let places = group.operands.iter().map(|operand| {
            let layout = operand.layout();
            let dims = order.iter().map(|&Factor { dim, extent, weight }| {
                let own =
                    (dim + layout.rank()).checked_sub(rank).map_or(1, |at| layout.shape()[at]);
                (extent.min(own), weight * layout.broadcast_stride(rank, dim))
            });
            let (shape, strides): (Dims, Dims) = dims.unzip();
            let permuted = Layout::affine(&shape, &strides, layout.offset()).ok()?;
            Some(Place::new(operand.view(), permuted))
        });
        Some(Self {
            shape: order.iter().map(|it| it.extent).collect(),
            reduced: (0..).zip(order).map(|(at, it)| u32::from(group.reduces(it.dim)) << at).sum(),
            places: places.collect::<Option<_>>()?,
        })
    }

    /// The group that it was made from, permuted.
    pub(super) fn group(&self, original: &Group<'_>) -> Group<'_> {
        let operands = self.places.iter().map(Place::operand).collect();
        Group {
            shape: &self.shape,
            operands,
            scalars: original.scalars.clone(),
            reduced: self.reduced,
        }
    }
}

impl Graph {
    /// The group in the order of the first pending value that it reads whole, unless it has that.
    pub(super) fn aligned(&self, program: &Traced, group: &Group<'_>) -> Option<Permuted> {
        let rank = group.shape.len();
        let mut inputs = group.operands[..program.inputs().len()].iter().enumerate();
        let (index, view, written) = inputs.find_map(|(index, operand)| {
            let view = operand.view().filter(|view| rank > 1 && view.numel() == group.numel())?;
            Some((index, view, self.pending_write(view)?))
        })?;
        if is_same_order(view, written) {
            return None;
        }
        let runs = runs(written.layout());
        let stride = |it: &Factor| it.weight * view.layout().broadcast_stride(rank, it.dim);
        let run_of = |stride: i64| {
            runs.iter().position(|&(extent, step)| (step..step * extent).contains(&stride))
        };
        let mut order = SmallVec::<[Factor; 4]>::new();
        for (dim, &extent) in group.shape.iter().enumerate() {
            // A dimension that passes the end of a run goes on in another.
            let mut rest = Factor { dim, extent, weight: 1 };
            while let Some((length, step)) = run_of(stride(&rest)).map(|run| runs[run])
                && let inner @ 2.. = length * step / stride(&rest)
                && inner < rest.extent
                && rest.extent % inner == 0
            {
                order.push(Factor { extent: inner, ..rest });
                rest = Factor { dim, extent: rest.extent / inner, weight: rest.weight * inner };
            }
            order.push(rest);
        }
        if order.len() > MAX_RANK {
            return None;
        }
        order.sort_by_key(|it| std::cmp::Reverse((run_of(stride(it)), stride(it))));
        let permuted = Permuted::new(group, &order)?;
        let is_aligned = permuted.places[index].view().is_some_and(|it| is_same_order(it, written));
        is_aligned.then_some(permuted)
    }

    /// The view through which a step last wrote just the bytes that `view` spans.
    fn pending_write(&self, view: &View) -> Option<&View> {
        let region = self.storages[self.index_of(view)? as usize].regions.latest.as_ref()?;
        let is_whole = region.access != Access::Read && !region.is_joined;
        self.slot(region.slot).view().filter(|_| is_whole && region.bytes == view.byte_span())
    }
}
