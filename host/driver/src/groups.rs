//! The groups of a launch, and their form in the ABI, in which dimensions are ordered and merged.

use std::ptr;

use opdock_base::layout::{Dims, Layout};
use opdock_base::{Attempt, Decline};
use opdock_plugin::abi::{OpdockGroup, OpdockOperand};
use opdock_plugin::program::{InputKind, Program};
use smallvec::SmallVec;

use crate::buffer::{Strided, raw_buffer};
use crate::handle::Handle;

/// The strides that a flat operand can have.
static FLAT_STRIDES: [i64; 2] = [0, 1];

/// A single flat group with this many operands is built on the stack.
const STACK_OPERANDS: usize = 4;

/// An input or output of a program: a view, or with none, a position.
pub struct Operand<'a, T> {
    /// That of the view, or the affine function that the position is.
    pub(crate) layout: &'a Layout,
    pub(crate) view: Option<&'a T>,
}

impl<T> Clone for Operand<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Operand<'_, T> {}

impl<'a, T: Strided> From<&'a T> for Operand<'a, T> {
    #[inline]
    fn from(view: &'a T) -> Self {
        Self { layout: view.layout(), view: Some(view) }
    }
}

impl<'a, T> Operand<'a, T> {
    /// An input that is each element's position in `layout`.
    #[inline]
    pub fn position(layout: &'a Layout) -> Self {
        Self { layout, view: None }
    }

    /// Where its elements lie.
    #[inline]
    pub fn layout(self) -> &'a Layout {
        self.layout
    }

    /// The view that it is, unless it is a position.
    #[inline]
    pub fn view(self) -> Option<&'a T> {
        self.view
    }
}

/// The operands of one run of a program. They have its dtypes, and broadcast to `shape`. An output
/// has that very shape, but for extents of 1 along the reduced dimensions if it is one for each row.
pub struct Group<'a, T> {
    /// The elements that the program runs over.
    pub shape: &'a [i64],
    /// The program's inputs, then its outputs.
    pub operands: SmallVec<[Operand<'a, T>; 4]>,
    /// The program's scalars, as `OpdockNumber`s.
    pub scalars: SmallVec<[u64; 4]>,
    /// A bit for each reduced dimension.
    pub reduced: u32,
}

impl<'a, T> Group<'a, T> {
    /// A group that reduces nothing.
    #[inline]
    pub fn new(
        shape: &'a [i64],
        operands: SmallVec<[Operand<'a, T>; 4]>,
        scalars: SmallVec<[u64; 4]>,
    ) -> Self {
        Self { shape, operands, scalars, reduced: 0 }
    }

    /// A copy, into which operands that live less long can be put.
    pub fn duplicate(&self) -> Group<'_, T> {
        let (operands, scalars) = (SmallVec::from_slice(&self.operands), self.scalars.clone());
        Group { shape: self.shape, operands, scalars, reduced: self.reduced }
    }

    /// The number of elements that the program runs over.
    #[inline]
    pub fn numel(&self) -> i64 {
        if let [extent] = *self.shape { extent } else { self.shape.iter().product() }
    }

    /// Whether that dimension is reduced.
    #[inline]
    pub fn reduces(&self, dim: usize) -> bool {
        self.reduced >> dim & 1 == 1
    }

    /// The number of elements in a row: the product of the reduced extents.
    pub fn row_length(&self) -> i64 {
        (0..self.shape.len()).filter(|&dim| self.reduces(dim)).map(|dim| self.shape[dim]).product()
    }

    /// Whether it has no elements. Such a group must not be launched.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The views among the inputs.
    #[inline]
    pub fn reads(&self, program: &Program) -> impl Iterator<Item = &'a T> + Clone {
        self.operands[..program.inputs().len()].iter().filter_map(|operand| operand.view)
    }

    /// The outputs.
    #[inline]
    pub fn writes(&self, program: &Program) -> impl Iterator<Item = &'a T> + Clone {
        self.operands[program.inputs().len()..].iter().filter_map(|operand| operand.view)
    }
}

