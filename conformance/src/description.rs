//! What a driver declares, as it travels from the process that has loaded it.

use std::iter::once;

use anyhow::ensure;
use opdock::certificate::Subject;
use opdock::internal::testing;
use opdock::{DType, KernelInfo};
use opdock_driver::{Ability, Device, ProgramClaim};
use opdock_plugin::program::Opcode;
use opdock_plugin::{Constraint, Type};
use serde::{Deserialize, Serialize};

use crate::case::{Call, PROGRAMS, ROW_PROGRAMS};
use crate::defined::Defined;
use crate::oracle::Rules;
use crate::{constraints, names};

/// Taken for the memory of a device that declares none.
const MODEST_MEMORY: usize = 20 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) subject: Subject,
    #[serde(with = "names")]
    pub(crate) dtypes: Vec<DType>,
    pub(crate) kernels: Vec<Declared>,
    pub(crate) programs: Option<Limits>,
    /// The names of its optional groups of slots.
    pub(crate) abilities: Vec<String>,
    /// A core kernel's constraints send some calls to the host route, whatever the samples do.
    pub(crate) has_calls_that_never_fit: bool,
    /// The schemas of the operators that its plugin brings.
    pub(crate) schemas: Vec<String>,
    /// Those of its kernels' operators that the vendor has defined for the suite.
    #[serde(skip)]
    pub(crate) defined: Vec<Defined>,
    /// The largest buffer that is worth asking for.
    largest: usize,
    flushes_subnormals: bool,
}

/// A kernel, the programs, or the row programs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Declared {
    pub(crate) name: String,
    /// Those that the host may call it with.
    #[serde(with = "names")]
    pub(crate) dtypes: Vec<DType>,
    pub(crate) strided: bool,
    pub(crate) alignment: usize,
    pub(crate) max_rank: usize,
    #[serde(with = "constraints")]
    pub(crate) constraints: Vec<Constraint>,
    pub(crate) in_place: bool,
    pub(crate) immediates: bool,
    pub(crate) variants: Vec<String>,
    pub(crate) reduced_precision: bool,
    /// The longest row, if these are the row programs.
    pub(crate) max_row: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) declared: Declared,
    /// Row programs are claims of their own, since the host can do without them.
    pub(crate) rows: Option<Declared>,
    #[serde(with = "names")]
    pub(crate) opcodes: Vec<Opcode>,
    #[serde(with = "names")]
    pub(crate) types: Vec<Type>,
    pub(crate) reductions: bool,
    pub(crate) never_contracts: bool,
    pub(crate) max_operands: usize,
    pub(crate) max_instructions: usize,
}

impl Declared {
    pub(crate) fn new(kernel: &KernelInfo, stored: &[DType]) -> Self {
        let claimed = |dtype: &DType| kernel.dtypes.contains(dtype) && stored.contains(dtype);
        Self {
            name: kernel.name.clone(),
            dtypes: DType::ALL.iter().copied().filter(claimed).collect(),
            strided: kernel.strided,
            alignment: kernel.alignment,
            max_rank: kernel.max_rank.min(opdock::MAX_RANK),
            constraints: kernel.constraints.clone(),
            in_place: kernel.in_place,
            immediates: kernel.immediates,
            variants: kernel.variants.clone(),
            reduced_precision: kernel.reduced_precision,
            max_row: None,
        }
    }

    pub(crate) fn variant_count(&self) -> u32 {
        self.variants.len().max(1) as u32
    }
}

