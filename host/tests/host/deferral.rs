//! Deferral changes time and nothing else: not a bit of a result, and hardly the peak of memory.

use opdock::{DType, Device, ProgramInfo, Result, Runtime, Tensor, foreach};
use opdock_plugin::Table;
use opdock_plugin::abi::*;
use opdock_plugin::program::Opcode;

use crate::support::{counting, read, runtime};

const MIB: usize = 1 << 20;

/// More seeds can be had with `OPDOCK_TEST_SEEDS`.
pub(crate) fn seeds(usual: u64) -> u64 {
    usual * std::env::var("OPDOCK_TEST_SEEDS").map_or(1, |factor| factor.parse().unwrap())
}

/// A NaN's sign and payload are free.
pub(crate) fn bits(tensor: &Tensor) -> Vec<u64> {
    read(tensor).into_iter().map(|it| if it.is_nan() { 1 } else { it.to_bits() }).collect()
}

/// The named devices of a runtime with fusion on, and those of one with fusion off.
pub(crate) fn fused_and_eager<const N: usize>(names: [&str; N]) -> [[Device; N]; 2] {
    [true, false].map(|fuse| {
        let runtime = runtime();
        runtime.set_fusion(fuse);
        names.map(|name| runtime.device(name).unwrap())
    })
}

/// Random calls on views of a few storages. It gives the bits of all that they let it see.
fn random_calls(device: &Device, other: &Device, seed: u64) -> Vec<Option<Vec<u64>>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let dtypes =
        [DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16, DType::I8, DType::I64];
    let fresh = |dtype| counting(device, &[4, 4]).mul(0.37).unwrap().to_dtype(dtype).unwrap();
    let mut tensors: Vec<Tensor> = (0..4).map(|_| fresh(dtypes[random.usize(..7)])).collect();
    let (waiting, mut seen) = ([fresh(DType::F32), fresh(DType::F32)], Vec::new());
    for _ in 0..60 {
        // Small calls wait only behind a list.
        foreach::neg_(&waiting).unwrap();
        let [a, b, c] = [(); 3].map(|()| tensors[random.usize(..tensors.len())].clone());
        let (at, number) = (random.i64(0..2), random.i64(-3..=3));
        let kept = |()| a.clone();
        let result = match random.u8(..32) {
            0 => a.t(),
            1 => a.narrow(0, at, 2),
            2 => a.select(-1, at),
            3 => a.as_strided(&[4, 4], &[4, 1], 0),
            4 => a.as_strided(&[4, 2], &[4, 2], at),
            5 => a.as_strided(&[], &[], number.abs()),
            6 | 7 => a.sub(&b),
            8 => a.maximum(&b).and_then(|larger| larger.add(number)),
            9 => a.to_dtype(dtypes[random.usize(..7)]),
            10 | 11 => a.sub_(&b).map(kept),
            12 => a.mul(&b).and_then(|product| a.copy_(&product.remainder(13)?)).map(kept),
            13 => a.fill_(number).map(kept),
            14 => a.copy_(&b).map(kept),
            15 | 16 => foreach::add_(&[a.clone(), b], number).map(kept),
            17 => foreach::minimum_(&[a.clone(), b.clone()], &[b, c][..]).map(kept),
            18 => foreach::neg(&[a.clone(), b]).map(|mut results| results.remove(at as usize)),
            19 => a
                .device()
                .call("amax", &[a.clone().into()])
                .map(|r| r[0].as_tensor().unwrap().clone()),
            20 => a.to_device(other).and_then(|moved| b.copy_(&moved.neg()?)).map(kept),
            21 => a
                .device()
                .call("tril", &[a.clone().into()])
                .map(|r| r[0].as_tensor().unwrap().clone()),
            22 | 23 => a.mul(1.1).and_then(|product| product.sub(&b)),
            24 => a.mul(&b).and_then(|product| product.neg()?.add(&c)),
            25 => a.addcmul(&b, &c, 0.3).and_then(|sum| sum.sin()),
            26 => Tensor::full(device, a.shape(), 0.7, DType::F32)
                .and_then(|it| it.lerp(&it.exp()?, 0.3)?.mul(&a)),
            27 => Tensor::randn(device, a.shape(), DType::F32)
                .and_then(|noise| noise.mul(0.1)?.add(&a)),
            28 => Tensor::stack(&[a.clone(), b], -1).and_then(|pairs| pairs.select(-1, at)),
            29 => foreach::lerp_(&[a.clone(), b.clone()], &[c, b], 0.1).map(kept),
            _ => {
                seen.extend((at == 0).then(|| Some(bits(&a))));
                Ok(a)
            }
        };
        match result {
            Ok(tensor) if tensors.len() < 7 => tensors.push(tensor),
            Ok(tensor) => tensors[random.usize(..7)] = tensor,
            Err(_) => seen.push(None),
        }
    }
    device.synchronize().unwrap();
    seen.extend(tensors.iter().map(|tensor| Some(bits(tensor))));
    seen
}

