//! Cases at the sizes of real models, where kernels take the paths that small cases never reach.
//!
//! Each is a [`Large`](crate::case::Large) call, so the oracle computes only a small case that the
//! call repeats, and yet every result is checked.

mod calls;
mod data;
mod shapes;

use fastrand::Rng;
use opdock::DType;
use opdock::check::work::{oracle_seconds, products};
use opdock::internal::testing;

pub(crate) use calls::Outline;
pub(crate) use data::drawn;

use super::{Callee, mix, sketch};
use crate::case::{Call, Case, Rewrite};
use crate::constraints::unmet_in;
use crate::description::Declared;
use shapes::Family;

/// The most multiply-adds in a case of the default run.
const PRODUCTS: f64 = (1_u64 << 31) as f64;
/// The most elements in an operand that the cut can shorten: of a named kernel, and of a program.
const ELEMENTS: [f64; 2] = [(1 << 23) as f64, (1 << 22) as f64];
/// The draws that a shape gets to be a valid call.
const ATTEMPTS: u64 = 8;
/// The cases of each program that has any, if its dtypes are those of models.
const PER_PROGRAM: usize = 2;

/// One case, before it is drawn.
#[derive(Clone)]
pub(crate) struct Plan {
    family: &'static Family,
    extents: Vec<i64>,
    /// Which of its shape's [copies](Family::copies) it is.
    copy: usize,
    /// The share of the default budget that it gets. With none, its extents are final.
    budget: Option<f64>,
    /// The oracle's seconds in the default budget.
    seconds: f64,
    rewrite: Option<Rewrite>,
    seed: u64,
}

/// Whether an operator has cases here.
pub(super) fn covers(operator: &opdock::Operator) -> bool {
    testing::form(operator).pointwise || shapes::family(operator.name()).is_some()
}

/// The cases of a callee, with that share of the default budget.
pub(super) fn plans(
    callee: &Callee<'_>,
    declared: &Declared,
    mut budget: f64,
    seed: u64,
) -> Vec<Plan> {
    let family = match callee {
        Callee::Program(program) if program.has_rows() => &shapes::ROWS,
        Callee::Kernel(operator, _) if !testing::form(operator).pointwise => {
            let Some(family) = shapes::family(operator.name()) else { return Vec::new() };
            family
        }
        _ => &shapes::POINTWISE,
    };
    let mut random = Rng::with_seed(seed);
    let is_half = matches!(callee, Callee::Kernel(_, DType::F16 | DType::BF16));
    let is_brief = is_half && budget <= 1.0;
    let mut all = Vec::new();
    for (later, shape) in family.shapes.iter().rev().enumerate() {
        let is_heavy = later < family.heavy && budget <= 1.0;
        match family.copies[usize::from(is_brief)] - usize::from(is_heavy) {
            1 => all.push((shape, random.usize(..2))),
            copies => all.extend((0..copies).map(|copy| (shape, copy))),
        }
    }
    let is_usual = |dtype: &DType| dtype.is_float() && *dtype != DType::F64;
    let count = match callee {
        Callee::Program(program) => {
            let is_of_models =
                sketch::dtypes(program).iter().all(|it| is_usual(it) || *it == DType::Bool);
            if is_of_models { PER_PROGRAM } else { 1 }.saturating_mul(budget.ceil() as usize)
        }
        Callee::Kernel(_, dtype)
            if is_usual(dtype) || !declared.dtypes.iter().any(is_usual) || budget > 1.0 =>
        {
            all.len()
        }
        // Models seldom compute in the other dtypes, which have no matrix units to be fast on.
        _ => {
            budget /= 4.0;
            let light = &family.shapes[..family.shapes.len() - family.heavy];
            all.retain(|it| light.contains(it.0));
            all.len().div_ceil(10)
        }
    };
    random.shuffle(&mut all);
    let rewrites =
        [Some(Rewrite::Upload), None, Some(Rewrite::Copy), None, Some(Rewrite::Program), None];
    let plan = |(index, (extents, copy)): (usize, (&&[i64], usize))| Plan {
        family,
        extents: extents.to_vec(),
        copy,
        budget: Some(budget),
        seconds: family.seconds[usize::from(is_brief || copy != 1)],
        rewrite: rewrites[index % rewrites.len()].filter(|_| matches!(callee, Callee::Kernel(..))),
        seed: random.u64(..),
    };
    all.into_iter().take(count).enumerate().map(plan).collect()
}

/// About half an extent, and as far off its tile as before.
fn halved(extent: i64) -> i64 {
    if extent < 128 { extent / 2 } else { extent / 128 * 64 + extent % 64 }
}

impl Plan {
    fn outline(&self, callee: &Callee<'_>, declared: &Declared) -> Option<Outline> {
        // A path for whole tiles may count on alignment too, so it meets some shifted operands.
        let placement = (declared, self.seed.is_multiple_of(if self.copy == 1 { 2 } else { 4 }));
        match callee {
            Callee::Program(program) => calls::launch(program, placement, self.seed, &self.extents),
            Callee::Defined(..) => None,
            &Callee::Kernel(operator, dtype) => (0..ATTEMPTS).find_map(|attempt| {
                let build = |builder: &mut _| (self.family.build)(builder, &self.extents);
                calls::kernel((operator, dtype), placement, mix((self.seed, attempt)), build)
            }),
        }
    }

