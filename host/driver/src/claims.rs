//! The kernels and programs that a device's driver declares, and which of them are switched on.

use std::sync::atomic::{AtomicU32, Ordering};

use opdock_base::Decline;
use opdock_base::promote::DTypes;
use opdock_plugin::abi::OpdockPlugin;
use opdock_plugin::program::{InputKind, Opcode, Program};
use opdock_plugin::{Constraint, DType, DeviceInfo, KernelInfo, ProgramInfo, Type};
use rustc_hash::FxHashMap;

use crate::ability::Ability;
use crate::variants::Choices;

/// The name that stands for a driver's programs among its kernels.
pub const PROGRAMS: &str = "program";
/// Likewise for its row programs, which can be switched off while other programs run.
pub const ROW_PROGRAMS: &str = "row_program";

/// All that one open device computes.
pub struct Claims {
    kernels: Vec<Claim>,
    by_name: FxHashMap<String, usize>,
    programs: Option<ProgramClaim>,
    dtypes: DTypes,
    /// Those that the driver has. Each is on for every dtype, or else off.
    abilities: [Option<Enabled>; Ability::ALL.len()],
}

/// One named kernel of a driver.
pub struct Claim {
    /// The driver's index for it.
    pub index: usize,
    /// What the driver declares.
    pub info: KernelInfo,
    /// The variants that tuning chose.
    pub choices: Choices,
    /// The dtypes that it takes.
    pub enabled: Enabled,
}

/// The programs that a device takes.
pub struct ProgramClaim {
    /// What the driver declares.
    pub info: ProgramInfo,
    /// The types that they compute in.
    pub types: Vec<Type>,
    /// The variants that tuning chose: for programs that do not reduce, and for those that do.
    pub choices: [Choices; 2],
    /// The dtypes that they load and store.
    pub enabled: Enabled,
    /// The dtypes of row programs. With any switched off the host cuts them all, which costs only
    /// time.
    rows: Enabled,
}

/// The dtypes that are declared, and not switched off.
pub struct Enabled(AtomicU32);

impl Enabled {
    #[inline]
    pub fn dtypes(&self) -> DTypes {
        DTypes(self.0.load(Ordering::Relaxed))
    }
}

impl Claim {
    /// Whether it is switched on for that dtype.
    #[inline]
    pub fn takes(&self, dtype: DType) -> bool {
        self.enabled.dtypes().contains(dtype)
    }

    /// Declines a call outside its constraints. `shapes` gives those of the tensors in an argument.
    #[inline]
    pub fn check_extents<'s, S: IntoIterator<Item = &'s [i64]>>(
        &self,
        shapes: impl Fn(usize) -> S,
    ) -> Result<(), Decline> {
        for &constraint in &self.info.constraints {
            let mut shapes = shapes(constraint.argument).into_iter();
            if let Some(shape) = shapes.find(|shape| !constraint.admits(shape)) {
                let unmet = (self.info.name.clone(), constraint, constraint.extent_of(shape));
                return Err(Decline::Extent(unmet.into()));
            }
        }
        Ok(())
    }
}

/// A constraint that the others on its dimension leave no extent.
fn contradicted(constraints: &[Constraint]) -> Option<&Constraint> {
    constraints.iter().find(|own| {
        let place = |it: &Constraint| (it.argument, it.dimension);
        let mut rivals = constraints.iter().filter(|other| place(other) == place(own));
        rivals.try_fold(own.extents, |all, other| all.intersection(&other.extents)).is_none()
    })
}

impl ProgramClaim {
    /// Whether they are switched on for that dtype.
    pub fn takes(&self, dtype: DType) -> bool {
        self.enabled.dtypes().contains(dtype)
    }

    /// Whether the driver declares all that a program takes, as it is.
    pub fn takes_whole(&self, program: &Program) -> bool {
        self.lack(program).is_none() && self.within_size(program)
    }

    /// The name of something that a program uses, and that the driver does not declare.
    pub fn lack(&self, program: &Program) -> Option<&'static str> {
        let inputs = program.inputs().iter().filter(|input| input.kind != InputKind::Position);
        let mut dtypes = inputs
            .map(|input| input.dtype)
            .chain(program.outputs().iter().map(|output| output.dtype));
        let mut instructions = program.instructions().iter();
        (dtypes.find(|&dtype| !self.takes(dtype)).map(DType::name))
            .or_else(|| {
                instructions
                    .clone()
                    .map(|at| at.ty)
                    .find(|ty| !self.types.contains(ty))
                    .map(Type::name)
            })
            .or_else(|| {
                instructions
                    .find(|at| !self.info.opcodes.contains(&at.opcode))
                    .map(|at| at.opcode.name())
            })
            .or_else(|| (program.reduces() && !self.info.reductions).then_some("reductions"))
            .or_else(|| (program.is_row_program() && !self.holds_row(1)).then_some("rows"))
    }

    /// Whether a row program may have rows of that many elements.
    pub fn holds_row(&self, elements: i64) -> bool {
        self.info.max_row.is_some_and(|most| elements as usize <= most)
            && self.rows.dtypes() == DTypes::ALL
    }

    /// Whether a program has no more operands and instructions than the driver allows.
    pub fn within_size(&self, program: &Program) -> bool {
        let operands = program.inputs().len() + program.outputs().len();
        self.info.max_operands.is_none_or(|most| operands <= most)
            && self.info.max_instructions.is_none_or(|most| program.instructions().len() <= most)
    }
}

