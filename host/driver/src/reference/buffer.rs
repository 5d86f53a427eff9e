//! The reference's memory, and how elements lie in it.

use bytemuck::{bytes_of, pod_read_unaligned as read};
use half::{bf16, f16};
use opdock_plugin::{DType, Error, Result};
use parking_lot::RwLock;

use super::word::{Word, real};

/// Operands may share a buffer, so drop a [`reader`](Self::reader) before any other access.
pub(super) struct Buffer(RwLock<Box<[u8]>>);

impl Buffer {
    /// The system zeroes a page when it is first touched, so a huge buffer costs little.
    pub(super) fn zeroed(bytes: usize) -> Result<Self> {
        let memory = bytemuck::try_zeroed_slice_box(bytes)
            .map_err(|()| Error::out_of_memory(format_args!("cannot allocate {bytes} bytes")))?;
        Ok(Self(RwLock::new(memory)))
    }

    pub(super) fn upload(&self, offset: usize, source: &[u8]) {
        self.0.write()[offset..][..source.len()].copy_from_slice(source);
    }

    pub(super) fn download(&self, offset: usize, target: &mut [u8]) {
        target.copy_from_slice(&self.0.read()[offset..][..target.len()]);
    }

    /// A function from a position, in elements, to the value there. It holds a read lock.
    pub(super) fn reader(&self, dtype: DType) -> impl Fn(i64) -> Word {
        let (memory, size) = (self.0.read(), dtype.size());
        move |position| decode(dtype, &memory[position as usize * size..][..size])
    }

    /// Writes each value at its position, in elements.
    pub(super) fn store(&self, dtype: DType, elements: impl IntoIterator<Item = (i64, Word)>) {
        let (mut memory, size) = (self.0.write(), dtype.size());
        for (position, value) in elements {
            encode(dtype, value, &mut memory[position as usize * size..][..size]);
        }
    }
}

/// `value`, stored as `dtype` and loaded again.
pub(super) fn narrowed(dtype: DType, value: Word) -> Word {
    let element = &mut [0; size_of::<Word>()][..dtype.size()];
    encode(dtype, value, element);
    decode(dtype, element)
}

/// The value of an element in memory.
#[inline(always)]
pub fn decode(dtype: DType, element: &[u8]) -> Word {
    match dtype {
        DType::Bool => (element[0] != 0).into(),
        DType::U8 => element[0].into(),
        DType::I8 => read::<i8>(element) as Word,
        DType::I16 => read::<i16>(element) as Word,
        DType::I32 => read::<i32>(element) as Word,
        DType::F16 => read::<f16>(element).to_f64().to_bits(),
        DType::BF16 => read::<bf16>(element).to_f64().to_bits(),
        DType::F32 => f64::from(read::<f32>(element)).to_bits(),
        DType::I64 | DType::F64 => read(element),
        _ => unimplemented!("the reference lacks the dtype {dtype}"),
    }
}

/// f16 and bf16 are rounded from f32, the type that they are computed in.
#[inline(always)]
pub fn encode(dtype: DType, value: Word, element: &mut [u8]) {
    match dtype {
        DType::Bool | DType::U8 | DType::I8 => element[0] = value as u8,
        DType::I16 => element.copy_from_slice(bytes_of(&(value as i16))),
        DType::I32 => element.copy_from_slice(bytes_of(&(value as i32))),
        DType::F16 => element.copy_from_slice(bytes_of(&f16::from_f32(real(value) as f32))),
        DType::BF16 => element.copy_from_slice(bytes_of(&bf16::from_f32(real(value) as f32))),
        DType::F32 => element.copy_from_slice(bytes_of(&(real(value) as f32))),
        DType::I64 | DType::F64 => element.copy_from_slice(bytes_of(&value)),
        _ => unimplemented!("the reference lacks the dtype {dtype}"),
    }
}