#[test]
fn random_calls_on_aliased_views_give_the_same_bits_with_fusion_off() {
    for (name, seeds) in [("cpu", 0..seeds(300)), ("core", 1 << 32..(1 << 32) + seeds(60))] {
        let [fused, eager] = fused_and_eager([name, "kernels"]);
        for seed in seeds {
            let [got, expected] = [&fused, &eager].map(|[a, b]| random_calls(a, b, seed));
            assert_eq!(got, expected, "{name}, seed {seed}");
        }
        let [fused, eager] = [fused, eager].map(|[device, _]| device.counters().launches);
        assert!(fused < eager * 3 / 4, "{name}: {fused} launches against {eager}");
    }
}

/// Random calls on tensors of 8 MiB, with no read in between. It gives the peak, and a sample.
fn random_large_calls(device: &Device, seed: u64) -> Result<(usize, Vec<Vec<u64>>)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (shape, count) = ([2048, 1024], random.usize(2..=12));
    let mut tensors = (0..count)
        .map(|_| Tensor::empty(device, &shape, DType::F32))
        .collect::<Result<Vec<_>>>()?;
    foreach::zero_(&tensors)?;
    let row = counting(device, &[1024]);
    // A loop repeats a few kinds of call, and it is repetition that piles memory up.
    let kinds = [random.u8(..9), random.u8(..9)];
    for round in 0..36 {
        let (at, other) = (round % count, tensors[random.usize(..count)].clone());
        let x = tensors[at].clone();
        tensors[at] = match kinds[random.usize(..2)] {
            0 => x.add(&Tensor::rand(device, &shape, DType::F32)?.mul(0.1)?)?,
            1 => row.mul_(0.99).and_then(|()| x.add(&row))?,
            2 => x.add_(&Tensor::full(device, &shape, 0.5, DType::F32)?).map(|()| x)?,
            3 => x.mul(1.5)?,
            4 => x.add(&other.add(1)?.select(0, 7)?)?,
            5 => other.view(&[1024, 2048])?.add(1)?.view(&shape)?.sub(&x)?,
            6 => foreach::neg(&[x, other])?.swap_remove(0),
            7 => x
                .to_dtype(DType::F64)?
                .add(&row)?
                .narrow(1, 3, 1)?
                .to_dtype(DType::F32)?
                .add(&other)?,
            _ => x.narrow(0, 0, 1024)?.add_(&other.add(2)?.narrow(0, 1024, 1024)?).map(|()| x)?,
        };
    }
    let peak = device.counters().peak_bytes_in_use;
    Ok((peak, tensors.iter().map(|tensor| bits(&tensor.select(0, 1).unwrap())).collect()))
}

