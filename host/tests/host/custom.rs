//! Operators that an application defines, and those that a plugin brings.

use opdock::custom::CustomOp;
use opdock::{DType, Device, Error, Result, Route, Runtime, Tensor, Value};

use crate::support::{close, counting, example, floats, read, refused, runtime};

pub(crate) fn call(name: &str, arguments: &[Value]) -> Result<Tensor> {
    let device = arguments[0].tensors().next().unwrap().device();
    Ok(device.call(name, arguments)?[0].as_tensor().unwrap().clone())
}

pub(crate) fn like(x: Tensor) -> Result<Tensor> {
    Tensor::empty(x.device(), x.shape(), x.dtype())
}

pub(crate) fn rastrigin(x: Tensor, ripple: f64) -> Result<Tensor> {
    let dips = x.mul(std::f64::consts::TAU)?.cos()?.neg()?.add(1)?.mul(ripple)?;
    x.mul(&x)?.add(&dips)?.sum(&[], false)
}

fn reversed(x: Tensor) -> Result<Tensor> {
    let elements: Vec<f32> = x.to_vec()?.into_iter().rev().collect();
    Tensor::from_slice(x.device(), &elements, x.shape())
}

pub(crate) fn with_plugin() -> (Runtime, Device) {
    let runtime = runtime();
    runtime.load(example("custom")).unwrap();
    let device = runtime.device("custom").unwrap();
    (runtime, device)
}

#[test]
fn a_composite_stays_on_the_device_or_makes_one_round_trip() {
    let runtime = runtime();
    let defined = CustomOp::composite("lab::rastrigin", rastrigin).arguments(&["x", "ripple"]);
    let operator = runtime.define(defined).unwrap();
    assert_eq!(operator.schema(), "lab::rastrigin(Tensor x, float ripple) -> Tensor");
    for (name, expected, trips) in [("core", Route::Composite, 0), ("minimal", Route::Host, 1)] {
        let device = runtime.device(name).unwrap();
        let arguments = [floats(&device, &[0.5, 2.0]).into(), 10.into()];
        let (result, route) = Route::of(|| call("lab::rastrigin", &arguments));
        assert!(close(&read(&result.unwrap()), &[24.25], 1e-5));
        assert_eq!((route, device.counters().host_trips), (expected, trips));
        assert_eq!(device.operators().last().unwrap().name(), "lab::rastrigin");
    }
}

#[test]
fn a_composite_draws_the_same_numbers_on_every_device() {
    let runtime = runtime();
    let noisy = |size: i64, device: Device| {
        Tensor::rand(&device, &[size], DType::F32)?.add(&Tensor::rand(&device, &[], DType::F32)?)
    };
    runtime.define(CustomOp::composite("lab::noise", noisy)).unwrap();
    let [first, second] = ["reference", "minimal"].map(|name| {
        runtime.set_seed(7);
        let results = runtime.device(name).unwrap().call("lab::noise", &[4.into()]).unwrap();
        read(results[0].as_tensor().unwrap())
    });
    assert!(first.len() == 4 && close(&first, &second, 1e-6));
}

#[test]
fn a_closure_takes_the_host_route_and_writes_back_what_it_mutates() {
    let runtime = runtime();
    let reverse = |x: Tensor| x.copy_(&reversed(x.clone())?);
    let defined = CustomOp::closure("lab::reverse_", reverse).fake(|_: Tensor| Ok(()));
    let operator = runtime.define(defined.mutates(&["arg0"])).unwrap();
    assert_eq!(operator.schema(), "lab::reverse_(Tensor(a!) arg0) -> ()");
    let device = runtime.device("core").unwrap();
    let x = counting(&device, &[3, 2]);
    let column = [x.select(1, 1).unwrap().into()];
    device.call("lab::reverse_", &column).unwrap();
    assert_eq!((read(&x), device.counters().host_trips), (vec![0., 5., 2., 3., 4., 1.], 1));
    runtime.set_strict(true);
    assert!(matches!(device.call("lab::reverse_", &column), Err(Error::Strict { .. })));
}

