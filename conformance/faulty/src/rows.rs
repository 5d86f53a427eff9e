//! Row programs, run as one launch for each reduction, so that a defect can step in between them.

use std::cell::RefCell;

use opdock_plugin::program::{Input, InputKind, Opcode, Output, Program, Rate};
use opdock_plugin::{Reduction, Result};

use crate::group::Group;
use crate::view::View;
use crate::writer::Writer;

/// The longest row of the base device. It is no power of two, as shared memory seldom leaves one.
pub(crate) const MAX_ROW: i64 = 12_000;

/// The launches that one group of a row program becomes.
pub(crate) struct Cut {
    /// In order, each into a temporary that the later launches read.
    pub(crate) reductions: Vec<Group>,
    /// Stores the outputs that have one element for each row. Its rows have one element.
    pub(crate) per_row: Option<Group>,
    /// Stores the other outputs.
    pub(crate) per_element: Option<Group>,
}

impl Cut {
    pub(crate) fn new(group: &Group) -> Self {
        let (program, reductions) = without_reductions(&group.program);
        let one_row = group.outputs[0].first_of_rows(group.reduced);
        let totals =
            reductions.iter().map(|total| one_row.like(total.dtype).expanded(group.shape()));
        let inputs: Vec<View> = group.inputs.iter().cloned().chain(totals).collect();
        let launch = |stores: Vec<(Output, View)>, reduced| {
            let (outputs, views) = stores.into_iter().unzip();
            let (instructions, read) = (program.instructions().into(), program.inputs().into());
            // There is no program without an output.
            let program = Program::new(instructions, read, outputs, program.scalar_count()).ok()?;
            let (inputs, scalars) = (inputs.clone(), group.scalars.clone());
            Some(Group { program: program.into(), inputs, outputs: views, reduced, scalars })
        };
        let dependences = group.program.dependences();
        let stores = |per_element: bool| {
            let rates =
                group.program.outputs().iter().map(|at| dependences[at.value as usize].rate);
            let all = program.outputs().iter().copied().zip(group.outputs.iter().cloned());
            let chosen = all.zip(rates).filter(|(_, rate)| (*rate == Rate::Element) == per_element);
            launch(chosen.map(|(store, _)| store).collect(), 0)
        };
        let mut per_row = stores(false);
        let views = per_row.iter_mut().flat_map(Group::views_mut);
        views.for_each(|view| *view = view.first_of_rows(group.reduced));
        let totals = reductions.into_iter().zip(inputs[group.inputs.len()..].iter().cloned());
        let reductions = totals.filter_map(|total| launch(vec![total], group.reduced)).collect();
        Self { reductions, per_row, per_element: stores(true) }
    }

    pub(crate) fn run(self) -> Result<()> {
        self.run_with(|reduction| reduction.run())
    }

    /// Runs it, and each reduction by `reduce`.
    pub(crate) fn run_with(mut self, reduce: impl FnMut(Group) -> Result<()>) -> Result<()> {
        self.reductions.drain(..).try_for_each(reduce)?;
        // Either launch may overwrite an input of the other.
        for input in self.per_row.iter_mut().flat_map(|group| group.inputs_of(InputKind::Tensor)) {
            *input = input.staged();
        }
        self.per_element.iter().chain(&self.per_row).try_for_each(Group::run)
    }
}

impl Group {
    /// How one of a [`Cut`]'s reductions combines its terms.
    pub(crate) fn reduction(&self) -> Option<Reduction> {
        self.program.outputs()[0].reduction
    }
}

/// The program with a further input in place of each reduction, and for each of these, the output
/// that computes it.
fn without_reductions(program: &Program) -> (Program, Vec<Output>) {
    let reductions = RefCell::new(Vec::new());
    let mut writer = Writer::rewriting(program, |w, step| {
        if step.opcode != Opcode::Reduce {
            return w.keep(step);
        }
        let mut reductions = reductions.borrow_mut();
        reductions.push((step.a, step.ty.dtype(), Reduction::from_code(step.immediate as u32)));
        w.push(Opcode::Input, step.ty, &[], (program.inputs().len() + reductions.len() - 1) as u64)
    });
    let reductions = reductions.into_inner();
    for input in writer.inputs.iter_mut().filter(|input| input.kind == InputKind::Row) {
        input.kind = InputKind::Tensor;
    }
    // Their terms are outputs for now, so that the writer keeps track of them.
    for &(term, dtype, _) in &reductions {
        writer.inputs.push(Input::new(InputKind::Tensor, dtype));
        writer.outputs.push(Output::new(term, dtype, None));
    }
    let cut = writer.finish();
    let terms = cut.outputs()[program.outputs().len()..].iter().zip(reductions);
    let totals = terms.map(|(term, (_, dtype, how))| Output::new(term.value, dtype, how)).collect();
    (cut, totals)
}
