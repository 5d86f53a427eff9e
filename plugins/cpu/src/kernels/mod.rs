//! The core kernels, and those operators that their composites cannot make fast.
//!
//! Each relies on the ABI's promises: that a tensor lies within its buffer, that the operands'
//! shapes fit each other, and that an output overlaps nothing.

mod attention;
mod convolution;
mod gather;
mod grid;
mod key;
mod lanes;
mod matmul;
mod max_pool;
mod nonzero;
mod quantized;
mod radix;
mod scan;
mod scatter;
mod sort;
mod topk;
mod window;

use opdock_plugin::{DType, Kernel, KernelCall, KernelInfo, Result};

use crate::buffer::Buffer;
use crate::device::Cpu;

type Call<'a> = KernelCall<'a, Buffer>;
type Tensor<'a> = opdock_plugin::Tensor<'a, Buffer>;

const WIDE: &[DType] = &[DType::I32, DType::I64, DType::F32, DType::F64];
const SUMMED_IN_F32: &[DType] = &[DType::F16, DType::BF16, DType::F32];

pub(crate) fn all() -> Vec<Kernel<Cpu>> {
    let kernel = |info, run: fn(&Cpu, &Call<'_>) -> Result<()>| {
        Kernel::new(info, move |cpu: &Cpu, call| cpu.timed(|| run(cpu, call)))
    };
    let core = |name, dtypes: &[DType]| KernelInfo::new(name, dtypes).strided();
    let products = &[WIDE, &[DType::F16, DType::BF16]].concat();
    vec![
        kernel(core("core::matmul", products), matmul::run),
        kernel(core("core::matmul_add", products), matmul::run_added),
        kernel(core("core::gather", DType::ALL), gather::run),
        kernel(core("core::scatter", DType::ALL), scatter::run),
        kernel(core("core::scan", WIDE), scan::run),
        kernel(core("core::sort", WIDE), sort::run),
        kernel(KernelInfo::new("_attention", SUMMED_IN_F32).strided(), attention::forward),
        kernel(
            KernelInfo::new("_attention_backward", SUMMED_IN_F32).strided(),
            attention::backward,
        ),
        kernel(KernelInfo::new("convolution", &[DType::F32]), convolution::forward),
        kernel(KernelInfo::new("convolution_backward", &[DType::F32]), convolution::backward),
        kernel(KernelInfo::new("max_pool2d_with_indices", &[DType::F32]), max_pool::run),
        kernel(KernelInfo::new("topk", WIDE), topk::run),
        kernel(KernelInfo::new("nonzero", DType::ALL), nonzero::run),
        kernel(KernelInfo::new("_weight_int8pack_mm", SUMMED_IN_F32), quantized::int8),
        kernel(KernelInfo::new("_weight_int4pack_mm", SUMMED_IN_F32), quantized::int4),
        kernel(KernelInfo::new("w4a8_mm", SUMMED_IN_F32), quantized::w4a8),
    ]
}