#[test]
fn a_given_schema_has_defaults_and_lists_however_it_is_spaced() {
    let runtime = Runtime::new();
    let scale = |xs: Vec<Tensor>, by: f64| xs.iter().map(|x| x.mul(by)).collect::<Result<Vec<_>>>();
    let schema = "\r\n lab::scale.all(Tensor[]  xs,\r\n\t*, float by = 2)->Tensor[]\n";
    let operator = runtime.define(CustomOp::composite(schema, scale)).unwrap();
    assert_eq!(operator.schema(), "lab::scale.all(Tensor[] xs, *, float by=2) -> Tensor[]");
    let device = runtime.device("cpu").unwrap();
    let list = [Value::from([floats(&device, &[1.0]), floats(&device, &[2.0, 3.0])])];
    let all = |results: Vec<Value>| results[0].tensors().flat_map(read).collect::<Vec<_>>();
    assert_eq!(all(device.call("lab::scale.all", &list).unwrap()), [2.0, 4.0, 6.0]);
    let named = device.call_with("lab::scale.all", &list, &[("by", 3.into())]);
    assert_eq!(all(named.unwrap()), [3.0, 6.0, 9.0]);
}

#[test]
fn a_pointwise_operator_has_its_other_forms_and_a_list_is_one_launch() {
    let runtime = runtime();
    let schema = "lab::hypot(Tensor x, Tensor y, Scalar shift=0) -> Tensor";
    let hypot = CustomOp::pointwise(schema, |[x, y, shift]| (x * x + y * y).sqrt() + shift);
    runtime.define(hypot.floating()).unwrap();
    let device = runtime.device("core").unwrap();
    let integers = Tensor::from_slice(&device, &[3_i32, 0], &[2]).unwrap();
    assert_eq!(
        read(&call("lab::hypot", &[integers.into(), 4.into(), 1.into()]).unwrap()),
        [6., 5.]
    );

    let list = [floats(&device, &[3.0]), floats(&device, &[5.0, 0.0])];
    let before = device.counters().launches;
    device.call("lab::_foreach_hypot_.ScalarList", &[list[..].into(), [4, 12].into()]).unwrap();
    assert_eq!(device.counters().launches - before, 1);
    assert_eq!(list.iter().flat_map(read).collect::<Vec<_>>(), [5.0, 13.0, 12.0]);
    let in_place = device.operator("lab::hypot_").unwrap();
    let routes = device.routes([in_place], &[DType::F32, DType::I32]).unwrap();
    assert_eq!(routes, [[Some(Route::Program), None]]);
}

#[test]
fn two_runtimes_define_one_name_each_in_its_own_way() {
    let runtimes = [Runtime::new(), Runtime::new(), Runtime::new()];
    runtimes[0].define(CustomOp::pointwise("lab::step", |[x]| x + 1)).unwrap();
    runtimes[1].define(CustomOp::pointwise("lab::step", |[x]| x + 2)).unwrap();
    let results = runtimes.map(|runtime| {
        call("lab::step", &[floats(&runtime.device("cpu").unwrap(), &[1.0]).into()])
            .map(|y| read(&y))
    });
    assert!(
        matches!(&results, [Ok(a), Ok(b), Err(Error::UnknownOperator { .. })] if *a == [2.0] && *b == [3.0])
    );
}

#[test]
fn a_result_is_never_a_view_of_an_argument_and_device_types_hold() {
    let runtime = runtime();
    let same = CustomOp::composite("lab::same", |x: Tensor| Ok(x)).device_types(&["cpu"]);
    runtime.define(same).unwrap();
    let x = floats(&runtime.device("cpu").unwrap(), &[1.0]);
    assert!(!call("lab::same", &[(&x).into()]).unwrap().shares_storage(&x));
    let elsewhere = x.to_device(&runtime.device("core").unwrap()).unwrap();
    refused(call("lab::same", &[elsewhere.into()]), &["lab::same", "cpu", "core:0"]);
}

