//! `convolution` in f32, unless it is transposed.
//!
//! A band of outputs has its windows copied into the columns of a matrix, which the filters then
//! multiply. The matrix is of bounded size, and never leaves the thread's own cache.

use std::ops::Range;

use opdock_plugin::{Error, Result};

use super::grid::{first, lines};
use super::{Call, Tensor};
use crate::buffer::{Shared, copy_row};
use crate::device::Cpu;
use crate::gemm::{Matrix, Product};
use crate::pool::{Work, share};

/// The elements in a task's matrix.
const MATRIX: usize = 1 << 17;
/// A band is a multiple of this many outputs, which is whole panels.
const NARROW_BAND: usize = 64;
const WIDE_BAND: usize = 1024;

/// One of three spatial dimensions. A convolution with fewer has leading ones of extent 1.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Axis {
    /// The input that a tap of an output reads, unless that is padding.
    #[inline]
    fn read(&self, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&input| input < self.input)
    }

    /// The outputs for which a tap reads no padding.
    fn inside(&self, tap: usize) -> Range<usize> {
        let reaching =
            |padded: usize| padded.saturating_sub(tap * self.dilation).div_ceil(self.stride);
        reaching(self.padding)..reaching(self.padding + self.input)
    }
}

fn axes(call: &Call<'_>, [input, weight, output]: [Tensor<'_>; 3]) -> Result<[Axis; 3]> {
    let mut axes = [Axis { input: 1, output: 1, taps: 1, stride: 1, padding: 0, dilation: 1 }; 3];
    let rank = input.shape.len() - 2;
    for (index, axis) in axes.iter_mut().skip(3 - rank).enumerate() {
        let setting = |argument| match call.arguments.integers(argument)? {
            &[all] => Ok(all as usize),
            each if each.len() == rank => Ok(each[index] as usize),
            _ => Err(Error::declined("a setting has the wrong length")),
        };
        let [input, taps, output] = [input, weight, output].map(|t| t.shape[2 + index] as usize);
        *axis = Axis {
            input,
            output,
            taps,
            stride: setting(3)?,
            padding: setting(4)?,
            dilation: setting(5)?,
        };
    }
    Ok(axes)
}

pub(super) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let tensors @ [input, weight, output] =
        [call.arguments.tensor(0)?, call.arguments.tensor(1)?, call.outputs.tensor(0)?];
    if call.arguments.flag(6)? {
        return Err(Error::declined("it is transposed"));
    }
    let (axes, groups) = (axes(call, tensors)?, call.arguments.integer(8)? as usize);
    let (images, channels) = (input.shape[0] as usize, weight.shape[1] as usize);
    let (filters, depth) =
        (weight.shape[0] as usize / groups, weight.numel() / weight.shape[0] as usize);
    let [inputs, outputs] = [input, output].map(|t| t.shape[2..].iter().product::<i64>() as usize);
    let work = Work::picoseconds(images * groups * outputs * depth, 15 * filters + 200);
    if outputs < NARROW_BAND / 2 && images > 1 && !work.is_small() {
        return Err(Error::declined("the images are too small to take one at a time"));
    }
    let bias = call.arguments.optional_tensor(2)?.as_ref().map(first::<f32>).transpose()?;
    let [input, weight, output] = [first::<f32>(&input)?, first(&weight)?, first(&output)?];
    let unfolds = axes.iter().any(|axis| (axis.taps, axis.stride, axis.padding) != (1, 1, 0));

    let width = (MATRIX / depth / NARROW_BAND * NARROW_BAND).clamp(NARROW_BAND, WIDE_BAND);
    let (bands, height) = (outputs.div_ceil(width), depth.min(MATRIX / width));
    // Where bands are too few to go round, tasks share out the filters too.
    let parts = cpu.pool.large_tasks(work, 1).div_ceil(images * groups * bands).min(filters);
    let units = images * groups * bands * parts;
    let tasks = cpu.pool.large_tasks(work, 4).min(units);
    let scratch = call.context.scratch(tasks * height * width * size_of::<f32>())?;
    let scratch = Shared::new(scratch.start().cast::<f32>());

    cpu.pool.run(tasks, &|task| {
        let matrix = |start: *mut f32, shape, pitch| Matrix::new(start, shape, [pitch, 1]);
        let mut gemm = cpu.gemms.get::<f32>();
        for unit in share(units, tasks, task) {
            let (plane, band) = (unit / parts / bands, unit / parts % bands * width);
            let (band, own) =
                (band..outputs.min(band + width), share(filters, parts, unit % parts));
            let first_filter = plane % groups * filters + own.start;
            let source = input.at(plane * channels * inputs);
            let target = output.at((plane * filters + own.start) * outputs + band.start);
            let out = matrix(target, [own.len(), band.len()], outputs);
            let mut addend = bias
                .map(|bias| Matrix::new(bias.at(first_filter), [own.len(), band.len()], [1, 0]));
            for rows in (0..depth).step_by(height).map(|row| row..depth.min(row + height)) {
                let a = matrix(
                    weight.at(first_filter * depth + rows.start),
                    [own.len(), rows.len()],
                    depth,
                );
                let shape = [rows.len(), band.len()];
                let mut b =
                    matrix(source.wrapping_add(rows.start * inputs + band.start), shape, inputs);
                if unfolds {
                    let start = scratch.at(task * height * width);
                    b = matrix(start, shape, band.len());
                    // SAFETY: these are the group's channels, and the task's own scratch.
                    let (source, columns) = unsafe {
                        (
                            Shared::new(source).slice(0..channels * inputs),
                            Shared::new(start).slice_mut(0..rows.len() * band.len()),
                        )
                    };
                    cpu.simd().compile(
                        #[inline(always)]
                        || unfold(&axes, source, rows.clone(), band.clone(), columns),
                    );
                }
                // SAFETY: each matrix lies in its tensor, and each unit has its own outputs.
                unsafe { gemm.multiply(Product { a, b, addend, out }) };
                addend = Some(out);
            }
        }
    });
    Ok(())
}

