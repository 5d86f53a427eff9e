//! The named kernels of the base, which are right. All take any strides.

use opdock_plugin::DType::{self, *};
use opdock_plugin::program::Opcode::*;
use opdock_plugin::{Error, KernelInfo, Result};

use crate::attention::{self, Slip};
use crate::call::{Argument, Call};
use crate::group::Group;
use crate::view::View;
use crate::writer::Writer;
use crate::{rms_norm, rotary, softmax};

type Formula = fn(&Writer, &[u32]) -> u32;

/// How a kernel runs.
#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// As the CPU's kernel with that index, on copies unless it is strided.
    Cpu {
        index: usize,
        strided: bool,
    },
    /// With the CPU's `core::matmul`, which has that index. It rounds once.
    Addmm(usize),
    /// One of attention's passes.
    Attention(fn(&Call, Slip) -> Result<()>),
    Pointwise(Formula),
    /// In place, on each entry of its lists.
    Foreach(Formula),
    /// On the host, with every element downloaded.
    Scalar(fn(&Call)),
}

const FLOATS: &[DType] = &[F16, BF16, F32, F64];
const NUMBERS: &[DType] = &[I32, I64, F16, BF16, F32, F64];

const ADD: Formula = |w, x| w.apply(Add, &[x[0], w.apply(Mul, &[x[2], x[1]])]);
const ADDCDIV: Formula =
    |w, x| w.apply(Add, &[x[0], w.apply(Div, &[w.apply(Mul, &[x[3], x[1]]), x[2]])]);
const MUL: Formula = |w, x| w.apply(Mul, x);

fn floor_divide(w: &Writer, x: &[u32]) -> u32 {
    let (quotient, rest) = (w.apply(Div, x), w.apply(Rem, x));
    let signs_differ = w.with(Lt, w.apply(Xor, &[rest, x[1]]), 0.0);
    let rounded_up = w.apply(And, &[w.with(Ne, rest, 0.0), signs_differ]);
    w.select(rounded_up, w.with(Sub, quotient, 1.0), quotient)
}

pub(crate) fn all(cpu: Vec<KernelInfo>) -> Vec<(KernelInfo, Body)> {
    let pointwise = |name, dtypes, formula| {
        (KernelInfo::new(name, dtypes).in_place().immediates(), Body::Pointwise(formula))
    };
    let mut all = vec![
        pointwise("add", NUMBERS, ADD),
        pointwise("mul", NUMBERS, MUL),
        pointwise("addcdiv", &[F32, F64], ADDCDIV),
        pointwise("floor_divide", &[I32], floor_divide),
        pointwise("clamp_min", &[F32], |w, x| w.apply(Max, x)),
        pointwise("relu", &[F16, F32], |w, x| w.with(Max, x[0], 0.0)),
        pointwise("tanh", &[F32], |w, x| w.apply(Tanh, x)),
        pointwise("fill", &[Bool, I16, F32], |_, x| x[0]),
        (KernelInfo::new("_foreach_add_.List", FLOATS), Body::Foreach(ADD)),
        (KernelInfo::new("_foreach_mul_.ScalarList", &[F32]), Body::Foreach(MUL)),
        (KernelInfo::new("_softmax", &[F32]), Body::Scalar(softmax::run)),
        (KernelInfo::new("rms_norm", &[BF16]), Body::Scalar(rms_norm::forward)),
        (KernelInfo::new("_fused_rms_norm", &[F16, F32]), Body::Scalar(rms_norm::forward)),
        (KernelInfo::new("_fused_rms_norm_backward", &[F32]), Body::Scalar(rms_norm::backward)),
        (KernelInfo::new("rotary_embedding", &[BF16, F32]), Body::Scalar(rotary::run)),
        (KernelInfo::new("_attention", FLOATS), Body::Attention(attention::forward)),
        (KernelInfo::new("_attention_backward", FLOATS), Body::Attention(attention::backward)),
    ];
    for (index, info) in cpu.into_iter().enumerate() {
        if info.name == "core::matmul" {
            all.push((KernelInfo::new("addmm", &[BF16, F32]), Body::Addmm(index)));
        }
        let body = Body::Cpu { index, strided: info.strided };
        if info.name.starts_with("core::")
            || ["convolution", "convolution_backward", "topk"].contains(&&*info.name)
        {
            all.push((info, body));
        } else if info.name.starts_with("_weight_int") {
            all.push((KernelInfo::new(info.name, &[BF16]), body));
        } else if info.name == "w4a8_mm" {
            all.push((KernelInfo::new(info.name, &[F32]), body));
        }
    }
    all.into_iter().map(|(info, body)| (info.strided(), body)).collect()
}

