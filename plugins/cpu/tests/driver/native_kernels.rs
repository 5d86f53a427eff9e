use opdock_plugin::DType::*;
use opdock_plugin::abi::OpdockValue;

use crate::host::{Device, dense_strides, scrambled};

#[test]
fn topk_is_the_start_of_a_stable_sort() {
    Device::each(|device| {
        for (length, k, inner) in
            [(1, 1, 1), (130, 1, 1), (131, 1, 1), (5000, 50, 1), (700, 9, 3), (300, 300, 1)]
        {
            for (largest, slope) in [(0, 0.0), (1, 0.0), (1, 1.0)] {
                let noise = scrambled::<f32>((length * inner) as usize, 1).into_iter();
                let keys: Vec<_> =
                    noise.zip(0u16..).map(|(x, at)| x + slope * f32::from(at)).collect();
                let [values, columns] =
                    [F32, I64].map(|dtype| device.unwritten(dtype, &[k, inner]));
                let source = device.dense(F32, &keys, &[length, inner]);
                device.run("topk", &[&source], &[k, -2, largest, 1], &[&values, &columns]);
                let got =
                    device.values::<f32>(&values).into_iter().zip(device.values::<i64>(&columns));
                let mut last: Vec<_> = keys
                    .into_iter()
                    .skip(inner as usize - 1)
                    .step_by(inner as usize)
                    .zip(0..)
                    .collect();
                last.sort_by_key(|(key, _)| *key as i64 * (1 - 2 * largest));
                let got: Vec<_> = got.skip(inner as usize - 1).step_by(inner as usize).collect();
                assert_eq!(got, last[..k as usize], "{k} of {length}");
            }
        }
    });
}

#[test]
fn nonzero_lists_coordinates_in_order() {
    Device::each(|device| {
        for shape in [&[200_003][..], &[1500, 65], &[70, 1, 500, 3], &[2, 1]] {
            let count = shape.iter().product::<i64>();
            let values = scrambled::<i16>(count as usize, 1)
                .into_iter()
                .map(|x| [0.0, -0.0, f32::NAN, -1e-45][x as usize % 4]);
            let values: Vec<_> = values.collect();
            device.run("nonzero", &[&device.dense(F32, &values, shape)], &[], &[]);
            let coordinates =
                |at| dense_strides(shape).into_iter().zip(shape).map(move |(s, n)| at / s % n);
            let expected: Vec<_> =
                (0..count).filter(|&at| values[at as usize] != 0.0).flat_map(coordinates).collect();
            let (extents, buffer) = device.allocated.take();
            assert_eq!(extents, [expected.len() / shape.len(), shape.len()].map(|n| n as i64));
            assert!(
                buffer.is_null() || device.read::<i64>(buffer, expected.len()) == expected,
                "{shape:?}"
            );
        }
    });
}

#[test]
fn convolution_matches_its_definition() {
    // Images, groups, a group's channels and filters, the side, taps, stride, padding and dilation.
    let cases = [
        [1, 1, 1, 1, 1, 1, 1, 0, 1],
        [2, 2, 3, 2, 35, 1, 1, 0, 1],
        [2, 3, 1, 1, 37, 3, 1, 1, 1],
        [1, 1, 230, 7, 9, 3, 1, 1, 1],
        [3, 2, 2, 3, 20, 4, 3, 11, 2],
    ];
    Device::each(|device| {
        for case @ [images, groups, channels, filters, side, taps, stride, padding, dilation] in
            cases
        {
            let outputs = (side + 2 * padding - dilation * (taps - 1) - 1) / stride + 1;
            let shapes = [
                &[images, groups * channels, side, side][..],
                &[groups * filters, channels, taps, taps],
                &[groups * filters],
            ];
            let values =
                shapes.map(|shape| scrambled::<f32>(shape.iter().product::<i64>() as usize, 1));
            let [input, weight, bias] =
                [0, 1, 2].map(|at| device.dense(F32, &values[at], shapes[at]));
            let output = device.unwritten(F32, &[images, groups * filters, outputs, outputs]);
            let settings = [[stride], [padding], [dilation]];
            let mut others: Vec<_> =
                settings.iter().map(|list| OpdockValue::integers(list)).collect();
            others.extend([
                OpdockValue::flag(false),
                OpdockValue::integers(&[0]),
                OpdockValue::integer(groups),
            ]);
            device.run_with("convolution", &[&input, &weight, &bias], &others, &[&output]);

            for (at, got) in (0..).zip(device.values::<f32>(&output)) {
                let plane = at / outputs / outputs;
                let (filter, mut sum) = (plane % (groups * filters), 0.0);
                for term in 0..channels * taps * taps {
                    let [y, x] = [(at / outputs, term / taps), (at, term)].map(|(output, tap)| {
                        output % outputs * stride + tap % taps * dilation - padding
                    });
                    if (0..side).contains(&y) && (0..side).contains(&x) {
                        let channel = plane / filters * channels + term / taps / taps;
                        let weight = values[1][(filter * channels * taps * taps + term) as usize];
                        sum += weight * values[0][((channel * side + y) * side + x) as usize];
                    }
                }
                assert_eq!(got, sum + values[2][filter as usize], "output {at} of {case:?}");
            }
        }
    });
}
