//! Rotary embedding, as a vendor would first write it: a plain loop, in f64.

use crate::call::Call;

pub(crate) fn run(call: &Call) {
    let (features, pairs) = (call[0].row() as usize, call[1].row() as usize);
    let shape = [&call[0].shape[..call[0].shape.len() - 1], &[pairs as i64]].concat();
    let [cos, sin] = [1, 2].map(|at| call[at].expanded(&shape).read::<f64>());
    let (interleaved, mut values) = (call.arguments[3].integer() != 0, call[0].read::<f64>());
    for (angle, (cos, sin)) in cos.into_iter().zip(sin).enumerate() {
        let (row, pair) = (&mut values[angle / pairs * features..], angle % pairs);
        let (first, second) =
            if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
        let (x, y) = (row[first], row[second]);
        (row[first], row[second]) = (x * cos - y * sin, x * sin + y * cos);
    }
    call.outputs[0].write(&values);
}
