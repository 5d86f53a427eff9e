//! Draws the cases for what a driver claims.
//!
//! A [`Batch`] is one kernel in one dtype, or one program. Each of its cases has a [`Style`]: the
//! styles are swept in a fixed order, and the seed decides the rest. Or each has a [`Plan`], and
//! the size of a real model.

mod constrained;
mod contraction;
mod core;
mod data;
mod defined;
mod launch;
mod layout;
mod models;
mod operator;
mod programs;
mod rows;
mod sequence;
mod shape;
mod sketch;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use anyhow::Context;
use fastrand::Rng;
use opdock::internal::testing;
use opdock::{DType, Operator};
use opdock_plugin::program::Program;
use rustc_hash::FxBuildHasher;

use crate::assemble::assemble;
use crate::case::{Case, PROGRAMS, ROW_PROGRAMS};
use crate::defined::Defined;
use crate::description::{Declared, Description};
use data::Palette;
use layout::Arrangement;
pub(crate) use models::{Outline, Plan, drawn};
use sequence::Sequence;
use shape::{Scale, VERY_LONG};

/// What the cases of a batch call.
#[derive(Clone)]
pub(crate) enum Callee<'a> {
    Kernel(&'static Operator, DType),
    Defined(&'a Defined, DType),
    Program(Program),
}

pub(crate) struct Batch<'a> {
    pub(crate) declared: &'a Declared,
    pub(crate) callee: Callee<'a>,
    /// The claims that its cases count for.
    pub(crate) dtypes: Vec<DType>,
    /// It has cases of one of these kinds only.
    styles: Vec<Style>,
    plans: Vec<Plan>,
    seed: u64,
}

/// How much a run does.
#[derive(Clone, Copy)]
pub(crate) struct Depth {
    pub(crate) thorough: bool,
    /// It runs one case in this many, for a slow device.
    pub(crate) every: usize,
}

impl Depth {
    /// Its share of the default run's budget for one large case.
    pub(crate) fn budget(self) -> f64 {
        (if self.thorough { 8.0 } else { 1.0 }) / (self.every as f64).powi(2)
    }
}

/// What a case is about.
#[derive(Clone, Copy)]
struct Style {
    scale: Scale,
    palette: Palette,
    arrangement: Arrangement,
    gap: Option<Distance>,
    /// The entries of a list or the groups of a launch, if it takes several.
    entries: usize,
    sequence: Sequence,
    /// It keeps to the kernel's constraints, as a host does that knows them.
    constrained: bool,
    /// Its place in a series that leaves a choice to no seed, such as a core kernel's reduction.
    focus: Option<usize>,
    /// Counts the cases of the batch, for whatever else a kernel has to sweep.
    turn: usize,
}

/// How an operand reaches beyond 32 bits.
#[derive(Clone, Copy)]
struct Distance {
    bytes: i64,
    /// By a stride if it can, and else by its offset.
    crossed: bool,
}

/// One case while it is drawn.
struct Draw<'a> {
    random: Rng,
    declared: &'a Declared,
    style: Style,
    case: Case,
    /// For each dtype, the storage that further operands may join.
    shared: BTreeMap<DType, usize>,
}

impl Draw<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        data::pick(&mut self.random, choices)
    }
}

/// A seed that depends on nothing but these, so that a filter changes no case.
pub(crate) fn mix(parts: impl Hash) -> u64 {
    Rng::with_seed(FxBuildHasher.hash_one(parts)).u64(..)
}

/// How much of each kind a batch has.
#[derive(Clone, Copy)]
struct Effort {
    /// Cases that sweep scales, palettes and arrangements.
    sweep: usize,
    /// Its operands: each gets cases in which it alone is strided, or far away.
    operands: usize,
    /// It also has the cases that are slow: very long ones, long lists and threads.
    slow: bool,
    /// It has a case that is longer than 65,535 work groups of 256.
    huge: bool,
    /// It has one as long that repeats a short one, which is far cheaper to judge.
    tiled: bool,
    /// It also has cases whose rows have about this many elements, the most that the driver takes.
    longest_row: Option<i64>,
    /// It has large samples, since no model's shapes are known for it.
    large: bool,
}

