//! The named kernels. Each has its launch logic in a Rust file, and its source beside it.

mod attention;
mod gather;
mod matmul;
mod nms;
mod scan;
mod scatter;
mod sort;
mod tiles;
mod view;

use std::fmt::Display;

use opdock_plugin::{DType, Error, Kernel, KernelCall, KernelInfo, Result};

use crate::geometry::Geometry;
use crate::submission::Submission;
use crate::{Backend, Buffer, Capabilities, Gpu};

const STRIDED: &str = include_str!("strided.c");

const FLOATS: &[DType] = &[DType::F16, DType::BF16, DType::F32, DType::F64];
const WIDE: &[DType] = &[DType::I32, DType::I64, DType::F32, DType::F64];

type Call<'a, B> = KernelCall<'a, Buffer<<B as Backend>::Memory>>;
type Run<B, V> = for<'a> fn(&Submission<'a, B>, &Call<'a, B>, &V) -> Result<()>;

/// One way to run a kernel. It displays as its name.
trait Variant: Display + Send + Sync + 'static {
    /// With blocks of at most so many threads, a power of two.
    fn within(&self, threads: usize) -> Self;
}

impl Variant for Geometry {
    fn within(&self, threads: usize) -> Self {
        Self::within(*self, threads)
    }
}

pub(crate) fn all<B: Backend>(device: &Capabilities) -> Vec<Kernel<Gpu<B>>> {
    let info = |name: &str, dtypes: &[DType]| {
        let mut info = KernelInfo::new(name, dtypes);
        info.dtypes.retain(|&dtype| device.f64 || dtype != DType::F64);
        info
    };
    let geometries = Geometry::candidates(device);
    let default = || vec![geometries[0]];
    let products = [WIDE, &[DType::F16, DType::BF16]].concat();
    let attention =
        |name, run| kernel(info(name, FLOATS).strided(), attention::variants(device), run);
    let mut all = vec![
        kernel(info("core::matmul", &products).strided(), matmul::variants(device), matmul::run),
        kernel(info("core::gather", DType::ALL).strided(), geometries.clone(), gather::run),
        kernel(
            info("core::scatter", DType::ALL).strided(),
            scatter::variants(device),
            scatter::run,
        ),
        kernel(info("core::scan", WIDE), geometries.clone(), scan::run),
        kernel(info("core::sort", WIDE), geometries.clone(), sort::run),
        kernel(info("nms", &[DType::F32, DType::F64]), default(), nms::run),
        attention("_attention", attention::forward),
        attention("_attention_backward", attention::backward),
    ];
    // Without this kernel, the host keeps such products on a library that only multiplies.
    if device.matmul_library.is_none() || device.matmul_library_adds {
        let info = info("core::matmul_add", &products).strided();
        all.push(kernel(info, matmul::variants(device), matmul::run_adding));
    }
    all
}

fn kernel<B: Backend, V: Variant>(
    mut info: KernelInfo,
    variants: Vec<V>,
    run: Run<B, V>,
) -> Kernel<Gpu<B>> {
    info.variants = variants.iter().map(V::to_string).collect();
    Kernel::new(info, move |gpu, call| {
        Submission::run(gpu, &call.context, |work| {
            run(work, call, &work.variant(&variants)?.within(work.most_threads()))
        })
    })
}

/// A shape or strides, which must have the kernel's rank.
fn dimensions<const RANK: usize>(values: &[i64]) -> Result<[usize; RANK]> {
    let values = <[i64; RANK]>::try_from(values);
    let values = values.map_err(|_| Error::declined(format!("a tensor's rank is not {RANK}")))?;
    Ok(values.map(|value| value as usize))
}

/// The C type that moves a dtype's bits. Dtypes of one size so share a kernel.
fn bits_of(dtype: DType) -> String {
    format!("u{}", 8 * dtype.size())
}
