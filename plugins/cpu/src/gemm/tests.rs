use half::{bf16, f16};

use super::matrix::Element;
use super::quantized::Decoder;
use super::routines::routines;
use super::vector::{Lane, Portable, Vector};
use super::*;
use crate::pool::Pool;
use crate::simd::Baseline;

/// Small integers, whose sums are exact, in one of five layouts with a margin round it.
struct Operand<E> {
    memory: Vec<E>,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<E: Element + Default> Operand<E> {
    fn new<T: Lane + From<i8>>(shape @ [rows, columns]: [usize; 2], layout: usize) -> Self {
        let strides = [[columns + 3, 1], [1, rows], [2 * columns, 2], [0, 1], [1, 0]][layout];
        let mut memory = vec![E::default(); rows * strides[0] + columns * strides[1]];
        for (at, element) in memory.iter_mut().enumerate() {
            let value = ((at + layout).wrapping_mul(0x9e37_79b9) >> 13) % 7;
            // SAFETY: the tests pair `E` and `T` as a product does.
            unsafe { T::from(value as i8 - 3).write(element) };
        }
        Self { memory, shape, strides }
    }

    fn matrix(&mut self) -> Matrix {
        Matrix::new(self.memory.as_mut_ptr(), self.shape, self.strides)
    }

    fn place(&self, row: usize, column: usize) -> usize {
        row * self.strides[0] + column * self.strides[1]
    }

    fn get<T: Lane>(&self, row: usize, column: usize) -> T {
        // SAFETY: as above.
        unsafe { T::read(&self.memory[self.place(row, column)]) }
    }
}

/// Sizes on both sides of each tile, block and method.
const SIZES: [[usize; 3]; 18] = [
    [1, 1, 1],
    [2, 3, 2],
    [1, 300, 70],
    [70, 133, 1],
    [3, 77, 3100],
    [8, 4200, 9],
    [5, 64, 321],
    [6, 16, 64],
    [7, 9, 17],
    [13, 40, 50],
    [25, 530, 37],
    [31, 33, 97],
    [16, 1030, 140],
    [52, 2, 1100],
    [330, 3, 1030],
    [10, 1, 16],
    [35, 140, 301],
    [295, 800, 20],
];

/// Checks `multiply` with factors of `F`, sums of `T`, and an addend and output of `O`.
fn check<F, T, O>(multiply: impl Fn(Product))
where
    F: Element + Default,
    T: Lane + From<i8>,
    O: Element + Default + PartialEq,
{
    for (case, [rows, depth, columns]) in SIZES.into_iter().enumerate() {
        for turn in 0..6 {
            let mut a = Operand::<F>::new::<T>([rows, depth], [0, 0, 1, 1, 2, 4][turn]);
            let mut b = Operand::<F>::new::<T>([depth, columns], [0, 1, 0, 1, 3, 2][turn]);
            let mut out = Operand::<O>::new::<T>([rows, columns], (case + turn / 2) % 3);
            let kind = (case + 2 * turn) % 7;
            let mut own = Operand::<O>::new::<T>([rows, columns], kind % 5);
            let mut expected = out.memory.clone();
            for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
                let start = match kind {
                    5 => out.get(row, column),
                    6 => T::default(),
                    _ => own.get(row, column),
                };
                let terms = (0..depth).map(|at| a.get::<T>(row, at).times(b.get(at, column)));
                // SAFETY: as above.
                unsafe { terms.fold(start, T::plus).write(&mut expected[out.place(row, column)]) };
            }
            let target = out.matrix();
            let addend = (kind < 6).then(|| if kind == 5 { target } else { own.matrix() });
            multiply(Product { a: a.matrix(), b: b.matrix(), addend, out: target });
            assert!(out.memory == expected, "{rows} x {depth} x {columns}, turn {turn}");
        }
    }
}

fn check_threads<F, T, O>()
where
    F: Element + Default,
    T: Sum + From<i8>,
    O: Element + Default + PartialEq,
{
    for (simd, threads) in Simd::available().into_iter().zip([3, 1, 2]) {
        let (pool, gemms) = (Pool::new(Some(threads)).unwrap(), Gemms::new(simd, threads).unwrap());
        // SAFETY: `check` makes valid products.
        check::<F, T, O>(|product| unsafe { gemms.multiply_batch::<T>(&pool, 1, |_| product) });
    }
}

#[test]
fn every_dtype_is_exact_in_every_layout() {
    check_threads::<f32, f32, f32>();
    check_threads::<bf16, f32, bf16>();
    check_threads::<f16, f32, f16>();
    check_threads::<bf16, f32, f32>();
    check_threads::<f64, f64, f64>();
    check_threads::<i32, i32, i32>();
    check_threads::<i64, i64, i64>();
}

