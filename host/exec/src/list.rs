//! The launches of one call on lists of tensors.

use std::ops::Range;

use opdock_base::program::Traced;
use smallvec::SmallVec;

use crate::storage::Group;

/// Groups on one device, each with its program, that run as if one after the other.
#[derive(Default)]
pub struct List<'p, 'a> {
    pub(crate) groups: Vec<Group<'a>>,
    /// Each program with the index of the first of the consecutive groups that it is for.
    programs: SmallVec<[(&'p Traced, usize); 1]>,
    /// Some group may write an element that another touches.
    pub(crate) is_ordered: bool,
    /// In some group, an input may share elements with an output that it is not.
    pub(crate) may_alias: bool,
}

/// Consecutive groups with one program.
pub(crate) type Stretch<'l, 'a> = (&'l Traced, &'l [Group<'a>]);

impl<'p, 'a> List<'p, 'a> {
    /// A list with room for that many groups.
    pub fn with_capacity(groups: usize) -> Self {
        Self { groups: Vec::with_capacity(groups), ..Self::default() }
    }

    /// Adds a group over `shape`, which has elements, for the caller to give its operands. Unless
    /// the list is then said to [update](Self::updates), no two groups' outputs share an element, and
    /// none is an input.
    #[inline]
    pub fn push(&mut self, program: &'p Traced, shape: &'a [i64]) -> &mut Group<'a> {
        if self.programs.last().is_none_or(|&(last, _)| last != program) {
            self.programs.push((program, self.groups.len()));
        }
        self.groups.push_mut(Group::new(shape, SmallVec::new(), SmallVec::new()))
    }

    /// Says that a group may write what others touch, and with `may_alias`, part of what it reads.
    #[inline]
    pub fn updates(&mut self, may_alias: bool) -> &mut Self {
        (self.is_ordered, self.may_alias) = (true, self.may_alias || may_alias);
        self
    }

    /// Those of its groups, program by program.
    pub(crate) fn stretches(
        &self,
        groups: Range<usize>,
    ) -> impl Iterator<Item = Stretch<'_, 'a>> + Clone {
        let first = self.programs.partition_point(|&(_, start)| start <= groups.start);
        let programs = &self.programs[first.saturating_sub(1)..];
        let ends = programs.iter().skip(1).map(|&(_, start)| start).chain([self.groups.len()]);
        let within =
            programs.iter().zip(ends).take_while(move |((_, start), _)| *start < groups.end);
        within.map(move |(&(program, start), end)| {
            (program, &self.groups[start.max(groups.start)..end.min(groups.end)])
        })
    }

    pub(crate) fn all_stretches(&self) -> impl Iterator<Item = Stretch<'_, 'a>> + Clone {
        self.stretches(0..self.groups.len())
    }
}

/// Each of a few different items once, in the order in which they first appear.
pub(crate) fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.iter().rev().any(|known| *known == item) {
            seen.push(item);
        }
    }
    seen
}
