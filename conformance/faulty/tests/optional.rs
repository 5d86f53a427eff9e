//! The host on the devices that have constraints, events and pinned memory.

use std::path::PathBuf;

use opdock::{DType, Device, PinnedBuffer, Runtime, RuntimeBuilder, Tensor, Value};
use opdock_conformance::{Level, Suite};
use opdock_faulty::{TILED, defects};

fn plugin() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libopdock_faulty.so")
}

fn strict(builder: RuntimeBuilder, name: &str) -> opdock::Result<Device> {
    let runtime = builder.build();
    runtime.set_strict(true);
    runtime.load(plugin()).and_then(|_| runtime.device(name))
}

/// A convolution, attention over its pixels, and a classifier, none of whose sizes is a tile's.
fn model(device: &Device) -> opdock::Result<Vec<f32>> {
    let weights = |shape: &[i64]| {
        let count: i64 = shape.iter().product();
        Tensor::arange(device, 0, count, 1, DType::F32)?.sin()?.mul(0.3)?.view(shape)
    };
    let call = |name, arguments: &[Value]| -> opdock::Result<Tensor> {
        Ok(device.call(name, arguments)?[0].as_tensor().unwrap().clone())
    };
    let operands = [weights(&[2, 3, 7, 7])?.into(), weights(&[10, 3, 3, 3])?.into(), Value::None];
    let options =
        [[1, 1].into(), [0, 0].into(), [1, 1].into(), false.into(), [0, 0].into(), 1.into()];
    let pixels = call("convolution", &[&operands[..], &options].concat())?.relu()?;
    let tokens = Value::from(pixels.reshape(&[2, 1, 10, 25])?.transpose(2, 3)?);
    let mixed = call("scaled_dot_product_attention", &[tokens.clone(), tokens.clone(), tokens])?;
    let logits = mixed.reshape(&[2, 250])?.linear(&weights(&[5, 250])?, Some(&weights(&[5])?))?;
    logits.to_vec()
}

#[test]
fn a_device_that_multiplies_only_tiles_runs_a_model_in_strict_mode() {
    let expected = model(&strict(Runtime::builder(), "reference").unwrap()).unwrap();
    let tiled = format!("faulty:{TILED}");
    for builder in [Runtime::builder(), Runtime::builder().option("faulty.tile", 7).unwrap()] {
        let device = strict(builder, &tiled).unwrap();
        let found = model(&device).unwrap();
        assert!(
            found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4),
            "{found:?} {expected:?}"
        );
        assert_eq!((found.len(), device.counters().declined), (10, 0));
    }
}

#[test]
fn the_suite_draws_whole_tiles_and_records_the_options() {
    let suite = Suite::plugin(plugin()).device(format!("faulty:{TILED}")).in_process().every(8);
    let suite = suite.option("faulty.tile", 24).unwrap().filter("^core::matmul/f32").unwrap();
    let report = suite.run().unwrap();
    let [claim] = &report.certificate().claims[..] else { panic!("{report}") };
    assert!(claim.holds() && claim.passed > 10 && claim.declined == 0, "{report}");
    assert_eq!(report.certificate().options["faulty.tile"], "24");
}

#[test]
fn a_certificate_switches_off_pinned_memory_that_failed_and_nothing_else() {
    let (index, _) = defects().find(|(_, it)| it.name.contains("a stream of its own")).unwrap();
    let (name, failures) = (format!("faulty:{index}"), tempfile::tempdir().unwrap());
    let report = Suite::plugin(plugin()).device(&name).failures(failures.path()).run().unwrap();
    let claims = report.certificate().claims.iter();
    let verdicts = Vec::from_iter(claims.map(|claim| (&*claim.kernel, claim.holds())));
    let expected =
        [("events", true), ("free_memory", true), ("memory", true), ("pinned_memory", false)];
    assert_eq!((&verdicts[..], report.certificate().level), (&expected[..], None::<Level>));

    let round_trip = |device: &Device| {
        let mut buffer = PinnedBuffer::new(device, 8).unwrap();
        let numbers = Tensor::from_slice(device, &[0x1234_5678_i32, 7], &[2]).unwrap();
        numbers.copy_to_pinned(&mut buffer, 0).unwrap();
        buffer.as_slice::<i32>().unwrap() == [0x1234_5678, 7]
    };
    assert!(!round_trip(&strict(Runtime::builder(), &name).unwrap()));
    let careful = Runtime::new().load_certified(plugin(), report.certificate()).unwrap();
    assert!(round_trip(&careful) && careful.free_memory().unwrap().is_some());
}
