//! The *free axes* of a call: those along which each index is a problem of its own, as the rows and
//! columns of a product are.
//!
//! Cutting all operands to a few indices of each free axis gives a small call whose results are
//! those of the large one. So the oracle can judge a call of any size.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::case::{Argument, Call, Operand, View};
use super::work::oracle_seconds;
use crate::Operator;
use crate::internal::testing;

/// For some operators, the axes of their tensors. The first that fits a call holds.
///
/// A capital is an axis, and a dot is a dimension that is not. `*` stands for any number of leading
/// axes, and `~` for any number of further dots. With `?` a tensor may lack leading dimensions. An
/// option must have the value given, or else is the extent of that axis. The results follow `>`.
/// An axis that a result lacks is summed over, and so is not free in a call that wants that result.
#[rustfmt::skip]
const SIGNATURES: &[(&str, &str)] = &[
    ("core::matmul core::matmul_add", "a=BM. b=B.N addend=BMN out=BMN > BMN"),
    ("_weight_int8pack_mm _weight_int4pack_mm w4a8_mm", "self=M. mat2=N. scales=N qScaleAndZeros=.N. > MN"),
    ("mm bmm matmul _int_mm", "self=*M. mat2=*.N other=*.N > *MN"),
    ("addmm baddbmm", "self=BMN? mat1=M. mat2=.N batch1=BM. batch2=B.N > BMN?"),
    ("addmv", "self=M? mat=M. > M"),
    ("linear", "input=*. weight=N. bias=N? > *N"),
    ("convolution", "input=N~ weight=M~ bias=M transposed=false groups=1 > NM~"),
    ("convolution", "input=N~ weight=.M~ bias=M transposed=true groups=1 > NM~"),
    ("convolution", "input=NG~ weight=G~ bias=G groups=G > NG~"),
    ("convolution_backward", "grad_output=NM~ input=NC~ weight=MC~ transposed=false groups=1 bias_sizes=M > NC~ MC~ M"),
    ("convolution_backward", "grad_output=NM~ input=NC~ weight=CM~ transposed=true groups=1 bias_sizes=M > NC~ CM~ M"),
    ("convolution_backward", "grad_output=NG~ input=NG~ weight=G~ groups=G bias_sizes=G > NG~ G~ G"),
    ("_attention scaled_dot_product_attention", "query=BHL. key=BH.. value=BH.. mask=BHL. attn_mask=BHL.? is_causal=false > BHL. BHL"),
    ("_attention scaled_dot_product_attention", "query=BH.. key=BH.. value=BH.. mask=BH.. > BH.. BH."),
    ("_attention_backward", "query=BH.. key=BH.. value=BH.. mask=BH.. output=BH.. logsumexp=BH. grad_output=BH.. > BH.. BH.. BH.. BH.."),
    ("rotary_embedding", "input=*. cos=*. sin=*. > *."),
    ("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training",
        "input=.C~ weight=C bias=C running_mean=C running_var=C > .C~ C C"),
    ("native_batch_norm_backward", "grad_out=.C~ input=.C~ weight=C running_mean=C running_var=C save_mean=C save_invstd=C > .C~ C C"),
    ("native_group_norm", "input=N~ N=N > N~ N. N."),
    ("native_group_norm_backward", "grad_out=N~ input=N~ mean=N. rstd=N. N=N > N~ . ."),
    ("max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d \
      _adaptive_avg_pool2d_backward upsample_nearest2d upsample_bilinear2d", "self=*.. grad_output=*.. indices=*.. > *.. *.."),
    ("embedding", "weight=.D indices=* > *D"),
    ("embedding_dense_backward", "grad_output=.D > .D"),
    ("core::gather", "source=O.I index=OMI > OMI"),
    ("core::scatter", "target=O.I index=O.I source=O.I >"),
    ("core::scan", "source=O.I > O.I"),
    ("core::sort", "keys=R. > R. R."),
];

