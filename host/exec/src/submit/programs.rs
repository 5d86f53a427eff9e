//! Prepares each program once, and launches it.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use opdock_base::program::Traced;
use opdock_base::promote::DTypes;
use opdock_base::{Attempt, Decline, Result, or_declined};
use opdock_driver::{Allocator, Prepared, ProgramClaim, Stream};
use rustc_hash::FxBuildHasher;

use super::Locked;
use crate::caller::Caller;
use crate::checker::Work;
use crate::fit::{self, Stages};
use crate::observer::{Activity, Launch};
use crate::storage::Group;
use crate::tape::Entry;

const CACHED_PROGRAMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// How a device runs a program.
#[derive(Clone)]
pub(crate) enum Runnable {
    Whole(Arc<Prepared>),
    Stages(Arc<Stages>),
}

pub(super) struct Cache {
    programs: LruCache<Traced, std::result::Result<Runnable, Decline>, FxBuildHasher>,
    /// The entries hold only while programs are switched on for just these dtypes.
    dtypes: DTypes,
    /// Row programs, cut at each reduction.
    cuts: LruCache<Traced, Arc<Stages>, FxBuildHasher>,
}

impl Default for Cache {
    fn default() -> Self {
        Self { programs: lru(CACHED_PROGRAMS), dtypes: DTypes::ALL, cuts: lru(CACHED_PROGRAMS) }
    }
}

/// A cache that reserves no memory for entries that it does not have.
pub(crate) fn lru<K: Hash + Eq, V>(capacity: NonZeroUsize) -> LruCache<K, V, FxBuildHasher> {
    let mut cache = LruCache::unbounded_with_hasher(FxBuildHasher);
    cache.resize(capacity);
    cache
}

impl Locked<'_> {
    /// How this device runs a program. That is worked out, and the program prepared, on first use.
    #[inline]
    pub(crate) fn runnable(
        &mut self,
        caller: &Caller<'_>,
        claim: &ProgramClaim,
        program: &Traced,
    ) -> Attempt<Runnable> {
        if self.state.programs.dtypes != claim.enabled.dtypes() {
            self.state.programs.dtypes = claim.enabled.dtypes();
            self.state.programs.programs.clear();
            self.state.stream.release_programs();
        }
        let programs = &mut self.state.programs.programs;
        let found = match programs.peek_mru() {
            Some((latest, found)) if latest == program => Some(found),
            _ => programs.get(program),
        };
        match found {
            Some(Ok(runnable)) => Ok(runnable.clone()),
            Some(Err(decline)) => Err(decline.clone().into()),
            None => Ok(self.prepare(caller, claim, program)??),
        }
    }

    /// The stages of a row program that does not run whole.
    pub(crate) fn cut(&mut self, program: &Traced) -> Result<Arc<Stages>> {
        let cut = |program: &Traced| fit::cut(program).map(Arc::new);
        self.state.programs.cuts.try_get_or_insert_with_key(program.clone(), cut).cloned()
    }

    /// Whether the driver has declined to prepare this program.
    pub(crate) fn has_declined(&self, program: &Traced) -> bool {
        matches!(self.state.programs.programs.peek(program), Some(Err(_)))
    }

    #[cold]
    fn prepare(
        &mut self,
        caller: &Caller<'_>,
        claim: &ProgramClaim,
        program: &Traced,
    ) -> Result<std::result::Result<Runnable, Decline>> {
        let runnable = fit::stages(claim, program).and_then(|stages| match stages {
            Some(stages) => Ok(Runnable::Stages(stages.into())),
            None => self.timed(Activity::Prepare, |locked| {
                let prepared = locked.retried(caller, |stream| stream.prepare(program))?;
                Ok(Runnable::Whole(prepared.into()))
            }),
        });
        let runnable = or_declined(runnable)?;
        self.state.programs.programs.put(program.clone(), runnable.clone());
        Ok(runnable)
    }

    /// Launches a program that is `prepared`, in the variant that tuning chose.
    #[inline]
    pub(crate) fn launch(
        &mut self,
        caller: &Caller<'_>,
        claim: &ProgramClaim,
        (program, prepared): (&Traced, &Prepared),
        groups: &[Group<'_>],
    ) -> Attempt {
        let elements = || groups.iter().map(Group::numel).sum();
        let variant = claim.choices[usize::from(program.has_rows())].variant(elements);
        let launched = (&**program, prepared, variant);
        let (submitter, work) = (self.submitter, (Work::Program(program, groups), variant));
        let slot = |stream: &mut Stream, allocator: &mut dyn Allocator| {
            submitter.checked(work, stream, |stream| {
                stream.launch(launched, groups, claim.info.max_rank, allocator)
            })
        };
        let entry = || Entry::program(program, groups);
        self.launched(Launch::Program(program), entry, |locked| match groups {
            // Walking one group as a list would be a twentieth of a small call.
            [one] => locked.submit(caller, one.reads(program), one.writes(program), &mut [], slot),
            _ => {
                let reads = groups.iter().flat_map(|group| group.reads(program));
                let writes = groups.iter().flat_map(|group| group.writes(program));
                locked.submit(caller, reads, writes, &mut [], slot)
            }
        })
    }
}
