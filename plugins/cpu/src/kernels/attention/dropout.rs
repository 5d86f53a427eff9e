//! Dropout's factors, from Philox4x32-10 as the header specifies.

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const ROUNDS: usize = 10;
/// The bits of one word.
const LOW: u64 = u32::MAX as u64;

pub(super) struct Dropout {
    round_keys: [[u64; 2]; ROUNDS],
    call: u64,
    /// A weight is dropped if its word is less.
    threshold: i64,
    factor: f32,
}

impl Dropout {
    /// None if it drops nothing.
    pub(super) fn new(p: f64, seed: i64, call: i64) -> Option<Self> {
        let key = [seed as u32, (seed >> 32) as u32];
        let round_key = |round: usize, half: usize| {
            key[half].wrapping_add(KEY_STEPS[half].wrapping_mul(round as u32)).into()
        };
        (p > 0.0).then(|| Self {
            round_keys: std::array::from_fn(|round| [0, 1].map(|half| round_key(round, half))),
            call: call as u64,
            threshold: (p * (LOW + 1) as f64) as i64,
            factor: (1.0 - p).recip() as f32,
        })
    }

    /// Writes the factors of the weights from index `first` on.
    #[inline(always)]
    pub(super) fn factors(&self, first: u64, factors: &mut [f32]) {
        // A word is the low half of a u64, which is how vectors multiply without shuffles.
        for (offset, factor) in factors.iter_mut().enumerate() {
            let index = first.wrapping_add(offset as u64);
            let [mut a, mut b, mut c, mut d] = [index, index >> 32, self.call, self.call >> 32];
            for [left_key, right_key] in self.round_keys {
                let (left, right) = ((c & LOW) * MULTIPLIERS[1], (a & LOW) * MULTIPLIERS[0]);
                [a, b, c, d] =
                    [left >> 32 ^ b ^ left_key, left, right >> 32 ^ d ^ right_key, right];
            }
            *factor = if ((a & LOW) as i64) < self.threshold { 0.0 } else { self.factor };
        }
    }
}
