//! `opdock ops`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use opdock::{DType, Device, Operator, Route};
use serde_json::{Map, json};

use crate::streams::Output;

pub(crate) fn list(
    device: &Device,
    wanted: impl Fn(&str) -> bool,
    json: bool,
    out: &mut Output,
) -> Result<()> {
    let mut operators: Vec<&Operator> =
        device.operators().into_iter().filter(|operator| wanted(operator.name())).collect();
    ensure!(!operators.is_empty(), "no operator matches the pattern");
    operators.sort_by_key(|operator| operator.name());
    let rows = operators.iter().zip(device.routes(operators.iter().copied(), DType::ALL)?);
    let mut out = io::BufWriter::new(out);
    if json {
        let rows = rows.map(|(operator, routes)| {
            let routes = DType::ALL.iter().zip(routes).filter_map(|(dtype, route)| Some((dtype.name().into(), route?.name().into())));
            json!({"op": operator.name(), "schema": operator.schema(), "kernel": operator.kernel_name(), "routes": Map::from_iter(routes)})
        });
        writeln!(
            out,
            "{:#}",
            json!({"device": device.name(), "operators": rows.collect::<Vec<_>>()})
        )?;
    } else {
        let width = operators
            .iter()
            .map(|operator| operator.name().len())
            .fold(device.name().len(), usize::max);
        let mut row = |name: &str, cells: Vec<&str>| {
            let line: String = cells.iter().map(|cell| format!(" {cell:<9}")).collect();
            writeln!(out, "{name:<width$}{}", line.trim_end())
        };
        row(device.name(), DType::ALL.iter().map(|dtype| dtype.name()).collect())?;
        for (operator, routes) in rows {
            row(
                operator.name(),
                routes.iter().map(|route| route.map_or("-", Route::name)).collect(),
            )?;
        }
    }
    Ok(out.flush()?)
}
