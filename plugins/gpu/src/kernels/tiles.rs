//! The squares in which products and attention are computed. `tiles.c` has their code.

use std::fmt;

use opdock_plugin::DType;

use super::{Variant, bits_of};
use crate::Capabilities;
use crate::geometry::Geometry;
use crate::source::Source;

pub(super) const FACTORS: &str = include_str!("factors.c");
pub(super) const TILES: &str = include_str!("tiles.c");

/// A block has `side` × `side` threads, for `tile` × `tile` results.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub(super) side: usize,
    pub(super) tile: usize,
}

impl Tiles {
    /// One for a CPU if the device is one, of that size. Then one for a GPU with each of `owns` ×
    /// `owns` results to a thread. On a CPU the smallest is enough to certify that code.
    pub(super) fn candidates(device: &Capabilities, serial: usize, owns: &[usize]) -> Vec<Self> {
        let geometries = Geometry::candidates(device);
        let side = geometries.iter().map(|it| side_within(it.threads)).fold(1, usize::max);
        let owns = if device.prefers_serial { &[1] } else { owns };
        let on_cpu =
            (geometries[0].is_serial() || side == 1).then_some(Self { side: 1, tile: serial });
        let on_gpu = owns.iter().filter(|_| side > 1).map(|own| Self { side, tile: own * side });
        on_cpu.into_iter().chain(on_gpu).collect()
    }

    pub(super) fn threads(self) -> usize {
        self.side * self.side
    }

    /// The lines of each factor that are staged at a time.
    pub(super) fn depth(self, dtype: DType) -> usize {
        (if self.side == 1 { 128 } else { 64 } / dtype.loads_as().size()).min(self.tile)
    }

    /// Defines what `tiles.c` needs.
    pub(super) fn define(self, source: Source, dtype: DType) -> Source {
        source
            .define("SIDE", self.side)
            .define("TILE", self.tile)
            .define("DEPTH", self.depth(dtype))
    }
}

fn side_within(threads: usize) -> usize {
    1 << (threads.ilog2() / 2)
}

/// Defines what `factors.c` needs.
pub(super) fn factors(source: Source, dtype: DType) -> Source {
    let ty = dtype.loads_as();
    source
        .define("DTYPE", dtype)
        .define("FLOATING", u8::from(ty.is_float()))
        // Integers are summed unsigned, where C lets them wrap.
        .define("T", if ty.is_float() { ty.to_string() } else { bits_of(dtype) })
}

/// The dtype in which products of that one are summed.
pub(super) fn wide(dtype: DType) -> DType {
    dtype.loads_as().dtype()
}

impl Variant for Tiles {
    fn within(&self, threads: usize) -> Self {
        let side = self.side.min(side_within(threads));
        Self { side, tile: self.tile / self.side * side }
    }
}

impl fmt::Display for Tiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.side == 1 { f.write_str("serial") } else { write!(f, "tile{}", self.tile) }
    }
}
