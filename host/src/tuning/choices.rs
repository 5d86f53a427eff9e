//! The kernels of a device that have variants to choose from.

use opdock_driver::variants::{CLASSES, Choices};
use opdock_driver::{Claims, PROGRAMS};

use crate::Device;

pub(super) const REDUCTIONS: &str = "program/reduction";

/// A kernel, or a kind of program, with its variants.
pub(super) struct Tunable<'a> {
    pub(super) name: &'a str,
    pub(super) variants: &'a [String],
    pub(super) choices: &'a Choices,
}

/// Runs one variant of a kernel, or of all programs, in every size class.
pub fn choose_variant(device: &Device, kernel: &str, variant: usize) {
    let named = |name: &str| name == kernel || (name, kernel) == (REDUCTIONS, PROGRAMS);
    for tunable in tunables(device.claims()).filter(|tunable| named(tunable.name)) {
        (0..CLASSES.len()).for_each(|class| tunable.choices.set(class, variant));
    }
}

pub(super) fn tunables(claims: &Claims) -> impl Iterator<Item = Tunable<'_>> {
    let programs = claims.programs().into_iter().flat_map(|claim| {
        let kinds = [PROGRAMS, REDUCTIONS]
            .into_iter()
            .zip(&claim.choices)
            .take(1 + usize::from(claim.info.reductions));
        kinds.map(|(name, choices)| Tunable { name, variants: &claim.info.variants, choices })
    });
    let kernels = claims.kernels().iter();
    programs.chain(kernels.map(|claim| Tunable {
        name: &claim.info.name,
        variants: &claim.info.variants,
        choices: &claim.choices,
    }))
}
