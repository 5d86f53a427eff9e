//! Why a call cannot take a route. Strict mode, `explain`, the log and the profile all print this.

use std::fmt;
use std::sync::Arc;

use opdock_plugin::{Constraint, DType};

use crate::{Error, Result};

/// Why a driver cannot do some work. Nothing was written, so the next route is open.
#[derive(Clone, Debug, PartialEq)]
pub enum Decline {
    NoPrograms,
    /// Its programs lack that dtype, type or instruction, or reductions.
    ProgramsLack(&'static str),
    /// The program is beyond its limits, and the parts that it would be cut into need that.
    PartsLack(&'static str),
    /// The program runs only in parts, and the caller asked for one launch.
    TooLarge,
    ReductionRank,
    /// A row program's rows are longer than its `max_row`.
    RowLength,
    NoKernels,
    NoDType(DType),
    /// It has no kernel of that name for that dtype.
    NoKernel(&'static str, DType),
    /// The program does what no pointwise kernel can.
    NotPointwise,
    /// Its kernel does not take the operands as they are, and it cannot copy them into shape.
    Operands,
    /// The kernel of that name has that constraint, and the call has that extent.
    Extent(Arc<(String, Constraint, i64)>),
    /// The driver itself said no, in these words.
    Driver(Arc<str>),
    /// A custom operator's code runs on the host's memory.
    Closure,
    /// A framework runs the call on the CPU, for this reason of its own.
    Framework(Arc<str>),
    /// The reasons of two routes.
    Both(Arc<[Decline; 2]>),
}

impl Decline {
    /// This reason, followed by that of the next route if it is another.
    pub fn and(self, next: Self) -> Self {
        if *self.last() == next { self } else { Self::Both(Arc::new([self, next])) }
    }

    fn last(&self) -> &Self {
        if let Self::Both(reasons) = self { reasons[1].last() } else { self }
    }
}

impl fmt::Display for Decline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoPrograms => write!(f, "it runs no programs"),
            Self::ProgramsLack(what) => write!(f, "its programs lack {what}"),
            Self::PartsLack(what) => {
                write!(f, "the program is too long, and its parts need {what}")
            }
            Self::TooLarge => write!(f, "the program is beyond its limits"),
            Self::ReductionRank => write!(f, "the reduction has more dimensions than its programs"),
            Self::RowLength => write!(f, "the rows are longer than its programs hold"),
            Self::NoKernels => write!(f, "it has no kernels"),
            Self::NoDType(dtype) => write!(f, "it has no {dtype}"),
            Self::NoKernel(name, dtype) => write!(f, "it has no kernel {name} for {dtype}"),
            Self::NotPointwise => write!(f, "no plain kernel reduces or reads coordinates"),
            Self::Operands => write!(f, "its kernel does not take these operands"),
            Self::Extent(unmet) => {
                let (kernel, constraint, extent) = &**unmet;
                write!(f, "its kernel {kernel} needs {constraint}, not {extent}")
            }
            Self::Driver(message) => write!(f, "it declined: {message}"),
            Self::Closure => write!(f, "it is a closure"),
            Self::Framework(reason) => write!(f, "{reason}"),
            Self::Both(reasons) => write!(f, "{}, and {}", reasons[0], reasons[1]),
        }
    }
}

/// Why an [`Attempt`] has no result.
#[derive(Debug)]
pub enum Stop {
    Declined(Decline),
    Failed(Error),
}

/// The result of trying one route. `?` passes on both a decline and an error.
pub type Attempt<T = ()> = std::result::Result<T, Stop>;

impl From<Decline> for Stop {
    #[inline]
    fn from(decline: Decline) -> Self {
        Self::Declined(decline)
    }
}

impl From<Error> for Stop {
    #[inline]
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Parts an attempt's error from its decline, where the next route is chosen.
#[inline]
pub fn or_declined<T>(attempt: Attempt<T>) -> Result<std::result::Result<T, Decline>> {
    match attempt {
        Ok(value) => Ok(Ok(value)),
        Err(Stop::Declined(decline)) => Ok(Err(decline)),
        Err(Stop::Failed(error)) => Err(error),
    }
}
