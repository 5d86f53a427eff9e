//! Running out of memory gives one error, and costs no tensor its contents.

use opdock::internal::testing::{self, Steering};
use opdock::optim::AdamW;
use opdock::{DType, Device, Error, Operator, Result, Runtime, Tensor, Value, foreach};
use opdock_plugin::Table;
use opdock_plugin::abi::*;

use super::injector::{Fault, arm, disarm, injected};
use crate::support::{close, counting, read};

/// Enough for a call on one tensor to stay pending.
const LARGE: i64 = 4096;

/// A device for each route: programs, fused or not; pointwise kernels; and the host.
fn routes(fault: Fault) -> impl Iterator<Item = (&'static str, Runtime, Device)> {
    ["fused", "eager", "kernels", "host"].into_iter().map(move |route| {
        let is_cpu = matches!(route, "fused" | "eager");
        let driver = if is_cpu { &opdock_cpu_driver::DRIVER } else { &opdock_kernels::DRIVER };
        let (runtime, device) = injected(driver, fault);
        runtime.set_fusion(route != "eager");
        for kernel in device.kernels().filter(|_| route == "host") {
            device.disable_kernel(&kernel.name, DType::ALL).unwrap();
        }
        (route, runtime, device)
    })
}

/// Updates that are not idempotent, and that need temporaries.
struct Model {
    weights: Vec<Tensor>,
    grads: Vec<Tensor>,
    optimizer: AdamW,
}

const STEPS: usize = 6;

impl Model {
    fn new(device: &Device) -> Self {
        let list = || {
            let [a, b] = [(); 2].map(|()| counting(device, &[64, LARGE / 64]).add(1).unwrap());
            vec![
                a,
                b.t().unwrap(),
                counting(device, &[3]).add(1).unwrap().to_dtype(DType::F64).unwrap(),
            ]
        };
        let (weights, grads) = (list(), list());
        let mut optimizer = AdamW::new(&weights).unwrap();
        optimizer.learning_rate(0.25).weight_decay(1.0);
        device.synchronize().unwrap();
        Self { weights, grads, optimizer }
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let [a, b, c] = &self.weights[..] else { unreachable!() };
        match step {
            0 => foreach::add_(&self.weights, &foreach::sqrt(&self.grads)?),
            1 => a.add_(&b.mul(2)?.select(0, 5)?),
            2 => self.optimizer.step(&self.grads),
            3 => b.mul_(&a.mean(&[], false)?),
            4 => a.narrow(1, 0, 32)?.add_(&a.narrow(1, 16, 32)?),
            _ => c.add_(&Tensor::cat(&[a.sqrt()?, b.sqrt()?], 1)?.select(0, 1)?.narrow(0, 63, 3)?),
        }
    }
}

#[test]
fn at_every_allocation_of_a_training_step() {
    let mut clean = Model::new(&Runtime::new().device("reference").unwrap());
    let state = |model: &Model| Vec::from_iter(model.weights.iter().map(read));
    let mut states = vec![state(&clean)];
    states.extend((0..STEPS).map(|step| clean.step(step).map(|()| state(&clean)).unwrap()));

    for (route, _runtime, device) in routes(Fault::Full).chain(routes(Fault::OutOfMemory)) {
        for position in 0.. {
            let mut model = Model::new(&device);
            arm(position);
            let mut done = 0;
            let ran = (0..STEPS).try_for_each(|step| model.step(step).map(|()| done += 1));
            let ran = ran.and_then(|()| device.synchronize());
            device.counters();
            if !disarm() {
                assert!(ran.is_ok() && position > 3, "{route}: {position} allocations, {ran:?}");
                break;
            }
            let error = ran.expect_err(route);
            let Error::OutOfMemory { skipped, .. } = &error else { panic!("{route}: {error}") };
            // That was the only error, so all is readable.
            for (index, got) in state(&model).iter().enumerate() {
                let is = |state: &Vec<Vec<f64>>| close(got, &state[index], 1e-4);
                let is_excused = !skipped.is_empty() && states.iter().any(is);
                assert!(
                    is(&states[done]) || is_excused,
                    "{route} at {position}, weight {index}: {error}"
                );
            }
            device.synchronize().unwrap();
        }
    }
}

