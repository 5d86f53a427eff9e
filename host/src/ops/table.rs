//! The table, and how an operator is entered in it.

use std::fmt;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::pointwise::Entry;
use super::sample::Samples;
use super::schema::Schema;
use super::{Args, Bound, MetaFn, batching, spelling};
use crate::{Error, Result, Value};

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    super::definitions::define(&mut table);
    table
});

#[inline]
pub(crate) fn table() -> &'static Table {
    &TABLE
}

/// One overload of an operator.
pub struct Operator {
    pub(crate) schema: Schema,
    pub(super) definition: Definition,
    /// The kernel that runs it natively, unless no driver can claim it.
    pub(crate) kernel: Option<Kernel>,
    pub(super) samples: Option<Samples>,
    pub(super) bound: Bound,
    /// What it means, unless that [follows](Self::meaning) from another operator.
    pub(super) words: Option<&'static str>,
    /// Its rules under vmap, in the order in which they are tried.
    pub(super) batching: &'static [batching::BatchingRule],
    /// It draws random numbers.
    pub(super) random: bool,
    /// Whether one call of it does, where its arguments decide that.
    random_when: Option<fn(&[Value]) -> bool>,
    /// Its lists may hold tensors of several devices.
    pub(super) spans_devices: bool,
    /// It is not in the table, and exists only in the runtimes that have it.
    pub(crate) custom: bool,
}

/// A name under which a driver can claim operators.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(crate) name: &'static str,
    /// Its index in the table, by which a device finds it quickly. A custom operator's has none.
    pub(crate) index: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Definition {
    View(fn(Args<'_>) -> Result<Value>),
    Pointwise(&'static Entry),
    Foreach(&'static Entry),
    Planned(MetaFn),
    /// The operator with that meta function, with its result copied to the first argument.
    InPlace(MetaFn),
    /// What the device's runtime has for it.
    Custom,
}

impl Operator {
    /// Every built-in operator, in the table's order. [`Device::operators`](crate::Device::operators)
    /// has the custom ones too.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        table().operators.iter()
    }

    /// The built-in operator with that ATen name, such as `add.Tensor`. The prefix `aten::` and the overload
    /// `.default` may be given.
    pub fn named(name: &str) -> Result<&'static Self> {
        Self::find(name).ok_or_else(|| unknown(name, Self::all().map(Self::name)))
    }

    pub(super) fn find(name: &str) -> Option<&'static Self> {
        table().by_name.get(bare_name(name)).map(|&index| &table().operators[index])
    }

    /// The built-in operator whose arguments a kernel of that name is given.
    pub(crate) fn of_kernel(kernel: &str) -> Option<&'static Self> {
        Self::all().find(|operator| operator.kernel_name() == Some(kernel))
    }

    /// Its name, with its overload.
    #[inline]
    pub fn name(&self) -> &'static str {
        self.schema.name
    }

    /// Its schema, in ATen's notation.
    pub fn schema(&self) -> String {
        self.schema.to_string()
    }

    /// The name under which a driver claims it, unless it is a view.
    #[inline]
    pub fn kernel_name(&self) -> Option<&'static str> {
        self.kernel.map(|kernel| kernel.name)
    }

    /// How far a driver's kernel for it may be from the reference.
    pub fn bound(&self) -> Bound {
        self.bound
    }

    /// Whether a call with these arguments draws random numbers.
    #[inline]
    pub(super) fn draws(&self, values: &[Value]) -> bool {
        self.random || self.random_when.is_some_and(|draws| draws(values))
    }

    /// Whether it writes to its first argument.
    #[inline]
    pub(super) fn is_in_place(&self) -> bool {
        self.schema.arguments.first().is_some_and(|first| first.mutated)
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.schema)
    }
}

#[derive(Default)]
pub(crate) struct Table {
    operators: Vec<Operator>,
    by_name: FxHashMap<&'static str, usize>,
    kernel_names: Vec<&'static str>,
    kernels: FxHashMap<&'static str, usize>,
    /// It only collects the forms of one custom operator.
    pub(super) custom: bool,
}

/// Without the prefix `aten::` and the overload `.default`.
pub(super) fn bare_name(name: &str) -> &str {
    let bare = name.strip_prefix("aten::").unwrap_or(name);
    bare.strip_suffix(".default").unwrap_or(bare)
}

/// The error for a name that is not among those known, with the ones that may have been meant.
pub(super) fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> Error {
    Error::unknown_operator(name, spelling::neighbours(name, &Vec::from_iter(known)))
}

/// Parses a schema that is part of this crate.
pub(super) fn schema(text: &'static str) -> Schema {
    Schema::parse(text).expect("a built-in schema is well-formed")
}

