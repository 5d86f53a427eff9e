//! Defects in constraints, events, pinned memory, free memory and options.

use opdock_plugin::Constraint;

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect};

/// A defect in a slot that computes nothing. The slot itself acts on it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Slip {
    PollStartsNothing,
    WaitTimesOut,
    EventOnIdleStream,
    EventRing,
    Microseconds,
    IdleTimeLeftOut,
    UploadReadsEarly,
    DownloadOnOwnStream,
    DownloadOfWords,
    OffsetOf31Bits,
    NeverUnpinned,
    FreeKibibytes,
    FreeOfAllDevices,
    UnknownOptionRefused,
}

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(FalseClaim, "core::matmul/f16", "k is declared a multiple of 8, and is taken in tiles of 16",
        Before(|c| { let k = c[0].row(); if k > 16 { c[0].limit(2, k & !15); c[1].limit(1, k & !15) } }))
        .declaring(&[Constraint::on(0, 2).multiple_of(8)]),
    defect(LaunchLimit, "core::matmul/f32", "of its tiles of 64, only the first row is computed",
        Before(|c| { c[0].limit(1, 64); c.outputs[0].limit(1, 64) }))
        .declaring(&[Constraint::on(0, 1).multiple_of(64), Constraint::on(0, 2).multiple_of(64), Constraint::on(1, 2).multiple_of(64)]),
    defect(LaunchLimit, "core::scan/i32", "the greatest length that it declares is one too many",
        Before(|c| { c[0].limit(1, 2999); c.outputs[0].limit(1, 2999) }))
        .declaring(&[Constraint::on(0, 1).at_most(3000)]),
    defect(TailOrVectorBody, "addmm", "every tile of 48 columns gets the bias of the first",
        Instead(|c| (0..c[2].row() / 48).try_for_each(|tile| {
            let mut part = c.clone();
            part[0] = c[0].expanded(&c.outputs[0].shape);
            part[0].limit(1, 48);
            part[2].narrow(1, 48 * tile, 48);
            part.outputs[0].narrow(1, 48 * tile, 48);
            part.run()
        })))
        .declaring(&[Constraint::on(2, -1).multiple_of(48)]),
    defect(TailOrVectorBody, "mul/f32", "rows are declared multiples of 24, and its loop is unrolled to 48",
        Each(|g| { let n = g.outputs[0].numel(); if n > 48 { g.keep_flat(0, n - n % 48) } }))
        .declaring(&[Constraint::on(0, -1).multiple_of(24)]),

    defect(MissingSynchronization, "events", "a poll does not start the work that is held back, so it hangs", Slot(Slip::PollStartsNothing)),
    defect(MissingSynchronization, "events", "a wait that times out is taken for success", Slot(Slip::WaitTimesOut)),
    defect(MissingSynchronization, "events", "an event is recorded on another stream than the copies", Slot(Slip::EventOnIdleStream)),
    defect(StaleCache, "events", "events come from a ring of 1,024, and are used again while alive", Slot(Slip::EventRing)),
    defect(Numerics, "events", "the elapsed time is in microseconds", Slot(Slip::Microseconds)),
    defect(Numerics, "events", "the elapsed time leaves idle time out", Slot(Slip::IdleTimeLeftOut)),

    defect(MissingSynchronization, "pinned_memory", "an upload reads its block at once, before an earlier download to it", Slot(Slip::UploadReadsEarly)),
    defect(MissingSynchronization, "pinned_memory", "a download is on a stream of its own, and does not wait for earlier work", Slot(Slip::DownloadOnOwnStream)),
    defect(TailOrVectorBody, "pinned_memory", "a long download is rounded down to words", Slot(Slip::DownloadOfWords)),
    defect(Index32Bit, "pinned_memory", "an upload's offset has 31 bits", Slot(Slip::OffsetOf31Bits)),
    defect(Memory, "pinned_memory", "blocks are never freed", Slot(Slip::NeverUnpinned)),

    defect(Memory, "free_memory", "it counts in KiB", Slot(Slip::FreeKibibytes)),
    defect(Memory, "free_memory", "it adds up the devices of a card", Slot(Slip::FreeOfAllDevices)),
    defect(FalseClaim, "memory", "open fails for an option that it does not know", Slot(Slip::UnknownOptionRefused)),
];