/// The operators that work along `dim`, or over `normalized_shape`, and treat all else alike.
pub const ALONG: &str = "_softmax _log_softmax _safe_softmax _softmax_backward_data \
    _log_softmax_backward_data sum.dim_IntList mean.dim prod.dim_int amax amin argmax argmin max.dim \
    min.dim any.dim all.dim var.correction linalg_vector_norm cumsum cumsum_ cumprod cummax cummin \
    sort sort.stable argsort argsort.stable topk kthvalue native_layer_norm native_layer_norm_backward \
    rms_norm _fused_rms_norm _fused_rms_norm_backward";

/// How many indices an axis may keep. Odd numbers stay out of step with any tile.
const COUNTS: [i64; 8] = [61, 29, 13, 7, 5, 3, 2, 1];

/// A capital letter, or a number below it.
type Label = u8;
/// For each dimension of each view of a call, its axis.
type Labels = Vec<Vec<Option<Label>>>;

/// Those of one call, which has one group if it is a launch.
pub struct Axes {
    extents: BTreeMap<Label, i64>,
    labels: Labels,
    /// The options that count along an axis.
    options: Vec<(String, Label)>,
    /// The call draws random numbers by position, so only the first index of each axis can be kept.
    pub is_positional: bool,
}

/// Evenly spaced indices of one axis.
#[derive(Clone, Copy)]
pub struct Indices {
    pub first: i64,
    pub step: i64,
    pub count: i64,
}

/// What a small call keeps of each axis.
pub type Selection = BTreeMap<Label, Indices>;

/// The axes that a pattern gives a tensor, unless the ranks do not fit.
fn matched(pattern: &str, rank: usize) -> Option<Vec<Option<Label>>> {
    let own = pattern.bytes().filter(|it| !b"*~?".contains(it));
    let mut own: Vec<_> = own.map(|it| (it != b'.').then_some(it)).collect();
    match rank.checked_sub(own.len()) {
        Some(0) => {}
        Some(more) if pattern.starts_with('*') => {
            own = (0..more as u8).rev().map(Some).chain(own).collect()
        }
        Some(_) if pattern.ends_with('~') => own.resize(rank, None),
        None if pattern.ends_with('?') => own = own.split_off(own.len() - rank),
        _ => return None,
    }
    Some(own)
}

fn by_signature(call: &Call, signature: &str) -> Option<(Labels, Vec<(String, Label)>)> {
    let Call::Kernel { args, outputs, .. } = call else { return None };
    let (named, results) = signature.split_once('>')?;
    let named: BTreeMap<_, _> = named.split(' ').filter_map(|it| it.split_once('=')).collect();
    let patterns = args.keys().map(|name| named.get(name.as_str()).copied());
    let patterns = patterns.chain(results.split_whitespace().map(Some)).chain([None; 4]);
    let (mut labels, mut options) = (Vec::new(), Vec::new());
    for (argument, pattern) in args.values().chain(outputs).zip(patterns) {
        for view in argument.views() {
            labels.push(matched(pattern.unwrap_or("~"), view.shape.len())?);
        }
    }
    for (name, pattern) in named {
        match (call.plain(name).filter(|it| !it.is_null()), pattern.as_bytes()) {
            (None, _) => {}
            (Some(_), &[label @ b'A'..=b'Z']) => options.push((name.to_owned(), label)),
            (Some(value), _) => {
                pattern.parse().ok().filter(|wanted: &Json| *wanted == value).map(drop)?
            }
        }
    }
    Some((labels, options))
}