impl Table {
    /// The forms of a custom operator, for good.
    pub(super) fn of_custom(enter: impl FnOnce(&mut Self)) -> &'static [Operator] {
        let mut table = Self { custom: true, ..Self::default() };
        enter(&mut table);
        table.operators.leak()
    }

    /// The names of the kernels, by their index.
    pub(crate) fn kernel_names(&self) -> impl Iterator<Item = &'static str> {
        self.kernel_names.iter().copied()
    }

    /// The kernel with that name.
    pub(crate) fn kernel_named(&self, name: &str) -> Option<Kernel> {
        let (&name, &index) = self.kernels.get_key_value(name)?;
        Some(Kernel { name, index: Some(index) })
    }

    /// Enters an operator that a meta function defines, with the inputs that test it and its error bound.
    pub(super) fn define(
        &mut self,
        text: &'static str,
        meta_fn: MetaFn,
        samples: Samples,
        bound: Bound,
    ) -> Entered<'_> {
        let schema = schema(text);
        let kernel = self.add_kernel(schema.name);
        self.insert(schema, Definition::Planned(meta_fn), kernel, Some(samples), bound)
    }

    /// Enters an operator whose results are views of its first argument.
    pub(super) fn define_view(
        &mut self,
        text: &'static str,
        view: fn(Args<'_>) -> Result<Value>,
        samples: Samples,
    ) -> Entered<'_> {
        self.insert(schema(text), Definition::View(view), None, Some(samples), Bound::Exact)
    }

    pub(super) fn add_kernel(&mut self, name: &'static str) -> Option<Kernel> {
        if self.custom {
            return Some(Kernel { name, index: None });
        }
        assert!(
            self.kernels.insert(name, self.kernel_names.len()).is_none(),
            "two kernels are named {name}"
        );
        self.kernel_names.push(name);
        self.kernel_named(name)
    }

    pub(super) fn insert(
        &mut self,
        schema: Schema,
        definition: Definition,
        kernel: Option<Kernel>,
        samples: Option<Samples>,
        bound: Bound,
    ) -> Entered<'_> {
        assert!(
            self.by_name.insert(schema.name, self.operators.len()).is_none(),
            "{} is defined twice",
            schema.name
        );
        self.operators.push(Operator {
            schema,
            definition,
            kernel,
            samples,
            bound,
            words: None,
            batching: &[],
            random: false,
            random_when: None,
            spans_devices: false,
            custom: self.custom,
        });
        Entered(self)
    }
}

/// The operator that was entered last.
pub(super) struct Entered<'a>(&'a mut Table);

impl Entered<'_> {
    fn operator(&mut self) -> &mut Operator {
        self.0.operators.last_mut().expect("an operator was just entered")
    }

    /// What it means, in a sentence or a few. Later overloads without words of their own share
    /// these, and its in-place, `_foreach_` and `_backward` forms build on them.
    pub(super) fn means(mut self, words: &'static str) -> Self {
        self.operator().words = Some(words);
        self
    }

    /// Its rules under vmap, which are tried in order. A call that none takes is a loop.
    pub(super) fn batched(mut self, rules: &'static [batching::BatchingRule]) -> Self {
        self.operator().batching = rules;
        self
    }

    /// Each call draws a [stream](Args::stream) of its own. No driver can claim it, since the bits
    /// must be the same everywhere.
    pub(super) fn random(mut self) -> Self {
        self.operator().random = true;
        self.without_kernel()
    }

    /// No driver can claim it.
    pub(super) fn without_kernel(mut self) -> Self {
        let name = self.operator().name();
        self.0.kernels.remove(name);
        self.operator().kernel = None;
        self
    }

    /// As [`random`](Self::random), but for those calls alone. A driver can claim the others.
    pub(super) fn random_when(mut self, draws: fn(&[Value]) -> bool) -> Self {
        self.operator().random_when = Some(draws);
        self
    }

    /// Its lists may hold tensors of several devices, which its meta function checks entry by entry.
    pub(super) fn spanning_devices(mut self) -> Self {
        self.operator().spans_devices = true;
        self
    }

    /// Also enters `name_` with a meta function and a kernel of its own, which need not copy all of `self`.
    pub(super) fn with_own_in_place(mut self, meta_fn: MetaFn) {
        let &mut Operator { ref schema, samples, bound, batching, .. } = self.operator();
        let schema = schema.in_place(None);
        let kernel = self.0.add_kernel(schema.name);
        self.0
            .insert(schema, Definition::Planned(meta_fn), kernel, samples, bound)
            .batched(batching);
    }

    /// Also enters `name_`, which copies the result to its first argument. The same kernel serves it.
    pub(super) fn with_in_place(mut self) {
        let &mut Operator {
            ref schema, definition, kernel, samples, bound, batching, random, ..
        } = self.operator();
        let (Definition::Planned(meta_fn), schema) = (definition, schema.in_place(None)) else {
            return;
        };
        self.0
            .insert(schema, Definition::InPlace(meta_fn), kernel, samples, bound)
            .batched(batching)
            .operator()
            .random = random;
    }
}
