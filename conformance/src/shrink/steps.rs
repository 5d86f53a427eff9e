//! Ways to simplify a case. One may make it invalid, which the oracle then finds.

use std::collections::{BTreeMap, BTreeSet};

use opdock_plugin::program::{Instruction, Output, Program};

use crate::assemble::assemble;
use crate::case::{
    Argument, Call, Case, Code, Operand, Storage, View, kept_shape, per_row_outputs, row_major,
};
use crate::description::Declared;

/// Applies one of its choices, or gives `None` if it has fewer.
type Step = fn(&mut Case, usize) -> Option<()>;

pub(super) const ALL: [Step; 9] = [
    fewer_calls,
    fewer_entries,
    one_output,
    earlier_value,
    skip_instruction,
    shorter,
    lower_rank,
    compact,
    cut_tail,
];

/// The elements that stay on each side of a view that is laid out anew.
const GUARD: usize = 8;

fn fewer_calls(case: &mut Case, choice: usize) -> Option<()> {
    match choice {
        0 => case.threads = 0,
        1 => case.release = false,
        _ if case.calls.len() > 1 && choice - 2 < case.calls.len() => {
            drop(case.calls.remove(choice - 2))
        }
        _ => return None,
    }
    Some(())
}

/// The parts of a length to keep: all but a half, a quarter and so on, from either end.
fn part(length: usize, choice: usize) -> Option<std::ops::Range<usize>> {
    let cut = length.checked_shr(choice as u32 / 2 + 1).filter(|&cut| cut > 0)?;
    Some(if choice.is_multiple_of(2) { 0..length - cut } else { cut..length })
}

fn fewer_entries(case: &mut Case, choice: usize) -> Option<()> {
    for call in &mut case.calls {
        match call {
            Call::Launch { groups, .. } => *groups = groups[part(groups.len(), choice)?].to_vec(),
            Call::Kernel { args, outputs, .. } => {
                let length = args.values().map(|argument| argument.views().len()).max()?;
                let kept = part(length, choice)?;
                for argument in args.values_mut().chain(outputs) {
                    if let Argument::List(items) = argument
                        && items.len() == length
                    {
                        *items = items[kept.clone()].to_vec();
                    }
                }
            }
        }
    }
    Some(())
}

/// Gives each program one output, which `choose` makes of the old ones, with the index of its own.
fn with_output(case: &mut Case, choose: impl Fn(&Code) -> Option<(usize, Output)>) -> Option<()> {
    for call in &mut case.calls {
        let Call::Launch { program, groups } = call else { return None };
        let (index, output) = choose(program)?;
        let Ok((pruned, inputs, scalars)) =
            assemble(program.instructions(), program.inputs(), &[output])
        else {
            continue;
        };
        for group in groups {
            let operands = inputs.iter().copied().chain([program.inputs().len() + index]);
            group.operands = operands.map(|operand| group.operands[operand].clone()).collect();
            group.scalars = scalars.iter().map(|&scalar| group.scalars[scalar].clone()).collect();
            // An earlier value may be one for each row. Part of an input cannot be its output.
            if let [inputs @ .., Operand::Tensor(output)] = &mut group.operands[..]
                && per_row_outputs(&pruned)[0]
                && !inputs.iter().any(|input| input.view() == Some(&*output))
            {
                output.shape = kept_shape(&group.shape, group.reduced);
            }
        }
        program.0 = pruned;
    }
    Some(())
}

fn one_output(case: &mut Case, choice: usize) -> Option<()> {
    with_output(case, |program| Some((choice, *program.outputs().get(choice)?)))
}

/// Stores an earlier value of the same type in place of the output's own.
fn earlier_value(case: &mut Case, choice: usize) -> Option<()> {
    with_output(case, |program| {
        let Output { value, dtype, reduction, .. } = program.outputs()[0];
        let earlier =
            (0..value).filter(|&id| program.type_of(id) == dtype.loads_as()).nth(choice)?;
        Some((0, Output::new(earlier, dtype, reduction)))
    })
}

/// Lets the readers of one instruction read its first operand, which has the same type.
fn skip_instruction(case: &mut Case, choice: usize) -> Option<()> {
    for call in &mut case.calls {
        let Call::Launch { program, .. } = call else { return None };
        let mut skippable = (0..).zip(program.instructions()).filter_map(|(id, at)| {
            Some((id, *at.operands().first().filter(|&&first| program.type_of(first) == at.ty)?))
        });
        let (skipped, operand) = skippable.nth(choice)?;
        let instructions = program.instructions().iter().map(|at| {
            let operands = at.operands().iter().map(|&id| if id == skipped { operand } else { id });
            Instruction::new(at.opcode, at.ty, &Vec::from_iter(operands), at.immediate)
        });
        let (inputs, outputs) = (program.inputs().into(), program.outputs().into());
        let shorter = Program::new(instructions.collect(), inputs, outputs, program.scalar_count());
        program.0 = shorter.unwrap_or_else(|_| program.0.clone());
    }
    one_output(case, 0)
}

