//! How a pointwise operator is entered in the table.

use opdock_base::ensure;
use opdock_base::layout::Layout;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::Term;
use super::signature::Signatures;
use crate::ops::program::Expr;
use crate::ops::schema::{Argument, Kind, Schema};
use crate::ops::table::{Definition, schema};
use crate::ops::{Bound, Kernel, Table, foreach};
use crate::{Result, Scalar, Tensor, Value};

/// The most arguments of a pointwise operator.
pub(in crate::ops) const MAX_SLOTS: usize = 7;

/// How the operands' dtypes decide the one that is computed in, and the result's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops) enum Typing {
    /// Both are the promoted dtype.
    Promoted,
    /// Likewise, but f32 for integers and bools.
    Float,
    /// `Float` if the mode is absent, else `Promoted`.
    FloatWithoutMode,
    /// The result is a bool.
    Predicate,
    /// Both are the dtype of `self`.
    LikeSelf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops) enum Role {
    /// A tensor or a number, which broadcasts and takes part in promotion.
    Operand,
    /// A tensor that gives the result its shape and dtype, and is not read.
    Template,
    /// A bool tensor, which broadcasts.
    Mask,
    /// A number, or a 0-dimensional tensor, that takes no part in promotion.
    Parameter,
    /// A string that chooses the expression.
    Mode,
    /// A flag that chooses the expression.
    Flag,
}

/// Where the order of a new result's dimensions in memory comes from. Each operator has ATen's.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// From its tensors, of which an earlier one takes precedence.
    Operands,
    /// From its tensors, of which a later one takes precedence.
    Reversed,
    /// It is row-major.
    Contiguous,
    /// `Contiguous` if the first argument is a number, else `Operands`.
    ContiguousAfterNumber,
}

/// One end of a dtype's range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Low,
    High,
}

/// What a definition may ask about the call that it is traced for.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Facts {
    /// The mode's string; empty if there is none.
    pub(in crate::ops) mode: &'static str,
    /// A bit for each argument that is not absent.
    pub(super) given: u32,
}

impl Facts {
    pub(in crate::ops) fn has(self, slot: usize) -> bool {
        self.given >> slot & 1 == 1
    }
}

type Expression = dyn for<'g> Fn(&[Expr<'g>], Facts) -> Expr<'g> + Send + Sync;

