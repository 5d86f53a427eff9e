//! How a driver's call fails.

use std::fmt::{self, Display};

use opdock_abi as abi;

/// The result of a driver's call.
pub type Result<T> = std::result::Result<T, Error>;

/// A status other than OK, with its cause. `?` turns any standard error into [`Error::failed`].
#[derive(Debug)]
pub struct Error {
    pub(crate) status: abi::OpdockStatus,
    pub(crate) submission: u64,
    message: String,
}

impl Error {
    fn new(status: abi::OpdockStatus, cause: impl Display) -> Self {
        Self { status, submission: 0, message: cause.to_string() }
    }

    /// The driver does not take this call and **has written nothing**. The host takes the next
    /// route.
    pub fn declined(cause: impl Display) -> Self {
        Self::new(abi::OPDOCK_STATUS_DECLINED, cause)
    }

    /// Memory ran out and **nothing was written**. The host empties its pool and tries once more.
    pub fn out_of_memory(cause: impl Display) -> Self {
        Self::new(abi::OPDOCK_STATUS_OUT_OF_MEMORY, cause)
    }

    /// The call failed, and what it should have written is undefined.
    pub fn failed(cause: impl Display) -> Self {
        Self::new(abi::OPDOCK_STATUS_FAILED, cause)
    }

    /// From [`Synchronize`](crate::Synchronize) or [`Events::wait`](crate::Events::wait) only: the
    /// queued work with that [`submission`](crate::Context::submission) failed. `None` fails all
    /// the work since the last synchronization.
    pub fn deferred(submission: Option<u64>, cause: impl Display) -> Self {
        let error = Self::new(abi::OPDOCK_STATUS_DEFERRED_FAILURE, cause);
        Self { submission: submission.unwrap_or(0), ..error }
    }

    /// Every buffer's content is gone. Freeing and closing must still work.
    pub fn device_lost(cause: impl Display) -> Self {
        Self::new(abi::OPDOCK_STATUS_DEVICE_LOST, cause)
    }

    /// The status that the host sees.
    pub fn status(&self) -> abi::OpdockStatus {
        self.status
    }

    pub(crate) fn from_service(status: abi::OpdockStatus, what: &str) -> Result<()> {
        match status {
            abi::OPDOCK_STATUS_OK => Ok(()),
            _ => Err(Self::new(status, format_args!("the host could not provide {what}"))),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(cause: E) -> Self {
        Self::failed(cause)
    }
}
