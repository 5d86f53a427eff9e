//! The arguments of the core's named kernels, which every operator rests on.

use opdock::{DType, Value};
use opdock_plugin::Reduction;

use super::data::Palette;
use super::operator::upload;
use super::shape::{Scale, VERY_LONG};
use super::{Draw, Style};
use crate::case::Storage;
use crate::description::Declared;

/// Adds the series in which each extent of a product is very long, and each reduction meets NaN.
pub(super) fn add_styles(declared: &Declared, styles: &mut Vec<Style>) {
    let series: &[_] = match declared.name.as_str() {
        "core::matmul" | "core::matmul_add" => &[(Scale::Exactly(VERY_LONG), Palette::Small)],
        "core::scatter" | "core::scan" => {
            &[(Scale::Tiled, Palette::Special), (Scale::Solid, Palette::Special)]
        }
        _ => &[],
    };
    for (&(scale, palette), focus) in
        series.iter().flat_map(|it| (0..4).map(move |focus| (it, focus)))
    {
        styles.push(Style { scale, palette, focus: Some(focus), turn: styles.len(), ..styles[0] });
    }
}

impl Draw<'_> {
    pub(super) fn core_arguments(&mut self, kernel: &str, dtype: DType) -> Option<Vec<Value>> {
        let turn = self.style.turn;
        match kernel {
            "matmul" => self.matmul(dtype),
            "matmul_add" => self.matmul_add(dtype),
            "gather" => {
                let (indexed, index, shape) = self.indexing();
                Some(vec![self.tensor(dtype, &indexed)?, upload(&index, &shape)?])
            }
            "scatter" => {
                let wide = !dtype.is_narrow() && dtype != DType::Bool;
                let reduction = (wide && (self.style.focus.is_some() || !turn.is_multiple_of(5)))
                    .then(|| self.reduction());
                let (indexed, index, shape) = self.indexing();
                let (target, source) = (self.tensor(dtype, &indexed)?, self.tensor(dtype, &shape)?);
                Some(vec![
                    target,
                    upload(&index, &shape)?,
                    source,
                    reduction.map_or(0.into(), Value::from),
                ])
            }
            "scan" => {
                let (reduction, long) = (self.reduction(), self.long_dimension(1));
                let shape = self.shape_along(3, long);
                let shape = self.core_shape("ONI", &shape);
                Some(vec![self.tensor(dtype, &shape)?, reduction.into()])
            }
            _ => {
                let long = self.long_dimension(1).min(1);
                let shape = self.shape_along(2, long);
                let shape = self.core_shape("RN", &shape);
                Some(vec![self.tensor(dtype, &shape)?, self.random.bool().into()])
            }
        }
    }

    fn tensor(&mut self, dtype: DType, shape: &[i64]) -> Option<Value> {
        upload(&self.elements(dtype, shape), shape)
    }

    /// Mostly the dimension that the kernel works along. The very long cases with small integers
    /// always have that one, and the others never.
    fn long_dimension(&mut self, along: usize) -> usize {
        match (self.style.scale, self.style.palette) {
            (Scale::Exactly(_), Palette::Moderate) => (along + 2) % 3,
            (Scale::Exactly(_), _) => along,
            _ => self.pick(&[along, along, along, 0, 1, 2]),
        }
    }

    /// One that the palette suits.
    fn reduction(&mut self) -> Reduction {
        use Reduction::*;
        match self.style.palette {
            _ if let Some(focus) = self.style.focus => [Sum, Product, Min, Max][focus],
            Palette::Counts => Sum,
            Palette::NearOne => Product,
            Palette::Negative => Max,
            Palette::Positive => Min,
            _ => self.pick(&[Sum, Sum, Product, Min, Max]),
        }
    }

    fn matmul(&mut self, dtype: DType) -> Option<Vec<Value>> {
        let long = self.long_dimension(1);
        let mut shape = self.shape_along(3, long);
        let mut batch = if self.style.gap.is_some() { 2 } else { self.pick(&[1, 1, 2, 3]) };
        match self.style.scale {
            Scale::Tiled if self.style.turn.is_multiple_of(3) => {
                (batch, shape) = (1, vec![67, 261, 70])
            }
            Scale::Tiled => {
                shape = vec![self.length().min(67), self.pick(&[5, 16, 33]), self.length()]
            }
            // Any of the four extents may be the one that a launch cannot hold.
            Scale::Exactly(length) if self.style.palette == Palette::Small => {
                let mut extents = [1, 2, 2, 1];
                extents[self.style.focus.unwrap_or_else(|| self.pick(&[0, 3]))] = length;
                (batch, shape) = (extents[0], extents[1..].to_vec());
            }
            Scale::Exactly(_) => batch = 1,
            Scale::Solid => batch = 2,
            _ => {}
        }
        shape.insert(0, batch);
        let [batch, rows, depth, columns] = self.core_shape("BMKN", &shape)[..] else {
            return None;
        };
        if matches!(self.style.palette, Palette::Mixed | Palette::Special | Palette::Extreme)
            && depth > 8
            && dtype.is_float()
        {
            self.style.palette = Palette::Rare;
        }
        Some(vec![
            self.tensor(dtype, &[batch, rows, depth])?,
            self.tensor(dtype, &[batch, depth, columns])?,
        ])
    }

    /// The addend is absent, a tensor of its own, or `out`. Its layout decides if it is a bias.
    fn matmul_add(&mut self, dtype: DType) -> Option<Vec<Value>> {
        let mut values = self.matmul(dtype)?;
        let (a, b) = (values[0].as_tensor()?.shape(), values[1].as_tensor()?.shape());
        let shape = [a[0], a[1], b[2]];
        let dtypes = [dtype, if dtype.is_float() { dtype.loads_as().dtype() } else { dtype }];
        let [own, out] = [(); 2].map(|()| self.pick(&dtypes));
        let out = self.tensor(out, &shape)?;
        let addend = match self.random.u8(..4) {
            0 if !self.style.arrangement.singles_out() => Value::None,
            1 if !self.style.arrangement.singles_out() => out.clone(),
            _ => self.tensor(own, &shape)?,
        };
        values.extend([addend, out]);
        Some(values)
    }

    /// The shape of an indexed tensor, and an index into it with its own shape.
    fn indexing(&mut self) -> (Vec<i64>, Storage, Vec<i64>) {
        let long = self.long_dimension(1);
        let mut shape = self.shape_along(3, long);
        let mut indexed = shape.clone();
        match self.style.palette {
            // Nearly all go to one element.
            Palette::Counts => indexed[1] = self.random.i64(1..=2),
            _ if self.style.gap.is_some() => {}
            _ => {
                indexed[1] = self.pick(&[1, 3, shape[1], shape[1] + 1, (shape[1] / 4).max(2)]);
                if self.random.u8(..4) == 0 {
                    std::mem::swap(&mut shape, &mut indexed);
                }
            }
        }
        let all = self.core_shape("OMIN", &[&shape[..], &[indexed[1]]].concat());
        let (shape, indexed) = (all[..3].to_vec(), vec![all[0], all[3], all[2]]);
        let (length, strays) = (indexed[1], self.random.bool());
        // Out of range, some of them only in their upper half.
        let outside = [
            -1,
            length,
            length,
            length + 1,
            -length,
            1 << 32,
            (1 << 32) + length - 1,
            i64::MIN,
            i64::MAX,
        ];
        let words = (0..shape.iter().product::<i64>() as usize).map(|_| {
            match strays && self.random.u8(..4) == 0 {
                true => self.pick(&outside) as u64,
                false => self.random.u64(..length as u64),
            }
        });
        (indexed, Storage::from_words(DType::I64, words), shape)
    }
}
