//! Which nodes each pass needs, and which of them it takes from the row cache.

use opdock_plugin::program::Rate;

use super::lower::{Graph, Origin};
use super::routine::CHEAP;

/// The last use of a node that is stored or reduced, which happens after every step.
pub(super) const END: usize = usize::MAX;

pub(super) struct Liveness {
    /// Whether any output depends on each node.
    pub(super) live: Vec<bool>,
    /// For each pass, the last node that reads each node, or `None` if none does.
    pub(super) last_uses: Vec<Vec<Option<usize>>>,
    /// For each node in the row cache, the pass that puts it there.
    pub(super) cached_by: Vec<Option<usize>>,
}

impl Liveness {
    /// With `caches`, a value that takes more than one cheap step is computed in only one pass.
    /// Doing that one step again is faster than filling the processor's cache with its result.
    pub(super) fn new(graph: &Graph, caches: bool) -> Self {
        let (count, costs) = (graph.nodes.len(), costs(graph));
        let mut this = Self { live: live(graph), last_uses: vec![], cached_by: vec![None; count] };
        for pass in 0..graph.passes {
            let mut last_uses = vec![None; count];
            this.results(graph, pass).for_each(|node| last_uses[node] = Some(END));
            for (index, node) in graph.nodes.iter().enumerate().rev() {
                if last_uses[index].is_none() || node.rate != Rate::Element {
                    continue;
                }
                if caches && costs[index] > CHEAP {
                    let needs = |earlier: &Vec<Option<usize>>| earlier[index].is_some();
                    this.cached_by[index] = this.last_uses.iter().position(needs);
                }
                if this.cached_by[index].is_none() {
                    for &source in node.sources() {
                        last_uses[source].get_or_insert(index);
                    }
                }
            }
            this.last_uses.push(last_uses);
        }
        this
    }

    /// The reductions that a pass accumulates.
    pub(super) fn totals(&self, graph: &Graph, pass: usize) -> impl Iterator<Item = usize> {
        (0..graph.nodes.len()).filter(move |&index| {
            let node = &graph.nodes[index];
            self.live[index]
                && matches!(node.origin, Origin::Reduced(..))
                && node.passes == pass + 1
        })
    }

    /// The nodes that a pass reduces or stores.
    fn results(&self, graph: &Graph, pass: usize) -> impl Iterator<Item = usize> {
        let terms = self.totals(graph, pass).flat_map(|total| graph.nodes[total].sources());
        let stored = graph.outputs.iter().map(|(_, node)| node).filter(move |&&node| {
            pass + 1 == graph.passes && graph.nodes[node].rate == Rate::Element
        });
        terms.chain(stored).copied()
    }
}

fn live(graph: &Graph) -> Vec<bool> {
    let mut live = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|&(_, node)| live[node] = true);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if live[index] {
            node.sources().iter().for_each(|&source| live[source] = true);
        }
    }
    live
}

/// The picoseconds that it takes to compute each node for an element, from the inputs on.
fn costs(graph: &Graph) -> Vec<usize> {
    let mut costs: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        costs.push(match &node.origin {
            Origin::Computed(costed, sources) if node.rate == Rate::Element => {
                let costs = sources.iter().map(|&source| costs[source]);
                costs.fold(costed.picoseconds, usize::saturating_add)
            }
            _ => 0,
        });
    }
    costs
}
