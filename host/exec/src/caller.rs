//! For whom some work is done.

use std::sync::Arc;

/// The call that asks for some work. Errors, the log and the record of failure name it.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The operator that the user called, also when the work is for one of its parts.
    pub operator: &'static str,
    /// Tells this call of the operator from any other call.
    pub id: u64,
    /// If the work was pending, the operators whose calls have returned without it.
    pub(crate) deferred: Option<&'a Arc<[&'static str]>>,
}

impl<'a> Caller<'a> {
    /// A call that is running.
    #[inline]
    pub const fn new(operator: &'static str, id: u64) -> Self {
        Self { operator, id, deferred: None }
    }

    /// The calls of those operators, which have returned.
    pub(crate) fn deferred(operators: &'a Arc<[&'static str]>) -> Self {
        let operator = if let [only] = operators[..] { only } else { "a fused program" };
        Self { operator, id: 0, deferred: Some(operators) }
    }
}
