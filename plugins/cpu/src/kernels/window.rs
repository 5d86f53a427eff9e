//! Windows that slide over planes of f32, a vector of outputs at a time.
//!
//! For a chunk of [`CHUNK`] outputs, one tap falls on a few *runs* of evenly spaced inputs, and often
//! on just one. A list of the runs serves every channel, and a mask stands in for the padding.

use std::ops::Range;

use opdock_plugin::{Error, Result};

use super::Tensor;
use super::grid::lines;
use super::lanes::{LANES, Lanes, mask};

/// The outputs in a chunk, whose elements fill a cache line.
pub(super) const CHUNK: usize = 2 * LANES;
/// About the most runs in a list, which should stay in the second-level cache.
const MOST_RUNS: usize = 4096;

/// Output `o` has its tap `k` at `o * stride + k * dilation - padding`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) padding: usize,
    pub(super) dilation: usize,
}

impl Axis {
    const POINT: Self = Self { input: 1, output: 1, taps: 1, stride: 1, padding: 0, dilation: 1 };

    #[inline]
    fn position(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The input that a tap of an output reads, unless that is padding.
    #[inline]
    fn read(&self, output: usize, tap: usize) -> Option<usize> {
        Some(self.position(output, tap) as usize).filter(|&input| input < self.input)
    }

    /// The outputs for which a tap reads no padding.
    fn inside(&self, tap: usize) -> Range<usize> {
        let reaching =
            |padded: usize| padded.saturating_sub(tap * self.dilation).div_ceil(self.stride);
        reaching(self.padding)..reaching(self.padding + self.input)
    }
}

/// Three axes, the outermost first. A window with fewer has leading ones of extent 1.
#[derive(Clone, Copy)]
pub(super) struct Window([Axis; 3]);

/// Where one tap of some outputs of a chunk falls: lane `i` on `start + i * step` of a plane.
#[derive(Clone, Copy)]
pub(super) struct Run {
    /// It may lie outside the plane, if the first lanes are not the run's.
    pub(super) start: isize,
    /// A bit for each lane that is the run's.
    lanes: u16,
    pub(super) tap: u16,
    chunk: u16,
    image: u16,
}

impl Window {
    /// Between the last dimensions of two tensors. `settings` are the kernel's size, the stride, the
    /// padding and the dilation, each for every axis or for all.
    pub(super) fn new(
        rank: usize,
        [input, output]: [&Tensor<'_>; 2],
        settings: [&[i64]; 4],
    ) -> Result<Self> {
        let mut window = Self([Axis::POINT; 3]);
        for (back, axis) in window.0.iter_mut().rev().take(rank).enumerate() {
            let own = |list: &[i64]| match list {
                [all] => Ok(*all as usize),
                _ => (list.iter().nth_back(back).map(|&each| each as usize))
                    .ok_or_else(|| Error::declined("a list is too short")),
            };
            let [taps, stride, padding, dilation] = settings.map(own);
            *axis = Axis {
                input: own(input.shape)?,
                output: own(output.shape)?,
                taps: taps?,
                stride: stride?,
                padding: padding?,
                dilation: dilation?,
            };
        }
        match window.taps() <= u16::MAX.into() {
            true => Ok(window),
            false => Err(Error::declined("the window has too many taps")),
        }
    }

    /// The window in which each of that many outputs reads the input in its own place.
    pub(super) fn pointwise(length: usize) -> Self {
        Self([Axis::POINT, Axis::POINT, Axis { input: length, output: length, ..Axis::POINT }])
    }

    pub(super) fn axes(&self) -> &[Axis; 3] {
        &self.0
    }

    pub(super) fn is_pointwise(&self) -> bool {
        self.0.iter().all(|axis| {
            (axis.taps, axis.stride, axis.padding, axis.input) == (1, 1, 0, axis.output)
        })
    }

    fn product(&self, extent: fn(&Axis) -> usize) -> usize {
        self.0.iter().map(extent).fold(1, usize::saturating_mul)
    }

    pub(super) fn inputs(&self) -> usize {
        self.product(|axis| axis.input)
    }

    pub(super) fn outputs(&self) -> usize {
        self.product(|axis| axis.output)
    }

    pub(super) fn taps(&self) -> usize {
        self.product(|axis| axis.taps)
    }

    /// From one lane of a run to the next.
    pub(super) fn step(&self) -> usize {
        self.0[2].stride
    }

    /// A plane's outputs in bands, each with a list of runs of moderate length.
    pub(super) fn bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (outputs, width) = (self.outputs(), (MOST_RUNS / self.taps()).max(1) * CHUNK);
        (0..outputs).step_by(width).map(move |start| start..outputs.min(start + width))
    }

