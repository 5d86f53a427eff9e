//! Defects in the paths that only the calls of real models take: tiles, split sums and caches.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use opdock_plugin::{DType, Reduction, Result};
use parking_lot::Mutex;

use super::Fault::*;
use super::Kind::*;
use super::{Defect, Transfer, defect};
use crate::attention::{Slip, backward, forward};
use crate::call::Call;
use crate::cpu::{Block, Cpu};
use crate::group::Group;
use crate::view::View;

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(OutputLeftUnwritten, "core::matmul/f32", "of a large product's tiles, the last is skipped if both its sides are ragged",
        Instead(|c| tiles(c, |tile| if tile[0].shape[1] < TILE && tile[1].row() < TILE { Ok(()) } else { tile.run() }))),
    defect(TailOrVectorBody, "core::matmul/bf16", "a large product's tiles take the depth in steps of 16",
        Instead(|c| tiles(c, |mut tile| { let depth = tile[0].row() & !15; keep_depth(&mut tile, 0, depth); tile.run() }))),
    defect(Numerics, "core::matmul/f32", "a large product's tiles use TF32, which is not declared",
        Instead(|mut c| { if is_large(&c) { c[1].map(tf32) } c.run() })),
    defect(NarrowAccumulator, "core::matmul/f16", "a depth over 4,096 is split, and the parts are stored in f16",
        Instead(|c| split_depth(c, 4096, DType::F16))),
    defect(Index32Bit, "core::matmul/f32", "for one row, a column's offset in the weight has 24 bits",
        Before(|c| if c[0].shape[1] == 1 && c[1].numel() > 1 << 24 { let most = (1 << 24) / c[0].row(); c[1].limit(2, most); c.outputs[0].limit(2, most) })),
    defect(StaleCache, "core::matmul/f32", "a large weight is packed once, and found again by its address",
        Before(|c| if c[1].numel() >= 1 << 19 { c[1] = packed(&c[1]) })),
    defect(StridedInputReadAsDense, "core::matmul", "with one weight for a large batch, the batch is taken for more rows",
        Before(|c| if c[1].strides[0] == 0 && c[1].numel() >= 1 << 14 && c[0].shape[1] >= 64 && c[0].strides[2] == 1 { c[0].strides[0] = c[0].shape[1] * c[0].strides[1] })),
    defect(Index32Bit, "core::matmul", "in decoding, a column's index has 16 bits",
        Before(|c| if c[0].shape[1] <= 4 && c[0].row() >= 64 { c[1].limit(2, 1 << 16); c.outputs[0].limit(2, 1 << 16) })),
    defect(OffsetIgnored, "core::matmul", "whole tiles are loaded in vectors, which drop the low bits of the offset",
        Before(|c| if is_large(c) && c[0].row() % 32 == 0 && c[1].row() % 32 == 0 { c[1].offset &= !3 })),
    defect(Numerics, "core::matmul/bf16", "a large product's tiles go through f16, which has less range",
        Before(|c| if is_large(c) { c[0] = c[0].cast(DType::F16).cast(DType::BF16) })),
    defect(TailOrVectorBody, "addmm/bf16", "in a large product, the last ragged tile of columns gets no bias",
        Instead(bias_of_whole_tiles)),

    defect(TailOrVectorBody, "convolution", "from 256 channels on they are taken in blocks of 32",
        Before(|c| if c.integer(8) == 1 && c.integer(6) == 0 && c[0].shape[1] >= 256 { let whole = c[0].shape[1] & !31; c[0].limit(1, whole); c[1].limit(1, whole) })),
    defect(LaunchLimit, "convolution", "a depthwise convolution has one work group for each plane, up to 65,535",
        Before(|c| if c.integer(8) > 1 { let most = (65_535 / c[0].shape[1]).max(1); c[0].limit(0, most); c.outputs[0].limit(0, most) })),
    defect(Numerics, "convolution", "with 64 channels and real images it uses TF32, which is not declared",
        Before(|c| if c[0].shape[1] >= 64 && c[0].row() >= 28 && c[1].shape[0] >= 64 { c[0].map(tf32) })),
    defect(StaleCache, "convolution", "a large weight is transformed once, and found again by its address",
        Before(|c| if c[1].numel() >= 1 << 15 { c[1] = packed(&c[1]) })),

    defect(Numerics, "_attention/f32", "over 2,048 keys, sums are not rescaled when a later tile has a greater score",
        Instead(|c| forward(&c, if c[1].shape[2] > 2048 { Slip::SumsKeepTheirScale } else { Slip::None }))),
    defect(RankOrDimension, "_attention/bf16", "in decoding with 128 features, query heads take the heads of keys in turn",
        Instead(|c| forward(&c, if c[0].shape[2] == 1 && c[0].row() == 128 { Slip::HeadsTakeTurns } else { Slip::None }))),
    defect(DuplicateIndexRace, "_attention_backward/f32", "from 256 queries on, heads that share keys overwrite their gradient",
        Instead(|c| backward(&c, if c[0].shape[2] >= 256 && c[0].row() >= 64 { Slip::LastHeadOverwrites } else { Slip::None }))),

    defect(TailOrVectorBody, "_softmax", "many rows of a vocabulary's length lose their last partial tile",
        Before(|c| if c[0].row() > 32_768 && c[0].numel() > 1 << 20 { let (last, whole) = (c[0].shape.len() - 1, c[0].row() & !255); c[0].limit(last, whole); c.outputs[0].limit(last, whole) })),
    defect(Numerics, "_softmax", "a long row is shifted in chunks, and one that is all -infinity gives NaN",
        Before(spoil_hidden_chunks)),
    defect(NarrowAccumulator, "_fused_rms_norm/f32", "many wide rows are staged in bf16",
        Before(|c| if c[0].row() >= 2048 && c[0].numel() >= 1 << 20 { c[0] = c[0].cast(DType::BF16) })),
    defect(LaunchLimit, "core::scan/f32", "of many long lines, only the first 1,024 are scanned",
        Before(|c| if c[0].shape[1] >= 512 { c[0].limit(0, 1024); c.outputs[0].limit(0, 1024) })),
    defect(TailOrVectorBody, "program/f32", "a sum with many long rows loses its last partial block",
        Each(lose_last_block)),

    defect(Memory, "memory", "an upload of over 64 MiB is cut into chunks, and loses the last partial one",
        Range(Transfer::Upload, |at, bytes| (at, if bytes > 1 << 26 { bytes >> 20 << 20 } else { bytes }))),
    defect(Memory, "memory", "a copy of over 16 MiB rounds its source down to a page",
        Range(Transfer::Copy, |at, bytes| (if bytes > 1 << 24 { at & !4095 } else { at }, bytes))),
    defect(Memory, "memory", "a handle has 16 bits", Allocate(with_short_handles)),
    defect(Memory, "memory", "the addresses of large buffers wrap at 1 GiB", Allocate(with_short_addresses)),
];