/// The batches for all that a driver claims and this release knows. The small cases come first,
/// since a fault is easier to read in one.
pub(crate) fn batches<'d>(driver: &'d Description, seed: u64, depth: Depth) -> Vec<Batch<'d>> {
    let (mut batches, mut large, thorough) = (Vec::new(), Vec::new(), depth.thorough);
    let mut add = |declared, callee: Callee<'d>, dtypes: Vec<DType>, effort: Effort, seed| {
        let mut styles = styles(driver, effort, &dtypes, thorough, seed);
        core::add_styles(declared, &mut styles);
        constrained::add_styles(declared, &mut styles);
        let plans = match &callee {
            Callee::Defined(..) => Vec::new(),
            Callee::Program(program) if !program.has_rows() && !effort.slow => Vec::new(),
            _ => models::plans(&callee, declared, depth.budget(), seed),
        };
        let small = Batch { declared, callee, dtypes, styles, plans: Vec::new(), seed };
        let (callee, dtypes) = (small.callee.clone(), small.dtypes.clone());
        large.push(Batch { callee, dtypes, styles: Vec::new(), plans, ..small });
        batches.push(small);
    };
    for declared in &driver.kernels {
        let defined = driver.defined(&declared.name);
        let operator = defined.map(|it| it.operator).or(testing::operator_of(&declared.name));
        let Some(operator) = operator else { continue };
        let (operands, pointwise) = operator::operands(operator);
        for (index, &dtype) in declared.dtypes.iter().enumerate() {
            let huge = (pointwise || declared.name.starts_with("core::")) && thorough && index == 0;
            let tiled = pointwise && (thorough || index == 0);
            let effort = Effort {
                sweep: 66,
                operands,
                slow: true,
                huge,
                tiled,
                longest_row: None,
                large: !models::covers(operator) && (thorough || index == 0 || dtype == DType::F32),
            };
            let seed = mix((seed, &declared.name, dtype));
            let callee =
                defined.map_or(Callee::Kernel(operator, dtype), |it| Callee::Defined(it, dtype));
            add(declared, callee, vec![dtype], effort, seed);
        }
    }
    if let Some(limits) = &driver.programs {
        let programs = programs::all(limits, mix((seed, PROGRAMS)), thorough);
        for (index, (program, effort)) in programs.into_iter().enumerate() {
            let dtypes = sketch::dtypes(&program);
            add(&limits.declared, Callee::Program(program), dtypes, effort, mix((seed, index)));
        }
        if let Some(declared) = &limits.rows {
            let seed = mix((seed, ROW_PROGRAMS));
            let programs = rows::all(limits, declared, seed, thorough);
            for (index, (program, effort)) in programs.into_iter().enumerate() {
                let dtypes = sketch::dtypes(&program);
                add(declared, Callee::Program(program), dtypes, effort, mix((seed, index)));
            }
        }
    }
    batches.extend(large.into_iter().filter(|batch| batch.len() > 0));
    batches
}

