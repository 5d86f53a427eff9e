//! Fusion into reductions, and through broadcasts, views and casts.

use opdock::program::{Builder, Reduction};
use opdock::{DType, Device, Result, Tensor, foreach};

use crate::deferral::{bits, contracting, fused_and_eager, seeds};
use crate::support::{close, counting, read};

type Work = fn(&Tensor) -> Result<Vec<Tensor>>;

/// The launches of `work` on a tensor of that shape. Its results are those without fusion.
#[track_caller]
fn launches(shape: &[i64], work: Work) -> u64 {
    let [fused, eager] = fused_and_eager(["core"]).map(|[device]| {
        let x = counting(&device, shape).remainder(7).unwrap().add(1).unwrap();
        let before = device.counters().launches;
        let results = work(&x).unwrap();
        (device.counters().launches - before, results.iter().flat_map(read).collect::<Vec<_>>())
    });
    assert!(close(&fused.1, &eager.1, 1e-5));
    fused.0
}

fn rms_norm(x: &Tensor) -> Result<Tensor> {
    let weight = x.select(0, 0)?.select(0, 0)?;
    let wide = x.to_dtype(DType::BF16)?.to_dtype(DType::F32)?;
    let variance = wide.mul(&wide)?.mean(&[-1], true)?;
    weight.mul(&wide.mul(&variance.add(1e-6)?.rsqrt()?)?.to_dtype(DType::BF16)?)
}

#[test]
fn an_rms_norm_of_plain_operators_is_one_launch() {
    assert_eq!(launches(&[4, 16, 128], |x| Ok(vec![rms_norm(x)?])), 1);
    assert_eq!(launches(&[1, 1, 4096], |x| Ok(vec![rms_norm(x)?])), 1);
}

#[test]
fn softmax_and_the_norms_fuse_with_their_neighbours() {
    assert_eq!(launches(&[64, 128], |x| Ok(vec![x.mul(0.5)?.softmax(-1)?.log()?])), 1);
    assert_eq!(launches(&[64, 128], |x| Ok(vec![x.t()?.softmax(1)?.neg()?])), 1);
    let residual = |x: &Tensor| {
        let sum = x.add(&x.sqrt()?)?.view(&[4, 16, 128])?;
        Ok(vec![sum.layer_norm(&[128], None, None, 1e-5)?.to_dtype(DType::F64)?, sum])
    };
    assert_eq!(launches(&[64, 128], residual), 1);
}

#[test]
fn a_reduction_takes_the_work_before_and_after_it() {
    assert_eq!(launches(&[64, 128], |x| Ok(vec![x.exp()?.sum(&[0], false)?.log()?])), 1);
    assert_eq!(launches(&[64, 128], |x| Ok(vec![x.sub(&x.amax(&[1], false)?.unsqueeze(1)?)?])), 1);
    // Each element needs the sum of another row.
    assert_eq!(launches(&[64, 64], |x| Ok(vec![x.sub(&x.sum(&[1], false)?)?])), 2);
    let both_ways =
        |x: &Tensor| x.exp().and_then(|y| Ok(vec![y.sum(&[0], true)?, y.sum(&[1], true)?]));
    assert_eq!(launches(&[64, 128], both_ways), 2);
}

#[test]
fn a_row_that_the_driver_cannot_hold_takes_only_the_work_before_it() {
    assert_eq!(launches(&[70_000], |x| Ok(vec![x.sqrt()?.sum(&[0], false)?])), 1);
    assert_eq!(launches(&[70_000], |x| Ok(vec![x.div(&x.sqrt()?.amax(&[0], true)?)?.neg()?])), 2);
    assert_eq!(launches(&[70_000], |x| x.sqrt().and_then(|y| Ok(vec![y.sum(&[0], true)?, y]))), 2);
}

#[test]
fn elementwise_work_fuses_through_reshapes_and_permutations() {
    let heads = |x: &Tensor| {
        let projected = x.add(&x.select(0, 3)?)?.view(&[4, 16, 2, 64])?;
        Ok(vec![projected.transpose(1, 2)?.contiguous()?.view(&[8, 16, 64])?.mul(0.5)?])
    };
    assert_eq!(launches(&[64, 128], heads), 1);
    assert_eq!(launches(&[64, 64], |x| x.exp().and_then(|y| Ok(vec![y.add(&y.t()?)?]))), 2);
    // No one shape has rows of both 96 and 64.
    let clashing = |x: &Tensor| {
        let y = x.add(&x.select(0, 1)?)?.view(&[96, 64])?;
        Ok(vec![y.add(&x.select(1, 0)?)?])
    };
    assert_eq!(launches(&[64, 96], clashing), 2);
}

