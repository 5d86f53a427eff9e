//! Turns a graph into code: gives every value a slot, and every slot its memory.

use std::sync::atomic::{AtomicU64, Ordering};

use opdock_plugin::program::Rate;

use super::cascade::DEPTH;
use super::code::{Code, Home, Pass, Port, Room, Spread, Total};
use super::liveness::Liveness;
use super::lower::{Graph, Origin};
use super::routine::{BLOCK, CHEAP, MOST_SOURCES, Routine, Step};
use super::tiling::{CROSSED_TILE, STREAMING_TILE, TILE};
use crate::buffer::LINE;

/// What moving one element to or from memory costs, roughly.
const OPERAND_PICOSECONDS: usize = 50;
/// So few values fit in the cache even in the largest tiles.
const FEW_VALUES: usize = 4;
/// Tiles are twice as large if all that a pass touches then fits in so many bytes.
const FIRST_LEVEL_CACHE: usize = 32 << 10;
/// So few steps wait for memory, not for each other.
const FEW_STEPS: usize = 12;

pub(super) fn emit(graph: &Graph) -> Code {
    let mut code = Emitter::run(graph, true);
    code.uncached = (!code.cached.is_empty()).then(|| Box::new(Emitter::run(graph, false)));
    code
}

struct Emitter<'a> {
    graph: &'a Graph,
    liveness: &'a Liveness,
    code: Code,
    /// Each node's slot. That of a temporary holds only in the pass being emitted.
    slots: Vec<usize>,
    /// For a node with a lane for each row, the slot into which it has been spread.
    spread: Vec<Option<usize>>,
    /// The slots of temporaries, which all passes share.
    temporaries: Vec<usize>,
}

