//! Turns a list of groups into as few kernel launches as it can.

use std::sync::Arc;

use opdock_plugin::{Groups, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::layout::{Layout, transposition};
use super::table::{self, Tiling};
use super::{Heat, Mode, Prepared, Variant, generate, interpreter};
use crate::cache::Built;
use crate::geometry::Geometry;
use crate::memory::Place;
use crate::submission::{Arguments, Submission};
use crate::{Argument, Backend, Buffer};

/// Less work than this gains nothing from packs, and so shares the program's general kernel.
const ELEMENTS_WORTH_PACKING: usize = 1024;

/// The kernel for some groups, and the bytecode if that is the interpreter.
type Chosen<'a, B> = (Arc<Built<B>>, Option<&'a [i64]>);

/// Groups that one launch serves. They have the same layout, and unless the backend has addresses,
/// each operand lies in the same allocation for all.
struct Batch<'a, B: Backend> {
    layout: Layout,
    groups: Groups<'a, Buffer<B::Memory>>,
    /// Which of `groups` it holds, and how each is divided.
    tilings: Vec<(usize, Tiling)>,
    kernel: Arc<Built<B>>,
    bytecode: Option<&'a [i64]>,
    /// It combines the totals that the batch before it left.
    finishing: bool,
}

pub(crate) fn launch<'a, B: Backend>(
    submission: &Submission<'_, B>,
    prepared: &'a Prepared,
    groups: Groups<'a, Buffer<B::Memory>>,
) -> Result<()> {
    let &Variant { mode, geometry } = submission.variant(&submission.gpu.program_variants)?;
    let geometry = geometry.within(submission.most_threads());
    let (reduces, outputs) = (prepared.program.reduces(), prepared.program.outputs().len());
    let mut scratch_words = 0;
    let mut batches = Vec::new();
    for (layout, members) in sort::<B>(prepared, groups, geometry) {
        let elements = members.iter().map(|&index| groups.get(index).numel()).sum();
        let (kernel, bytecode) = choose(submission, prepared, mode, layout, elements)?;
        submission.check_fit(&kernel)?;
        let run = geometry.run(elements / layout.width);
        let tile = |index: usize| {
            let group = groups.get(index);
            let tiling = match bytecode {
                _ if reduces => Tiling::reduction(prepared, &group, geometry, layout.width),
                _ if prepared.program.is_row_program() => {
                    Tiling::rows(prepared, &group, geometry, layout.width)
                }
                Some(_) => Tiling::elements(group.shape(), run),
                None if layout.staged != 0
                    && let Some((dimension, _)) = transposition(prepared, &group) =>
                {
                    Tiling::squares(group.shape(), dimension)
                }
                None => Tiling::map(group.shape(), layout.width, run * geometry.threads),
            };
            (index, tiling)
        };
        let tilings = members.into_iter().map(tile).collect();
        let mut batch = Batch::<B> { layout, groups, tilings, kernel, bytecode, finishing: false };
        while !batch.tilings.is_empty() {
            let unfinished =
                batch.tilings.iter_mut().filter(|_| reduces).filter_map(|(index, tiling)| {
                    Some((*index, tiling.finishing(geometry, outputs, &mut scratch_words)?))
                });
            let (tilings, kernel) = (unfinished.collect(), batch.kernel.clone());
            let next = Batch { tilings, kernel, finishing: true, ..batch };
            batches.push(std::mem::replace(&mut batch, next));
        }
    }
    let partials =
        (scratch_words > 0).then(|| submission.scratch(8 * scratch_words)).transpose()?;
    batches.iter().try_for_each(|batch| batch.enqueue(submission, prepared, geometry, partials))
}

