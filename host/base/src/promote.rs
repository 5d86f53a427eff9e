//! ATen's rules of type promotion.

use opdock_plugin::DType;

/// Bool, then integers, then floats.
fn category(dtype: DType) -> u8 {
    u8::from(dtype.is_integer()) + 2 * u8::from(dtype.is_float())
}

/// The smallest dtype of the higher category that suits both.
pub fn promote(a: DType, b: DType) -> DType {
    match (a, b) {
        _ if a == b => a,
        (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I16,
        (DType::F16, DType::BF16) | (DType::BF16, DType::F16) => DType::F32,
        _ => std::cmp::max_by_key(a, b, |&dtype| (category(dtype), dtype.size())),
    }
}

/// Whether a result of dtype `from` may be written to an existing tensor of dtype `to`.
pub fn can_cast(from: DType, to: DType) -> bool {
    category(from) <= category(to)
}

/// How much say an operand has in the result's dtype.
#[derive(Clone, Copy)]
pub enum Priority {
    Dimensioned,
    ZeroDimensional,
    Number,
}

/// The dtype of a result, to which an operand of lower priority contributes only a higher category.
pub fn result_type(operands: impl IntoIterator<Item = (Priority, DType)>) -> Option<DType> {
    let mut by_priority = [None; 3];
    for (priority, dtype) in operands {
        let known: &mut Option<DType> = &mut by_priority[priority as usize];
        *known = Some(known.map_or(dtype, |known| promote(known, dtype)));
    }
    by_priority.into_iter().flatten().reduce(|stronger, weaker| {
        if category(weaker) > category(stronger) { weaker } else { stronger }
    })
}

/// A set of dtypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DTypes(pub u32);

impl DTypes {
    pub const FLOATS: Self = Self::of(&[DType::F16, DType::BF16, DType::F32, DType::F64]);
    pub const INTEGERS: Self =
        Self::of(&[DType::U8, DType::I8, DType::I16, DType::I32, DType::I64]);
    pub const NUMBERS: Self = Self(Self::FLOATS.0 | Self::INTEGERS.0);
    pub const ALL: Self = Self::of(DType::ALL);
    /// The integers and bool.
    pub const BITS: Self = Self(Self::ALL.0 & !Self::FLOATS.0);

    pub const fn of(dtypes: &[DType]) -> Self {
        match dtypes {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << first.code() | Self::of(rest).0),
        }
    }

    #[inline]
    pub fn contains(self, dtype: DType) -> bool {
        self.0 >> dtype.code() & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = DType> {
        DType::ALL.iter().copied().filter(move |&dtype| self.contains(dtype))
    }

    /// Refuses an operand of any other dtype.
    pub fn check(self, dtype: DType, name: &str) -> crate::Result<()> {
        crate::ensure!(
            self.contains(dtype),
            "{name} must be {}, not {dtype}",
            self.iter().map(DType::name).collect::<Vec<_>>().join(" or ")
        );
        Ok(())
    }
}
