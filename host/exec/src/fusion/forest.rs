//! Decides which steps become one program, and in what order those programs run.
//!
//! Each step in turn joins the groups that it depends on, if all that it shares with them is its own
//! element or its own row.

use std::ops::Range;

use opdock_base::program::is_cheap;
use opdock_plugin::program::InputKind;
use rustc_hash::FxHashMap;

use super::space::{Axes, Space};
use crate::graph::{Dependency, Graph, Liveness, Step};

/// A larger group is cut. The longest of PyTorch's optimizers has about 30 steps.
const MOST_STEPS: u32 = 64;
/// Beyond this, a fused program compiles slowly and runs out of registers.
const MOST_INSTRUCTIONS: u32 = 512;
/// About the instructions that a device runs in the time of a launch.
const LAUNCH_INSTRUCTIONS: i64 = 1 << 17;
/// A load and a cast, or a scalar and a product with it.
const FREE_INSTRUCTIONS: u32 = 3;

/// Disjoint sets of steps, with a node for each step from `first` on.
pub(super) struct Forest<'a> {
    graph: &'a Graph,
    liveness: &'a Liveness,
    /// The longest row that the driver's row programs hold, or 0.
    max_row: i64,
    first: u32,
    nodes: Vec<Node>,
    /// What nodes and trees refer to.
    axes: Vec<Axes>,
}

struct Node {
    parent: u32,
    /// The next step of its tree, round in a circle.
    next: u32,
    /// The axes of its tree's space that the step lacks. It has one element for each row, or is
    /// computed again for each element that it is broadcast to.
    absent: Option<u32>,
    /// Only a root's counts.
    tree: Tree,
}

/// A group of steps so far.
#[derive(Clone, Default)]
pub(super) struct Tree {
    /// It depends only on trees of lower levels.
    pub(super) level: u32,
    pub(super) steps: u32,
    instructions: u32,
    pub(super) space: Space,
    /// The axes that it reduces.
    rows: Option<u32>,
    /// Some step lacks axes.
    is_mixed: bool,
    /// Another tree waits for it, so its level can no longer rise.
    is_awaited: bool,
}

/// How the elements of a new step relate to those of a tree that it depends on.
#[derive(Clone, PartialEq, Eq)]
enum Link {
    /// The step has an element for each of the tree's rows.
    PerRow,
    /// They have the same elements. The step may also read what the tree has for each row.
    Same,
    /// The step broadcasts the tree's values along those axes.
    Broadcast(Axes),
}

impl<'a> Forest<'a> {
    /// Steps that are not due take no room, but stay in, since others are ordered through them.
    pub(super) fn grow(
        graph: &'a Graph,
        liveness: &'a Liveness,
        steps: Range<u32>,
        max_row: i64,
    ) -> Self {
        let (first, nodes) = (steps.start, Vec::with_capacity(steps.len()));
        let mut forest = Self { graph, liveness, max_row, first, nodes, axes: Vec::new() };
        let mut fence_levels: FxHashMap<u32, u32> = FxHashMap::default();
        let mut links: Vec<(u32, Option<Link>)> = Vec::new();
        for index in steps {
            let mut level = 0;
            for &dependency in graph.dependencies(graph.step(index)) {
                match dependency {
                    Dependency::Operand { earlier, own } => {
                        let step = graph.uses[earlier as usize].step;
                        if step >= first {
                            let root = forest.root(step);
                            links.push((root, forest.link(root, earlier, own)));
                        }
                    }
                    Dependency::Fence(fence) => {
                        level = level.max(*fence_levels.entry(fence).or_insert_with(|| {
                            let steps =
                                graph.fences[fence as usize].iter().filter(|&&it| it >= first);
                            steps.map(|&step| forest.wait_for(step)).max().unwrap_or(0)
                        }));
                    }
                }
            }
            // A tree can be joined only if all dependencies on it agree on how.
            links.sort_unstable_by_key(|(root, _)| *root);
            links.dedup_by(|(root, link), (kept_root, kept)| {
                if root == kept_root && link != kept {
                    *kept = None;
                }
                root == kept_root
            });
            forest.add(index, level, &mut links);
            links.clear();
        }
        forest
    }

