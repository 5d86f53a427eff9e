//! vmap as an application sees it. `ops::batching::tests` compares every operator with its loop.

use opdock::custom::{Batched, CustomOp};
use opdock::program::{Builder, Reduction};
use opdock::{
    DType, Error, Randomness, Result, Runtime, Tensor, Value, vmap, vmap_list, vmap_with,
};

use crate::custom::{call, like, rastrigin};
use crate::support::{close, counting, device, devices, floats, read, refused, runtime};

fn one(x: &Tensor, axis: i64, function: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    vmap([(x, axis)], [0], |[x]| Ok([function(x)?])).map(|[y]| y)
}

#[test]
fn axes_are_anywhere_and_inputs_may_be_shared_on_every_route() -> Result<()> {
    for device in devices() {
        let (columns, weight) = (counting(&device, &[2, 3]), counting(&device, &[2, 2]));
        let [products, shared] =
            vmap([(&columns, Some(-1)), (&weight, None)], [1, 0], |[x, w]| {
                Ok([w.matmul(&x)?.add(1)?, w.sum(&[], false)?])
            })?;
        assert_eq!(
            (products.shape(), read(&products)),
            (&[2, 3][..], vec![4., 5., 6., 10., 15., 20.])
        );
        assert_eq!(read(&shared), [6.0; 3]);
    }
    Ok(())
}

#[test]
fn a_batch_takes_the_launches_of_one_example() -> Result<()> {
    let device = device("cpu");
    let weight = counting(&device, &[4, 8]);
    let model = |x: Tensor| {
        let hidden = x.linear(&weight, None)?.mul(0.01)?.gelu()?.softmax(0)?;
        hidden.sort(0, true)?.0.cumsum(0)?.sum(&[], false)
    };
    let launches = |run: &dyn Fn() -> Result<Tensor>| {
        let before = device.counters().launches;
        run().map(|_| device.counters().launches - before)
    };
    let batch = counting(&device, &[5, 100, 8]);
    let single = launches(&|| model(batch.select(0, 0)?.select(0, 0)?))?;
    assert_eq!(launches(&|| one(&batch, 0, |rows| one(&rows, 0, model)))?, single);
    Ok(())
}

#[test]
fn a_batch_of_single_elements_promotes_as_one_does() -> Result<()> {
    let device = device("cpu");
    let halves = floats(&device, &[1.0, 2.0]).to_dtype(DType::F16)?;
    let scaled = one(&floats(&device, &[3.0, 4.0]), 0, |scale| halves.mul(&scale))?;
    assert_eq!((scaled.dtype(), read(&scaled)), (DType::F16, vec![3.0, 6.0, 4.0, 8.0]));
    Ok(())
}

#[test]
fn a_program_maps_reduces_and_stores_over_the_batch() -> Result<()> {
    let device = device("core");
    let (rows, shift) = (counting(&device, &[2, 3]), floats(&device, &[10.0, 20.0, 30.0]));
    let [shifted, totals] = vmap([(&rows, 0)], [0, 0], |[row]| {
        let program = Builder::new(&device);
        let x = program.load(&row);
        let shifted = program.map(x + program.load(&shift), DType::F32)?;
        let total = program.reduce(Reduction::Sum, x, &[-1], false, DType::F32)?;
        program.store(&[(x * program.load(&total), &row)])?;
        assert!(matches!(program.store(&[(x, &shift)]), Err(Error::Batched { .. })));
        Ok([shifted, total])
    })?;
    assert_eq!(
        (read(&shifted), read(&totals)),
        (vec![10., 21., 32., 13., 24., 35.], vec![3., 12.])
    );
    assert_eq!(read(&rows), [0.0, 3.0, 6.0, 36.0, 48.0, 60.0]);
    Ok(())
}

#[test]
fn each_example_of_a_batched_tensor_draws_its_own_numbers() -> Result<()> {
    let rows = counting(&device("cpu"), &[2, 4]);
    let drawn = read(&one(&rows, 0, |row| call("rand_like", &[row.into()]))?);
    assert_ne!(drawn[..4], drawn[4..]);
    Ok(())
}

#[test]
fn an_empty_batch_and_one_on_meta_give_their_shapes() -> Result<()> {
    let cpu = device("cpu");
    for (device, size) in [(&cpu, 0), (cpu.meta()?, 1 << 30)] {
        let batch = Tensor::empty(device, &[4, size], DType::F32)?;
        let outer = one(&batch, 1, |x| x.unsqueeze(1)?.mul(&x.div(&x.sum(&[], false)?)?))?;
        assert_eq!(outer.shape(), [size, 4, 4]);
        let without_a_rule = one(&outer, 0, |points| call("_pdist_forward", &[points.into()]))?;
        assert_eq!(without_a_rule.shape(), [size, 6]);
    }
    Ok(())
}

