//! Runs a short pointwise case at a length that the oracle could not afford.

use anyhow::Result;

use super::{Call, Case, Observation, Storage, observe};
use crate::device::{Attempt, Device};

/// Repeats every operand `case.tiles` times. Each tile must end as the short case would, so it
/// gives the different tiles as outcomes of that.
pub(crate) fn observe_tiled(
    case: &Case,
    device: &Device,
    variant: u32,
) -> Result<Attempt<Vec<Observation>>> {
    let mut long = case.clone();
    let length = long.views_mut().next().map_or(0, |view| view.numel());
    let is_row = |view: &mut super::View| {
        view.offset == 0 && view.shape == [length as i64] && view.strides == [1]
    };
    let fits =
        long.views_mut().all(is_row) && case.storages.iter().all(|storage| storage.len() >= length);
    // Shrinking may have left a case that cannot be repeated.
    let tiles = if fits && length > 0 { case.tiles } else { 1 };
    let tile_bytes = |storage: &Storage| length.min(storage.len()) * storage.dtype.size();
    for storage in &mut long.storages {
        let (tile, guard) = storage.bytes.split_at(tile_bytes(storage));
        storage.bytes = [&tile.repeat(tiles), guard].concat();
    }
    long.views_mut().filter(|_| fits).for_each(|view| view.shape[0] *= tiles as i64);
    if let [Call::Launch { groups, .. }] = &mut long.calls[..] {
        groups.iter_mut().flat_map(|group| &mut group.shape).for_each(|row| *row *= tiles as i64);
    }

    Ok(observe(&long, device, variant, 0)?.map(|whole| {
        let mut different = Vec::new();
        for tile in 0..tiles {
            let cut = |storage: &Storage| {
                let (bytes, size) = (&storage.bytes, tile_bytes(storage));
                Storage::new(
                    storage.dtype,
                    [&bytes[tile * size..][..size], &bytes[tiles * size..]].concat(),
                )
            };
            let storages = whole.storages.iter().map(|storage| storage.as_ref().map(cut)).collect();
            let outcome = Observation { storages, sized: whole.sized.clone() };
            if different.first() != Some(&outcome) && different.last() != Some(&outcome) {
                different.push(outcome);
            }
        }
        different
    }))
}
