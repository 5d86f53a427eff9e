//! All that follows from the kinds and dtypes of a call's arguments, worked out once.

use std::sync::OnceLock;

use opdock_base::program::{Expr, Graph, Store, Traced};
use opdock_base::promote::{Priority, can_cast, result_type};
use opdock_base::{ensure, invalid};
use opdock_plugin::program::InputKind;
use opdock_plugin::{DType, Type};
use smallvec::SmallVec;

use super::entry::{Facts, MAX_SLOTS};
use super::{Entry, Role, Term, Typing};
use crate::{Result, Scalar};

/// A byte for being in place, and one for each argument.
type Key = u64;

const _: () = assert!(MAX_SLOTS < 8, "a key has a byte for each slot");

/// The signatures that one operator has been called with, in lists that only grow, so that finding
/// one takes no lock. They last as long as the operator, and its dtypes allow only so many.
#[derive(Default)]
pub(super) struct Signatures([OnceLock<&'static Listed>; 8]);

struct Listed {
    signature: Signature,
    next: OnceLock<&'static Listed>,
}

pub(in crate::ops) struct Signature {
    key: Key,
    /// In which the operands meet.
    pub(in crate::ops) dtype: DType,
    /// Of the result, before any conversion to that of a tensor written in place.
    pub(in crate::ops) result: DType,
    pub(in crate::ops) program: Traced,
    /// The argument that each input of the program is.
    pub(super) inputs: SmallVec<[usize; 4]>,
    pub(super) scalars: SmallVec<[ScalarSource; 2]>,
}

/// How an argument becomes a scalar of the program.
#[derive(Clone, Copy)]
pub(super) struct ScalarSource {
    pub(super) slot: usize,
    /// It is converted to this first.
    pub(super) dtype: DType,
}

impl Signature {
    #[inline]
    pub(in crate::ops) fn of(
        entry: &Entry,
        terms: &[Term<'_>],
        in_place: bool,
    ) -> Result<&'static Self> {
        let mut key = u64::from(in_place);
        for (slot, term) in terms.iter().enumerate() {
            key |= u64::from(term_code(entry, slot, *term)?) << (8 * (slot + 1));
        }
        // The top bits of a product with an odd number depend on all of the key.
        let mut link =
            &entry.signatures.0[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61) as usize];
        loop {
            let listed = match link.get() {
                Some(&listed) => listed,
                None => Self::list(link, Self::trace(entry, terms, in_place, key)?),
            };
            if listed.signature.key == key {
                return Ok(&listed.signature);
            }
            link = &listed.next;
        }
    }

    /// Ends a list with `signature`, unless another thread has just done so with its own.
    #[cold]
    fn list(link: &OnceLock<&'static Listed>, signature: Self) -> &'static Listed {
        link.get_or_init(|| Box::leak(Box::new(Listed { signature, next: OnceLock::new() })))
    }

    #[cold]
    fn trace(entry: &Entry, terms: &[Term<'_>], in_place: bool, key: Key) -> Result<Self> {
        let terms: Vec<Term<'_>> =
            (0..entry.roles.len()).map(|slot| entry.term(terms, slot)).collect();
        let dtype = meeting_dtype(entry, &terms)?;
        let result = if entry.typing == Typing::Predicate { DType::Bool } else { dtype };
        let stored = match terms[0] {
            Term::Tensor(target) if in_place => target.dtype(),
            _ => result,
        };
        ensure!(
            can_cast(result, stored),
            "the result is {result}, and cannot be written to self, which is {stored}"
        );

        let graph = Graph::with_fixed_literals();
        let mut facts = Facts { mode: "", given: 0 };
        let (mut input_slots, mut scalars, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (slot, (&term, &role)) in terms.iter().zip(&entry.roles).enumerate() {
            facts.given |= u32::from(!matches!(term, Term::Absent)) << slot;
            let single = !matches!(term, Term::Tensor(tensor) if tensor.rank() > 0);
            let precise = match role {
                Role::Parameter => entry.typing != Typing::LikeSelf,
                _ => single && entry.unrounded >> slot & 1 == 1,
            };
            let own = match role {
                Role::Mask | Role::Flag => DType::Bool,
                _ if precise && dtype.is_float() => dtype.loads_as().dtype(),
                _ => dtype,
            };
            let value: Expr<'_> = match term {
                Term::Tensor(tensor) => {
                    ensure!(
                        role != Role::Mask || tensor.dtype() == DType::Bool,
                        "{} must be bool, not {}",
                        entry.name(slot),
                        tensor.dtype()
                    );
                    input_slots.push(slot);
                    let loaded = graph.input(InputKind::Tensor, tensor.dtype());
                    if tensor.dtype() == own { loaded } else { loaded.round_to(own) }
                }
                Term::Number(number)
                    if role == Role::Flag
                        || constant_index(entry, slot, number).is_some()
                        || slot >= supplied(key) =>
                {
                    graph.constant(entry.convert(slot, number, own), own.loads_as())
                }
                Term::Number(number) => {
                    scalars.push(ScalarSource { slot, dtype: own });
                    graph.scalar(number, own.loads_as())
                }
                Term::Text(text) => {
                    facts.mode = entry.modes.iter().find(|mode| **mode == text).unwrap_or(&"");
                    graph.constant(false.into(), Type::Bool)
                }
                Term::Absent => graph.constant(false.into(), Type::Bool),
            };
            values.push(value);
        }
        let value = crate::custom::caught(|| Ok((entry.expression)(&values, facts)))?;
        let compiled = graph.finish(&[Store::new(value.round_to(result), stored)])?;
        Ok(Self {
            key,
            dtype,
            result,
            inputs: compiled.inputs.iter().map(|&input| input_slots[input]).collect(),
            scalars: compiled.scalar_sources.iter().map(|&scalar| scalars[scalar]).collect(),
            program: compiled.program,
        })
    }
}

/// How many arguments the caller gave; the rest are defaults. No given one has the code 0.
fn supplied(key: Key) -> usize {
    (key | 1).ilog2() as usize / 8
}

#[inline]
fn constant_index(entry: &Entry, slot: usize, number: Scalar) -> Option<usize> {
    entry.constants[slot].iter().position(|&constant| constant == number.to_f64())
}

/// One byte that tells apart any two arguments that need different programs.
#[inline]
fn term_code(entry: &Entry, slot: usize, term: Term<'_>) -> Result<u8> {
    Ok(match term {
        Term::Tensor(tensor) => 0x10 << u8::from(tensor.rank() > 0) | tensor.dtype().code() as u8,
        Term::Number(number) if entry.roles[slot] == Role::Flag => 2 | u8::from(number.to_bool()),
        Term::Number(number) => {
            let kind = match number {
                Scalar::Bool(_) => 0x80,
                Scalar::Int(_) => 0x90,
                _ => 0xa0,
            };
            kind | constant_index(entry, slot, number).map_or(0, |index| index as u8 + 1)
        }
        Term::Text(text) => {
            let mode = entry.modes.iter().position(|mode| *mode == text);
            0x40 | mode.ok_or_else(|| {
                invalid!("{} must be one of {:?}, not {text:?}", entry.name(slot), entry.modes)
            })? as u8
        }
        Term::Absent => 1,
    })
}

fn meeting_dtype(entry: &Entry, terms: &[Term<'_>]) -> Result<DType> {
    let operands = terms
        .iter()
        .zip(&entry.roles)
        .filter(|(_, role)| matches!(role, Role::Operand | Role::Template));
    let mut operands = operands.filter_map(|(term, _)| match *term {
        Term::Tensor(tensor) if tensor.rank() > 0 => Some((Priority::Dimensioned, tensor.dtype())),
        Term::Tensor(tensor) => Some((Priority::ZeroDimensional, tensor.dtype())),
        Term::Number(number) => Some((Priority::Number, number.default_dtype())),
        _ => None,
    });
    let dtype = match entry.typing {
        Typing::LikeSelf => operands.next().map(|(_, dtype)| dtype),
        Typing::Promoted | Typing::Predicate => result_type(operands),
        Typing::FloatWithoutMode if terms.iter().any(|term| matches!(term, Term::Text(_))) => {
            result_type(operands)
        }
        Typing::Float | Typing::FloatWithoutMode => {
            result_type(operands).map(|dtype| if dtype.is_float() { dtype } else { DType::F32 })
        }
    };
    let dtype = dtype.ok_or_else(|| invalid!("it has no operand"))?;
    entry.dtypes.check(dtype, "the operands")?;
    Ok(dtype)
}
