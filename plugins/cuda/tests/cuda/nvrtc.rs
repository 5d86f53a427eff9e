//! Every family of kernels, in each dtype and variant, through NVIDIA's own compiler. The double
//! checks that each image is for its GPU and has the entry, and launches nothing. So no tensor is
//! ever read, and the vast ones that call for 64-bit indices cost nothing.

use opdock::internal::testing::{self, Group, Operand};
use opdock::{DType, Device, Result, Runtime, Tensor, Value};
use opdock_plugin::Reduction;
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};

use crate::machine::{DOUBLE, Library, Machine, calls};
use crate::runtime;

const GPUS: &str = "80 90";
const VAST: i64 = 1 << 31;
const WIDE: [DType; 4] = [DType::I32, DType::I64, DType::F32, DType::F64];

/// One variant of a kernel, on one GPU.
struct Subject<'a> {
    device: &'a Device,
    kernel: &'a str,
    dtypes: &'a [DType],
}

/// Does `work` for each variant on each GPU, each of which must then have `least` modules.
fn compile(gpus: &'static str, kernel: &str, least: usize, work: impl Fn(&Subject<'_>)) {
    // If NVRTC 13 finds `libcuda.so.1`, it calls private functions that the double lacks.
    let cuda = Library::Double("so");
    Machine { cuda, nvrtc: Library::Real, cublas: Library::Missing, gpus, ..DOUBLE }.run(|| {
        let runtime = runtime(Runtime::builder());
        for index in 0..gpus.split(' ').count() {
            let device = &runtime.device(&format!("cuda:{index}")).unwrap();
            let (variants, dtypes) = match device.kernels().find(|info| info.name == kernel) {
                Some(info) => (&info.variants, &info.dtypes),
                None => (&device.programs().unwrap().variants, &device.info().dtypes),
            };
            let before = calls(c"cuModuleGetFunction");
            for variant in 0..variants.len() {
                testing::choose_variant(device, kernel, variant);
                work(&Subject { device, kernel, dtypes });
            }
            let (modules, info) = (calls(c"cuModuleGetFunction") - before, device.info());
            eprintln!("{modules} for {kernel} on {} ({})", info.description, info.runtime_version);
            assert!(modules >= least, "only {modules} modules");
        }
    });
}

impl Subject<'_> {
    fn blank(&self, shape: &[i64], dtype: DType) -> Tensor {
        Tensor::empty(self.device, shape, dtype).unwrap()
    }

    /// `[1, 2, 2]` in each of `dtypes`, and once more in f32 with its rows far apart.
    fn squares(&self, dtypes: &[DType]) -> Vec<Tensor> {
        let far = self.blank(&[VAST + 2], DType::F32).as_strided(&[1, 2, 2], &[0, VAST, 1], 0);
        dtypes.iter().map(|&dtype| self.blank(&[1, 2, 2], dtype)).chain([far.unwrap()]).collect()
    }

    fn run(&self, first: &Tensor, rest: &[Value]) -> Result<()> {
        self.device.call(self.kernel, &[&[first.clone().into()], rest].concat()).map(drop)
    }

    /// Runs a program that reads every kind of input, and has an output for each of `reductions`.
    fn launch(&self, tensor: &Tensor, reductions: &[Option<Reduction>]) {
        let (dtype, ty, shape) = (tensor.dtype(), tensor.dtype().loads_as(), tensor.shape());
        let inputs = vec![
            Input::new(InputKind::Uniform, DType::Bool),
            Input::new(InputKind::Position, DType::I64),
            Input::new(InputKind::Tensor, dtype),
        ];
        let read =
            |n: usize| Instruction::new(Opcode::Input, inputs[n].dtype.loads_as(), &[], n as u64);
        let instructions = vec![
            read(0),
            Instruction::new(Opcode::Scalar, ty, &[], 0),
            read(1),
            read(2),
            Instruction::new(Opcode::Cast, ty, &[2], 0),
            Instruction::new(Opcode::Select, ty, &[0, 1, 4], 0),
            Instruction::new(
                if dtype == DType::Bool { Opcode::Or } else { Opcode::Mul },
                ty,
                &[3, 5],
                0,
            ),
        ];
        let outputs = reductions.iter().map(|&how| Output::new(6, dtype, how)).collect();
        let program = Program::new(instructions, inputs, outputs, 1).unwrap();

        let (stored, reduced) =
            if program.reduces() { (&[][..], (1 << shape.len()) - 1) } else { (shape, 0) };
        let [flag, input] = [&self.blank(&[], DType::Bool), tensor].map(testing::view);
        let outputs = reductions.iter().map(|_| testing::view(&self.blank(stored, dtype)));
        let outputs: Vec<_> = outputs.collect();
        let inputs = [(&flag).into(), Operand::position(input.layout()), (&input).into()];
        let operands = inputs.into_iter().chain(outputs.iter().map(Into::into)).collect();
        let group = Group { shape, reduced, operands, scalars: vec![0].into() };
        testing::launch(self.device, &program, &[group]).unwrap();
    }
}

