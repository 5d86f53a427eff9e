//! Safe views of the operand groups of a launch.

use std::marker::PhantomData;

use opdock_abi as abi;

use crate::value::{position, slice};

/// How many of each thing a program's groups hold.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) scalars: usize,
}

/// The groups of one launch: see [`OpdockGroup`](abi::OpdockGroup). `B` is the driver's buffer.
pub struct Groups<'a, B> {
    /// Valid for `'a`, with `counts` operands and scalars each, and every handle a `Box<B>`.
    groups: &'a [abi::OpdockGroup],
    counts: Counts,
    buffers: PhantomData<&'a B>,
}

impl<B> Clone for Groups<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Groups<'_, B> {}

// SAFETY: the raw pointers only lead to shared, unchanging integers and to `&B`.
unsafe impl<B: Sync> Send for Groups<'_, B> {}
// SAFETY: as above.
unsafe impl<B: Sync> Sync for Groups<'_, B> {}

impl<'a, B> Groups<'a, B> {
    /// # Safety
    /// The invariant of the field `groups` holds.
    pub(crate) unsafe fn new(groups: &'a [abi::OpdockGroup], counts: Counts) -> Self {
        Self { groups, counts, buffers: PhantomData }
    }

    /// The number of groups.
    pub fn len(&self) -> usize {
        self.groups.len()
    }

    /// Whether there are none, which a host never sends.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The group at `index`.
    ///
    /// # Panics
    /// If there is none.
    #[inline]
    pub fn get(&self, index: usize) -> Group<'a, B> {
        let (raw, counts) = (&self.groups[index], self.counts);
        // SAFETY: the field's invariant.
        let (shape, operands, scalars) = unsafe {
            (
                slice(raw.shape, raw.rank as usize),
                slice(raw.operands, counts.inputs + counts.outputs),
                slice(raw.scalars, counts.scalars),
            )
        };
        let (inputs, outputs) = operands.split_at(counts.inputs);
        let reduced_rank = raw.reduced_rank as usize;
        Group { shape, reduced_rank, inputs, outputs, scalars, buffers: PhantomData }
    }

    /// Each group in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Group<'a, B>> + use<'a, B> {
        let groups = *self;
        (0..self.len()).map(move |index| groups.get(index))
    }
}

/// One set of operands, over whose shape a program runs.
///
/// The accessors take the indices that the program uses, and panic on any other.
pub struct Group<'a, B> {
    shape: &'a [i64],
    reduced_rank: usize,
    /// These and `outputs` have a stride for each extent, and a handle that is null or a `Box<B>`.
    inputs: &'a [abi::OpdockOperand],
    outputs: &'a [abi::OpdockOperand],
    scalars: &'a [abi::OpdockNumber],
    buffers: PhantomData<&'a B>,
}

// SAFETY: the raw pointers only lead to shared, unchanging integers and to `&B`.
unsafe impl<B: Sync> Send for Group<'_, B> {}
// SAFETY: as above.
unsafe impl<B: Sync> Sync for Group<'_, B> {}

impl<'a, B> Group<'a, B> {
    /// The extents: at least one, each at least 1.
    #[inline]
    pub fn shape(&self) -> &'a [i64] {
        self.shape
    }

    /// How many of the last dimensions are reduced.
    #[inline]
    pub fn reduced_rank(&self) -> usize {
        self.reduced_rank
    }

    /// The product of all extents.
    #[inline]
    pub fn numel(&self) -> usize {
        match *self.shape {
            [extent] => extent as usize,
            _ => self.shape.iter().product::<i64>() as usize,
        }
    }

    /// The product of the reduced extents: 1 if the program does not reduce.
    #[inline]
    pub fn reduced_numel(&self) -> usize {
        self.shape[self.shape.len() - self.reduced_rank..].iter().product::<i64>() as usize
    }

    /// Where an input lies.
    #[inline]
    pub fn input(&self, index: usize) -> Operand<'a, B> {
        self.operand(&self.inputs[index])
    }

    /// Where an output lies.
    #[inline]
    pub fn output(&self, index: usize) -> Operand<'a, B> {
        self.operand(&self.outputs[index])
    }

    /// A scalar that an instruction of a floating type reads.
    #[inline]
    pub fn real(&self, index: usize) -> f64 {
        f64::from_bits(self.integer(index) as u64)
    }

    /// A scalar that an instruction of an integer type or bool reads.
    #[inline]
    pub fn integer(&self, index: usize) -> i64 {
        // SAFETY: both fields fill the union, and any bits are an i64.
        unsafe { self.scalars[index].integer }
    }

    #[inline]
    fn operand(&self, raw: &abi::OpdockOperand) -> Operand<'a, B> {
        // SAFETY: the invariant of `inputs` and `outputs`.
        let (buffer, strides) =
            unsafe { (raw.buffer.cast::<B>().as_ref(), slice(raw.strides, self.shape.len())) };
        Operand { buffer, offset: raw.offset, strides, shape: self.shape }
    }
}

/// An input or output of a group.
pub struct Operand<'a, B> {
    /// `None` for an [`InputKind::Position`](crate::program::InputKind::Position).
    pub buffer: Option<&'a B>,
    /// In elements.
    pub offset: i64,
    /// One for each dimension of the group, in elements.
    pub strides: &'a [i64],
    shape: &'a [i64],
}

impl<B> Operand<'_, B> {
    /// Where the group's element with that row-major index lies, in elements.
    pub fn position(&self, index: usize) -> i64 {
        position(self.offset, self.shape, self.strides, index)
    }
}
