use opdock_plugin::program::Opcode;
use opdock_plugin::{DType, Reduction, Type};

use super::fold::Fold;
use super::kernels::product;
use super::tally::Tally;
use super::{Estimate, Interval, Rules};

fn apply(opcode: Opcode, dtype: DType, a: f64, b: f64) -> Interval {
    Rules::default().apply(opcode, dtype, [a, b].map(Interval::point), false).rounded(dtype)
}

fn sum(terms: impl IntoIterator<Item = f64>) -> Interval {
    let mut fold = Fold::new(Reduction::Sum, Type::F32, Rules::default());
    terms.into_iter().for_each(|term| fold.push(Estimate::exact(Type::F32, term.to_bits())));
    fold.result().allowed
}

#[test]
fn arithmetic_has_one_right_result_and_a_function_its_ulps() {
    let (third, ulp) = (f64::from(1.0_f32 / 3.0), f64::from(f32::EPSILON));
    assert_eq!(apply(Opcode::Div, DType::F32, 1.0, 3.0), Interval::point(third));
    assert_eq!(apply(Opcode::Mul, DType::F64, 0.1, 3.0), Interval::point(0.30000000000000004));
    assert_eq!(apply(Opcode::Max, DType::F32, f64::NAN, 0.0), Interval::NAN);
    assert_eq!(
        apply(Opcode::Sqrt, DType::F32, 2.25, 2.25),
        Interval::between(1.5 - 3.0 * ulp, 1.5 + 3.0 * ulp)
    );
}

#[test]
fn a_sum_is_exact_only_if_it_is_so_in_every_order() {
    assert_eq!(sum(std::iter::repeat_n(1.0, 70_001)), Interval::point(70_001.0));
    let lossy = sum([16_777_216.0, 1.0, -16_777_216.0]);
    assert!(lossy.contains(0.0) && lossy.contains(1.0) && !lossy.contains(10.0), "{lossy}");
    assert_eq!(sum([3e38, 3e38, -3e38]), Interval::ANY);
    assert_eq!(sum([f64::INFINITY, 1.0]), Interval::point(f64::INFINITY));
}

#[test]
fn the_ends_of_a_hull_a_sum_and_a_difference_order_the_zeros() {
    let ends = [-f64::MAX, -1.0, -0.0, 0.0, 1.0, f64::MAX];
    let all = (0..ends.len()).flat_map(|low| (low..ends.len()).map(move |high| (low, high)));
    let all = Vec::from_iter(all.map(|(low, high)| Interval::between(ends[low], ends[high])));
    let bits = |it: Interval| [it.low, it.high].map(f64::to_bits);
    let span = |mut values: [f64; 4]| {
        values.sort_by(f64::total_cmp);
        bits(Interval::between(values[0], values[3]))
    };
    for (&a, &b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
        assert_eq!(bits(a.hull(b)), span([a.low, a.high, b.low, b.high]));
        for (opcode, sign) in [(Opcode::Add, 1.0), (Opcode::Sub, -1.0)] {
            let corners = [(a.low, b.low), (a.low, b.high), (a.high, b.low), (a.high, b.high)];
            let result = Rules::default().apply(opcode, DType::F64, [a, b], false);
            assert_eq!(bits(result), span(corners.map(|(a, b)| a + sign * b)), "{a} and {b}");
        }
    }
}

#[test]
fn zeros_do_not_widen_a_sum() {
    let terms = [0.1, 0.7, -0.3].map(|term: f32| f64::from(term));
    assert_eq!(sum(terms.into_iter().chain([0.0; 5000])), sum(terms));
}

#[test]
fn a_tally_allows_what_a_fold_does_and_little_more() {
    let mut random = fastrand::Rng::with_seed(0);
    for (scale, doubt, reduced_precision) in
        [(1.0, 0.0, false), (0.1, 0.0, false), (0.1, 1e-4, true)]
    {
        let rules = Rules { reduced_precision, ..Rules::default() };
        let mut factor = |_| {
            let value = f64::from(random.i8(-3..=3) as f32 * scale);
            let allowed = Interval::point(value).widened(|end| end.abs() * doubt);
            Estimate { word: value.to_bits(), allowed }
        };
        let [a, b] = [(); 2].map(|()| Vec::from_iter((0..300).map(&mut factor)));
        let [x, y] = Tally::of([&a, &b], Type::F32, usize::MAX).unwrap();
        let (mut fold, mut tally) = (Fold::new(Reduction::Sum, Type::F32, rules), Tally::default());
        for at in 0..a.len() {
            fold.push(product(a[at], b[at], Type::F32, rules));
            tally.add_product(x[at], y[at]);
        }
        let quanta = [x, y].map(|factors| Tally::quantum(factors.iter()));
        let [slow, fast] =
            [fold, tally.fold(quanta, Type::F32, rules)].map(|it| it.result().allowed);
        let (width, margin) = (slow.high - slow.low, (slow.high - slow.low) * 0.01);
        assert!(fast.low <= slow.low + margin && slow.high <= fast.high + margin, "{slow} {fast}");
        assert!(fast.high - fast.low <= 1.1 * width, "{slow} {fast}");
    }
}
