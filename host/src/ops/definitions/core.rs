//! The five named kernels of the core. They have no definition: with programs, all else rests on them.
//!
//! The header specifies them. The functions here also take the narrow dtypes, which they widen.

use std::sync::LazyLock;

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction};

use super::fitting::{self, GATHER, MATMUL, SCAN, SCATTER, SORT};
pub(super) use super::matmul_add::{has_matmul_add, matmul_add, matmul_into};
use crate::ops::batching::leading;
use crate::ops::router::host::Reach;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Kernel, OutputMeta, Plan, Sampler, Table, call};
use crate::{Device, Result, Tensor, Value};

const WIDE: DTypes = DTypes::of(&[DType::I32, DType::I64, DType::F32, DType::F64]);

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "core::matmul(Tensor a, Tensor b) -> Tensor",
            plan_matmul,
            |s| Ok(sample_factors(s)?.map(Value::from).into()),
            Bound::Sums,
        )
        .means(
            "Multiplies batches of matrices: [B, M, K] by [B, K, N] gives [B, M, N]. Every matrix \
             product, convolution and attention comes down to this core kernel.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "core::gather(Tensor source, Tensor index) -> Tensor",
            plan_gather,
            sample_gather,
            Bound::Exact,
        )
        .means(
            "Reads source[o, index[o, m, i], i], or zero where the index is out of range. All \
             reading by index comes down to this core kernel.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "core::scatter(Tensor(a!) target, Tensor index, Tensor source, int reduction) -> ()",
            plan_scatter,
            sample_scatter,
            Bound::Sums,
        )
        .means(
            "Writes or combines source[o, m, i] into target[o, index[o, m, i], i], and skips an \
             index out of range. All writing by index comes down to this core kernel.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "core::scan(Tensor source, int reduction) -> Tensor",
            plan_scan,
            sample_scan,
            Bound::Sums,
        )
        .means(
            "Gives the running sum, product, minimum or maximum along the middle dimension of [O, \
             N, I]. Cumulative operators and compaction by a mask come down to this core kernel.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "core::sort(Tensor keys, bool descending) -> (Tensor values, Tensor indices)",
            plan_sort,
            sample_sort,
            Bound::Exact,
        )
        .means(
            "Sorts each row stably, and gives the columns that the values came from. All ordering \
             comes down to this core kernel.",
        )
        .batched(&[leading::folded]);
}

/// The dtype in which a scan, a sort or a reducing scatter works.
pub(super) fn wide(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::I32 } else { dtype.loads_as().dtype() }
}

/// `[B, M, K] x [B, K, N] -> [B, M, N]`. Narrow integers give i32.
pub(super) fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let dtype = if a.dtype().is_float() { a.dtype() } else { wide(a.dtype()) };
    call!("core::matmul", &a.to_dtype(dtype)?, b.to_dtype(dtype)?)
}

/// `out[o, m, i] = source[o, index[o, m, i], i]`, or zero where the index is out of range.
pub(super) fn gather(source: &Tensor, index: &Tensor) -> Result<Tensor> {
    call!("core::gather", source, index)
}

/// Combines `source[o, m, i]` into `target[o, index[o, m, i], i]`, and skips an index out of range.
pub(super) fn scatter(
    target: &Tensor,
    index: &Tensor,
    source: &Tensor,
    reduction: Option<Reduction>,
) -> Result<()> {
    let dtype = if reduction.is_some() { wide(target.dtype()) } else { target.dtype() };
    let (wide_target, code) = (target.to_dtype(dtype)?, reduction.map_or(0.into(), Value::from));
    let () = call!("core::scatter", &wide_target, index, source.to_dtype(dtype)?, code)?;
    if dtype == target.dtype() { Ok(()) } else { target.copy_(&wide_target) }
}

/// The inclusive scan of `[O, N, I]` along N, in the [`wide`] dtype.
pub(super) fn scan(source: &Tensor, reduction: Reduction) -> Result<Tensor> {
    call!("core::scan", &source.to_dtype(wide(source.dtype()))?, reduction)
}

