//! The identity of one call of vmap.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use opdock_base::ensure;

use super::Randomness;
use crate::{Result, Tensor, Value};

/// Orders the levels. One call of vmap may take tensors of several runtimes, and none owns it.
static OPENED: AtomicU64 = AtomicU64::new(0);

#[inline]
pub(crate) fn is_batched(values: &[Value]) -> bool {
    values.iter().flat_map(Value::tensors).any(Tensor::is_batched)
}

/// One batch axis, which several tensors may have.
#[derive(Clone)]
pub(crate) struct Level(Arc<Shared>);

struct Shared {
    /// An inner call's is greater.
    order: u64,
    size: i64,
    randomness: Randomness,
    returned: AtomicBool,
}

/// A level whose call of vmap is running, until this is dropped.
pub(super) struct Open(Level);

impl Level {
    /// `size` is not 0.
    pub(super) fn open(size: i64, randomness: Randomness) -> Open {
        let order = OPENED.fetch_add(1, Relaxed);
        Open(Self(Arc::new(Shared { order, size, randomness, returned: false.into() })))
    }

    pub(crate) fn size(&self) -> i64 {
        self.0.size
    }

    pub(crate) fn randomness(&self) -> Randomness {
        self.0.randomness
    }

    pub(crate) fn order(&self) -> u64 {
        self.0.order
    }
}

impl PartialEq for Level {
    fn eq(&self, other: &Self) -> bool {
        self.order() == other.order()
    }
}

impl Deref for Open {
    type Target = Level;

    fn deref(&self) -> &Level {
        &self.0
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.0.returned.store(true, Relaxed);
    }
}

/// The levels that any of these tensors has, outermost first.
pub(crate) fn levels<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Level>> {
    let mut found = Vec::new();
    for tensor in tensors {
        for level in tensor.levels() {
            ensure!(!level.0.returned.load(Relaxed), "{tensor:?} is from a vmap that has returned");
            if !found.contains(level) {
                found.push(level.clone());
            }
        }
    }
    found.sort_by_key(Level::order);
    Ok(found)
}
