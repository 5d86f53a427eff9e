//! The call format: one operator call, or its reply, as a line of JSON. `docs/calls.md` specifies it.
//!
//! Elements go from the line to their dtype's bytes, and from those to the output, with no tree of
//! JSON values between. So a call's memory follows its data.

mod format;
mod limit;
mod memory;
#[doc(hidden)]
pub mod plain;
mod read;
mod spread;
mod write;

use std::io::{self, BufRead, Read, Write};

use opdock_base::invalid;
use write::Reply;

use crate::{Device, Result, Route};

/// The most bytes in one call.
pub const MAX_LINE_BYTES: usize = 64 << 20;

/// Answers each call in `input` with a line of `output`, flushed. Blank lines are passed over,
/// and a call that is spread over several lines gets one error.
pub fn serve(device: &Device, mut input: impl BufRead, output: impl Write) -> io::Result<()> {
    // A reply is written in pieces as small as one element.
    let mut output = io::BufWriter::new(output);
    let mut is_in_spread_call = false;
    while let Some(line) = next_line(&mut input)? {
        let reply = match &line {
            Ok(line) if trimmed(line).is_empty() => continue,
            Ok(line) if is_in_spread_call && spread::continues(line) => {
                is_in_spread_call = !line.starts_with(b"}");
                continue;
            }
            Ok(line) => answer(device, trimmed(line)),
            Err(error) => Reply::refusal(error.clone()),
        };
        is_in_spread_call =
            reply.is_invalid() && line.is_ok_and(|line| spread::begins(trimmed(&line)));
        serde_json::to_writer(&mut output, &reply)?;
        writeln!(output)?;
        output.flush()?;
    }
    Ok(())
}

/// The next line, or why it was skipped. `None` at the end of the input.
fn next_line(input: &mut impl BufRead) -> io::Result<Option<Result<Vec<u8>>>> {
    const FIRST_PIECE_BYTES: usize = 1 << 12;
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        let piece = line.len().max(FIRST_PIECE_BYTES).min(MAX_LINE_BYTES + 1 - line.len());
        let room = match piece {
            0 => Err(invalid!("the line is over the limit of {MAX_LINE_BYTES} bytes")),
            _ => memory::reserve(&mut line, piece, "for the line"),
        };
        if let Err(error) = room {
            input.skip_until(b'\n')?;
            return Ok(Some(Err(error)));
        }
        if input.take(piece as u64).read_until(b'\n', &mut line)? == 0 {
            break;
        }
    }
    Ok((!line.is_empty()).then_some(Ok(line)))
}

fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

fn answer(device: &Device, line: &[u8]) -> Reply {
    let (call, storages) = match read::call(device, line) {
        Ok(read) => read,
        Err(error) => return Reply::refusal(error),
    };
    let outcome = limit::check_ahead(&call, device, &storages).and_then(|()| {
        let (results, route) = Route::of(|| call.run(device, &storages));
        let results = results?;
        device.synchronize()?;
        limit::check_results(&results)?;
        Ok((results, route))
    });
    Reply::download(outcome, &storages)
}
