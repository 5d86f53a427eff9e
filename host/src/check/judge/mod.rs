//! Compares what a driver left behind with what the oracle allows.

mod ties;

use crate::DType;

use crate::check::case::{Case, Observation, Storage, number};
use crate::check::oracle::{Estimate, Expectation, Expected, Format, Freedom, Interval};

/// How far the worst of some right values is from the reference's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// Among those whose bound is narrow enough for it to mean something.
    pub ulps: f64,
    /// Of the distance that its bound allows.
    pub share: f64,
}

/// After cancellation a bound can be any number of ULP wide, and so can a right result's error.
const MEANINGFUL_ULPS: f64 = 64.0;

/// Whether the expectation rules out any value of any output, so that a pass shows something.
pub fn is_decisive(case: &Case, expectation: &Expectation) -> bool {
    expectation.sized.iter().any(|results| !results.is_empty())
        || case.writes().any(|view| {
            let expected = &expectation.storages[view.storage];
            !view.positions().all(|position| expected.get(position).is_unconstrained())
        })
}

/// The accuracy of a right observation, or what is wrong with it.
pub fn judge(
    case: &Case,
    expectation: &Expectation,
    observation: &Observation,
) -> Result<Accuracy, String> {
    let settled = ties::settle(case, expectation, observation)?;
    let (leeway, mut accuracy) = (Leeway::of(case, expectation.rules.freedom), Accuracy::default());
    for (index, (expected, actual)) in
        expectation.storages.iter().zip(&observation.storages).enumerate()
    {
        let Some(actual) = settled.get(&index).or(actual.as_ref()) else { continue };
        compare(expected, actual, leeway, &mut accuracy).map_err(|wrong| {
            let written = case.writes().filter(|view| view.storage == index);
            let inside = written.flat_map(|view| view.positions()).any(|at| at == wrong.first);
            let what = if !inside {
                "is no output, but was changed"
            } else if actual.element(wrong.first) == case.storages[index].element(wrong.first) {
                "was left unwritten"
            } else {
                "is wrong"
            };
            let origin = observation.origins.get(index).and_then(|all| all.get(wrong.first));
            let large = case.given()[0].writes().into_iter().find(|view| view.storage == index);
            let element = match (origin, large.filter(|_| case.large.is_some())) {
                (Some(&origin), Some(view)) => format!("{:?}", view.coordinates(origin)),
                _ => wrong.first.to_string(),
            };
            let values = wrong.describe(expected, actual);
            format!("element {element} of storage {index} {what}: {values}")
        })?;
    }
    let sized = expectation.sized.iter().flatten().zip(observation.sized.iter().flatten());
    for (index, (expected, actual)) in sized.enumerate() {
        // A kernel that has nothing to give need not ask for its output.
        let both_empty = expected.values().len() + actual.elements.len() == 0;
        if expected.block.shape != actual.shape && !both_empty {
            let (wanted, found) = (&expected.block.shape, &actual.shape);
            return Err(format!("result {index} has shape {found:?}, and should have {wanted:?}"));
        }
        compare(expected, &actual.elements, leeway, &mut accuracy).map_err(|wrong| {
            let values = wrong.describe(expected, &actual.elements);
            format!("element {} of result {index} is wrong: {values}", wrong.first)
        })?;
    }
    Ok(accuracy)
}

/// What a kernel with a formula of its own may give beyond the definition's results.
#[derive(Clone, Copy)]
struct Leeway {
    either_zero: bool,
    /// Whether an infinite input ends as an infinity or as NaN depends on the algorithm.
    infinity_for_nan: bool,
}

impl Leeway {
    fn of(case: &Case, freedom: Freedom) -> Self {
        let has_infinity = |it: &Storage| {
            it.dtype.is_float() && (0..it.len()).any(|at| f64::from_bits(it.get(at)).is_infinite())
        };
        Self {
            either_zero: freedom != Freedom::None,
            infinity_for_nan: freedom == Freedom::Algorithm
                && case.storages.iter().any(has_infinity),
        }
    }

    fn allows(self, allowed: Interval, value: f64) -> bool {
        let allowed = if self.either_zero { allowed.with_either_zero() } else { allowed };
        allowed.contains(value)
            || (self.infinity_for_nan && allowed.has_nan() && value.is_infinite())
    }
}

struct Wrong {
    first: usize,
    count: usize,
}

impl Wrong {
    fn describe(&self, expected: &Expected, actual: &Storage) -> String {
        let (dtype, Estimate { word, allowed }) = (actual.dtype, expected.get(self.first));
        let found = match dtype {
            DType::Bool => actual.element(self.first)[0].to_string(),
            _ => number(dtype, actual.get(self.first)).to_string(),
        };
        let wanted =
            if dtype == DType::Bool { word.to_string() } else { number(dtype, word).to_string() };
        let range =
            if allowed.low < allowed.high { format!(" ({allowed})") } else { String::new() };
        let others = if self.count > 1 {
            format!(", and {} more differ", self.count - 1)
        } else {
            String::new()
        };
        format!("it is {found}, and should be {wanted}{range}{others}")
    }
}

fn compare(
    expected: &Expected,
    actual: &Storage,
    leeway: Leeway,
    accuracy: &mut Accuracy,
) -> Result<(), Wrong> {
    if expected.values().bytes == actual.bytes {
        return Ok(());
    }
    let mut wrong = (0..actual.len()).filter(|&position| {
        if expected.values().element(position) == actual.element(position) {
            return false;
        }
        let estimate = expected.get(position);
        if !actual.dtype.is_float() {
            let no_bool = actual.dtype == DType::Bool && actual.element(position)[0] > 1;
            return no_bool || !estimate.is_unconstrained();
        }
        let value = f64::from_bits(actual.get(position));
        accuracy.note(estimate, value, actual.dtype);
        !leeway.allows(estimate.allowed, value)
    });
    wrong.next().map_or(Ok(()), |first| Err(Wrong { first, count: 1 + wrong.count() }))
}

impl Accuracy {
    fn note(&mut self, Estimate { word, allowed }: Estimate, value: f64, dtype: DType) {
        let reference = f64::from_bits(word);
        let end = if value < reference { allowed.low } else { allowed.high };
        let (error, room) = ((value - reference).abs(), (end - reference).abs());
        if error > 0.0 && error.is_finite() && room.is_finite() {
            let ulp = Format::of(dtype).ulp(reference);
            if room <= MEANINGFUL_ULPS * ulp {
                self.ulps = self.ulps.max(error / ulp);
            }
            // A bound of a step or two is all rounding, and any error at all fills it.
            if room > 2.0 * ulp {
                self.share = self.share.max(error / room);
            }
        }
    }
}
