//! `_foreach_` forms and fused optimizers.

use opdock::optim::AdamW;
use opdock::{DType, Operator, Value, foreach};

use crate::support::{close, counting, device, devices, floats, read, refused, tensor};

#[test]
fn entries_run_in_order_when_they_repeat_or_overlap() {
    for device in devices() {
        let x = counting(&device, &[4]);
        let (head, tail) = (x.narrow(0, 0, 3).unwrap(), x.narrow(0, 1, 3).unwrap());
        foreach::mul_(&[head, tail, x.clone(), x.clone()], &[2.0, 3.0, 1.0, 10.0][..]).unwrap();
        assert_eq!(read(&x), [0.0, 60.0, 120.0, 90.0], "{device}");

        let (a, b) = (floats(&device, &[1.0]), floats(&device, &[10.0]));
        foreach::add_(&[a.clone(), b.clone(), a.clone()], &[b.clone(), a.clone(), b.clone()][..])
            .unwrap();
        assert_eq!([read(&a), read(&b)], [[32.0], [21.0]], "{device}");
    }
}

#[test]
fn a_list_may_mix_dtypes_and_devices() {
    let (cpu, minimal) = (device("cpu"), device("minimal"));
    let list = [
        floats(&cpu, &[1.0]),
        tensor(&minimal, DType::I32, &[2.0]),
        tensor(&cpu, DType::F16, &[3.0]),
        floats(&cpu, &[]),
        floats(&cpu, &[4.0]),
    ];
    let halves = foreach::mul(&list, 0.5).unwrap();
    assert_eq!(halves.iter().flat_map(read).collect::<Vec<_>>(), [0.5, 1.0, 1.5, 2.0]);
    assert_eq!((halves[1].dtype(), halves[1].device()), (DType::F32, &minimal));
    assert_eq!(cpu.counters().launches, 2);
}

#[test]
fn a_long_list_of_tiny_tensors_is_not_worth_deferring() {
    for (count, length, launches) in [(200, 4, 1), (600, 4, 2), (600, 1000, 1)] {
        let cpu = device("cpu");
        let list = Vec::from_iter((0..count).map(|_| counting(&cpu, &[length])));
        let before = cpu.counters().launches;
        foreach::mul_(&list, 2.0).and_then(|()| foreach::add_(&list, 1.0)).unwrap();
        assert_eq!(cpu.counters().launches - before, launches, "{count} of {length}");
        assert_eq!(read(&list[count - 1])[..3], [1.0, 3.0, 5.0]);
    }
}

#[test]
fn a_refused_list_changes_nothing() {
    let cpu = device("cpu");
    let list = [floats(&cpu, &[1.0, 2.0]), tensor(&cpu, DType::I64, &[3.0])];
    refused(foreach::mul_(&list, 0.5), &["_foreach_mul_.Scalar", "entry 1", "i64"]);
    refused(foreach::mul_(&list, &[2.0][..]), &["scalars has 1", "self has 2"]);
    refused(foreach::add_(&list, &[list[0].clone(), list[0].clone()][..]), &["entry 1"]);
    refused(
        foreach::add_(&list[..1], &[floats(&device("cpu"), &[1.0])][..]),
        &["other", "second opening"],
    );
    refused(foreach::neg_(&[]), &["empty"]);
    assert_eq!(list.each_ref().map(read), [vec![1.0, 2.0], vec![3.0]]);
}

#[test]
fn norms_of_a_list() {
    for device in devices() {
        let list = [
            floats(&device, &[3.0, -4.0]),
            floats(&device, &[]),
            tensor(&device, DType::F16, &[300.0, 400.0]),
        ];
        assert_eq!(
            foreach::norm(&list, 2.0).unwrap().iter().flat_map(read).collect::<Vec<_>>(),
            [5.0, 0.0, 500.0]
        );
        refused(foreach::norm(&list, f64::INFINITY), &["entry 1", "empty"]);
    }
}

#[test]
fn adamw_takes_pytorchs_steps() {
    for device in devices() {
        let params = [floats(&device, &[1.0, -2.0])];
        let mut optimizer = AdamW::new(&params).unwrap();
        optimizer.learning_rate(0.1);
        refused(optimizer.step(&[floats(&device, &[1.0])]), &["_fused_adamw_", "grads", "[1]"]);
        for grad in [[0.5, -1.0], [-0.25, 3.0]] {
            optimizer.step(&[floats(&device, &grad)]).unwrap();
        }
        assert!(
            close(&read(&params[0]), &[0.8714674, -1.9455210], 1e-6),
            "{device}: {:?}",
            read(&params[0])
        );
    }
}

#[test]
fn loss_scaling_unscales_or_skips() {
    for device in devices() {
        for (found_inf, expected) in [(0.0, [[0.0], [2.0]]), (1.0, [[1.0], [8.0]])] {
            let (param, grad) = (floats(&device, &[1.0]), floats(&device, &[8.0]));
            let lists = [vec![&param], vec![&grad], vec![]].map(Value::from);
            let options = [
                0.0.into(),
                0.0.into(),
                0.5.into(),
                0.0.into(),
                false.into(),
                false.into(),
                false.into(),
            ];
            let scaling = [4.0, found_inf].map(|value| floats(&device, &[value]).into());
            device.call("_fused_sgd_", &[&lists[..], &options, &scaling].concat()).unwrap();
            assert_eq!([read(&param), read(&grad)], expected, "{device}");
        }
    }
}

#[test]
fn the_forms_of_an_operator_are_derived() {
    let schemas = [
        "add_.Scalar(Tensor(a!) self, Scalar other, Scalar alpha=1) -> Tensor(a!)",
        "_foreach_add_.List(Tensor(a!)[] self, Tensor[] other, *, Scalar alpha=1) -> ()",
        "_foreach_addcdiv.ScalarList(Tensor[] self, Tensor[] tensor1, Tensor[] tensor2, Scalar[] scalars) -> Tensor[]",
        "_foreach_lerp.Scalar(Tensor[] self, Tensor[] tensors1, Scalar weight) -> Tensor[]",
        "_foreach_pow.ScalarAndTensor(Scalar self, Tensor[] exponent) -> Tensor[]",
        "_foreach_gelu_(Tensor(a!)[] self, *, str approximate=\"none\") -> ()",
    ];
    for schema in schemas {
        assert_eq!(Operator::named(schema.split('(').next().unwrap()).unwrap().schema(), schema);
    }
}