fn along(call: &Call) -> Option<Labels> {
    let rank = call.tensor("self").or(call.tensor("input")).or(call.tensor("output"))?.shape.len();
    let list = |json: Json| json.as_array().cloned().unwrap_or_else(|| vec![json]);
    let coupled: Vec<usize> = match call.plain("normalized_shape") {
        Some(shape) => (rank.checked_sub(list(shape).len())?..rank).collect(),
        None => {
            let dim = |it: &Json| Some(it.as_i64()?.checked_rem_euclid(rank as i64)? as usize);
            list(call.plain("dim")?).iter().map(dim).collect::<Option<_>>()?
        }
    };
    let full = Vec::from_iter((0..rank).map(|dim| (!coupled.contains(&dim)).then_some(dim as u8)));
    let label = |view: &View| match view.shape.len() {
        _ if coupled.is_empty() => vec![None; view.shape.len()],
        own if own == rank => full.clone(),
        _ if call.plain("keepdim").is_some() => {
            full.iter().copied().filter(Option::is_some).collect()
        }
        own => vec![None; own],
    };
    Some(call.views().into_iter().map(label).collect())
}

/// Each dimension is an axis, but for those that have their bit set.
fn elementwise(call: &Call, reduced: u32) -> Labels {
    let label = |dim: usize| (reduced >> dim & 1 == 0).then_some(dim as u8);
    call.views().iter().map(|view| (0..view.shape.len()).map(label).collect()).collect()
}

impl Axes {
    pub fn of(call: &Call) -> Self {
        let among = |names: &str, op: &str| names.split_whitespace().any(|name| name == op);
        let (labels, options) = match call {
            Call::Launch { groups, .. } => Some((elementwise(call, groups[0].reduced), Vec::new())),
            Call::Kernel { op, .. } if among(ALONG, op) => along(call).map(|it| (it, Vec::new())),
            Call::Kernel { op, .. } if is_elementwise(op) => {
                Some((elementwise(call, 0), Vec::new()))
            }
            Call::Kernel { op, .. } => {
                let mut own = SIGNATURES.iter().filter(|it| among(it.0, op));
                own.find_map(|it| by_signature(call, it.1))
            }
        }
        .unwrap_or_else(|| (elementwise(call, u32::MAX), Vec::new()));
        let is_positional = call.plain("dropout_p").is_some_and(|it| it.as_f64() > Some(0.0));
        let mut axes = Self { extents: BTreeMap::new(), labels, options, is_positional };
        let all = Vec::from_iter(axes.labels.iter().flatten().flatten().copied());
        axes.extents =
            all.into_iter().filter_map(|it| Some((it, axes.measure(call, it)?))).collect();
        axes
    }

    /// The extent of an axis, if it is free. A tensor has that many indices along it, or several for
    /// each as grouped heads do, or one that broadcasts.
    fn measure(&self, call: &Call, label: Label) -> Option<i64> {
        let (views, writes) = (call.views(), call.writes());
        let own = |index: usize| {
            let dim = self.labels[index].iter().position(|&it| it == Some(label));
            dim.map(|dim| views[index].shape[dim]).filter(|&extent| extent > 1)
        };
        let options = self.options.iter().filter(|it| it.1 == label);
        let options = options.filter_map(|(name, _)| call.plain(name)?.as_i64());
        let extents = Vec::from_iter((0..views.len()).filter_map(own).chain(options));
        let least = *extents.iter().min()?;
        let is_summed = (0..views.len()).any(|at| writes.contains(&views[at]) && own(at).is_none());
        (!is_summed && extents.iter().all(|it| it % least == 0)).then_some(least)
    }

    /// The first indices of each axis: as many as the oracle does in `preferred` seconds, but three
    /// if it does those in `most`, and else fewer. There is none if one of each takes longer.
    pub fn select(&self, call: &Call, preferred: f64, most: f64) -> Option<Selection> {
        let start = if self.is_positional { 1 } else { COUNTS[0] };
        let first = |extent: i64| Indices { first: 0, step: 1, count: extent.min(start) };
        let mut kept: Selection = self.extents.iter().map(|(&it, &all)| (it, first(all))).collect();
        loop {
            let seconds = oracle_seconds(&self.cut(call, &kept));
            // Of equal axes the outermost goes first, since tiles lie along the inner ones.
            match kept.values_mut().rev().max_by_key(|it| it.count) {
                Some(Indices { count: count @ 2.., .. })
                    if seconds > if *count > 3 { preferred } else { most } =>
                {
                    *count = COUNTS.into_iter().find(|fewer| fewer < count)?;
                }
                _ => return (seconds <= most).then_some(kept),
            }
        }
    }

