//! A dry run's events as a tree of text.

use opdock_plugin::program::{Opcode, Program};

use crate::profile::{Event, Kind};

/// A program of up to this many instructions is listed in full, if it is all that a call launches.
const LISTED: usize = 40;

/// The lines for all that the outermost call was made of.
pub(super) fn lines(events: &[Event]) -> Vec<String> {
    let launches = events.iter().filter(|event| event.kind == Kind::Launch).count();
    // An event ends after those within it, so they are the last ones here.
    let mut ended: Vec<(usize, Vec<String>)> = Vec::new();
    for event in events.iter().filter(|event| event.kind != Kind::Compile) {
        let first_part =
            ended.iter().rposition(|part| part.0 <= event.depth).map_or(0, |at| at + 1);
        let mut parts = joined(ended.split_off(first_part));
        if let Some(program) = &event.program
            && launches == 1
            && program.instructions().len() <= LISTED
        {
            parts.extend(program.to_string().lines().map(String::from));
        }
        ended.push(match (event.depth, event.kind) {
            (0, Kind::Operator) => (0, parts),
            (depth, _) => {
                let indented = parts.into_iter().map(|line| format!("  {line}"));
                (depth, [title(event)].into_iter().chain(indented).collect())
            }
        });
    }
    joined(ended)
}

/// With a part that repeats given once.
fn joined(parts: Vec<(usize, Vec<String>)>) -> Vec<String> {
    let runs = parts.chunk_by(|a, b| a == b).map(|run| {
        let mut lines = run[0].1.clone();
        if let (Some(title), 2..) = (lines.first_mut(), run.len()) {
            *title += &format!(", {} times", run.len());
        }
        lines
    });
    runs.flatten().collect()
}

fn title(event: &Event) -> String {
    match (event.kind, &event.program, event.args.route) {
        (_, Some(program), _) => format!("launch a program: {}", summary(program)),
        (Kind::Launch, ..) => format!("launch {}", event.name),
        (_, _, Some(route)) => format!("{} ({route})", event.name),
        _ => event.name.to_string(),
    }
}

/// The kinds of instruction that it computes with, and its reductions.
fn summary(program: &Program) -> String {
    let opcodes = program.instructions().iter().map(|instruction| instruction.opcode);
    let computed = opcodes.filter(|opcode| opcode.arity() > 0).map(|it| Opcode::name(it).into());
    let reductions = program.outputs().iter().filter_map(|output| output.reduction);
    let mut steps: Vec<String> = Vec::new();
    for step in computed.chain(reductions.map(|reduction| format!("reduce by {reduction}"))) {
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
    match (steps.is_empty(), program.inputs().is_empty()) {
        (true, true) => "fill".into(),
        (true, false) => "copy".into(),
        _ => steps.join(", "),
    }
}
