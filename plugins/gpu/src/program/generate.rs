//! The source of a compiled program: its instructions and operands, for the frame in `generated.c`.

use std::fmt::{Display, Write};

use opdock_plugin::Result;
use opdock_plugin::program::{InputKind, Opcode, Program, Rate};

use super::layout::{HELD_PACKS, Layout, SQUARE};
use super::{Prepared, Total};
use crate::operation::{self, Operation};
use crate::source::Source;

const TABLE: &str = include_str!("table.c");
const FRAME: &str = include_str!("generated.c");
const TOTALS: &str = include_str!("totals.c");

/// The value of a macro that applies `X` to each entry.
pub(super) fn list(entries: impl IntoIterator<Item = impl Display>) -> String {
    entries.into_iter().map(|entry| format!("\nX({entry})")).collect()
}

/// A kernel's name tells a profiler's user whether it moves whole vectors.
fn frame(program: &Program, layout: Layout) -> Source {
    let (names, files): (_, &[&str]) = if program.is_row_program() {
        (["opdock_rows", "opdock_rows_packed"], &[TABLE, FRAME, TOTALS, include_str!("rows.c")])
    } else if program.reduces() {
        let files = &[TABLE, FRAME, TOTALS, include_str!("reduce.c")];
        (["opdock_reduce", "opdock_reduce_packed"], files)
    } else if layout.staged != 0 {
        (["opdock_transpose"; 2], &[TABLE, FRAME, include_str!("transpose.c")])
    } else {
        (["opdock_map", "opdock_map_packed"], &[TABLE, FRAME, include_str!("map.c")])
    };
    let entry = names[usize::from(layout.width > 1)];
    Source::new(entry, layout.threads, files).define("ENTRY", entry)
}

pub(super) fn source(prepared: &Prepared, layout: Layout) -> Result<Source> {
    let program = &prepared.program;
    let mut source = with_operands(frame(program, layout), prepared, layout);
    for (n, total) in prepared.totals.iter().enumerate() {
        source = source.reduction(n, total.reduction, program.type_of(total.operand))?;
    }
    let statements = statements(prepared)?;
    let (prologue, body) = statements.split_at(program.prologue_count());
    let source = source
        .index(layout.index)
        .define("WIDTH", layout.width)
        .define("PACK_ALIGNMENT", layout.alignment())
        .define("HELD", if layout.held { HELD_PACKS } else { 0 })
        .define("SQUARE", SQUARE)
        .define("SCALAR_COUNT", prepared.scalars.len())
        .define("TOTAL_COUNT", prepared.totals.len())
        .define("TOTALS(X)", totals(program, (0..).zip(&prepared.totals)))
        .define("PROLOGUE", prologue.concat());
    Ok(match program.is_row_program() {
        true => with_passes(source, prepared, &statements),
        false => source.define("BODY", body.concat()),
    })
}

fn totals<'a>(program: &Program, totals: impl Iterator<Item = (usize, &'a Total)>) -> String {
    list(totals.map(|(n, it)| format!("{n}, {}, v{}", program.type_of(it.operand), it.operand)))
}