/// Lends the groups at no more than `max_rank`, unless one reduces more dimensions than that.
#[inline]
pub(crate) fn with_raw<T: Strided>(
    program: &Program,
    groups: &[Group<'_, T>],
    max_rank: usize,
    device: &Handle,
    launch: impl FnOnce(&[OpdockGroup]) -> Attempt,
) -> Attempt {
    let (numel, mut operands, single, list);
    let raw = match groups {
        [group]
            if group.operands.len() <= STACK_OPERANDS
                && let Some(length) = flat_length(program, group) =>
        {
            let unused = OpdockOperand { buffer: ptr::null_mut(), offset: 0, strides: ptr::null() };
            (numel, operands) = (length, [unused; STACK_OPERANDS]);
            for (index, (raw, operand)) in operands.iter_mut().zip(&group.operands).enumerate() {
                let stride = &FLAT_STRIDES[flat_stride(program, index, operand, numel)];
                *raw = raw_operand(operand, device, 0, stride);
            }
            single = [raw_group(group, 1, 0, &numel, operands.as_ptr())];
            &single[..]
        }
        _ => {
            list = List::new(program, groups, max_rank, device).ok_or(Decline::ReductionRank)?;
            &list.groups
        }
    };
    launch(raw)
}

/// The length of a group in the common case, which has one dimension: every operand is contiguous
/// or a single element.
#[inline]
fn flat_length<T>(program: &Program, group: &Group<'_, T>) -> Option<i64> {
    let numel = group.numel();
    let flat = |operand: &Operand<'_, T>| match operand.layout.numel() {
        own if own == numel => operand.layout.is_contiguous(),
        own => own == 1,
    };
    (!program.has_rows() && group.operands.iter().all(flat)).then_some(numel)
}

#[inline]
fn flat_stride<T>(program: &Program, index: usize, operand: &Operand<'_, T>, numel: i64) -> usize {
    let uniform =
        || program.inputs().get(index).is_some_and(|input| input.kind == InputKind::Uniform);
    usize::from(operand.layout.numel() == numel && (numel > 1 || !uniform()))
}

#[inline]
fn raw_group<T>(
    group: &Group<'_, T>,
    rank: usize,
    reduced_rank: usize,
    shape: *const i64,
    operands: *const OpdockOperand,
) -> OpdockGroup {
    let scalars = group.scalars.as_ptr().cast();
    OpdockGroup { rank: rank as u32, reduced_rank: reduced_rank as u32, shape, operands, scalars }
}

#[inline(always)]
fn raw_operand<T: Strided>(
    operand: &Operand<'_, T>,
    device: &Handle,
    shift: i64,
    strides: *const i64,
) -> OpdockOperand {
    let buffer = operand.view.map_or(ptr::null_mut(), |view| raw_buffer(view, device));
    OpdockOperand { buffer, offset: operand.layout.offset() + shift, strides }
}

/// Any groups, on the heap.
struct List<'d> {
    device: &'d Handle,
    /// While these grow, their pointers hold indices into `operands` and `geometry`.
    groups: Vec<OpdockGroup>,
    operands: Vec<OpdockOperand>,
    /// Extents and strides. It opens with the flat strides.
    geometry: Vec<i64>,
}

/// One dimension of a group: its extent, and each operand's stride.
struct Axis {
    extent: i64,
    strides: SmallVec<[i64; 8]>,
}

