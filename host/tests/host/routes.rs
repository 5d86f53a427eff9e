//! Which way a call goes.

use opdock::optim::AdamW;
use opdock::program::Builder;
use opdock::{DType, Device, Error, Operator, Route, Tensor, foreach};

use crate::support::{close, counting, device, floats, read, strict, tensor};

fn route<T>(call: impl FnOnce() -> opdock::Result<T>) -> Route {
    let (result, route) = Route::of(call);
    result.map(|_| route).unwrap()
}

#[test]
fn each_driver_takes_the_first_route_that_it_has() {
    let expected = [
        ("cpu", [Route::Program, Route::Program, Route::Program]),
        ("kernels", [Route::Native, Route::Composite, Route::Host]),
        ("minimal", [Route::Host, Route::Host, Route::Host]),
    ];
    for (name, routes) in expected {
        let x = counting(&device(name), &[4]);
        assert_eq!(
            [route(|| x.mul(&x)), route(|| x.sigmoid()), route(|| x.sin())],
            routes,
            "{name}"
        );
        assert_eq!(route(|| x.view(&[2, 2])), Route::View);
        let listed = x.device().routes(
            ["mul.Tensor", "sigmoid", "sin"].map(|name| Operator::named(name).unwrap()),
            &[DType::F32],
        );
        assert_eq!(listed.unwrap().concat(), routes.map(Some), "{name}");
    }
}

/// Aligned, misaligned and transposed.
fn awkward(device: &Device) -> Vec<Tensor> {
    let shifted = |shape: &[i64]| counting(device, shape).add(1).unwrap();
    vec![
        shifted(&[6]),
        shifted(&[7]).narrow(0, 1, 6).unwrap(),
        shifted(&[2, 3]).t().unwrap(),
        shifted(&[3, 3]).narrow(1, 1, 2).unwrap(),
    ]
}

#[test]
fn a_fixed_function_chip_runs_lists_and_optimizers_as_composites() {
    let run = |device: &Device| {
        let (params, grads) = (awkward(device), awkward(device));
        let mut optimizer = AdamW::new(&params).unwrap();
        let routes = [
            route(|| foreach::mul_(&params, 0.9)),
            route(|| optimizer.learning_rate(0.5).step(&grads)),
        ];
        (routes, params.iter().flat_map(read).collect::<Vec<_>>())
    };
    let (routes, params) = run(&strict("kernels"));
    assert_eq!(routes, [Route::Composite; 2]);
    assert!(close(&params, &run(&device("reference")).1, 1e-5));
    assert!(close(&params[..2], &[0.3955, 1.291], 1e-5));
}

#[test]
fn a_thousand_tensors_are_one_launch_and_allocate_nothing() {
    let cpu = strict("cpu");
    let list = |shape: &[i64]| {
        (0..1000).map(|_| Tensor::ones(&cpu, shape, DType::F32).unwrap()).collect::<Vec<_>>()
    };
    let (params, grads, averages, squares, steps) =
        (list(&[1024]), list(&[1024]), list(&[1024]), list(&[1024]), list(&[]));
    let flat = counting(&cpu, &[1000, 4]);
    let rows: Vec<Tensor> = (0..1000).map(|row| flat.select(0, row).unwrap()).collect();
    let lists = [&params[..], &grads, &averages, &squares, &[], &steps].map(opdock::Value::from);
    let options =
        [("lr", 0.1), ("beta1", 0.9), ("beta2", 0.999), ("weight_decay", 0.0), ("eps", 1e-8)]
            .map(|(name, value)| (name, value.into()));
    let options = [&options[..], &[("amsgrad", false.into()), ("maximize", false.into())]].concat();

    let before = cpu.counters();
    foreach::mul_(&params, 0.9).unwrap();
    foreach::mul_(&rows, 2).unwrap();
    cpu.synchronize().unwrap();
    assert_eq!(cpu.counters().launches - before.launches, 1);
    cpu.call_with("_fused_adamw_", &lists, &options).unwrap();
    let after = cpu.counters();
    assert_eq!(
        (after.launches - before.launches, after.allocations, after.peak_bytes_in_use),
        (2, before.allocations, before.peak_bytes_in_use)
    );
}

#[test]
fn strict_mode_refuses_the_host_route_before_anything_is_written() {
    let chip = strict("kernels");
    let list = [floats(&chip, &[1.0]), tensor(&chip, DType::F64, &[1.0])];
    for result in [foreach::mul_(&list, 2), foreach::sigmoid_(&list)] {
        assert!(matches!(result, Err(Error::Strict { .. })), "{result:?}");
        assert_eq!(list.each_ref().map(read), [[1.0], [1.0]]);
    }
    let error = list[0].sin().unwrap_err().to_string();
    assert!(error.contains("sin") && error.contains("kernels:0"), "{error}");
}

#[test]
fn a_list_makes_one_round_trip() {
    let minimal = device("minimal");
    let list = [floats(&minimal, &[1.0]), floats(&minimal, &[2.0, 3.0])];
    foreach::mul_(&list, 2).unwrap();
    let counters = minimal.counters();
    assert_eq!((counters.host_trips, counters.bytes_downloaded), (1, 12));
    assert_eq!(read(&list[1]), [4.0, 6.0]);
}

#[test]
fn a_kernel_that_is_switched_off_takes_the_next_route() {
    let (chip, cpu) = (device("kernels"), device("cpu"));
    chip.disable_kernel("mul", &[DType::F16]).unwrap();
    let (single, half) = (floats(&chip, &[3.0]), tensor(&chip, DType::F16, &[3.0]));
    assert_eq!(
        [route(|| single.mul_(&single)), route(|| half.mul_(&half))],
        [Route::Native, Route::Composite]
    );
    assert_eq!(read(&half), [9.0]);

    let x = floats(&cpu, &[3.0]);
    assert_eq!(route(|| x.neg_()), Route::Program);
    cpu.disable_kernel("program", DType::ALL).unwrap();
    assert_eq!((route(|| x.neg_()), read(&x)), (Route::Host, vec![3.0]));
    assert!(cpu.disable_kernel("nonsense", DType::ALL).is_err());
}

#[test]
fn an_application_program_runs_on_every_route() {
    for device in crate::support::devices() {
        let (x, program) = (counting(&device, &[2, 3]), Builder::new(&device));
        let value = program.load(&x);
        assert_eq!(
            read(&program.map(value * value + 1.0, DType::F32).unwrap()),
            [1.0, 2.0, 5.0, 10.0, 17.0, 26.0]
        );
        let weighted = value * program.coordinate(x.shape(), -1);
        let sums = program
            .reduce(opdock::program::Reduction::Sum, weighted, &[1], false, DType::F32)
            .unwrap();
        assert_eq!(read(&sums), [5.0, 14.0]);
        crate::support::refused(program.map(value & value, DType::F32), &["and", "f32"]);
        crate::support::refused(Builder::new(&device).map(value, DType::F32), &["another builder"]);
    }
}