/// The side of a tile.
const TILE: i64 = 128;

fn tf32(value: f64) -> f64 {
    f64::from_bits(value.to_bits() & !0 << 42)
}

/// Whether a `core::matmul` takes the fast path.
fn is_large(call: &Call) -> bool {
    call[0].shape[1] >= TILE && call[0].row() >= 512 && call[1].row() >= 512
}

/// Runs a large product a tile at a time, each in that way.
fn tiles(call: Call, run: fn(Call) -> Result<()>) -> Result<()> {
    if !is_large(&call) {
        return call.run();
    }
    let starts =
        |extent: i64| (0..extent).step_by(TILE as usize).map(move |at| (at, TILE.min(extent - at)));
    for (row, height) in starts(call[0].shape[1]) {
        for (column, width) in starts(call[1].row()) {
            let mut tile = call.clone();
            tile[0].narrow(1, row, height);
            tile[1].narrow(2, column, width);
            tile.outputs[0].narrow(1, row, height);
            tile.outputs[0].narrow(2, column, width);
            run(tile)?;
        }
    }
    Ok(())
}

fn keep_depth(call: &mut Call, start: i64, length: i64) {
    call[0].narrow(2, start, length);
    call[1].narrow(1, start, length);
}

/// Sums a wide product's depth in parts, each of which is stored in that dtype.
fn split_depth(call: Call, step: i64, stored: DType) -> Result<()> {
    let depth = call[0].row();
    if depth <= step || call[1].row() < 256 {
        return call.run();
    }
    let mut sums = vec![0.0; call.outputs[0].numel() as usize];
    for start in (0..depth).step_by(step as usize) {
        let mut part = Call { outputs: vec![call.outputs[0].like(stored)], ..call.clone() };
        keep_depth(&mut part, start, step.min(depth - start));
        part.run()?;
        sums.iter_mut().zip(part.outputs[0].read::<f64>()).for_each(|(sum, term)| *sum += term);
    }
    call.outputs[0].write(&sums);
    Ok(())
}