impl<'d> List<'d> {
    fn new<T: Strided>(
        program: &Program,
        sources: &[Group<'_, T>],
        max_rank: usize,
        device: &'d Handle,
    ) -> Option<Self> {
        let count = sources.len();
        let mut list = Self {
            device,
            groups: Vec::with_capacity(count),
            operands: Vec::with_capacity(
                count * (program.inputs().len() + program.outputs().len()),
            ),
            geometry: Vec::with_capacity(count + 16),
        };
        list.geometry.extend(FLAT_STRIDES);
        for group in sources {
            match flat_length(program, group) {
                Some(numel) => list.push_flat(program, group, numel),
                None => list.push_strided(program, group, max_rank)?,
            }
        }
        for operand in &mut list.operands {
            operand.strides = list.geometry.as_ptr().wrapping_add(operand.strides.addr());
        }
        for group in &mut list.groups {
            group.shape = list.geometry.as_ptr().wrapping_add(group.shape.addr());
            group.operands = list.operands.as_ptr().wrapping_add(group.operands.addr());
        }
        Some(list)
    }

    #[inline]
    fn push_flat<T: Strided>(&mut self, program: &Program, group: &Group<'_, T>, numel: i64) {
        self.push_group(group, 1, 0, self.geometry.len());
        self.geometry.push(numel);
        for (index, operand) in group.operands.iter().enumerate() {
            self.push_operand(operand, 0, flat_stride(program, index, operand, numel));
        }
    }

    fn push_strided<T: Strided>(
        &mut self,
        program: &Program,
        group: &Group<'_, T>,
        max_rank: usize,
    ) -> Option<()> {
        let rank = group.shape.len();
        let first_input = group.operands.iter().position(|operand| {
            let moves = |dim| operand.layout.broadcast_stride(rank, dim) != 0;
            operand.view.is_some() && (0..rank).any(|dim| group.reduces(dim) && moves(dim))
        });
        let mut axes = merged_axes(group, false, program.inputs().len());
        let mut reduced = merged_axes(group, true, first_input.unwrap_or(0));
        if reduced.is_empty() && (program.has_rows() || axes.is_empty()) {
            let single = Axis { extent: 1, strides: SmallVec::from_elem(0, group.operands.len()) };
            if program.has_rows() { &mut reduced } else { &mut axes }.push(single);
        }
        let reduced_rank = reduced.len();
        max_rank.checked_sub(reduced_rank)?;
        axes.append(&mut reduced);

        // Dimensions beyond the driver's rank become a group for each of their elements.
        let (outer, inner) = axes.split_at(axes.len().saturating_sub(max_rank));
        let shape = self.geometry.len();
        self.geometry.extend(inner.iter().map(|axis| axis.extent));
        for operand in 0..group.operands.len() {
            self.geometry.extend(inner.iter().map(|axis| axis.strides[operand]));
        }
        let extents: Dims = outer.iter().map(|axis| axis.extent).collect();
        for element in 0..extents.iter().product() {
            self.push_group(group, inner.len(), reduced_rank, shape);
            for (index, operand) in group.operands.iter().enumerate() {
                let (_, shift) = outer.iter().rev().fold((element, 0), |(rest, shift), axis| {
                    (rest / axis.extent, shift + rest % axis.extent * axis.strides[index])
                });
                self.push_operand(operand, shift, shape + (index + 1) * inner.len());
            }
        }
        Some(())
    }

    #[inline]
    fn push_group<T>(
        &mut self,
        group: &Group<'_, T>,
        rank: usize,
        reduced_rank: usize,
        shape: usize,
    ) {
        let (shape, operands) =
            (ptr::without_provenance(shape), ptr::without_provenance(self.operands.len()));
        self.groups.push(raw_group(group, rank, reduced_rank, shape, operands));
    }

    #[inline]
    fn push_operand<T: Strided>(&mut self, operand: &Operand<'_, T>, shift: i64, strides: usize) {
        self.operands.push(raw_operand(
            operand,
            self.device,
            shift,
            ptr::without_provenance(strides),
        ));
    }
}

/// The reduced or the kept dimensions, by one operand's falling strides, merged where all allow.
fn merged_axes<T>(group: &Group<'_, T>, reduced: bool, leader: usize) -> Vec<Axis> {
    let rank = group.shape.len();
    let dims = (0..rank).filter(|&dim| group.shape[dim] > 1 && group.reduces(dim) == reduced);
    let stride = |layout: &Layout, dim| layout.broadcast_stride(rank, dim);
    let mut axes: Vec<Axis> = dims
        .map(|dim| Axis {
            extent: group.shape[dim],
            strides: group.operands.iter().map(|operand| stride(operand.layout, dim)).collect(),
        })
        .collect();
    axes.sort_by_key(|axis| -axis.strides[leader]);
    axes.dedup_by(|inner, outer| {
        let merges = inner
            .strides
            .iter()
            .zip(&outer.strides)
            .all(|(&step, &stride)| step * inner.extent == stride);
        if merges {
            *outer = Axis {
                extent: outer.extent * inner.extent,
                strides: std::mem::take(&mut inner.strides),
            };
        }
        merges
    });
    axes
}
