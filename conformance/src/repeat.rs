//! Runs a [`Large`] call, and folds its results back onto the small case that it repeats.

use std::cmp::Ordering;

use anyhow::{Context, Result, ensure};
use opdock::DType;
use opdock_driver::reference::arithmetic::decode;

use crate::case::{Call, Case, Large, Observation, Storage, View};
use crate::device::{Attempt, Device};
use crate::observe::Uploaded;

/// The elements after a large view, which must stay as they are.
const GUARD: usize = 64;

/// A case of one pointwise call on rows, with each row that many times as long.
pub(crate) fn lengthened(case: &Case, times: i64) -> Option<Large> {
    let [call] = &case.calls[..] else { return None };
    let (mut call, length) = (call.clone(), *call.writes().first()?.shape.first()?);
    let long = length.checked_mul(times)?;
    for view in call.views_mut() {
        (view.offset == 0 && view.shape == [length] && view.strides == [1]).then_some(())?;
        view.shape[0] = long;
    }
    if let Call::Launch { groups, .. } = &mut call {
        groups.iter_mut().for_each(|group| group.shape = vec![long]);
    }
    Some(Large::new(call))
}

/// The two views of one storage.
struct Pair<'a> {
    small: &'a View,
    large: &'a View,
    storage: &'a Storage,
    /// The large view's dimensions from the outermost in, each with the span of one of its indices.
    nested: Vec<(usize, usize)>,
}

impl<'a> Pair<'a> {
    fn new(case: &'a Case, large: &'a Large, index: usize) -> Result<Self> {
        let (smalls, larges) = (case.calls[0].views(), large.call.views());
        let mut own = smalls.into_iter().zip(larges).filter(|it| it.0.storage == index);
        let (small, large) = own.next().context("a storage of a large case has no view")?;
        let grows = small.shape.iter().zip(&large.shape).all(|(small, large)| small <= large);
        let is_valid =
            opdock_base::layout::Layout::new(&large.shape, &large.strides, large.offset).is_ok();
        ensure!(
            own.all(|other| other == (small, large))
                && (large.storage, large.shape.len()) == (index, small.shape.len())
                && grows
                && is_valid
                && !large.overlaps(),
            "the large call does not repeat the small one"
        );
        let mut span = 1;
        let spans = large.nested().into_iter().rev().map(|dim| {
            let inner = span;
            span += ((large.shape[dim] - 1) * large.strides[dim]) as usize;
            (dim, inner)
        });
        let mut nested = Vec::from_iter(spans);
        nested.reverse();
        Ok(Self { small, large, storage: &case.storages[index], nested })
    }

    /// The extents of a dimension in both views, and then its strides.
    fn dimension(&self, dim: usize) -> [usize; 4] {
        let Self { small, large, .. } = self;
        [small.shape[dim], large.shape[dim], small.strides[dim], large.strides[dim]]
            .map(|it| it as usize)
    }

    /// The large storage. What lies round its view spoils any sum that it is read into.
    fn expanded(&self) -> Result<Storage> {
        let (dtype, length) = (self.storage.dtype, self.large.end() as usize + GUARD);
        let mut bytes = opdock_base::zeroed(length.saturating_mul(dtype.size()))?;
        // It is huge but no NaN, whose bits a program that rewrites the storage would be free to change.
        let poison = match dtype {
            DType::Bool => 1,
            DType::F16 => 0x7b,
            _ => 0x7e,
        };
        let size = dtype.size();
        let is_dense = self.large.end() - self.large.offset == self.large.distinct() as i64;
        let (before, after) = bytes.split_at_mut((length - GUARD) * size);
        before[..if is_dense { self.large.offset as usize } else { length - GUARD } * size]
            .fill(poison);
        after.fill(poison);
        self.fill(&self.nested, &mut bytes, self.large.offset as usize, self.small.offset as usize);
        Ok(Storage::new(dtype, bytes))
    }

    fn fill(&self, nested: &[(usize, usize)], bytes: &mut [u8], to: usize, from: usize) {
        let size = self.storage.dtype.size();
        let Some((&(dim, span), inner)) = nested.split_first() else {
            return bytes[to * size..][..size].copy_from_slice(self.storage.element(from));
        };
        let [mut done, extent, step, pitch] = self.dimension(dim);
        (0..done)
            .for_each(|index| self.fill(inner, bytes, to + index * pitch, from + index * step));
        while done < extent {
            let more = done.min(extent - done);
            let copied = to * size..(to + (more - 1) * pitch + span) * size;
            bytes.copy_within(copied, (to + done * pitch) * size);
            done += more;
        }
    }
}