#[test]
fn only_cheap_work_is_repeated_for_a_broadcast() {
    let cast = |x: &Tensor| Ok(vec![x.neg()?.add(&x.select(0, 1)?.to_dtype(DType::F16)?)?]);
    assert_eq!(launches(&[512, 512], cast), 1);
    assert_eq!(launches(&[512, 512], |x| Ok(vec![x.neg()?.add(&x.select(0, 1)?.exp()?)?])), 2);
    let held = |x: &Tensor| {
        let (negated, row) = (x.neg()?, x.select(0, 1)?.neg()?);
        Ok(vec![negated.add(&row)?, row])
    };
    assert_eq!(launches(&[512, 512], held), 2);
}

#[test]
fn a_product_is_rounded_before_a_reduction_sums_it() -> Result<()> {
    let device = contracting(true);
    let x = counting(&device, &[2, 5000]);
    let stored = x.mul(3.3e12)?.to_dtype(DType::F64)?.sum(&[0], true)?.to_dtype(DType::F32)?;
    let expected = read(&stored);
    assert_eq!(read(&x.mul(3.3e12)?.sum(&[0], true)?), expected);
    Ok(())
}

/// Random calls on small whole numbers, whose sums are exact in any order.
fn random_calls(device: &Device, seed: u64) -> Vec<Option<Vec<u64>>> {
    const SHAPES: [&[i64]; 7] =
        [&[-1], &[2, -1], &[-1, 2], &[-1, 3], &[2, -1, 2], &[-1, 1], &[3, 2, -1]];
    let mut random = fastrand::Rng::with_seed(seed);
    let fresh = || counting(device, &[2, 6, 6]).remainder(11).unwrap();
    let (mut tensors, waiting, mut seen) = (vec![fresh()], [fresh(), fresh()], Vec::new());
    for _ in 0..50 {
        // Small calls wait only behind a list.
        foreach::neg_(&waiting).unwrap();
        // The latest results are the likeliest to be pending.
        let mut pick =
            || tensors[random.usize(..tensors.len()).max(random.usize(..tensors.len()))].clone();
        let (a, b) = (pick(), pick());
        let dims = Vec::from_iter((0..a.rank() as i64).filter(|_| random.bool()));
        let (dim, keep) = (random.i64(0..a.rank().max(1) as i64), random.u8(..4) > 0);
        let small = |x: Tensor| x.remainder(11);
        let kept = |()| a.clone();
        let result = match random.u8(..22) {
            0 | 1 => a.reshape(SHAPES[random.usize(..SHAPES.len())]),
            2 => a.transpose(dim, -1),
            3 => a.expand(b.shape()),
            4 => a.contiguous(),
            5 => a.to_dtype([DType::F32, DType::F64, DType::BF16, DType::I64][random.usize(..4)]),
            6 | 7 => a.sum(&dims, keep).and_then(small),
            8 => a.amax(&dims, keep),
            9..=11 => a.sub(&b).and_then(small),
            12 => a.amin(&dims, true).and_then(|least| a.sub(&least)),
            13 => a.sum(&dims, true).and_then(small).and_then(|it| a.maximum(&it)),
            14 => a.sub_(&b).and_then(|()| a.copy_(&a.remainder(11)?)).map(kept),
            15 => a.copy_(&b).map(kept),
            16 => b.amax(&[-1], true).and_then(|greatest| a.copy_(&greatest)).map(kept),
            17 => a.fill_(dim).map(kept),
            18 => {
                let p = Builder::new(device);
                let (x, y) = (p.load(&a), p.load(&b) + p.index(&a.shape()[a.rank().min(1)..]));
                let greatest = x.over_row(Reduction::Max);
                let total = (greatest - y).over_row(Reduction::Sum) % 11;
                let values = [((x + total) % 11, DType::F32), (greatest, DType::F32)];
                p.map_rows(&dims, values).map(|both| both[usize::from(keep)].clone())
            }
            19 => a.select(dim, 0).and_then(|part| part.neg()),
            20 => Ok(fresh()),
            _ => {
                seen.extend(keep.then(|| Some(bits(&a.add(0.0).unwrap()))));
                Ok(a.clone())
            }
        };
        match result {
            Ok(tensor) => tensors.push(tensor),
            Err(_) => seen.push(None),
        }
        if tensors.len() > 4 {
            tensors.remove(random.usize(..4));
        }
    }
    // Adding 0 leaves no -0, which a maximum may give for 0.
    seen.extend(tensors.iter().map(|tensor| Some(bits(&tensor.add(0.0).unwrap()))));
    seen
}

#[test]
fn random_reductions_and_views_give_the_same_bits_with_fusion_off() {
    let [[cpu, core], [eager, _]] = fused_and_eager(["cpu", "core"]);
    let rowless = contracting(false);
    for seed in 0..seeds(400) {
        let expected = random_calls(&eager, seed);
        for device in [&cpu, &core, &rowless] {
            assert_eq!(random_calls(device, seed), expected, "{device}, seed {seed}");
        }
    }
    assert!(core.counters().launches < eager.counters().launches / 2);
}