/// So that a machine without AVX-512 tests its shapes.
#[test]
fn the_widest_tiles_are_exact() {
    use super::routines::{Format, Routines};
    use super::tile::tiles;
    type Lanes<const N: usize> = Portable<Baseline, f32, N>;

    let gemms = Gemms::new(Simd::Baseline(Baseline), 1).unwrap();
    let routines = routines!(Lanes<16>, [1, 2, 3, 4], [f32, bf16], 512);
    // SAFETY: `check` makes valid products.
    check::<bf16, f32, f32>(|product| unsafe {
        Gemm::<f32> { routines, ..gemms.get() }.multiply(product);
    });
}

#[test]
fn a_packed_factor_serves_in_parts() {
    for simd in Simd::available() {
        let gemms = Gemms::new(simd, 1).unwrap();
        check::<f16, f32, f32>(|product| {
            let (mut gemm, [rows, columns]) = (gemms.get::<f32>(), product.out.shape);
            let mut memory = vec![f32::NAN; gemm.packed_len(product.b.shape)];
            // SAFETY: `check` makes valid products, and the memory outlives the panels.
            unsafe {
                let panels = gemm.pack(product.b, &mut memory);
                for part in matrix::pieces(columns, 3 * gemm.width()) {
                    let Product { a, addend, out, .. } = product.block(0..rows, part.clone());
                    gemm.multiply_packed(a, panels.columns(part), addend, out);
                }
            }
        });
    }
}

/// Other tests reach only the decoder of this machine's widest vector.
#[test]
fn the_portable_decoder_gives_every_fourth_code_in_a_vector() {
    let codes: [u8; 32] = std::array::from_fn(|at| (at * 7 + at / 16) as u8 % 16);
    let bytes: [u8; 16] = std::array::from_fn(|at| codes[2 * at] << 4 | codes[2 * at + 1]);
    // SAFETY: any machine has the vector, and those are the bytes of a step.
    let vectors = unsafe { Portable::<Baseline, f32, 8>::nibbles(bytes.as_ptr()) };
    for (first, vector) in vectors.into_iter().enumerate() {
        let mut lanes = [0.0_f32; 8];
        // SAFETY: there is room for its lanes.
        unsafe { vector.store(lanes.as_mut_ptr()) };
        assert_eq!(lanes, std::array::from_fn(|lane| f32::from(codes[4 * lane + first]) - 8.0));
    }
}

#[test]
fn every_instruction_set_gives_the_same_product_of_rounded_inputs() {
    let [count, depth, columns] = [5, 96, 11];
    // Each run reaches 127, so its step is 1, and all sums are exact.
    let input = |at: usize| if at % 32 == 7 { 127.0 } else { (at * 37 % 201) as f32 * 0.5 - 50.0 };
    let inputs = Vec::from_iter((0..count * depth).map(input));
    let mut codes = Vec::from_iter((0..columns * depth / 2).map(|at| (at * 73) as u8));
    let scales = Vec::from_iter((0..6 * columns).map(|at| bf16::from(at as i8 % 7 - 3)));
    let weight = |column: usize, at: usize| {
        let code = codes[(column * depth + at) / 2] >> [4, 0][at % 2] & 15;
        let pair = &scales[2 * (at / 32 * columns + column)..];
        (f32::from(code) - 8.0) * pair[0].to_f32() + pair[1].to_f32()
    };
    let sum = |index: usize| -> f32 {
        let row = inputs[index / columns * depth..][..depth].iter().enumerate();
        row.map(|(at, input)| input.round_ties_even() * weight(index % columns, at)).sum()
    };
    let expected = Vec::from_iter((0..count * columns).map(sum));
    for simd in Simd::available() {
        let mut out = vec![f32::NAN; count * columns];
        let product = QuantizedProduct {
            inputs: Matrix::new(inputs.as_ptr(), [count, depth], [depth, 1]),
            codes: Shared::new(codes.as_mut_ptr()),
            group: Some(32),
            scales: Matrix::new(scales.as_ptr(), [3, 2 * columns], [2 * columns, 1]),
            out: Matrix::new(out.as_mut_ptr(), [count, columns], [columns, 1]),
        };
        let (pool, gemms) = (Pool::new(Some(1)).unwrap(), Gemms::new(simd, 1).unwrap());
        // SAFETY: each matrix is all of its own vector.
        unsafe { gemms.multiply_w4a8(&pool, product) };
        assert_eq!(out, expected, "{}", simd.name());
    }
}
