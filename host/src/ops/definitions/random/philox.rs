//! Philox4x32-10 as a program, after Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
//! easy as 1, 2, 3" (SC 2011).

use opdock_plugin::Type::{I64, U32, U64};

use crate::ops::device::RandomStream;
use crate::ops::program::{Builder, Expr};

const ROUNDS: usize = 10;
const MULTIPLIERS: [i64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// 128 random bits for each element, as four u32.
#[derive(Clone, Copy)]
pub(super) struct Bits<'g>(pub(super) [Expr<'g>; 4]);

impl<'g> Bits<'g> {
    pub(super) fn new(program: &'g Builder, stream: RandomStream, shape: &[i64]) -> Self {
        Self::at(program.index(shape), stream)
    }

    /// The counter is `index` and then the stream's index, and the key is the seed, low words first.
    pub(super) fn at(index: Expr<'g>, stream: RandomStream) -> Self {
        let low = index.cast(U32);
        let word = |number: u32| low.like(i64::from(number));
        let [third, fourth] = halves(stream.index).map(word);
        let [m0, m1] = MULTIPLIERS.map(|multiplier| low.like(multiplier));
        let mut counter = [low, (index >> 32).cast(U32), third, fourth];
        let mut key = halves(stream.seed);
        for _ in 0..ROUNDS {
            let ([a, b, c, d], [k0, k1]) = (counter, key.map(word));
            counter = [c.mul_high(m1) ^ b ^ k0, c * m1, a.mul_high(m0) ^ d ^ k1, a * m0];
            key = [0, 1].map(|half| key[half].wrapping_add(KEY_STEPS[half]));
        }
        Self(counter)
    }

    /// The same bits as two u64, with earlier words in the higher places.
    pub(super) fn wide(self) -> [Expr<'g>; 2] {
        let [a, b, c, d] = self.0.map(|word| word.cast(U64));
        [a << 32 | b, c << 32 | d]
    }

    /// An i64 in `0..count`: all the bits read as a fraction of `count`, so that no value is more
    /// likely than another by over 2⁻⁶⁴ of its chance.
    pub(super) fn scaled(self, count: Expr<'g>) -> Expr<'g> {
        let ([high, low], count) = (self.wide(), count.cast(U64));
        let remainder = high * count;
        let carry = (remainder + low.mul_high(count)).lt(remainder);
        (high.mul_high(count) + carry.cast(U64)).cast(I64)
    }

    /// As [`scaled`](Self::scaled), for a count from 1 to 2⁶⁴. The result wraps.
    pub(super) fn below(self, count: u128) -> Expr<'g> {
        let (first, bits) = (self.0[0], i64::from(count.ilog2()));
        match count.is_power_of_two() {
            true if bits <= 32 => (first >> (32 - bits)).cast(I64),
            true => (self.wide()[0] >> (64 - bits)).cast(I64),
            false => self.scaled(first.cast(U64).like(count as i64)),
        }
    }
}

fn halves(number: u64) -> [u32; 2] {
    [number as u32, (number >> 32) as u32]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Runtime, Tensor};

    /// Counter, key and result: the `philox4x32 10` lines of `tests/kat_vectors` in D. E. Shaw
    /// Research's Random123.
    const KNOWN_ANSWERS: [([u32; 4], [u32; 2], [u32; 4]); 3] = [
        ([0; 4], [0; 2], [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
        ([u32::MAX; 4], [u32::MAX; 2], [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
        (
            [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344],
            [0xa4093822, 0x299f31d0],
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1],
        ),
    ];

    #[test]
    fn gives_the_published_answers() -> crate::Result<()> {
        let joined = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        for name in ["reference"].into_iter().chain(cfg!(feature = "cpu").then_some("cpu")) {
            let device = Runtime::new().device(name)?;
            for ([a, b, c, d], [k0, k1], answer) in KNOWN_ANSWERS {
                let program = Builder::new(&device);
                let index = Tensor::from_slice(&device, &[joined(a, b) as i64], &[1])?;
                let stream = RandomStream { seed: joined(k0, k1), index: joined(c, d) };
                let bits = Bits::at(program.load(&index), stream);
                let words = program.map_many(bits.0.map(|word| (word, DType::I64)))?;
                for (word, expected) in words.iter().zip(answer) {
                    assert_eq!(word.to_vec::<i64>()?, [i64::from(expected)], "on {name}");
                }
            }
        }
        Ok(())
    }
}
