//! Tensors print as in PyTorch, which wrote these texts, but for the names of dtypes and sizes.

use opdock::DType::{self, *};
use opdock::Tensor;

use crate::support::{counting, device, floats, tensor};

#[test]
fn numbers_share_a_notation_and_a_width() {
    const NAN: f64 = f64::NAN;
    const INF: f64 = f64::INFINITY;
    #[rustfmt::skip]
    let cases: &[(&[f64], &[i64], DType, &str)] = &[
        (&[1.0, 2.0, 3.0, 4.0], &[2, 2], F32, "tensor([[1., 2.],\n        [3., 4.]])"),
        (&[0.5, -2.0, NAN, -INF, 0.0], &[5], F32, "tensor([ 0.5000, -2.0000,     nan,    -inf,  0.0000])"),
        (&[1e-05, 1.0, 0.0], &[3], F64, "tensor([1.0000e-05, 1.0000e+00, 0.0000e+00], dtype=f64)"),
        (&[1.0, 5000.0], &[2], F32, "tensor([1.0000e+00, 5.0000e+03])"),
        (&[1.5], &[], BF16, "tensor(1.5000, dtype=bf16)"),
        (&[0.0, 0.0], &[2], F32, "tensor([0., 0.])"),
        (&[NAN, 1.0, 100.0], &[3], F32, "tensor([ nan,   1., 100.])"),
        (&[1.0, -20.0, 300.0], &[3], I64, "tensor([  1, -20, 300])"),
        (&[1.0, 0.0], &[2, 1], Bool, "tensor([[ True],\n        [False]])"),
        (&[], &[0], I64, "tensor([], dtype=i64)"),
        (&[], &[0, 3], F32, "tensor([], size=[0, 3])"),
    ];
    for &(values, shape, dtype, text) in cases {
        assert_eq!(tensor(&device("cpu"), dtype, values).view(shape).unwrap().to_string(), text);
    }
}

#[test]
fn long_lines_wrap_and_large_tensors_show_their_edges() {
    #[rustfmt::skip]
    let cases: &[(&[i64], DType, &str)] = &[
        (&[40], F32, "tensor([ 0.,  1.,  2.,  3.,  4.,  5.,  6.,  7.,  8.,  9., 10., 11., 12., 13.,\n        14., 15., 16., 17., 18., 19., 20., 21., 22., 23., 24., 25., 26., 27.,\n        28., 29., 30., 31., 32., 33., 34., 35., 36., 37., 38., 39.])"),
        (&[2000], I64, "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])"),
        (&[2, 2, 2], I32, "tensor([[[0, 1],\n         [2, 3]],\n\n        [[4, 5],\n         [6, 7]]], dtype=i32)"),
        (&[40, 30], F32, "tensor([[0.0000e+00, 1.0000e+00, 2.0000e+00,  ..., 2.7000e+01, 2.8000e+01,\n         2.9000e+01],\n        [3.0000e+01, 3.1000e+01, 3.2000e+01,  ..., 5.7000e+01, 5.8000e+01,\n         5.9000e+01],\n        [6.0000e+01, 6.1000e+01, 6.2000e+01,  ..., 8.7000e+01, 8.8000e+01,\n         8.9000e+01],\n        ...,\n        [1.1100e+03, 1.1110e+03, 1.1120e+03,  ..., 1.1370e+03, 1.1380e+03,\n         1.1390e+03],\n        [1.1400e+03, 1.1410e+03, 1.1420e+03,  ..., 1.1670e+03, 1.1680e+03,\n         1.1690e+03],\n        [1.1700e+03, 1.1710e+03, 1.1720e+03,  ..., 1.1970e+03, 1.1980e+03,\n         1.1990e+03]])"),
        (&[2, 1, 501], I64, "tensor([[[   0,    1,    2,  ...,  498,  499,  500]],\n\n        [[ 501,  502,  503,  ...,  999, 1000, 1001]]])"),
    ];
    for &(shape, dtype, text) in cases {
        assert_eq!(counting(&device("cpu"), shape).to_dtype(dtype).unwrap().to_string(), text);
    }
}

#[test]
fn another_device_is_named_and_meta_shows_no_elements() {
    let x = floats(&device("minimal"), &[0.125]);
    assert_eq!(format!("{x:.1}"), "tensor([0.1], device='minimal:0')");
    let blank = Tensor::empty(x.device().meta().unwrap(), &[2, 3], F32).unwrap();
    assert!(blank.to_string().starts_with("tensor(..., device='meta"), "{blank}");
}
