//! The text of one kernel: definitions, and the files that use them.

use std::fmt::{Display, Write};

use opdock_plugin::{Reduction, Result, Type};

use crate::Capabilities;
use crate::operation::{self, Operation};

const COMMON: &str = concat!(include_str!("common.c"), "\n", include_str!("team.c"));

/// Nothing but this crate's own text and numbers goes into a source.
#[derive(Clone, Hash)]
pub(crate) struct Source {
    pub(crate) entry: &'static str,
    pub(crate) threads: usize,
    definitions: String,
    files: Files,
}

/// The files of an entry never vary, so they stay out of the key that each launch hashes.
#[derive(Clone)]
struct Files(&'static [&'static str]);

impl std::hash::Hash for Files {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl Source {
    pub(crate) fn new(entry: &'static str, threads: usize, files: &'static [&'static str]) -> Self {
        Self { entry, threads, definitions: String::new(), files: Files(files) }
    }

    /// Adds a macro, whose `name` may have parameters and whose `value` may have several lines.
    pub(crate) fn define(mut self, name: impl Display, value: impl Display) -> Self {
        let value = value.to_string().replace('\n', " \\\n    ");
        let _ = writeln!(self.definitions, "#define {name} {value}");
        self
    }

    /// Gives a macro that the dialect may or may not have another name.
    pub(crate) fn alias(mut self, name: &str, optional: impl Display) -> Self {
        let _ = writeln!(self.definitions, "#ifdef {optional}\n#define {name} {optional}\n#endif");
        self
    }

    /// Defines `Index`, the type of counts and of offsets from a tensor's first element.
    pub(crate) fn index(self, index: Index) -> Self {
        self.define("Index", if index == Index::Narrow { "u32" } else { "u64" })
    }

    /// Defines `COMBINE(a, b)` and `IDENTITY`, each with that suffix.
    pub(crate) fn reduction(self, suffix: impl Display, how: Reduction, ty: Type) -> Result<Self> {
        let combine = Operation::combining(how, ty)?.expression(["(a)", "(b)", ""])?;
        let identity = operation::literal(ty, operation::identity(how, ty));
        Ok(self
            .define(format_args!("COMBINE{suffix}(a, b)"), format_args!("({combine})"))
            .define(format_args!("IDENTITY{suffix}"), identity))
    }

    pub(crate) fn text(&self, device: &Capabilities) -> String {
        let head = format!("#define BLOCK {}\n#define HAS_F64 {}", self.threads, device.f64 as u8);
        let parts = [&head, &device.dialect, &self.definitions, COMMON];
        [&parts, self.files.0].concat().join("\n")
    }
}

/// What `QUOTIENT` takes, to divide a narrow index by `extent` with a product and a shift (Granlund
/// and Montgomery, 1994). A GPU has no instruction that divides.
pub(crate) fn divisor(extent: usize) -> usize {
    let shift = extent.next_power_of_two().ilog2();
    let multiplier = ((((1_u128 << shift) - extent as u128) << 32) / extent as u128) + 1;
    (shift as usize) << 32 | multiplier as u32 as usize
}

/// The width of a kernel's index arithmetic. GPUs emulate the wide one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Index {
    Narrow,
    Wide,
}

impl Index {
    /// What counts to `count`. Half of the range is left for loops that step past their end.
    pub(crate) fn counting(count: usize) -> Self {
        if i32::try_from(count).is_ok() { Self::Narrow } else { Self::Wide }
    }

    /// What counts the elements of a view and reaches its last one.
    pub(crate) fn reaching(shape: &[i64], strides: &[i64]) -> Self {
        let last: i64 = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
        Self::counting(last.max(shape.iter().product()) as usize)
    }

    pub(crate) fn ty(self) -> Type {
        if self == Self::Narrow { Type::I32 } else { Type::I64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_for_every_narrow_index() {
        let most = i32::MAX as usize;
        for extent in (1..300).chain([65_535, 65_536, 65_537, (1 << 30) + 1, most - 1, most]) {
            let (multiplier, shift) = (divisor(extent) as u32 as usize, divisor(extent) >> 32);
            let last = most / extent * extent;
            for n in [0, 1, extent - 1, extent, last - 1, last, most] {
                assert_eq!((((n * multiplier) >> 32) + n) >> shift, n / extent, "{n} / {extent}");
            }
        }
    }

    #[test]
    fn a_far_stride_or_a_vast_broadcast_needs_wide_indices() {
        assert_eq!(Index::reaching(&[2], &[(1 << 31) - 1]), Index::Narrow);
        assert_eq!(Index::reaching(&[2], &[1 << 31]), Index::Wide);
        assert_eq!(Index::reaching(&[1 << 16, 1 << 15], &[0, 0]), Index::Wide);
    }
}
