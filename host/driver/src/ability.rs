//! The optional groups of slots that a certificate vouches for, each on its own.

use opdock_plugin::abi::OpdockPlugin;

/// Something that a driver may do besides computing. The host does without one that is switched off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ability {
    /// `record_event` and its companions.
    Events,
    /// `allocate_pinned` and its companions.
    PinnedMemory,
    /// `free_memory`.
    FreeMemory,
}

impl Ability {
    /// In the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Events, Self::PinnedMemory, Self::FreeMemory];

    /// The name that stands for it among a driver's kernels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::PinnedMemory => "pinned_memory",
            Self::FreeMemory => "free_memory",
        }
    }

    /// The one of that name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|ability| ability.name() == name)
    }

    pub(crate) fn is_in(self, table: &OpdockPlugin) -> bool {
        match self {
            Self::Events => table.record_event.is_some(),
            Self::PinnedMemory => table.allocate_pinned.is_some(),
            Self::FreeMemory => table.free_memory.is_some(),
        }
    }
}
