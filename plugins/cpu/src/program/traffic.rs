//! Decides how a group's operands travel between the memory and the caches.

use super::code::Code;
use super::{Group, Launch};
use crate::buffer::Buffer;
use crate::simd::finish_streaming;

/// Prefetching what a cache already has costs a tenth, so only a launch of more bytes does it.
const PREFETCHED_BYTES: usize = 16 << 20;
/// Outputs of so many bytes would leave the last cache before anything reads them.
const STREAMED_BYTES: usize = 32 << 20;

pub(super) fn is_large(code: &Code, elements: usize) -> bool {
    elements.saturating_mul(code.input_bytes + code.output_bytes) > PREFETCHED_BYTES
}

#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) prefetches: bool,
    /// Outputs are written by non-temporal stores, which spares reading their old contents.
    pub(super) bypasses_cache: bool,
    /// In a panel, the only cached value waits in the only output. The output's cache lines then
    /// arrive while that is computed, and not in the last pass, which has little to do meanwhile.
    pub(super) caches_in_output: bool,
}

impl Traffic {
    #[inline]
    pub(super) fn new(code: &Code, group: &Group<'_>, launch: Launch) -> Self {
        let bypasses_cache = launch.is_large
            && group.numel().saturating_mul(code.output_bytes) >= STREAMED_BYTES
            && !is_in_place(code, group);
        let caches_in_output = !launch.is_large && has_room(code) && !is_in_place(code, group);
        Self { prefetches: launch.is_large, bypasses_cache, caches_in_output }
    }

    /// Makes what this thread has stored visible to the others.
    #[inline]
    pub(super) fn finish(self) {
        if self.bypasses_cache {
            finish_streaming();
        }
    }
}

/// Whether the code has one cached value, and one output whose elements are as large.
#[inline]
fn has_room(code: &Code) -> bool {
    let [cached] = code.cached[..] else { return false };
    code.outputs().map(|port| port.transfer.size).eq([code.homes[cached].size])
}

/// Whether an output is in the buffer of an input, which likely brings it into the cache anyway.
fn is_in_place(code: &Code, group: &Group<'_>) -> bool {
    let is_read = |buffer: &Buffer| {
        let mut inputs = code.inputs().filter_map(|port| group.input(port.index).buffer);
        inputs.any(|input| std::ptr::eq(input, buffer))
    };
    code.outputs().filter_map(|port| group.output(port.index).buffer).any(is_read)
}