fn with_operands(source: Source, prepared: &Prepared, layout: Layout) -> Source {
    let (inputs, outputs) = (prepared.program.inputs(), prepared.program.outputs());
    let [mut buffers, mut moving, mut staged, mut direct, mut stored, mut rows] =
        [const { Vec::new() }; 6];
    let tensor_step = |k: usize| match layout.width {
        1 => format!("{k}, Index, LAST_STRIDE({k})"),
        _ => format!("{k}, Index, {}", !layout.broadcast >> k & 1),
    };
    for (k, input) in inputs.iter().enumerate() {
        let entry = format!("{k}, {}", input.dtype);
        match input.kind {
            InputKind::Position => moving.push(format!("{k}, i64, LAST_STRIDE({k})")),
            InputKind::Uniform => {}
            _ => moving.push(tensor_step(k)),
        }
        match input.kind {
            InputKind::Tensor if layout.staged >> k & 1 == 1 => staged.push(entry.clone()),
            InputKind::Tensor => direct.push(entry.clone()),
            _ => {}
        }
        buffers.extend((input.kind != InputKind::Position).then_some(entry));
    }
    for (k, output) in (inputs.len()..).zip(outputs) {
        let (dtype, ty) = (output.dtype, output.dtype.loads_as());
        buffers.push(format!("{k}, {dtype}"));
        moving.push(tensor_step(k));
        let is_for_rows = prepared.program.is_row_program() && !prepared.is_walked(k);
        let list = if is_for_rows { &mut rows } else { &mut stored };
        list.push(format!("{k}, {dtype}, {ty}, v{}", output.value));
    }
    source
        .define("OPERAND_COUNT", inputs.len() + outputs.len())
        .define("STORES_ROWS", u8::from(!rows.is_empty()))
        .define("BUFFERS(X)", list(buffers))
        .define("MOVING(X)", list(moving))
        .define("STAGED(X)", list(staged))
        .define("DIRECT(X)", list(direct))
        .define("STORED(X)", list(stored))
        .define("ROW_STORED(X)", list(rows))
}

/// Each pass computes all that is known by then, and the compiler drops what it does not need.
fn with_passes(mut source: Source, prepared: &Prepared, statements: &[String]) -> Source {
    let (program, mut text) = (&prepared.program, String::new());
    let dependences = program.dependences();
    let chosen = |is_wanted: &dyn Fn(bool, usize) -> bool| -> String {
        let all = statements.iter().zip(&dependences).skip(program.prologue_count());
        let wanted = all.filter(|(_, it)| is_wanted(it.rate == Rate::Element, it.passes));
        wanted.map(|it| it.0.as_str()).collect()
    };
    let row_values = |pass| chosen(&|per_element, passes| !per_element && passes == pass);
    let mut first = 0;
    text += &row_values(0);
    for (pass, own) in prepared.totals.chunk_by(|a, b| a.pass == b.pass).enumerate() {
        let body = chosen(&|per_element, passes| per_element && passes <= pass);
        source = source
            .define(format_args!("TOTALS{pass}(X)"), totals(program, (first..).zip(own)))
            .define(format_args!("BODY{pass}"), body);
        let _ = write!(text, "\nPASS(TOTALS{pass}, BODY{pass}, {first}, {})", first + own.len());
        text += &row_values(pass + 1);
        first += own.len();
    }
    source.define("PASSES", text).define("BODY", chosen(&|per_element, _| per_element))
}

/// A statement for each instruction.
fn statements(prepared: &Prepared) -> Result<Vec<String>> {
    let (program, mut scalars) = (&prepared.program, 0);
    let mut statements = Vec::new();
    for (index, instruction) in program.instructions().iter().enumerate() {
        let (ty, immediate) = (instruction.ty, instruction.immediate);
        let value = match (Operation::of(program, instruction), instruction.opcode) {
            (_, Opcode::Reduce) => format!("from_word_{ty}(totals[{}])", prepared.total_of(index)),
            (Some(operation), _) => {
                let name = |n| instruction.operands().get(n).map(|value| format!("v{value}"));
                let names = [0, 1, 2].map(|n| name(n).unwrap_or_default());
                operation.expression(names.each_ref().map(String::as_str))?
            }
            (_, Opcode::Constant) => operation::literal(ty, operation::word(ty, immediate)),
            (_, Opcode::Scalar) => {
                scalars += 1;
                format!("SCALAR({}, {ty})", scalars - 1)
            }
            _ => {
                let input = program.inputs()[immediate as usize];
                match input.kind {
                    InputKind::Position => format!("POSITION({immediate})"),
                    InputKind::Uniform => format!("UNIFORM({immediate}, {})", input.dtype),
                    InputKind::Row => format!("ROW({immediate}, {})", input.dtype),
                    _ => format!("ELEMENT({immediate}, {})", input.dtype),
                }
            }
        };
        statements.push(format!("\nconst {ty} v{index} = {value};"));
    }
    Ok(statements)
}