#[test]
fn a_bad_definition_is_refused_with_its_cause() {
    let runtime = Runtime::new();
    let untyped =
        |schema: &str| CustomOp::composite(schema, |values: &[Value]| Ok(values.to_vec()));
    let negate = |name| CustomOp::composite(name, |x: Tensor| x.neg());
    runtime.define(negate("lab::taken_")).unwrap();
    let long = format!("lab::f(Tensor {}) -> ()", "x".repeat(5000));
    let cases = [
        (negate("lab::taken_"), "lab::taken_ is already defined"),
        (CustomOp::pointwise("lab::taken", |[x]| x), "lab::taken_ is already defined"),
        (negate("plain"), "namespace::name"),
        (negate("lab::two words"), "namespace::name"),
        (negate("aten::mine"), "reserved"),
        (negate("lab::f").mutates(&["y"]), "\"y\" is not a tensor"),
        (negate("lab::f").arguments(&["x", "y"]), "1 arguments"),
        (negate("lab::f(Tensor x, int n) -> Tensor"), "`(Tensor) -> Tensor`"),
        (negate("lab::f").fake(|_: Tensor| Ok(())), "the fake function is"),
        (negate("lab::f").fake(like).sized_by_data(&[1]), "results [1]"),
        (CustomOp::closure("lab::f", reversed), "needs a fake function"),
        (
            CustomOp::pointwise("lab::f(Scalar a, Tensor x) -> Tensor", |[a, x]| a * x),
            "not pointwise",
        ),
        (CustomOp::pointwise("lab::f(Tensor x) -> Tensor", |[a, x]| a * x), "takes 2 arguments"),
        (untyped("lab::f"), "needs a schema"),
        (untyped("lab::f(Tensor x)"), "name(arguments) -> results"),
        (untyped("lab::f(Tensr x) -> ()"), "Tensr x"),
        (untyped("lab::f(Tensor) -> ()"), "malformed"),
        (untyped("lab::f(Tensor(a! x) -> ()"), "malformed"),
        (untyped("lab::f(int(a!) x) -> ()"), "malformed"),
        (untyped("lab::f(int[9999999999] x=1) -> ()"), "malformed"),
        (untyped("lab::f(str x=\"open) -> ()"), "malformed"),
        (untyped("lab::f(int x=1.5) -> ()"), "default"),
        (untyped("lab::f(Tensor x, int x) -> ()"), "two arguments named x"),
        (untyped("lab::f(Tensor x) -> int"), "must return"),
        (untyped("lab::f(Tensor(a!) x) -> Tensor(a!)"), "must return"),
        (untyped(&long), "over the limit"),
    ];
    for (definition, cause) in cases {
        refused(runtime.define(definition), &[cause]);
    }
    let device = runtime.device("cpu").unwrap();
    assert!(device.operator("lab::taken").is_err() && device.operator("lab::f").is_err());
}

#[test]
fn a_faulty_implementation_is_an_error_and_the_runtime_goes_on() {
    let runtime = runtime();
    let spoil = |x: Tensor| -> Result<()> {
        x.zero_()?;
        panic!("out of cheese")
    };
    let definitions = [
        CustomOp::composite("lab::ping", |x: Tensor| call("lab::pong", &[x.into()])),
        CustomOp::composite("lab::pong", |x: Tensor| call("lab::ping", &[x.into()])),
        CustomOp::closure("lab::spoil", spoil).mutates(&["arg0"]).fake(|_: Tensor| Ok(())),
        CustomOp::pointwise("lab::unwritten", |[_]| unimplemented!("later")),
        CustomOp::composite("lab::shrink", |x: Tensor| x.sum(&[], false)).fake(like),
        CustomOp::composite("lab::none(Tensor x) -> Tensor", |_: &[Value]| Ok(Vec::new())),
        CustomOp::closure("lab::fine", reversed).fake(like),
    ];
    definitions.into_iter().for_each(|definition| _ = runtime.define(definition).unwrap());
    for name in ["cpu", "minimal"] {
        let device = runtime.device(name).unwrap();
        let x = [Value::from(floats(&device, &[1.0, 2.0]))];
        refused(device.call("lab::ping", &x), &["lab::ping calls itself"]);
        refused(device.call("lab::shrink", &x), &["f32 [] on", "fake function f32 [2]"]);
        refused(device.call("lab::none", &x), &["the schema has 1 tensor"]);
        let message = |name| device.call(name, &x).unwrap_err().to_string();
        assert_eq!(message("lab::spoil"), "lab::spoil panicked: out of cheese");
        assert_eq!(message("lab::unwritten"), "lab::unwritten panicked: not implemented: later");
        assert_eq!(read(&call("lab::fine", &x).unwrap()), [2.0, 1.0]);
    }
}