fn styles(
    driver: &Description,
    effort: Effort,
    dtypes: &[DType],
    thorough: bool,
    seed: u64,
) -> Vec<Style> {
    use Arrangement::*;
    let plain = Style {
        scale: Scale::Small,
        palette: Palette::Moderate,
        arrangement: Plain,
        gap: None,
        entries: 1,
        sequence: Sequence::Single,
        constrained: true,
        focus: None,
        turn: 0,
    };
    // The first case is all about values, and the others start their cycles wherever the seed says.
    let mut styles = vec![Style { scale: Scale::Exactly(4099), palette: Palette::Mixed, ..plain }];
    let first = seed as usize % 10_000;
    styles.extend((first..first + effort.sweep * if thorough { 5 } else { 1 }).map(|turn| Style {
        scale: Scale::CYCLE[turn % Scale::CYCLE.len()],
        palette: Palette::CYCLE[turn % Palette::CYCLE.len()],
        arrangement: [Plain, Free, Shifted, One(turn / 7), Free, Shifted, Permuted][turn % 7],
        entries: [1, 2, 1, 3, 1][turn % 5],
        ..plain
    }));
    for operand in 0..effort.operands {
        let scales = if effort.slow {
            &[Scale::Tiled, Scale::Small, Scale::Deep][..]
        } else {
            &[Scale::Tiled]
        };
        styles.extend(scales.iter().map(|&scale| Style {
            scale,
            arrangement: One(operand),
            ..plain
        }));
    }
    for (operand, turn) in (0..effort.operands).flat_map(|at| (0..6).map(move |turn| (at, turn))) {
        let arrangement = Bent { operand, dim: turn / 2, repeats: turn % 2 == 0 };
        styles.push(Style { scale: Scale::Solid, arrangement, ..plain });
    }
    styles.push(Style { sequence: Sequence::Twins, scale: Scale::Boundary, ..plain });
    if let Some(longest) = effort.longest_row {
        let rows = [(longest, Plain), (longest, Free), (longest - 1, Shifted)];
        styles.extend(rows.map(|(length, arrangement)| Style {
            scale: Scale::Exactly(length.max(1)),
            palette: Palette::Small,
            arrangement,
            ..plain
        }));
    }
    if !effort.slow {
        return numbered(styles);
    }

    styles.extend([Sequence::Twins; 3].map(|sequence| Style {
        sequence,
        scale: Scale::Boundary,
        ..plain
    }));
    styles.extend([Plain, Plain, Plain, Plain, Permuted, Free].map(|arrangement| Style {
        sequence: Sequence::Siblings,
        scale: Scale::Solid,
        arrangement,
        ..plain
    }));
    styles.extend([Sequence::Released, Sequence::Threads].map(|sequence| Style {
        sequence,
        scale: Scale::Long,
        ..plain
    }));
    styles.extend([130, if thorough { 5000 } else { 1100 }].map(|entries| Style {
        entries,
        arrangement: Free,
        ..plain
    }));
    // A kernel may treat a list's first entry apart.
    let very_long =
        [(Palette::Counts, Plain, 2), (Palette::Moderate, Shifted, 2), (Palette::Small, Free, 1)];
    for (palette, arrangement, entries) in very_long {
        let lengths = if thorough { &[4099, VERY_LONG, 300_007][..] } else { &[4099, VERY_LONG] };
        styles.extend(lengths.iter().map(|&length| Style {
            scale: Scale::Exactly(length),
            palette,
            arrangement,
            entries,
            ..plain
        }));
    }
    if effort.large {
        let palettes = [Palette::Small, Palette::Moderate, Palette::Small, Palette::Unit];
        styles.extend(palettes.map(|palette| Style { scale: Scale::Large, palette, ..plain }));
    }
    if effort.tiled {
        styles.push(Style { sequence: Sequence::Tiled, scale: Scale::Exactly(4099), ..plain });
    }
    if effort.huge {
        styles.push(Style { scale: Scale::Exactly(65_535 * 256 + 4099), ..plain });
    }
    let size = dtypes.iter().map(|dtype| dtype.size() as i64).max().unwrap_or(1);
    let mut distances =
        if thorough { vec![1 << 31, 1 << 32, size << 31, size << 32] } else { vec![1 << 31] };
    distances.sort_unstable();
    distances.dedup();
    for bytes in distances.into_iter().filter(|&bytes| driver.can_hold(bytes as usize)) {
        for (operand, crossed) in
            (0..effort.operands).flat_map(|operand| [(operand, true), (operand, false)])
        {
            styles.push(Style {
                arrangement: One(operand),
                gap: Some(Distance { bytes, crossed }),
                ..plain
            });
        }
    }
    numbered(styles)
}