#[test]
fn an_operator_without_a_rule_is_a_loop_that_the_profile_counts() -> Result<()> {
    let runtime = Runtime::new();
    let rows = floats(&runtime.device("cpu")?, &[0.0, 7.0, 8.0, 0.0]).view(&[2, 2])?;
    runtime.start_profile()?;
    assert_eq!(read(&one(&rows, 0, |row| row.abs()?.nonzero())?), [1.0, 0.0]);
    let profile = runtime.stop_profile()?;
    let looped: Vec<_> = profile.rows.iter().filter(|row| row.looped > 0).collect();
    assert!(matches!(looped[..], [row] if row.operator == "nonzero" && row.looped == 1));
    refused(one(&rows, 0, |row| row.gt(7)?.nonzero()), &["nonzero", "varies over the batch"]);
    Ok(())
}

#[test]
fn misuse_is_an_error_and_changes_nothing() -> Result<()> {
    let device = device("cpu");
    let (a, b) = (counting(&device, &[2, 3]), counting(&device, &[3]));
    refused(vmap([(&a, 0), (&b, 0)], [], |_| Ok([])), &["vmap", "input 0 has 2", "input 1 has 3"]);
    refused(vmap([(&a, None)], [], |_| Ok([])), &["no input has a batch axis"]);
    refused(one(&a, 2, Ok), &["has no axis 2"]);
    refused(vmap([(&a, 0)], [2], Ok), &["vmap", "out of range"]);
    refused(vmap_list(&[(&a, Some(0))], &[0, 0], Ok), &["1 outputs, but 2 axes"]);
    refused(one(&a, 0, |row| row.matmul(&a)), &["f32 [3] on cpu:0 in a batch of 2"]);

    let message = |function: &dyn Fn(&Tensor) -> Result<()>| {
        one(&a, 0, |row| function(&row).map(|()| row)).unwrap_err().to_string()
    };
    assert!(message(&|row| row.to_vec::<f32>().map(drop)).contains("cannot be read"));
    assert!(message(&|row| b.add_(row)).contains("cannot be written"));
    assert!(
        message(&|row| b.scatter_add_(0, &b.to_dtype(DType::I64)?, row))
            .contains("cannot be written")
    );
    assert_eq!(read(&b), [0.0, 1.0, 2.0]);

    let mut kept = None;
    one(&a, 0, |row| Ok(kept.insert(row).clone()))?;
    let kept = kept.unwrap();
    refused(std::thread::spawn(move || kept.neg()).join().unwrap(), &["a vmap that has returned"]);
    Ok(())
}

#[test]
fn a_custom_operator_is_batched_through_its_composite_or_else_looped() -> Result<()> {
    let runtime = runtime();
    let by_first = |x: Tensor| x.mul(x.select(0, 0)?.item()?);
    let bump = |x: Tensor| {
        x.add_(1)?;
        x.mul_(x.select(0, 0)?.item()?)
    };
    let below_three = |x: Tensor| match x.add_(1).and_then(|()| x.select(0, 0)?.item())?.to_f64() {
        ..3.0 => Ok(()),
        _ => Err(Error::invalid("too large")),
    };
    runtime.define(CustomOp::composite("lab::rastrigin", rastrigin))?;
    runtime.define(CustomOp::composite("lab::by_first", by_first))?;
    runtime.define(CustomOp::composite("lab::bump", bump).mutates(&["arg0"]))?;
    runtime.define(CustomOp::composite("lab::below_three", below_three).mutates(&["arg0"]))?;
    let device = runtime.device("cpu")?;
    let rows = counting(&device, &[2, 2]);

    let before = device.counters().launches;
    let fitness = one(&rows, 0, |x| call("lab::rastrigin", &[x.into(), 10.into()]))?;
    assert_eq!(device.counters().launches - before, 8);
    assert!(close(&read(&fitness), &[1.0, 13.0], 1e-4));
    assert_eq!(read(&one(&rows, 0, |x| call("lab::by_first", &[x.into()]))?), [0., 0., 4., 6.]);

    let update = |name| vmap([(&rows, 0)], [], |[x]| device.call(name, &[x.into()]).map(|_| []));
    refused(update("lab::below_three"), &["too large"]);
    update("lab::bump")?;
    assert_eq!(read(&rows), [1.0, 2.0, 9.0, 12.0]);
    Ok(())
}

/// `lab::shapes`, whose batched implementation returns the extents of the tensors that it is given.
fn shapes_seen(adjust: impl FnOnce(Batched) -> Batched) -> Runtime {
    let extents = |xs: Vec<Tensor>| {
        let all: Vec<i64> = xs.iter().flat_map(|x| x.shape().to_vec()).collect();
        Tensor::from_slice(xs[0].device(), &all, &[all.len() as i64])
    };
    let batched = adjust(Batched::closure(extents).fake(extents).out_axes(&[None]));
    let runtime = Runtime::new();
    runtime.define(CustomOp::composite("lab::shapes", extents).batched(batched)).unwrap();
    runtime
}

