//! A kernel's constraints: how they travel between processes, and whether a case meets them.

use opdock::Operator;
use opdock::internal::testing;
use opdock_plugin::Constraint;
use serde::{Deserialize, Deserializer, Serializer};

use crate::case::{Call, Case};
use crate::description::Description;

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
    case.calls.iter().find_map(|call| {
        let Call::Kernel { op, args, .. } = call else { return None };
        let declared = driver.kernels.iter().find(|declared| declared.name == call.kernel())?;
        declared.constraints.iter().copied().find(|constraint| {
            let form = Operator::named(op).map(testing::form);
            let name = form.ok().and_then(|it| Some(it.given().nth(constraint.argument)?.name));
            let mut views =
                name.and_then(|name| args.get(name)).into_iter().flat_map(|it| it.views());
            views.any(|view| match view.shape[..] {
                [row] => !constraint.admits(&[row.saturating_mul(case.tiles.max(1) as i64)]),
                _ => !constraint.admits(&view.shape),
            })
        })
    })
}