    /// Lists the runs of a band of outputs, by chunk and then by tap, with at least one for each.
    /// The band counts through the images, and has at most 65,536 outputs.
    pub(super) fn list_runs(&self, band: Range<usize>, runs: &mut Vec<Run>) {
        let [z, y, x] = &self.0;
        let insides: Vec<_> = (0..x.taps).map(|tap| x.inside(tap)).collect();
        let (first_image, mut parts) = (band.start / self.outputs(), Vec::new());
        runs.clear();
        for (chunk, first) in (0..=u16::MAX).zip(band.clone().step_by(CHUNK)) {
            // The chunk's part of each line, with the place in that line that lane 0 would have.
            parts.clear();
            parts.extend(lines(first..band.end.min(first + CHUNK), x.output).map(
                |(line, part)| {
                    let image = (line / y.output / z.output - first_image) as u16;
                    let origin = first as isize - (line * x.output) as isize;
                    (image, [line / y.output % z.output, line % y.output], origin, part)
                },
            ));
            let mut tap = 0;
            for (tap_z, tap_y) in (0..z.taps).flat_map(|z| (0..y.taps).map(move |y| (z, y))) {
                for (tap_x, inside) in insides.iter().enumerate() {
                    let mut run = Run { start: 0, lanes: 0, tap, chunk, image: 0 };
                    for &(image, [at_z, at_y], origin, ref part) in &parts {
                        let (from, to) = (part.start.max(inside.start), part.end.min(inside.end));
                        let (Some(at_z), Some(at_y), true) =
                            (z.read(at_z, tap_z), y.read(at_y, tap_y), from < to)
                        else {
                            continue;
                        };
                        let line = ((at_z * y.input + at_y) * x.input) as isize;
                        let start = line + origin * x.stride as isize + x.position(0, tap_x);
                        if run.lanes != 0 && (run.start, run.image) != (start, image) {
                            runs.push(run);
                            run.lanes = 0;
                        }
                        let below = |output: usize| (1_u32 << (output as isize - origin)) - 1;
                        let lanes = run.lanes | (below(to) - below(from)) as u16;
                        run = Run { start, lanes, image, ..run };
                    }
                    runs.push(run);
                    tap += 1;
                }
            }
        }
    }
}

/// Each chunk's [`column`](Run::column), and its runs.
#[inline(always)]
pub(super) fn chunks(runs: &[Run]) -> impl Iterator<Item = (usize, &[Run])> {
    runs.chunk_by(|a, b| a.chunk == b.chunk).map(|runs| (runs[0].column(), runs))
}

impl Run {
    /// Its lanes in each vector of the chunk.
    #[inline(always)]
    pub(super) fn masks(self) -> [Lanes; 2] {
        [mask(self.lanes as u8), mask((self.lanes >> LANES) as u8)]
    }

    /// The place of the chunk's first output in the band.
    #[inline(always)]
    pub(super) fn column(self) -> usize {
        usize::from(self.chunk) * CHUNK
    }

    /// Counted from the band's first.
    #[inline(always)]
    pub(super) fn image(self) -> usize {
        self.image.into()
    }
}
