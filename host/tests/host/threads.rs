//! Several devices, from several threads.

use std::thread;

use opdock::{DType, Tensor};

use crate::support::{device, devices, read};

#[test]
fn no_update_is_lost() {
    const THREADS: i64 = 4;
    const ROUNDS: usize = 50;
    let tensors: Vec<Tensor> = devices()
        .iter()
        .map(|device| Tensor::zeros(device, &[3, THREADS], DType::F32).unwrap())
        .collect();
    thread::scope(|scope| {
        for column in 0..THREADS {
            let tensors = &tensors;
            // The columns interleave, so the host route writes back over the other threads' elements.
            scope.spawn(move || {
                for shared in (0..ROUNDS).flat_map(|_| tensors) {
                    shared.select(1, column).unwrap().add_(column).unwrap();
                }
            });
        }
    });
    for shared in &tensors {
        assert_eq!(read(shared), [0.0, 50.0, 100.0, 150.0].repeat(3), "{}", shared.device());
    }
}

#[test]
fn trips_that_update_the_same_elements_take_turns() {
    let total = Tensor::zeros(&device("minimal"), &[64], DType::F32).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..100).for_each(|_| total.add_(1).unwrap()));
        }
    });
    assert_eq!(read(&total), [400.0; 64]);
}
