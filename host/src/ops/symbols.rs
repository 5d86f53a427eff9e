//! Interns the schemas of custom operators, since an [`Operator`] and the names in an error are
//! `'static`. They never change and hold no state: what implements an operator, and whether it is
//! defined at all, is each runtime's own.

use std::sync::LazyLock;

use opdock_base::ensure;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pointwise::{Entry, MAX_SLOTS, Role, Typing};
use super::schema::{Kind, Schema};
use super::table::Definition;
use super::{Bound, Operator, Table};
use crate::Result;
use crate::ops::program::Expr;

/// The most different schemas. Defining one again, in any runtime, adds none.
const MAX_TEXTS: usize = 1 << 16;
const MAX_TEXT_BYTES: usize = 4096;

/// A schema, and for a pointwise operator the address of its expression and whether it is floating.
type Key = (&'static str, usize, bool);

static TEXTS: LazyLock<Mutex<FxHashSet<&'static str>>> = LazyLock::new(Mutex::default);
static FORMS: LazyLock<Mutex<FxHashMap<Key, &'static [Operator]>>> = LazyLock::new(Mutex::default);

pub(crate) fn check_length(text: &str) -> Result<()> {
    let bytes = text.len();
    ensure!(
        bytes <= MAX_TEXT_BYTES,
        "a schema of {bytes} bytes is over the limit of {MAX_TEXT_BYTES}"
    );
    Ok(())
}

pub(crate) fn text(text: &str) -> Result<&'static str> {
    let mut texts = TEXTS.lock();
    if let Some(known) = texts.get(text) {
        return Ok(known);
    }
    check_length(text)?;
    ensure!(texts.len() < MAX_TEXTS, "this process has reached its limit of {MAX_TEXTS} schemas");
    let leaked = &*text.to_owned().leak();
    texts.insert(leaked);
    Ok(leaked)
}

fn forms(key: Key, enter: impl FnOnce(&mut Table)) -> &'static [Operator] {
    FORMS.lock().entry(key).or_insert_with(|| Table::of_custom(enter))
}

/// The operator with that schema, which each runtime implements in its own way.
pub(crate) fn operator(schema: Schema) -> Result<&'static Operator> {
    let forms = forms((text(&schema.to_string())?, 0, false), |table| {
        let kernel = table.add_kernel(schema.name);
        table.insert(schema, Definition::Custom, kernel, None, Bound::Sums);
    });
    Ok(&forms[0])
}

type Expression = dyn for<'g> Fn(&[Expr<'g>]) -> Expr<'g> + Send + Sync;

/// A user's pointwise expression. It captures nothing, so its address tells it from any other.
pub(crate) struct Pointwise {
    pub(crate) arity: usize,
    address: usize,
    expression: Box<Expression>,
}

impl Pointwise {
    pub(crate) fn new<const N: usize>(expression: for<'g> fn([Expr<'g>; N]) -> Expr<'g>) -> Self {
        Self {
            arity: N,
            address: expression as usize,
            expression: Box::new(move |values| expression(std::array::from_fn(|at| values[at]))),
        }
    }
}

/// Every form of a pointwise operator, the plain one first.
pub(crate) fn pointwise(
    schema: Schema,
    Pointwise { arity, address, expression }: Pointwise,
    floating: bool,
) -> Result<&'static [Operator]> {
    let arguments = &schema.arguments;
    let tensors = arguments.iter().take_while(|argument| argument.ty == "Tensor").count();
    ensure!(
        tensors > 0
            && arguments[tensors..].iter().all(|number| matches!(number.ty, "Scalar" | "float"))
            && arguments.is_sorted_by_key(|argument| argument.default().is_some())
            && schema.split_name().1.is_empty(),
        "`{schema}` is not pointwise: that has no overload, and takes tensors, then numbers, then \
         numbers with defaults"
    );
    ensure!(arity <= MAX_SLOTS, "{} has over the limit of {MAX_SLOTS} arguments", schema.name);
    ensure!(arity == arguments.len(), "the expression of `{schema}` takes {arity} arguments");
    let typing = if floating { Typing::Float } else { Typing::Promoted };
    Ok(forms((text(&schema.to_string())?, address, floating), |table| {
        let mut entry = Entry::of(schema, typing, Box::new(move |values, _| expression(values)));
        // A user's argument may be named `mask` and still be a number.
        for (role, argument) in entry.roles.iter_mut().zip(&entry.schema.arguments) {
            *role = if argument.kind == Kind::Tensor { Role::Operand } else { *role };
        }
        entry.enter(table);
    }))
}