#[test]
fn at_every_allocation_of_every_operator() {
    for (route, runtime, device) in routes(Fault::Full).filter(|(route, ..)| *route != "eager") {
        let pending = [counting(&device, &[1]), counting(&device, &[1])];
        let mutates = |operator: &&Operator| operator.schema().contains('!');
        // The many derived forms of the pointwise operators share one path.
        let is_distinct = |operator: &&Operator| {
            let is_derived =
                testing::form(operator).pointwise || operator.name().starts_with("_foreach_");
            !is_derived || operator.name().contains("lerp")
        };
        let operators = Operator::all().filter(is_distinct);
        for operator in operators.filter(|it| route == "fused" || mutates(it)) {
            let sample = || {
                let elements =
                    &|_, count| (0..count).flat_map(|at| (at as f32).cos().to_ne_bytes()).collect();
                let steering = Steering { seed: 1, size: 12, long: false, elements };
                runtime.set_seed(0);
                testing::sample(operator, &device, DType::F32, steering).unwrap()
            };
            let contents = |values: &[Value]| {
                let tensors = values.iter().flat_map(Value::tensors);
                let name = operator.name();
                tensors.map(|tensor| tensor.to_bytes().expect(name)).collect::<Vec<_>>()
            };
            let (before, clean) = (contents(&sample()), sample());
            let Ok(results) = device.call(operator.name(), &clean) else { continue };
            let (after, expected) = (contents(&clean), contents(&results));
            for position in 0.. {
                let arguments = sample();
                // Small calls stay pending only behind a list.
                foreach::neg_(&pending).unwrap();
                arm(position);
                let ran = device.call(operator.name(), &arguments);
                let ran = ran.and_then(|results| device.synchronize().map(|()| results));
                device.counters();
                let (has_struck, name) = (disarm(), operator.name());
                match ran {
                    Ok(results) => assert!(contents(&results) == expected, "{route}: {name}"),
                    Err(error) => {
                        assert!(matches!(error, Error::OutOfMemory { .. }), "{name}: {error}")
                    }
                }
                for (got, (before, after)) in
                    contents(&arguments).iter().zip(before.iter().zip(&after))
                {
                    assert!(got == before || got == after, "{route}: {name} at {position}");
                }
                device.synchronize().expect(name);
                if !has_struck {
                    break;
                }
            }
        }
    }
}

#[test]
fn the_error_comes_once_and_names_what_did_not_happen() -> Result<()> {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Full);
    let [weight, unrelated, other] = [(); 3].map(|()| counting(&device, &[LARGE]));
    arm(0);
    let step = other.add(1)?;
    weight.sub_(&step)?;
    unrelated.mul_(2)?;
    assert_eq!(read(&unrelated)[3], 6.0);
    disarm();

    // The weight is stale, so it cannot be read until the application knows that.
    let error = weight.to_bytes().unwrap_err();
    let Error::OutOfMemory { skipped, .. } = &error else { panic!("{error}") };
    assert_eq!(**skipped, ["add.Tensor on a new f32 [4096]", "sub_.Tensor on f32 [4096]"]);
    assert_eq!(read(&weight)[3], 3.0);
    assert!(matches!(step.to_bytes(), Err(Error::Unwritten { .. })));
    device.synchronize()?;

    let before = device.counters().launches;
    let fused = weight.add(1)?.mul(2)?;
    assert_eq!((read(&fused)[3], device.counters().launches - before), (8.0, 1));
    Ok(())
}

#[test]
fn a_value_survives_the_update_that_would_have_overwritten_it() -> Result<()> {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Full);
    let [x, other] = [(); 2].map(|()| counting(&device, &[LARGE]));
    arm(0);
    x.add_(1)?;
    x.copy_(&other.neg()?.select(0, 1)?)?;
    assert_eq!(device.synchronize().unwrap_err().kind(), "memory");
    disarm();
    assert_eq!(read(&x)[..2], [1.0, 2.0]);
    Ok(())
}

