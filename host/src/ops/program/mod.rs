//! Elementwise programs from ordinary Rust expressions.
//!
//! However long the expression, it is one launch that reads each input once.
//!
//! ```
//! use opdock::program::Builder;
//! use opdock::{DType, Runtime, Tensor};
//!
//! let device = Runtime::new().device("reference")?;
//! let points = Tensor::from_slice(&device, &[-2.0_f32, 0.0, 3.0], &[3])?;
//!
//! let program = Builder::new(&device);
//! let x = program.load(&points);
//! let leaky_square = x.gt(0).select(x * x, x * 0.5);
//! assert_eq!(program.map(leaky_square, DType::F32)?.to_vec::<f32>()?, [-1.0, 0.0, 9.0]);
//! # Ok::<(), opdock::Error>(())
//! ```
//!
//! With [`Expr::over_row`], an expression can use a reduction of its own values: see
//! [`Builder::map_rows`].

mod batched;
mod builder;
mod rows;

pub use builder::Builder;
pub(crate) use opdock_base::program::{Compiled, Graph, Store, identity};
pub use opdock_base::program::{Expr, IntoExpr};
pub use opdock_plugin::{Reduction, Type};
