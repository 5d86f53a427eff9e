//! What becomes of the tensors of an update that fails partway.

use opdock_base::{Error, Result};
use smallvec::SmallVec;

use super::caller;
use crate::Tensor;

/// Runs an update that may take several launches.
#[inline]
pub(crate) fn guard_writes<'a, T>(
    mutated: impl Iterator<Item = &'a Tensor> + Clone,
    update: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut before: SmallVec<[u64; 4]> = SmallVec::new();
    mutated.clone().for_each(|tensor| before.push(tensor.storage().writes()));
    update().map_err(|error| stopped(error, &Vec::from_iter(mutated.zip(before))))
}

/// `mutated` has each tensor with its count of writes from before the update.
///
/// Memory runs out between the tensors of a list, never within one, so each is whole and the error
/// says which are not updated. After any other failure nobody can tell how far the update got, so
/// all are poisoned: a retry then cannot apply half of it twice.
#[cold]
fn stopped(error: Error, mutated: &[(&Tensor, u64)]) -> Error {
    let mutated = || mutated.iter().enumerate().filter(|(_, (tensor, _))| tensor.numel() > 0);
    let untouched = mutated().filter(|(_, (tensor, writes))| tensor.storage().writes() == *writes);
    let untouched: Vec<usize> = untouched.map(|(index, _)| index).collect();
    let operator = caller().operator;
    match error {
        _ if untouched.len() == mutated().count() => error,
        Error::Invalid { .. } => error,
        Error::OutOfMemory { .. } if untouched.is_empty() => error
            .skipping([format!("the rest of {operator}, which had begun to update its arguments")]),
        Error::OutOfMemory { .. } => error.skipping([format!(
            "{operator} on the tensors {untouched:?} of those that it updates"
        )]),
        _ => {
            mutated().for_each(|(_, (it, _))| it.device().flush().poison(it.as_view(), &error));
            error
        }
    }
}