    /// How a dependency of one operand on another allows its step to join the tree of the other.
    #[inline]
    fn link(&self, root: u32, earlier: u32, own: u32) -> Option<Link> {
        let graph = self.graph;
        let [(earlier_use, earlier_step), (own_use, own_step)] = [earlier, own]
            .map(|at| &graph.uses[at as usize])
            .map(|operand| (operand, graph.step(operand.step)));
        let absent = self.node(earlier_use.step).absent;
        if (earlier_use.broadcast, absent, own_use.broadcast) == (0, None, 0) {
            return Some(Link::Same);
        }
        // What is read for several elements must be read for all of them before it is written.
        if (earlier_use.broadcast != 0 && earlier_step.inputs.contains(&earlier))
            || (own_use.broadcast != 0 && own_step.outputs.contains(&own))
        {
            return None;
        }
        let own_axes = Axes::new(graph.shape(own_step), own_use.broadcast);
        let earlier_axes = match absent {
            Some(axes) => self.axes[axes as usize].clone(),
            None if earlier_use.broadcast == 0 => return Some(Link::Broadcast(own_axes)),
            None => Axes::new(graph.shape(earlier_step), earlier_use.broadcast),
        };
        let rows = self.rows(&self.node(root).tree)?;
        if earlier_axes != *rows || rows.numel() > self.max_row {
            None
        } else if own_use.broadcast == 0 {
            Some(Link::PerRow)
        } else {
            (own_axes == *rows).then_some(Link::Same)
        }
    }

    /// Adds a step of at least that level, with the trees that it depends on.
    ///
    /// It joins those of the highest level, which are independent of each other. A lower tree that
    /// nothing waits for yet can be put off, and so joins too.
    fn add(&mut self, index: u32, mut level: u32, links: &mut Vec<(u32, Option<Link>)>) {
        let alone = self.tree_of(index);
        self.nodes.push(Node { parent: index, next: index, absent: None, tree: Tree::default() });
        links.retain(|(root, link)| {
            if link.is_none() {
                level = level.max(self.wait_for(*root));
            }
            link.is_some()
        });
        let level_of = |(root, _): &(u32, _)| self.node(*root).tree.level;
        level = links.iter().map(level_of).fold(level, u32::max);
        if links.len() > 1 {
            links.sort_by_key(|it| (level - level_of(it), it.1 != Some(Link::PerRow)));
        }
        let joined = loop {
            match self.try_level(index, Tree { level, ..alone.clone() }, links) {
                Some(joined) => break joined,
                None => level += 1,
            }
        };
        for (root, link) in links.drain(..) {
            match link {
                None => _ = self.wait_for(root),
                Some(link) => self.adopt(index, root, link, &joined),
            }
        }
        self.node_mut(index).tree = joined;
    }

    /// The tree that a step makes at its level, unless it would have to wait for one of that level.
    /// It clears the links to the trees that stay apart.
    fn try_level(
        &self,
        index: u32,
        mut joined: Tree,
        links: &mut [(u32, Option<Link>)],
    ) -> Option<Tree> {
        let (mut is_per_row, mut is_alone) = (false, true);
        for (root, entry) in links {
            let (tree, Some(link)) = (&self.node(*root).tree, &*entry) else { continue };
            let may_join = (tree.level == joined.level || !tree.is_awaited)
                && (is_alone || is_per_row == (*link == Link::PerRow));
            match may_join.then(|| self.union(index, &joined, *root, link, is_alone)).flatten() {
                Some(union) => {
                    (joined, is_per_row, is_alone) = (union, *link == Link::PerRow, false)
                }
                None if tree.level == joined.level => return None,
                None => *entry = None,
            }
        }
        Some(joined)
    }

    /// A step's tree so far together with another, if they make one program.
    #[inline]
    fn union(
        &self,
        index: u32,
        own: &Tree,
        root: u32,
        link: &Link,
        is_alone: bool,
    ) -> Option<Tree> {
        let other = &self.node(root).tree;
        let (steps, instructions) =
            (own.steps + other.steps, own.instructions + other.instructions);
        let rows_differ = self.rows(own).zip(self.rows(other)).is_some_and(|(a, b)| a != b);
        if steps > MOST_STEPS || instructions > MOST_INSTRUCTIONS || rows_differ {
            return None;
        }
        let space = match link {
            Link::PerRow if is_alone => {
                let program = self.graph.program(self.graph.step(index));
                let reads_position =
                    program.inputs().iter().any(|it| it.kind == InputKind::Position);
                let rows = self.rows(other).filter(|_| !program.has_rows() && !reads_position)?;
                own.space.broadcast(rows)?.joined(&other.space)?
            }
            Link::PerRow | Link::Same => own.space.joined(&other.space)?,
            Link::Broadcast(_) if !self.is_worth_repeating(root, index, own.space.numel) => {
                return None;
            }
            Link::Broadcast(axes) => own.space.joined(&other.space.broadcast(axes)?)?,
        };
        Some(Tree {
            level: own.level,
            steps,
            instructions,
            space,
            rows: own.rows.or(other.rows),
            is_mixed: own.is_mixed || other.is_mixed || *link != Link::Same,
            is_awaited: own.is_awaited || other.is_awaited,
        })
    }

