//! A kernel's constraints: how they travel between processes, and whether a case meets them.

use opdock::Operator;
use opdock::check::work::factors;
use opdock::internal::testing;
use opdock_plugin::Constraint;
use serde::{Deserialize, Deserializer, Serializer};

use crate::case::{Call, Case};
use crate::description::{Declared, Description};

/// An argument, a dimension, a multiple, and the least and greatest extents.
type Fields = (usize, i64, i64, i64, Option<i64>);

/// For a list, with `#[serde(with = "constraints")]`.
pub(crate) fn serialize<S: Serializer>(all: &[Constraint], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(all.iter().map(|&Constraint { argument, dimension, extents, .. }| -> Fields {
        (argument, dimension, extents.multiple, extents.least, extents.greatest)
    }))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Constraint>, D::Error> {
    let constraint = |(argument, dimension, multiple, least, greatest): Fields| {
        let unbounded = Constraint::on(argument, dimension).multiple_of(multiple).at_least(least);
        greatest.map_or(unbounded, |greatest| unbounded.at_most(greatest))
    };
    Ok(Vec::deserialize(from)?.into_iter().map(constraint).collect())
}

/// The first constraint that a call of the case does not meet, as the driver is given it.
pub(crate) fn unmet(case: &Case, driver: &Description) -> Option<Constraint> {
    case.given().iter().find_map(|call| {
        let declared = driver.kernels.iter().find(|declared| declared.name == call.kernel())?;
        unmet_in(call, declared).first().map(|unmet| unmet.0)
    })
}

/// Those that a call does not meet, each with the extent that it has there.
pub(crate) fn unmet_in(call: &Call, declared: &Declared) -> Vec<(Constraint, i64)> {
    let Call::Kernel { op, args, .. } = call else { return Vec::new() };
    let unmet = |&constraint: &Constraint| {
        let name =
            testing::form(crate::case::operator(op).ok()?).given().nth(constraint.argument)?.name;
        let view = args.get(name)?.views().into_iter().find(|it| !constraint.admits(&it.shape))?;
        Some((constraint, constraint.extent_of(&view.shape)))
    };
    declared.constraints.iter().filter_map(unmet).collect()
}

/// What a kernel would declare if it takes only whole tiles with that side: both sides of a
/// product's factors, a convolution's channels and filters, or else its first tensor's rows.
pub(crate) fn of_tiles(operator: &Operator, side: i64) -> Vec<Constraint> {
    let form = testing::form(operator);
    let places = match (factors(operator.name()), operator.name()) {
        (Some(names), _) => names.into_iter().flat_map(|name| [(name, -1), (name, -2)]).collect(),
        (_, "convolution" | "convolution_backward") => vec![("weight", 0), ("weight", 1)],
        _ if form.given().any(|it| it.name == "key") => {
            vec![("query", -1), ("query", -2), ("key", -2)]
        }
        _ => form.given().take(1).map(|first| (first.name, -1)).collect(),
    };
    let constraint = |(name, dimension)| {
        let argument = form.given().position(|parameter| parameter.name == name)?;
        Some(Constraint::on(argument, dimension).multiple_of(side))
    };
    places.into_iter().filter_map(constraint).collect()
}
