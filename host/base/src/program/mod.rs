//! Writes programs: Rust expressions become a [`Graph`] of instructions, and that a [`Traced`].

mod expr;
mod graph;

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use opdock_plugin::program::{Opcode, Program};
use rustc_hash::FxBuildHasher;

pub use expr::{Expr, IntoExpr};
pub use graph::{Compiled, Graph, Store, identity};

/// Whether an instruction costs so little that computing it again beats storing its value.
pub fn is_cheap(opcode: Opcode) -> bool {
    !matches!(opcode, Opcode::Div | Opcode::Rem | Opcode::Pow | Opcode::Reduce)
        && opcode < Opcode::Sqrt
}

/// A shared program that is quick to hash and to compare, as a cache's key.
#[derive(Clone)]
pub struct Traced(Arc<(u64, Program)>);

impl From<Program> for Traced {
    fn from(program: Program) -> Self {
        Self(Arc::new((FxBuildHasher.hash_one(&program), program)))
    }
}

impl std::ops::Deref for Traced {
    type Target = Program;

    #[inline]
    fn deref(&self) -> &Program {
        &self.0.1
    }
}

impl PartialEq for Traced {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for Traced {}

impl Hash for Traced {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.0);
    }
}