    fn with(&self, index: usize, extent: i64) -> Self {
        let mut plan = self.clone();
        plan.extents[index] = extent;
        plan
    }

    /// How far a call is over its budget, and 0 if it is within it.
    fn excess(&self, call: &Call, budget: f64) -> f64 {
        let over = |amount: f64, most: f64| (amount / (most * budget)).ln().max(0.0);
        let most = ELEMENTS[usize::from(matches!(call, Call::Launch { .. }))];
        // A weight stays whole, so only a cut that shortens another operand counts.
        let elements: f64 =
            call.views().iter().map(|view| over(view.distinct() as f64, most)).sum();
        let mut allowed = (0..24).map(|step| self.seconds * budget * f64::from(1 << step));
        let seconds =
            allowed.find_map(|it| data::small_call(call, it)).map(|it| oracle_seconds(&it.1));
        let oracle = over(seconds.unwrap_or(f64::MAX), self.seconds);
        elements + oracle + over(products(call).unwrap_or(0.0), PRODUCTS)
    }

    /// Halves the extents that may be cut for as long as that helps. None falls below 2 before all
    /// have, since a stride that is never taken cannot be wrong.
    fn cut(mut self, budget: f64, outline: impl Fn(&Self) -> Option<Outline>) -> Option<Self> {
        let mut excess = self.excess(&outline(&self)?.call, budget);
        for (least, &index) in
            [2, 1].into_iter().flat_map(|it| self.family.cut.iter().map(move |index| (it, index)))
        {
            while excess > 0.0 && halved(self.extents[index]) >= least {
                let shorter = self.with(index, halved(self.extents[index]));
                match outline(&shorter).map(|it| self.excess(&it.call, budget)) {
                    Some(less) if less < excess - 0.2 || less == 0.0 => {
                        (self, excess) = (shorter, less)
                    }
                    _ => break,
                }
            }
        }
        Some(self)
    }

    /// Moves extents off their tiles, and one of them well away from any model's.
    fn vary(&mut self) {
        let mut random = Rng::with_seed(self.seed);
        let mut varied =
            Vec::from_iter(self.family.varied.iter().filter(|&&it| self.extents[it] > 4));
        random.shuffle(&mut varied);
        for (turn, &index) in varied.into_iter().enumerate().filter(|_| self.copy > 0) {
            let extent = &mut self.extents[index];
            *extent += if turn == 1 { *extent / 256 * 32 * random.i64(0..=2) } else { 0 };
            let steps: &[i64] = if *extent < 64 { &[1, 3] } else { &[-1, 1, 1, 3, 5, 9, 17, 33] };
            *extent +=
                if self.copy == 1 || turn == 0 { steps[random.usize(..steps.len())] } else { 0 };
        }
    }

    /// Moves extents to the nearest that the kernel's constraints allow.
    fn constrain(
        mut self,
        declared: &Declared,
        outline: impl Fn(&Self) -> Option<Outline>,
    ) -> Option<Self> {
        let unmet = |plan: &Self| outline(plan).map(|it| unmet_in(&it.call, declared));
        let mut left = unmet(&self)?;
        while let Some(&(constraint, extent)) = left.first() {
            let wanted = super::constrained::nearest(&constraint.extents, extent);
            let equal = (0..self.extents.len()).filter(|&index| self.extents[index] == extent);
            let moved = equal.map(|index| self.with(index, wanted));
            (self, left) = moved
                .filter_map(|it| Some((it.clone(), unmet(&it)?)))
                .find(|it| it.1.len() < left.len())?;
        }
        Some(self)
    }

    /// With its final extents, unless the callee takes no call of this shape.
    pub(crate) fn settled(&self, callee: &Callee<'_>, declared: &Declared) -> Option<Self> {
        let (outline, mut plan) = (|plan: &Self| plan.outline(callee, declared), self.clone());
        if let Some(budget) = plan.budget.take() {
            plan = plan.cut(budget, outline)?;
            plan.vary();
        }
        plan.constrain(declared, outline)
    }

    pub(crate) fn draw(&self, callee: &Callee<'_>, declared: &Declared) -> Option<Case> {
        let mut case =
            drawn(self.settled(callee, declared)?.outline(callee, declared)?, self.seed)?;
        case.large.as_mut()?.rewrite = self.rewrite;
        Some(case)
    }

    /// One way to make it simpler, or `None` if there are fewer ways. Its extents are final.
    pub(crate) fn simpler(&self, way: usize) -> Option<Self> {
        let Some(way) = way.checked_sub(1) else {
            return Some(Self { rewrite: None, ..self.clone() });
        };
        let others = self.family.varied.iter().filter(|it| !self.family.cut.contains(it));
        let &index = self.family.cut.iter().chain(others).nth(way)?;
        Some(self.with(index, halved(self.extents[index]).max(self.extents[index].min(1))))
    }

    pub(crate) fn is_simpler_than(&self, other: &Self) -> bool {
        let weight = |plan: &Self| (plan.extents.iter().sum::<i64>(), plan.rewrite.is_some());
        weight(self) < weight(other)
    }
}
