//! Attention's two passes, against the header's formulas in plain loops.

use std::iter::zip;

use opdock::{DType, Device, Result, Runtime, Scalar, Tensor, Value};

use crate::calls::{call, values};
use crate::support::{read, refused, runtime};

const SEED: u64 = 7;

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch, the heads of keys, and the query heads for each of those.
    heads: [i64; 3],
    /// The queries and the keys.
    lengths: [i64; 2],
    /// Of a key and of a value.
    features: [i64; 2],
    dtype: DType,
    mask: Option<(DType, [i64; 4])>,
    causal: bool,
    dropout_p: f64,
}

const SMALL: Case = Case {
    heads: [2, 2, 3],
    lengths: [5, 7],
    features: [4, 3],
    dtype: DType::F32,
    mask: None,
    causal: false,
    dropout_p: 0.0,
};

/// `cpu` with or without its own kernels, or another driver.
fn open(name: &str) -> Result<(Runtime, Device)> {
    let runtime = runtime();
    runtime.set_strict(true);
    let device = runtime.device(name.split(' ').next().unwrap())?;
    for kernel in name.split(" -").skip(1) {
        device.disable_kernel(kernel, DType::ALL)?;
    }
    Ok((runtime, device))
}

const COMPOSITE: &str = "cpu -_attention -_attention_backward";
const WITHOUT_MATMUL_ADD: &str = "core -core::matmul_add";

/// Numbers from -1 to 1, with the second and third dimensions exchanged in memory as in a model.
fn noise(device: &Device, shape: [i64; 4], dtype: DType, seed: u64) -> Result<Tensor> {
    let ([a, b, c, d], mut random) = (shape, fastrand::Rng::with_seed(seed));
    let numbers: Vec<Scalar> =
        (0..a * b * c * d).map(|_| (2.0 * random.f64() - 1.0).into()).collect();
    Tensor::from_scalars(device, &numbers, &[a, c, b, d], dtype)?.transpose(1, 2)
}

impl Case {
    const SCALE: f64 = 0.7;

    fn scores(&self) -> [i64; 4] {
        [self.heads[0], self.heads[1] * self.heads[2], self.lengths[0], self.lengths[1]]
    }

    /// The query, the key, the value and the output's gradient.
    fn operands(&self, device: &Device) -> Result<[Tensor; 4]> {
        let ([batch, heads, queries, keys], groups) = (self.scores(), self.heads[1]);
        let ([depth, width], dtype) = (self.features, self.dtype);
        Ok([
            noise(device, [batch, heads, queries, depth], dtype, 1)?,
            noise(device, [batch, groups, keys, depth], dtype, 2)?,
            noise(device, [batch, groups, keys, width], dtype, 3)?,
            noise(device, [batch, heads, queries, width], dtype, 4)?,
        ])
    }

    /// It hides a quarter of the keys, and all from the last query unless the queries share it.
    fn mask(&self, device: &Device) -> Result<Option<Tensor>> {
        let Some((dtype, shape)) = self.mask else { return Ok(None) };
        let terms = noise(device, shape, DType::F32, 5)?;
        if shape[2] > 1 {
            terms.select(2, -1)?.fill_(-1.0)?;
        }
        Ok(Some(match dtype {
            DType::Bool => terms.gt(-0.5)?,
            _ => terms.masked_fill(&terms.le(-0.5)?, f64::NEG_INFINITY)?.to_dtype(dtype)?,
        }))
    }

    /// The output, the log-sum-exp, and the gradients of the query, key, value and a float mask.
    fn run(&self, device: &Device) -> Result<Vec<Tensor>> {
        let ([query, key, value, grad], mask) = (self.operands(device)?, self.mask(device)?);
        let wanted = [true, true, true, self.mask.is_some_and(|(dtype, _)| dtype == self.dtype)];
        let (p, causal) = (self.dropout_p, self.causal);
        let leading = values![query, key, value, mask, p, causal, Self::SCALE, SEED as i64, 0];
        let results = call(device, "_attention", leading)?;
        let rest = values![&results[0], &results[1], grad, wanted];
        let grads = call(device, "_attention_backward", &[&leading[..], rest].concat())?;
        Ok([results, grads].concat())
    }

