//! The table of defects. Each is a fault that a real driver could have, whatever the suite draws.

mod attention;
mod convolution;
mod layout;
mod models;
mod numbers;
mod optional;
mod products;
mod quantized;
mod rows;
mod sizes;
mod state;

use std::fmt;
use std::sync::Arc;

use opdock_plugin::program::Opcode;
use opdock_plugin::{Constraint, DType, Result};

use crate::call::Call;
use crate::cpu::{Block, Cpu};
use crate::group::Group;
use crate::rows::Cut;
use crate::view::View;
use crate::writer::{Step, Writer};

pub(crate) use optional::Slip;

pub(crate) const MEMORY: &str = "memory";
pub(crate) const PROGRAM: &str = "program";
pub(crate) const ROW_PROGRAM: &str = "row_program";

macro_rules! kinds {
    ($($kind:ident)*) => {
        /// A kind of fault that real drivers have shipped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Kind { $($kind),* }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];
        }
    };
}

kinds! {
    StridedWriteLost StridedInputReadAsDense OffsetIgnored WriteOutsideTheView InputModified
    OutputLeftUnwritten TailOrVectorBody LaunchLimit PaddingOrInitialValue NanOrder NanDropped
    IgnoredOperandRead IntegerMangled NarrowAccumulator Index32Bit RankOrDimension TensorList
    MissingSynchronization DuplicateIndexRace NoBoundsCheck StaleCache Numerics Aliasing
    UnstableStableSort FalseClaim Memory Contraction
}

/// One way to be wrong.
pub struct Defect {
    /// Its kind.
    pub kind: Kind,
    /// What the suite must fail: `memory` or another group of slots, a kernel, or the
    /// `KERNEL/DTYPE` that it is confined to.
    pub claim: &'static str,
    /// What goes wrong.
    pub name: &'static str,
    /// It shows only in a buffer of over 4 GiB.
    pub needs_thorough: bool,
    /// Its device declares `never_contracts`.
    pub(crate) never_contracts: bool,
    /// Its kernel declares these.
    pub(crate) constraints: &'static [Constraint],
    pub(crate) fault: Fault,
}

/// Where a defect steps in. The first four are for programs, pointwise kernels and lists.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// Writes something else for each such instruction.
    Compile(Opcode, fn(&Writer, Step) -> u32),
    /// Changes each group before it runs.
    Each(fn(&mut Group)),
    /// Runs each group in its own way.
    Launch(fn(Group) -> Result<()>),
    /// Changes the list of groups.
    List(fn(&mut Vec<Group>)),
    /// Runs each group of a row program in its own way, once it has been cut at its reductions.
    Rows(fn(Cut) -> Result<()>),
    /// Changes a call before it runs.
    Before(fn(&mut Call)),
    /// Does more once a call has run.
    After(fn(&Call)),
    /// Runs a call in its own way.
    Instead(fn(Call) -> Result<()>),
    /// Changes the offset and the length of a transfer.
    Range(Transfer, fn(usize, usize) -> (usize, usize)),
    Allocate(fn(&Arc<Cpu>, usize) -> Result<Arc<Block>>),
    /// Queues the work of its kernel, and gets the order wrong.
    Queue(Lapse),
    /// Queues all copies, and goes wrong in one slot.
    Slot(Slip),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transfer {
    Upload,
    Download,
    Copy,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lapse {
    UploadReadsLate,
    UploadOvertakes,
    DownloadOvertakes,
    FreeOvertakes,
}

/// Every defect, with the index of its device.
pub fn defects() -> impl Iterator<Item = (usize, &'static Defect)> {
    let tables = [
        layout::DEFECTS,
        sizes::DEFECTS,
        numbers::DEFECTS,
        state::DEFECTS,
        products::DEFECTS,
        rows::DEFECTS,
        optional::DEFECTS,
        attention::DEFECTS,
        convolution::DEFECTS,
        models::DEFECTS,
        quantized::DEFECTS,
    ];
    (crate::UNDECLARED + 1..).zip(tables.into_iter().flatten())
}

const fn defect(kind: Kind, claim: &'static str, name: &'static str, fault: Fault) -> Defect {
    Defect {
        kind,
        claim,
        name,
        needs_thorough: false,
        never_contracts: false,
        constraints: &[],
        fault,
    }
}

impl Defect {
    const fn over_4_gib(self) -> Self {
        Self { needs_thorough: true, ..self }
    }

    const fn declaring_never_contracts(self) -> Self {
        Self { never_contracts: true, ..self }
    }

    const fn declaring(self, constraints: &'static [Constraint]) -> Self {
        Self { constraints, ..self }
    }

    /// The kernel that the suite must name.
    pub fn kernel(&self) -> &'static str {
        self.claim.split_once('/').map_or(self.claim, |(kernel, _)| kernel)
    }

    fn affects(&self, dtype: DType) -> bool {
        self.claim.split_once('/').is_none_or(|(_, own)| own == dtype.name())
    }

    pub(crate) fn call(&self, mut call: Call) -> Result<()> {
        if !call.views_mut().next().is_some_and(|first| self.affects(first.dtype)) {
            return call.run();
        }
        match self.fault {
            Fault::Before(change) => {
                change(&mut call);
                call.run()
            }
            Fault::After(add) => call.run().map(|()| add(&call)),
            Fault::Instead(run) => run(call),
            Fault::Queue(_) => call.run(),
            _ => self.launch(call.groups()?),
        }
    }

    pub(crate) fn launch(&self, mut groups: Vec<Group>) -> Result<()> {
        if !groups[0].views().any(|view| self.affects(view.dtype)) {
            return groups.iter().try_for_each(Group::run);
        }
        match self.fault {
            Fault::Compile(opcode, replace) => groups.iter_mut().for_each(|group| {
                group.rewrite(|w, step| {
                    let affected = step.opcode == opcode
                        && (self.kernel() != PROGRAM || self.affects(w.operand_type(step).dtype()));
                    if affected { replace(w, step) } else { w.keep(step) }
                })
            }),
            Fault::Each(change) => groups.iter_mut().for_each(change),
            Fault::Launch(run) => return groups.into_iter().try_for_each(run),
            Fault::Rows(run) => return groups.iter().map(Cut::new).try_for_each(run),
            Fault::List(change) => change(&mut groups),
            _ => {}
        }
        groups.iter().try_for_each(Group::run)
    }
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.claim, self.name)
    }
}

/// Sends the writes to a temporary that nobody reads.
fn lose(view: &mut View) {
    *view = view.staged();
}
