//! Fake quantization: floats are rounded to the levels of an integer type, and stay floats.

use opdock_base::ensure;
use opdock_base::promote::DTypes;

use crate::ops::definitions::indexing::lines::resized;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::{Builder, Expr, Type};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "fake_quantize_per_tensor_affine_cachemask(Tensor self, float scale, int zero_point, int quant_min, int quant_max) -> (Tensor output, Tensor mask)",
            plan_per_tensor,
            |s| Ok(values![sample_input(s)?, s.pick(&SCALES), s.int(-2..=2), -8, 7]),
            Bound::Propagated,
        )
        .means(
            "Rounds each element to a multiple of scale whose level, counted from zero_point, lies \
             from quant_min to quant_max. The mask tells which elements needed no clamping.",
        );
    table
        .define(
            "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams(Tensor self, Tensor scale, Tensor zero_point, Tensor fake_quant_enabled, int quant_min, int quant_max) -> (Tensor output, Tensor mask)",
            plan_with_tensors,
            |s| {
                let (input, [scale, zero_point]) = (sample_input(s)?, sample_parameters(s, 1)?);
                Ok(values![input, scale, zero_point, s.tensor_of(&[1], DType::I64, 0.0..4.0)?, -8, 7])
            },
            Bound::Propagated,
        )
        .means(
            "Fake-quantizes self with a scale and a zero point that are tensors, or copies it if \
             fake_quant_enabled is 0.",
        );
    table
        .define(
            "fake_quantize_per_channel_affine_cachemask(Tensor self, Tensor scale, Tensor zero_point, int axis, int quant_min, int quant_max) -> (Tensor output, Tensor mask)",
            plan_per_channel,
            sample_per_channel,
            Bound::Propagated,
        )
        .means("Fake-quantizes each slice of self along axis with its own scale and zero point.");
}

/// The least and the greatest level.
#[derive(Clone, Copy)]
struct Levels(i64, i64);

impl Levels {
    /// `args` starts at `quant_min`.
    fn of(args: Args<'_>) -> Result<Self> {
        let (least, greatest) = args.unpack()?;
        ensure!(least <= greatest, "quant_min is {least}, which is over quant_max, {greatest}");
        Ok(Self(least, greatest))
    }

    /// The rounded value and its mask. As in ATen, the scale and its reciprocal are f32, a zero
    /// point that is a float is added before the rounding, and NaN takes the least level.
    fn round<'g>(self, x: Expr<'g>, scale: Expr<'g>, zero_point: Expr<'g>) -> [Expr<'g>; 2] {
        let scale = scale.cast(Type::F32);
        let steps = x * (1.0 / scale);
        let level = match zero_point.ty().is_float() {
            true => (steps + zero_point).round(),
            false => steps.round() + zero_point,
        };
        let held = level.ge(self.0).select(level.min(self.1), self.0);
        [(held - zero_point) * scale, held.eq(level)]
    }
}

fn metas(input: &Tensor) -> Result<[OutputMeta; 2]> {
    DTypes::FLOATS.check(input.dtype(), "self")?;
    Ok([OutputMeta::like(input, input.dtype())?, OutputMeta::like(input, DType::Bool)?])
}

fn results(p: &Builder, [value, mask]: [Expr<'_>; 2], dtype: DType) -> Result<(Tensor, Tensor)> {
    p.map_many([(value, dtype), (mask, DType::Bool)]).map(Into::into)
}

fn plan_per_tensor(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, scale, zero_point): (&Tensor, f64, i64) = args.unpack()?;
    let levels = Levels::of(args.skip(3))?;
    ensure!(
        (levels.0..=levels.1).contains(&zero_point),
        "zero_point is {zero_point}, but must lie from quant_min to quant_max"
    );
    Ok(Plan::new(metas(input)?, move || {
        let p = Builder::new(args.device);
        let (scale, zero_point) = (p.number(scale, Type::F32), p.number(zero_point, Type::I64));
        results(&p, levels.round(p.load(input), scale, zero_point), input.dtype())
    }))
}

fn plan_with_tensors(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, scale, zero_point, enabled): (&Tensor, &Tensor, &Tensor, &Tensor) =
        args.unpack()?;
    let levels = Levels::of(args.skip(4))?;
    for (it, name) in
        [(scale, "scale"), (zero_point, "zero_point"), (enabled, "fake_quant_enabled")]
    {
        ensure!(it.numel() == 1, "{name} ({it:?}) must have one element");
    }
    Ok(Plan::new(metas(input)?, move || {
        let p = Builder::new(args.device);
        let single = |tensor: &Tensor| tensor.view(&[]).map(|it| p.load(&it));
        let (x, enabled) = (p.load(input), single(enabled)?.cast(Type::I64).ne(0));
        let [value, mask] = levels.round(x, single(scale)?, single(zero_point)?.cast(Type::I64));
        results(&p, [enabled.select(value, x), mask | !enabled], input.dtype())
    }))
}

fn plan_per_channel(args: Args<'_>) -> Result<Plan<'_>> {
    use DType::{BF16, F16, F32, I32};
    let (input, scale, zero_point, axis): (&Tensor, &Tensor, &Tensor, i64) = args.unpack()?;
    let levels = Levels::of(args.skip(4))?;
    DTypes::of(&[F32, BF16]).check(scale.dtype(), "scale")?;
    DTypes::of(&[I32, F32, F16]).check(zero_point.dtype(), "zero_point")?;
    ensure!((0..input.rank() as i64).contains(&axis), "self ({input:?}) has no axis {axis}");
    let channels = input.size(axis)?;
    for (it, name) in [(scale, "scale"), (zero_point, "zero_point")] {
        ensure!(it.shape() == [channels], "{name} ({it:?}) must have shape [{channels}]");
    }
    let plan = Plan::new(metas(input)?, move || {
        let p = Builder::new(args.device);
        let shape = resized(&vec![1; input.rank()], axis as usize, channels);
        let (scale, zero_point) = (p.load(&scale.view(&shape)?), p.load(&zero_point.view(&shape)?));
        results(&p, levels.round(p.load(input), scale, zero_point), input.dtype())
    });
    Ok(plan.checking(move || match zero_point.dtype() {
        I32 => check_range(zero_point, "zero_point", levels.0..levels.1.saturating_add(1), None),
        _ => Ok(()),
    }))
}

/// Powers of two scale exactly, so no level hangs on a rounding.
const SCALES: [f64; 3] = [0.25, 0.5, 2.0];

fn sample_input(s: &mut Sampler<'_>) -> Result<Tensor> {
    let shape = s.shape(1..=4);
    s.tensor(&shape)
}

fn sample_parameters(s: &mut Sampler<'_>, count: i64) -> Result<[Tensor; 2]> {
    let scale = s.filled(&[count], DType::F32, |s| s.pick(&SCALES).into())?;
    Ok([scale, s.tensor_of(&[count], DType::I32, -2.0..3.0)?])
}

fn sample_per_channel(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let input = sample_input(s)?;
    let axis = s.int(0..=input.rank() as i64 - 1);
    let [scale, zero_point] = sample_parameters(s, input.size(axis)?)?;
    Ok(values![input, scale, zero_point, axis, -8, 7])
}