    /// What [`run`](Self::run) should give. The first call after a seeding gives dropout's factors.
    fn expected(&self) -> Result<[Vec<f64>; 6]> {
        let ((runtime, device), scores) = (open("cpu")?, self.scores());
        let [query, key, value, grad] = self.operands(&device)?.map(|tensor| read(&tensor));
        runtime.set_seed(SEED);
        let factors =
            read(&Tensor::full(&device, &scores, 1, DType::F64)?.dropout(self.dropout_p)?.0);
        let mask =
            self.mask(&device)?.map_or_else(|| Tensor::zeros(&device, &[], DType::F32), Ok)?;
        let places = crate::support::counting(&device, mask.shape());
        let (terms, places) = (read(&mask), read(&places.expand(&scores)?));
        let term = |at: usize| match mask.dtype() {
            DType::Bool => terms[places[at] as usize].ln(),
            _ => terms[places[at] as usize],
        };

        let [[queries, keys], [depth, width]] =
            [self.lengths, self.features].map(|pair| pair.map(|extent| extent as usize));
        let [mut output, mut grad_query, mut grad_key, mut grad_value, mut grad_mask] =
            [&grad, &query, &key, &value, &terms].map(|like| vec![0.0; like.len()]);
        let mut logsumexp = Vec::new();
        let dot = |a: &[f64], b: &[f64]| zip(a, b).map(|(a, b)| a * b).sum::<f64>();
        let add = |sums: &mut [f64], weight: f64, row: &[f64]| {
            zip(sums, row).for_each(|(sum, x)| *sum += weight * x);
        };
        for row in 0..query.len() / depth {
            let first_key = row / queries / self.heads[2] as usize * keys;
            let (q, g) = (&query[row * depth..][..depth], &grad[row * width..][..width]);
            let k = |j: usize| &key[(first_key + j) * depth..][..depth];
            let v = |j: usize| &value[(first_key + j) * width..][..width];
            let seen = 0..if self.causal { keys.min(row % queries + 1) } else { keys };
            let power = |j| (Self::SCALE * dot(q, k(j)) + term(row * keys + j)).exp();
            let total = Some(seen.clone().map(power).sum()).filter(|&sum| sum > 0.0).unwrap_or(1.0);
            logsumexp.push(f64::ln(total));
            let own = &mut output[row * width..][..width];
            seen.clone().for_each(|j| add(own, power(j) / total * factors[row * keys + j], v(j)));
            for j in seen {
                let (weight, factor) = (power(j) / total, factors[row * keys + j]);
                let grad_score = weight * (factor * dot(g, v(j)) - dot(g, own));
                add(&mut grad_query[row * depth..], Self::SCALE * grad_score, k(j));
                add(&mut grad_key[(first_key + j) * depth..], Self::SCALE * grad_score, q);
                add(&mut grad_value[(first_key + j) * width..], weight * factor, g);
                grad_mask[places[row * keys + j] as usize] += grad_score;
            }
        }
        Ok([output, logsumexp, grad_query, grad_key, grad_value, grad_mask])
    }

    fn check(&self, drivers: &[&str]) -> Result<()> {
        let expected = self.expected()?;
        let tolerance = match self.dtype {
            DType::F64 => 1e-12,
            DType::F32 => 1e-5,
            DType::F16 => 3e-3,
            _ => 2e-2,
        };
        for driver in drivers {
            let results = self.run(&open(driver)?.1)?;
            assert!(results.len() >= 5);
            for (index, (got, expected)) in zip(&results, &expected).enumerate() {
                let size = expected.iter().fold(0.1, |size, x| x.abs().max(size));
                let is_near = |(a, b): (f64, &f64)| (a - b).abs() <= tolerance * size;
                assert_eq!(got.numel() as usize, expected.len());
                assert!(zip(read(got), expected).all(is_near), "{index} of {self:?} on {driver}");
            }
        }
        Ok(())
    }
}

