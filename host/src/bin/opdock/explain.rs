//! `opdock explain`.

use std::io::Write;

use anyhow::{Result, anyhow, bail};
use opdock::{DType, Device, Operator};

use crate::streams::Output;

/// How alike two names are, from 0 to 1, if one is suggested for the other.
const ALIKE: f64 = 0.6;
const SUGGESTIONS: usize = 5;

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

fn without_overload(name: &str) -> &str {
    name.split_once('.').map_or(name, |(name, _)| name)
}

/// The operator of that name, which may lack its overload, and the names of its other overloads.
fn resolve(device: &Device, name: &str) -> Result<(&'static Operator, Vec<&'static str>)> {
    let all = device.operators();
    let bare = name.strip_prefix("aten::").unwrap_or(name);
    let family =
        || all.iter().copied().filter(|it| without_overload(it.name()) == without_overload(bare));
    let first = family().next().filter(|_| !bare.contains('.'));
    let operator = match device.operator(name).or_else(|unknown| first.ok_or(unknown)) {
        Ok(operator) => operator,
        Err(unknown) => {
            let mut similar: Vec<_> = family().map(Operator::name).collect();
            if similar.is_empty() {
                similar = spelled_like(&all, without_overload(bare));
            }
            match similar.is_empty() {
                true => bail!("{unknown}; `opdock ops` lists them all"),
                false => bail!("{unknown}; there is {}", similar.join(", ")),
            }
        }
    };
    Ok((operator, family().map(Operator::name).filter(|&it| it != operator.name()).collect()))
}

/// The nearest first.
fn spelled_like(all: &[&Operator], name: &str) -> Vec<&'static str> {
    let known = all.iter().map(|operator| without_overload(operator.name()));
    let mut scored: Vec<_> = known.map(|it| (strsim::sorensen_dice(name, it), it)).collect();
    scored.retain(|&(score, _)| score >= ALIKE);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(SUGGESTIONS).map(|(_, name)| name).collect()
}
