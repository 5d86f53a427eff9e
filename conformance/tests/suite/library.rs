//! A linked driver whose kernels each fail in another way.

use std::sync::Mutex;
use std::time::Duration;

use opdock_conformance::{Claim, Level, Replay, Report, Suite, certify};
use opdock_plugin::{
    DType, DeviceInfo, Driver, Error, Kernel, KernelCall, KernelInfo, Kernels, Options, Result,
    Table, driver_table,
};
use serde_json::{Value as Json, json};

const MEMORY_ONLY: Table = driver_table!("plain", Toy);
pub(crate) const FLAWED: Table = driver_table!("flawed", Toy: Kernels);
const MARKUP: &str = "<script>alert(1)</script>\u{1b}[2J";

struct Toy;

impl Driver for Toy {
    type Buffer = Mutex<Vec<u8>>;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new(MARKUP).max_allocation(1 << 20).dtypes(&[DType::F32, DType::I32])])
    }

    fn open(_: usize, _: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        Ok(Mutex::new(vec![0; bytes]))
    }

    fn upload(&self, buffer: &Self::Buffer, offset: usize, source: &[u8]) -> Result<()> {
        buffer.lock()?[offset..][..source.len()].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, buffer: &Self::Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        target.copy_from_slice(&buffer.lock()?[offset..][..target.len()]);
        Ok(())
    }
}

/// A kernel that applies a function of the element, its index and the variant.
fn unary(info: KernelInfo, function: fn(f32, usize, usize) -> Result<f32>) -> Kernel<Toy> {
    Kernel::new(info, move |toy: &Toy, call: &KernelCall<'_, Mutex<Vec<u8>>>| {
        let (input, output) = (call.arguments.tensor(0)?, call.outputs.tensor(0)?);
        for (index, (from, to)) in input.positions().zip(output.positions()).enumerate() {
            let mut bytes = [0; 4];
            toy.download(input.buffer, 4 * from, &mut bytes)?;
            let value = function(f32::from_ne_bytes(bytes), index, call.context.variant())?;
            toy.upload(output.buffer, 4 * to, &value.to_ne_bytes())?;
        }
        Ok(())
    })
}

impl Kernels for Toy {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        let info = |name| KernelInfo::new(name, &[DType::F32]).strided();
        let coarse = |x: f32, _, _| Ok(x.exp() * (1.0 + 50.0 * f32::EPSILON));
        vec![
            unary(info("neg").in_place(), |x, _, _| Ok(-x)),
            unary(info("abs"), |x, index, _| Ok(if index == 40 { x } else { x.abs() })),
            unary(info("exp"), coarse),
            unary(info("cosh").reduced_precision(), |x, _, _| {
                Ok((f64::from(x).cosh() * 1.001) as f32)
            }),
            unary(info("relu").variants(&["careful", "quick"]), |x, _, variant| {
                Ok(if x.is_nan() && variant == 0 { x } else { x.max(0.0) })
            }),
            unary(info("floor"), |_, _, _| std::process::abort()),
            unary(info("ceil"), |_, _, _| Err(Error::declined(MARKUP))),
            unary(info("trunc"), |_, _, _| {
                loop {
                    std::thread::park();
                }
            }),
            unary(KernelInfo::new("sqrt", &[DType::I32]), |x, _, _| Ok(x)),
            unary(info(MARKUP), |x, _, _| Ok(x)),
        ]
    }
}

/// Runs the claims that match, and gives the folder of its failures too.
fn run(filter: &str, options: fn(Suite) -> Suite) -> (Report, tempfile::TempDir) {
    // A child never returns from `run`, so it would leave a folder of its own behind.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let suite = Suite::linked(&FLAWED).filter(filter).unwrap().failures(folder.path()).jobs(1);
    (options(suite).run().unwrap(), folder)
}

fn claim<'a>(report: &'a Report, kernel: &str) -> &'a Claim {
    report.certificate().claims.iter().find(|claim| claim.kernel == kernel).unwrap()
}

fn fault<'a>(report: &'a Report, kernel: &str) -> &'a str {
    claim(report, kernel).fault.as_deref().unwrap()
}

#[test]
fn one_line_certifies_a_linked_driver() {
    assert_eq!(certify(&MEMORY_ONLY).certificate().level, Some(Level::Memory));
}

#[test]
fn a_wrong_element_is_shrunk_saved_and_replayed() {
    let (report, _folder) = run("^abs/", |suite| suite);
    let [failure] = report.failures() else { panic!("{report}") };
    assert_eq!((failure.kernel.as_str(), &failure.dtypes[..]), ("abs", &[DType::F32][..]));

    let saved: Json = serde_json::from_slice(&std::fs::read(&failure.file).unwrap()).unwrap();
    let shape = saved["args"]["self"]["shape"].as_array().unwrap();
    let elements: i64 = shape.iter().map(|extent| extent.as_i64().unwrap()).product();
    assert!((41..=64).contains(&elements), "{saved}");
    assert_eq!(saved["op"], json!("abs"));
    assert_ne!(saved["expected"]["storages"], saved["actual"]["storages"]);

    for suite in [Suite::linked(&FLAWED), Suite::linked(&FLAWED).in_process()] {
        assert_eq!(suite.replay(&failure.file).unwrap(), Replay::Failed(failure.message.clone()));
    }
}

#[test]
fn the_run_goes_on_after_a_crash() {
    let (report, _folder) = run("^(floor|neg)/", |suite| suite.every(4));
    assert!(fault(&report, "floor").contains("SIGABRT"), "{report}");
    assert!(claim(&report, "neg").holds(), "{report}");
}

#[test]
fn a_hang_is_a_failure() {
    let (report, _folder) = run("^trunc/", |suite| suite.timeout(Duration::from_secs(5)));
    assert!(fault(&report, "trunc").contains("hung"), "{report}");
    assert_eq!(claim(&report, "trunc").failed, 1);
}

#[test]
fn every_variant_is_tested() {
    let (report, _folder) = run("^relu/", Suite::fail_fast);
    assert!(fault(&report, "relu").starts_with("in variant quick"), "{report}");
    assert!(!report.certificate().whole);
}

#[test]
fn only_a_kernel_that_declares_reduced_precision_may_be_coarse() {
    let (report, _folder) = run("^(exp|cosh)/", |suite| suite.every(4));
    assert!(!claim(&report, "exp").holds(), "{report}");
    assert!(claim(&report, "cosh").holds(), "{report}");
    assert!(report.certificate().reduced_precision.is_some());
}

#[test]
fn a_claim_with_no_passed_case_fails() {
    let (report, _folder) = run("^(ceil|sqrt)/", |suite| suite.every(10));
    for (kernel, declined) in [("ceil", true), ("sqrt", false)] {
        let Claim { passed, failed, declined: count, .. } = *claim(&report, kernel);
        assert_eq!((passed, failed, count > 0), (0, 0, declined));
        assert!(!claim(&report, kernel).holds());
    }
    assert_eq!(report.certificate().untested, [MARKUP]);
}

#[test]
fn a_drivers_strings_stay_text() {
    let (report, _folder) = run("^ceil/", |suite| suite.every(50));
    for markup in [report.to_html(), report.to_junit()] {
        assert!(markup.contains("&lt;script&gt;") && !markup.contains("<script"), "{markup}");
    }
    assert!(!report.to_string().contains('\u{1b}') && !report.to_junit().contains('\u{1b}'));
}