/// Fills a matrix that has a row for each of `rows`, which count channels and their taps, and a
/// column for each output in `band`.
#[inline(always)]
fn unfold(
    axes: &[Axis; 3],
    source: &[f32],
    rows: Range<usize>,
    band: Range<usize>,
    matrix: &mut [f32],
) {
    let [z, y, x] = axes;
    let (taps, inputs) = (z.taps * y.taps * x.taps, z.input * y.input * x.input);
    // The same part of the same line serves every channel, so the channels go innermost.
    for tap in 0..taps {
        let (tap_z, tap_y, tap_x) = (tap / x.taps / y.taps, tap / x.taps % y.taps, tap % x.taps);
        let reaching = |row: usize| row.saturating_sub(tap).div_ceil(taps);
        let (channels, inside) = (reaching(rows.start)..reaching(rows.end), x.inside(tap_x));
        for (line, part) in lines(band.clone(), x.output) {
            let clamped = |output: usize| output.clamp(part.start, part.end);
            let (start, end) = (clamped(inside.start), clamped(inside.end));
            let read = (
                z.read(line / y.output, tap_z),
                y.read(line % y.output, tap_y),
                x.read(start, tap_x),
            );
            let (from, count) = match read {
                (Some(at_z), Some(at_y), Some(at_x)) => {
                    ((at_z * y.input + at_y) * x.input + at_x, end - start)
                }
                _ => (0, 0),
            };
            let column = line * x.output + part.start - band.start;
            for channel in channels.clone() {
                let row = channel * taps + tap - rows.start;
                let to = &mut matrix[row * band.len() + column..][..part.len()];
                if count < to.len() {
                    to.fill(0.0);
                }
                if count > 0 {
                    let from = &source[channel * inputs + from..][..(count - 1) * x.stride + 1];
                    copy_strided(&mut to[start - part.start..][..count], from, x.stride);
                }
            }
        }
    }
}

#[inline(always)]
fn copy_strided(to: &mut [f32], from: &[f32], stride: usize) {
    if to.len() == from.len() {
        // SAFETY: the slices are apart, of one length, and not empty.
        unsafe { copy_row(to.as_mut_ptr(), from.as_ptr(), to.len()) };
    } else {
        to.iter_mut().zip(from.iter().step_by(stride)).for_each(|(to, from)| *to = *from);
    }
}
