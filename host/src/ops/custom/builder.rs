//! Describes a custom operator.

use opdock_base::{ensure, invalid};

use super::catalog::{Body, Definition, Fake};
use super::schema::{self, Returns};
use super::{Batched, Function};
use crate::ops::program::Expr;
use crate::ops::symbols::{self, Pointwise};
use crate::{Operator, Result};

/// An operator for [`Runtime::define`](crate::Runtime::define), which checks all of it.
///
/// Each constructor takes a name, `namespace::name`, and derives the schema from the function's
/// types. Or it takes a whole schema in ATen's notation, which can also give defaults.
///
/// A function should get all its tensors as arguments, since it may be run on another device than
/// the caller's. It returns new tensors.
#[must_use]
pub struct CustomOp {
    /// A name or a schema.
    text: String,
    names: Option<Vec<String>>,
    mutated: Vec<String>,
    pointwise: Option<Pointwise>,
    floating: bool,
    definition: Definition,
}

fn owned(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.to_owned()).collect()
}

impl CustomOp {
    fn new(text: &str, body: Option<Body>, pointwise: Option<Pointwise>) -> Self {
        let definition = Definition { body, ..Definition::default() };
        let (names, mutated, floating) = Default::default();
        Self { text: text.to_owned(), names, mutated, pointwise, floating, definition }
    }

    /// An operator made of others, and of [programs](crate::program). It stays on the device if they do.
    pub fn composite<T>(name_or_schema: &str, function: impl Function<T>) -> Self {
        Self::new(name_or_schema, Some(Body { function: function.erase(), on_host: false }), None)
    }

    /// An operator that is any Rust code. It takes the host route, so it gets copies of the tensors
    /// in the host's memory, and may read them at will. It needs a [`fake`](Self::fake) function.
    pub fn closure<T>(name_or_schema: &str, function: impl Function<T>) -> Self {
        Self::new(name_or_schema, Some(Body { function: function.erase(), on_host: true }), None)
    }

    /// An operator that is one program, of up to seven tensors that broadcast and promote, or with
    /// a schema, of tensors and then numbers. It also defines `namespace::name_`, which works in
    /// place, and the forms `namespace::_foreach_name`.
    pub fn pointwise<const N: usize>(
        name_or_schema: &str,
        expression: for<'g> fn([Expr<'g>; N]) -> Expr<'g>,
    ) -> Self {
        Self::new(name_or_schema, None, Some(Pointwise::new(expression)))
    }

    /// Makes a pointwise operator compute integers and bools in f32, as `exp` does.
    pub fn floating(self) -> Self {
        Self { floating: true, ..self }
    }

    /// Names the arguments of a derived schema, which are otherwise `arg0`, `arg1` and so on.
    pub fn arguments(self, names: &[&str]) -> Self {
        Self { names: Some(owned(names)), ..self }
    }

    /// The arguments that it writes to. A given schema says so itself, with `Tensor(a!)`.
    pub fn mutates(self, names: &[&str]) -> Self {
        Self { mutated: owned(names), ..self }
    }

    /// Gives the results' shapes and dtypes, or refuses the call. It is called like the
    /// implementation, but with tensors on the device [`meta`](crate::Device::meta).
    /// A composite is its own fake function, unless it is given another.
    pub fn fake<T>(mut self, function: impl Function<T>) -> Self {
        self.definition.fake = Some(Fake::Function(function.erase()));
        self
    }

    /// The results, by index, of which the fake function can give only the rank and the dtype.
    pub fn sized_by_data(mut self, results: &[usize]) -> Self {
        self.definition.sized_by_data = results.to_vec();
        self
    }

    /// The drivers, such as `cpu`, on whose devices the implementation may run. By default, all. On
    /// any other a call is an error, unless the driver has a kernel for it.
    pub fn device_types(mut self, drivers: &[&str]) -> Self {
        self.definition.device_types = Some(owned(drivers));
        self
    }

    /// Its implementation under [`vmap`](crate::vmap). Without one, a composite is run once on
    /// batched tensors if it can be, and anything else as a loop.
    pub fn batched(mut self, implementation: Batched) -> Self {
        self.definition.batched = Some(implementation);
        self
    }

    /// The text of its schema.
    fn schema(&self) -> Result<String> {
        let name = self.text.trim();
        if name.contains('(') {
            ensure!(self.names.is_none(), "{name:?} names its arguments itself");
            return Ok(name.to_owned());
        }
        let operands = self.pointwise.as_ref().map(|pointwise| vec!["Tensor"; pointwise.arity]);
        let typed = self.definition.body.as_ref().and_then(|body| body.function.types.clone());
        let (arguments, returns) = (operands.map(|operands| (operands, "Tensor")).or(typed))
            .ok_or_else(|| invalid!("{name} needs a schema, since its function has no types"))?;
        schema::derive(name, (&arguments, returns), self.names.as_deref(), &self.mutated)
    }

    /// Its forms, the plain one first, and what implements them.
    pub(super) fn finish(self) -> Result<(&'static [Operator], Definition)> {
        let schema = schema::parse(&self.schema()?)?;
        let Self { mutated, pointwise, floating, definition, .. } = self;
        let name = schema.name;
        for wanted in &mutated {
            ensure!(
                schema.arguments.iter().any(|argument| argument.name == wanted && argument.mutated),
                "{wanted:?} is not a tensor that `{schema}` mutates"
            );
        }
        let Definition { body, fake, sized_by_data, batched, .. } = &definition;
        let returns = Returns::parse(schema.returns);
        let results = if let Some(Returns::Tensors(count)) = returns { count } else { 0 };
        ensure!(
            sized_by_data.iter().all(|&result| result < results && fake.is_some()),
            "{name} has no fake function with the results {sized_by_data:?}"
        );
        if let Some(pointwise) = pointwise {
            ensure!(
                fake.is_none() && batched.is_none(),
                "{name} is pointwise, and so has its shape and batching rules already"
            );
            ensure!(results == 1, "{name} is pointwise, and so must return one tensor");
            return Ok((symbols::pointwise(schema, pointwise, floating)?, definition));
        }
        ensure!(!floating, "{name} is not pointwise, so it chooses its dtypes itself");
        ensure!(
            fake.is_some() || body.as_ref().is_some_and(|body| !body.on_host),
            "{name} is a closure, and so needs a fake function"
        );
        if let Some(Batched { fake, out_axes, max_depth, .. }) = batched {
            ensure!(
                fake.is_some(),
                "the batched implementation of {name} needs a fake function of its own"
            );
            ensure!(*max_depth > 0, "the batched implementation of {name} takes no level of vmap");
            let returned = if returns == Some(Returns::List) { 1 } else { results };
            let axes = out_axes.as_ref().map_or(returned, Vec::len);
            ensure!(axes == returned, "{name} has {returned} result(s), but {axes} output axes");
        }
        let functions = [
            ("the batched implementation", batched.as_ref().map(|batched| &batched.body.function)),
            (
                "the batched fake function",
                batched.as_ref().and_then(|batched| batched.fake.as_ref()),
            ),
            ("the implementation", body.as_ref().map(|body| &body.function)),
            (
                "the fake function",
                if let Some(Fake::Function(fake)) = fake { Some(fake) } else { None },
            ),
        ];
        for (source, function) in functions {
            if let Some((arguments, returns)) =
                function.and_then(|function| function.types.as_ref())
            {
                schema::check_types(&schema, (arguments, returns), source)?;
            }
        }
        Ok((std::slice::from_ref(symbols::operator(schema)?), definition))
    }
}
