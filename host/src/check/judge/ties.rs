//! Calls with several right answers, which are checked by their properties.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use opdock_driver::reference::arithmetic::sort_order;

use crate::check::case::{Argument, Call, Case, Observation, Storage, View};
use crate::check::oracle::{Expectation, Interval};

type Arguments = BTreeMap<String, Argument>;

/// Checks the properties, and gives the storages in which the reference's answer then stands in
/// for the driver's, so that only the rest is left to compare.
pub(super) fn settle(
    case: &Case,
    expectation: &Expectation,
    observation: &Observation,
) -> Result<BTreeMap<usize, Storage>, String> {
    let (check, mut settled) = (Check { case, expectation, observation }, BTreeMap::new());
    for call in &case.calls {
        let Call::Kernel { op, args, outputs } = call else { continue };
        let checked = match op.as_str() {
            "topk" => check.topk(args, outputs),
            "core::scatter" => check.replacement(args),
            _ => None,
        };
        if checked.transpose()?.is_none() {
            continue;
        }
        for view in call.writes() {
            let Some(actual) = &observation.storages[view.storage] else { continue };
            let storage = settled.entry(view.storage).or_insert_with(|| actual.clone());
            let right = expectation.storages[view.storage].values();
            view.positions()
                .for_each(|at| storage.element_mut(at).copy_from_slice(right.element(at)));
        }
    }
    Ok(settled)
}

/// Each check gives `None` if it does not apply.
struct Check<'a> {
    case: &'a Case,
    expectation: &'a Expectation,
    observation: &'a Observation,
}

fn view(argument: &Argument) -> Option<&View> {
    if let Argument::Tensor(view) = argument { Some(view) } else { None }
}

fn plain<'a>(args: &'a Arguments, name: &str) -> Option<&'a serde_json::Value> {
    if let Argument::Plain(json) = args.get(name)? { Some(json) } else { None }
}

/// The elements of a view, in lines along one dimension.
fn lines(storage: &Storage, view: &View, dim: i64) -> Vec<Vec<u64>> {
    let mut view = view.clone();
    if let Some(last) = view.shape.len().checked_sub(1) {
        let dim = dim.rem_euclid(last as i64 + 1) as usize;
        view.shape.swap(dim, last);
        view.strides.swap(dim, last);
    }
    let length = view.shape.last().map_or(1, |&length| length as usize);
    storage.read(&view).chunks(length).map(<[u64]>::to_vec).collect()
}

impl Check<'_> {
    fn before(&self, view: &View, dim: i64) -> Vec<Vec<u64>> {
        lines(&self.case.storages[view.storage], view, dim)
    }

    fn after(&self, view: &View, dim: i64) -> Option<Vec<Vec<u64>>> {
        Some(lines(self.observation.storages[view.storage].as_ref()?, view, dim))
    }

    /// Whether a driver that moves or compares the first may give the second.
    fn stands_for(&self, view: &View, right: u64, found: u64) -> bool {
        let dtype = self.case.storages[view.storage].dtype;
        let flushes = dtype.is_float() && self.expectation.rules.flushes_subnormals;
        let zero = |word| {
            Interval::point(f64::from_bits(word)).flushed(dtype.loads_as().dtype()).has_zero()
        };
        sort_order(dtype.loads_as(), right, found).is_eq()
            || (flushes && zero(right) && zero(found))
    }

    /// The values are the reference's, and each comes from the index beside it, which is used once.
    fn topk(&self, args: &Arguments, outputs: &[Argument]) -> Option<Result<(), String>> {
        let (source, dim) = (view(args.get("self")?)?, plain(args, "dim")?.as_i64()?);
        let (values, indices) = (view(outputs.first()?)?, view(outputs.get(1)?)?);
        let (sorted, ty) = (
            plain(args, "sorted")?.as_bool()?,
            self.case.storages[source.storage].dtype.loads_as(),
        );
        let right = lines(self.expectation.storages[values.storage].values(), values, dim);
        let found = zip(self.after(values, dim)?, self.after(indices, dim)?);
        for (line, ((keys, mut right), (mut values, indices))) in
            zip(zip(self.before(source, dim), right), found).enumerate()
        {
            let mut seen = BTreeSet::new();
            for (&value, &index) in zip(&values, &indices) {
                let key = keys.get(index as usize);
                // The repeats of a large case's line may each break a tie in their own way.
                if !(seen.insert(index) || self.case.large.is_some())
                    || !key.is_some_and(|&key| self.stands_for(source, key, value))
                {
                    let index = index as i64;
                    return Some(Err(format!(
                        "in line {line}, index {index} repeats or does not hold its value"
                    )));
                }
            }
            if !sorted {
                right.sort_by(|&a, &b| sort_order(ty, a, b));
                values.sort_by(|&a, &b| sort_order(ty, a, b));
            }
            if !zip(right, values).all(|(right, value)| self.stands_for(source, right, value)) {
                return Some(Err(format!(
                    "line {line} does not have the top values in their order"
                )));
            }
        }
        Some(Ok(()))
    }

    /// Each element is one of those that were scattered to it, or else what it was.
    fn replacement(&self, args: &Arguments) -> Option<Result<(), String>> {
        plain(args, "reduction").filter(|code| **code == 0)?;
        let [target, index, source] =
            ["target", "index", "source"].map(|name| view(args.get(name)?));
        let (target, updates) = (target?, zip(self.before(index?, 1), self.before(source?, 1)));
        let targets = zip(self.before(target, 1), self.after(target, 1)?);
        for (line, ((before, after), (indices, values))) in zip(targets, updates).enumerate() {
            // For each element that an index names, whether it holds a value that was sent there.
            let mut won: Vec<Option<bool>> = vec![None; after.len()];
            for (index, value) in
                zip(indices, values).filter(|update| update.0 < after.len() as u64)
            {
                *won[index as usize].get_or_insert(false) |=
                    self.stands_for(target, value, after[index as usize]);
            }
            let kept = |at: usize| self.stands_for(target, before[at], after[at]);
            if let Some(at) = (0..after.len()).find(|&at| !won[at].unwrap_or_else(|| kept(at))) {
                return Some(Err(format!(
                    "in line {line}, element {at} of the target holds no value that may be there"
                )));
            }
        }
        Some(Ok(()))
    }
}
