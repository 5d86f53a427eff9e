//! Runs a tape's launches again.

use opdock_base::{Result, invalid, or_declined};
use smallvec::SmallVec;

use super::{Executor, Served};
use crate::caller::Caller;
use crate::storage::Group;
use crate::tape::{Entry, OwnedGroup, Tape};

impl Executor {
    /// Whether no kernel on a tape of this device has been switched off since it was recorded.
    pub fn can_replay(&self, tape: &Tape) -> bool {
        let kernels = self.device().claims().kernels();
        tape.0.iter().all(|entry| match *entry {
            Entry::Kernel(index, dtypes, _) => kernels[index].enabled.dtypes() == dtypes,
            _ => true,
        })
    }

    /// Launches such a tape, on what its operands hold now.
    pub fn replay(&self, caller: &Caller<'_>, tape: &Tape) -> Result<Served> {
        tape.0.iter().try_fold(Served::Kernel, |served, entry| {
            Ok(served.max(self.replay_entry(caller, entry)?))
        })
    }

    fn replay_entry(&self, caller: &Caller<'_>, entry: &Entry) -> Result<Served> {
        match entry {
            Entry::Program(program, groups) => {
                let groups: SmallVec<[Group<'_>; 1]> =
                    groups.iter().map(OwnedGroup::lend).collect();
                self.launch(caller, program, &groups)
            }
            Entry::Copy(source, target) => {
                match or_declined(self.copy_with_kernel(caller, source, target))? {
                    Ok(()) => Ok(Served::Kernel),
                    Err(_) => self.copy(caller, source, target),
                }
            }
            Entry::Kernel(index, _, operands) => {
                let claim = &self.device().claims().kernels()[*index];
                let done = or_declined(self.run_kernel_as_is(caller, claim, operands, &mut []))?;
                done.map(|()| Served::Kernel).map_err(|reason| {
                    let (device, kernel) = (self.device(), &claim.info.name);
                    invalid!("{device} ran {kernel} when the step was recorded, but now {reason}")
                })
            }
        }
    }
}
