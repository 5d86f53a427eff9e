//! `opdock explain`.

use std::io::Write;

use anyhow::{Result, anyhow};
use opdock::internal::without_overload;
use opdock::{DType, Device, Operator};

use crate::streams::Output;

pub(crate) fn run(
    device: &Device,
    name: &str,
    dtype: Option<DType>,
    out: &mut Output,
) -> Result<()> {
    let (operator, others) = resolve(device, name)?;
    writeln!(out, "{}", device.explain(operator, dtype)?)?;
    if !others.is_empty() {
        writeln!(out, "\nOther overloads: {}", others.join(", "))?;
    }
    Ok(())
}

pub(crate) fn parse_dtype(name: &str) -> Result<DType> {
    let names = Vec::from_iter(DType::ALL.iter().map(|dtype| dtype.name()));
    DType::from_name(name).ok_or_else(|| anyhow!("the dtypes are {}", names.join(", ")))
}

/// The operator of that name, which may lack its overload, and the names of its other overloads.
fn resolve(device: &Device, name: &str) -> Result<(&'static Operator, Vec<&'static str>)> {
    let all = device.operators();
    let bare = name.strip_prefix("aten::").unwrap_or(name);
    let family =
        || all.iter().copied().filter(|it| without_overload(it.name()) == without_overload(bare));
    let first = family().next().filter(|_| !bare.contains('.'));
    let operator = device.operator(name).or_else(|unknown| first.ok_or(unknown));
    let operator = operator.map_err(|unknown| anyhow!("{unknown}; `opdock ops` lists them all"))?;
    Ok((operator, family().map(Operator::name).filter(|&it| it != operator.name()).collect()))
}
