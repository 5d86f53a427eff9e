//! Softmax, as a vendor would first write it: plain loops, in f64.

use crate::call::Call;

pub(crate) fn run(call: &Call) {
    let [mut input, mut output] = [call[0].clone(), call.outputs[0].clone()];
    for view in [&mut input, &mut output].into_iter().filter(|view| !view.shape.is_empty()) {
        view.shape[call.dimension(1)..].rotate_left(1);
        view.strides[call.dimension(1)..].rotate_left(1);
    }
    let mut values = input.read::<f64>();
    for row in values.chunks_mut(input.row() as usize) {
        let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        row.iter_mut().for_each(|x| *x = (*x - greatest).exp());
        let total: f64 = row.iter().sum();
        row.iter_mut().for_each(|x| *x /= total);
    }
    output.write(&values);
}