impl Claims {
    pub(crate) fn new(
        device: &DeviceInfo,
        declared: Vec<KernelInfo>,
        programs: Option<ProgramInfo>,
    ) -> Result<Self, String> {
        let dtypes = DTypes::of(&device.dtypes);
        let (mut kernels, mut by_name) = (Vec::new(), FxHashMap::default());
        for (index, info) in declared.into_iter().enumerate() {
            let KernelInfo { name, alignment, .. } = &info;
            if !alignment.is_power_of_two() {
                return Err(format!(
                    "kernel {name:?} has alignment {alignment}, which is no power of two"
                ));
            } else if let Some(constraint) = contradicted(&info.constraints) {
                return Err(format!(
                    "kernel {name:?}: it needs {constraint}, which its other constraints rule out"
                ));
            } else if by_name.insert(name.clone(), index).is_some() {
                return Err(format!("the driver declares the kernel {name:?} twice"));
            }
            let enabled = Enabled((DTypes::of(&info.dtypes).0 & dtypes.0).into());
            kernels.push(Claim { index, info, enabled, choices: Choices::default() });
        }
        let under = |limit: Option<usize>, least| limit.is_some_and(|limit| limit < least);
        if let Some(info) = &programs
            && (info.max_rank < 2 || under(info.max_operands, 4) || under(info.max_instructions, 8))
        {
            return Err("programs must allow rank 2, 4 operands and 8 instructions".into());
        }
        if let Some(info @ ProgramInfo { max_row: Some(elements), .. }) = &programs {
            let faults = [
                (*elements == 0, "a row has at least one element"),
                (!info.reductions, "not reductions"),
                (!info.opcodes.contains(&Opcode::Reduce), "not the opcode reduce"),
            ];
            if let Some((_, fault)) = faults.iter().find(|fault| fault.0) {
                return Err(format!("programs declare max_row {elements}, but {fault}"));
            }
        }
        let programs = programs.map(|info| ProgramClaim {
            info,
            types: device.compute_types.clone(),
            choices: Default::default(),
            enabled: Enabled(dtypes.0.into()),
            rows: Enabled(DTypes::ALL.0.into()),
        });
        Ok(Self { kernels, by_name, programs, dtypes, abilities: Default::default() })
    }

    pub(crate) fn with_abilities_of(self, table: &OpdockPlugin) -> Self {
        let enabled = |it: Ability| it.is_in(table).then(|| Enabled(DTypes::ALL.0.into()));
        Self { abilities: Ability::ALL.map(enabled), ..self }
    }

    /// Whether the driver has that ability, and it is switched on. Pinned memory needs events.
    pub fn has(&self, ability: Ability) -> bool {
        self.abilities[ability as usize].as_ref().is_some_and(|it| it.dtypes() == DTypes::ALL)
            && (ability != Ability::PinnedMemory || self.has(Ability::Events))
    }

    /// The named kernels, by the driver's index.
    #[inline]
    pub fn kernels(&self) -> &[Claim] {
        &self.kernels
    }

    /// The kernel of that name.
    pub fn kernel(&self, name: &str) -> Option<&Claim> {
        self.by_name.get(name).map(|&index| &self.kernels[index])
    }

    /// Its programs, if it runs any.
    #[inline]
    pub fn programs(&self) -> Option<&ProgramClaim> {
        self.programs.as_ref()
    }

    /// The dtypes that the device computes on. Any other is only uploaded and downloaded.
    pub fn dtypes(&self) -> DTypes {
        self.dtypes
    }

    /// Whether the kernel of that name, or [`PROGRAMS`], is switched on for a dtype.
    pub fn offers(&self, name: &str, dtype: DType) -> bool {
        self.enabled(name).is_some_and(|enabled| enabled.dtypes().contains(dtype))
    }

    /// Switches a kernel, [`PROGRAMS`] or [`ROW_PROGRAMS`] off for those dtypes, and tells whether
    /// there is one.
    pub fn disable(&self, name: &str, dtypes: DTypes) -> bool {
        let disable = |enabled: &Enabled| enabled.0.fetch_and(!dtypes.0, Ordering::Relaxed);
        self.enabled(name).map(disable).is_some()
    }

    fn enabled(&self, name: &str) -> Option<&Enabled> {
        match name {
            PROGRAMS => self.programs().map(|programs| &programs.enabled),
            ROW_PROGRAMS => {
                self.programs().filter(|it| it.info.max_row.is_some()).map(|it| &it.rows)
            }
            _ if let Some(ability) = Ability::named(name) => {
                self.abilities[ability as usize].as_ref()
            }
            _ => self.kernel(name).map(|claim| &claim.enabled),
        }
    }
}
