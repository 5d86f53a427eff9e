//! RMS normalization and its gradients, as a vendor would first write them: plain loops, in f64.

use opdock_plugin::DType;

use crate::call::{Argument, Call};

/// The weight that is argument `at`, or ones for the normalized shape that is argument `shape`.
fn weight(call: &Call, at: usize, shape: usize) -> Vec<f64> {
    let Argument::Integers(shape) = &call.arguments[shape] else { panic!("it is not a shape") };
    let ones = || vec![1.0; shape.iter().product::<i64>() as usize];
    call.arguments[at].view().map_or_else(ones, |weight| weight.read())
}

/// Serves `rms_norm` too, which has no second output.
pub(crate) fn forward(call: &Call) {
    let (x, weight) = (call[0].read::<f64>(), weight(call, 2, 1));
    let eps = match call.arguments[3] {
        Argument::Absent if call[0].dtype == DType::F64 => f64::EPSILON,
        Argument::Absent => f32::EPSILON.into(),
        ref given => given.real(),
    };
    let length = weight.len();
    let mean_square = |row: &[f64]| row.iter().map(|x| x * x).sum::<f64>() / length as f64;
    let rstd: Vec<f64> =
        x.chunks(length).map(|row| 1.0 / (mean_square(row) + eps).sqrt()).collect();
    let output = (0..x.len()).map(|at| x[at] * rstd[at / length] * weight[at % length]).collect();
    call.outputs.iter().zip([output, rstd]).for_each(|(view, values)| view.write(&values));
}

pub(crate) fn backward(call: &Call) {
    let ([grad, x, rstd], weight) =
        ([0, 1, 3].map(|at| call[at].read::<f64>()), weight(call, 4, 2));
    let Argument::List(mask) = &call.arguments[5] else { panic!("it is not a mask") };
    let length = weight.len();
    let (mut of_input, mut of_weight) = (Vec::new(), vec![0.0; length]);
    for ((grad, x), rstd) in grad.chunks(length).zip(x.chunks(length)).zip(rstd) {
        let (weighted, normal) = (|at: usize| grad[at] * weight[at], |at: usize| x[at] * rstd);
        let slope = (0..length).map(|at| weighted(at) * normal(at)).sum::<f64>() / length as f64;
        of_input.extend((0..length).map(|at| (weighted(at) - normal(at) * slope) * rstd));
        (0..length).for_each(|at| of_weight[at] += grad[at] * normal(at));
    }
    let results =
        [of_input, of_weight].into_iter().zip(mask).filter(|(_, flag)| flag.integer() != 0);
    call.outputs.iter().zip(results).for_each(|(view, (values, _))| view.write(&values));
}
