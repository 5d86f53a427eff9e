//! Convolution and its gradients, on estimates, with one sum for each element.
//!
//! The host's definition splits some of those sums, by block, image or tap. That rounds less than
//! the order in which a kernel may add, so it would give too tight a bound.

use opdock_plugin::{Reduction, Result, Tensor};

use super::fold::Fold;
use super::kernels::{Call, elements, product, store};
use super::memory::Buffer;
use super::tally::Tally;
use super::{Estimate, Rules};

/// The three operands of a call, in the order of every array here. The output may be a gradient.
const INPUT: usize = 0;
const WEIGHT: usize = 1;
const OUTPUT: usize = 2;

struct Convolution<'a> {
    call: &'a Call<'a>,
    shapes: [&'a [i64]; 3],
    /// The index of the argument `stride`, which the other settings follow.
    settings: usize,
    rules: Rules,
}

pub(super) fn forward(call: &Call<'_>, rules: Rules) -> Result<()> {
    let (input, weight) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let (output, bias) = (call.outputs.tensor(0)?, call.arguments.optional_tensor(2)?);
    let shapes = [input.shape, weight.shape, output.shape];
    let convolution = Convolution { call, shapes, settings: 3, rules };
    convolution.product([(INPUT, &input), (WEIGHT, &weight)], bias, (OUTPUT, &output))
}

pub(super) fn backward(call: &Call<'_>, rules: Rules) -> Result<()> {
    let (grad, input) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let weight = call.arguments.tensor(2)?;
    let shapes = [input.shape, weight.shape, grad.shape];
    let convolution = Convolution { call, shapes, settings: 4, rules };
    for (wanted, other) in [(INPUT, (WEIGHT, &weight)), (WEIGHT, (INPUT, &input))] {
        if let Some(target) = call.outputs.optional_tensor(wanted)? {
            convolution.product([(OUTPUT, &grad), other], None, (wanted, &target))?;
        }
    }
    let Some(bias) = call.outputs.optional_tensor(2)? else { return Ok(()) };
    let mut sums = empty_sums(&bias, rules);
    for (at, value) in elements(&grad, rules).into_iter().enumerate() {
        sums[channel(grad.shape, at)].push(value);
    }
    store(&bias, sums.iter().map(Fold::result).collect(), rules)
}

/// Each has a first term of zero, as an accumulator has.
fn empty_sums(tensor: &Tensor<'_, Buffer>, rules: Rules) -> Vec<Fold> {
    let ty = tensor.dtype.loads_as();
    let sum = |_| {
        let mut sum = Fold::new(Reduction::Sum, ty, rules);
        sum.push(Estimate::exact(ty, 0));
        sum
    };
    (0..tensor.numel()).map(sum).collect()
}

/// The elements in one channel of one image, or in one filter of one channel.
fn plane(shape: &[i64]) -> usize {
    shape[2..].iter().product::<i64>() as usize
}

fn channel(shape: &[i64], at: usize) -> usize {
    at / plane(shape) % shape[1] as usize
}

impl Convolution<'_> {
    /// Writes one operand from the other two.
    fn product(
        &self,
        factors: [(usize, &Tensor<'_, Buffer>); 2],
        bias: Option<Tensor<'_, Buffer>>,
        (wanted, target): (usize, &Tensor<'_, Buffer>),
    ) -> Result<()> {
        let (rules, ty) = (self.rules, target.dtype.loads_as());
        let [(first, a), (second, b)] = factors.map(|(role, it)| (role, elements(it, rules)));
        let [_, weight, output] = self.shapes.map(|shape| shape.iter().product::<i64>() as usize);
        let terms = output * weight / self.shapes[OUTPUT][1] as usize;
        let mut sums = if let Some([x, y]) = Tally::of([&a, &b], ty, terms) {
            let mut sums = vec![Tally::default(); target.numel()];
            self.visit(|at| sums[at[wanted]].add_product(x[at[first]], y[at[second]]))?;
            let quanta = [x, y].map(|factors| Tally::quantum(factors.iter()));
            sums.into_iter().map(|sum| sum.fold(quanta, ty, rules)).collect()
        } else {
            let mut sums = empty_sums(target, rules);
            self.visit(|at| {
                sums[at[wanted]].push(product(a[at[first]], b[at[second]], ty, rules))
            })?;
            sums
        };
        if let Some(bias) = bias.map(|bias| elements(&bias, rules)) {
            sums.iter_mut()
                .enumerate()
                .for_each(|(at, sum)| sum.push(bias[channel(target.shape, at)]));
        }
        // A kernel may pad either kind of image with zeros, and multiply those or not.
        let meet_padding = b.iter().chain(if wanted == WEIGHT { &a[..] } else { &[] });
        let is_free = ty.is_float()
            && meet_padding.into_iter().any(|it| it.allowed.has_nan() || it.allowed.has_infinity());
        let results = sums.iter().map(Fold::result);
        store(
            target,
            results.map(|it| if is_free { it.unconstrained() } else { it }).collect(),
            rules,
        )
    }

    /// Calls `each` with the row-major places of every input, weight and output that meet.
    fn visit(&self, mut each: impl FnMut([usize; 3])) -> Result<()> {
        let setting = |after: usize| self.call.arguments.integers(self.settings + after);
        let (stride, padding, dilation) = (setting(0)?, setting(1)?, setting(2)?);
        let groups = self.call.arguments.integer(self.settings + 5)? as usize;
        // A transposed convolution's window slides over its output.
        let transposed = self.call.arguments.flag(self.settings + 3)?;
        let roles = if transposed { [OUTPUT, WEIGHT, INPUT] } else { [INPUT, WEIGHT, OUTPUT] };
        let shapes @ [images, weight, windows] = roles.map(|role| self.shapes[role]);

        let mut meetings = vec![[0; 3]];
        for axis in 0..weight.len() - 2 {
            let [stride, padding, dilation] =
                [stride, padding, dilation].map(|it| it[axis % it.len()]);
            let extents @ [inputs, taps, outputs] = shapes.map(|shape| shape[2 + axis]);
            let pairs = (0..outputs).flat_map(|output| (0..taps).map(move |tap| (output, tap)));
            let own = pairs
                .map(|(output, tap)| [output * stride + tap * dilation - padding, tap, output]);
            let own: Vec<_> = own.filter(|[input, ..]| (0..inputs).contains(input)).collect();
            let joined = |outer: [i64; 3]| {
                own.iter().map(move |inner| [0, 1, 2].map(|it| outer[it] * extents[it] + inner[it]))
            };
            meetings = meetings.into_iter().flat_map(joined).collect();
        }

        let [channels, depth, filters] = [images, weight, windows].map(|shape| shape[1] as usize);
        for output in 0..windows[0] as usize * filters {
            let (image, filter) = (output / filters, output % filters);
            for channel in 0..depth {
                let input = image * channels + filter / (filters / groups) * depth + channel;
                let planes = [input, filter * depth + channel, output];
                let starts = [0, 1, 2].map(|it| planes[it] * plane(shapes[it]));
                meetings.iter().for_each(|at| each(roles.map(|it| starts[it] + at[it] as usize)));
            }
        }
        Ok(())
    }
}
