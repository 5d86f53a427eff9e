//! Where the taps of a depthwise convolution lie in a padded copy of one plane.
//!
//! In that copy each tap of neighbouring results is a whole vector, at the same distance for all of
//! them. With a stride of 2, each line has its even elements first. On the way back it has zeros
//! between the elements instead, and the results are the inputs.

use crate::kernels::lanes::LANES;
use crate::kernels::window::{Axis, Window};

/// The most elements in a copy, and how many times larger than the planes it may be.
const LARGEST: usize = 1 << 24;
const GROWTH: usize = 8;

/// Up to a vector of one line, in a plane and in the copy.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) plane: u32,
    pub(super) copy: u32,
    /// A bit for each lane that is in the line. They are the first ones.
    pub(super) lanes: u8,
}

pub(super) struct Stencil {
    /// The elements of the copy, with room for whole vectors at its end.
    pub(super) length: usize,
    /// Between the lanes of a source in its plane, and in the copy. Each is 1 or 2.
    pub(super) steps: [usize; 2],
    /// What fills the copy, in the order of the copy.
    pub(super) sources: Vec<Segment>,
    /// The results in the order of their plane, each with the place of its window in the copy.
    pub(super) results: Vec<Segment>,
    /// For each of a filter's weights, its place in a window.
    pub(super) taps: Vec<usize>,
}

/// An axis of the copy.
struct Side {
    sources: usize,
    /// Source `i` lies at `i * gap + lead`.
    gap: usize,
    lead: isize,
    results: usize,
    stride: usize,
    /// As far as the windows reach.
    length: usize,
    /// The place of each tap in a window.
    taps: Vec<usize>,
}

impl Side {
    fn new(axis: &Axis, backwards: bool) -> Self {
        let (last, padding) = ((axis.taps - 1) * axis.dilation, axis.padding as isize);
        let taps = (0..axis.taps).map(|tap| tap * axis.dilation);
        let taps = taps.map(|tap| if backwards { last - tap } else { tap }).collect();
        let (sources, gap, lead, results, stride) = match backwards {
            false => (axis.input, 1, padding, axis.output, axis.stride),
            true => (axis.output, axis.stride, last as isize - padding, axis.input, 1),
        };
        Self {
            sources,
            gap,
            lead,
            results,
            stride,
            length: (results - 1) * stride + last + 1,
            taps,
        }
    }

    /// Each source within reach, with its place.
    fn sources(&self) -> impl Iterator<Item = [usize; 2]> + Clone {
        let place = |source: usize| [source, (source * self.gap).wrapping_add_signed(self.lead)];
        (0..self.sources).map(place).filter(|&[_, place]| place < self.length)
    }

    fn results(&self) -> impl Iterator<Item = [usize; 2]> + Clone {
        (0..self.results).map(|result| [result, result * self.stride])
    }
}

/// The segments of that many elements of a line, from those places and by those steps.
fn segments(count: usize, starts: [usize; 2], steps: [usize; 2]) -> impl Iterator<Item = Segment> {
    (0..count).step_by(LANES).map(move |first| {
        let [plane, copy] = [0, 1].map(|side| (starts[side] + first * steps[side]) as u32);
        Segment { plane, copy, lanes: u8::MAX >> (first + LANES).saturating_sub(count) }
    })
}

impl Stencil {
    /// From the inputs to the outputs, or `backwards`. There is none for long strides or a copy
    /// that would be mostly padding.
    pub(super) fn new(window: &Window, backwards: bool) -> Option<Self> {
        let [z, y, x] = window.axes().each_ref().map(|axis| Side::new(axis, backwards));
        let (half, planes) = (x.length.div_ceil(x.stride), window.inputs() + window.outputs());
        let (pitch, steps) = (half * x.stride, [x.stride, x.gap]);
        let length = pitch.checked_mul(y.length)?.checked_mul(z.length)?;
        let has_long_stride = window.axes().iter().any(|axis| axis.stride > 2);
        if has_long_stride || length.max(planes) > LARGEST || length > GROWTH * planes + 1024 {
            return None;
        }
        let within_line = |place: usize| place % x.stride * half + place / x.stride;
        let lines = |outer: &mut dyn Iterator<Item = [usize; 2]>,
                     inner: Vec<[usize; 2]>,
                     [height, width]: [usize; 2],
                     line: Vec<Segment>| {
            let mut all = Vec::new();
            for ([plane, copy], [row, place]) in
                outer.flat_map(|it| inner.iter().map(move |&row| (it, row)))
            {
                let (plane, copy) =
                    ((plane * height + row) * width, (copy * y.length + place) * pitch);
                let shifted = |it: &Segment| Segment {
                    plane: it.plane + plane as u32,
                    copy: it.copy + copy as u32,
                    ..*it
                };
                all.extend(line.iter().map(shifted));
            }
            all
        };
        let phases = (0..x.stride).filter_map(|phase| {
            let mut own = x.sources().filter(|[_, place]| place % x.stride == phase);
            let [source, place] = own.next()?;
            Some(segments(own.count() + 1, [source, within_line(place)], steps))
        });
        let sources = lines(
            &mut z.sources(),
            y.sources().collect(),
            [y.sources, x.sources],
            phases.flatten().collect(),
        );
        let line = segments(x.results, [0, 0], [1, 1]).collect();
        let results = lines(&mut z.results(), y.results().collect(), [y.results, x.results], line);
        let rows = z.taps.iter().flat_map(|z| y.taps.iter().map(move |row| z * y.length + row));
        let taps =
            rows.flat_map(|row| x.taps.iter().map(move |&tap| row * pitch + within_line(tap)));
        Some(Self { length: length + 2 * LANES, steps, sources, results, taps: taps.collect() })
    }
}