#[test]
fn a_batched_implementation_gets_its_inputs_as_its_hook_prepares_them() -> Result<()> {
    let seen = |runtime: Runtime, nested: bool| {
        let device = runtime.device("cpu")?;
        let (x, shared) = (counting(&device, &[4, 2, 3]), counting(&device, &[5]));
        let shapes = |x: Tensor| call("lab::shapes", &[Value::from([x, shared.clone()])]);
        let all =
            one(&x, 1, |x| if nested { one(&x, 1, shapes)?.select(0, 0) } else { shapes(x) })?;
        all.select(0, 0)?.to_vec::<i64>()
    };
    assert_eq!(seen(shapes_seen(|it| it), false)?, [2, 4, 3, 1, 5]);
    assert_eq!(seen(shapes_seen(|it| it.prepare(|input| Ok(input.tensor))), false)?, [4, 2, 3, 5]);
    assert_eq!(seen(shapes_seen(|it| it.max_depth(2)), true)?, [2, 3, 4, 1, 1, 5]);
    refused(seen(shapes_seen(|it| it), true), &["lab::shapes", "nested 2 deep", "takes 1"]);
    refused(seen(shapes_seen(|it| it.out_axes(&[Some(0)])), false), &["no batch of [2] at axis 0"]);
    let panicked = seen(shapes_seen(|it| it.prepare(|_| panic!("no"))), false);
    assert!(matches!(panicked, Err(Error::Panicked { .. })));
    Ok(())
}

#[test]
fn a_batched_implementation_may_return_its_batch_axes_last() -> Result<()> {
    let runtime = Runtime::new();
    let last = |x: Tensor| call("lab::negate", &[x.permute(&[2, 0, 1])?.into()]);
    let batched = Batched::composite(last).fake(last).out_axes(&[Some(-1)]).max_depth(2);
    runtime.define(
        CustomOp::composite("lab::negate", |x: Tensor| x.neg()).fake(like).batched(batched),
    )?;
    let x = counting(&runtime.device("cpu")?, &[2, 3, 4]);
    let negated = one(&x, 0, |x| one(&x, 0, |x| call("lab::negate", &[x.into()])))?;
    assert_eq!((negated.shape(), read(&negated)), (x.shape(), read(&x.neg()?)));

    let defined =
        |batched| runtime.define(CustomOp::composite("lab::other", like).batched(batched));
    refused(defined(Batched::composite(like)), &["lab::other", "needs a fake function of its own"]);
    refused(defined(Batched::composite(like).fake(like).out_axes(&[None; 2])), &["2 output axes"]);
    refused(defined(Batched::composite(|| Ok(())).fake(like)), &["the batched implementation is"]);
    Ok(())
}

#[test]
fn the_caller_chooses_what_the_examples_draw() -> Result<()> {
    let runtime = Runtime::new();
    let noise = |x: Tensor| Tensor::rand(x.device(), x.shape(), x.dtype())?.add(&x);
    runtime.define(CustomOp::composite("lab::noise", noise))?;
    let cpu = &runtime.device("cpu")?;
    let (rows, shared) =
        (Tensor::zeros(cpu, &[2, 16], DType::F32)?, Tensor::ones(cpu, &[16], DType::F32)?);
    type Draw<'a> = &'a dyn Fn(Tensor) -> Result<Tensor>;
    // Each with whether it is right without a choice, since it draws for each example.
    let draws: [(Draw<'_>, bool); 6] = [
        (&|_| Tensor::randn(cpu, &[16], DType::F32), false),
        (&|_| Tensor::randperm(cpu, 16), false),
        (&|_| Ok(shared.dropout(0.5)?.0), false),
        (&|row| call("rand_like", &[row.into()]), true),
        (&|row| call("uniform_", &[row.duplicate()?.into()]), true),
        (&|row| call("lab::noise", &[row.into()]), true),
    ];
    for (index, (draw, needs_no_choice)) in draws.into_iter().enumerate() {
        let are_same = |randomness| {
            let [drawn] = vmap_with(randomness, [(&rows, 0)], [0], |[row]| Ok([draw(row)?]))?;
            Ok(read(&drawn)[..16] == read(&drawn)[16..])
        };
        assert_eq!(
            (are_same(Randomness::Same)?, are_same(Randomness::Different)?),
            (true, false),
            "{index}"
        );
        match are_same(Randomness::default()) {
            Err(Error::Batched { reason, .. }) => {
                assert!(!needs_no_choice && reason.contains("vmap_with"))
            }
            drawn => assert!(needs_no_choice && !drawn?, "{index}"),
        }
    }

    let [nested] = vmap_with(Randomness::Same, [(&rows, 0)], [0], |_| {
        vmap_with(Randomness::Different, [(&rows, 0)], [0], |_| {
            Ok([Tensor::rand(cpu, &[], DType::F32)?])
        })
    })?;
    assert!(matches!(read(&nested)[..], [a, b, c, d] if a != b && (a, b) == (c, d)));
    Tensor::rand(cpu, &[1], DType::F32).map(drop)
}