impl Emitter<'_> {
    fn run(graph: &Graph, caches: bool) -> Code {
        static MADE: AtomicU64 = AtomicU64::new(1);
        let code = Code {
            id: MADE.fetch_add(1, Ordering::Relaxed),
            passes: (0..graph.passes).map(|_| Pass::default()).collect(),
            has_rows: graph.has_rows,
            ..Code::default()
        };
        let (liveness, count) = (&Liveness::new(graph, caches), graph.nodes.len());
        let (slots, spread) = (vec![usize::MAX; count], vec![None; count]);
        let mut emitter = Emitter { graph, liveness, code, slots, spread, temporaries: vec![] };
        (0..count).filter(|&node| liveness.live[node]).for_each(|node| emitter.lasting(node));
        (0..graph.passes).for_each(|pass| emitter.pass(pass));
        emitter.outputs();
        emitter.finish()
    }

    /// Gives a slot to a node that is not a temporary. Unless it is per element, emits it too.
    fn lasting(&mut self, index: usize) {
        let node = &self.graph.nodes[index];
        let is_stored = self.graph.outputs.iter().any(|&(_, stored)| stored == index);
        let room = match (&node.origin, node.rate) {
            (_, Rate::Group) => Room::Block,
            (Origin::Reduced(..), _) => Room::Cascade,
            _ if self.liveness.cached_by[index].is_some() => Room::Cache,
            (Origin::Computed(..), Rate::Element) if !is_stored => return,
            _ => Room::Tile,
        };
        let slot = self.new_slot(node.size, room);
        self.slots[index] = slot;
        self.code.cached.extend((room == Room::Cache).then_some(slot));
        match (&node.origin, node.rate) {
            (&Origin::Constant(bits), _) => self.code.constants.push((slot, bits)),
            (&Origin::Parameter(parameter), _) => self.code.parameters.push((slot, parameter)),
            (&Origin::Input(input), Rate::Row) => self.code.row_inputs.push(self.input(input)),
            (Origin::Computed(costed, sources), Rate::Group) => {
                let sources = sources.iter().map(|&source| self.slots[source]);
                self.code.prologue.push(step(costed.routine, slot, sources));
            }
            (Origin::Computed(costed, sources), Rate::Row) => {
                let step = step(costed.routine, slot, sources.iter().map(|&s| self.read(s)));
                let pass = self.code.passes.get_mut(node.passes);
                pass.map_or(&mut self.code.epilogue, |pass| &mut pass.preamble).push(step);
            }
            _ => {}
        }
    }

    fn pass(&mut self, pass: usize) {
        let (graph, liveness) = (self.graph, self.liveness);
        let last_uses = &liveness.last_uses[pass];
        // Temporaries are used again as soon as they are dead, so that few tiles are in the cache.
        let mut free: Vec<usize> = self.temporaries.iter().rev().copied().collect();
        for (index, node) in graph.nodes.iter().enumerate() {
            let is_cached = liveness.cached_by[index].is_some_and(|earlier| earlier < pass);
            if last_uses[index].is_none() || node.rate != Rate::Element || is_cached {
                continue;
            }
            let Origin::Computed(costed, sources) = &node.origin else {
                let port = self.input(index);
                if self.code.inputs().all(|earlier| earlier.index != index) {
                    self.code.passes[pass].fresh.push(port.slot);
                    self.code.input_bytes += node.size;
                }
                self.code.passes[pass].inputs.push(port);
                continue;
            };
            let slots: Vec<_> = sources.iter().map(|&source| self.read_in(pass, source)).collect();
            for (&source, slot) in sources.iter().zip(&slots) {
                let dies = last_uses[source] == Some(index) && self.temporaries.contains(slot);
                free.extend((dies && !free.contains(slot)).then_some(*slot));
            }
            if self.slots[index] == usize::MAX || self.temporaries.contains(&self.slots[index]) {
                self.slots[index] = self.temporary(node.size, &mut free);
            }
            self.code.passes[pass].body.push(step(costed.routine, self.slots[index], slots));
            self.code.picoseconds += costed.picoseconds;
        }
        for index in liveness.totals(graph, pass) {
            if let Origin::Reduced(reducer, sources) = graph.nodes[index].origin {
                let (sources, slot) = (sources.map(|s| self.read_in(pass, s)), self.slots[index]);
                self.code.passes[pass].totals.push(Total { reducer, sources, slot });
                self.code.picoseconds += CHEAP;
            }
        }
        let used = (0..graph.nodes.len()).filter(|&node| last_uses[node].is_some());
        let tracked = used.filter_map(|node| {
            let is_input = matches!(graph.nodes[node].origin, Origin::Input(_));
            let lies_outside = is_input || liveness.cached_by[node].is_some();
            let is_tracked = lies_outside && graph.nodes[node].rate == Rate::Element;
            is_tracked.then_some(self.slots[node]).or(self.spread[node])
        });
        self.code.passes[pass].tracked = tracked.collect();
    }

    fn outputs(&mut self) {
        let last = self.graph.passes - 1;
        for (index, &(transfer, node)) in self.graph.outputs.iter().enumerate() {
            let mut port = Port { index, slot: self.slots[node], transfer, read_later: vec![] };
            if self.graph.nodes[node].rate == Rate::Row {
                self.code.row_outputs.push(port);
                continue;
            }
            self.code.output_bytes += transfer.size;
            let Pass { inputs, outputs, .. } = &mut self.code.passes[last];
            let cached = (0..self.slots.len()).filter(|&it| self.liveness.cached_by[it].is_some());
            let read = inputs.iter().map(|input| input.index).chain(cached);
            let later = read.filter(|&read| self.liveness.last_uses[last][read] > Some(node));
            port.read_later = later.map(|read| self.slots[read]).collect();
            outputs.push(port);
        }
    }

    /// Chooses the size of tiles, and lays the homes out.
    fn finish(self) -> Code {
        let Self { graph, liveness, mut code, .. } = self;
        let per_element =
            |&node: &usize| liveness.live[node] && graph.nodes[node].rate > Rate::Group;
        let values = (0..graph.nodes.len()).filter(per_element).count();
        let widest = code.passes.iter().map(|pass| lane_bytes(&code, pass)).max().unwrap_or(0);
        code.area = if widest * 2 * TILE <= FIRST_LEVEL_CACHE { 2 * TILE } else { TILE };
        code.capacity =
            if values <= FEW_VALUES && !code.has_rows { CROSSED_TILE } else { code.area };
        for home in &mut code.homes {
            let lanes = match home.room {
                Room::Block => BLOCK,
                // A tile has a spare block, into which a gather may spill.
                Room::Tile => code.capacity + BLOCK,
                Room::Cascade => DEPTH * code.capacity + BLOCK,
                Room::Cache => 0,
            };
            home.offset = code.bytes;
            code.bytes += (lanes * home.size).next_multiple_of(LINE);
        }
        code.stretch = match (code.passes[0].body.len(), code.passes[0].inputs.len()) {
            // A lone step has no temporaries to keep in the cache.
            (1, _) => usize::MAX,
            (..=FEW_STEPS, 2..) => STREAMING_TILE,
            (_, 2..) => 2 * STREAMING_TILE,
            _ => TILE,
        };
        code.filled.sort_unstable();
        code.filled.dedup();
        let ports = code.passes.iter().map(|pass| pass.inputs.len() + pass.outputs.len());
        code.picoseconds += OPERAND_PICOSECONDS * ports.sum::<usize>();
        code
    }

    fn input(&self, index: usize) -> Port {
        let transfer = self.graph.inputs[index];
        Port { index, slot: self.slots[index], transfer, read_later: vec![] }
    }

    /// The slot from which a step on many lanes reads a node.
    fn read(&mut self, node: usize) -> usize {
        self.code
            .filled
            .extend((self.graph.nodes[node].rate == Rate::Group).then_some(self.slots[node]));
        self.slots[node]
    }

    /// The slot in which a pass finds a node's value for each element.
    fn read_in(&mut self, pass: usize, node: usize) -> usize {
        if self.graph.nodes[node].rate != Rate::Row {
            return self.read(node);
        }
        self.spread[node].unwrap_or_else(|| {
            let transfer = (self.graph.transfer)(self.graph.nodes[node].size);
            let (from, to) = (self.slots[node], self.new_slot(transfer.size, Room::Tile));
            self.code.passes[pass].spreads.push(Spread { from, to, transfer });
            *self.spread[node].insert(to)
        })
    }

    fn temporary(&mut self, size: usize, free: &mut Vec<usize>) -> usize {
        if let Some(position) = free.iter().rposition(|&slot| self.code.homes[slot].size == size) {
            return free.remove(position);
        }
        let slot = self.new_slot(size, Room::Tile);
        self.temporaries.push(slot);
        slot
    }

    fn new_slot(&mut self, size: usize, room: Room) -> usize {
        self.code.homes.push(Home { offset: 0, size, room });
        self.code.homes.len() - 1
    }
}

fn step(routine: Routine, target: usize, sources: impl IntoIterator<Item = usize>) -> Step {
    let mut step = Step { routine, target: target as u32, sources: [0; MOST_SOURCES] };
    step.sources.iter_mut().zip(sources).for_each(|(to, source)| *to = source as u32);
    step
}

/// The bytes that a pass reads from memory or writes, for each element.
fn lane_bytes(code: &Code, pass: &Pass) -> usize {
    let targets = pass.body.iter().map(|step| step.target as usize);
    let mut slots: Vec<_> = pass.inputs.iter().map(|port| port.slot).chain(targets).collect();
    slots.sort_unstable();
    slots.dedup();
    slots.into_iter().map(|slot| code.homes[slot].size).sum()
}
