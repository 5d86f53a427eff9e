//! The launches of one call on lists of tensors.

use std::ops::Range;
use std::ptr;

use opdock_base::program::Traced;
use smallvec::SmallVec;

use crate::storage::{Group, View};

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

    /// Whether no group touches a storage that another writes, which is the usual case and needs
    /// no look at layouts. It overwrites the storages' graph indices, so no work may be pending.
    pub(crate) fn writes_apart(&self) -> bool {
        let mut written: Vec<(usize, &Group<'_>)> = Vec::with_capacity(self.groups.len());
        for (program, groups) in self.all_stretches() {
            for group in groups {
                for storage in group.writes(program).map(View::storage) {
                    storage.set_graph_index(written.len() as u32);
                    written.push((storage.id(), group));
                }
            }
        }
        self.groups.iter().all(|group| {
            let mut storages = group.operands.iter().filter_map(|it| it.view()).map(View::storage);
            storages.all(|storage| {
                let entry = written.get(storage.graph_index() as usize);
                entry.is_none_or(|&(id, writer)| id != storage.id() || ptr::eq(writer, group))
            })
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