    /// Whether a tree's values are only for `reader`, and cheaper to compute for each of that many
    /// elements than to launch and store.
    fn is_worth_repeating(&self, root: u32, reader: u32, elements: i64) -> bool {
        let (Self { graph, liveness, .. }, tree) = (self, &self.node(root).tree);
        let steps =
            || self.members(root).filter(|&it| liveness.is_due(it)).map(|it| graph.step(it));
        let is_temporary = |value| {
            !liveness.is_visible(graph, value) && liveness.last_reader(value) <= Some(reader)
        };
        let is_free = |step: &Step| {
            step.breaks == 0
                && graph.program(step).instructions().iter().all(|it| is_cheap(it.opcode))
        };
        !(tree.is_awaited || tree.is_mixed || tree.rows.is_some())
            && steps().flat_map(|step| step.outputs.clone()).all(is_temporary)
            && (elements.saturating_mul(tree.instructions.into()) <= LAUNCH_INSTRUCTIONS
                || (tree.instructions <= FREE_INSTRUCTIONS && steps().all(is_free)))
    }

    /// Makes a tree part of that of the new step.
    #[inline]
    fn adopt(&mut self, index: u32, root: u32, link: Link, joined: &Tree) {
        match link {
            Link::Same => {}
            Link::PerRow => self.node_mut(index).absent = joined.rows,
            Link::Broadcast(axes) => {
                let absent = Some(self.intern(axes));
                for step in Vec::from_iter(self.members(root)) {
                    self.node_mut(step).absent = absent;
                }
            }
        }
        let own_next = self.node(index).next;
        let node = self.node_mut(root);
        let next = std::mem::replace(&mut node.next, own_next);
        node.parent = index;
        self.node_mut(index).next = next;
    }

    /// The tree of one step on its own.
    #[inline]
    fn tree_of(&mut self, index: u32) -> Tree {
        let (graph, steps) = (self.graph, u32::from(self.liveness.is_due(index)));
        let step = graph.step(index);
        Tree {
            steps,
            instructions: steps * graph.program(step).instructions().len() as u32,
            space: Space::new(graph.shape(step), step.breaks),
            rows: (step.reduced != 0)
                .then(|| self.intern(Axes::new(graph.shape(step), step.reduced))),
            ..Tree::default()
        }
    }

    /// Notes that something waits for a step's tree, and gives the first level after that.
    fn wait_for(&mut self, step: u32) -> u32 {
        let root = self.root(step);
        let tree = &mut self.node_mut(root).tree;
        tree.is_awaited = true;
        tree.level + 1
    }

    fn intern(&mut self, axes: Axes) -> u32 {
        self.axes.push(axes);
        self.axes.len() as u32 - 1
    }

    fn members(&self, root: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(root), move |&at| {
            Some(self.node(at).next).filter(|&it| it != root)
        })
    }

    #[inline]
    fn node(&self, step: u32) -> &Node {
        &self.nodes[(step - self.first) as usize]
    }

    #[inline]
    fn node_mut(&mut self, step: u32) -> &mut Node {
        &mut self.nodes[(step - self.first) as usize]
    }

    /// The tree with that root.
    #[inline]
    pub(super) fn tree(&self, root: u32) -> &Tree {
        &self.node(root).tree
    }

    /// The axes that a tree reduces.
    #[inline]
    pub(super) fn rows(&self, tree: &Tree) -> Option<&Axes> {
        tree.rows.map(|axes| &self.axes[axes as usize])
    }

    /// The axes of its tree's space that a step lacks.
    #[inline]
    pub(super) fn absent(&self, step: u32) -> Option<&Axes> {
        self.node(step).absent.map(|axes| &self.axes[axes as usize])
    }

    /// It halves the path as it goes, since steps that are not due join in chains of any length.
    #[inline]
    pub(super) fn root(&mut self, mut step: u32) -> u32 {
        while self.node(step).parent != step {
            let grandparent = self.node(self.node(step).parent).parent;
            (self.node_mut(step).parent, step) = (grandparent, grandparent);
        }
        step
    }
}
