//! Einstein summation, as a series of batched matrix products.

use std::collections::BTreeMap;

use opdock_base::{ensure, invalid};

use super::shaping::named;
use crate::{MAX_RANK, Result, Tensor};

/// A letter, or a number below [`MAX_RANK`] for a dimension of `...`. The last of those is the greatest.
type Label = u8;

/// A tensor, with a label for each dimension.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Sums the products of the operands' elements along the letters that the result lacks.
    ///
    /// The equation is PyTorch's, with `...` and with an optional `->`. Operands are contracted from
    /// left to right, so their order decides the cost.
    ///
    /// ```
    /// # use opdock::{DType, Runtime, Tensor};
    /// # let device = Runtime::new().device("reference")?;
    /// let queries = Tensor::ones(&device, &[2, 5, 8], DType::F32)?;
    /// let keys = Tensor::ones(&device, &[2, 7, 8], DType::F32)?;
    /// let scores = Tensor::einsum("bqd,bkd->bqk", &[&queries, &keys])?;
    /// assert_eq!(scores.to_vec::<f32>()?, [8.0; 2 * 5 * 7]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn einsum(equation: &str, operands: &[&Self]) -> Result<Self> {
        named("einsum", || {
            let equation = equation.replace(' ', "");
            let (inputs, output) = match equation.split_once("->") {
                Some((inputs, output)) => (inputs, Some(output)),
                None => (&*equation, None),
            };
            let count = inputs.split(',').count();
            ensure!(
                count == operands.len(),
                "{equation:?} has {count} operands, not {}",
                operands.len()
            );
            let terms = inputs.split(',').zip(operands).map(|(text, &it)| Term::new(text, it));
            let terms = terms.collect::<Result<Vec<_>>>()?;
            let result = result_labels(output, &terms)?;
            contract(terms.into_iter().map(Term::on_diagonals).collect::<Result<_>>()?, &result)
        })
    }
}

/// The labels of one side of an equation, where `...` stands for that many dimensions.
fn parse(text: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let is_plain = before.bytes().chain(after.bytes()).all(|it| it.is_ascii_alphabetic());
    ensure!(is_plain, "{text:?} may hold only letters and one \"...\"");
    let hidden = (MAX_RANK - hidden..MAX_RANK).filter(|_| text.contains("...")).map(|it| it as u8);
    Ok(before.bytes().chain(hidden).chain(after.bytes()).collect())
}

fn result_labels(output: Option<&str>, terms: &[Term]) -> Result<Vec<Label>> {
    let mut counts = BTreeMap::<Label, usize>::new();
    terms.iter().flat_map(|it| &it.labels).for_each(|&it| *counts.entry(it).or_default() += 1);
    let is_hidden = |label: &Label| usize::from(*label) < MAX_RANK;
    let Some(output) = output else {
        counts.retain(|label, count| *count == 1 || is_hidden(label));
        return Ok(counts.into_keys().collect());
    };
    let labels = parse(output, counts.keys().filter(|it| is_hidden(it)).count())?;
    for &label in &labels {
        let unusable =
            || invalid!("the result's {:?} is repeated, or in no operand", label as char);
        counts.remove(&label).ok_or_else(unusable)?;
    }
    Ok(labels)
}

fn contract(mut terms: Vec<Term>, result: &[Label]) -> Result<Tensor> {
    let mut extents = BTreeMap::new();
    for (&label, &own) in terms.iter().flat_map(|it| it.labels.iter().zip(it.tensor.shape())) {
        let known = extents.entry(label).or_insert(own);
        let name =
            if label.is_ascii_alphabetic() { char::from(label).into() } else { "...".to_owned() };
        ensure!(own == *known || own == 1 || *known == 1, "{name} is both {known} and {own} long");
        *known = if own == 1 { *known } else { own };
    }
    for term in &mut terms {
        term.tensor =
            term.tensor.expand(&Vec::from_iter(term.labels.iter().map(|it| extents[it])))?;
    }
    let mut left = terms.remove(0);
    while !terms.is_empty() {
        let right = terms.remove(0);
        let later = terms.iter().flat_map(|it| &it.labels).chain(result).copied();
        left = left.times(right, &Vec::from_iter(later))?;
    }
    left.summed_to(result)?.arranged(result)
}

impl Term {
    fn new(text: &str, tensor: &Tensor) -> Result<Self> {
        let labels = parse(text, tensor.rank().saturating_sub(text.replace("...", "").len()))?;
        ensure!(labels.len() == tensor.rank(), "{text:?} does not fit the rank of {tensor:?}");
        Ok(Self { tensor: tensor.clone(), labels })
    }

    fn dim(&self, label: Label) -> Option<i64> {
        self.labels.iter().position(|&own| own == label).map(|dim| dim as i64)
    }

    /// With one dimension for each letter that is repeated.
    fn on_diagonals(self) -> Result<Self> {
        let mut places =
            (0..).zip(&self.labels).map(|(dim, &it)| (self.dim(it).unwrap_or(dim), dim));
        let Some((first, second)) = places.find(|(first, own)| first != own) else {
            return Ok(self);
        };
        let Self { tensor, mut labels } = self;
        let label = labels.remove(second as usize);
        let is_square = tensor.size(first)? == tensor.size(second)?;
        ensure!(is_square, "{:?} has two extents in {tensor:?}", label as char);
        labels.remove(first as usize);
        labels.push(label);
        Self { tensor: tensor.diagonal(0, first, second)?, labels }.on_diagonals()
    }

    fn summed_to(self, wanted: &[Label]) -> Result<Self> {
        let (labels, lost): (Vec<_>, Vec<_>) =
            self.labels.iter().partition(|it| wanted.contains(it));
        match &Vec::from_iter(lost.into_iter().filter_map(|it| self.dim(it)))[..] {
            [] => Ok(self),
            dims => Ok(Self {
                tensor: self.tensor.sum(dims, false)?.to_dtype(self.tensor.dtype())?,
                labels,
            }),
        }
    }

    fn arranged(&self, order: &[Label]) -> Result<Tensor> {
        self.tensor.permute(&Vec::from_iter(order.iter().filter_map(|&it| self.dim(it))))
    }

    fn extents<'a>(&'a self, labels: &'a [Label]) -> impl Iterator<Item = i64> {
        labels.iter().filter_map(|&it| self.tensor.size(self.dim(it)?).ok())
    }

    /// With three groups of labels as its dimensions.
    fn as_matrices(&self, groups: [&[Label]; 3]) -> Result<Tensor> {
        self.arranged(&groups.concat())?.reshape(&groups.map(|it| self.extents(it).product()))
    }

    /// The product, summed along every label that is not wanted later.
    fn times(self, other: Self, later: &[Label]) -> Result<Self> {
        ensure!(
            self.tensor.dtype() == other.tensor.dtype(),
            "the operands are {} and {}, but must have one dtype",
            self.tensor.dtype(),
            other.tensor.dtype()
        );
        let left = self.summed_to(&[later, &other.labels].concat())?;
        let right = other.summed_to(&[later, &left.labels].concat())?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|it| right.labels.contains(it));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|it| later.contains(it));
        let columns =
            Vec::from_iter(right.labels.iter().copied().filter(|it| !shared.contains(it)));
        let product = left
            .as_matrices([&batch, &rows, &inner])?
            .matmul(&right.as_matrices([&batch, &inner, &columns])?)?;
        let shape = left.extents(&batch).chain(left.extents(&rows)).chain(right.extents(&columns));
        Ok(Self {
            tensor: product.view(&Vec::from_iter(shape))?,
            labels: [batch, rows, columns].concat(),
        })
    }
}
