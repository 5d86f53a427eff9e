//! A named kernel, and one call of it.

use crate::{Context, Driver, KernelInfo, List, Result, Tensor};

type Run<D> = dyn Fn(&D, &KernelCall<'_, <D as Driver>::Buffer>) -> Result<()> + Send + Sync;

/// What a kernel of driver `D` claims, and the function that runs it.
pub struct Kernel<D: Driver> {
    pub(crate) info: KernelInfo,
    pub(crate) run: Box<Run<D>>,
}

impl<D: Driver> Kernel<D> {
    /// A kernel that is called only as `info` allows.
    pub fn new(
        info: KernelInfo,
        run: impl Fn(&D, &KernelCall<'_, D::Buffer>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { info, run: Box::new(run) }
    }

    /// What it claims.
    pub fn info(&self) -> &KernelInfo {
        &self.info
    }

    /// Runs it, for a driver that wraps another. A call outside its constraints is declined, since
    /// a host of ABI 1.0 does not know them.
    pub fn run(&self, driver: &D, call: &KernelCall<'_, D::Buffer>) -> Result<()> {
        self.info
            .constraints
            .iter()
            .try_for_each(|constraint| constraint.check(&call.arguments))?;
        (self.run)(driver, call)
    }
}

/// One call of a kernel: see [`OpdockKernelOperands`](crate::abi::OpdockKernelOperands).
#[non_exhaustive]
pub struct KernelCall<'a, B> {
    /// In the schema's order.
    pub arguments: List<'a, B>,
    /// The tensors to write.
    pub outputs: List<'a, B>,
    /// The submission, the variant and scratch memory.
    pub context: Context<'a, B>,
}

impl<'a, B> KernelCall<'a, B> {
    /// Allocates an output that arrived absent because its size depends on the data. It is
    /// contiguous, and `None` if it has no elements.
    pub fn allocate_output(&self, index: usize, shape: &[i64]) -> Result<Option<Tensor<'a, B>>> {
        self.context.output(index, shape)
    }
}
