//! The launches of one step, kept so that they can run again without the calls that made them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use opdock_base::layout::{Dims, Layout};
use opdock_base::program::Traced;
use opdock_base::promote::DTypes;
use opdock_driver::Claim;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::pool::Pool;
use crate::storage::{Argument, Group, KernelOperands, Operand, View};

/// A tape keeps every temporary alive. A step that needs more is bound by the device in any case.
const MOST_BYTES: usize = 64 << 20;
const MOST_ENTRIES: usize = 1 << 17;

/// Why a step cannot be replayed, as a clause about it.
pub type Obstacle = &'static str;

/// Launches in their order. It holds their operands.
#[derive(Default)]
pub struct Tape(pub(crate) Vec<Entry>);

pub(crate) enum Entry {
    Program(Traced, Vec<OwnedGroup>),
    /// The kernel with that index, which was switched on for those dtypes.
    Kernel(usize, DTypes, KernelOperands<'static>),
    /// From the first to the second.
    Copy(View, View),
}

pub(crate) struct OwnedGroup {
    shape: Dims,
    operands: Vec<OwnedOperand>,
    scalars: SmallVec<[u64; 4]>,
    reduced: u32,
}

enum OwnedOperand {
    View(View),
    Position(Box<Layout>),
}

impl Entry {
    pub(crate) fn program(program: &Traced, groups: &[Group<'_>]) -> Self {
        Self::Program(program.clone(), groups.iter().map(OwnedGroup::new).collect())
    }

    pub(crate) fn kernel(claim: &Claim, operands: &KernelOperands<'_>) -> Self {
        let owned = |all: &[Argument<'_>]| all.iter().cloned().map(Argument::into_owned).collect();
        let operands = KernelOperands {
            arguments: owned(&operands.arguments),
            mutated: operands.mutated.clone(),
            outputs: owned(&operands.outputs),
        };
        Self::Kernel(claim.index, claim.enabled.dtypes(), operands)
    }
}

impl OwnedGroup {
    fn new(group: &Group<'_>) -> Self {
        let operands = group.operands.iter().map(|operand| match operand.view() {
            Some(view) => OwnedOperand::View(view.clone()),
            None => OwnedOperand::Position(operand.layout().clone().into()),
        });
        let (shape, scalars) = (group.shape.into(), group.scalars.clone());
        Self { shape, operands: operands.collect(), scalars, reduced: group.reduced }
    }

    pub(crate) fn lend(&self) -> Group<'_> {
        let operands = self.operands.iter().map(|operand| match operand {
            OwnedOperand::View(view) => view.into(),
            OwnedOperand::Position(layout) => Operand::position(layout),
        });
        let group = Group::new(&self.shape, operands.collect(), self.scalars.clone());
        Group { reduced: self.reduced, ..group }
    }
}

/// Writes one thread's launches on a device to a tape.
#[derive(Default)]
pub(crate) struct Recorder {
    is_on: AtomicBool,
    take: Mutex<Option<Take>>,
}

struct Take {
    thread: ThreadId,
    /// Of the device's memory, when it began.
    bytes_in_use: usize,
    tape: Result<Tape, Obstacle>,
}

/// A recording that has begun. Dropping it ends that too.
pub(crate) struct Running<'a>(&'a Recorder);

impl Recorder {
    pub(crate) fn start(&self, pool: &Pool) -> Result<Running<'_>, Obstacle> {
        let (thread, bytes_in_use) = (thread::current().id(), pool.bytes_in_use());
        let mut take = self.take.lock();
        if take.is_some() {
            return Err("it began while another step was being recorded");
        }
        *take = Some(Take { thread, bytes_in_use, tape: Ok(Tape::default()) });
        self.is_on.store(true, Ordering::Release);
        Ok(Running(self))
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Acquire)
    }

    /// Adds a launch that has just been made.
    #[inline]
    pub(crate) fn note(&self, pool: &Pool, entry: impl FnOnce() -> Entry) {
        self.edit(|Tape(entries), earlier_bytes| {
            if entries.len() == MOST_ENTRIES {
                return Err("it has over 131,072 launches");
            } else if pool.bytes_in_use() > earlier_bytes + MOST_BYTES {
                return Err("its temporaries take over 64 MiB");
            }
            entries.push(entry());
            Ok(())
        });
    }

    /// Gives up the tape, since the device has done something that cannot be repeated.
    #[inline]
    pub(crate) fn spoil(&self, obstacle: Obstacle) {
        self.edit(|_, _| Err(obstacle));
    }

    /// This thread has left work pending, which the recording one may come to launch.
    #[inline]
    pub(crate) fn note_pending(&self) {
        self.edit(|_, _| Ok(()));
    }

    #[inline]
    fn edit(&self, change: impl FnOnce(&mut Tape, usize) -> Result<(), Obstacle>) {
        if self.is_on()
            && let Some(take) = &mut *self.take.lock()
            && let Ok(tape) = &mut take.tape
            && let Err(obstacle) = match take.thread == thread::current().id() {
                true => change(tape, take.bytes_in_use),
                false => Err("another thread used the device meanwhile"),
            }
        {
            take.tape = Err(obstacle);
        }
    }
}

impl Running<'_> {
    pub(crate) fn finish(self) -> Result<Tape, Obstacle> {
        let mut take = self.0.take.lock();
        let tape = &mut take.as_mut().expect("it is running").tape;
        match std::mem::replace(tape, Err("it has ended"))? {
            // Its work is on another device, if it has any.
            Tape(entries) if entries.is_empty() => Err("it launches nothing on this device"),
            tape => Ok(tape),
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.is_on.store(false, Ordering::Release);
        *self.0.take.lock() = None;
    }
}
