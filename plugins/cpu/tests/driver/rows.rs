//! Row programs. Their inputs are small integers, so every sum is exact in any order.

use half::bf16;
use opdock_plugin::DType::*;
use opdock_plugin::Reduction::{self, *};
use opdock_plugin::Type;
use opdock_plugin::program::Opcode::{self, Abs, Add, Cast, Exp, Mul, Sub};
use opdock_plugin::program::{InputKind, Program};

use crate::builder::Builder;
use crate::host::{Device, Group, View, dense_strides, scrambled, view};

/// The kept extents, the reduced ones, and the strides of a tensor that has no element twice.
type Layout = (&'static [i64], &'static [i64], &'static [i64]);

const LAYOUTS: &[Layout] = &[
    (&[], &[1], &[1]),
    (&[], &[17], &[1]),
    (&[], &[1 << 18], &[1]),
    // Contiguous rows: several to a tile, one, and several tiles to each.
    (&[2000], &[3], &[3, 1]),
    (&[700], &[16], &[16, 1]),
    (&[301], &[49], &[49, 1]),
    (&[5, 41], &[300], &[12_400, 302, 1]),
    (&[130], &[768], &[768, 1]),
    (&[70], &[1025], &[1025, 1]),
    (&[3], &[50_257], &[50_257, 1]),
    (&[9], &[700], &[1400, 2]),
    // Batch norm.
    (&[43], &[4, 49], &[49, 2107, 1]),
    (&[5], &[3, 3136], &[3136, 15_680, 1]),
    (&[9], &[41, 20], &[23, 207, 1]),
    // Interleaved rows. The last has too many elements for the row cache.
    (&[3], &[20_001], &[1, 3]),
    (&[40], &[1999], &[1, 40]),
    (&[1100], &[70], &[1, 1100]),
    (&[6, 50], &[35], &[1750, 1, 50]),
    (&[50, 33], &[5], &[1, 250, 50]),
    (&[50], &[17_000], &[1, 50]),
];

/// Windows that overlap, and a tensor that is the same along its rows: layouts only of inputs.
const WINDOWS: &[Layout] = &[
    (&[6, 13, 13], &[3, 3], &[784, 56, 2, 28, 1]),
    (&[5, 56, 56], &[3, 3], &[3364, 58, 1, 58, 1]),
    (&[3, 40, 40], &[3, 3], &[6561, 162, 2, 81, 1]),
    (&[90, 7, 7], &[3, 3], &[81, 9, 1, 9, 1]),
    (&[7, 7, 24], &[3, 3], &[216, 24, 1, 216, 24]),
    (&[4, 3, 3], &[20, 20], &[1681, 41, 1, 82, 2]),
    (&[30], &[100], &[1, 0]),
];

const ELEMENTS: usize = 850_000;

/// A layout's group, for which operands can be made.
struct Case<'a> {
    device: &'a Device,
    shape: Vec<i64>,
    layout: Layout,
}

impl<'a> Case<'a> {
    fn new(device: &'a Device, &layout: &Layout) -> Self {
        Self { device, shape: [layout.0, layout.1].concat(), layout }
    }

    fn length(&self) -> usize {
        self.layout.1.iter().product::<i64>() as usize
    }

    fn rows(&self) -> usize {
        self.layout.0.iter().product::<i64>() as usize
    }

    fn span(&self) -> usize {
        self.shape.iter().zip(self.layout.2).map(|(n, stride)| (n - 1) * stride).sum::<i64>()
            as usize
            + 1
    }

    fn tensor(&self, values: &[f32]) -> View {
        view(self.device.buffer(&values[..self.span()]), 0, self.layout.2)
    }

    fn per_row<T: bytemuck::Pod>(&self, values: &[T]) -> View {
        let strides = [dense_strides(self.layout.0), vec![0; self.layout.1.len()]].concat();
        view(self.device.buffer(&values[..self.rows()]), 0, &strides)
    }

    /// A tensor that is the same for every row, as a norm's weight is.
    fn per_column(&self, values: &[f32]) -> View {
        let strides = [vec![0; self.layout.0.len()], dense_strides(self.layout.1)].concat();
        view(self.device.buffer(&values[..self.length()]), 0, &strides)
    }

    fn launch(&self, program: &Program, operands: &[&View], scalars: &[f64]) {
        let (shape, reduced_rank) = (self.shape.clone(), self.layout.1.len() as u32);
        let operands = operands.iter().copied().cloned().collect();
        let group = Group { shape, reduced_rank, operands, scalars: scalars.into() };
        self.device.launch(program, &[group]);
    }

