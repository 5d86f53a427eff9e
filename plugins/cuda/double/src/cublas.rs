//! cuBLAS's batched product, as its manual defines it: column-major, with checked leading dimensions.

use std::sync::atomic::{AtomicBool, Ordering};

use half::{bf16, f16};

use crate::gpu::{Gpu, Status, current};

const NOT_INITIALIZED: u32 = 1;
const INVALID_VALUE: u32 = 7;

const R_32F: u32 = 0;
const R_64F: u32 = 1;
const R_16F: u32 = 2;
const R_16BF: u32 = 14;
const COMPUTE_32F: u32 = 68;
const COMPUTE_64F: u32 = 70;
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

pub(crate) static FAILS_TO_START: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Default)]
struct Handle {
    stream: usize,
    math_mode: u32,
}

fn with_handle<T>(handle: usize, act: impl FnOnce(&mut Handle) -> T) -> Status<T> {
    current(|gpu| gpu.get(handle).map(act)).or(Err(NOT_INITIALIZED))
}

/// A batch of matrices, after its operation.
#[derive(Clone, Copy)]
struct Matrices {
    address: usize,
    data: u32,
    transposed: bool,
    leading: i32,
    stride: i64,
}

impl Matrices {
    fn can_be(self, rows: i32, columns: i32) -> bool {
        self.leading >= if self.transposed { columns } else { rows }.max(1)
    }

    fn locate(self, gpu: &Gpu, [batch, row, column]: [i32; 3]) -> Status<usize> {
        let [near, far] =
            if self.transposed { [column, row] } else { [row, column] }.map(i64::from);
        let element = i64::from(batch) * self.stride + far * i64::from(self.leading) + near;
        let size = match self.data {
            R_64F => 8,
            R_32F => 4,
            _ => 2,
        };
        let address = self.address + element as usize * size;
        gpu.check_range(address, size).map(|()| address)
    }

    fn read(self, gpu: &Gpu, index: [i32; 3]) -> Status<f64> {
        let address = self.locate(gpu, index)?;
        // SAFETY: the element lies in an allocation.
        Ok(unsafe {
            match self.data {
                R_64F => *(address as *const f64),
                R_32F => (*(address as *const f32)).into(),
                R_16F => (*(address as *const f16)).into(),
                _ => (*(address as *const bf16)).into(),
            }
        })
    }

    fn write(self, gpu: &Gpu, index: [i32; 3], value: f64) -> Status {
        let address = self.locate(gpu, index)?;
        // SAFETY: the element lies in an allocation.
        unsafe {
            match self.data {
                R_64F => *(address as *mut f64) = value,
                R_32F => *(address as *mut f32) = value as f32,
                R_16F => *(address as *mut f16) = f16::from_f32(value as f32),
                _ => *(address as *mut bf16) = bf16::from_f32(value as f32),
            }
        }
        Ok(())
    }
}

export! {
    fn cublasGetProperty(property: u32, value: *mut i32) {
        *value = if property == 0 { crate::major_release("TOOLKIT") } else { 0 };
        Ok(())
    }

    fn cublasCreate_v2(handle: *mut usize) {
        if FAILS_TO_START.swap(false, Ordering::Relaxed) {
            return Err(NOT_INITIALIZED);
        }
        *handle = current(|gpu| Ok(gpu.add(Handle::default()))).or(Err(NOT_INITIALIZED))?;
        Ok(())
    }

    fn cublasDestroy_v2(handle: usize) {
        current(|gpu| gpu.remove::<Handle>(handle)).or(Err(NOT_INITIALIZED))
    }

    fn cublasSetStream_v2(handle: usize, stream: usize) {
        with_handle(handle, |handle| handle.stream = stream)
    }

    fn cublasSetMathMode(handle: usize, mode: u32) {
        with_handle(handle, |handle| handle.math_mode = mode)
    }

    fn cublasGemmStridedBatchedEx(
        handle: usize,
        operation_a: u32, operation_b: u32,
        m: i32, n: i32, k: i32,
        alpha: usize,
        a: usize, data_a: u32, leading_a: i32, stride_a: i64,
        b: usize, data_b: u32, leading_b: i32, stride_b: i64,
        beta: usize,
        c: usize, data_c: u32, leading_c: i32, stride_c: i64,
        batches: i32,
        compute: u32,
        _algorithm: i32,
    ) {
        let Handle { stream, math_mode } = with_handle(handle, |handle| *handle)?;
        // Whatever would let the real library lose precision, as TF32 does, is refused.
        let factors = match (data_a, compute, math_mode) {
            (R_64F, COMPUTE_64F, DISALLOW_REDUCED_PRECISION_REDUCTION) => {
                [alpha, beta].map(|factor| *(factor as *const f64))
            }
            (R_32F | R_16F | R_16BF, COMPUTE_32F, DISALLOW_REDUCED_PRECISION_REDUCTION) => {
                [alpha, beta].map(|factor| f64::from(*(factor as *const f32)))
            }
            _ => return Err(INVALID_VALUE),
        };
        let matrices = |address, data, operation: u32, leading, stride| {
            Matrices { address, data, transposed: operation != 0, leading, stride }
        };
        let a = matrices(a, data_a, operation_a, leading_a, stride_a);
        let b = matrices(b, data_b, operation_b, leading_b, stride_b);
        let c = matrices(c, data_c, 0, leading_c, stride_c);
        let shaped = a.can_be(m, k) && b.can_be(k, n) && c.can_be(m, n);
        let typed = data_a == data_b && (data_c == data_a || data_c == R_32F && data_a != R_64F);
        if !shaped || !typed || ![[1.0, 0.0], [1.0, 1.0]].contains(&factors) {
            return Err(INVALID_VALUE);
        }
        let multiply = move |gpu: &mut Gpu| {
            for (batch, column) in (0..batches).flat_map(|batch| (0..n).map(move |j| (batch, j))) {
                for row in 0..m {
                    let term = |i| Ok(a.read(gpu, [batch, row, i])? * b.read(gpu, [batch, i, column])?);
                    let at = [batch, row, column];
                    let before = if factors[1] == 0.0 { 0.0 } else { c.read(gpu, at)? };
                    c.write(gpu, at, before + (0..k).map(term).sum::<Status<f64>>()?)?;
                }
            }
            Ok(())
        };
        current(|gpu| gpu.enqueue(stream, multiply)).or(Err(INVALID_VALUE))
    }
}
