//! What a profile records, and the advice that follows from it.

use std::time::Duration;

use opdock::custom::CustomOp;
use opdock::internal::testing;
use opdock::profile::{Profile, Row};
use opdock::{DType, Device, Route, Runtime, Tensor};

use crate::custom::{call, like};
use crate::support::{counting, read, refused, runtime};

/// The profile of `calls` on a device of that name.
pub(crate) fn profiled(name: &str, calls: impl FnOnce(&Device)) -> Profile {
    let runtime = runtime();
    let device = runtime.device(name).unwrap();
    runtime.start_profile().unwrap();
    calls(&device);
    runtime.stop_profile().unwrap()
}

/// A convolution, a sort and a read.
pub(crate) fn workload(device: &Device) {
    let (image, weight) = (counting(device, &[2, 2, 6, 6]), counting(device, &[3, 2, 3, 3]));
    let features = image.conv2d(&weight, None, [1, 1], [1, 1], [1, 1], 1).unwrap().relu().unwrap();
    let sorted = device.call("sort", &[features.into()]).unwrap();
    assert_eq!(read(sorted[0].as_tensor().unwrap()).len(), 216);
}

fn outermost(profile: &Profile) -> impl Iterator<Item = &Row> {
    profile.rows.iter().filter(|row| row.called_for.is_empty())
}

fn row<'a>(profile: &'a Profile, operator: &str) -> &'a Row {
    let found = profile.rows.iter().find(|row| row.operator == operator);
    found.unwrap_or_else(|| panic!("no {operator} in\n{profile}"))
}

fn needs<'a>(profile: &'a Profile, operator: &str) -> &'a [String] {
    &profile.fallbacks.iter().find(|it| it.operator == operator).expect(operator).needs
}

#[test]
fn the_outermost_rows_add_up_to_the_devices_counters() {
    for name in ["reference", "cpu", "minimal", "kernels", "core"] {
        let mut counted = [0; 4];
        let profile = profiled(name, |device| {
            workload(device);
            let it = device.counters();
            counted = [it.launches, it.bytes_uploaded, it.bytes_downloaded, it.host_trips];
        });
        let sum = |field: fn(&Row) -> u64| outermost(&profile).map(field).sum::<u64>();
        let recorded = [
            sum(|row| row.launches),
            sum(|row| row.bytes_uploaded),
            sum(|row| row.bytes_downloaded),
            sum(|row| row.host_trips),
        ];
        assert_eq!(recorded, counted, "{profile}");
        assert_eq!(profile.fallbacks.iter().map(|it| it.trips).sum::<u64>(), counted[3]);
        let sound = |row: &Row| row.device_time + row.host_time <= row.time;
        assert!(profile.rows.iter().all(sound), "{profile}");
        assert!(profile.rows.iter().all(|row| row.device == format!("{name}:0")), "{profile}");
    }
}

#[test]
fn a_part_names_its_caller_and_leaves_its_route_alone() {
    let profile = profiled("core", |device| {
        let x = counting(device, &[2, 2]);
        let (_, route) = Route::of(|| {
            x.matmul(&x).unwrap();
            Tensor::zeros(device, &[3], DType::F32).unwrap()
        });
        assert_eq!(route, Route::Composite);
    });
    let product = row(&profile, "core::matmul");
    assert_eq!((product.launches, product.routes[&Route::Native]), (1, 1));
    let caller = row(&profile, product.called_for.last().unwrap());
    assert_eq!(caller.routes[&Route::Composite], 1);
    assert!(caller.time > product.time && product.device_time > Duration::ZERO);
}

#[test]
fn compilation_and_the_first_call_stand_apart_from_steady_time() {
    let profile = profiled("core", |device| {
        for dtype in [DType::F32, DType::F32, DType::F32, DType::F64, DType::F64] {
            let x = Tensor::from_scalars(device, &[1.into()], &[1], dtype).unwrap();
            x.sin().unwrap().item().unwrap();
        }
    });
    let sin = row(&profile, "sin");
    assert_eq!((sin.calls, sin.routes[&Route::Program]), (5, 5));
    // Whichever row launched it, each dtype is compiled once.
    let launcher = profile.rows.iter().find(|row| row.launches > 0).unwrap();
    assert_eq!((launcher.launches, launcher.cold_calls), (5, 2), "{profile}");
    assert!(Duration::ZERO < launcher.compile_time && launcher.compile_time < launcher.cold_time);
    assert_eq!(launcher.steady_time(), Some((launcher.time - launcher.cold_time) / 3));
}

#[test]
fn device_time_is_by_the_drivers_clock_if_it_keeps_one() {
    let runtime = Runtime::builder().profiling().build();
    let device = runtime.device("cpu").unwrap();
    runtime.start_profile().unwrap();
    workload(&device);
    let profile = runtime.stop_profile().unwrap();
    let recorded: Duration = outermost(&profile).map(|row| row.device_time).sum();
    assert_eq!(Some(recorded), device.busy_time().unwrap());
}

