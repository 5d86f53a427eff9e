//! What is fused.

use std::sync::Barrier;

use opdock::{DType, Device, Result, Runtime, Tensor, foreach};

use crate::support::{counting, device, floats, read, refused, runtime};

/// Enough for a call on one tensor to wait.
const LARGE: i64 = 5000;

/// The launches of `work`, and the most bytes that it adds to those in use.
fn cost<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> (u64, usize) {
    let before = device.counters();
    assert_eq!(
        before.peak_bytes_in_use, before.bytes_in_use,
        "an earlier peak would hide this one"
    );
    let _results = work().unwrap();
    let after = device.counters();
    (after.launches - before.launches, after.peak_bytes_in_use - before.bytes_in_use)
}

/// The calls of PyTorch's AdamW, on parameters, gradients, averages and squares.
fn adamw([params, grads, averages, squares]: &[Vec<Tensor>; 4], rate: f64) -> Result<()> {
    foreach::mul_(params, 1.0 - rate * 0.01)?;
    foreach::lerp_(averages, grads, 0.1)?;
    foreach::mul_(squares, 0.999)?;
    foreach::addcmul_(squares, grads, grads, 0.001)?;
    let spreads = foreach::sqrt(squares)?;
    foreach::div_(&spreads, &vec![0.03; params.len()])?;
    foreach::add_(&spreads, 1e-8)?;
    foreach::addcdiv_(params, averages, &spreads, &vec![-rate; params.len()])
}

fn state(device: &Device) -> [Vec<Tensor>; 4] {
    [(); 4].map(|()| (1..40).map(|length| counting(device, &[length, 3])).collect())
}

#[test]
fn an_optimizers_chain_is_one_launch_without_temporaries() {
    for name in ["cpu", "core"] {
        let (fused, eager) = (device(name), runtime());
        eager.set_fusion(false);
        let eager = eager.device(name).unwrap();
        let (state, expected) = (state(&fused), state(&eager));
        assert_eq!(cost(&fused, || adamw(&state, 0.1)), (1, 0), "{name}");
        assert!(matches!(cost(&eager, || adamw(&expected, 0.1)), (8, 1..)), "{name}");
        for (got, expected) in state.iter().flatten().zip(expected.iter().flatten()) {
            assert!(crate::support::close(&read(got), &read(expected), 1e-5), "{name}");
        }
    }
}

#[test]
fn the_parts_of_flat_buffers_fuse_too() {
    let device = device("cpu");
    let parts = |flat: Tensor| (0..50).rev().map(|row| flat.select(0, row).unwrap()).collect();
    let state = [(); 4].map(|()| parts(counting(&device, &[50, 7])));
    assert_eq!(cost(&device, || adamw(&state, 0.1)), (1, 0));
}

#[test]
fn a_loop_compiles_once_and_its_profile_names_what_was_fused() {
    let runtime = Runtime::new();
    let device = runtime.device("cpu").unwrap();
    let state = state(&device);
    runtime.start_profile().unwrap();
    for step in 1..=5 {
        adamw(&state, 0.1 / f64::from(step)).unwrap();
        device.synchronize().unwrap();
    }
    let rows = runtime.stop_profile().unwrap().rows;
    let [row] = &rows.iter().filter(|row| row.launches > 0).collect::<Vec<_>>()[..] else {
        panic!("{rows:?}")
    };
    assert_eq!((row.launches, row.cold_calls), (5, 1));
    assert!(row.merged.iter().any(|name| name == "_foreach_sqrt") && row.merged.len() == 7);
}

#[test]
fn only_results_that_are_held_are_written() {
    let device = device("cpu");
    let x = counting(&device, &[LARGE]);
    assert_eq!(cost(&device, || x.exp()?.neg().map(drop)), (0, 0));
    let mut results = Vec::new();
    let (launches, bytes) = cost(&device, || {
        let kept = x.mul(2)?;
        results = vec![kept.add(1)?.sqrt()?.floor()?, kept];
        Ok(())
    });
    assert_eq!((launches, bytes / (4 * LARGE as usize)), (1, 2));
    assert_eq!([read(&results[0])[12], read(&results[1])[12]], [5.0, 24.0]);
}

#[test]
fn narrow_dtypes_round_after_each_operator() {
    let device = device("cpu");
    for (dtype, added, expected) in [(DType::F16, 2048, 0.0), (DType::BF16, 256, 0.0)] {
        let x = Tensor::ones(&device, &[LARGE], dtype).unwrap();
        assert_eq!(read(&x.add(added).unwrap().sub(added).unwrap())[0], expected, "{dtype}");
    }
    let x = Tensor::full(&device, &[LARGE], 200, DType::U8).unwrap();
    assert_eq!(read(&x.add(100).unwrap().div(2).unwrap())[0], 22.0);
}

#[test]
fn a_bad_call_is_refused_at_once_and_poisons_nothing() {
    let device = device("cpu");
    let x = counting(&device, &[LARGE]);
    x.add_(1).unwrap();
    refused(x.add_(&floats(&device, &[1.0, 2.0])), &["add_"]);
    x.mul_(2).unwrap();
    device.synchronize().unwrap();
    assert_eq!(read(&x)[..2], [2.0, 4.0]);
}

#[test]
fn groups_and_pending_work_beyond_their_limits_are_cut() {
    let device = device("cpu");
    let list: Vec<Tensor> = (0..700).map(|_| floats(&device, &[0.0; 1024])).collect();
    let (launches, _) = cost(&device, || (0..200).try_for_each(|_| foreach::add_(&list, 1)));
    assert!((4..10).contains(&launches), "{launches}");
    assert!(list.iter().all(|tensor| read(tensor) == [200.0; 1024]));
}

#[test]
fn threads_see_their_own_and_each_others_work() {
    let (device, barrier) = (device("cpu"), Barrier::new(3));
    let total = Tensor::zeros(&device, &[LARGE], DType::F32).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let own = Tensor::zeros(&device, &[LARGE], DType::F32).unwrap();
                for round in 1..=60 {
                    own.add_(1).unwrap();
                    total.add_(&own.mul(0).unwrap().add(1).unwrap()).unwrap();
                    if round % 7 == 0 {
                        assert_eq!(read(&own)[9], f64::from(round));
                    }
                }
                barrier.wait();
                assert_eq!(read(&total)[9], 180.0);
            });
        }
    });
}

#[test]
fn elementwise_work_fuses_into_the_columns_that_cat_fills() {
    let device = device("cpu");
    let x = counting(&device, &[LARGE, 1]);
    let mut joined = None;
    let (launches, _) = cost(&device, || {
        let doubled = [x.mul(2)?, x.mul(3)?, x.mul(4)?];
        Tensor::cat(&doubled, 1).map(|result| joined = Some(result))
    });
    assert_eq!((launches, &read(&joined.unwrap())[3..6]), (1, &[2.0, 3.0, 4.0][..]));
}