    /// A tensor's elements, row after row.
    fn elements(&self, tensor: &View) -> Vec<f32> {
        let all = self.device.read::<f32>(tensor.buffer, self.span());
        tensor.positions(&self.shape).into_iter().map(|position| all[position]).collect()
    }

    fn row_values<T: bytemuck::Pod>(&self, tensor: &View) -> Vec<T> {
        self.device.read(tensor.buffer, self.rows())
    }
}

fn reduce(b: &mut Builder, value: u32, how: Reduction, ty: Type) -> u32 {
    b.push(Opcode::Reduce, ty, &[value], how.code().into())
}

#[test]
fn three_passes_in_place_give_exact_results_in_every_layout() {
    let mut b = Builder::default();
    let scale = b.scalar();
    let (x, weight, old) = (b.tensor(F32), b.tensor(F32), b.input(InputKind::Row, F32));
    let greatest = reduce(&mut b, x, Max, Type::F32);
    let shift = b.apply(Add, &[greatest, old]);
    let difference = b.apply(Sub, &[x, shift]);
    // Two steps, so the last pass finds it in the row cache.
    let distance = b.apply(Abs, &[difference]);
    let sum = reduce(&mut b, distance, Sum, Type::F32);
    let weighted = b.apply(Mul, &[distance, weight]);
    let (y, new) = (b.apply(Sub, &[weighted, sum]), b.apply(Mul, &[shift, scale]));
    let outputs = [(new, F32), (y, F32), (sum, F32), (distance, F32), (old, F32), (greatest, BF16)];
    let program = b.finish(&outputs.map(|(value, dtype)| (value, dtype, None)));
    let [xs, weights, olds] = [1, 2, 3].map(|seed| scrambled::<f32>(ELEMENTS, seed));
    Device::each(|device| {
        for case in LAYOUTS.iter().map(|layout| Case::new(device, layout)) {
            let (x, weight, old) =
                (case.tensor(&xs), case.per_column(&weights), case.per_row(&olds));
            let (distances, sums, copies) =
                (case.tensor(&olds), case.per_row(&xs), case.per_row(&xs));
            let (maxima, before) = (case.per_row(&xs), case.elements(&x));
            let operands = [&x, &weight, &old, &old, &x, &sums, &distances, &copies, &maxima];
            case.launch(&program, &operands, &[0.5]);

            let (mut per_row, mut per_element) = ([(); 3].map(|()| vec![]), [vec![], vec![]]);
            for (row, old) in before.chunks(case.length()).zip(&olds) {
                let greatest = row.iter().copied().fold(f32::MIN, f32::max);
                let distances = row.iter().map(|x| (x - (greatest + old)).abs());
                let sum = distances.clone().sum::<f32>();
                per_element[0].extend(distances.clone().zip(&weights).map(|(d, w)| d * w - sum));
                per_element[1].extend(distances);
                let values = [(greatest + old) * 0.5, sum, greatest];
                per_row.iter_mut().zip(values).for_each(|(all, value)| all.push(value));
            }
            let maxima = case.row_values(&maxima).into_iter().map(bf16::to_f32).collect();
            let found = [case.row_values(&old), case.row_values(&sums), maxima];
            assert!(found == per_row, "{:?}", case.layout);
            assert!([&x, &distances].map(|t| case.elements(t)) == per_element, "{:?}", case.layout);
            assert_eq!(case.row_values::<f32>(&copies), olds[..case.rows()]);
        }
    });
}

#[test]
fn a_value_is_stored_and_reduced_in_one_pass_that_threads_share() {
    let mut b = Builder::default();
    let (x, bias) = (b.tensor(F32), b.input(InputKind::Row, F32));
    let y = b.apply(Add, &[x, bias]);
    let (sum_y, least_x) = (reduce(&mut b, y, Sum, Type::F32), reduce(&mut b, x, Min, Type::F32));
    let biases = reduce(&mut b, bias, Sum, Type::F32);
    let sum_x = b.apply(Sub, &[sum_y, biases]);
    let program = b.finish(&[(y, F32, None), (sum_x, F32, None), (least_x, F32, None)]);
    let [xs, biases] = [1, 2].map(|seed| scrambled::<f32>(ELEMENTS, seed));
    Device::each(|device| {
        for case in LAYOUTS.iter().map(|layout| Case::new(device, layout)) {
            let (x, bias, least) = (case.tensor(&xs), case.per_row(&biases), case.per_row(&xs));
            let before = case.elements(&x);
            case.launch(&program, &[&x, &bias, &x, &bias, &least], &[]);

            let rows = before.chunks(case.length());
            let ys = rows.clone().zip(&biases).flat_map(|(row, b)| row.iter().map(move |x| x + b));
            assert!(ys.eq(case.elements(&x)), "{:?}", case.layout);
            let sums = rows.clone().map(|row| row.iter().sum::<f32>());
            assert!(sums.eq(case.row_values::<f32>(&bias)), "{:?}", case.layout);
            let minima = rows.map(|row| row.iter().copied().fold(f32::MAX, f32::min));
            assert!(minima.eq(case.row_values::<f32>(&least)), "{:?}", case.layout);
        }
    });
}