#[test]
fn both_passes_follow_the_header() -> Result<()> {
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::F16] {
        let plain = Case { dtype, ..SMALL };
        let cases = [
            plain,
            Case { causal: true, dropout_p: 0.3, ..plain },
            Case { causal: true, lengths: [7, 5], heads: [1, 3, 1], ..plain },
            Case { lengths: [1, 70], dropout_p: 1.0, ..plain },
            Case { mask: Some((DType::Bool, [2, 1, 5, 7])), causal: true, ..plain },
            Case { mask: Some((dtype, [1, 6, 5, 7])), dropout_p: 0.3, ..plain },
            Case { mask: Some((dtype, [2, 1, 1, 7])), ..plain },
            Case { mask: Some((DType::F32, [2, 6, 5, 1])), lengths: [5, 18], ..plain },
        ];
        for case in cases {
            case.check(&["reference", "cpu", COMPOSITE, "core", WITHOUT_MATMUL_ADD])?;
        }
    }
    Ok(())
}

#[test]
fn blocks_and_tiles_leave_no_seams() -> Result<()> {
    let long = Case { heads: [1, 1, 2], lengths: [530, 300], features: [3, 2], ..SMALL };
    let cases = [
        Case { causal: true, dropout_p: 0.2, ..long },
        Case { causal: true, lengths: [270, 330], heads: [2, 1, 1], dtype: DType::BF16, ..long },
        Case { mask: Some((DType::Bool, [1, 1, 530, 300])), ..long },
        Case { mask: Some((DType::F32, [1, 2, 1, 300])), ..long },
        Case {
            mask: Some((DType::F32, [1, 1, 1, 5000])),
            lengths: [1, 5000],
            dtype: DType::F16,
            ..long
        },
    ];
    cases.iter().try_for_each(|case| case.check(&["cpu", COMPOSITE]))
}

#[test]
fn four_times_the_length_takes_at_most_four_times_the_memory() -> Result<()> {
    for (driver, causal) in [("cpu", true), (COMPOSITE, true), (COMPOSITE, false)] {
        let peak = |length| -> Result<f64> {
            let ((_, device), lengths) = (open(driver)?, [length; 2]);
            let case = Case { heads: [1, 1, 1], lengths, features: [16; 2], causal, ..SMALL };
            case.run(&device)?;
            device.synchronize().map(|()| device.counters().peak_bytes_in_use as f64)
        };
        // All the scores at once would take sixteen times as much.
        let growth = peak(4096)? / peak(1024)?;
        assert!(growth < 4.2, "{growth} on {driver}");
    }
    Ok(())
}

#[test]
fn without_keys_the_output_and_the_gradient_are_zero() -> Result<()> {
    let results = Case { lengths: [5, 0], ..SMALL }.run(&open("cpu")?.1)?;
    assert_eq!([&results[0], &results[2]].map(read), [vec![0.0; 180], vec![0.0; 240]]);
    Ok(())
}

#[test]
fn bad_calls_are_refused_with_their_cause() -> Result<()> {
    let (_, device) = &open("cpu")?;
    let [query, key, value, grad] = &SMALL.operands(device)?;
    let flags = Tensor::zeros(device, &[1, 1, 5, 7], DType::Bool)?;
    let logsumexp = Tensor::zeros(device, &[2, 6, 5], DType::F32)?;
    let wanted = [true, true, true, false];
    let sound =
        values![query, key, value, &flags, 0.0, false, 1.0, 0, 0, grad, logsumexp, grad, wanted];
    call(device, "_attention_backward", sound)?;
    let mistakes: [(usize, Value, &str); 8] = [
        (0, query.select(0, 0)?.into(), "rank 4"),
        (0, query.narrow(1, 0, 5)?.into(), "do not divide"),
        (2, value.narrow(2, 0, 6)?.into(), "value"),
        (3, flags.transpose(2, 3)?.into(), "does not broadcast"),
        (4, 1.5.into(), "dropout_p"),
        (10, grad.into(), "logsumexp"),
        (11, query.into(), "grad_output"),
        (12, [true; 4].into(), "float mask"),
    ];
    for (slot, mistake, cause) in mistakes {
        let mut arguments = sound.to_vec();
        arguments[slot] = mistake;
        refused(call(device, "_attention_backward", &arguments), &[cause]);
    }
    Ok(())
}
