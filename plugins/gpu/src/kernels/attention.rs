//! `_attention` and `_attention_backward`, by squares of scores that never reach memory.

use opdock_plugin::{DType, Error, Result};

use super::Call;
use super::tiles::{self, FACTORS, TILES, Tiles};
use super::view::{View, parameters};
use crate::source::Source;
use crate::submission::Submission;
use crate::{Backend, Capabilities, operation};

const COMMON: &str = include_str!("attention.c");
const FORWARD: &[&str] = &[FACTORS, TILES, COMMON, include_str!("attention_forward.c")];
const BACKWARD: &[&str] = &[FACTORS, TILES, COMMON, include_str!("attention_backward.c")];

/// A thread keeps its share of a block's results in registers.
const MOST_FEATURES: usize = 256;
/// In f16 and bf16, a library's matrix units do products of more queries than this much faster.
const MOST_QUERIES_BESIDE_A_LIBRARY: usize = 64;

pub(super) fn variants(device: &Capabilities) -> Vec<Tiles> {
    Tiles::candidates(device, 32, &[4])
}

type Heads<'a, B> = View<'a, <B as Backend>::Memory, 4>;

/// The arguments that both passes begin with.
struct Attention<'a, B: Backend> {
    /// The queries, keys, values and mask.
    views: [Heads<'a, B>; 4],
    /// `PROBLEM` of `attention.c`.
    words: Vec<usize>,
    tiles: Tiles,
    features: usize,
}

impl<'a, B: Backend> Attention<'a, B> {
    fn new(device: &Capabilities, call: &Call<'a, B>, mut tiles: Tiles) -> Result<Self> {
        let arguments = &call.arguments;
        let view = |n| arguments.tensor(n).and_then(View::of);
        let (query, key, value) = (view(0)?, view(1)?, view(2)?);
        let mask = arguments.optional_tensor(3)?.map(View::of).transpose()?;
        let ([_, heads, queries, features], [_, key_heads, keys, value_features]) =
            (query.shape, value.shape);
        let (dtype, ty) = (query.dtype, query.dtype.loads_as());
        let shared = |it: Tiles| (it.tile + 2 * it.depth(dtype)) * (it.tile + 1) * ty.size();
        while shared(tiles) > device.shared_bytes && tiles.tile > tiles.side {
            tiles.tile /= 2;
        }

        let has_matrix_units = device.matmul_library_adds && dtype.is_narrow();
        if features.max(value_features) > MOST_FEATURES {
            return Err(Error::declined(format!("a head has over {MOST_FEATURES} features")));
        } else if queries < tiles.tile / 8 && keys > tiles.tile {
            return Err(Error::declined("so few queries would leave its squares nearly empty"));
        } else if has_matrix_units && queries > MOST_QUERIES_BESIDE_A_LIBRARY {
            return Err(Error::declined("the library's products are faster in this dtype"));
        }

        let mask_kind = mask.map_or(0, |mask| match mask.dtype {
            DType::Bool => 1,
            DType::F32 => 2,
            _ => 3,
        });
        let word = |real: f64| operation::word(ty, real.to_bits()) as usize;
        let dropout = arguments.real(4)?;
        let mut words = vec![heads, heads / key_heads, queries, keys, features, value_features];
        words.extend([mask_kind, arguments.flag(5)?.into(), word(arguments.real(6)?)]);
        words.extend([(dropout * 2_f64.powi(32)) as usize, word(1.0 / (1.0 - dropout))]);
        words.extend([arguments.integer(7)? as usize, arguments.integer(8)? as usize]);
        let views = [query, key, value, mask.unwrap_or(query)];
        Ok(Self { views, words, tiles, features: features.max(value_features) })
    }

    /// Queues a kernel with a block for each square's worth of the lines of `walked`.
    fn launch(
        &self,
        submission: &Submission<'_, B>,
        kernel: Source,
        walked: Heads<'a, B>,
        (views, words): (&[Heads<'a, B>], &[usize]),
    ) -> Result<()> {
        let (index, places, strides) = parameters(&[&self.views, views].concat());
        let (tile, [batch, heads, lines, _]) = (self.tiles.tile, walked.shape);
        let kernel = tiles::factors(self.tiles.define(kernel, walked.dtype), walked.dtype)
            .index(index)
            .define("CHUNKS", self.features.div_ceil(tile));
        let words = [&strides, &self.words, words].concat();
        submission.launch(&kernel, batch * heads * lines.div_ceil(tile), &places, &words)
    }
}

pub(super) fn forward<'a, B: Backend>(
    submission: &Submission<'a, B>,
    call: &Call<'a, B>,
    &tiles: &Tiles,
) -> Result<()> {
    let attention = Attention::<B>::new(submission.capabilities(), call, tiles)?;
    let outputs = [View::of(call.outputs.tensor(0)?)?, View::of(call.outputs.tensor(1)?)?];
    let kernel = Source::new("opdock_attention", tiles.threads(), FORWARD);
    attention.launch(submission, kernel, attention.views[0], (&outputs, &[]))
}

pub(super) fn backward<'a, B: Backend>(
    submission: &Submission<'a, B>,
    call: &Call<'a, B>,
    &tiles: &Tiles,
) -> Result<()> {
    let attention = Attention::<B>::new(submission.capabilities(), call, tiles)?;
    if call.outputs.optional_tensor(3)?.is_some() {
        return Err(Error::declined("the mask's gradient is as large as all the scores"));
    }
    let [query, key, ..] = attention.views;
    let given = |n| call.arguments.tensor(n).and_then(View::of);
    let (output, logsumexp, grad_output) = (given(9)?, given(10)?, given(11)?);
    let dtype = tiles::wide(query.dtype);
    let expected = submission.scratch(logsumexp.numel() * dtype.size())?;
    let mut views =
        vec![output, logsumexp, grad_output, View::contiguous(expected, dtype, logsumexp.shape)];
    let mut wanted = [false; 3];
    for (n, wanted) in wanted.iter_mut().enumerate() {
        let gradient = call.outputs.optional_tensor(n)?;
        *wanted = gradient.is_some();
        views.push(gradient.map_or(Ok(query), View::of)?);
    }
    let parts = [
        ("opdock_attention_expected", query, true),
        ("opdock_attention_queries", query, wanted[0]),
        ("opdock_attention_keys", key, wanted[1] || wanted[2]),
    ];
    for (part, (entry, walked, _)) in parts.into_iter().enumerate().filter(|it| it.1.2) {
        let kernel = Source::new(entry, tiles.threads(), BACKWARD).define("PART", part);
        attention.launch(
            submission,
            kernel,
            walked,
            (&views, &[wanted[1].into(), wanted[2].into()]),
        )?;
    }
    Ok(())
}
