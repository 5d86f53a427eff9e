//! Launches over more elements than 32 bits count, which are too many for the oracle.

use anyhow::{Result, ensure};
use opdock_base::layout::Layout;
use opdock_driver::Group;
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};
use opdock_plugin::{DType, Reduction, Type};

use crate::device::{Attempt, Device, Region};

/// The bytes that are read back at each place where a count may have wrapped.
const WINDOW: i64 = 4096;

/// Fills that many bytes, and sums as many copies of one number, in each variant.
pub(crate) fn run(device: &Device, count: i64) -> Result<Attempt> {
    ensure!(count >= WINDOW, "a count has {WINDOW} elements at least");
    let variants =
        device.driver.claims().programs().map_or(1, |claim| claim.info.variants.len().max(1));
    for variant in 0..variants as u32 {
        for check in [fill, sum] {
            if let Err(declined) = check(device, variant, count)? {
                return Ok(Err(declined));
            }
        }
    }
    Ok(Ok(()))
}

fn fill(device: &Device, variant: u32, count: i64) -> Result<Attempt> {
    let (buffer, value) = (device.allocate(count as usize)?, 7 + variant as u8);
    let start = |end: i64| (end.min(count) - WINDOW) as usize;
    let ends = [WINDOW, (1 << 31) + WINDOW / 2, (1 << 32) + WINDOW / 2, count];
    ends.iter().try_for_each(|&end| device.upload(&buffer, start(end), &[0; WINDOW as usize]))?;
    let scalar = Instruction::new(Opcode::Scalar, Type::I32, &[], 0);
    let program = Program::new(vec![scalar], vec![], vec![Output::new(0, DType::U8, None)], 1)?;
    let (shape, all) = ([count], Region::new(&buffer, Layout::contiguous(&[count])?, DType::U8)?);
    let group = Group::new(&shape, vec![(&all).into()].into(), vec![value.into()].into());
    let attempt = device.launch(&program, variant, &[group])?;
    device.synchronize()?;
    for end in ends.into_iter().filter(|_| attempt.is_ok()) {
        let mut window = [0; WINDOW as usize];
        device.download(&buffer, start(end), &mut window)?;
        let filled = window == [value; WINDOW as usize];
        ensure!(filled, "a fill of {count} elements left some before element {end} unwritten");
    }
    Ok(attempt)
}

fn sum(device: &Device, variant: u32, count: i64) -> Result<Attempt> {
    let (one, total) =
        (device.store(&1_i64.to_ne_bytes())?, device.store(&(-1_i64).to_ne_bytes())?);
    let program = Program::new(
        vec![Instruction::new(Opcode::Input, Type::I64, &[], 0)],
        vec![Input::new(InputKind::Tensor, DType::I64)],
        vec![Output::new(0, DType::I64, Some(Reduction::Sum))],
        0,
    )?;
    let region = |buffer, shape| Region::new(buffer, Layout::contiguous(shape)?, DType::I64);
    let (shape, regions) = ([count], [region(&one, &[])?, region(&total, &[1])?]);
    let operands = regions.iter().map(Into::into).collect();
    let group = Group { shape: &shape, operands, scalars: Default::default(), reduced: 1 };
    let (attempt, mut bytes) = (device.launch(&program, variant, &[group])?, [0; 8]);
    device.synchronize()?;
    device.download(&total, 0, &mut bytes)?;
    let found = i64::from_ne_bytes(bytes);
    ensure!(attempt.is_err() || found == count, "the sum of {count} ones is {found}");
    Ok(attempt)
}
