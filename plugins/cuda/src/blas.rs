//! Matrix products in cuBLAS.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::cublas::sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F};
use cudarc::cublas::sys::cublasOperation_t::{self, CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType::{self, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F, CUDA_R_64F};
use cudarc::cublas::sys::{cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasStatus_t};
use opdock_gpu::Matrices;
use opdock_plugin::{DType, Error, Result};

use crate::libraries::Cublas;
use crate::memory::Memory;
use crate::stream::Stream;

/// The handle, from the first product on: making one is slow, and takes memory on the GPU.
#[derive(Default)]
pub(crate) struct LazyBlas {
    started: Option<Blas>,
    /// The products that have found no handle.
    attempts: u64,
}

impl LazyBlas {
    /// After a failure, as when memory is short, it declines, and tries again ever more rarely.
    pub(crate) fn get(&mut self, library: &'static Cublas, stream: &Arc<Stream>) -> Result<&Blas> {
        self.attempts += u64::from(self.started.is_none());
        if self.started.is_none()
            && (self.attempts.is_power_of_two() || self.attempts.is_multiple_of(1024))
        {
            let failed = |error: &_| log::warn!("matmul runs on tiles for now, because {error}");
            self.started = Blas::new(library, stream).inspect_err(failed).ok();
        }
        self.started.as_ref().ok_or_else(|| Error::declined("cuBLAS has not started"))
    }
}

pub(crate) struct Blas {
    handle: cublasHandle_t,
    library: &'static Cublas,
    stream: Arc<Stream>,
}

// SAFETY: a handle serves any thread that enters its context.
unsafe impl Send for Blas {}

impl Blas {
    pub(crate) fn new(library: &'static Cublas, stream: &Arc<Stream>) -> Result<Self> {
        let _entered = stream.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the context is current, and the pointer is to a local.
        check("cublasCreate", unsafe { (library.cublasCreate_v2)(&mut handle) })?;
        let blas = Self { handle, library, stream: stream.clone() };
        // TF32 is off unless its own bit is set. This one keeps a split sum of halves in f32.
        let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive, and keeps the stream alive.
        unsafe {
            check("cublasSetStream", (library.cublasSetStream_v2)(handle, stream.raw().cast()))?;
            check("cublasSetMathMode", (library.cublasSetMathMode)(handle, mode))?;
        }
        Ok(blas)
    }

    /// Queues `out = left × right`, or with `accumulates` adds that to `out`, or declines. cuBLAS is
    /// column-major, and so sees each matrix transposed: it computes `outᵀ = rightᵀ × leftᵀ`.
    pub(crate) fn multiply(
        &self,
        operands: [&Matrices<'_, Memory>; 3],
        accumulates: bool,
    ) -> Result<()> {
        let [left, right, out] = operands;
        let (data, out_data) = (data_type(left.dtype)?, data_type(out.dtype)?);
        let (compute, [one, zero]) = match left.dtype {
            DType::F64 => (CUBLAS_COMPUTE_64F, factors(&[1.0_f64, 0.0])),
            _ => (CUBLAS_COMPUTE_32F, factors(&[1.0_f32, 0.0])),
        };
        let ([batch, rows, inner], [_, _, columns]) = (left.shape, right.shape);
        let (left_operation, left_leading) = transposed(left.shape, left.strides)?;
        let (right_operation, right_leading) = transposed(right.shape, right.strides)?;
        let [left_at, right_at, out_at] =
            operands.map(|matrices| matrices.memory.at(matrices.offset) as *mut c_void);
        let _entered = self.stream.enter()?;
        // SAFETY: the host has checked each view against its buffer, and these numbers describe the
        // same views. The factors have the type that `compute` asks for.
        check("cublasGemmStridedBatchedEx", unsafe {
            (self.library.cublasGemmStridedBatchedEx)(
                self.handle,
                right_operation,
                left_operation,
                narrow(columns)?,
                narrow(rows)?,
                narrow(inner)?,
                one,
                right_at,
                data,
                right_leading,
                right.strides[0],
                left_at,
                data,
                left_leading,
                left.strides[0],
                if accumulates { one } else { zero },
                out_at,
                out_data,
                narrow(out.strides[1])?,
                out.strides[0],
                narrow(batch)?,
                compute,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let destroy =
            || check("cublasDestroy", unsafe { (self.library.cublasDestroy_v2)(self.handle) });
        self.stream.release_when_idle(destroy);
    }
}

fn data_type(dtype: DType) -> Result<cudaDataType> {
    match dtype {
        DType::F16 => Ok(CUDA_R_16F),
        DType::BF16 => Ok(CUDA_R_16BF),
        DType::F32 => Ok(CUDA_R_32F),
        DType::F64 => Ok(CUDA_R_64F),
        _ => Err(Error::declined(format!("cuBLAS does not multiply {dtype}"))),
    }
}

fn factors<T>(values: &'static [T; 2]) -> [*const c_void; 2] {
    values.each_ref().map(|value| ptr::from_ref(value).cast())
}

/// The operation and the leading dimension with which cuBLAS reads the transpose of each matrix.
fn transposed(
    [_, rows, columns]: [i64; 3],
    [_, down, across]: [i64; 3],
) -> Result<(cublasOperation_t, i32)> {
    // Lines must be dense and apart. The stride of an extent of 1 means nothing, and may be anything.
    let leading = |(length, step), (lines, gap)| {
        let gap = if lines == 1 { length } else { gap };
        ((length == 1 || step == 1) && gap >= length).then_some(gap)
    };
    match (leading((columns, across), (rows, down)), leading((rows, down), (columns, across))) {
        (Some(gap), _) => Ok((CUBLAS_OP_N, narrow(gap)?)),
        (_, Some(gap)) => Ok((CUBLAS_OP_T, narrow(gap)?)),
        _ => Err(Error::declined("cuBLAS needs dense rows or dense columns")),
    }
}

fn narrow(count: i64) -> Result<i32> {
    count.try_into().map_err(|_| Error::declined(format!("cuBLAS does not count to {count}")))
}

/// If the cause is a lost device, the next synchronization says so.
fn check(function: &str, status: cublasStatus_t) -> Result<()> {
    use cublasStatus_t::*;
    let cause = format_args!("{function} gave {status:?}");
    match status {
        CUBLAS_STATUS_SUCCESS => Ok(()),
        // Our own kernels need no memory.
        CUBLAS_STATUS_NOT_SUPPORTED | CUBLAS_STATUS_ARCH_MISMATCH | CUBLAS_STATUS_ALLOC_FAILED => {
            Err(Error::declined(cause))
        }
        _ => Err(Error::failed(cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dense_lines_that_lie_apart_go_to_cublas() {
        let table = [
            ([3, 5], [5, 1], Some((CUBLAS_OP_N, 5))),
            ([3, 5], [8, 1], Some((CUBLAS_OP_N, 8))),
            ([3, 5], [1, 3], Some((CUBLAS_OP_T, 3))),
            ([1, 5], [0, 1], Some((CUBLAS_OP_N, 5))),
            ([1, 5], [0, 7], Some((CUBLAS_OP_T, 7))),
            ([3, 1], [7, 0], Some((CUBLAS_OP_N, 7))),
            ([1, 1], [0, 0], Some((CUBLAS_OP_N, 1))),
            ([3, 1], [0, 1], None),
            ([3, 5], [0, 1], None),
            ([3, 5], [4, 1], None),
            ([3, 5], [10, 2], None),
            ([3, 5], [1 << 31, 1], None),
        ];
        for ([rows, columns], [down, across], expected) in table {
            let read = transposed([1, rows, columns], [0, down, across]).ok();
            assert_eq!(read, expected, "{rows} × {columns} by {down}, {across}");
        }
    }
}