/// The stably sorted rows of `[R, N]` in the [`wide`] dtype, and the columns that they came from.
pub(super) fn sort(keys: &Tensor, descending: bool) -> Result<(Tensor, Tensor)> {
    call!("core::sort", &keys.to_dtype(wide(keys.dtype()))?, descending)
}

/// The dtypes in which a device has the whole core, and so runs every definition.
#[inline]
pub(in crate::ops) fn dtypes_on(device: &Device) -> DTypes {
    // Each kernel with the dtypes that it is called in. Any other is widened to one of those.
    static KERNELS: LazyLock<[(Option<Kernel>, DTypes); 5]> = LazyLock::new(|| {
        let (all, products) = (DTypes::ALL, DTypes(WIDE.0 | DTypes::FLOATS.0));
        [("matmul", products), ("gather", all), ("scatter", all), ("scan", WIDE), ("sort", WIDE)]
            .map(|(name, dtypes)| {
                (crate::ops::table().kernel_named(&format!("core::{name}")), dtypes)
            })
    });
    let programs = device.claims().programs().filter(|claim| claim.info.reductions);
    let covered = KERNELS.iter().map(|&(kernel, called)| {
        let claim = device.claim(kernel).filter(|it| !fitting::has_calls_that_never_fit(&it.info));
        claim.map_or(0, |claim| claim.enabled.dtypes().0 | !called.0)
    });
    DTypes(covered.fold(programs.map_or(0, |claim| claim.enabled.dtypes().0), |all, own| all & own))
}

fn extents<const N: usize>(tensor: &Tensor, name: &str) -> Result<[i64; N]> {
    tensor.shape().try_into().map_err(|_| invalid!("{name} ({tensor:?}) must have rank {N}"))
}

pub(super) fn reduction(code: i64) -> Result<Reduction> {
    u32::try_from(code)
        .ok()
        .and_then(Reduction::from_code)
        .ok_or_else(|| invalid!("{code} is no reduction"))
}

fn check_index(index: &Tensor, indexed: &Tensor) -> Result<()> {
    let ([outer, _, inner], [own_outer, _, own_inner]) =
        (extents(indexed, "the indexed tensor")?, extents(index, "index")?);
    ensure!(
        (outer, inner, index.dtype()) == (own_outer, own_inner, DType::I64),
        "index ({index:?}) does not suit {indexed:?}"
    );
    Ok(())
}

fn plan_matmul(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, b): (&Tensor, &Tensor) = args.unpack()?;
    let ([batch, rows, inner], [b_batch, b_inner, columns]) = (extents(a, "a")?, extents(b, "b")?);
    DTypes(WIDE.0 | DTypes::FLOATS.0).check(a.dtype(), "a")?;
    ensure!(
        (batch, inner, a.dtype()) == (b_batch, b_inner, b.dtype()),
        "a ({a:?}) cannot multiply b ({b:?})"
    );
    let shape = [batch, rows, columns];
    let metas = [OutputMeta::new(&shape, a.dtype())?];
    Ok(match inner {
        0 => Plan::new(metas, move || Tensor::zeros(a.device(), &shape, a.dtype())),
        _ => MATMUL.plan(args, metas, Reach::Whole),
    })
}

fn plan_gather(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, index): (&Tensor, &Tensor) = args.unpack()?;
    check_index(index, source)?;
    let metas = [OutputMeta::new(index.shape(), source.dtype())?];
    Ok(match source.numel() {
        0 => Plan::new(metas, || Tensor::zeros(source.device(), index.shape(), source.dtype())),
        _ => GATHER.plan(args, metas, Reach::Indexed),
    })
}

