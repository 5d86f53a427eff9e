//! What can go wrong.

use std::path::PathBuf;

/// The result of a call to the host.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Unless a variant says otherwise, no tensor has changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller's mistake.
    #[error("{operator}{}{reason}", if operator.is_empty() { "" } else { ": " })]
    #[non_exhaustive]
    Invalid {
        /// The operator that was called, if any.
        operator: &'static str,
        /// What is wrong, and with which operand.
        reason: String,
    },
    /// A function under `vmap` read a tensor that varies over the batch, wrote one into a tensor
    /// that does not, or drew random numbers that its examples would share.
    #[error("inside vmap, {reason}")]
    #[non_exhaustive]
    Batched {
        /// What it did, and with which tensor.
        reason: String,
    },
    /// A custom operator's code panicked. What it had begun to mutate is [`Unwritten`](Self::Unwritten).
    #[error("{operator} panicked: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The custom operator.
        operator: &'static str,
        /// The panic's words.
        message: String,
    },
    /// The table has no operator of that name.
    #[error(
        "there is no operator named {name:?}{}{}",
        if neighbours.is_empty() { "" } else { "; there is " },
        neighbours.join(", ")
    )]
    #[non_exhaustive]
    UnknownOperator {
        /// The name that was asked for.
        name: String,
        /// Names that may have been meant.
        neighbours: Vec<&'static str>,
    },
    /// The call needs the host route, which strict mode refuses.
    #[error("{operator} would leave {device} in strict mode: {reason}")]
    #[non_exhaustive]
    Strict {
        /// The operator that was called.
        operator: &'static str,
        /// The device's name.
        device: String,
        /// What the driver lacks.
        reason: String,
    },
    /// Memory ran out, even with the pool emptied. Every tensor that had contents still has them.
    #[error(
        "{device} is out of memory: {requested} more bytes asked for, {in_use} in use ({message}){}{}",
        if skipped.is_empty() { "" } else { "; these did not happen: " },
        skipped.join(", ")
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// In bytes; 0 if the driver ran out on its own.
        requested: usize,
        /// The bytes that tensors hold on the device.
        in_use: usize,
        /// The driver's words.
        message: String,
        /// What was lost besides the call that fails: the updates and results of calls that had
        /// already returned, or the rest of a list that was partly updated.
        skipped: Box<[String]>,
    },
    /// The driver failed, now or in queued work. What it should have written is [`Unwritten`](Self::Unwritten).
    #[error("{device} failed in {work}: {message}")]
    #[non_exhaustive]
    Driver {
        /// The device's name.
        device: String,
        /// The operator or slot that failed.
        work: &'static str,
        /// The driver's words.
        message: String,
    },
    /// An operand was left undefined by an earlier failure. Overwriting its whole storage clears that.
    #[error("a tensor holds no result, because {cause}")]
    #[non_exhaustive]
    Unwritten {
        /// The earlier failure.
        cause: Box<Error>,
    },
    /// Work failed after its calls had returned. What it should have written is [`Unwritten`](Self::Unwritten).
    #[error("the deferred work of {} failed: {cause}", operators.join(", "))]
    #[non_exhaustive]
    Deferred {
        /// The operators that were fused into it.
        operators: Vec<&'static str>,
        /// What went wrong.
        cause: Box<Error>,
    },
    /// The device and all its tensors are gone. `Runtime::device` opens it anew.
    #[error("{device} is lost: {message}")]
    #[non_exhaustive]
    DeviceLost {
        /// The device's name.
        device: String,
        /// The driver's words.
        message: String,
    },
    /// No device of that name can be opened.
    #[error("device {name:?} is unavailable: {reason}")]
    #[non_exhaustive]
    NoDevice {
        /// The name that was asked for.
        name: String,
        /// Why not.
        reason: String,
    },
    /// A plugin, a folder of them, a certificate or a checkpoint cannot be loaded.
    #[error("cannot load {}: {reason}", path.display())]
    #[non_exhaustive]
    Load {
        /// The file or folder.
        path: PathBuf,
        /// Why not.
        reason: String,
    },
    /// A checkpoint cannot be written. A file that was there is as it was.
    #[error("cannot save {}: {reason}", path.display())]
    #[non_exhaustive]
    Save {
        /// The file or folder.
        path: PathBuf,
        /// Why not.
        reason: String,
    },
}

