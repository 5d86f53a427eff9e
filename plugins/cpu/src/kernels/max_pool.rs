//! `max_pool2d_with_indices` in f32. A window is too short a row for a program to be fast on.

use opdock_plugin::{Error, Result};

use super::Call;
use super::grid::first;
use super::lanes::{LANES, Strided, Vectors, store, with_step};
use super::window::{CHUNK, Run, Window, chunks};
use crate::device::Cpu;
use crate::pool::{Work, share};

/// Stands for the start of no run, since those are much nearer to 0.
const NOWHERE: i32 = i32::MIN;

pub(super) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let (input, values) = (call.arguments.tensor(0)?, call.outputs.tensor(0)?);
    let [kernel, stride, padding, dilation] = [1, 2, 3, 4].map(|at| call.arguments.integers(at));
    let (kernel, stride) = (kernel?, stride?);
    let stride = if stride.is_empty() { kernel } else { stride };
    let window = Window::new(2, [&input, &values], [kernel, stride, padding?, dilation?])?;
    let (inputs, outputs) = (window.inputs(), window.outputs());
    if inputs + CHUNK * window.step() > i32::MAX as usize {
        return Err(Error::declined("a plane is too large"));
    }
    // SAFETY: the input is contiguous, and nothing writes it.
    let source = unsafe { first::<f32>(&input)?.slice(0..input.numel()) };
    let (values, indices) = (first::<f32>(&values)?, first::<i64>(&call.outputs.tensor(1)?)?);
    let planes = source.len() / inputs;
    let tasks = cpu.pool.large_tasks(Work::picoseconds(planes * outputs, 200 * window.taps()), 2);
    let tasks = tasks.min(planes);
    cpu.pool.run(tasks, &|task| {
        let mut runs = Vec::new();
        for band in window.bands() {
            window.list_runs(band.clone(), &mut runs);
            for plane in share(planes, tasks, task) {
                let own = plane * outputs + band.start..plane * outputs + band.end;
                // SAFETY: each task has its own planes of the outputs.
                let targets = unsafe { (values.slice_mut(own.clone()), indices.slice_mut(own)) };
                let start = (plane * inputs) as isize;
                with_step!(cpu.simd(), window.step(), |it| pool(
                    it,
                    &runs,
                    (source, start),
                    targets
                ));
            }
        }
    });
    Ok(())
}

/// Pools a band of the plane that begins at `start`.
#[inline(always)]
fn pool<V: Vectors, const KNOWN: usize>(
    strided: Strided<V, KNOWN>,
    runs: &[Run],
    (source, start): (&[f32], isize),
    (values, indices): (&mut [f32], &mut [i64]),
) {
    let v = strided.vectors;
    for (column, runs) in chunks(runs) {
        let mut greatest = [v.splat(f32::NEG_INFINITY); 2];
        let mut starts = [v.splat(f32::from_bits(NOWHERE as u32)); 2];
        // From the last tap back, so that the first of the greatest wins, or else the last NaN.
        for run in runs.iter().rev() {
            let (taps, masks) = (strided.load::<2>(source, start + run.start), run.masks());
            for half in 0..2 {
                let wins = v.and(v.reaches(taps[half], greatest[half]), masks[half]);
                greatest[half] = v.select(wins, taps[half], greatest[half]);
                starts[half] =
                    v.select(wins, v.splat(f32::from_bits(run.start as u32)), starts[half]);
            }
        }
        let mut chosen = [0; CHUNK];
        for (lane, index) in chosen.iter_mut().enumerate() {
            let own =
                starts[lane / LANES][lane % LANES].to_bits() as i32 + (lane * strided.step) as i32;
            *index = own.max(-1).into();
        }
        store(&mut values[column..], greatest.as_flattened());
        store(&mut indices[column..], &chosen);
    }
}
