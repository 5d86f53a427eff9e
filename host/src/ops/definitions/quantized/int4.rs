//! Products with weights of 4 bits, in groups that share a scale and a zero.
//!
//! The packing is the same on every device, so a packed weight can be saved and moved, and a
//! certificate can switch a driver's product off alone.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::products::by_blocks;
use crate::ops::definitions::core::wide;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{DType, MemoryFormat, Result, Tensor, Value};

/// Those that ATen takes.
const GROUP_SIZES: [i64; 4] = [32, 64, 128, 256];
/// How many inputs of `w4a8_mm` share a step.
const RUN: i64 = 32;

pub(super) fn define(table: &mut Table) {
    let convert = "_convert_weight_to_int4pack(Tensor self, int innerKTiles) -> Tensor";
    let sample_codes = |s: &mut Sampler<'_>| Ok(values![s.tensor(&[3, 16])?, 2]);
    table
        .define(convert, plan_packing, sample_codes, Bound::Exact)
        .means(
            "Prepares 4-bit weights, two in each u8, for _weight_int4pack_mm. That takes them as \
             they are, so this is a copy.",
        )
        .without_kernel();
    table
        .define(
            "_weight_int4pack_mm(Tensor self, Tensor mat2, int qGroupSize, Tensor qScaleAndZeros) -> Tensor",
            plan_product,
            |s| sample_product(s, s.dtype),
            Bound::RoundedFactors,
        )
        .means(
            "Multiplies self by the transpose of the 4-bit weights mat2. A weight is (code - 8) * \
             scale + zero, with a scale and a zero for each qGroupSize weights of a row.",
        );
    table
        .define(
            "w4a8_mm(Tensor self, Tensor mat2, int qGroupSize, Tensor qScaleAndZeros) -> Tensor",
            plan_integer_product,
            |s| {
                let scales = s.pick(&[s.dtype, narrowest_scales(s.dtype)]);
                sample_product(s, scales)
            },
            Bound::RoundedFactors,
        )
        .means(
            "As _weight_int4pack_mm, after each 32 neighbours in a row of self are rounded to 8 \
             bits, so that a kernel can multiply integers.",
        );
}

fn check_codes(codes: &Tensor, name: &str) -> Result<()> {
    ensure!(
        (codes.dtype(), codes.rank()) == (DType::U8, 2),
        "{name} ({codes:?}) must be a u8 matrix with two codes in each byte; weights that \
         another kind of device has packed cannot be used"
    );
    Ok(())
}

/// Refuses a group size that does not suit rows of that length.
pub(crate) fn check_group_size(size: i64, length: i64) -> Result<()> {
    ensure!(
        GROUP_SIZES.contains(&size) && length % size == 0,
        "the group size is {size}, but must be one of {GROUP_SIZES:?} and divide the {length} \
         weights of a row"
    );
    Ok(())
}

fn plan_packing(args: Args<'_>) -> Result<Plan<'_>> {
    let codes: (&Tensor,) = args.unpack()?;
    check_codes(codes.0, "self")?;
    Ok(Plan::new([OutputMeta::new(codes.0.shape(), DType::U8)?], move || {
        codes.0.converted(DType::U8, MemoryFormat::Contiguous)
    }))
}

type Operands<'a> = (&'a Tensor, &'a Tensor, i64, &'a Tensor);

fn check_product((rows, codes, group, affine): Operands<'_>) -> Result<OutputMeta> {
    DTypes::FLOATS.check(rows.dtype(), "self")?;
    check_codes(codes, "mat2")?;
    let (dtype, columns, length) = (rows.dtype(), codes.size(0)?, 2 * codes.size(1)?);
    let count = match *rows.shape() {
        [count, own] if own == length => count,
        _ => return Err(invalid!("self ({rows:?}) must be a matrix with rows of {length}")),
    };
    check_group_size(group, length)?;
    let wanted = [length / group, columns, 2];
    ensure!(affine.shape() == wanted, "qScaleAndZeros ({affine:?}) must be {wanted:?}");
    OutputMeta::new(&[count, columns], dtype)
}

fn plan_product(args: Args<'_>) -> Result<Plan<'_>> {
    let operands @ (rows, codes, group, affine): Operands<'_> = args.unpack()?;
    let output = check_product(operands)?;
    DTypes::of(&[rows.dtype()]).check(affine.dtype(), "qScaleAndZeros")?;
    Ok(Plan::new([output], move || {
        by_blocks(rows, codes.size(0)?, None, rows.dtype(), |block| {
            decode(&block.of(codes, [0])?, group, &block.of(affine, [1])?)?.t()
        })
    }))
}

fn plan_integer_product(args: Args<'_>) -> Result<Plan<'_>> {
    let operands @ (rows, codes, group, affine): Operands<'_> = args.unpack()?;
    let (output, dtype) = (check_product(operands)?, rows.dtype());
    DTypes::of(&[dtype, narrowest_scales(dtype)]).check(affine.dtype(), "qScaleAndZeros")?;
    Ok(Plan::new([output], move || -> Result<Tensor> {
        let runs = rows.unflatten(1, &[rows.size(1)? / RUN, RUN])?.to_dtype(wide(dtype))?;
        let steps = runs.abs()?.amax(&[2], true)?.div(127)?.maximum(f32::MIN_POSITIVE)?;
        let rounded = runs.div(&steps)?.round()?.mul(&steps)?.to_dtype(dtype)?;
        call!(
            "_weight_int4pack_mm",
            &rounded.flatten(1, 2)?,
            codes,
            group,
            &affine.to_dtype(dtype)?
        )
    }))
}

/// The narrowest scales that `w4a8_mm` takes with inputs of that dtype. In f32 they would be a third
/// of the bytes that a product reads.
pub(crate) fn narrowest_scales(inputs: DType) -> DType {
    if inputs == DType::F32 { DType::BF16 } else { inputs }
}

/// The weights `[N, K]` of `codes [N, K / 2]` and `affine [K / group, N, 2]`, in f32 at least.
pub(crate) fn decode(codes: &Tensor, group: i64, affine: &Tensor) -> Result<Tensor> {
    let (device, [groups, rows]) = (codes.device(), [affine.size(0)?, affine.size(1)?]);
    let weights = Tensor::empty(device, &[rows, groups, group / 2, 2], wide(affine.dtype()))?;
    let (p, affine) = (Builder::new(device), affine.transpose(0, 1)?);
    let bytes = p.load(&codes.reshape(&[rows, groups, group / 2])?);
    let (scale, zero) = (p.load(&affine.narrow(2, 0, 1)?), p.load(&affine.narrow(2, 1, 1)?));
    let [even, odd] = [bytes >> 4, bytes & 15].map(|it| (it - 8).cast(scale.ty()) * scale + zero);
    p.store(&[(even, &weights.select(3, 0)?), (odd, &weights.select(3, 1)?)])?;
    weights.view(&[rows, groups * group])
}

fn sample_product(s: &mut Sampler<'_>, scales: DType) -> Result<Vec<Value>> {
    let group = if s.flag() { GROUP_SIZES[0] } else { s.pick(&GROUP_SIZES) };
    let length = group * s.int(1..=3);
    let most = (s.size / length).clamp(5, 128);
    let (count, columns) = (if s.flag() { 1 } else { s.int(1..=most) }, s.int(1..=most));
    Ok(values![
        s.tensor_in(&[count, length], -8.0..8.0)?,
        s.tensor_of(&[columns, length / 2], DType::U8, 0.0..256.0)?,
        group,
        s.tensor_of(&[length / group, columns, 2], scales, -0.1..0.1)?,
    ])
}