#[test]
fn a_runtime_records_its_own_calls_from_every_thread_while_it_is_on() {
    let (runtime, other) = (Runtime::new(), Runtime::new().device("cpu").unwrap());
    let x = counting(&runtime.device("cpu").unwrap(), &[4]);
    refused(runtime.stop_profile(), &["no profile"]);
    x.exp().unwrap();
    runtime.start_profile().unwrap();
    refused(runtime.start_profile(), &["already"]);
    std::thread::scope(|threads| (0..3).for_each(|_| drop(threads.spawn(|| x.exp().unwrap()))));
    counting(&other, &[4]).exp().unwrap();
    x.add(&counting(x.device(), &[3])).unwrap_err();
    assert!(runtime.is_profiling());
    let profile = runtime.stop_profile().unwrap();
    assert_eq!(row(&profile, "exp").calls, 3);
    let failed = row(&profile, "add.Tensor");
    assert_eq!((failed.calls, failed.routes.len()), (1, 0));

    x.exp().unwrap();
    runtime.start_profile().unwrap();
    assert_eq!(runtime.stop_profile().unwrap().rows, []);
}

#[test]
fn a_fallback_names_just_the_core_kernels_that_would_end_it() {
    let on_minimal = profiled("minimal", workload);
    assert_eq!(needs(&on_minimal, "relu"), ["program"]);
    // The host ran it as the CPU driver's own kernel.
    assert_eq!(needs(&on_minimal, "convolution")[..2], ["program", "core::matmul"]);

    let without_matmul = profiled("core", |device| {
        device.disable_kernel("core::matmul", DType::ALL).unwrap();
        workload(device);
    });
    assert_eq!(without_matmul.fallbacks.len(), 1);
    assert_eq!(needs(&without_matmul, "convolution"), ["core::matmul"]);
    let advice = without_matmul.advice();
    let time = row(&without_matmul, "convolution").host_time;
    let ranked = Vec::from_iter(advice.iter().map(|it| (&*it.kernel, it.core, it.removes)));
    assert_eq!(ranked, [("core::matmul", true, time), ("convolution", false, time)]);
}

/// The advice for `calls` on `minimal`, having checked that no other kernel is needed.
fn sufficient_advice(calls: impl Fn(&Device)) -> Vec<String> {
    let advice = profiled("minimal", &calls).advice().into_iter().filter(|advice| advice.core);
    let advised: Vec<String> = advice.map(|advice| advice.kernel).collect();
    let followed = profiled("core", |device| {
        let kernels = device.kernels().map(|kernel| kernel.name.clone()).chain(["program".into()]);
        for kernel in kernels.filter(|kernel| !advised.contains(kernel)) {
            device.disable_kernel(&kernel, DType::ALL).unwrap();
        }
        calls(device);
    });
    assert_eq!(followed.fallbacks, [], "with {advised:?}");
    advised
}

#[test]
fn the_advised_core_kernels_keep_the_work_on_the_device() {
    assert!(!sufficient_advice(workload).contains(&"core::scan".into()));

    // On the host route these hide their definitions, some of which depend on the data.
    let cpu = Runtime::new().device("cpu").unwrap();
    for operator in cpu.kernels().filter_map(|kernel| testing::operator_of(&kernel.name)) {
        let advised = sufficient_advice(|device| {
            let elements = &|dtype: DType, count| vec![1; count * dtype.size()];
            for seed in 100..104 {
                let steering = testing::Steering { seed, size: 32, long: false, elements };
                let arguments = testing::sample(operator, device, DType::F32, steering).unwrap();
                // A sample may be invalid.
                _ = device.call(operator.name(), &arguments);
            }
        });
        assert!(!advised.is_empty(), "{operator:?}");
    }
}

#[test]
fn custom_operators_are_profiled_advised_on_and_explained() {
    let runtime = runtime();
    let double = |x: Tensor| x.add(&x);
    let outer = |x: Tensor| call("lab::closure", &[x.neg()?.into()]);
    let closure = runtime.define(CustomOp::closure("lab::closure", double).fake(like)).unwrap();
    let composite = runtime.define(CustomOp::composite("lab::composite", double)).unwrap();
    let pointwise = runtime.define(CustomOp::pointwise("lab::square", |[x]| x * x)).unwrap();
    runtime.define(CustomOp::composite("lab::outer", outer)).unwrap();
    let [minimal, core] = ["minimal", "core"].map(|name| runtime.device(name).unwrap());

    runtime.start_profile().unwrap();
    for name in ["lab::closure", "lab::composite", "lab::outer"] {
        call(name, &[counting(&minimal, &[2]).into()]).unwrap();
    }
    call("lab::composite", &[counting(&core, &[2]).into()]).unwrap();
    let profile = runtime.stop_profile().unwrap();
    assert_eq!(row(&profile, "add.Tensor").called_for, ["lab::composite"]);
    assert_eq!(needs(&profile, "lab::composite"), ["program"]);
    assert!(needs(&profile, "lab::closure").is_empty() && needs(&profile, "lab::outer").is_empty());
    assert!(profile.advice().iter().any(|advice| advice.kernel == "lab::closure"));

    for (device, operator, words) in [
        (&core, closure, "f32: host"),
        (&core, composite, "f32: composite"),
        (&core, pointwise, "launch a program: mul"),
        (&minimal, pointwise, "keep it there: program."),
    ] {
        let text = device.explain(operator, None).unwrap();
        assert!(text.contains(words) && text.contains("custom operator"), "{text}");
    }
}
