//! Runs a function that is written for one example on a whole batch.
//!
//! The function gets tensors that hide their batch axis, so views work on them as they are. Every
//! other operator notices it, and takes its rule in `ops::batching`.

mod level;
pub(crate) mod trial;

pub(crate) use level::{Level, is_batched, levels};

use opdock_base::layout::{Dims, axis};
use opdock_base::{ensure, invalid};

use crate::ops::router::with_open_levels;
use crate::{Result, Tensor};

/// What the examples of a batch get from a random operator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Randomness {
    /// An operator with a batched argument, as in `rand_like(x)`, draws for each example. Any other,
    /// such as `rand`, is an [`Error::Batched`](crate::Error::Batched).
    #[default]
    Error,
    /// Each example gets numbers of its own, as in a loop.
    Different,
    /// All examples get the same numbers.
    Same,
}

/// What `function` would give for each index along the inputs' batch axes, stacked along
/// `out_axes`. But it is called once, and most operators in it launch once for the whole batch.
///
/// An input whose axis is `None`, or a tensor that the function captures, is the same for every
/// index. Calls may nest. The function cannot read a tensor that varies over the batch, nor write
/// one into a tensor that does not. For random numbers, see [`Randomness`].
///
/// ```
/// use opdock::{Runtime, Tensor, vmap};
///
/// let device = Runtime::new().device("reference")?;
/// let rows = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// let [products] = vmap([(&rows, 0)], [0], |[a]| {
///     vmap([(&rows, 0)], [0], |[b]| Ok([a.mul(&b)?.sum(&[], false)?]))
/// })?;
/// assert_eq!(products.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), opdock::Error>(())
/// ```
pub fn vmap<const N: usize, const M: usize>(
    inputs: [(&Tensor, impl Into<Option<i64>>); N],
    out_axes: [i64; M],
    function: impl FnOnce([Tensor; N]) -> Result<[Tensor; M]>,
) -> Result<[Tensor; M]> {
    vmap_with(Randomness::Error, inputs, out_axes, function)
}

/// As [`vmap`], for a function that draws random numbers.
pub fn vmap_with<const N: usize, const M: usize>(
    randomness: Randomness,
    inputs: [(&Tensor, impl Into<Option<i64>>); N],
    out_axes: [i64; M],
    function: impl FnOnce([Tensor; N]) -> Result<[Tensor; M]>,
) -> Result<[Tensor; M]> {
    let inputs = inputs.map(|(tensor, axis)| (tensor, axis.into()));
    let outputs = vmap_list_with(randomness, &inputs, &out_axes, |inputs| {
        function(inputs.try_into().expect("a tensor for each input")).map(Vec::from)
    });
    Ok(outputs?.try_into().expect("a tensor for each output"))
}

/// As [`vmap`], for any number of inputs and outputs. One axis in `out_axes` serves all.
pub fn vmap_list(
    inputs: &[(&Tensor, Option<i64>)],
    out_axes: &[i64],
    function: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    vmap_list_with(Randomness::Error, inputs, out_axes, function)
}

/// As [`vmap_list`], for a function that draws random numbers.
pub fn vmap_list_with(
    randomness: Randomness,
    inputs: &[(&Tensor, Option<i64>)],
    out_axes: &[i64],
    function: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let blame = |error: crate::Error| error.in_operator("vmap");
    let size = batch_size(inputs).map_err(blame)?;
    // An empty batch runs on one example of zeros, for the shapes of its outputs.
    let open = Level::open(size.max(1), randomness);
    let hidden = inputs.iter().map(|&(input, axis)| match axis {
        None => Ok(input.clone()),
        Some(axis) if size > 0 => input.hide(&open, axis),
        Some(axis) => {
            let mut shape = Dims::from_slice(input.shape());
            shape[input.axis(axis)?] = 1;
            Tensor::zeros(input.device(), &shape, input.dtype())?.hide(&open, axis)
        }
    });
    let hidden = hidden.collect::<Result<_>>().map_err(blame)?;
    let outputs = with_open_levels(|levels| levels.push(open.clone()), || function(hidden))?;
    let (axes, count) = (out_axes.len(), outputs.len());
    if axes != count && axes != 1 {
        return Err(blame(invalid!("there are {count} outputs, but {axes} axes for them")));
    }
    let stacked = outputs.iter().zip(out_axes.iter().cycle()).map(|(output, &out_axis)| {
        levels([output])?;
        let out_axis = axis(out_axis, output.rank() + 1)?;
        output.reveal(&open)?.narrow(0, 0, size)?.move_dim(0, out_axis)
    });
    stacked.collect::<Result<_>>().map_err(blame)
}

fn batch_size(inputs: &[(&Tensor, Option<i64>)]) -> Result<i64> {
    let mut first = None;
    for (index, &(input, axis)) in inputs.iter().enumerate() {
        let Some(axis) = axis else { continue };
        let rank = input.rank() as i64;
        ensure!((-rank..rank).contains(&axis), "input {index} ({input:?}) has no axis {axis}");
        let size = input.size(axis)?;
        let (earlier, expected) = *first.get_or_insert((index, size));
        ensure!(
            size == expected,
            "the batch sizes differ: input {earlier} has {expected}, and input {index} has {size}"
        );
    }
    first.map(|(_, size)| size).ok_or_else(|| invalid!("no input has a batch axis"))
}
