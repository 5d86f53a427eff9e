//! Operators that an application defines at run time. They are routed, listed and profiled like any
//! other, and a driver may have a kernel for one.
//!
//! ```
//! use opdock::custom::CustomOp;
//! use opdock::{Runtime, Tensor};
//!
//! let runtime = Runtime::new();
//! let energy = |x: Tensor, scale: f64| x.mul(&x)?.sum(&[], false)?.mul(scale);
//! let energy = runtime.define(CustomOp::composite("lab::energy", energy).arguments(&["x", "scale"]))?;
//! assert_eq!(energy.schema(), "lab::energy(Tensor x, float scale) -> Tensor");
//!
//! let device = runtime.device("reference")?;
//! let x = Tensor::from_slice(&device, &[3.0_f32, 4.0], &[2])?;
//! let results = device.call("lab::energy", &[x.into(), 0.5.into()])?;
//! assert_eq!(results[0].as_tensor().unwrap().to_vec::<f32>()?, [12.5]);
//! # Ok::<(), opdock::Error>(())
//! ```

mod batched;
mod builder;
mod call;
mod catalog;
mod function;
mod opcheck;
pub(crate) mod schema;

pub(crate) use batched::call as batched;
pub use batched::{Batched, BatchedInput};
pub use builder::CustomOp;
pub(crate) use call::{admit, call, caught, route};
pub(crate) use catalog::Catalog;
pub use function::{Argument, Function, Results};
pub use opcheck::{Report, Verdict, opcheck};
pub(crate) use schema::{is_custom_name, parse};

use super::table::{bare_name, unknown};
use crate::{Device, Operator, Result};

impl Device {
    /// The operator with that name: a built-in one, one that its runtime has
    /// [defined](crate::Runtime::define), or one that a loaded plugin brings.
    pub fn operator(&self, name: &str) -> Result<&'static Operator> {
        self.find_operator(name).ok_or_else(|| unknown(name, self.operator_names()))
    }

    pub(super) fn find_operator(&self, name: &str) -> Option<&'static Operator> {
        match is_custom_name(name) {
            true => self.catalog().named(bare_name(name)),
            false => Operator::find(name),
        }
    }

    pub(super) fn operator_names(&self) -> impl Iterator<Item = &'static str> {
        self.operators().into_iter().map(Operator::name)
    }

    /// Every [`operator`](Self::operator): the built-in ones, then the others by name.
    pub fn operators(&self) -> Vec<&'static Operator> {
        Operator::all().chain(self.catalog().operators()).collect()
    }
}