#[test]
fn a_skipped_write_to_part_of_an_empty_tensor_can_be_repeated() -> Result<()> {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Full);
    let (rows, x) = (Tensor::empty(&device, &[2, LARGE], DType::F32)?, counting(&device, &[LARGE]));
    let fill = |row| rows.select(0, row)?.copy_(&x.add(1)?.select(0, 2)?);
    arm(0);
    fill(0)?;
    assert_eq!(device.synchronize().unwrap_err().kind(), "memory");
    disarm();
    (0..2).try_for_each(fill)?;
    assert_eq!(read(&rows), [3.0; 2 * LARGE as usize]);
    Ok(())
}

#[test]
fn a_call_is_not_taken_for_one_of_a_thread_that_has_ended() {
    unsafe extern "C" fn allocate(
        device: OpdockDevice,
        bytes: u64,
        buffer: *mut OpdockBuffer,
        call: *mut OpdockCall,
    ) -> OpdockStatus {
        match opdock_cpu_driver::DRIVER.raw().allocate {
            // SAFETY: the host's arguments go on, unchanged, to the slot that they are meant for.
            Some(allocate) if bytes < 1 << 20 => unsafe { allocate(device, bytes, buffer, call) },
            _ => OPDOCK_STATUS_OUT_OF_MEMORY,
        }
    }
    let small = OpdockPlugin {
        name: c"small".as_ptr(),
        allocate: Some(allocate),
        ..*opdock_cpu_driver::DRIVER.raw()
    };
    let runtime = Runtime::new();
    // SAFETY: it is the CPU driver, but for an answer that the contract allows.
    runtime.register(&unsafe { Table::from_raw(small) }).unwrap();
    let device = runtime.device("small").unwrap();

    let on_new_thread = |work: &(dyn Fn() -> Tensor + Sync)| {
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    };
    let weight = on_new_thread(&|| Tensor::full(&device, &[LARGE], 5, DType::F32).unwrap());
    let too_large = Tensor::full(&device, &[1 << 20], 1, DType::F32).unwrap();
    let update = too_large.narrow(0, 0, LARGE).unwrap();
    on_new_thread(&|| weight.add_(&update).map(|()| weight.clone()).unwrap());
    assert_eq!(device.synchronize().unwrap_err().kind(), "memory");
    assert_eq!(read(&weight)[0], 5.0);
}

#[test]
fn a_table_is_never_readable_with_only_some_rows_written_back() -> Result<()> {
    let (.., device) = routes(Fault::OutOfMemory).last().unwrap();
    let index = Tensor::from_slice(&device, &[1_i64, 200], &[2])?;
    let (rows, mut poisoned) = (Tensor::ones(&device, &[2, 1024], DType::F32)?, 0);
    for position in 0.. {
        let table = Tensor::zeros(&device, &[256, 1024], DType::F32)?;
        let arguments = [(&table).into(), 0.into(), (&index).into(), (&rows).into()];
        arm(position);
        let ran = device.call("index_add_", &arguments);
        if !disarm() {
            break;
        }
        assert_eq!(ran.unwrap_err().kind(), "memory");
        match table.to_vec::<f32>() {
            Ok(table) => assert_eq!(table[1024], table[200 * 1024], "at {position}"),
            Err(_) => poisoned += 1,
        }
    }
    assert_eq!(poisoned, 1);
    Ok(())
}

#[test]
fn a_step_on_one_parameter_fails_at_its_call() -> Result<()> {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Full);
    let weight = counting(&device, &[LARGE]);
    let mut optimizer = AdamW::new(std::slice::from_ref(&weight))?;
    device.synchronize()?;
    arm(0);
    let grad = weight.sqrt()?;
    assert_eq!(optimizer.step(std::slice::from_ref(&grad)).unwrap_err().kind(), "memory");
    Ok(())
}

#[test]
fn a_step_that_fails_is_not_counted() -> Result<()> {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::OutOfMemory);
    let [failing, clean] = [true, false].map(|fails| {
        let mut model = Model::new(&device);
        if fails {
            arm(0);
            assert_eq!(model.step(2).unwrap_err().kind(), "memory");
            disarm();
        }
        model.step(2).map(|()| read(&model.weights[0]))
    });
    assert_eq!(failing?, clean?);
    Ok(())
}
