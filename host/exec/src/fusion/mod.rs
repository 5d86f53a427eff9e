//! Plans the launches of pending steps, and launches nothing.
//!
//! [`forest`] finds the steps that can be one program, [`groups`] what that runs over and stores, and
//! [`program`] writes it. Groups of one level that are built alike share a launch, so a list stays a
//! list.

mod batch;
mod forest;
mod groups;
mod program;
mod space;
mod trace;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
use opdock_base::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) use batch::Batch;
pub(crate) use groups::MOST_OUTPUTS;
pub(crate) use program::{Part, Target};

use self::batch::Placement;
use self::groups::{FusionGroup, Member};
use self::program::{Pattern, Stage};
use crate::graph::{Graph, Liveness, Use};
use crate::list::distinct;
use crate::submit::lru;

const CACHED_PATTERNS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Keeps fused programs by their structure, so that a training loop plans and compiles once.
pub(crate) struct Planner(LruCache<Pattern, Arc<[Part]>, FxBuildHasher>);

impl Default for Planner {
    fn default() -> Self {
        Self(lru(CACHED_PATTERNS))
    }
}

impl Planner {
    /// The launches of those steps that are due, in an order that their dependencies allow.
    pub(crate) fn plan(
        &mut self,
        graph: &Graph,
        liveness: &Liveness,
        steps: Range<u32>,
        target: &Target<'_>,
    ) -> Result<Vec<Batch>> {
        let mut batches: Vec<Batch> = Vec::new();
        // A cheap key for a group's level and structure. It has indices into this graph's programs,
        // so it means nothing in the next graph.
        let mut indices: FxHashMap<Vec<u64>, usize> = FxHashMap::default();
        let (mut key, mut operands) = (Vec::new(), Vec::new());
        for group in groups::find(graph, liveness, steps, target.max_row) {
            key.clear();
            key.extend([group.level, group.reduced, group.holds_rows.into()].map(u64::from));
            for member in &group.members {
                let step = graph.step(member.step);
                let operator = graph.caller(step).operator.as_ptr().addr() as u64;
                key.extend([step.program.into(), operator, member.stored]);
                let uses = graph.operands(step).iter();
                key.extend(
                    uses.map(|it| u64::from(number(&mut operands, graph, &group, member, it))),
                );
            }
            key.extend(broadcasts(&group, &operands).map(u64::from));
            let index = match indices.get(&key) {
                Some(&index) => index,
                None => {
                    batches.push(self.empty_batch(graph, &group, target)?);
                    *indices.entry(key.clone()).or_insert(batches.len() - 1)
                }
            };
            batches[index].push(group, &mut operands);
        }
        Ok(batches)
    }

    /// A batch for groups like this one.
    fn empty_batch(
        &mut self,
        graph: &Graph,
        group: &FusionGroup,
        target: &Target<'_>,
    ) -> Result<Batch> {
        let (mut operands, mut stages) = (Vec::new(), Vec::new());
        for member in &group.members {
            let step = graph.step(member.step);
            let mut numbered = |uses: &[Use]| {
                uses.iter().map(|it| number(&mut operands, graph, group, member, it)).collect()
            };
            let (inputs, outputs) = (numbered(graph.inputs(step)), numbered(graph.outputs(step)));
            let program = graph.program(step).clone();
            stages.push(Stage { program, inputs, outputs, stored: member.stored });
        }
        let pattern = Pattern {
            stages,
            broadcasts: broadcasts(group, &operands).collect(),
            reduced: group.reduced,
            holds_rows: group.holds_rows,
        };
        let operators =
            distinct(group.members.iter().map(|it| graph.caller(graph.step(it.step)).operator));
        let fuse = |pattern: &Pattern| pattern.fuse(target).map(Arc::from);
        let parts = self.0.try_get_or_insert_with_key(pattern, fuse)?.clone();
        Ok(Batch::new(parts, operators.into()))
    }
}

/// The number of an operand among those of its group, to which it is added if it is new.
#[inline]
fn number(
    operands: &mut Vec<Placement>,
    graph: &Graph,
    group: &FusionGroup,
    member: &Member,
    operand @ &Use { slot, place, .. }: &Use,
) -> u32 {
    let broadcast = group.broadcast(graph, member, operand);
    let known = operands.iter().position(|it| (it.slot, it.broadcast) == (slot, broadcast));
    known.unwrap_or_else(|| {
        operands.push(Placement { slot, place, broadcast });
        operands.len() - 1
    }) as u32
}

/// How each operand is broadcast, if the program depends on that. That of an elementwise group of
/// one shape does not, so the tensors of a list share a launch whatever their ranks.
#[inline]
fn broadcasts(group: &FusionGroup, operands: &[Placement]) -> impl Iterator<Item = u32> {
    let matters = group.reduced != 0 || group.shape.is_some();
    operands[..if matters { operands.len() } else { 0 }].iter().map(|it| it.broadcast)
}
