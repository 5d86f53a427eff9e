use opdock::internal::testing;
use opdock::{DType, KernelInfo, Operator, Runtime, Tensor};
use opdock_plugin::program::Opcode;
use opdock_plugin::{Reduction, Type};

use super::fold::Fold;
use super::{Estimate, Interval, Rules, Tensors, deliver};
use crate::case::{Block, Call, Observation, View, values};
use crate::description::{Declared, Description};
use crate::device::Device;
use crate::generate::batches;
use crate::judge::{is_decisive, judge};
use crate::trial::Trial;

fn apply(opcode: Opcode, dtype: DType, a: f64, b: f64) -> Interval {
    Rules::default().apply(opcode, dtype, [a, b].map(Interval::point), false).rounded(dtype)
}

fn sum(terms: impl IntoIterator<Item = f64>) -> Interval {
    let mut fold = Fold::new(Reduction::Sum, Type::F32, Rules::default());
    terms.into_iter().for_each(|term| fold.push(Estimate::exact(Type::F32, term.to_bits())));
    fold.result().allowed
}

#[test]
fn arithmetic_has_one_right_result_and_a_function_its_ulps() {
    let (third, ulp) = (f64::from(1.0_f32 / 3.0), f64::from(f32::EPSILON));
    assert_eq!(apply(Opcode::Div, DType::F32, 1.0, 3.0), Interval::point(third));
    assert_eq!(apply(Opcode::Mul, DType::F64, 0.1, 3.0), Interval::point(0.30000000000000004));
    assert_eq!(apply(Opcode::Max, DType::F32, f64::NAN, 0.0), Interval::NAN);
    assert_eq!(
        apply(Opcode::Sqrt, DType::F32, 2.25, 2.25),
        Interval::between(1.5 - 3.0 * ulp, 1.5 + 3.0 * ulp)
    );
}

#[test]
fn a_sum_is_exact_only_if_it_is_so_in_every_order() {
    assert_eq!(sum([1.0; 70_001]), Interval::point(70_001.0));
    let lossy = sum([16_777_216.0, 1.0, -16_777_216.0]);
    assert!(lossy.contains(0.0) && lossy.contains(1.0) && !lossy.contains(10.0), "{lossy}");
    assert_eq!(sum([3e38, 3e38, -3e38]), Interval::ANY);
    assert_eq!(sum([f64::INFINITY, 1.0]), Interval::point(f64::INFINITY));
}

/// Whatever a driver claims must have cases, and the host's own answer to them must pass.
#[test]
fn every_kernel_has_cases_that_the_cpu_passes() {
    let cpu = Runtime::new().device("cpu").unwrap();
    let mut driver = Description::of(
        &Device::open(testing::driver(cpu.plugin()), 0, Default::default()).unwrap().driver,
    )
    .unwrap();
    let mut names: Vec<&str> = Operator::all().filter_map(Operator::kernel_name).collect();
    // Any content is right for these.
    names.retain(|name| !name.contains("empty"));
    names.sort_unstable();
    names.dedup();
    driver.programs = None;
    let mut faults = Vec::new();
    for name in names {
        let kernel =
            KernelInfo::new(name, &[DType::F32, DType::I64, DType::Bool]).strided().immediates();
        driver.kernels = vec![Declared::new(&kernel, DType::ALL)];
        let batches = batches(&driver, 0, false);
        let draws = batches
            .iter()
            .rev()
            .flat_map(|batch| (1..24).filter_map(|index| batch.draw_shorter(index, 5, 0)));
        let trials = draws.filter_map(|case| Trial::new(case, &driver).ok());
        let trials: Vec<_> =
            trials.filter(|trial| is_decisive(&trial.case, &trial.expectation)).take(3).collect();
        faults.extend(trials.is_empty().then(|| format!("{name} has no case")));
        for Trial { case, expectation, .. } in trials {
            let [Call::Kernel { op, args, outputs }] = &case.calls[..] else { panic!("one call") };
            let uploaded = Tensors::new(&case, &cpu).unwrap();
            let operator = Operator::named(op).unwrap();
            let arguments = values(operator, args, &|view| uploaded.get(view)).unwrap();
            // The worker plans each call from its shapes alone.
            let meta = cpu.meta().unwrap();
            let blank = |view: &View| {
                Ok(Tensor::empty(meta, &view.shape, case.storages[view.storage].dtype)?)
            };
            let planned =
                testing::kernel_results(operator, meta, &values(operator, args, &blank).unwrap());
            faults.extend(planned.err().map(|error| format!("{name} without data: {error}")));
            let sized = deliver(&uploaded, cpu.call(op, &arguments).unwrap(), outputs).unwrap();
            let download = |tensor| Block::download(tensor).unwrap();
            let observation = Observation {
                storages: uploaded.0.iter().map(|tensor| Some(download(tensor).elements)).collect(),
                sized: vec![sized.iter().map(download).collect()],
            };
            faults.extend(
                judge(&case, &expectation, &observation)
                    .err()
                    .map(|fault| format!("{name}: {fault}")),
            );
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