#[test]
fn a_plugin_has_a_kernel_for_an_operator_that_is_defined_after_its_device_opens() {
    let (runtime, device) = with_plugin();
    runtime.define(CustomOp::composite("swarm::rastrigin", rastrigin)).unwrap();
    for (dtype, expected) in [(DType::F32, Route::Native), (DType::F64, Route::Host)] {
        let x = crate::support::tensor(&device, dtype, &[0.5, 2.0]);
        let (result, route) = Route::of(|| call("swarm::rastrigin", &[x.into(), 10.into()]));
        assert!(close(&read(&result.unwrap()), &[24.25], 1e-5) && route == expected, "{route}");
    }
}

#[test]
fn a_plugin_brings_operators_with_their_shape_rules() {
    let (runtime, device) = with_plugin();
    let names: Vec<_> = device.plugin().operators().iter().map(|it| it.name()).collect();
    assert_eq!(names, ["acme::horner", "acme::above"]);
    let x = counting(&device, &[2, 2]);
    let horner = |x: &Tensor| call("acme::horner", &[x.into(), [1, 0, -1].into()]);
    assert_eq!(Route::of(|| read(&horner(&x).unwrap())), (vec![-1., 0., 3., 8.], Route::Native));
    assert_eq!(read(&horner(&x.t().unwrap()).unwrap()), [-1.0, 3.0, 0.0, 8.0]);
    assert_eq!(horner(&counting(&device, &[0, 3])).unwrap().shape(), [0, 3]);
    assert_eq!(read(&call("acme::above", &[(&x).into(), 1.into()]).unwrap()), [2.0, 3.0]);
    assert_eq!(call("acme::above", &[(&x).into(), 9.into()]).unwrap().shape(), [0]);

    let hollow = Tensor::empty(device.meta().unwrap(), &[1 << 20, 1 << 20], DType::F64).unwrap();
    assert_eq!(format!("{:?}", horner(&hollow).unwrap()), "f64 [1048576, 1048576] on meta");
    refused(call("acme::above", &[hollow.into()]), &["acme::above", "depends on the data"]);
    let none = Value::List(Vec::new());
    refused(call("acme::horner", &[(&x).into(), none]), &["acme::horner", "one coefficient"]);
    refused(horner(&x.to_dtype(DType::F64).unwrap()), &["driver custom", "none for f64"]);
    refused(horner(&counting(&runtime.device("cpu").unwrap(), &[1])), &["cpu:0 has none"]);
}

#[test]
fn a_plugin_and_an_application_cannot_take_each_others_names() {
    let mine = || CustomOp::composite("acme::above", |x: Tensor| x.neg());
    let (runtime, _) = with_plugin();
    refused(runtime.define(mine()), &["by the driver custom"]);
    runtime.load(example("custom")).unwrap();

    let runtime = Runtime::new();
    runtime.define(mine()).unwrap();
    let error = runtime.load(example("custom")).unwrap_err();
    assert!(
        matches!(&error, Error::Load { reason, .. } if reason.contains("acme::above")),
        "{error}"
    );
    assert!(runtime.device("custom").is_err());
}

#[test]
fn an_undeclared_mutation_happens_once_on_every_route() {
    let runtime = runtime();
    // `kernels` can add, and takes the host route for the sine.
    let bump = |x: Tensor| x.add_(1).and_then(|()| x.sin());
    runtime.define(CustomOp::composite("lab::composite", bump)).unwrap();
    runtime.define(CustomOp::closure("lab::closure", bump).fake(like)).unwrap();
    for device in ["cpu", "kernels", "minimal"].map(|name| runtime.device(name).unwrap()) {
        for name in ["lab::composite", "lab::closure"] {
            let x = floats(&device, &[1.0, 2.0, 3.0]);
            call(name, &[x.slice(0, 0, 3, 2).unwrap().into()]).unwrap();
            assert_eq!(read(&x), [2.0, 2.0, 4.0], "{name} on {device}");
        }
    }
}

#[test]
fn an_operator_that_has_captured_a_tensor_ends_with_the_last_handle() {
    let (runtime, witness) = (Runtime::new(), std::sync::Arc::new(()));
    let device = runtime.device("cpu").unwrap();
    let captured = (floats(&device, &[2.0]), witness.clone());
    let scale = move |x: Tensor| x.mul(&Clone::clone(&captured).0);
    runtime.define(CustomOp::composite("lab::scale", scale)).unwrap();
    drop(runtime);
    assert_eq!(read(&call("lab::scale", &[floats(&device, &[3.0]).into()]).unwrap()), [6.0]);
    drop(device);
    assert_eq!(std::sync::Arc::strong_count(&witness), 1);
}
