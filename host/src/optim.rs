//! An optimizer that keeps its own state. The fused operators are also there by name.

use opdock_base::ensure;

use crate::ops::call_on;
use crate::{DType, MemoryFormat, Result, Tensor, foreach};

/// AdamW over a list of parameters, with PyTorch's defaults. A step is two launches: one for the
/// step count, and `_fused_adamw_`.
pub struct AdamW {
    params: Vec<Tensor>,
    averages: Vec<Tensor>,
    squares: Vec<Tensor>,
    steps: i64,
    /// The number of the running step, once on each device, and that of each parameter's device.
    counts: Vec<Tensor>,
    count_of_each: Vec<Tensor>,
    learning_rate: f64,
    betas: (f64, f64),
    weight_decay: f64,
    epsilon: f64,
}

impl AdamW {
    /// An optimizer that updates these tensors in place.
    pub fn new(params: &[Tensor]) -> Result<Self> {
        ensure!(!params.is_empty(), "AdamW needs at least one parameter");
        let zeros = || {
            let like = |param: &Tensor| param.empty_like(param.dtype(), MemoryFormat::Preserve);
            let state = params.iter().map(like).collect::<Result<Vec<_>>>()?;
            // State that does not fit should fail here, and not leave an optimizer that cannot step.
            state.iter().try_for_each(Tensor::reserve)?;
            foreach::zero_(&state).map(|()| state)
        };
        let (mut counts, mut count_of_each) = (Vec::<Tensor>::new(), Vec::new());
        for device in params.iter().map(Tensor::device) {
            if !counts.iter().any(|count| count.device() == device) {
                counts.push(Tensor::empty(device, &[], DType::F32)?);
            }
            count_of_each.extend(counts.iter().find(|count| count.device() == device).cloned());
        }
        Ok(Self {
            params: params.to_vec(),
            averages: zeros()?,
            squares: zeros()?,
            steps: 0,
            counts,
            count_of_each,
            learning_rate: 1e-3,
            betas: (0.9, 0.999),
            weight_decay: 1e-2,
            epsilon: 1e-8,
        })
    }

    /// Sets the learning rate, which may change from step to step at no cost.
    pub fn learning_rate(&mut self, rate: f64) -> &mut Self {
        self.learning_rate = rate;
        self
    }

    /// Sets how slowly the averages of the gradient and of its square forget.
    pub fn betas(&mut self, beta1: f64, beta2: f64) -> &mut Self {
        self.betas = (beta1, beta2);
        self
    }

    /// Sets the decoupled weight decay.
    pub fn weight_decay(&mut self, decay: f64) -> &mut Self {
        self.weight_decay = decay;
        self
    }

    /// Sets what is added to the denominator.
    pub fn epsilon(&mut self, epsilon: f64) -> &mut Self {
        self.epsilon = epsilon;
        self
    }

    /// Takes one step, given a gradient for each parameter. A step that fails is not counted.
    pub fn step(&mut self, grads: &[Tensor]) -> Result<()> {
        self.counts.iter().try_for_each(|count| count.fill_(self.steps + 1))?;
        let () = call_on!(
            self.params[0].device(),
            "_fused_adamw_",
            &self.params[..],
            grads,
            &self.averages[..],
            &self.squares[..],
            Vec::<Tensor>::new(),
            &self.count_of_each[..],
            self.learning_rate,
            self.betas.0,
            self.betas.1,
            self.weight_decay,
            self.epsilon,
            false,
            false,
        )?;
        self.steps += 1;
        Ok(())
    }
}
