//! Rotary position embedding. ATen has no such operator, so the header specifies it.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::{check_operand, wide};
use crate::ops::batching::leading;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "rotary_embedding(Tensor input, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
            plan,
            sample,
            Bound::Propagated,
        )
        .means(
            "Rotates pairs of features by the angles whose cos and sin are given, one for each \
             pair. A pair is two neighbours if interleaved, and else one feature of each half.",
        )
        .batched(&[leading::broadcast]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, cos, sin, interleaved): (&Tensor, &Tensor, &Tensor, bool) = args.unpack()?;
    DTypes::FLOATS.check(input.dtype(), "input")?;
    DTypes::of(&[input.dtype(), wide(input)]).check(cos.dtype(), "cos")?;
    check_operand(sin, "sin", cos.shape(), cos.dtype())?;
    let (Some((&features, outer)), Some(&pairs)) = (input.shape().split_last(), cos.shape().last())
    else {
        return Err(invalid!("input ({input:?}) and cos ({cos:?}) need a dimension"));
    };
    ensure!(
        pairs <= features / 2,
        "cos ({cos:?}) has more angles than input ({input:?}) has pairs"
    );
    ensure!(
        cos.layout().expand(&[outer, &[pairs]].concat()).is_ok(),
        "cos ({cos:?}) does not broadcast to the rows of input ({input:?})"
    );
    Ok(Plan::new([OutputMeta::like(input, input.dtype())?], move || {
        let output = input.empty_like(input.dtype(), MemoryFormat::Preserve)?;
        let member = |tensor: &Tensor, index: i64| match interleaved {
            true => tensor.slice(-1, index, 2 * pairs, 2),
            false => tensor.narrow(-1, index * pairs, pairs),
        };
        let p = Builder::new(input.device());
        let [x, y, cos, sin] =
            [&member(input, 0)?, &member(input, 1)?, cos, sin].map(|tensor| p.load(tensor));
        let targets = [member(&output, 0)?, member(&output, 1)?];
        p.store(&[(x * cos - y * sin, &targets[0]), (x * sin + y * cos, &targets[1])])?;
        let unrotated = |tensor: &Tensor| tensor.narrow(-1, 2 * pairs, features - 2 * pairs);
        unrotated(&output)?.copy_(&unrotated(input)?).map(|()| output)
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let mut shape = s.shape(1..=4);
    let last = shape.len() - 1;
    shape[last] += shape[last] % 2;
    let mut angles: Vec<i64> = shape.iter().map(|&extent| s.pick(&[1, extent])).collect();
    angles[last] = if s.flag() { shape[last] / 2 } else { s.int(1..=shape[last] / 2) };
    let angles = &angles[s.int(0..=last as i64) as usize..];
    let dtype = s.pick(&[s.dtype, s.dtype.loads_as().dtype()]);
    let [cos, sin] = [(); 2].map(|()| s.tensor_of(angles, dtype, -1.0..1.0));
    Ok(values![s.tensor(&shape)?, cos?, sin?, s.flag()])
}
