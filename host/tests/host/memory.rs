//! Allocation, the pool and transfers.

use opdock::{DType, Error, Runtime, Tensor, Value, f16};

use crate::support::{counting, device, devices, read, refused};

#[test]
fn an_impossible_size_is_an_error() {
    for device in devices() {
        let error = Tensor::empty(&device, &[1 << 55], DType::F32).unwrap_err();
        assert!(
            matches!(error, Error::OutOfMemory { requested, .. } if requested == 1 << 57),
            "{error}"
        );
        refused(Tensor::empty(&device, &[1 << 40, 1 << 40], DType::F32), &["overflows"]);
        refused(Tensor::from_slice(&device, &[1_u8, 2], &[3]), &["3 bytes, not 2"]);
    }
}

#[test]
fn buffers_are_reused_within_the_limit() {
    let cpu = Runtime::builder().pool_limit(8192).build().device("cpu").unwrap();
    (0..10).for_each(|_| drop(Tensor::empty(&cpu, &[1000], DType::F32).unwrap()));
    assert_eq!((cpu.counters().allocations, cpu.counters().bytes_pooled), (1, 4096));
    for length in (100..3000).step_by(100) {
        drop(Tensor::empty(&cpu, &[length], DType::F32).unwrap());
        assert!(cpu.counters().bytes_pooled <= 8192);
    }
    cpu.empty_pool();
    assert_eq!((cpu.counters().bytes_pooled, cpu.counters().bytes_in_use), (0, 0));
}

#[test]
fn a_tensor_moves_between_devices_with_its_order() {
    let (minimal, cpu) = (device("minimal"), device("cpu"));
    let moved = counting(&minimal, &[2, 3]).t().unwrap().to_device(&cpu).unwrap();
    assert_eq!((moved.strides(), read(&moved)), (&[1, 3][..], vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0]));

    let target = Tensor::zeros(&minimal, &[2, 2], DType::F16).unwrap();
    target.copy_(&moved.select(0, 1).unwrap()).unwrap();
    assert_eq!(target.to_vec::<f16>().unwrap(), [1.0, 4.0, 1.0, 4.0].map(f16::from_f32));
    refused(target.to_vec::<f32>(), &["f16", "f32"]);
}

#[test]
fn a_wide_gap_is_not_transferred() {
    let minimal = device("minimal");
    let ends = Tensor::empty(&minimal, &[1 << 24], DType::U8)
        .unwrap()
        .as_strided(&[2], &[(1 << 24) - 1], 0)
        .unwrap();
    ends.fill_(7).unwrap();
    assert_eq!(read(&ends.add(1).unwrap()), [8.0, 8.0]);
    assert!(minimal.counters().bytes_downloaded < 16);
}

#[test]
fn a_steady_loop_over_the_limit_evicts_only_the_oldest_buffers() {
    let cpu = Runtime::builder().pool_limit(64 << 10).build().device("cpu").unwrap();
    let bytes = |count| Tensor::empty(&cpu, &[count], DType::U8).unwrap();
    for round in 0..20 {
        drop([bytes(1024), bytes(2048), bytes(4096)]);
        // Each of these has a size of its own, and together they overflow the pool.
        drop(bytes((8 + round) << 10));
        assert!(cpu.counters().bytes_pooled >= 7 << 10);
    }
    assert!(cpu.counters().allocations <= 3 + 20);
}

#[test]
fn the_pool_counts_and_frees_what_the_host_route_keeps() {
    let minimal = device("minimal");
    let x = counting(&minimal, &[1 << 16]);
    x.neg_().unwrap();
    let counters = minimal.counters();
    assert_eq!((counters.bytes_in_use, counters.bytes_pooled), (1 << 18, 1 << 18));
    minimal.empty_pool();
    assert_eq!(minimal.counters().bytes_pooled, 0);
}

#[test]
fn the_host_route_moves_only_the_rows_that_an_index_names() {
    let minimal = device("minimal");
    let (table, row) = (counting(&minimal, &[1 << 14, 256]), counting(&minimal, &[1, 256]));
    let index = || Tensor::from_slice(&minimal, &[9000_i64], &[1]).unwrap();
    let calls: [(&str, Vec<Value>); 6] = [
        ("embedding", vec![(&table).into(), index().into()]),
        ("index_select", vec![(&table).into(), 0.into(), index().into()]),
        ("index.Tensor", vec![(&table).into(), [index()].into()]),
        ("gather", vec![(&table).into(), 0.into(), index().expand(&[1, 256]).unwrap().into()]),
        ("index_add_", vec![(&table).into(), 0.into(), index().into(), (&row).into()]),
        ("index_put_", vec![(&table).into(), [index()].into(), (&row).into(), true.into()]),
    ];
    let moved = || minimal.counters().bytes_downloaded + minimal.counters().bytes_uploaded;
    for (name, arguments) in calls {
        let before = moved();
        let results = minimal.call(name, &arguments).unwrap();
        assert!(moved() - before < 32 << 10, "{name} moved {} bytes", moved() - before);
        if !name.ends_with('_') {
            assert_eq!(read(results[0].as_tensor().unwrap())[1], 9000.0 * 256.0 + 1.0, "{name}");
        }
    }
    let around = read(&table.narrow(0, 8999, 3).unwrap().select(1, 1).unwrap());
    assert_eq!(around, [8999.0 * 256.0 + 1.0, 9000.0 * 256.0 + 3.0, 9001.0 * 256.0 + 1.0]);
}
