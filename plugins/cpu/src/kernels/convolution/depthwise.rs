//! A convolution with one channel and one filter in each group, a plane at a time.
//!
//! Each plane is copied, with its padding, to where a [`Stencil`] wants it. That stays in the cache,
//! and the next plane is fetched while it is summed.

use std::ops::Range;

use opdock_plugin::Result;

use super::stencil::{Segment, Stencil};
use super::{Convolution, Target, scratch, sum};
use crate::buffer::LINE;
use crate::kernels::Call;
use crate::kernels::lanes::{LANES, Lanes, Strided, Vectors, mask, store, with_step};
use crate::pool::share;
use crate::simd::prefetch_outer;

/// The vectors of results that are summed side by side.
const ABREAST: usize = 8;
/// The taps whose gradients are.
const TAPS: usize = 9;

/// Shares out `0..items`, and gives each task a copy's worth of zeros.
fn share_out(
    c: &Convolution<'_>,
    call: &Call<'_>,
    (stencil, items): (&Stencil, usize),
    task: impl Fn(Range<usize>, &mut [f32]) + Sync,
) -> Result<()> {
    let tasks = c.cpu.pool.large_tasks(c.work(), 4).min(items);
    let length = stencil.length.next_multiple_of(LINE);
    let copies = scratch(call, tasks * length)?;
    c.cpu.pool.run(tasks, &|index| {
        // SAFETY: each task has its own part of the scratch.
        let copy = unsafe { copies.slice_mut(index * length..(index + 1) * length) };
        copy.fill(0.0);
        task(share(items, tasks, index), copy);
    });
    Ok(())
}

/// Copies the plane that `source` begins with. It leaves the padding zero.
#[inline(always)]
fn stage<V: Vectors, const KNOWN: usize>(
    strided: Strided<V, KNOWN>,
    stencil: &Stencil,
    source: &[f32],
    copy: &mut [f32],
) {
    let v = strided.vectors;
    for segment in &stencil.sources {
        let [lanes] = strided.load(source, segment.plane as isize);
        let (lanes, target) = (v.and(lanes, mask(segment.lanes)), segment.copy as usize);
        match stencil.steps[1] {
            1 => copy[target..target + LANES].copy_from_slice(&lanes),
            _ => copy[target..target + 2 * LANES].copy_from_slice(v.spread(lanes).as_flattened()),
        }
    }
}

/// Fetches a plane that is wanted next, in that many equal steps.
struct Ahead {
    next: *const u8,
    lines: usize,
}

impl Ahead {
    fn new(start: *const f32, elements: usize, steps: usize) -> Self {
        Self { next: start.cast(), lines: (elements * size_of::<f32>()).div_ceil(LINE * steps) }
    }

