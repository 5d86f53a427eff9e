//! How many kernels an optimizer enqueues and compiles, by the driver's log.

use std::process::Command;
use std::sync::Mutex;

use opdock::optim::AdamW;
use opdock::{DType, Runtime, Tensor, foreach};

const CACHE_VARIABLE: &str = "OPDOCK_TEST_CACHE";

struct Lines(Mutex<Vec<String>>);

static LOG: Lines = Lines(Mutex::new(Vec::new()));

impl log::Log for Lines {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn logged(verb: &str) -> usize {
    LOG.0.lock().unwrap().iter().filter(|line| line.starts_with(verb)).count()
}

fn train(cache: &str) {
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let runtime = Runtime::builder().cache_folder(cache).build();
    runtime.set_strict(true);
    runtime.register(&opdock_opencl::DRIVER).unwrap();
    let device = runtime.device("opencl").unwrap();
    let ones = || (0..1000).map(|_| Tensor::from_slice(&device, &[1.0_f32; 256], &[256]).unwrap());
    let (params, grads): (Vec<_>, Vec<_>) = ones().zip(ones()).unzip();
    let mut optimizer = AdamW::new(&params).unwrap();
    device.synchronize().unwrap();

    for _ in 0..8 {
        let before = logged("enqueued");
        optimizer.learning_rate(0.0625).weight_decay(0.0).step(&grads).unwrap();
        device.synchronize().unwrap();
        // One for the step counts, and one for the step.
        assert_eq!(logged("enqueued") - before, 2);
    }
    // Under a constant gradient, each step moves by the learning rate.
    for param in &params {
        assert!(param.to_vec::<f32>().unwrap().iter().all(|value| (value - 0.5).abs() < 1e-5));
    }
    println!("compiled {}, loaded {}.", logged("compiled"), logged("loaded"));

    let [averages, squares] = [(); 2].map(|()| ones().collect::<Vec<_>>());
    let counts: Vec<_> =
        params.iter().map(|_| Tensor::zeros(&device, &[], DType::F32).unwrap()).collect();
    device.synchronize().unwrap();
    let before = logged("enqueued");
    adamw_chain([&params, &grads, &averages, &squares, &counts]).unwrap();
    device.synchronize().unwrap();
    assert_eq!(logged("enqueued") - before, 2);
    assert_eq!(params[999].to_vec::<f32>().unwrap().first().map(|last| last.round()), Some(-1.0));
}

/// The nine calls of PyTorch's AdamW, with numbers that take 0.5 to -1.
fn adamw_chain([params, grads, averages, squares, counts]: [&[Tensor]; 5]) -> opdock::Result<()> {
    foreach::add_(counts, 1)?;
    foreach::mul_(params, 4)?;
    foreach::lerp_(averages, grads, 0.1)?;
    foreach::mul_(squares, 3)?;
    foreach::addcmul_(squares, grads, grads, 6)?;
    let spreads = foreach::sqrt(squares)?;
    foreach::div_(&spreads, 3)?;
    foreach::add_(&spreads, 2)?;
    foreach::addcdiv_(params, averages, &spreads, -9)
}

#[test]
#[ignore = "needs OpenCL"]
fn adamw_takes_two_launches_and_a_second_process_compiles_nothing() {
    if let Ok(cache) = std::env::var(CACHE_VARIABLE) {
        return train(&cache);
    }
    let cache = tempfile::tempdir().unwrap();
    for (expected, unexpected) in [("loaded 0.", "compiled 0,"), ("compiled 0,", "loaded 0.")] {
        let mut process = Command::new(std::env::current_exe().unwrap());
        process.args(["--ignored", "--nocapture"]).env(CACHE_VARIABLE, cache.path());
        let output = process.output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert!(printed.contains(expected) && !printed.contains(unexpected), "{printed}");
    }
}
