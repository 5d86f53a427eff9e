//! What a driver declares, and the options that it is opened with.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use opdock_abi::OPDOCK_MAX_RANK;

use crate::program::Opcode;
use crate::property::Field;
use crate::{Constraint, DType, Error, Properties, Result, Type};

/// Defines a struct whose fields are the keys of a property list, each with its default and, where
/// one is named, a builder method that takes that argument.
macro_rules! declaration {
    ($(#[$meta:meta])* $name:ident { $(
        $(#[$doc:meta])*
        $field:ident: $type:ty = $default:expr $(, |$($argument:ident: $taken:ty)?| $value:expr)?;
    )* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $name {
            $($(
                #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
                #[must_use]
                pub fn $field(mut self $(, $argument: $taken)?) -> Self {
                    self.$field = $value;
                    self
                }
            )?)*

            #[doc(hidden)]
            pub fn to_properties(&self) -> Properties {
                let mut properties = Properties::default();
                $(self.$field.write(stringify!($field), &mut properties);)*
                properties
            }

            #[doc(hidden)]
            pub fn from_properties(properties: &Properties) -> Self {
                let mut declared = Self::default();
                $(declared.$field.read(stringify!($field), properties);)*
                declared
            }
        }
    };
}

declaration! {
    /// What the host asks of a device that it opens.
    Options {
        /// The most host threads to compute on.
        threads: Option<usize> = None, |count: usize| Some(count);
        /// Where compiled kernels may be kept.
        cache_folder: Option<PathBuf> = None, |path: impl Into<PathBuf>| Some(path.into());
        /// The host will ask for [`busy_time`](crate::Timing::busy_time).
        profiling: bool = false, | | true;
        /// The vendor's own settings, as the application gave them. Each key is `DRIVER.NAME`.
        vendor: BTreeMap<String, String> = BTreeMap::new();
    }
}

impl Options {
    /// The vendor's setting with that key, such as `acme.clock`, if the application gave it. The
    /// error for a value that is no `T` names the key.
    pub fn parse<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        let parse = |text: &String| {
            let invalid = |cause| format!("the option {key} cannot be {text:?}: {cause}");
            text.parse().map_err(|cause| Error::failed(invalid(cause)))
        };
        self.vendor.get(key).map(parse).transpose()
    }
}

declaration! {
    /// A device that a driver can open.
    DeviceInfo {
        /// The hardware's identity.
        description: String = String::new();
        /// The version of the software beneath the driver.
        runtime_version: String = String::new(), |version: impl Into<String>| version.into();
        /// Bytes in all.
        memory: Option<usize> = None, |bytes: usize| Some(bytes);
        /// Bytes in the largest buffer. The host asks for no more.
        max_allocation: Option<usize> = None, |bytes: usize| Some(bytes);
        /// About the most bytes of temporaries in each block that the host cuts attention,
        /// convolution and the like into. Unless set, it grows with `memory`.
        block_bytes: Option<usize> = None, |bytes: usize| Some(bytes);
        /// The dtypes that its kernels and programs load and store: all, unless set. Any other is
        /// only uploaded and downloaded.
        dtypes: Vec<DType> = DType::ALL.to_vec(), |dtypes: &[DType]| dtypes.to_vec();
        /// The types of the values that it computes with: all, unless set.
        compute_types: Vec<Type> = Type::ALL.to_vec(), |types: &[Type]| types.to_vec();
        /// A subnormal f32 or f64 may be read or written as zero.
        flushes_subnormals: bool = false, | | true;
        /// It computes on the host's own processor, so an accelerator is chosen before it.
        is_cpu: bool = false, | | true;
        /// Why it cannot be opened, and what would help.
        unavailable: Option<String> = None, |reason: impl Into<String>| Some(reason.into());
    }
}

impl DeviceInfo {
    /// A device with that identity.
    pub fn new(description: impl Into<String>) -> Self {
        Self { description: description.into(), ..Self::default() }
    }
}

declaration! {
    /// What a named kernel takes. The defaults ask the least of it.
    KernelInfo {
        /// The operator that it implements.
        name: String = String::new();
        /// The dtypes that it takes: as operands if it is pointwise, else as its first tensor.
        dtypes: Vec<DType> = Vec::new();
        /// It takes any strides. Else every tensor is contiguous.
        strided: bool = false, | | true;
        /// Every tensor's offset is a multiple of this many bytes, a power of two.
        alignment: usize = 1, |bytes: usize| bytes;
        /// The largest rank that it takes.
        max_rank: usize = OPDOCK_MAX_RANK as usize, |rank: usize| rank;
        /// A pointwise kernel's output may be the very view that an input is.
        in_place: bool = false, | | true;
        /// Any operand of a pointwise kernel but the first may be a number.
        immediates: bool = false, | | true;
        /// Interchangeable implementations, the default first.
        variants: Vec<String> = Vec::new(), |names: &[&str]| owned(names);
        /// It is held to the suite's looser bounds.
        reduced_precision: bool = false, | | true;
        /// The extents that it takes. It is never run on others.
        constraints: Vec<Constraint> = Vec::new(), |all: &[Constraint]| all.to_vec();
    }
}

impl KernelInfo {
    /// A kernel for the operator `name`, on contiguous tensors of those dtypes.
    pub fn new(name: impl Into<String>, dtypes: &[DType]) -> Self {
        Self { name: name.into(), dtypes: dtypes.to_vec(), ..Self::default() }
    }
}

declaration! {
    /// The programs that a device runs. The host splits, expands or reroutes a program to fit.
    ProgramInfo {
        /// The instructions that it has, in each of the device's compute types.
        opcodes: Vec<Opcode> = Vec::new();
        /// A program may end in a reduction.
        reductions: bool = false, | | true;
        /// The largest rank of a group; at least 2.
        max_rank: usize = OPDOCK_MAX_RANK as usize, |rank: usize| rank;
        /// The most inputs and outputs together; at least 4.
        max_operands: Option<usize> = None, |count: usize| Some(count);
        /// The most instructions; at least 8.
        max_instructions: Option<usize> = None, |count: usize| Some(count);
        /// Interchangeable implementations, the default first.
        variants: Vec<String> = Vec::new(), |names: &[&str]| owned(names);
        /// It is held to the suite's looser bounds.
        reduced_precision: bool = false, | | true;
        /// In every variant, a product is rounded before an addition, subtraction or sum uses it.
        /// So the host fuses operators with no [`Opcode::Barrier`] between them.
        never_contracts: bool = false, | | true;
        /// It runs [row programs](Opcode::Reduce), whose rows have at most this many elements. The
        /// host cuts any other at each reduction.
        max_row: Option<usize> = None, |elements: usize| Some(elements);
    }
}

impl ProgramInfo {
    /// Programs of those instructions, with no reduction. Pass [`Opcode::ALL`] only if `prepare`
    /// declines an opcode that a later release adds.
    pub fn new(opcodes: &[Opcode]) -> Self {
        Self { opcodes: opcodes.to_vec(), ..Self::default() }
    }
}

declaration! {
    /// A tensor that a call of a plugin's own [`Operator`](crate::Operator) returns.
    OutputInfo {
        /// Its dtype, which must be there.
        dtype: Option<DType> = None;
        /// Its extents. With one of -1 its size depends on the data, and the kernel
        /// [allocates it](crate::KernelCall::allocate_output).
        shape: Vec<i64> = Vec::new();
    }
}

impl OutputInfo {
    /// A contiguous tensor.
    pub fn new(shape: &[i64], dtype: DType) -> Self {
        Self { dtype: Some(dtype), shape: shape.to_vec() }
    }
}

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}