impl Description {
    pub(crate) fn of(device: &Device) -> opdock::Result<Self> {
        let info = device.info();
        let programs = device.claims().programs().map(|ProgramClaim { info: programs, .. }| {
            let mut kernel = KernelInfo::new(PROGRAMS, DType::ALL)
                .strided()
                .in_place()
                .max_rank(programs.max_rank);
            kernel.dtypes.retain(|dtype| info.compute_types.contains(&dtype.loads_as()));
            (kernel.variants, kernel.reduced_precision) =
                (programs.variants.clone(), programs.reduced_precision);
            let declared = Declared::new(&kernel, &info.dtypes);
            let rows = programs.max_row.map(|elements| {
                let (name, max_row) = (ROW_PROGRAMS.into(), Some(elements));
                let mut rows = Declared { name, max_row, ..declared.clone() };
                // A bool is reduced only as an i32.
                if !programs.opcodes.contains(&Opcode::Cast) || !rows.dtypes.contains(&DType::I32) {
                    rows.dtypes.retain(|&dtype| dtype != DType::Bool);
                }
                rows
            });
            Limits {
                declared,
                rows,
                opcodes: programs.opcodes.clone(),
                types: info.compute_types.clone(),
                reductions: programs.reductions,
                never_contracts: programs.never_contracts,
                max_operands: programs.max_operands.unwrap_or(usize::MAX),
                max_instructions: programs.max_instructions.unwrap_or(usize::MAX),
            }
        });
        let kernels = device.claims().kernels().iter();
        // The slot belongs to the driver, and a device that cannot tell declines.
        let tells_free_memory = || !matches!(device.free_memory(), Ok(None));
        let abilities = Ability::ALL.into_iter().filter(|&it| {
            device.claims().has(it) && (it != Ability::FreeMemory || tells_free_memory())
        });
        let never_fit = kernels.clone().any(|it| testing::has_calls_that_never_fit(&it.info));
        let half = info.memory.unwrap_or(MODEST_MEMORY) / 2;
        Ok(Self {
            subject: testing::subject(device)?,
            dtypes: info.dtypes.clone(),
            kernels: kernels.map(|claim| Declared::new(&claim.info, &info.dtypes)).collect(),
            programs,
            abilities: abilities.map(|ability| ability.name().into()).collect(),
            has_calls_that_never_fit: never_fit,
            schemas: device.plugin().schemas()?,
            defined: Vec::new(),
            largest: info.max_allocation.map_or(half, |bytes| bytes.min(half)),
            flushes_subnormals: info.flushes_subnormals,
        })
    }

    /// Refuses a definition that is for none of its kernels, or that has another schema than its own.
    pub(crate) fn with_defined(self, defined: Vec<Defined>) -> anyhow::Result<Self> {
        for Defined { operator, .. } in &defined {
            let name = operator.name();
            ensure!(
                self.kernels.iter().any(|it| it.name == name),
                "the driver has no kernel {name}"
            );
            for own in self.schemas.iter().filter_map(|schema| crate::case::operator(schema).ok()) {
                let agrees = own.name() != name || own.schema() == operator.schema();
                ensure!(agrees, "the driver gives {name} another schema: {}", own.schema());
            }
        }
        Ok(Self { defined, ..self })
    }

    pub(crate) fn defined(&self, kernel: &str) -> Option<&Defined> {
        self.defined.iter().find(|defined| defined.operator.name() == kernel)
    }

    pub(crate) fn can_hold(&self, bytes: usize) -> bool {
        bytes < self.largest
    }

    pub(crate) fn declared(&self) -> impl Iterator<Item = &Declared> {
        let programs = self.programs.iter().flat_map(|it| once(&it.declared).chain(&it.rows));
        programs.chain(&self.kernels)
    }

    /// The bounds that a call is held to.
    pub(crate) fn rules(&self, call: &Call) -> Rules {
        let declared = self.declared().find(|declared| declared.name == call.kernel());
        Rules {
            reduced_precision: declared.is_some_and(|declared| declared.reduced_precision),
            flushes_subnormals: self.flushes_subnormals,
            never_contracts: matches!(call, Call::Launch { .. })
                && self.programs.as_ref().is_some_and(|limits| limits.never_contracts),
            ..Rules::of(call)
        }
    }
}
