//! Runs programs and kernels now, by the first route that applies. Nothing here can defer.
//!
//! A program runs whole, or in stages that fit the driver or that cut its rows, or [`lower`]ed to the driver's pointwise
//! kernels, or on the [`host`]. A named [`kernel`] is given only operands that it has declared it
//! takes, for which others are copied.

mod host;
mod kernel;
mod lower;
mod pointwise;
mod replay;
mod transfer;

use std::cmp::Reverse;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use opdock_base::layout::Layout;
use opdock_base::program::Traced;
use opdock_base::{Attempt, Decline, Error, Result, or_declined};
use opdock_driver::{Claims, Device, Stream};
use opdock_plugin::DType;

pub use host::{Trip, indexed_bytes};
pub use pointwise::{PointwiseArgument, PointwiseCall};

use self::host::HostRoute;
use crate::caller::Caller;
use crate::fit::{self, Stages};
use crate::pool::Pool;
use crate::settings::Settings;
use crate::storage::{Group, View};
use crate::submit::{Runnable, Submitter};

/// How some work ran, from the fastest way to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Served {
    /// By one kernel or copy of the driver.
    Kernel,
    /// As a program, whole or in stages.
    Program,
    /// By a kernel for each instruction.
    Lowered,
    /// On the host route, wholly or in part.
    Host,
}

/// Runs work on one device. Every view that it is given is on that device.
pub struct Executor {
    pub(crate) submitter: Submitter,
    host_route: HostRoute,
}

/// Whether a driver declares all that a program takes, as a program or as pointwise kernels.
pub fn stays_on_device(claims: &Claims, program: &Traced) -> bool {
    claims.programs().is_some_and(|claim| fit::stages(claim, program).is_ok())
        || lower::check(claims, program).is_ok()
        || (program.is_row_program()
            && fit::cut(program)
                .is_ok_and(|cut| cut.stages.iter().all(|it| stays_on_device(claims, &it.program))))
}

impl Executor {
    /// For an application's device.
    pub fn new((device, stream): (Device, Stream), settings: Arc<Settings>) -> Self {
        let pool = Pool::new(device.into(), settings.pool_limit);
        let submitter = Submitter::new(pool, stream, settings, false);
        Self { submitter, host_route: HostRoute::default() }
    }

    /// What its driver declares.
    #[inline]
    pub fn device(&self) -> &Device {
        self.submitter.device()
    }

    /// Those of its runtime.
    #[inline]
    pub fn settings(&self) -> &Arc<Settings> {
        &self.submitter.settings
    }

    /// A new storage that just holds `layout`.
    #[inline]
    pub fn allocate(&self, caller: &Caller<'_>, layout: Layout, dtype: DType) -> Result<View> {
        View::new(&self.submitter.pool, layout, dtype, false)
            .map_err(|error| self.submitter.lock().reported(caller, error))
    }

    fn temporary(&self, caller: &Caller<'_>, shape: &[i64], dtype: DType) -> Result<View> {
        self.allocate(caller, Layout::contiguous(shape)?, dtype)
    }

