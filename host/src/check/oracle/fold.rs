//! The bounds of a reduction, whatever its order.

use opdock_driver::reference::arithmetic::{combine, identity};
use opdock_plugin::program::Opcode;
use opdock_plugin::{DType, Reduction, Type};

use super::{Estimate, Format, Freedom, Interval, Rules};

/// Reduces each row of a stream of terms.
pub(super) struct RowFolds {
    empty: Fold,
    current: Fold,
    length: usize,
}

impl RowFolds {
    pub(super) fn new(empty: Fold, length: usize) -> Self {
        Self { current: empty.clone(), empty, length }
    }

    /// Takes the next term, and gives the result of the row if this ends it.
    #[inline(always)]
    pub(super) fn push(&mut self, term: Estimate) -> Option<Estimate> {
        self.current.push(term);
        let is_whole = self.current.count == self.length;
        is_whole.then(|| std::mem::replace(&mut self.current, self.empty.clone()).result())
    }
}

/// A reduction in progress.
#[derive(Clone)]
pub(super) struct Fold {
    reduction: Reduction,
    ty: Type,
    rules: Rules,
    word: u64,
    count: usize,
    /// The terms of a sum that are exactly zero. Adding one rounds nothing.
    zeros: usize,
    /// Combined in f64. For an integer, as in an [`Estimate`].
    total: Interval,
    /// How far a partial result can get above and below the identity: by the sum of the terms on
    /// that side, or for a product, of their logarithms.
    rise: f64,
    fall: f64,
    /// Every term is an exact multiple of this power of two; 0 if one is inexact.
    quantum: f64,
}

/// The lowest bit of a finite number that is not 0.
pub(super) fn lowest_bit(value: f64) -> f64 {
    let ulp = Format::of(DType::F64).ulp(value);
    ulp * (1_u64 << (value.to_bits() | 1 << 52).trailing_zeros()) as f64
}

impl Fold {
    pub(super) fn new(reduction: Reduction, ty: Type, rules: Rules) -> Self {
        let word = identity(reduction, ty);
        let total = Estimate::exact(ty, word).allowed;
        let (rise, fall, quantum) = (0.0, 0.0, f64::INFINITY);
        Self { reduction, ty, rules, word, count: 0, zeros: 0, total, rise, fall, quantum }
    }

    /// A sum of `count` terms that are not zero: the reference's value and all that their exact sum
    /// may be, the sum of their magnitudes, and a power of two that divides each, or else 0.
    pub(super) fn of_sum(
        ty: Type,
        rules: Rules,
        (value, total): (f64, Interval),
        [size, quantum]: [f64; 2],
        count: usize,
    ) -> Self {
        let (word, empty) = (value.to_bits(), Self::new(Reduction::Sum, ty, rules));
        Self { word, total, count: count + 1, zeros: 1, rise: size, quantum, ..empty }
    }

    pub(super) fn push(&mut self, Estimate { word, allowed }: Estimate) {
        self.word = combine(self.reduction, self.ty, self.word, word);
        self.count += 1;
        if !self.ty.is_float() {
            self.total = self.total.hull(allowed);
            return;
        }
        let (opcode, term) = match self.reduction {
            Reduction::Sum => (Opcode::Add, self.rules.loosened(allowed, self.ty.dtype())),
            Reduction::Product => (Opcode::Mul, self.rules.loosened(allowed, self.ty.dtype())),
            Reduction::Min => (Opcode::Min, allowed),
            _ => (Opcode::Max, allowed),
        };
        let (exact, both) = (Rules::default(), [self.total, term]);
        self.total = match opcode {
            Opcode::Add => exact.apply(Opcode::Add, DType::F64, both, false),
            Opcode::Max => exact.apply(Opcode::Max, DType::F64, both, false),
            _ => exact.apply(opcode, DType::F64, both, false),
        };
        self.zeros += usize::from(opcode == Opcode::Add && term.magnitude() == 0.0);
        // An infinite term is in the total. One that may be finite or not may be the largest number.
        if !term.has_numbers()
            || (term.is_point() && term.has_infinity())
            || term.magnitude() == 0.0
        {
            return;
        }
        if opcode == Opcode::Add {
            self.rise += term.high.max(0.0);
            self.fall -= term.low.min(0.0);
            self.quantum =
                self.quantum.min(if term.is_point() { lowest_bit(term.low) } else { 0.0 });
        } else if opcode == Opcode::Mul {
            let least = if term.has_zero() { 0.0 } else { term.low.abs().min(term.high.abs()) };
            self.rise += term.magnitude().log2().max(0.0);
            self.fall -= least.log2().min(0.0);
        }
    }

    /// Of the terms so far.
    pub(super) fn result(&self) -> Estimate {
        let allowed = match self.reduction {
            _ if !self.ty.is_float() => self.total,
            Reduction::Sum => self.sum(),
            Reduction::Product => self.product(),
            _ => self.total,
        };
        Estimate { word: self.word, allowed }
    }

    /// Each step may be off by a whole ULP, since matrix units truncate and f64's total has an
    /// error of its own.
    fn relative_error(&self, format: &Format) -> f64 {
        let additions = (self.count - self.zeros).saturating_sub(1);
        let steps = additions + if self.rules.freedom == Freedom::Algorithm { 4 } else { 0 };
        (steps as f64 * format.epsilon).exp_m1()
    }

    fn sum(&self) -> Interval {
        let (format, size) = (Format::of(self.ty.dtype()), self.rise + self.fall);
        // Then every partial sum is a number of the type.
        let exact =
            size * format.epsilon < self.quantum && self.rules.freedom != Freedom::Algorithm;
        let mut error = if exact || self.count == 1 && size.is_infinite() {
            0.0
        } else {
            size * self.relative_error(&format)
        };
        if self.rules.flushes_subnormals && self.quantum < format.least_normal {
            error += self.count as f64 * format.least_normal;
        }
        let rises = self.rise + error > format.greatest;
        let falls = self.fall + error > format.greatest;
        if !self.total.has_numbers() {
            // Only a NaN among the terms, or both infinities, is NaN in every order.
            return if self.ty == Type::F64 && (rises || falls) {
                Interval::ANY
            } else {
                self.total
            };
        }
        if rises || falls {
            return if self.count == 1 { self.total } else { Interval::ANY };
        }
        self.total.widened(|_| error).with_either_zero()
    }

    fn product(&self) -> Interval {
        let format = Format::of(self.ty.dtype());
        let relative = self.relative_error(&format);
        if self.rise.max(self.fall) + relative + 2.0 > -format.least_normal.log2() && self.count > 1
        {
            return Interval::ANY;
        }
        self.total.widened_to_zero(|end| end.abs() * relative).with_either_zero()
    }
}
