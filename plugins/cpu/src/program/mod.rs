//! Programs, interpreted one tile of elements at a time.
//!
//! [`lower`] picks a vectorized routine for each instruction or run of instructions, and
//! [`emit`] orders them into the passes of [`code`]. A launch is cut into tasks by elements. Each
//! task runs on its thread's [`machine`], which walks its groups by their [`tiling`].

mod cascade;
mod code;
mod combined;
mod convert;
mod emit;
mod instructions;
mod liveness;
mod lower;
mod machine;
mod panel;
mod pointwise;
mod reducer;
mod routine;
mod rows;
mod sides;
mod softmax;
mod stream;
mod tile;
mod tiling;
mod traffic;
mod transfer;

use std::ops::Range;

use opdock_plugin::program::Program;
use opdock_plugin::{Error, Result};

use self::code::Code;
use self::machine::Machine;
pub(crate) use self::rows::MAX_ROW;
use self::traffic::Traffic;
use crate::buffer::Buffer;
use crate::pool::{Pool, Work, share};
use crate::simd::{Simd, with_level};

type Groups<'a> = opdock_plugin::Groups<'a, Buffer>;
type Group<'a> = opdock_plugin::Group<'a, Buffer>;
type Operand<'a> = opdock_plugin::Operand<'a, Buffer>;

/// A program's code for each instruction set of the machine.
pub(crate) struct Prepared(Vec<Code>);

impl Prepared {
    pub(crate) fn new(program: &Program, levels: &[Simd]) -> Result<Self> {
        let code = |&simd| {
            with_level!(simd, |level| {
                let code = emit::emit(&lower::lower(level, program)?);
                Ok(Code { softmax: softmax::recognize(level, program), ..code })
            })
        };
        levels.iter().map(code).collect::<Result<_>>().map(Self)
    }

    #[inline]
    pub(crate) fn variant(&self, index: usize) -> Result<&Code> {
        self.0.get(index).ok_or_else(|| Error::declined(format_args!("no variant {index}")))
    }
}

/// What the tasks of a launch have in common.
#[derive(Clone, Copy)]
struct Launch {
    /// How many threads share it.
    threads: usize,
    /// Its operands are too large to be in a cache.
    is_large: bool,
}

/// The elements `part` of a group that has `whole`.
struct Portion {
    part: Range<usize>,
    whole: usize,
    launch: Launch,
}

impl Portion {
    /// Its share of a group's tiles. Portions that adjoin get ranges that adjoin.
    #[inline]
    fn of(&self, tiles: usize) -> Range<usize> {
        if self.part.len() == self.whole {
            return 0..tiles;
        }
        let scaled = |at: usize| (at as u128 * tiles as u128 / self.whole as u128) as usize;
        scaled(self.part.start)..scaled(self.part.end)
    }
}

pub(crate) fn launch(pool: &Pool, code: &Code, groups: Groups<'_>) {
    let elements = groups.iter().map(|group| group.numel()).sum();
    let tasks = pool.tasks(Work::picoseconds(elements, code.picoseconds));
    let launch = Launch {
        threads: if tasks == 1 { 1 } else { pool.threads() },
        is_large: traffic::is_large(code, elements),
    };
    let overflows = |_: &_| !groups.iter().all(|group| rows::fits_cache(code, &group, launch));
    let code = code.uncached.as_deref().filter(overflows).unwrap_or(code);
    if tasks == 1 {
        run(code, groups, ((0, 0), elements), launch);
    } else {
        launch_in_parallel(pool, code, groups, (elements, tasks), launch);
    }
}

#[inline(never)]
fn launch_in_parallel(
    pool: &Pool,
    code: &Code,
    groups: Groups<'_>,
    (elements, tasks): (usize, usize),
    launch: Launch,
) {
    let (mut group, mut passed) = (0, 0);
    let locate = |task| {
        let range = share(elements, tasks, task);
        while passed + groups.get(group).numel() <= range.start {
            (group, passed) = (group + 1, passed + groups.get(group).numel());
        }
        ((group, range.start - passed), range.len())
    };
    let plans: Vec<_> = (0..tasks).map(locate).collect();
    let partials = pool.map(tasks, |task| run(code, groups, plans[task], launch));
    let partials: Vec<_> = partials.into_iter().flatten().collect();
    if !partials.is_empty() {
        Machine::with(code, |machine| rows::join(machine, groups, launch, &partials));
    }
}

/// Runs that many elements, from an element of a group on.
#[inline]
fn run(
    code: &Code,
    groups: Groups<'_>,
    ((mut index, mut first), mut elements): ((usize, usize), usize),
    launch: Launch,
) -> Vec<rows::Partial> {
    let mut partials = Vec::new();
    Machine::with(code, |machine| {
        while elements > 0 {
            let group = groups.get(index);
            let whole = group.numel();
            let portion = Portion { part: first..whole.min(first + elements), whole, launch };
            machine.run_prologue(&group);
            machine.traffic = Traffic::new(code, &group, launch);
            if code.has_rows {
                rows::run(machine, (index, &group), &portion, &mut partials);
            } else {
                pointwise::run(machine, &group, &portion);
            }
            machine.traffic.finish();
            (index, first, elements) = (index + 1, 0, elements - portion.part.len());
        }
    });
    partials
}