/// While either the program's own kernel or the interpreter is being compiled, the other serves.
fn choose<'a, B: Backend>(
    submission: &Submission<'_, B>,
    prepared: &'a Prepared,
    mode: Mode,
    layout: Layout,
    elements: usize,
) -> Result<Chosen<'a, B>> {
    let (cache, device) = (&submission.gpu.cache, submission.capabilities());
    let (key, source) = ((prepared.digest, layout), || generate::source(prepared, layout));
    let compiled = || Ok((cache.get(&key, source)?, None));
    let can_interpret = mode != Mode::Compiled && i32::try_from(elements).is_ok();
    let Some(bytecode) = can_interpret.then(|| prepared.bytecode()).flatten() else {
        return compiled();
    };
    let interpreter_key = ("interpreter", layout.threads);
    let interpreter = || Ok(interpreter::source(device, layout.threads));
    if mode == Mode::Interpreted {
        return Ok((cache.get(&interpreter_key, interpreter)?, Some(bytecode)));
    }
    match prepared.heat(device, layout, elements) {
        Heat::Hot => compiled(),
        Heat::Warm if let Some(kernel) = cache.request(&key, source)? => Ok((kernel, None)),
        // The interpreter takes far longer to compile than any one program.
        _ => match cache.request(&interpreter_key, interpreter)? {
            Some(kernel) => Ok((kernel, Some(bytecode))),
            None => compiled(),
        },
    }
}

/// The indices of the groups that can share each launch.
fn sort<B: Backend>(
    prepared: &Prepared,
    groups: Groups<'_, Buffer<B::Memory>>,
    geometry: Geometry,
) -> Vec<(Layout, Vec<usize>)> {
    let elements: usize = groups.iter().map(|group| group.numel()).sum();
    let mut sorted = Vec::new();
    let mut positions = FxHashMap::default();
    for (index, group) in groups.iter().enumerate() {
        // Packs change the order of a sum, which should not depend on the rest of the list.
        let work = if prepared.program.has_rows() { group.numel() } else { elements };
        let layout = Layout::of(prepared, &group, geometry, work >= ELEMENTS_WORTH_PACKING);
        let regions: SmallVec<[*const B::Memory; 16]> = (prepared.operands(&group))
            .filter_map(|it| Some(it.operand.buffer?.at(0).memory))
            .filter(|memory| B::address(memory).is_none())
            .map(std::ptr::from_ref)
            .collect();
        let position = *positions.entry((layout, regions)).or_insert_with(|| {
            sorted.push((layout, Vec::new()));
            sorted.len() - 1
        });
        sorted[position].1.push(index);
    }
    sorted
}

impl<B: Backend> Batch<'_, B> {
    fn enqueue(
        &self,
        submission: &Submission<'_, B>,
        prepared: &Prepared,
        geometry: Geometry,
        partials: Option<Place<'_, B::Memory>>,
    ) -> Result<()> {
        let (mut table, blocks) =
            table::write::<B>(prepared, geometry, self.groups, &self.tilings, self.finishing);
        let places: SmallVec<[_; 16]> = (prepared.operands(&self.groups.get(self.tilings[0].0)))
            .map(|it| it.operand.buffer.map(|buffer| buffer.at(0)))
            .collect();
        // A parameter that the kernel will not use must still be filled.
        let filler = places.iter().rev().find_map(|place| *place).expect("a program has an output");
        let region = |memory| match B::address(memory) {
            Some(_) => Argument::Word(0),
            None => Argument::Memory(memory),
        };
        let mut arguments: Arguments<'_, _> = match self.bytecode {
            Some(bytecode) => {
                table.push(if prepared.program.has_rows() { self.layout.width as i64 } else { 1 });
                table.extend(bytecode);
                let slot = |k| places.get(k).copied().flatten().unwrap_or(filler);
                (0..interpreter::SLOTS).map(|k| region(slot(k).memory)).collect()
            }
            None => places.iter().flatten().map(|place| region(place.memory)).collect(),
        };
        let Place { memory, offset } = partials.unwrap_or(filler);
        arguments.extend([Argument::Memory(memory), Argument::Word(offset as i64)]);
        arguments.push(Argument::Table(&table));
        submission.enqueue(&self.kernel, blocks, &arguments)
    }
}
