//! The launches of one call on lists of tensors.

use opdock_base::program::Traced;

use crate::storage::Group;

/// Groups on one device, each with its program, that run as if one after the other.
#[derive(Default)]
pub struct List<'p, 'a> {
    pub(crate) programs: Vec<&'p Traced>,
    pub(crate) groups: Vec<Group<'a>>,
    /// Some group may write what another touches.
    pub(crate) is_ordered: bool,
    /// In some group, an input may share elements with an output that it is not.
    pub(crate) may_alias: bool,
}

impl<'p, 'a> List<'p, 'a> {
    /// A list with room for that many groups.
    pub fn with_capacity(groups: usize) -> Self {
        let (programs, groups) = (Vec::with_capacity(groups), Vec::with_capacity(groups));
        Self { programs, groups, ..Self::default() }
    }

    /// Adds a group whose outputs are new tensors.
    #[inline]
    pub fn push_independent(&mut self, program: &'p Traced, group: Group<'a>) {
        if !group.is_empty() {
            self.programs.push(program);
            self.groups.push(group);
        }
    }

    /// Adds a group that may write what others touch, and with `may_alias`, part of what it reads.
    #[inline]
    pub fn push(&mut self, program: &'p Traced, group: Group<'a>, may_alias: bool) {
        self.is_ordered = true;
        self.may_alias |= may_alias;
        self.push_independent(program, group);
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
