//! Elements in the suite's own memory.

use crate::internal::testing::plain;
use crate::{DType, Scalar, Tensor};
use opdock_driver::reference::arithmetic::{decode, encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::{ByteBuf, Bytes};
use serde_json::Value as Json;

use super::View;
use crate::check::names::Name;

#[derive(Clone, PartialEq)]
pub struct Storage {
    pub dtype: DType,
    pub bytes: Vec<u8>,
    pub gap: Option<Gap>,
}

/// On the device, the elements from `at` on lie `length` further. So a small case has huge offsets
/// and strides. A view crosses the gap along one dimension of two elements, or not at all.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub at: i64,
    pub length: i64,
}

/// A contiguous tensor.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub shape: Vec<i64>,
    pub elements: Storage,
}

/// The reference's form of a value is a word: the bits of an f64, or else an i64.
pub fn number(dtype: DType, word: u64) -> Scalar {
    match dtype {
        DType::Bool => (word != 0).into(),
        _ if dtype.is_float() => f64::from_bits(word).into(),
        _ => (word as i64).into(),
    }
}

/// The inverse of [`number`].
fn word(dtype: DType, number: Scalar) -> u64 {
    if dtype.is_float() { number.to_f64().to_bits() } else { number.to_i64() as u64 }
}

impl Storage {
    pub fn new(dtype: DType, bytes: Vec<u8>) -> Self {
        Self { dtype, bytes, gap: None }
    }

    pub fn from_words(dtype: DType, words: impl ExactSizeIterator<Item = u64>) -> Self {
        let mut storage = Self::new(dtype, vec![0; words.len() * dtype.size()]);
        words.enumerate().for_each(|(position, word)| storage.set(position, word));
        storage
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn element(&self, position: usize) -> &[u8] {
        &self.bytes[position * self.dtype.size()..][..self.dtype.size()]
    }

    #[inline]
    pub fn element_mut(&mut self, position: usize) -> &mut [u8] {
        &mut self.bytes[position * self.dtype.size()..][..self.dtype.size()]
    }

    pub fn get(&self, position: usize) -> u64 {
        decode(self.dtype, self.element(position))
    }

    pub fn set(&mut self, position: usize, word: u64) {
        encode(self.dtype, word, self.element_mut(position));
    }

    /// The elements of a view of it.
    pub fn read(&self, view: &View) -> Vec<u64> {
        view.positions().map(|position| self.get(position)).collect()
    }

    /// As in the call format.
    pub fn data(&self) -> Vec<Json> {
        let element = |at| plain::write_element(number(self.dtype, self.get(at)), self.dtype);
        (0..self.len()).map(element).collect()
    }

    /// Where an element lies on the device.
    pub fn place(&self, position: i64) -> i64 {
        position + self.gap.filter(|gap| position >= gap.at).map_or(0, |gap| gap.length)
    }
}

impl Block {
    pub fn download(tensor: &Tensor) -> crate::Result<Self> {
        let elements = Storage::new(tensor.dtype(), tensor.to_bytes()?);
        Ok(Self { shape: tensor.shape().to_vec(), elements })
    }
}

/// A storage with its elements as numbers in a file, and as bytes between processes.
#[derive(Serialize, Deserialize)]
struct Written<D> {
    dtype: Name<DType>,
    data: D,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gap: Option<Gap>,
}

impl Serialize for Storage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (dtype, gap) = (Name(self.dtype), self.gap);
        if serializer.is_human_readable() {
            Written { dtype, data: self.data(), gap }.serialize(serializer)
        } else {
            Written { dtype, data: Bytes::new(&self.bytes), gap }.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Storage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            let Written::<ByteBuf> { dtype, data, gap } = Written::deserialize(deserializer)?;
            return Ok(Self { dtype: dtype.0, bytes: data.into_vec(), gap });
        }
        let Written::<Vec<Json>> { dtype, data, gap } = Written::deserialize(deserializer)?;
        let words = data.iter().map(|json| match plain::read_element(json) {
            Some(number) => Ok(word(dtype.0, number)),
            None => Err(de::Error::custom(format_args!("{json} is not an element"))),
        });
        let words = words.collect::<Result<Vec<_>, _>>()?;
        Ok(Self { gap, ..Self::from_words(dtype.0, words.into_iter()) })
    }
}