impl Call {
    /// What it launches, if it is pointwise or on lists.
    pub(crate) fn groups(&self) -> Result<Vec<Group>> {
        match (self.body, &self.arguments[0]) {
            (Body::Pointwise(formula), _) => {
                Ok(vec![Group::pointwise(&self.arguments, &self.outputs[0], formula)])
            }
            (Body::Foreach(formula), Argument::List(list)) => {
                (0..list.len()).map(|index| self.entry(index, formula)).collect()
            }
            _ => Ok(Vec::new()),
        }
    }

    fn entry(&self, index: usize, formula: Formula) -> Result<Group> {
        let entry = self.arguments.iter().map(|argument| match argument {
            Argument::List(items) => items[index].clone(),
            Argument::Integers(items) => Argument::Integer(items[index]),
            shared => shared.clone(),
        });
        let entry: Vec<_> = entry.collect();
        let views: Vec<&View> = entry.iter().filter_map(Argument::view).collect();
        if views.iter().any(|view| view.dtype != views[0].dtype || !view.dtype.is_float()) {
            return Err(Error::declined("an entry is not of one floating dtype"));
        }
        Ok(Group::pointwise(&entry, views[0], formula))
    }

    pub(crate) fn run(&self) -> Result<()> {
        match self.body {
            Body::Cpu { index, strided: true } => {
                self[0].block.cpu.run_kernel(index, &self.arguments, &self.outputs)
            }
            Body::Cpu { index, strided: false } => {
                let mut staged = Self { body: Body::Cpu { index, strided: true }, ..self.clone() };
                staged.views_mut().for_each(|view| *view = view.staged());
                staged.run()?;
                self.outputs.iter().zip(&staged.outputs).for_each(|(to, from)| to.copy_from(from));
                Ok(())
            }
            Body::Attention(pass) => pass(self, Slip::None),
            Body::Addmm(matmul) => self.addmm(matmul),
            Body::Scalar(run) => {
                run(self);
                Ok(())
            }
            Body::Pointwise(_) | Body::Foreach(_) => self.groups()?.iter().try_for_each(Group::run),
        }
    }

    fn addmm(&self, matmul: usize) -> Result<()> {
        let batched = |view: &View| view.expanded(&[1, view.shape[0], view.shape[1]]);
        let (output, product) = (&self.outputs[0], self.outputs[0].like(F32));
        let factors = [1, 2].map(|index| Argument::Tensor(batched(&self[index])));
        output.block.cpu.run_kernel(matmul, &factors, &[batched(&product)])?;
        let [added, _, _, beta, alpha] = &self.arguments[..] else { panic!("addmm has five") };
        let terms = [Argument::Tensor(product), alpha.clone(), added.clone(), beta.clone()];
        // A term whose factor is 0 is left out, NaN and all.
        let sum = Group::pointwise(&terms, output, |w, x| match (alpha.real(), beta.real()) {
            (0.0, 0.0) => x[1],
            (0.0, _) => w.apply(Mul, &x[2..]),
            (_, 0.0) => w.apply(Mul, &x[..2]),
            _ => w.apply(Add, &[w.apply(Mul, &x[..2]), w.apply(Mul, &x[2..])]),
        });
        sum.run()
    }
}