fn plan_scatter(args: Args<'_>) -> Result<Plan<'_>> {
    let (target, index, source, code): (&Tensor, &Tensor, &Tensor, i64) = args.unpack()?;
    check_index(index, target)?;
    ensure!(
        (source.shape(), source.dtype()) == (index.shape(), target.dtype()),
        "source ({source:?}) does not suit index and target"
    );
    if code != 0 {
        reduction(code)?;
        WIDE.check(target.dtype(), "target")?;
    }
    target.check_writable("target")?;
    ensure!(
        !target.shares_storage(index) && !target.shares_storage(source) || target.numel() == 0,
        "target shares a storage with an input"
    );
    let is_empty = target.numel() == 0 || index.numel() == 0;
    Ok(if is_empty { Plan::new([], || Ok(())) } else { SCATTER.plan(args, [], Reach::Indexed) })
}

fn plan_scan(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, code): (&Tensor, i64) = args.unpack()?;
    reduction(code)?;
    WIDE.check(source.dtype(), "source")?;
    let meta = OutputMeta::new(&extents::<3>(source, "source")?, source.dtype())?;
    Ok(SCAN.plan(args, [meta], Reach::Whole))
}

fn plan_sort(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys,): (&Tensor,) = args.unpack()?;
    WIDE.check(keys.dtype(), "keys")?;
    let shape = extents::<2>(keys, "keys")?;
    let metas = [OutputMeta::new(&shape, keys.dtype())?, OutputMeta::new(&shape, DType::I64)?];
    Ok(SORT.plan(args, metas, Reach::Whole))
}

/// `[B, M, K]` and `[B, K, N]`.
pub(super) fn sample_factors(s: &mut Sampler<'_>) -> Result<[Tensor; 2]> {
    let (shape, batch) = (s.shape(2..=2), s.int(1..=3));
    let columns = s.int(1..=(s.size / shape[0].max(shape[1])).max(1));
    Ok([s.tensor(&[batch, shape[0], shape[1]])?, s.tensor(&[batch, shape[1], columns])?])
}

fn sample_gather(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(3..=3);
    let length = s.int(1..=2 * shape[1]);
    Ok(values![
        s.tensor(&[shape[0], length, shape[2]])?,
        s.tensor_of(&shape, DType::I64, -1.0..length as f64 + 1.0)?
    ])
}

fn sample_scatter(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(3..=3);
    let code = if WIDE.contains(s.dtype) { s.int(0..=4) } else { 0 };
    let (length, index) = if code == 0 {
        // Without duplicates, a replacement has one right answer.
        let mut slots: Vec<i64> = (-1..=shape[1] + 1).collect();
        s.shuffle(&mut slots);
        let index = Tensor::from_slice(s.device, &slots[..shape[1] as usize], &[shape[1], 1])?;
        (shape[1] + 1, index.expand(&shape)?)
    } else {
        let length = s.int(1..=shape[1]);
        (length, s.tensor_of(&shape, DType::I64, -1.0..length as f64 + 1.0)?)
    };
    let source = if code == i64::from(Reduction::Product.code()) {
        near_one(s, &shape)?
    } else {
        s.tensor(&shape)?
    };
    Ok(values![s.tensor(&[shape[0], length, shape[2]])?, index, source, code])
}

fn sample_scan(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, reduction) = (s.shape(3..=3), s.pick(Reduction::ALL));
    Ok(values![
        if reduction == Reduction::Product { near_one(s, &shape)? } else { s.tensor(&shape)? },
        reduction
    ])
}

fn sample_sort(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(2..=2);
    let keys = if s.flag() {
        s.tensor(&shape)?
    } else {
        s.filled(&shape, s.dtype, |s| s.int(-3..=3).into())?
    };
    Ok(values![keys, s.flag()])
}

/// Factors whose product neither overflows nor vanishes.
pub(super) fn near_one(s: &mut Sampler<'_>, shape: &[i64]) -> Result<Tensor> {
    let dtype = s.dtype;
    s.filled(shape, dtype, |s| {
        if dtype.is_float() {
            s.real(-0.05..0.05).exp().into()
        } else {
            s.pick(&[1, 1, 3, -1]).into()
        }
    })
}
