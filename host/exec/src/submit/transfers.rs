//! Copies between a device and the host's memory.
//!
//! A pinned block is no storage, so a *token* stands for its content in the record of failure.

use std::ops::Range;

use opdock_base::{Error, Result, or_declined};
use opdock_driver::{Pinned, Stream, Strided};

use super::Locked;
use crate::caller::Caller;
use crate::observer::Activity;
use crate::storage::View;
use crate::tape::Obstacle;

const READS: Obstacle = "it reads from the device";

impl Locked<'_> {
    /// Writes the bytes from a view's first element to its last.
    pub(crate) fn upload(
        &mut self,
        caller: &Caller<'_>,
        target: &View,
        bytes: &[u8],
    ) -> Result<()> {
        let (span, caller) = (target.byte_span(), &Caller { operator: "upload", ..*caller });
        assert_eq!(span.len(), bytes.len(), "an upload fits its view");
        self.transfer(caller, Activity::Upload(bytes.len()), (None, Some(target)), |stream| {
            stream.upload(target.buffer(), span.start, bytes)
        })?;
        self.state.counters.bytes_uploaded += bytes.len() as u64;
        Ok(())
    }

    /// Waits for queued work, and reads the bytes from a view's first element to its last.
    pub(crate) fn download(
        &mut self,
        caller: &Caller<'_>,
        source: &View,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.submitter.recorder.spoil(READS);
        if self.state.failures.in_flight() > 0 {
            self.settle()?;
        }
        let (span, caller) = (source.byte_span(), &Caller { operator: "download", ..*caller });
        assert_eq!(span.len(), bytes.len(), "a download fits its view");
        self.make_ready(caller, [source].into_iter(), [].into_iter())?;
        let done = self.timed(Activity::Download(span.len()), |locked| {
            locked.retried(caller, |stream| {
                Ok(stream.download(source.buffer(), span.start, bytes)?)
            })
        });
        or_declined(done)?.expect("a download fails where another slot would decline");
        self.state.counters.bytes_downloaded += span.len() as u64;
        Ok(())
    }

    /// Copies a range of a block to a view whose span is as long.
    pub(crate) fn upload_pinned(
        &mut self,
        caller: &Caller<'_>,
        target: &View,
        (block, range): (&mut Pinned, Range<usize>),
        token: Option<&View>,
    ) -> Result<()> {
        // Making room in the record later would poison the token unseen.
        self.make_room()?;
        if let Some(cause) = token.and_then(|it| self.state.failures.obstacle(it.storage(), false))
        {
            return Err(Error::unwritten(cause.clone()));
        }
        let (caller, start) = (&Caller { operator: "upload", ..*caller }, target.byte_span().start);
        self.transfer(caller, Activity::Upload(range.len()), (None, Some(target)), |stream| {
            stream.upload_pinned((target.buffer(), start), block, range.clone())
        })?;
        self.state.failures.extend_latest(token, None);
        self.state.counters.bytes_uploaded += range.len() as u64;
        Ok(())
    }

    /// Copies a view's span to a range of a block that is as long.
    pub(crate) fn download_pinned(
        &mut self,
        caller: &Caller<'_>,
        (block, range): (&mut Pinned, Range<usize>),
        source: &View,
        token: &View,
    ) -> Result<()> {
        let (caller, start) =
            (&Caller { operator: "download", ..*caller }, source.byte_span().start);
        self.transfer(caller, Activity::Download(range.len()), (Some(source), None), |stream| {
            stream.download_pinned(block, range.clone(), (source.buffer(), start))
        })?;
        self.state.failures.extend_latest(None, Some(token));
        self.state.counters.bytes_downloaded += range.len() as u64;
        Ok(())
    }

    /// Submits a copy that reads or writes one view, and that the driver may not decline.
    fn transfer(
        &mut self,
        caller: &Caller<'_>,
        activity: Activity<'_>,
        (read, written): (Option<&View>, Option<&View>),
        mut copy: impl FnMut(&mut Stream) -> Result<()>,
    ) -> Result<()> {
        self.submitter.recorder.spoil(if read.is_some() { READS } else { "it uploads data" });
        let done = self.timed(activity, |locked| {
            let (reads, writes) = (read.into_iter(), written.into_iter());
            locked.submit(caller, reads, writes, &mut [], |stream, _| Ok(copy(stream)?))
        });
        or_declined(done)?.expect("a transfer fails where another slot would decline");
        Ok(())
    }
}