#[test]
fn windows_are_convolved_and_searched() {
    let mut b = Builder::default();
    let limit = b.scalar();
    let (x, weight, bias) = (b.tensor(F32), b.tensor(F32), b.input(InputKind::Row, F32));
    let position = b.input(InputKind::Position, I64);
    let product = b.apply(Mul, &[x, weight]);
    let sum = reduce(&mut b, product, Sum, Type::F32);
    let biased = b.apply(Add, &[sum, bias]);
    let clamped = b.apply(Opcode::Min, &[biased, limit]);
    let greatest = reduce(&mut b, x, Max, Type::F32);
    let is_greatest = b.push(Opcode::Eq, Type::Bool, &[x, greatest], 0);
    let mask = b.push(Cast, Type::I64, &[is_greatest], 0);
    let candidate = b.apply(Mul, &[mask, position]);
    let last = reduce(&mut b, candidate, Max, Type::I64);
    let program = b.finish(&[(clamped, F32, None), (last, I64, None), (limit, F32, None)]);
    let [xs, weights, biases] = [1, 2, 3].map(|seed| scrambled::<f32>(ELEMENTS, seed));
    let weights: Vec<_> = weights.iter().map(|weight| weight % 3.0).collect();
    Device::each(|device| {
        for case in WINDOWS.iter().chain(LAYOUTS).map(|layout| Case::new(device, layout)) {
            let (x, weight, bias) =
                (case.tensor(&xs), case.per_column(&weights), case.per_row(&biases));
            let position = view(std::ptr::null_mut(), 0, &weight.strides);
            let (results, limits) = (case.per_row(&xs), case.per_row(&xs));
            let lasts = case.per_row(&vec![-1i64; case.rows()]);
            let operands = [&x, &weight, &bias, &position, &results, &lasts, &limits];
            case.launch(&program, &operands, &[600.0]);

            let elements = case.elements(&x);
            let rows = elements.chunks(case.length());
            let dot = |row: &[f32]| row.iter().zip(&weights).map(|(x, w)| x * w).sum::<f32>();
            let expected =
                rows.clone().zip(&biases).map(|(row, bias)| (dot(row) + bias).min(600.0));
            assert!(expected.eq(case.row_values::<f32>(&results)), "{:?}", case.layout);
            let last =
                |row: &[f32]| (0..row.len()).max_by_key(|&at| row[at] as i64).unwrap() as i64;
            assert!(rows.map(last).eq(case.row_values::<i64>(&lasts)), "{:?}", case.layout);
            assert_eq!(case.row_values::<f32>(&limits), vec![600.0; case.rows()]);
        }
    });
}

#[test]
fn softmax_is_accurate_and_a_nan_spoils_only_its_row() {
    let mut b = Builder::default();
    let x = b.tensor(F32);
    let greatest = reduce(&mut b, x, Max, Type::F32);
    let shifted = b.apply(Sub, &[x, greatest]);
    let power = b.apply(Exp, &[shifted]);
    let sum = reduce(&mut b, power, Sum, Type::F32);
    let y = b.apply(Opcode::Div, &[power, sum]);
    let program = b.finish(&[(y, F32, None)]);
    let mut xs: Vec<_> = scrambled::<f32>(ELEMENTS, 1).iter().map(|x| x / 4.0).collect();
    xs[1400] = f32::NAN;
    Device::each(|device| {
        for case in LAYOUTS.iter().map(|layout| Case::new(device, layout)) {
            let (x, y) = (case.tensor(&xs), case.tensor(&xs));
            case.launch(&program, &[&x, &y], &[]);

            let (from, to) = (case.elements(&x), case.elements(&y));
            for (from, to) in from.chunks(case.length()).zip(to.chunks(case.length())) {
                let powers: Vec<_> = from.iter().map(|&x| f64::from(x).exp()).collect();
                let sum = powers.iter().sum::<f64>();
                let is_close = |(power, &y): (&f64, &f32)| match sum.is_nan() {
                    true => y.is_nan(),
                    false => (f64::from(y) * sum / power - 1.0).abs() < 1e-6,
                };
                assert!(powers.iter().zip(to).all(is_close), "{:?}", case.layout);
            }
        }
    });
}
