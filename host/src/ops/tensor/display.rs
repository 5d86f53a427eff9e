//! Prints a tensor's elements in PyTorch's layout.

use std::fmt;

use crate::{DType, Result, Scalar, Tensor};

const OPENING: &str = "tensor(";
const LINE_WIDTH: usize = 80;
const DIGITS: usize = 4;
/// A tensor of more elements shows only [`EDGE`] indices at each end of a dimension.
const THRESHOLD: i64 = 1000;
const EDGE: usize = 3;

/// As PyTorch prints it. A precision, as in `{:.2}`, sets the digits after the point.
///
/// It reads only the elements that it shows. If that fails, the error stands in their place.
///
/// ```
/// # use opdock::{Runtime, Tensor};
/// # let device = Runtime::new().device("reference")?;
/// let x = Tensor::from_slice(&device, &[0.5_f32, -2.0], &[2])?;
/// assert_eq!(x.to_string(), "tensor([ 0.5000, -2.0000], device='reference:0')");
/// # Ok::<(), opdock::Error>(())
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_empty, is_meta) = (self.numel() == 0, self.device().is_meta());
        let mut text = OPENING.to_owned();
        text += &match Elements::read(self, f.precision().unwrap_or(DIGITS)) {
            _ if is_meta => "...".into(),
            _ if is_empty => "[]".into(),
            Ok(mut elements) => elements.nested(self.shape(), OPENING.len()),
            Err(error) => format!("<{error}>"),
        };
        let is_implied = match self.dtype() {
            DType::I64 | DType::Bool => !is_empty && !is_meta,
            dtype => dtype == DType::F32,
        };
        let suffixes = [
            (self.device().plugin().name() != "cpu").then(|| format!("device='{}'", self.device())),
            (is_meta || (is_empty && self.rank() > 1)).then(|| format!("size={:?}", self.shape())),
            (!is_implied).then(|| format!("dtype={}", self.dtype())),
        ];
        for suffix in suffixes.into_iter().flatten() {
            let used = text.rsplit('\n').next().map_or(0, str::len);
            text += &match used + suffix.len() + 4 > LINE_WIDTH {
                true => format!(",\n{:1$}{suffix}", "", OPENING.len()),
                false => format!(", {suffix}"),
            };
        }
        write!(f, "{text})")
    }
}

/// The elements that are shown, in row-major order.
struct Elements {
    texts: std::vec::IntoIter<String>,
    width: usize,
    is_summarized: bool,
}

impl Elements {
    fn read(tensor: &Tensor, digits: usize) -> Result<Self> {
        let (is_summarized, mut shown) = (tensor.numel() > THRESHOLD, tensor.clone());
        for (dim, &extent) in (0..).zip(tensor.shape()) {
            if is_summarized && extent > 2 * EDGE as i64 {
                let edge = |start| shown.narrow(dim, start, EDGE as i64);
                shown = Tensor::cat(&[edge(0)?, edge(extent - EDGE as i64)?], dim)?;
            }
        }
        let numbers = shown.to_scalars()?;
        let is_telling =
            |it: &Scalar| !matches!(it, Scalar::Float(it) if *it == 0.0 || !it.is_finite());
        let telling = || numbers.iter().copied().filter(is_telling);
        let notation = Notation::of(&Vec::from_iter(telling().map(|it| it.to_f64().abs())), digits);
        let width = telling().map(|it| notation.write(it).len()).max().unwrap_or(1);
        let texts =
            Vec::from_iter(numbers.iter().map(|&it| format!("{:>width$}", notation.write(it))));
        Ok(Self { texts: texts.into_iter(), width, is_summarized })
    }

    /// The next elements, as a tensor of that shape whose bracket stands in the column `indent`.
    fn nested(&mut self, shape: &[i64], indent: usize) -> String {
        let Some((&extent, inner)) = shape.split_first() else {
            return self.texts.next().unwrap_or_default();
        };
        let is_cut = self.is_summarized && extent > 2 * EDGE as i64;
        let count = if is_cut { 2 * EDGE } else { extent as usize };
        let mut parts = Vec::from_iter((0..count).map(|_| self.nested(inner, indent + 1)));
        if is_cut {
            parts.insert(EDGE, if inner.is_empty() { " ..." } else { "..." }.into());
        }
        if inner.is_empty() {
            let per_line = LINE_WIDTH.saturating_sub(indent) / (self.width + 2);
            parts = parts.chunks(per_line.max(1)).map(|line| line.join(", ")).collect();
        }
        let separator = format!(",{}{}", "\n".repeat(inner.len().max(1)), " ".repeat(indent + 1));
        format!("[{}]", parts.join(&separator))
    }
}

/// How all the floats of one tensor are written.
#[derive(Clone, Copy)]
enum Notation {
    Whole,
    Fixed(usize),
    Scientific(usize),
}

impl Notation {
    /// For those magnitudes, which are finite and not zero.
    fn of(magnitudes: &[f64], digits: usize) -> Self {
        let least = magnitudes.iter().copied().fold(f64::INFINITY, f64::min);
        let greatest = magnitudes.iter().copied().fold(0.0, f64::max);
        if greatest / least > 1e3 || greatest > 1e8 || least < 1e-4 {
            Self::Scientific(digits)
        } else if magnitudes.iter().all(|it| it.fract() == 0.0) {
            Self::Whole
        } else {
            Self::Fixed(digits)
        }
    }

    fn write(self, number: Scalar) -> String {
        match (number, self) {
            (Scalar::Bool(flag), _) => if flag { "True" } else { "False" }.into(),
            (Scalar::Float(it), _) if !it.is_finite() => it.to_string().to_lowercase(),
            (Scalar::Float(it), Self::Whole) => format!("{it:.0}."),
            (Scalar::Float(it), Self::Fixed(digits)) => format!("{it:.digits$}"),
            (Scalar::Float(it), Self::Scientific(digits)) => {
                let text = format!("{it:.digits$e}");
                let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
                format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
            }
            _ => number.to_i64().to_string(),
        }
    }
}