/// For each element of a small output, where the least and the greatest of its repeats lie. What
/// the oracle allows is an interval, so all the repeats are right if those two are.
struct Extremes<'a> {
    pair: &'a Pair<'a>,
    bytes: &'a [u8],
    origins: [Vec<usize>; 2],
}

impl Extremes<'_> {
    fn elements(&self, position: usize, count: usize) -> &[u8] {
        let size = self.pair.storage.dtype.size();
        &self.bytes[position * size..][..count * size]
    }

    fn compare(&self, a: usize, b: usize) -> Ordering {
        let (dtype, [a, b]) = (self.pair.storage.dtype, [a, b].map(|at| self.elements(at, 1)));
        let real = |element| f64::from_bits(decode(dtype, element));
        if dtype.is_float() { real(a).total_cmp(&real(b)) } else { a.cmp(b) }
    }

    /// Takes in the part of the large view `at` a position, which repeats the part at `first`, and
    /// that of the small view at `small`. Most repeats are the same to the bit, and are passed over.
    fn visit(&mut self, nested: &[(usize, usize)], [at, first, small]: [usize; 3]) {
        let Some((&(dim, span), inner)) = nested.split_first() else {
            for (side, beyond) in [Ordering::Less, Ordering::Greater].into_iter().enumerate() {
                if at == first || self.compare(at, self.origins[side][small]) == beyond {
                    self.origins[side][small] = at;
                }
            }
            return;
        };
        let [period, extent, step, pitch] = self.pair.dimension(dim);
        for (index, earliest) in (0..extent).zip((0..period).cycle()) {
            let (at, first) = (at + index * pitch, first + earliest * pitch);
            if at == first || self.elements(at, span) != self.elements(first, span) {
                self.visit(inner, [at, first, small + earliest * step]);
            }
        }
    }

    /// The small storage with the least or the greatest repeats.
    fn folded(&self, side: usize) -> Storage {
        let mut storage = self.pair.storage.clone();
        for position in self.pair.small.positions() {
            storage
                .element_mut(position)
                .copy_from_slice(self.elements(self.origins[side][position], 1));
        }
        storage
    }
}

/// Gives the least and the greatest of all repeats, as two outcomes of the small case.
pub(crate) fn observe(
    case: &Case,
    large: &Large,
    device: &Device,
    variant: u32,
) -> Result<Attempt<Vec<Observation>>> {
    let pairs = (0..case.storages.len()).map(|index| Pair::new(case, large, index));
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let storages = pairs.iter().map(Pair::expanded).collect::<Result<_>>()?;
    let whole = Case { storages, calls: vec![large.call.clone()], ..Case::default() };
    let uploaded = Uploaded::new(&whole, device)?;
    if let Some(rewrite) = large.rewrite {
        uploaded.disturb()?;
        if let Err(declined) = uploaded.submit(&large.call, variant)? {
            return Ok(Err(declined));
        }
        uploaded.restore(rewrite)?;
    }
    if let Err(declined) = uploaded.submit(&large.call, variant)? {
        return Ok(Err(declined));
    }

    let blank = || Observation { storages: Vec::new(), sized: Vec::new(), origins: Vec::new() };
    let (mut outcomes, writes) = ([blank(), blank()], large.call.writes());
    for (index, (pair, before)) in pairs.iter().zip(&whole.storages).enumerate() {
        if !writes.contains(&pair.large) {
            uploaded.check_unchanged(index, 0..before.len())?;
            outcomes
                .iter_mut()
                .for_each(|it| (it.storages.push(None), it.origins.push(Vec::new())).0);
            continue;
        }
        let (start, end) = (pair.large.offset as usize, pair.large.end() as usize);
        let bytes = &uploaded.download(index)?.bytes;
        [0..start, end..before.len()]
            .into_iter()
            .try_for_each(|it| uploaded.check_unchanged(index, it))?;
        let origins = [(); 2].map(|()| vec![start; pair.storage.len()]);
        let mut extremes = Extremes { pair, bytes, origins };
        extremes.visit(&pair.nested, [start, start, pair.small.offset as usize]);
        for (side, outcome) in outcomes.iter_mut().enumerate() {
            outcome.storages.push(Some(extremes.folded(side)));
            outcome.origins.push(std::mem::take(&mut extremes.origins[side]));
        }
    }
    device.synchronize()?;
    let mut outcomes = Vec::from(outcomes);
    outcomes.dedup_by(|a, b| a.storages == b.storages);
    Ok(Ok(outcomes))
}
