//! Recognizes a call that is spread over several lines, so that it is refused only once.

use serde::de::IgnoredAny;

use super::format::Call;

/// Whether a line opens a call and does not close it.
pub(super) fn begins(line: &[u8]) -> bool {
    line.starts_with(b"{")
        && serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

/// Whether a line, with its indentation, is more of a call that an earlier one [began](begins).
/// The earlier one may just have been cut short, so a whole call is never taken for more of it.
pub(super) fn continues(line: &[u8]) -> bool {
    matches!(line.first(), Some(b' ' | b'\t' | b'"' | b'}' | b']'))
        && serde_json::from_slice::<Call<Option<IgnoredAny>, Option<IgnoredAny>>>(line).is_err()
}
