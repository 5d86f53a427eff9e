//! Pointwise operators under vmap. The call is validated and typed as one example's, since a batch
//! of 0-dimensional tensors promotes as they do. Its program then runs over the whole batch.

use opdock_base::layout::Overlap;

use super::{Checked, Entry, Term};
use crate::ops::{router, vmap};
use crate::{Result, Tensor};

/// A valid call, with its batch axes as leading dimensions.
pub(in crate::ops) struct Revealed {
    pub(in crate::ops) checked: Checked,
    /// For each term that is a tensor.
    pub(in crate::ops) operands: Vec<Option<Tensor>>,
    pub(in crate::ops) output: Tensor,
    /// The output as the caller sees it.
    pub(in crate::ops) result: Tensor,
}

#[inline]
pub(super) fn is_batched(terms: &[Term<'_>]) -> bool {
    terms.iter().filter_map(|term| term.tensor()).any(Tensor::is_batched)
}

#[cold]
pub(super) fn apply(entry: &Entry, terms: &[Term<'_>], in_place: bool) -> Result<Tensor> {
    let Revealed { checked, operands, output, result } = Revealed::new(entry, terms, in_place)?;
    let terms = terms.iter().zip(&operands);
    let terms: Vec<_> =
        terms.map(|(&term, tensor)| tensor.as_ref().map_or(term, Term::Tensor)).collect();
    router::guard_writes([&output].into_iter(), || checked.run(entry, &terms, &output))?;
    Ok(result)
}

impl Revealed {
    pub(in crate::ops) fn new(entry: &Entry, terms: &[Term<'_>], in_place: bool) -> Result<Self> {
        let tensors = || terms.iter().filter_map(|term| term.tensor());
        let levels = vmap::levels(tensors())?;
        let (mut checked, result) = match terms[0].tensor().filter(|_| in_place) {
            Some(target) => {
                target.check_holds(&levels)?;
                (Checked::in_place(entry, target, terms)?, target.clone())
            }
            None => {
                let (checked, one) = Checked::out_of_place(entry, terms)?;
                let layout = one.layout().clone();
                (checked, Tensor::allocate_batch(one.device(), layout, one.dtype(), &levels)?)
            }
        };
        let reveal = |tensor: &Tensor| match tensor.is_batched() {
            true => tensor.expand(result.shape())?.reveal_all(&levels),
            false => Ok(tensor.clone()),
        };
        let operands = terms.iter().map(|term| term.tensor().map(reveal).transpose());
        let (operands, output) =
            (operands.collect::<Result<Vec<_>>>()?, result.reveal_all(&levels)?);

        // A fill may write an element twice, but only with one value.
        if !result.layout().overlaps_itself() || tensors().skip(1).any(Tensor::is_batched) {
            output.check_writable("self")?;
        }
        let overlaps = |input| !matches!(output.overlap(input), Overlap::Apart | Overlap::Same);
        checked.may_alias |= operands.iter().skip(1).flatten().any(overlaps);
        let dtype = checked.signature.dtype;
        checked.only_program = dtype.is_narrow()
            && tensors().any(|it| it.is_batched() && it.rank() == 0 && it.dtype() != dtype);
        Ok(Self { checked, operands, output, result })
    }
}