impl Error {
    /// The caller's mistake, for a custom operator to return. The host adds the operator's name.
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid { operator: "", reason: reason.into() }
    }

    /// The error's class in one word, as the call format gives it: `invalid`, `unsupported`,
    /// `memory`, `device` or `load`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Deferred { cause, .. } => cause.kind(),
            Self::Invalid { .. } | Self::Batched { .. } | Self::Panicked { .. } => "invalid",
            Self::UnknownOperator { .. } | Self::Strict { .. } => "unsupported",
            Self::OutOfMemory { .. } => "memory",
            Self::Driver { .. } | Self::Unwritten { .. } | Self::DeviceLost { .. } => "device",
            Self::NoDevice { .. } | Self::Load { .. } | Self::Save { .. } => "load",
        }
    }
}

/// For the host's upper layers, which cannot write the variants out.
#[doc(hidden)]
impl Error {
    pub fn batched(reason: String) -> Self {
        Self::Batched { reason }
    }

    pub fn panicked(message: &str) -> Self {
        Self::Panicked { operator: "", message: message.into() }
    }

    pub fn unknown_operator(name: &str, neighbours: Vec<&'static str>) -> Self {
        Self::UnknownOperator { name: name.into(), neighbours }
    }

    pub fn strict(operator: &'static str, device: &str, reason: impl ToString) -> Self {
        Self::Strict { operator, device: device.into(), reason: reason.to_string() }
    }

    pub fn out_of_memory(device: &str, requested: usize, message: String) -> Self {
        let (in_use, skipped) = Default::default();
        Self::OutOfMemory { device: device.into(), requested, in_use, message, skipped }
    }

    pub fn driver(device: &str, work: &'static str, message: String) -> Self {
        Self::Driver { device: device.into(), work, message }
    }

    pub fn unwritten(cause: Self) -> Self {
        Self::Unwritten { cause: cause.into() }
    }

    pub fn device_lost(device: &str, message: String) -> Self {
        Self::DeviceLost { device: device.into(), message }
    }

    pub fn no_device(name: &str, reason: impl ToString) -> Self {
        Self::NoDevice { name: name.into(), reason: reason.to_string() }
    }

    pub fn load(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::Load { path: path.into(), reason: reason.to_string() }
    }

    pub fn save(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::Save { path: path.into(), reason: reason.to_string() }
    }

    /// Blames the operators whose work had been pending, unless the whole device is gone.
    pub fn deferred(self, operators: &[&'static str]) -> Self {
        match self {
            Self::DeviceLost { .. } => self,
            cause => Self::Deferred { operators: operators.to_vec(), cause: cause.into() },
        }
    }

    /// Adds to the work that an out-of-memory error says did not happen.
    pub fn skipping(mut self, work: impl IntoIterator<Item = String>) -> Self {
        if let Self::OutOfMemory { skipped, .. } = &mut self {
            *skipped = std::mem::take(skipped).into_iter().chain(work).collect();
        }
        self
    }

    /// Blames `name`, so that a composite's error names what the user called and not a part.
    #[cold]
    pub fn in_operator(mut self, name: &'static str) -> Self {
        match &mut self {
            Self::Invalid { operator, .. } | Self::Panicked { operator: operator @ "", .. } => {
                *operator = name;
            }
            _ => {}
        }
        self
    }
}

/// An [`Error::Invalid`] with a formatted reason. The host adds the operator's name.
#[macro_export]
macro_rules! invalid {
    ($($reason:tt)+) => {
        $crate::Error::invalid(format!($($reason)+))
    };
}

/// Returns an [`Error::Invalid`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if let false = $condition {
            return Err($crate::invalid!($($reason)+));
        }
    };
}

/// Zeroed memory on the host, or an error where `vec!` would abort.
pub fn zeroed<T: bytemuck::Zeroable>(length: usize) -> Result<Vec<T>> {
    let bytes = length.saturating_mul(size_of::<T>());
    bytemuck::try_zeroed_vec(length)
        .map_err(|()| Error::out_of_memory("the host", bytes, "for a transfer".into()))
}
