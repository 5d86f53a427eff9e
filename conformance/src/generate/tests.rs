use opdock::check::case::{Block, Call, Observation, View, values};
use opdock::check::judge::{is_decisive, judge};
use opdock::check::oracle::{Tensors, deliver};
use opdock::internal::testing;
use opdock::{DType, KernelInfo, Operator, Runtime, Tensor};

use crate::description::{Declared, Description};
use crate::device::Device;
use crate::generate::{Depth, batches};
use crate::trial::Trial;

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
        let kernel = KernelInfo::new(name, &[DType::I8, DType::F32, DType::I64, DType::Bool])
            .strided()
            .immediates();
        driver.kernels = vec![Declared::new(&kernel, DType::ALL)];
        let batches = batches(&driver, 0, Depth { thorough: false, every: 1 });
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
                origins: Vec::new(),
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
