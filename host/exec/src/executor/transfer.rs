//! Moves elements between the host's memory and a device, and copies them on the device.

use std::sync::OnceLock;

use opdock_base::element::{decode, encode};
use opdock_base::layout::{MemoryFormat, Overlap};
use opdock_base::program::{Graph, Store, Traced};
use opdock_base::{Attempt, Decline, Result, Scalar, Stop, or_declined, zeroed};
use opdock_plugin::DType;
use opdock_plugin::program::InputKind;
use smallvec::smallvec;

use super::pointwise::Staging;
use super::{Executor, Served};
use crate::caller::Caller;
use crate::storage::{Group, View};

/// Starting a transfer costs about as much as moving this many bytes, so a wider gap is skipped.
pub(super) const TRANSFER_BYTES: usize = 1 << 16;

/// Parts of a view, each of which is worth one transfer of its span.
pub(super) fn pieces(view: &View) -> Result<Vec<View>> {
    if view.numel() == 0 {
        return Ok(Vec::new());
    }
    let pieces = view.layout().pieces((TRANSFER_BYTES / view.dtype().size()) as i64)?;
    Ok(pieces.into_iter().map(|piece| view.with_layout(piece)).collect())
}

/// The program that stores its one input, converted.
fn copy_program(from: DType, to: DType) -> &'static Traced {
    const DTYPES: usize = DType::ALL.len();
    static PROGRAMS: [[OnceLock<Traced>; DTYPES]; DTYPES] =
        [const { [const { OnceLock::new() }; DTYPES] }; DTYPES];
    let index =
        |dtype| DType::ALL.iter().position(|&it| it == dtype).expect("all dtypes are listed");
    PROGRAMS[index(from)][index(to)].get_or_init(|| {
        let graph = Graph::default();
        let store = Store::new(graph.input(InputKind::Tensor, from), to);
        graph.finish(&[store]).expect("a copy is well-typed").program
    })
}

fn copy_group<'a>(source: &'a View, target: &'a View) -> Group<'a> {
    Group::new(target.shape(), smallvec![source.into(), target.into()], smallvec![])
}

impl Executor {
    /// Writes the bytes from the first element of a view that has elements to its last.
    pub fn upload(&self, caller: &Caller<'_>, target: &View, bytes: &[u8]) -> Result<()> {
        self.submitter.lock().upload(caller, target, bytes)
    }

    /// Waits for queued work, and reads the bytes from such a view's first element to its last.
    pub fn download(&self, caller: &Caller<'_>, source: &View, bytes: &mut [u8]) -> Result<()> {
        self.submitter.lock().download(caller, source, bytes)
    }

    /// Reads a view's elements in row-major order.
    pub fn read(&self, caller: &Caller<'_>, source: &View, target: &mut [u8]) -> Result<()> {
        if source.numel() == 0 {
            return Ok(());
        } else if source.layout().is_contiguous() {
            return self.download(caller, source, target);
        }
        // The pages that no piece touches cost nothing.
        let (span, size) = (source.byte_span(), source.dtype().size());
        let (mut image, mut locked) = (zeroed::<u8>(span.len())?, self.submitter.lock());
        for piece in pieces(source)? {
            let bytes = piece.byte_span();
            locked.download(
                caller,
                &piece,
                &mut image[bytes.start - span.start..][..bytes.len()],
            )?;
        }
        drop(locked);
        for (element, position) in target.chunks_exact_mut(size).zip(source.layout().positions()) {
            element.copy_from_slice(&image[position as usize * size - span.start..][..size]);
        }
        Ok(())
    }

    /// Reads a few sizes, flags or step counts for an operator. Strict mode allows and counts it.
    pub fn peek(&self, caller: &Caller<'_>, source: &View) -> Result<Vec<Scalar>> {
        self.submitter.lock().state.counters.small_reads += 1;
        let dtype = source.dtype();
        let mut bytes = zeroed(source.numel() as usize * dtype.size())?;
        self.read(caller, source, &mut bytes)?;
        Ok(bytes.chunks_exact(dtype.size()).map(|element| decode(dtype, element)).collect())
    }

    /// One number, in a new storage.
    pub(super) fn constant(
        &self,
        caller: &Caller<'_>,
        number: Scalar,
        dtype: DType,
    ) -> Result<View> {
        let (view, mut bytes) = (self.temporary(caller, &[], dtype)?, Vec::new());
        encode(dtype, number, &mut bytes);
        self.upload(caller, &view, &bytes).map(|()| view)
    }

    /// A copy in a new storage, by any route.
    pub(crate) fn duplicate(&self, caller: &Caller<'_>, source: &View) -> Result<(View, Served)> {
        let layout = source.layout().like(MemoryFormat::Preserve)?;
        let copy = self.allocate(caller, layout, source.dtype())?;
        let served = self.copy(caller, source, &copy)?;
        Ok((copy, served))
    }

    /// Copies, converts and broadcasts, by any route.
    pub(super) fn copy(&self, caller: &Caller<'_>, source: &View, target: &View) -> Result<Served> {
        let program = copy_program(source.dtype(), target.dtype());
        self.launch(caller, program, &[copy_group(source, target)])
    }

    /// As [`copy`](Self::copy), on the host route.
    pub(super) fn copy_on_host(
        &self,
        caller: &Caller<'_>,
        source: &View,
        target: &View,
        reason: &Decline,
    ) -> Result<Served> {
        let program = copy_program(source.dtype(), target.dtype());
        self.launch_on_host(caller, program, &[copy_group(source, target)], reason)
    }

    /// As [`copy`](Self::copy), but in one launch on the device or not at all.
    pub(super) fn stage(&self, caller: &Caller<'_>, source: &View, target: &View) -> Attempt {
        self.copy_natively(caller, source, target, Staging::Forbidden).or_else(|stop| match stop {
            Stop::Declined(_) => {
                let program = copy_program(source.dtype(), target.dtype());
                self.launch_whole(caller, program, &[copy_group(source, target)])
            }
            failure => Err(failure),
        })
    }

    /// A contiguous copy at the start of a storage, unless the device cannot make one.
    pub(super) fn staged(&self, caller: &Caller<'_>, source: &View, dtype: DType) -> Attempt<View> {
        let copy = self.temporary(caller, source.shape(), dtype)?;
        self.stage(caller, source, &copy).map(|()| copy)
    }

    /// Copies, converts and broadcasts with the driver's slot `copy` or its kernel of that name.
    pub fn copy_with_kernel(&self, caller: &Caller<'_>, source: &View, target: &View) -> Attempt {
        self.copy_natively(caller, source, target, Staging::Allowed)
    }

    fn copy_natively(
        &self,
        caller: &Caller<'_>,
        source: &View,
        target: &View,
        staging: Staging,
    ) -> Attempt {
        let (from, to) = (source.layout(), target.layout());
        let same_bytes = self.device().copies()
            && (source.dtype(), from.shape()) == (target.dtype(), to.shape())
            && to.is_dense()
            && (from.strides() == to.strides() || (from.is_contiguous() && to.is_contiguous()))
            && target.overlap(source) == Overlap::Apart;
        if same_bytes && or_declined(self.submitter.lock().copy(caller, source, target))?.is_ok() {
            return Ok(());
        }
        self.copy_by_kernel(caller, source, target, staging)
    }
}