fn code(reduction: &Reduction) -> Value {
    i64::from(reduction.code()).into()
}

#[test]
#[ignore = "needs NVRTC"]
fn matmul() {
    compile(GPUS, "core::matmul", 3 * 7, |subject| {
        for square in subject.squares(subject.dtypes) {
            subject.run(&square, &[square.clone().into()]).unwrap();
            let columns = square.transpose(1, 2).unwrap();
            subject.run(&square.narrow(1, 0, 1).unwrap(), &[columns.into()]).unwrap();
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn attention() {
    compile("90", "_attention_backward", 3 * 4, |subject| {
        for &dtype in subject.dtypes {
            let heads = subject.blank(&[1, 1, 2, 2], dtype);
            let [query, key, value] = [(); 3].map(|()| Value::from(&heads));
            let options = [Value::None, 0.0.into(), true.into(), 1.0.into(), 0.into(), 0.into()];
            let mut all = Vec::from_iter([query, key, value].into_iter().chain(options));
            all.extend(subject.device.call("_attention", &all).unwrap());
            all.extend([heads.into(), [true, true, true, false].into()]);
            subject.device.call(subject.kernel, &all).unwrap();
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn gather_also_as_ptx_for_a_gpu_of_the_future() {
    compile("80 90 990", "core::gather", 2 * 5, |subject| {
        for source in subject.squares(subject.dtypes) {
            subject.run(&source, &[subject.blank(&[1, 2, 2], DType::I64).into()]).unwrap();
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn scatter() {
    compile(GPUS, "core::scatter", 2 * 25, |subject| {
        for target in subject.squares(subject.dtypes) {
            let reductions = Reduction::ALL.iter().filter(|_| WIDE.contains(&target.dtype()));
            for how in reductions.map(code).chain([0.into()]) {
                let blank = |dtype| subject.blank(&[1, 2, 2], dtype).into();
                subject.run(&target, &[blank(DType::I64), blank(target.dtype()), how]).unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn scan() {
    compile(GPUS, "core::scan", 2 * 20, |subject| {
        let lines = subject.dtypes.iter().map(|&dtype| (dtype, 2));
        for (dtype, length) in lines.chain([(DType::F32, VAST)]) {
            for how in Reduction::ALL.iter().map(code) {
                subject.run(&subject.blank(&[1, length, 1], dtype), &[how]).unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn sort() {
    compile(GPUS, "core::sort", 2 * 14, |subject| {
        let rows = subject.dtypes.iter().flat_map(|&dtype| [(dtype, 2), (dtype, 50_000)]);
        for (dtype, length) in rows.chain([(DType::F32, VAST)]) {
            subject.run(&subject.blank(&[1, length], dtype), &[false.into()]).unwrap();
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nms() {
    compile(GPUS, "nms", 5, |subject| {
        for &dtype in subject.dtypes {
            let rest = [subject.blank(&[3], dtype).into(), 0.5.into()];
            // It gets as far as reading a count that no kernel has written.
            let error = subject.run(&subject.blank(&[3, 4], dtype), &rest).unwrap_err();
            assert!(error.to_string().contains("of 3 boxes"), "{error}");
        }
    });
}

/// The interpreter holds every instruction in every type, so these need only vary the frame: packs
/// of each dtype, single elements, and far strides.
#[test]
#[ignore = "needs NVRTC"]
fn programs() {
    compile(GPUS, "program", 1 + 2 * 23, |subject| {
        subject.blank(&[40, 40], DType::F16).transpose(0, 1).unwrap().contiguous().unwrap();
        let packed = subject.dtypes.iter().map(|&dtype| subject.blank(&[4096], dtype));
        for tensor in packed.chain(subject.squares(&[DType::F16])) {
            subject.launch(&tensor, &[None]);
            if tensor.dtype().is_float() {
                tensor.softmax(-1).unwrap();
            }
            if tensor.dtype() != DType::Bool {
                subject
                    .launch(&tensor, &Reduction::ALL.iter().copied().map(Some).collect::<Vec<_>>());
            }
        }
    });
}
