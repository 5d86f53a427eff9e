//! Runs row programs, and programs whose outputs reduce.
//!
//! The tiles that belong to the same rows form a *band*. Each pass walks a whole band, which so
//! stays in the cache for the next. Between passes, the values that are the same along a row are
//! computed for all the band's rows at once.

use std::ops::Range;

use super::cascade::{Cascade, Saved};
use super::code::{Code, Pass};
use super::machine::Machine;
use super::stream::{STREAMS, TURN, dense};
use super::tiling::{CACHED, TILE, Window};
use super::{Group, Groups, Launch, Portion, softmax};

/// The longest row of a row program. A band of several passes is the work of one thread, so a few
/// longer rows would leave the others idle.
pub(crate) const MAX_ROW: usize = 1 << 18;
/// The most bytes in a thread's row cache.
const ROW_CACHE: usize = 2 << 20;
/// With fewer bands for each thread, tasks share bands where they can.
const BANDS_PER_THREAD: usize = 16;
const PREFETCH_TILES: usize = 2;

/// A task's share of a band that it has in common with other tasks.
pub(super) struct Partial {
    group: usize,
    /// The first tile of the whole band.
    first_tile: usize,
    totals: Saved,
}

/// Whether the row cache holds what a band of this group would put there.
pub(super) fn fits_cache(code: &Code, group: &Group<'_>, launch: Launch) -> bool {
    Window::new(code, group, launch).band_lanes().saturating_mul(code.cached_bytes()) <= ROW_CACHE
}

#[inline(never)]
pub(super) fn run(
    machine: &mut Machine<'_>,
    (index, group): (usize, &Group<'_>),
    portion: &Portion,
    partials: &mut Vec<Partial>,
) {
    let code = machine.code;
    if code.softmax.and_then(|routine| softmax::run(routine, group, portion)).is_some() {
        return;
    }
    let mut window = Window::new(code, group, portion.launch);
    let (bands, length) = (window.bands(), window.band_tiles());
    let tiles = if code.passes.len() == 1 && bands < BANDS_PER_THREAD * portion.launch.threads {
        portion.of(bands * length)
    } else {
        let bands = portion.of(bands);
        bands.start * length..bands.end * length
    };
    machine.begin_group(window.band_lanes());
    window.seek(tiles.start);
    let (mut next, mut first_tile) = (tiles.start, tiles.start - tiles.start % length);
    while next < tiles.end {
        let part = next..tiles.end.min(first_tile + length);
        machine.load_rows(group, &window);
        for pass in &code.passes {
            machine.begin_pass(pass, &window);
            let cascade = walk(machine, (pass, group), &mut window, part.clone());
            if part.len() == length {
                cascade.finish(machine, window.band_rows());
            } else {
                partials.push(Partial { group: index, first_tile, totals: cascade.save(machine) });
            }
        }
        if part.len() == length {
            machine.store_rows(group, &window);
        }
        window.next_band();
        (next, first_tile) = (part.end, first_tile + length);
    }
}

/// Runs a pass over some tiles of a band, from `window` on. After the band's last tile, the window
/// is at its first again.
#[inline]
fn walk<'a>(
    machine: &mut Machine<'_>,
    (pass, group): (&'a Pass, &Group<'_>),
    window: &mut Window<'_>,
    tiles: Range<usize>,
) -> Cascade<'a> {
    let mut cascade = Cascade::new(&pass.totals);
    let streamed = stream(machine, (pass, group), window, tiles.clone(), &mut cascade).unwrap_or(0);
    // The processor does not foresee a walk down the columns of a wide matrix.
    let is_across = !window.is_panel() && !window.is_reduced(window.columns);
    let descends = is_across && tiles.len() > 16 && group.numel() > CACHED;
    let mut ahead = descends.then(|| window.clone());
    ahead.iter_mut().for_each(|ahead| ahead.seek(tiles.start + PREFETCH_TILES));
    for tile in streamed..tiles.len() {
        if let Some(ahead) = &mut ahead {
            machine.prefetch(pass, group, ahead);
            ahead.advance();
        }
        machine.seek_cache(tile, window);
        if window.is_panel() {
            // SAFETY: `run_panel` gives the sources of the totals the strip's lanes.
            machine.run_panel(pass, group, window, |machine, strip| unsafe {
                cascade.take_strip(machine, window, strip);
            });
        } else {
            // SAFETY: `run_tile` gives the sources of the totals the window's lanes.
            machine
                .run_tile(pass, group, window, |machine| unsafe { cascade.take(machine, window) });
        }
        window.advance_in_band();
    }
    cascade
}

/// Takes in the first of those tiles, if the group is one dense row that is read once and only
/// reduced. It tells how many, and moves the window past them.
#[inline]
fn stream(
    machine: &mut Machine<'_>,
    (pass, group): (&Pass, &Group<'_>),
    window: &mut Window<'_>,
    tiles: Range<usize>,
    cascade: &mut Cascade<'_>,
) -> Option<usize> {
    let width = window.tile_lanes();
    let only_reduces = machine.code.passes.len() == 1 && pass.outputs.is_empty();
    (group.shape().len() == 1 && only_reduces && width.is_power_of_two()).then_some(())?;
    let whole = tiles.end.min(group.numel() / width).checked_sub(tiles.start)?;
    let taken = whole - whole % (STREAMS * TILE).div_ceil(width);
    (taken > 0).then_some(())?;
    for port in &pass.inputs {
        let input = group.input(port.index);
        machine.slots[port.slot] = dense(group, input, tiles.start * width, port.transfer.size)?;
    }
    let length = taken * width / STREAMS;
    if pass.body.is_empty() && pass.spreads.is_empty() {
        for _ in 0..length / TILE {
            // SAFETY: with no steps, each source is uniform, or an input that has all the streams.
            unsafe { cascade.fold_streams(machine, length) };
            machine.shift(pass, TILE as isize);
        }
    } else {
        // SAFETY: the inputs have a turn's lanes at each, and every other slot is uniform or at home.
        machine.in_streams(pass, length, |machine| unsafe {
            machine.run(&pass.body, TURN);
            cascade.fold(machine, [1, TURN]);
        });
    }
    window.seek(tiles.start + taken);
    Some(taken)
}

/// Finishes the bands that tasks shared. `partials` are in the order of the tasks.
pub(super) fn join(
    machine: &mut Machine<'_>,
    groups: Groups<'_>,
    launch: Launch,
    partials: &[Partial],
) {
    let (code, pass) = (machine.code, &machine.code.passes[0]);
    for band in partials.chunk_by(|a, b| (a.group, a.first_tile) == (b.group, b.first_tile)) {
        let group = groups.get(band[0].group);
        let mut window = Window::new(code, &group, launch);
        window.seek(band[0].first_tile);
        machine.run_prologue(&group);
        machine.begin_group(0);
        machine.load_rows(&group, &window);
        machine.begin_pass(pass, &window);
        let mut cascade = Cascade::new(&pass.totals);
        band.iter().for_each(|partial| cascade.restore(machine, &partial.totals));
        cascade.finish(machine, window.band_rows());
        machine.store_rows(&group, &window);
    }
}
