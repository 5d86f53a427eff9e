//! The extents that a kernel takes.

use std::fmt;

use opdock_abi::OPDOCK_MAX_RANK;

use crate::property::{Encoded, Property};
use crate::{Error, List, Properties, Result, Value};

/// A limit on one dimension of a kernel's tensor argument. See
/// [`OPDOCK_SUBJECT_KERNEL`](crate::abi::OPDOCK_SUBJECT_KERNEL).
///
/// ```
/// use opdock_plugin::{Constraint, DType, KernelInfo};
///
/// // a is [B, M, K], and b is [B, K, N].
/// let tiled = KernelInfo::new("core::matmul", &[DType::F16]).constraints(&[
///     Constraint::on(0, 1).multiple_of(64),
///     Constraint::on(0, 2).multiple_of(64).at_most(4096),
///     Constraint::on(1, 2).multiple_of(64),
/// ]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Constraint {
    /// The argument's index. In a list, it holds for each tensor.
    pub argument: usize,
    /// If negative, it counts from the end.
    pub dimension: i64,
    /// What the kernel takes there.
    pub extents: Extents,
}

/// The multiples of a number, within two bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extents {
    /// Each is a multiple of this.
    pub multiple: i64,
    /// None is below this.
    pub least: i64,
    /// None is above this.
    pub greatest: Option<i64>,
}

impl Constraint {
    /// One that allows every extent, until it is narrowed.
    pub const fn on(argument: usize, dimension: i64) -> Self {
        Self { argument, dimension, extents: Extents::ANY }
    }

    /// The extent is a multiple of this.
    #[must_use]
    pub const fn multiple_of(mut self, multiple: i64) -> Self {
        self.extents.multiple = multiple;
        self
    }

    /// The extent is this or more.
    #[must_use]
    pub const fn at_least(mut self, extent: i64) -> Self {
        self.extents.least = extent;
        self
    }

    /// The extent is this or less.
    #[must_use]
    pub const fn at_most(mut self, extent: i64) -> Self {
        self.extents.greatest = Some(extent);
        self
    }

    /// The index of its dimension in a tensor of that rank, unless the tensor lacks it.
    pub fn dimension_in(&self, rank: usize) -> Option<usize> {
        let index = self.dimension + if self.dimension < 0 { rank as i64 } else { 0 };
        usize::try_from(index).ok().filter(|&index| index < rank)
    }

    /// The extent that it is about, in a tensor of that shape.
    pub fn extent_of(&self, shape: &[i64]) -> i64 {
        self.dimension_in(shape.len()).map_or(1, |index| shape[index])
    }

    /// Whether a tensor of that shape meets it.
    pub fn admits(&self, shape: &[i64]) -> bool {
        self.extents.contains(self.extent_of(shape))
    }

    /// Declines a call whose arguments do not meet it.
    pub(crate) fn check<B>(&self, arguments: &List<'_, B>) -> Result<()> {
        let check = |value| match value {
            Value::Tensor(tensor) if !self.admits(tensor.shape) => Err(Error::declined(
                format_args!("it needs {self}, not {}", self.extent_of(tensor.shape)),
            )),
            _ => Ok(()),
        };
        match arguments.get(self.argument)? {
            Value::List(list) => (0..list.len()).try_for_each(|index| check(list.get(index)?)),
            single => check(single),
        }
    }

    /// The constraints among a kernel's properties, or what is wrong with them.
    #[doc(hidden)]
    pub fn declared_in(properties: &Properties) -> std::result::Result<Vec<Self>, String> {
        properties.get("constraints").map_or(Ok(Vec::new()), Self::parse_all)
    }

    fn parse_all(property: &Property) -> std::result::Result<Vec<Self>, String> {
        let Property::Integers(integers) = property else {
            return Err("its constraints are not a list of integers".into());
        };
        let (whole, []) = integers.as_chunks() else {
            let count = integers.len();
            return Err(format!("its constraints have {count} integers, and each takes five"));
        };
        let parse = |&integers| {
            Self::parse(integers).map_err(|cause| format!("its constraint {integers:?} {cause}"))
        };
        whole.iter().map(parse).collect()
    }

    fn parse(integers: [i64; 5]) -> std::result::Result<Self, &'static str> {
        let [argument, dimension, multiple, least, greatest] = integers;
        let argument = usize::try_from(argument).map_err(|_| "names a negative argument")?;
        let extents = Extents { multiple, least, greatest: Some(greatest).filter(|&it| it != 0) };
        let rank = i64::from(OPDOCK_MAX_RANK);
        if !(-rank..rank).contains(&dimension) {
            Err("names a dimension that no tensor has")
        } else if multiple < 1 {
            Err("has a multiple below 1")
        } else if least < 0 {
            Err("has a negative least extent")
        } else if extents.round_up(1).is_none() {
            Err("allows no extent")
        } else {
            Ok(Self { argument, dimension, extents })
        }
    }
}

impl Extents {
    /// Every extent.
    pub const ANY: Self = Self { multiple: 1, least: 1, greatest: None };

    /// Whether that extent is one of them.
    pub fn contains(&self, extent: i64) -> bool {
        self.round_up(extent) == Some(extent)
    }

    /// The least of them that is `extent` or more, if there is one.
    pub fn round_up(&self, extent: i64) -> Option<i64> {
        let extent = extent.max(self.least).max(1);
        let multiples = (extent - 1).checked_div(self.multiple)? + 1;
        let rounded = multiples.checked_mul(self.multiple)?;
        self.greatest.is_none_or(|greatest| rounded <= greatest).then_some(rounded)
    }

    /// The greatest of them, if they have a bound.
    pub fn last(&self) -> Option<i64> {
        self.greatest.and_then(|greatest| Some(greatest - greatest.checked_rem(self.multiple)?))
    }

    /// Those that are in both, unless there are none.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let (mut divisor, mut rest) = (self.multiple, other.multiple);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let both = Self {
            multiple: self.multiple.checked_div(divisor)?.checked_mul(other.multiple)?,
            least: self.least.max(other.least),
            greatest: self.greatest.into_iter().chain(other.greatest).min(),
        };
        both.round_up(1).map(|_| both)
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { argument, dimension, extents } = self;
        write!(f, "dimension {dimension} of argument {argument} to be {extents}")
    }
}

impl fmt::Display for Extents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.multiple > 1).then(|| format!("a multiple of {}", self.multiple)),
            (self.least > 1).then(|| format!("at least {}", self.least)),
            self.greatest.map(|greatest| format!("at most {greatest}")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        f.write_str(&if parts.is_empty() { "anything".into() } else { parts.join(" and ") })
    }
}

impl Encoded for Vec<Constraint> {
    fn encode(&self) -> Option<Property> {
        let integers = self.iter().flat_map(|&Constraint { argument, dimension, extents }| {
            // In the ABI 0 means no bound, so a bound of 0 travels as another that allows nothing.
            let greatest = extents.greatest.map_or(0, |bound| if bound == 0 { -1 } else { bound });
            [argument as i64, dimension, extents.multiple, extents.least, greatest]
        });
        (!self.is_empty()).then(|| Property::Integers(integers.collect()))
    }

    fn decode(property: &Property) -> Option<Self> {
        Constraint::parse_all(property).ok()
    }
}