/// Refuses a call, given its arguments and the dtype in which they meet.
type Check = fn(&[Term<'_>], DType) -> Result<()>;

/// A pointwise operator. Each form takes the arguments of its schema, in the same order.
pub(crate) struct Entry {
    pub(in crate::ops) schema: Schema,
    pub(in crate::ops) roles: Vec<Role>,
    pub(in crate::ops) kernel: Option<Kernel>,
    pub(super) signatures: Signatures,
    pub(super) expression: Box<Expression>,
    pub(super) typing: Typing,
    order: Order,
    pub(super) dtypes: DTypes,
    pub(super) modes: &'static [&'static str],
    /// For each argument, the numbers that become constants of the program.
    pub(super) constants: [&'static [f64]; MAX_SLOTS],
    /// A bit for each operand that is not rounded to a narrow dtype first.
    pub(super) unrounded: u32,
    /// For each argument that clamps, the end of the range at which it has no effect.
    bounds: [Option<End>; MAX_SLOTS],
    pub(super) check: Option<Check>,
    /// Its input may be on another device, and a kernel converts it.
    pub(in crate::ops) transfers: bool,
    words: Option<&'static str>,
    forms: Vec<Form>,
    in_place_name: Option<&'static str>,
    pub(in crate::ops) foreach: foreach::Naming,
}

struct Form {
    schema: Schema,
    in_place_name: Option<&'static str>,
}

impl Entry {
    /// An operator on any dtype. `expression` gets one value for each argument.
    pub(in crate::ops) fn new<const N: usize>(
        text: &'static str,
        typing: Typing,
        expression: for<'g> fn([Expr<'g>; N], Facts) -> Expr<'g>,
    ) -> Self {
        let schema = schema(text);
        assert!(schema.arguments.len() == N && N <= MAX_SLOTS, "{text} has {N} arguments");
        let expression: Box<Expression> = Box::new(move |values, facts| {
            expression(std::array::from_fn(|slot| values[slot]), facts)
        });
        Self::of(schema, typing, expression)
    }

    /// As [`new`](Self::new), for a schema of at most [`MAX_SLOTS`] arguments.
    pub(in crate::ops) fn of(schema: Schema, typing: Typing, expression: Box<Expression>) -> Self {
        let role = |argument: &Argument| match argument.kind {
            Kind::Tensor if matches!(argument.name, "condition" | "mask") => Role::Mask,
            Kind::Tensor => Role::Operand,
            Kind::Text => Role::Mode,
            Kind::Bool => Role::Flag,
            _ => Role::Parameter,
        };
        let mut constants = [&[][..]; MAX_SLOTS];
        // Multiplying by the usual 1 then costs no instruction.
        for (slot, argument) in schema.arguments.iter().enumerate() {
            if matches!(argument.default(), Some(Value::Number(number)) if number.to_f64() == 1.0) {
                constants[slot] = &[1.0];
            }
        }
        Self {
            roles: schema.arguments.iter().map(role).collect(),
            kernel: None,
            signatures: Signatures::default(),
            expression,
            typing,
            order: Order::Operands,
            dtypes: DTypes::ALL,
            modes: &[],
            constants,
            unrounded: 0,
            bounds: [None; MAX_SLOTS],
            check: None,
            transfers: false,
            words: None,
            forms: Vec::new(),
            in_place_name: None,
            foreach: foreach::Naming::DEFAULT,
            schema,
        }
    }

    /// An operator on one tensor, `name(Tensor self)`.
    pub(in crate::ops) fn unary(
        name: &str,
        typing: Typing,
        expression: for<'g> fn([Expr<'g>; 1], Facts) -> Expr<'g>,
    ) -> Self {
        Self::new(format!("{name}(Tensor self) -> Tensor").leak(), typing, expression)
    }

    /// An operator on two tensors, `name(Tensor self, Tensor other)`. If `name` ends in `.Tensor`,
    /// it has the form `.Scalar` too.
    pub(in crate::ops) fn binary(
        name: &str,
        typing: Typing,
        expression: for<'g> fn([Expr<'g>; 2], Facts) -> Expr<'g>,
    ) -> Self {
        let entry = Self::new(
            format!("{name}(Tensor self, Tensor other) -> Tensor").leak(),
            typing,
            expression,
        );
        match name.strip_suffix(".Tensor") {
            Some(base) => entry.with_numbers(format!("{base}.Scalar").leak(), &["other"]),
            None => entry,
        }
    }

    /// What it means, in a sentence or a few. A `_backward` operator can do without, and then builds
    /// on its forward one.
    pub(in crate::ops) fn means(self, words: &'static str) -> Self {
        Self { words: Some(words), ..self }
    }

    /// The operands must meet in one of these dtypes.
    pub(in crate::ops) fn on(self, dtypes: DTypes) -> Self {
        Self { dtypes, ..self }
    }

    pub(super) fn ordered(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// The layout of a new result of that shape.
    #[inline]
    pub(super) fn result_layout(&self, shape: &[i64], terms: &[Term<'_>]) -> Result<Layout> {
        let layouts = terms.iter().filter_map(|term| term.tensor()).map(Tensor::layout);
        match self.order {
            Order::Contiguous => Layout::contiguous(shape),
            Order::ContiguousAfterNumber if terms[0].tensor().is_none() => {
                Layout::contiguous(shape)
            }
            Order::Reversed => Layout::following(shape, layouts.rev()),
            Order::Operands | Order::ContiguousAfterNumber => Layout::following(shape, layouts),
        }
    }

    pub(in crate::ops) fn modes(self, modes: &'static [&'static str]) -> Self {
        Self { modes, ..self }
    }

    pub(in crate::ops) fn checking(self, check: Check) -> Self {
        Self { check: Some(check), ..self }
    }

    /// These values of an argument get a program of their own, in which they are constants.
    pub(in crate::ops) fn specialized(mut self, name: &str, values: &'static [f64]) -> Self {
        self.constants[self.slot(name)] = values;
        self
    }

    /// As a number or a single element beside f16 or bf16, this operand keeps f32's precision.
    pub(in crate::ops) fn unrounded(mut self, name: &str) -> Self {
        self.unrounded |= 1 << self.slot(name);
        self
    }

    /// As a number, this argument does not wrap: beyond that end of an integer dtype it clamps
    /// nothing, and beyond the other it is refused.
    pub(super) fn bounding(mut self, name: &str, end: End) -> Self {
        self.bounds[self.slot(name)] = Some(end);
        self
    }

    /// A number as the operator sees it in `dtype`.
    #[inline]
    pub(super) fn convert(&self, slot: usize, number: Scalar, dtype: DType) -> Scalar {
        if self.bounds[slot].is_none() || !dtype.is_integer() {
            return number.stored_as(dtype);
        }
        let (lowest, highest) = Scalar::finite_range(dtype);
        number.to_i64().clamp(lowest.to_i64(), highest.to_i64()).into()
    }

    /// Refuses a bound or a parameter that overflows `dtype`, in which the operands meet.
    #[inline]
    pub(super) fn check_number(&self, slot: usize, number: Scalar, dtype: DType) -> Result<()> {
        match self.bounds[slot] {
            Some(end) if dtype.is_integer() && !number.to_f64().is_nan() => {
                let excess = number.to_i64().cmp(&self.convert(slot, number, dtype).to_i64());
                let harmless = if end == End::Low { excess.is_le() } else { excess.is_ge() };
                ensure!(harmless, "{} is {number}, which overflows {dtype}", self.name(slot));
                Ok(())
            }
            None if self.roles[slot] != Role::Parameter => Ok(()),
            None if dtype.is_float() && self.typing != Typing::LikeSelf => {
                number.check_fits(dtype.loads_as().dtype(), self.name(slot))
            }
            _ => number.check_fits(dtype, self.name(slot)),
        }
    }

    /// `self` only gives the result its shape and dtype.
    pub(in crate::ops) fn overwriting(mut self) -> Self {
        self.roles[0] = Role::Template;
        self
    }

    /// Adds a form in which those tensors are numbers.
    pub(in crate::ops) fn with_numbers(self, name: &'static str, numbers: &[&str]) -> Self {
        self.with_form(name, |argument| match numbers.contains(&argument.name) {
            true => argument
                .retyped(argument.name, if argument.is_optional() { "Scalar?" } else { "Scalar" }),
            false if argument.kind == Kind::Scalar => argument.positional(),
            false => argument.clone(),
        })
    }

    /// Adds a form in which that number is a 0-dimensional tensor.
    pub(in crate::ops) fn with_tensor(self, name: &'static str, number: &str) -> Self {
        self.with_form(name, |argument| {
            if argument.name == number {
                argument.retyped(argument.name, "Tensor")
            } else {
                argument.clone()
            }
        })
    }

    /// Gives the in-place twin of the last form an irregular name.
    pub(in crate::ops) fn in_place_named(mut self, name: &'static str) -> Self {
        *self.forms.last_mut().map_or(&mut self.in_place_name, |form| &mut form.in_place_name) =
            Some(name);
        self
    }

    pub(in crate::ops) fn foreach(self, foreach: foreach::Naming) -> Self {
        Self { foreach, ..self }
    }

    fn with_form(mut self, name: &'static str, retype: impl Fn(&Argument) -> Argument) -> Self {
        let schema = Schema {
            name,
            arguments: self.schema.arguments.iter().map(retype).collect(),
            ..self.schema
        };
        self.forms.push(Form { schema, in_place_name: None });
        self
    }

    fn slot(&self, name: &str) -> usize {
        self.schema
            .arguments
            .iter()
            .position(|argument| argument.name == name)
            .expect("an argument of the schema")
    }

    /// Enters every form: in place and out of place, plain and `_foreach_`.
    pub(in crate::ops) fn enter(mut self, table: &mut Table) {
        let base = self.schema.split_name().0;
        let first_of_its_name = table.kernel_named(base).is_none();
        self.kernel = table.add_kernel(if first_of_its_name { base } else { self.schema.name });
        let mut forms = std::mem::take(&mut self.forms);
        forms.insert(0, Form { schema: self.schema.clone(), in_place_name: self.in_place_name });
        let entry: &'static Self = Box::leak(Box::new(self));
        for Form { schema, in_place_name } in forms {
            let first = &schema.arguments[0];
            let writes_self = (table.custom || first.name == "self") && first.kind == Kind::Tensor;
            let in_place = writes_self.then(|| schema.in_place(in_place_name));
            let (definition, bound) = (Definition::Pointwise(entry), Bound::Propagated);
            let plain = table.insert(schema, definition, entry.kernel, None, bound);
            if let Some(words) = entry.words {
                plain.means(words);
            }
            if let Some(schema) = in_place {
                table.insert(schema, definition, entry.kernel, None, bound);
            }
        }
        if first_of_its_name {
            foreach::define(table, entry);
        }
    }
}
