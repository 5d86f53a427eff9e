//! Seeded fuzzing of the host's parsers. It is a program of its own, since the schemas that it
//! defines count against a limit of the whole process.

mod calls;
mod schemas;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// How many cases to run. `OPDOCK_TEST_SEEDS` multiplies the usual count.
fn cases(usual: u64) -> u64 {
    usual * std::env::var("OPDOCK_TEST_SEEDS").map_or(1, |factor| factor.parse().unwrap())
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// The text with a few stretches cut, repeated, or replaced by a token or any byte.
fn damaged(rng: &mut Rng, text: &str, tokens: &[&str]) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.usize(1..=3) {
        let start = rng.usize(..=bytes.len());
        let stretch = start..bytes.len().min(start + rng.usize(..6));
        let replacement = match rng.u8(..6) {
            0 => Vec::new(),
            1 => bytes[stretch.clone()].repeat(2),
            2 => vec![rng.u8(..)],
            _ => pick(rng, tokens).into(),
        };
        bytes.splice(stretch, replacement);
    }
    bytes
}

/// Runs a check, and names the seed and the input if it, or the parser, panics.
fn naming<T>(seed: u64, input: &[u8], check: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(check))
        .unwrap_or_else(|_| panic!("seed {seed}: {}", String::from_utf8_lossy(input)))
}