/// Every shape in a case, with the offset and strides that go with it.
fn each_geometry(
    case: &mut Case,
    mut change: impl FnMut(&mut Vec<i64>, Option<(&mut i64, &mut Vec<i64>)>),
) {
    for call in &mut case.calls {
        call.views_mut()
            .into_iter()
            .for_each(|view| change(&mut view.shape, Some((&mut view.offset, &mut view.strides))));
        let Call::Launch { groups, .. } = call else { continue };
        for group in groups {
            for operand in &mut group.operands {
                if let Operand::Position { position, strides } = operand {
                    change(&mut group.shape.clone(), Some((position, strides)));
                }
            }
            change(&mut group.shape, None);
        }
    }
}

/// Cuts all dimensions of one extent alike, which keeps most calls valid.
fn shorter(case: &mut Case, choice: usize) -> Option<()> {
    let mut extents = BTreeSet::new();
    each_geometry(case, |shape, _| extents.extend(shape.iter().copied()));
    let parts = |&extent: &i64| {
        (0..).map_while(move |choice| Some((extent, part(extent as usize, choice)?)))
    };
    let (old, kept) = extents.iter().rev().flat_map(parts).nth(choice)?;
    each_geometry(case, |shape, mut layout| {
        for (dim, extent) in shape.iter_mut().enumerate().filter(|(_, extent)| **extent == old) {
            *extent = kept.len() as i64;
            if let Some((offset, strides)) = &mut layout {
                **offset += kept.start as i64 * strides[dim];
            }
        }
    });
    Some(())
}

/// Drops the dimensions of one element from an elementwise launch.
fn lower_rank(case: &mut Case, choice: usize) -> Option<()> {
    let elementwise =
        |call: &Call| matches!(call, Call::Launch { program, .. } if !program.has_rows());
    (choice == 0 && case.calls.iter().all(elementwise)).then_some(())?;
    each_geometry(case, |shape, mut layout| {
        while let Some(dim) =
            shape.iter().position(|&extent| extent == 1).filter(|_| shape.len() > 1)
        {
            shape.remove(dim);
            layout.iter_mut().for_each(|(_, strides)| _ = strides.remove(dim));
        }
    });
    Some(())
}

/// Moves one view to a storage of its own: contiguous at its start, or else with its strides and a
/// small offset.
fn compact(case: &mut Case, choice: usize) -> Option<()> {
    let old: View = case.views_mut().nth(choice / 2)?.clone();
    let source = &case.storages[old.storage];
    let new = match choice % 2 {
        0 => View {
            storage: case.storages.len(),
            offset: 0,
            strides: row_major(&old.shape),
            shape: old.shape.clone(),
        },
        _ => {
            View { storage: case.storages.len(), offset: old.offset % GUARD as i64, ..old.clone() }
        }
    };
    let padding = source.element(source.len() - 1).repeat(new.end() as usize + GUARD);
    let mut storage = Storage::new(source.dtype, padding);
    for (from, to) in old.positions().zip(new.positions()) {
        storage.element_mut(to).copy_from_slice(source.element(from));
    }
    case.storages.push(storage);
    case.views_mut().filter(|view| **view == old).for_each(|view| *view = new.clone());
    Some(())
}

fn cut_tail(case: &mut Case, choice: usize) -> Option<()> {
    let end =
        case.views_mut().filter(|view| view.storage == choice).map(|view| view.end()).max()?;
    let storage = &mut case.storages[choice];
    storage.bytes.truncate((end as usize + GUARD) * storage.dtype.size());
    Some(())
}

/// Copies the views that a kernel does not take as they now are, as the host would.
pub(super) fn stage(case: &mut Case, declared: &Declared) {
    let views: Vec<View> = case.views_mut().map(|view| view.clone()).collect();
    let contiguous =
        case.calls.iter().filter(|call| call.kernel().starts_with("core::")).flat_map(|call| {
            match call {
                Call::Kernel { outputs, .. } => {
                    outputs.iter().flat_map(Argument::views).cloned().collect()
                }
                Call::Launch { .. } => Vec::new(),
            }
        });
    let contiguous: Vec<View> = contiguous.collect();
    for (index, view) in views.iter().enumerate() {
        let bytes = view.offset as usize * case.storages[view.storage].dtype.size();
        let any_strides = declared.strided && !contiguous.contains(view);
        if !bytes.is_multiple_of(declared.alignment)
            || !(any_strides || view.strides == row_major(&view.shape))
        {
            compact(case, 2 * index);
        }
    }
}

pub(super) fn drop_unused_storages(case: &mut Case) {
    let mut renumbered = BTreeMap::new();
    for view in case.views_mut() {
        let next = renumbered.len();
        view.storage = *renumbered.entry(view.storage).or_insert(next);
    }
    let old = std::mem::take(&mut case.storages).into_iter().enumerate();
    let kept: BTreeMap<_, _> =
        old.filter_map(|(index, storage)| Some((*renumbered.get(&index)?, storage))).collect();
    case.storages = kept.into_values().collect();
}