    #[inline(always)]
    fn step(&mut self) {
        for _ in 0..self.lines {
            prefetch_outer(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

/// Slides each plane's filter over it, in the direction that the stencil has.
pub(super) fn slide(
    c: &Convolution<'_>,
    call: &Call<'_>,
    stencil: &Stencil,
    [source, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    target: Target,
) -> Result<()> {
    let (planes, taps) = (c.images * c.groups, stencil.taps.len());
    let sources = source.len() / planes;
    let results = c.window.inputs() + c.window.outputs() - sources;
    let steps = stencil.results.len().div_ceil(ABREAST);
    share_out(c, call, (stencil, planes), |own, copy| {
        with_step!(c.cpu.simd(), stencil.steps[0], |it| {
            for (plane, group) in
                own.clone().zip((own.start % c.groups..c.groups).chain((0..c.groups).cycle()))
            {
                let source = &source[plane * sources..];
                stage(it, stencil, source, copy);
                // SAFETY: this plane and the later ones are the task's own.
                let target = unsafe { target.slice_mut(plane * results..own.end * results) };
                let mut ahead = [(source.as_ptr(), sources), (target.as_ptr(), results)]
                    .map(|(start, length)| Ahead::new(start.wrapping_add(length), length, steps));
                let (filter, bias) =
                    (&weight[group * taps..][..taps], bias.map_or(0.0, |it| it[group]));
                let (whole, rest) = stencil.results.as_chunks::<ABREAST>();
                let last =
                    rest.last().map(|last| std::array::from_fn(|at| *rest.get(at).unwrap_or(last)));
                for segments in whole.iter().chain(&last) {
                    ahead.iter_mut().for_each(Ahead::step);
                    // SAFETY: the segments are the stencil's results, and the copy has its length.
                    let sums =
                        unsafe { window_sums(it.vectors, stencil, segments, copy, filter, bias) };
                    write(target, segments, sums);
                }
            }
        });
    })
}

/// # Safety
/// The segments are among the stencil's results, and `copy` has the stencil's length.
#[inline(always)]
unsafe fn window_sums<V: Vectors>(
    v: V,
    stencil: &Stencil,
    segments: &[Segment; ABREAST],
    copy: &[f32],
    filter: &[f32],
    bias: f32,
) -> [Lanes; ABREAST] {
    let (mut sums, mut windows) = ([v.splat(bias); ABREAST], [copy.as_ptr(); ABREAST]);
    for (window, segment) in windows.iter_mut().zip(segments) {
        *window = window.wrapping_add(segment.copy as usize);
    }
    for (&tap, &weight) in stencil.taps.iter().zip(filter) {
        for (sums, window) in sums.iter_mut().zip(windows) {
            // SAFETY: the caller's promise. The copy has room for a vector at every tap.
            *sums = v.times_plus(unsafe { *window.add(tap).cast() }, v.splat(weight), *sums);
        }
    }
    sums
}

/// Writes whole vectors where `target` has room. What runs over a line's end is written again later.
#[inline(always)]
fn write(target: &mut [f32], segments: &[Segment; ABREAST], sums: [Lanes; ABREAST]) {
    if segments[ABREAST - 1].plane as usize + LANES > target.len() {
        return write_last(target, segments, sums);
    }
    for (segment, sums) in segments.iter().zip(sums) {
        // SAFETY: the segments rise, and the last has room.
        unsafe { *target.as_mut_ptr().add(segment.plane as usize).cast() = sums };
    }
}

#[cold]
#[inline(never)]
fn write_last(target: &mut [f32], segments: &[Segment; ABREAST], sums: [Lanes; ABREAST]) {
    segments.iter().zip(sums).for_each(|(it, sums)| store(&mut target[it.plane as usize..], &sums));
}

pub(super) fn weight_gradient(
    c: &Convolution<'_>,
    call: &Call<'_>,
    stencil: &Stencil,
    [input, output]: [&[f32]; 2],
    weight: Target,
) -> Result<()> {
    let (inputs, outputs, taps) = (c.window.inputs(), c.window.outputs(), stencil.taps.len());
    // The last set is filled up with the first tap, whose extra sums are dropped.
    let sets = stencil
        .taps
        .chunks(TAPS)
        .map(|set| std::array::from_fn(|at| *set.get(at).unwrap_or(&set[0])));
    let sets: Vec<[usize; TAPS]> = sets.collect();
    let steps = stencil.results.len().div_ceil(ABREAST) * sets.len();
    share_out(c, call, (stencil, c.groups), |own, copy| {
        let (mut totals, mut spare) = (vec![[[0.0; LANES]; TAPS]; sets.len()], Vec::new());
        with_step!(c.cpu.simd(), stencil.steps[0], |it| {
            for group in own {
                for plane in (0..c.images).map(|image| image * c.groups + group) {
                    stage(it, stencil, &input[plane * inputs..], copy);
                    let mut grads = &output[plane * outputs..];
                    if grads.len() < outputs + LANES {
                        spare = [&grads[..outputs], &[0.0; LANES]].concat();
                        grads = &spare;
                    }
                    let next = if plane + c.groups < c.images * c.groups {
                        plane + c.groups
                    } else {
                        group + 1
                    };
                    let mut ahead = [(input, inputs), (output, outputs)].map(|(all, length)| {
                        Ahead::new(all.as_ptr().wrapping_add(next * length), length, steps)
                    });
                    for (totals, set) in totals.iter_mut().zip(&sets) {
                        // SAFETY: the taps are the stencil's, and the copy and the gradients have room.
                        let sums = unsafe {
                            tap_sums(it.vectors, stencil, set, [copy, grads], &mut ahead)
                        };
                        for (total, sums) in totals.iter_mut().zip(sums) {
                            *total = it.vectors.add(*total, sums);
                        }
                    }
                }
                for (tap, total) in totals.as_flattened_mut().iter_mut().enumerate().take(taps) {
                    // SAFETY: the group is the task's own.
                    unsafe { *weight.at(group * taps + tap) = sum(&std::mem::take(total)) as f32 };
                }
            }
        });
    })
}

/// # Safety
/// The taps are among the stencil's, `copy` has its length, and `grads` a vector more than a plane.
#[inline(always)]
unsafe fn tap_sums<V: Vectors>(
    v: V,
    stencil: &Stencil,
    taps: &[usize; TAPS],
    [copy, grads]: [&[f32]; 2],
    ahead: &mut [Ahead; 2],
) -> [Lanes; TAPS] {
    let (mut sums, mut firsts) = ([v.splat(0.0); TAPS], [copy.as_ptr(); TAPS]);
    for (first, &tap) in firsts.iter_mut().zip(taps) {
        *first = first.wrapping_add(tap);
    }
    for segments in stencil.results.chunks(ABREAST) {
        ahead.iter_mut().for_each(Ahead::step);
        for segment in segments {
            // SAFETY: the caller's promise. The copy has room for a vector at every tap.
            unsafe {
                let grads =
                    v.and(*grads.as_ptr().add(segment.plane as usize).cast(), mask(segment.lanes));
                for (sums, first) in sums.iter_mut().zip(firsts) {
                    *sums = v.times_plus(*first.add(segment.copy as usize).cast(), grads, *sums);
                }
            }
        }
    }
    sums
}