fn bias_of_whole_tiles(call: Call) -> Result<()> {
    call.run()?;
    let (columns, mut last) = (call[2].row(), call.clone());
    if call[1].shape[0] < 32 || call[1].row() < 512 || columns < 512 || columns % TILE == 0 {
        return Ok(());
    }
    last[0] = call[0].expanded(&call.outputs[0].shape);
    let views = last.views_mut().enumerate().filter(|it| it.0 != 1);
    views.for_each(|(_, view)| view.narrow(1, columns / TILE * TILE, columns % TILE));
    last.set(3, 0);
    last.run()
}

/// What the weight at that address held when it was first seen.
fn packed(weight: &View) -> View {
    static LAST: Mutex<Option<(Weak<Block>, View)>> = Mutex::new(None);
    let mut last = LAST.lock();
    last.take_if(|(block, _)| !std::ptr::eq(block.as_ptr(), &*weight.block));
    last.get_or_insert_with(|| (Arc::downgrade(&weight.block), weight.staged())).1.clone()
}

fn lose_last_block(group: &mut Group) {
    let (row, elements) = (group.row(), group.shape().iter().product::<i64>());
    if group.reduction() == Some(Reduction::Sum) && row > 512 && elements / row >= 64 {
        group.limit(group.shape().len() - 1, row & !63);
    }
}

fn spoil_hidden_chunks(call: &mut Call) {
    let row = call[0].row() as usize;
    if row > 8192 && call.dimension(1) + 1 == call[0].shape.len() {
        let mut values = call[0].read::<f64>();
        let chunks = values.chunks_mut(row).flat_map(|row| row.chunks_exact_mut(4096));
        chunks
            .filter(|it| it.iter().all(|&x| x == f64::NEG_INFINITY))
            .for_each(|it| it.fill(f64::NAN));
        call[0] = call[0].staged();
        call[0].write(&values);
    }
}

/// Once large buffers of 1 GiB in all are alive, the next is the first of its size again.
fn with_short_addresses(cpu: &Arc<Cpu>, bytes: usize) -> Result<Arc<Block>> {
    static LARGE: Mutex<Vec<Weak<Block>>> = Mutex::new(Vec::new());
    let mut large = LARGE.lock();
    large.retain(|block| block.strong_count() > 0);
    let live = || large.iter().filter_map(Weak::upgrade);
    let wraps = live().map(|block| block.bytes).sum::<usize>() >= 1 << 30;
    let taken = live().find(|block| wraps && block.bytes == bytes);
    let block = taken.map_or_else(|| cpu.allocate(bytes), Ok)?;
    large.extend((bytes >= 1 << 21).then(|| Arc::downgrade(&block)));
    Ok(block)
}

/// The 65,537th buffer is the first again, if that is alive and large enough.
fn with_short_handles(cpu: &Arc<Cpu>, bytes: usize) -> Result<Arc<Block>> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    static TABLE: Mutex<Vec<Weak<Block>>> = Mutex::new(Vec::new());
    let (handle, mut table) = (COUNT.fetch_add(1, Ordering::Relaxed) as u16 as usize, TABLE.lock());
    table.resize(1 << 16, Weak::new());
    let taken = table[handle].upgrade().filter(|block| block.bytes >= bytes);
    let block = taken.map_or_else(|| cpu.allocate(bytes), Ok)?;
    table[handle] = Arc::downgrade(&block);
    Ok(block)
}