    /// Spreads a selection over its axes, up to their last indices. `turn` varies the others.
    pub fn spread(&self, kept: &mut Selection, turn: u64) {
        for (label, it) in kept.iter_mut().filter(|_| !self.is_positional) {
            let last = self.extents[label] - 1;
            let widest = (last / (it.count - 1).max(1)).max(1);
            it.step = widest - (turn % (widest as u64 / 8 + 1)) as i64;
            it.first = last - it.step * (it.count - 1);
        }
    }

    /// The free axis of a dimension of the view with that index.
    pub fn is_free(&self, view: usize, dim: usize) -> bool {
        self.labels[view][dim].is_some_and(|label| self.extents.contains_key(&label))
    }

    /// For each dimension of the call's view with that index, the coordinates that are kept.
    pub fn coordinates(&self, (index, view): (usize, &View), kept: &Selection) -> Vec<Vec<i64>> {
        let dims = self.labels[index].iter().zip(&view.shape);
        let own = dims.map(|(label, &extent)| {
            match label.filter(|it| extent > 1 && kept.contains_key(it)) {
                None => (0..extent).collect(),
                Some(label) => {
                    let (Indices { first, step, count }, each) =
                        (kept[&label], extent / self.extents[&label]);
                    (0..count * each)
                        .map(|at| (first + at / each * step) * each + at % each)
                        .collect()
                }
            }
        });
        own.collect()
    }

    /// The small call. Its views have their new shapes, and have yet to be laid out.
    pub fn cut(&self, call: &Call, kept: &Selection) -> Call {
        let mut small = call.clone();
        let shorten = |label: Option<Label>, extent: &mut i64| {
            if let Some(label) = label.filter(|it| *extent > 1 && kept.contains_key(it)) {
                *extent = *extent / self.extents[&label] * kept[&label].count;
            }
        };
        for (view, labels) in small.views_mut().into_iter().zip(&self.labels) {
            labels.iter().zip(&mut view.shape).for_each(|(&label, extent)| shorten(label, extent));
        }
        match &mut small {
            Call::Kernel { args, .. } => {
                for (name, label) in &self.options {
                    for json in args.get_mut(name).into_iter().flat_map(Argument::plains_mut) {
                        let Some(mut extent) = json.as_i64() else { continue };
                        shorten(Some(*label), &mut extent);
                        *json = extent.into();
                    }
                }
            }
            Call::Launch { groups, .. } => {
                let group = &mut groups[0];
                for (&dim, it) in kept {
                    group.shape[dim as usize] = it.count;
                    for operand in &mut group.operands {
                        let Operand::Position { position, strides } = operand else { continue };
                        let stride = &mut strides[dim as usize];
                        *position = position.wrapping_add(stride.wrapping_mul(it.first));
                        *stride = stride.wrapping_mul(it.step);
                    }
                }
            }
        }
        small
    }
}

/// Whether a kernel is pointwise, or does that to each entry of its lists.
fn is_elementwise(op: &str) -> bool {
    let is_pointwise =
        |name: &str| Operator::named(name).is_ok_and(|it| testing::form(it).pointwise);
    let is_reduction = ["_foreach_norm", "_foreach_max"].iter().any(|it| op.starts_with(it));
    is_pointwise(op)
        || (Operator::named(op).is_ok_and(|it| it.schema().contains("[] self"))
            && !is_reduction
            && !op.starts_with("_amp"))
}
