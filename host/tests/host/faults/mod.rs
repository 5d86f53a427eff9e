//! A driver that goes wrong at each of its calls in turn. No update may be applied twice, and no
//! garbage may be read as a result.

mod exhaustion;
mod injector;

use opdock::optim::AdamW;
use opdock::{DType, Device, Error, Result, Runtime, Tensor, foreach};
use opdock_plugin::Table;

use self::injector::{Fault, arm, bring_back, disarm, injected};
use crate::support::{close, counting, read, tensor};

/// Updates that are not idempotent, over every route that the device has.
struct Training {
    params: Vec<Tensor>,
    grads: Vec<Tensor>,
    optimizer: AdamW,
    derived: Tensor,
}

const STEPS: usize = 5;

impl Training {
    fn new(device: &Device) -> Self {
        let list = |values: &[f64]| {
            let [a, b, c, d] = [DType::F32, DType::F32, DType::F16, DType::F64]
                .map(|dtype| tensor(device, dtype, values));
            vec![a, b.as_strided(&[2, 2], &[1, 2], 1).unwrap(), c, d]
        };
        let params = list(&[1.0, 2.0, 3.0, 4.0, 5.0]);
        let mut optimizer = AdamW::new(&params).unwrap();
        optimizer.learning_rate(0.5).epsilon(1e-2);
        Self {
            derived: params[0].duplicate().unwrap(),
            grads: list(&[1.0, -2.0, 0.5, -1.0, 3.0]),
            params,
            optimizer,
        }
    }

    fn step(&mut self, step: usize) -> Result<()> {
        match step {
            0 => self.optimizer.step(&self.grads),
            1 => foreach::mul_(&self.params, 1.5),
            2 => self.params[1].add_(&self.params[3].narrow(0, 0, 2)?),
            3 => self.params[0].mul(0.25)?.exp().map(|derived| self.derived = derived),
            _ => self.params[2].copy_(&self.derived.sin()?),
        }
    }

    fn state(&self) -> Vec<Result<Vec<f64>>> {
        let read = |tensor: &Tensor| {
            Ok(tensor.to_scalars()?.iter().map(|number| number.to_f64()).collect())
        };
        self.params.iter().chain([&self.derived]).map(read).collect()
    }
}

fn survives(inner: &Table, fault: Fault, fuse: bool) {
    let mut clean = Training::new(&Runtime::new().device("reference").unwrap());
    let mut expected = vec![clean.state()];
    expected.extend((0..STEPS).map(|step| clean.step(step).map(|()| clean.state()).unwrap()));

    for position in 0.. {
        let (runtime, device) = injected(inner, fault);
        runtime.set_fusion(fuse);
        let mut training = Training::new(&device);
        device.synchronize().unwrap();
        arm(position);
        let done = (0..STEPS).take_while(|&step| training.step(step).is_ok()).count();
        // This launches what is still pending.
        device.counters();
        if !disarm() {
            assert!(position > 5 && done == STEPS, "{fault:?} was injected {position} times");
            return;
        }
        let (state, synchronized) = (training.state(), device.synchronize());
        let harmless = matches!(fault, Fault::Decline | Fault::OutOfMemoryOnce);
        let succeeded = done == STEPS && synchronized.is_ok();
        assert_eq!(succeeded, harmless, "{fault:?} at call {position}");
        for (got, expected) in state.into_iter().zip(&expected[done]) {
            match got {
                Ok(got) => assert!(
                    close(&got, expected.as_ref().unwrap(), 1e-2),
                    "{fault:?} at call {position}: {got:?}, not {expected:?}"
                ),
                Err(error) => assert!(
                    !harmless
                        && matches!(error, Error::Unwritten { .. } | Error::DeviceLost { .. }),
                    "{error}"
                ),
            }
        }
    }
}

#[test]
fn every_fault_at_every_call() {
    use Fault::*;
    for fault in [Decline, OutOfMemoryOnce, Failure, Deferred, DeferredUnnamed, Lost] {
        survives(&opdock_cpu_driver::DRIVER, fault, true);
        survives(&opdock_cpu_driver::DRIVER, fault, false);
        survives(&opdock_kernels::DRIVER, fault, true);
    }
}

#[test]
fn a_deferred_failure_poisons_only_what_depends_on_it() {
    let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Deferred);
    let x = tensor(&device, DType::F32, &[1.0, 2.0]);
    arm(0);
    let dependent = x.exp().unwrap().add(1).unwrap();
    let independent = x.add(1).unwrap();

    assert_eq!(independent.to_vec::<f32>().unwrap(), [2.0, 3.0]);
    assert!(matches!(device.synchronize(), Err(Error::Driver { work: "exp", .. })));
    assert!(matches!(dependent.neg(), Err(Error::Unwritten { .. })));
    dependent.copy_(&x).unwrap();
    assert_eq!(dependent.to_vec::<f32>().unwrap(), [1.0, 2.0]);
    device.synchronize().unwrap();
}

#[test]
fn a_failure_of_fused_work_names_its_operators_at_the_next_synchronization() {
    for fault in [Fault::Failure, Fault::Deferred] {
        let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, fault);
        let x = Tensor::from_slice(&device, &[4.0_f32; 5000], &[5000]).unwrap();
        // With the program prepared, the fault strikes the launch or its allocation.
        let earlier = x.sqrt().unwrap().neg().unwrap();
        earlier.to_bytes().unwrap();
        arm(0);
        let result = x.sqrt().unwrap().neg().unwrap();

        let error = device.synchronize().unwrap_err();
        assert!(
            matches!(&error, Error::Deferred { operators, .. } if operators == &["sqrt", "neg"]),
            "{fault:?}: {error}"
        );
        assert!(matches!(result.to_vec::<f32>(), Err(Error::Unwritten { .. })), "{fault:?}");
        assert!(matches!(result.abs(), Err(Error::Unwritten { .. })), "{fault:?}");
        result.copy_(&x).unwrap();
        assert_eq!(result.to_vec::<f32>().unwrap()[0], 4.0);
        device.synchronize().unwrap();
    }
}

#[test]
fn an_update_that_never_began_for_a_failure_leaves_its_target_as_it_was() -> Result<()> {
    // The fault strikes the preparation of the first program, its launch, or the update's preparation.
    for position in [0, 1, 2] {
        let (_runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Failure);
        let [grad, weight] = [&[4096][..], &[2, 4096]].map(|shape| counting(&device, shape));
        arm(position);
        grad.sqrt_()?;
        weight.sub_(&grad)?;
        assert!(matches!(weight.to_bytes(), Err(Error::Unwritten { .. })));
        assert!(disarm());

        let error = device.synchronize().unwrap_err();
        let Error::Deferred { operators, .. } = &error else { panic!("{error}") };
        assert!(operators.contains(&"sub_.Tensor"), "{error}");
        assert_eq!(read(&weight)[9], 9.0);
        assert_eq!(grad.to_bytes().is_err(), position == 1);
        device.synchronize()?;
    }
    Ok(())
}

#[test]
fn a_lost_device_opens_again() {
    let (runtime, device) = injected(&opdock_cpu_driver::DRIVER, Fault::Lost);
    let x = tensor(&device, DType::F32, &[1.0]);
    arm(0);
    assert!(matches!(x.neg_(), Err(Error::DeviceLost { .. })));

    bring_back();
    let reopened = runtime.device("injected").unwrap();
    assert_eq!(
        tensor(&reopened, DType::F32, &[1.0]).neg().unwrap().to_vec::<f32>().unwrap(),
        [-1.0]
    );
    assert!(matches!(x.to_vec::<f32>(), Err(Error::DeviceLost { .. })));
}