#[test]
fn fusion_adds_at_most_64_mib_to_the_peak() {
    for seed in 0..seeds(16) {
        let [fused, eager] =
            fused_and_eager(["cpu"]).map(|[it]| random_large_calls(&it, seed).unwrap());
        assert!(
            fused.0 <= eager.0 + 64 * MIB,
            "seed {seed}: {} bytes against {}",
            fused.0,
            eager.0
        );
        assert!(fused.1 == eager.1, "seed {seed}");
    }
}

#[test]
fn fusion_may_use_as_much_memory_as_has_been_in_use_before() -> Result<()> {
    let device = Runtime::new().device("cpu")?;
    let allocated = |bytes: usize| Tensor::empty(&device, &[bytes as i64], DType::U8);
    // Fused, both results need their buffers while the operand still has its own.
    let launches = || -> Result<u64> {
        let (operand, before) = (allocated(40 * MIB)?, device.counters().launches);
        let first = operand.neg()?;
        drop(operand);
        let _second = first.neg()?;
        Ok(device.counters().launches - before)
    };
    assert_eq!(launches()?, 2);
    allocated(120 * MIB)?;
    assert_eq!(launches()?, 1);
    Ok(())
}

/// The reference under another name, so that it fuses. It keeps every product of f32s unrounded,
/// as a driver that contracts does.
pub(crate) fn contracting(has_barrier: bool) -> Device {
    unsafe extern "C" fn without_barrier(_: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus {
        let opcodes =
            Vec::from_iter(Opcode::ALL.iter().copied().filter(|&it| it != Opcode::Barrier));
        // SAFETY: the call is live, and the properties outlive the service.
        ProgramInfo::new(&opcodes).reductions().to_properties().with_raw(|raw| unsafe {
            ((*(*call).services).declare)(call, OPDOCK_SUBJECT_PROGRAMS, raw.as_ptr(), raw.len())
        });
        OPDOCK_STATUS_OK
    }
    let mut table =
        OpdockPlugin { name: c"contracting".as_ptr(), ..*opdock_driver::reference::DRIVER.raw() };
    if !has_barrier {
        table.describe_programs = Some(without_barrier);
    }
    let runtime = Runtime::new();
    // SAFETY: every slot is the reference's, or declares less than it does.
    runtime.register(&unsafe { Table::from_raw(table) }).unwrap();
    runtime.device("contracting").unwrap()
}

#[test]
fn a_product_is_rounded_before_the_next_operator_adds_to_it() -> Result<()> {
    // A driver without the barrier gets a cut in its place.
    for (has_barrier, launches) in [(true, 1), (false, 2)] {
        let device = contracting(has_barrier);
        let x = counting(&device, &[5000]);
        let stored = x.mul(3.3e12)?;
        let before = device.counters().launches;
        let difference = x.mul(3.3e12)?.neg()?.add(&stored)?.abs()?;
        assert_eq!(device.counters().launches - before, launches);
        assert_eq!(read(&difference), [0.0; 5000]);
    }
    Ok(())
}

#[test]
fn work_that_nobody_can_see_is_never_launched() -> Result<()> {
    let device = runtime().device("cpu")?;
    let x = counting(&device, &[4096]);
    let before = device.counters().launches;
    (0..100_000).try_for_each(|_| x.add_(1))?;
    drop(x);
    assert_eq!(device.counters().launches, before);
    Ok(())
}

#[test]
fn interleaved_outputs_of_one_step_come_before_later_steps() -> Result<()> {
    let [[device], _] = fused_and_eager(["cpu"]);
    let (x, pairs) = (counting(&device, &[5000]), Tensor::zeros(&device, &[5000, 2], DType::F32)?);
    let program = opdock::program::Builder::new(&device);
    let value = program.load(&x);
    program.store(&[(value, &pairs.select(1, 0)?), (-value, &pairs.select(1, 1)?)])?;
    let first = pairs.as_strided(&[], &[], 0)?;
    first.add_(5)?;
    assert_eq!(read(&pairs)[..4], [5.0, 0.0, 1.0, -1.0]);
    Ok(())
}