    /// Gives views that have elements their buffers, if they have none yet.
    pub fn reserve<'v>(
        &self,
        caller: &Caller<'_>,
        views: impl Iterator<Item = &'v View>,
    ) -> Result<()> {
        self.submitter.lock().make_ready(caller, [].into_iter(), views)
    }

    /// Makes reading a view's storage an error, since `cause` has left it half updated.
    pub fn poison(&self, view: &View, cause: &Error) {
        self.submitter.lock().state.failures.poison(view.storage(), cause);
    }

    /// The time that the device has spent on kernels and programs, if the driver keeps it.
    pub fn busy_time(&self) -> Result<Option<Duration>> {
        self.submitter.lock().busy_time()
    }

    /// Runs groups that have elements, and none of which writes what another touches.
    #[inline]
    pub fn launch(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        groups: &[Group<'_>],
    ) -> Result<Served> {
        let served = self.launch_or_split(caller, program, groups);
        match or_declined(served)? {
            Ok(None) => Ok(Served::Program),
            Ok(Some(stages)) => self.launch_stages(caller, &stages, groups),
            Err(_) if program.is_row_program() => {
                let stages = self.submitter.lock().cut(program)?;
                self.launch_stages(caller, &stages, groups)
            }
            Err(decline) => self.launch_without_programs(caller, program, groups, decline),
        }
    }

    /// As [`launch`](Self::launch), but as one program or not at all.
    pub fn launch_whole(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        groups: &[Group<'_>],
    ) -> Attempt {
        let stages = self.launch_or_split(caller, program, groups)?;
        stages.map_or(Ok(()), |_| Err(Decline::TooLarge.into()))
    }

    /// Launches a program whole, or else gives the stages that the driver needs it in.
    #[inline]
    fn launch_or_split(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        groups: &[Group<'_>],
    ) -> Attempt<Option<Arc<Stages>>> {
        let Some(claim) = self.device().claims().programs() else {
            return Err(Decline::NoPrograms.into());
        };
        if program.is_row_program() && !groups.iter().all(|it| claim.holds_row(it.row_length())) {
            return Err(Decline::RowLength.into());
        }
        let mut locked = self.submitter.lock();
        match locked.runnable(caller, claim, program)? {
            Runnable::Whole(prepared) => {
                locked.launch(caller, claim, (program, &prepared), groups).map(|()| None)
            }
            Runnable::Stages(stages) => Ok(Some(stages)),
        }
    }

    /// Declines unless the device runs this program as a program, whole or in stages.
    pub fn check_runs(&self, caller: &Caller<'_>, program: &Traced) -> Attempt {
        let claim = self.device().claims().programs().ok_or(Decline::NoPrograms)?;
        self.submitter.lock().runnable(caller, claim, program).map(drop)
    }

    /// Prepares a program, or gives strict mode's refusal of it, so that neither can fail when part
    /// of a list is written.
    pub fn prepare(&self, caller: &Caller<'_>, program: &Traced) -> Result<()> {
        let Err(as_program) = or_declined(self.check_runs(caller, program))? else { return Ok(()) };
        if !self.is_strict() || lower::is_plain_copy(program) {
            return Ok(());
        }
        let lowered = lower::check(self.device().claims(), program);
        lowered.map_err(|why| {
            Error::strict(caller.operator, self.device().name(), as_program.and(why))
        })
    }

    #[cold]
    fn launch_stages(
        &self,
        caller: &Caller<'_>,
        stages: &Stages,
        groups: &[Group<'_>],
    ) -> Result<Served> {
        if let ([stage], []) = (&stages.stages[..], &stages.temporaries[..]) {
            let groups = Vec::from_iter(groups.iter().map(|group| stage.rebind(group)));
            return Ok(self.launch(caller, &stage.program, &groups)?.max(Served::Program));
        }
        // One group at a time bounds the memory of the temporaries.
        let mut served = Served::Program;
        for group in largest_first(groups) {
            let allocate = |layout, dtype| self.allocate(caller, layout, dtype);
            stages.run(group, allocate, |program, staged| {
                served = served.max(self.launch(caller, program, slice::from_ref(staged))?);
                Ok(())
            })?;
        }
        Ok(served)
    }

    /// As a sequence of the driver's pointwise kernels, and what cannot be, in one trip to the host.
    #[cold]
    fn launch_without_programs(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        groups: &[Group<'_>],
        as_program: Decline,
    ) -> Result<Served> {
        let (mut served, mut left, mut reason) = (Served::Kernel, Vec::new(), None);
        for group in largest_first(groups) {
            match or_declined(self.launch_lowered(caller, program, group))? {
                Ok(lowered) => served = served.max(lowered),
                Err(why) => {
                    // A refusal should come before the rest of the list is touched.
                    self.check_may_leave(caller, reason.insert(as_program.clone().and(why)))?;
                    left.push(group.duplicate());
                }
            }
        }
        reason.map_or(Ok(served), |reason| self.launch_on_host(caller, program, &left, &reason))
    }
}

/// For groups that run one at a time. If memory runs out, it then does so before any is written.
fn largest_first<'g, 'a>(groups: &'g [Group<'a>]) -> Vec<&'g Group<'a>> {
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| Reverse(group.numel()));
    groups
}
