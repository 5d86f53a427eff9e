//! How several values become one.

use opdock_plugin::{Reduction, Result};

use crate::element::{Lane, Number};
use crate::unsupported;

/// A reduction on one type.
pub(crate) struct Reducer<T> {
    pub(crate) identity: T,
    pub(crate) combine: fn(T, T) -> T,
}

impl<T: Number> Reducer<T> {
    pub(crate) fn new(reduction: Reduction) -> Result<Self> {
        Ok(match reduction {
            Reduction::Sum => Self { identity: T::ZERO, combine: T::plus },
            Reduction::Product => Self { identity: T::ONE, combine: T::times },
            Reduction::Min => Self { identity: T::HIGHEST, combine: T::least },
            Reduction::Max => Self { identity: T::LOWEST, combine: T::greatest },
            other => return Err(unsupported(other)),
        })
    }

    /// Reduces by halves. One running total would lose accuracy with every value that it took,
    /// and an f32 would stop counting ones at 2²⁴.
    fn tree(&self, lanes: &[Lane]) -> T {
        if lanes.len() <= 16 {
            return lanes.iter().map(|&lane| T::from_lane(lane)).fold(self.identity, self.combine);
        }
        let (left, right) = lanes.split_at(lanes.len() / 2);
        (self.combine)(self.tree(left), self.tree(right))
    }
}

/// Reduces each run of `length` lanes to one of `totals`.
pub(crate) fn reduce_rows<T: Number>(
    reduction: Reduction,
    lanes: &[Lane],
    length: usize,
    totals: &mut [Lane],
) -> Result<()> {
    let reducer = Reducer::<T>::new(reduction)?;
    for (total, row) in totals.iter_mut().zip(lanes.chunks(length)) {
        *total = reducer.tree(row).to_lane();
    }
    Ok(())
}

/// Reduces a stream of lanes, which arrives in chunks, to one total for each `length` of them.
pub(crate) struct Totals {
    reduction: Reduction,
    length: usize,
    /// The lanes that the current total still waits for.
    missing: usize,
    /// The current total so far: one part from each chunk.
    parts: Vec<Lane>,
    finished: Vec<Lane>,
}

impl Totals {
    pub(crate) fn new(reduction: Reduction, length: usize) -> Self {
        Self { reduction, length, missing: length, parts: Vec::new(), finished: Vec::new() }
    }
}

/// Takes the next chunk, and gives the totals that it completes.
pub(crate) fn feed<'a, T: Number>(
    totals: &'a mut Totals,
    mut chunk: &[Lane],
) -> Result<&'a [Lane]> {
    let reducer = Reducer::<T>::new(totals.reduction)?;
    totals.finished.clear();
    while !chunk.is_empty() {
        let (part, rest) = chunk.split_at(totals.missing.min(chunk.len()));
        chunk = rest;
        totals.parts.push(reducer.tree(part).to_lane());
        totals.missing -= part.len();
        if totals.missing == 0 {
            totals.finished.push(reducer.tree(&totals.parts).to_lane());
            totals.parts.clear();
            totals.missing = totals.length;
        }
    }
    Ok(&totals.finished)
}
