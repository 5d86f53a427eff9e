//! SSD's anchor boxes.

use opdock_base::{ensure, layout};
use opdock_plugin::{DType, Type};

use super::{check_positive, extents_table, stack, unstack};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "multibox_prior(int height, int width, float[] sizes, float[] ratios, bool clip=False) -> Tensor",
            plan_prior,
            sample_prior,
            Bound::Propagated,
        )
        .means(
            "Makes the anchor boxes of an SSD detector, of the given sizes and ratios, for each \
             cell of a feature map.",
        );
}

fn plan_prior(args: Args<'_>) -> Result<Plan<'_>> {
    let (height, width, sizes, ratios, clip): (i64, i64, Vec<f64>, Vec<f64>, bool) =
        args.unpack()?;
    ensure!(height >= 0 && width >= 0, "height {height} and width {width} must not be negative");
    check_positive(&sizes, "sizes")?;
    check_positive(&ratios, "ratios")?;
    let grid = [height, width, (sizes.len() + ratios.len() - 1) as i64];
    let shape = [1, layout::count(&grid)?, 4];
    Ok(Plan::new([OutputMeta::new(&shape, DType::F32)?], move || {
        let by_size = sizes.iter().map(|size| (size, &ratios[0]));
        let by_ratio = ratios[1..].iter().map(|ratio| (&sizes[0], ratio));
        let aspect = height as f64 / width as f64;
        let extents = by_size.chain(by_ratio).map(|(size, ratio)| {
            [size * ratio.sqrt() * aspect, size / ratio.sqrt()].map(|extent| extent as f32)
        });
        let extents = extents_table(args.device, &extents.collect::<Vec<_>>(), DType::F32)?;

        let program = Builder::new(args.device);
        let [w, h] = unstack(&program, &extents, 1)?.map(|extent| extent * 0.5);
        let [x, y] = [1, 0].map(|dim| {
            (program.coordinate(&grid, dim).cast(Type::F32) + 0.5) / grid[dim as usize] as f64
        });
        let corners =
            [x - w, y - h, x + w, y + h].map(|at| if clip { at.max(0.0).min(1.0) } else { at });
        let boxes = Tensor::empty(args.device, &[height, width, grid[2], 4], DType::F32)?;
        stack(&program, &corners, &boxes)?;
        boxes.view(&shape)
    }))
}

fn sample_prior(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let side = (s.size / 16).isqrt().max(1);
    let (sizes, ratios) = (s.int(1..=3) as usize, s.int(1..=3) as usize);
    let (height, width) = (s.int(1..=side), s.int(1..=side));
    Ok(values![height, width, &[0.5, 0.25, 0.9][..sizes], &[1.0, 2.0, 0.5][..ratios], s.flag()])
}