fn numbered(styles: Vec<Style>) -> Vec<Style> {
    styles.into_iter().enumerate().map(|(turn, style)| Style { turn, ..style }).collect()
}

impl Batch<'_> {
    pub(crate) fn len(&self) -> usize {
        self.styles.len() + self.plans.len()
    }

    /// The plan of a case that has the size of a real model.
    pub(crate) fn plan(&self, index: usize) -> Option<&Plan> {
        self.plans.get(index)
    }

    /// The same cases, for a kernel that declares something else.
    pub(crate) fn declaring<'d>(&'d self, declared: &'d Declared) -> Batch<'d> {
        let (callee, dtypes) = (self.callee.clone(), self.dtypes.clone());
        let (styles, plans) = (self.styles.clone(), self.plans.clone());
        Batch { declared, callee, dtypes, styles, plans, seed: self.seed }
    }

    /// Whether the distance of its results from the reference's says something of the driver. In a
    /// program of several steps, it mostly says how much they cancel.
    pub(crate) fn measures_accuracy(&self) -> bool {
        let Callee::Program(program) = &self.callee else { return true };
        let computed = |&id: &u32| program.instructions()[id as usize].opcode.arity() > 0;
        !program.instructions().iter().any(|at| at.operands().iter().any(computed))
    }

    /// A batch for each output of a program that has several.
    pub(crate) fn parts(&self) -> Vec<Self> {
        let Callee::Program(whole) = &self.callee else { return Vec::new() };
        let part = |output| {
            let (program, ..) =
                assemble(whole.instructions(), whole.inputs(), std::slice::from_ref(output))
                    .ok()?;
            let (dtypes, styles) = (sketch::dtypes(&program), self.styles.clone());
            (program.is_row_program() == whole.is_row_program()).then_some(Self {
                callee: Callee::Program(program),
                dtypes,
                styles,
                plans: Vec::new(),
                ..*self
            })
        };
        whole.outputs().iter().filter(|_| whole.outputs().len() > 1).filter_map(part).collect()
    }

    /// One attempt at a case. A sample may be invalid, and a later attempt may do better.
    pub(crate) fn draw(&self, index: usize, attempt: usize) -> Option<Case> {
        match self.plan(index) {
            Some(plan) => (attempt == 0).then(|| plan.draw(&self.callee, self.declared))?,
            None => self.draw_in(self.styles[index], mix((self.seed, index, attempt))),
        }
    }

    /// A case like that one, but with no extent over `length` by design.
    pub(crate) fn draw_shorter(&self, index: usize, length: i64, attempt: usize) -> Option<Case> {
        let style = Style { scale: Scale::Exactly(length), ..*self.styles.get(index)? };
        self.draw_in(style, mix((self.seed, index, length, attempt)))
    }

    /// Says why, if the definition of a vendor's operator does not take one of its samples.
    pub(crate) fn check_samples(&self) -> anyhow::Result<()> {
        let Callee::Defined(defined, dtype) = self.callee else { return Ok(()) };
        (0..defined.samples.len()).try_for_each(|turn| {
            let style =
                Style { scale: Scale::Solid, palette: Palette::Moderate, turn, ..self.styles[0] };
            let values = self.start(style, 0).defined_values(defined, dtype).map(drop);
            values.with_context(|| {
                format!("the definition of {} fails on sample {turn}", self.declared.name)
            })
        })
    }

    fn start(&self, style: Style, seed: u64) -> Draw<'_> {
        let (case, shared) = Default::default();
        Draw { random: Rng::with_seed(seed), declared: self.declared, style, case, shared }
    }

    fn draw_in(&self, style: Style, seed: u64) -> Option<Case> {
        let mut draw = self.start(style, seed);
        let call = match &self.callee {
            Callee::Program(program) => draw.launch(program),
            &Callee::Defined(defined, dtype) => draw.defined_call(defined, dtype)?,
            &Callee::Kernel(operator, dtype) => draw.kernel_call(operator, dtype)?,
        };
        Some(draw.sequence(call))
    }
}
