//! Holds the peak of memory to what running each call at once would have needed, plus a margin.
//!
//! Fusion saves temporaries, but it also reorders steps and gives a whole batch its outputs at once.
//! So a plan is played through on paper before it runs.

use rustc_hash::FxHashMap;

use crate::fusion::Batch;
use crate::graph::{Graph, Liveness};
use crate::pool::{Pool, size_class};

/// Half of the 64 MiB that deferral may add. The small uploads that overtake it have the rest.
const MARGIN_BYTES: i64 = 32 << 20;

/// For the run of one graph.
pub(super) struct Budget<'a> {
    pool: &'a Pool,
    /// The most bytes that may be in use, if the graph could need that many at all.
    most: Option<i64>,
}

/// The bytes that a storage takes, and whether it has them already.
fn footprint(graph: &Graph, storage: u32) -> (i64, bool) {
    graph
        .storage(storage)
        .map_or((0, true), |it| (size_class(it.bytes()) as i64, it.is_allocated()))
}

impl<'a> Budget<'a> {
    /// For a graph of which nothing has run or been released.
    pub(super) fn new(graph: &Graph, liveness: &Liveness, pool: &'a Pool) -> Self {
        let footprints = (0..graph.storages.len() as u32).map(|it| footprint(graph, it));
        let lacking = footprints.filter(|(_, is_allocated)| !is_allocated).map(|(bytes, _)| bytes);
        if graph.calls.len() == 1 || lacking.fold(0, i64::saturating_add) <= MARGIN_BYTES {
            return Self { pool, most: None };
        }
        // Run at once, a call has all its operands until it ends. A temporary lives at least until
        // its last use, so the true peak is no lower than this.
        let mut used = pool.bytes_in_use() as i64;
        let (mut peak, mut is_counted) = (used, vec![false; graph.storages.len()]);
        let mut ended = Vec::new();
        for call in &graph.calls {
            for step in call.steps.clone() {
                let slots = graph.operands(graph.step(step)).iter().map(|it| graph.slot(it.slot));
                for storage in slots.filter_map(|slot| slot.storage) {
                    let (bytes, is_allocated) = footprint(graph, storage);
                    if !std::mem::replace(&mut is_counted[storage as usize], true) && !is_allocated
                    {
                        used = used.saturating_add(bytes);
                    }
                    if !liveness.is_held(storage)
                        && graph.storages[storage as usize].last_step == step
                    {
                        ended.push(storage);
                    }
                }
            }
            peak = peak.max(used);
            ended.sort_unstable();
            ended.dedup();
            ended
                .drain(..)
                .for_each(|storage| used = used.saturating_sub(footprint(graph, storage).0));
        }
        // What has been in use before does not raise the peak.
        Self { pool, most: Some(peak.saturating_add(MARGIN_BYTES).max(pool.peak_bytes() as i64)) }
    }

    /// Whether these launches stay within it, if they start now.
    pub(super) fn admits(&self, graph: &Graph, liveness: &Liveness, batches: &[Batch]) -> bool {
        let Some(most) = self.most else { return true };
        let mut used = self.pool.bytes_in_use() as i64;
        // For each storage that has been touched: whether it is allocated, and its remaining uses.
        let mut states: FxHashMap<u32, (bool, u32)> = FxHashMap::default();
        let initial =
            |&storage: &u32| (footprint(graph, storage).1, liveness.remaining_uses(storage));
        for (batch, part) in
            batches.iter().flat_map(|it| it.parts.iter().map(move |part| (it, part)))
        {
            for storage in batch.slots(part).filter_map(|slot| graph.slot(slot).storage) {
                let (is_allocated, _) = states.entry(storage).or_insert_with_key(initial);
                if !std::mem::replace(is_allocated, true) {
                    used = used.saturating_add(footprint(graph, storage).0);
                }
            }
            if used > most {
                return false;
            }
            let operands = batch.steps(part).flat_map(|step| graph.operands(graph.step(step)));
            let storages = operands.filter_map(|operand| graph.slot(operand.slot).storage);
            for storage in storages.filter(|&storage| !liveness.is_held(storage)) {
                let (is_allocated, uses) = states.entry(storage).or_insert_with_key(initial);
                *uses -= 1;
                if *uses == 0 && *is_allocated {
                    used = used.saturating_sub(footprint(graph, storage).0);
                }
            }
        }
        true
    }
}
