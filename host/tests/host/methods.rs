//! The typed API, and ATen's everyday names.

use std::collections::BTreeMap;

use opdock::{DType, Result, Tensor, Value};

use crate::support::{close, counting, device, floats, read, refused, runtime};

#[test]
fn operators_take_tensors_numbers_and_results_on_either_side() -> Result<()> {
    let x = floats(&device("cpu"), &[1.0, 4.0]);
    assert_eq!(read(&(1.0 - &x + (8.0 / &x)?)?), [8.0, -1.0]);
    assert_eq!(read(&(((-&x)? * 2)? - x.sqrt()? / &x)?), [-3.0, -8.5]);
    refused(&x + counting(x.device(), &[3]) + &x, &["add"]);
    Ok(())
}

#[test]
fn subscripts_count_from_either_end_and_give_views() -> Result<()> {
    let x = counting(&device("cpu"), &[2, 3, 4]);
    assert_eq!(read(&x.i((-1, .., 2))?), [14.0, 18.0, 22.0]);
    assert_eq!(read(&x.i((0, ..=-1, -2..=2))?), [2.0, 6.0, 10.0]);
    let order = Tensor::from_slice(x.device(), &[2_i64, 0], &[2])?;
    assert_eq!(read(&x.i((1, &order, 0))?), [20.0, 12.0]);
    assert!(x.i(1..)?.shares_storage(&x));
    refused(x.i((0, 0, 0, 0)), &["4 subscripts"]);
    refused(x.i((0, 3)), &["3"]);
    Ok(())
}

#[test]
fn shapes_are_regrouped_split_and_repeated() -> Result<()> {
    let x = counting(&device("cpu"), &[2, 3]);
    assert_eq!(read(&x.t()?.flatten(0, -1)?), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(x.i((0, 0))?.flatten(0, -1)?.shape(), [1]);
    assert_eq!(Vec::from_iter(x.chunk(2, 1)?.iter().map(Tensor::numel)), [4, 2]);
    assert_eq!(read(&x.i(0)?.repeat_interleave(2, -1)?), [0.0, 0.0, 1.0, 1.0, 2.0, 2.0]);
    assert!(!x.repeat_interleave(1, 0)?.shares_storage(&x));
    assert_eq!(read(&x.triu(1)?), [0.0, 1.0, 2.0, 0.0, 0.0, 5.0]);
    assert_eq!(read(&x.unbind(1)?[2].pad(&[1, 0], 9)?.flip(&[0])?), [5.0, 2.0, 9.0]);
    refused(x.flatten(1, 0), &["flatten", "start_dim"]);
    refused(x.unflatten(1, &[2, -1]), &["unflatten", "dim 1"]);
    refused(x.chunk(0, 0), &["chunk", "positive"]);
    Ok(())
}

#[test]
fn layers_have_pytorchs_values() -> Result<()> {
    let x = floats(&device("cpu"), &[-1.0, 2.0]);
    let label = Tensor::from_slice(x.device(), &[0_i64], &[1])?;
    let (images, ones) = (x.view(&[1, 2, 1, 1])?, floats(x.device(), &[1.0, 1.0]));
    let cases: [(Tensor, &[f64]); 9] = [
        (x.gelu_tanh()?, &[-0.158_808, 1.954_598]),
        (x.quick_gelu()?, &[-0.154_204, 1.935_659]),
        (x.elu(2.0)?, &[-1.264_241, 2.0]),
        (x.var(&[], 1, false)?, &[4.5]),
        (x.unsqueeze(0)?.cross_entropy(&label)?, &[3.048_587]),
        (images.group_norm(1, None, None, 0.0)?, &[-1.0, 1.0]),
        (images.batch_norm(&ones, &(&ones * 4)?, None, Some(&ones), 0.0)?, &[0.0, 1.5]),
        (x.view(&[1, 1, 2])?.conv1d(&ones.view(&[1, 1, 2])?, None, 1, 1, 1, 1)?, &[-1.0, 1.0, 2.0]),
        (
            images.conv_transpose2d(
                &counting(x.device(), &[2, 1, 1, 2]),
                None,
                [1, 1],
                [0, 0],
                [0, 0],
                1,
            )?,
            &[4.0, 5.0],
        ),
    ];
    for (got, expected) in cases {
        assert!(close(&read(&got), expected, 1e-5), "{got}");
    }
    Ok(())
}

/// By a loop over every index of every letter, each of which is as long as its place in the alphabet.
fn summed(equation: &str, operands: &[Tensor]) -> Vec<f64> {
    let (inputs, output) = equation.split_once("->").unwrap();
    let letters = Vec::from_iter((b'a'..=b'e').filter(|&it| inputs.contains(it as char)));
    let count = |labels: &[u8]| labels.iter().map(|&it| extent(it) as usize).product();
    let (values, mut sums) =
        (Vec::from_iter(operands.iter().map(read)), vec![0.0; count(output.as_bytes())]);
    for mut point in 0..count(&letters) as i64 {
        let digit = |&it: &u8| (it, (point % extent(it), point /= extent(it)).0);
        let indices = BTreeMap::from_iter(letters.iter().map(digit));
        let place =
            |labels: &str| labels.bytes().fold(0, |at, it| at * extent(it) + indices[&it]) as usize;
        sums[place(output)] +=
            inputs.split(',').zip(&values).map(|(own, all)| all[place(own)]).product::<f64>();
    }
    sums
}

fn extent(letter: u8) -> i64 {
    i64::from(letter - b'a') + 1
}

#[test]
fn einsum_is_the_sum_that_it_spells() -> Result<()> {
    let device = device("cpu");
    // Each equation, and the same with every letter written out.
    let cases = [
        ("bc,cd->bd", "bc,cd->bd"),
        ("dc, cb", "dc,cb->bd"),
        ("bb", "bb->"),
        ("cbc->cb", "cbc->cb"),
        ("b,c->cb", "b,c->cb"),
        ("bcd,bcd->", "bcd,bcd->"),
        ("bce,cd,dab->ae", "bce,cd,dab->ae"),
        ("...d,...de->e...", "bcd,cde->ebc"),
        ("d...,d", "dbc,d->bc"),
        ("...d->d", "bcd->d"),
    ];
    for (equation, whole) in cases {
        let shapes = whole.split("->").next().unwrap().split(',');
        let operands = Vec::from_iter(
            shapes.map(|it| counting(&device, &Vec::from_iter(it.bytes().map(extent)))),
        );
        let got = Tensor::einsum(equation, &Vec::from_iter(&operands))?;
        assert_eq!(
            got.shape(),
            Vec::from_iter(whole.split("->").nth(1).unwrap().bytes().map(extent))
        );
        assert_eq!(read(&got), summed(whole, &operands), "{equation}");
    }
    let x = counting(&device, &[2, 3]);
    assert_eq!(read(&Tensor::einsum("ij,ij->i", &[&x, &x.i(1..)?])?), [14.0, 50.0]);
    let refusals = [
        ("ij", "1 operands"),
        ("ij,jk", "j is both 3 and 2"),
        ("ijk,ij", "rank"),
        ("ij,ij->ii", "repeated"),
        ("ij,ij->z", "no operand"),
        ("i1,ij", "only letters"),
        ("ii,ij", "two extents"),
    ];
    for (equation, cause) in refusals {
        refused(Tensor::einsum(equation, &[&x, &x]), &["einsum", cause]);
    }
    Ok(())
}

#[test]
fn atens_everyday_names_can_be_called_and_an_unknown_one_has_neighbours() -> Result<()> {
    let device = device("cpu");
    let (x, weight) = (counting(&device, &[1, 1, 2, 2]), counting(&device, &[1, 1, 2, 2]));
    let first = |name, arguments: &[Value]| {
        let all = [&[Value::from(&x)], arguments].concat();
        device.call(name, &all).map(|results| read(results[0].as_tensor().unwrap()))
    };
    assert_eq!(first("aten::conv2d", &[weight.into()])?, [14.0]);
    assert_eq!(first("max_pool2d", &[[2].into()])?, [3.0]);
    assert_eq!(first("adaptive_avg_pool2d", &[[1, 2].into()])?, [1.0, 2.0]);
    assert_eq!(first("softmax.int", &[0.into()])?, [1.0; 4]);
    assert_eq!(first("repeat_interleave.self_int", &[1.into()])?, read(&x));
    assert!(close(&first("layer_norm", &[[2].into()])?, &[-1.0, 1.0, -1.0, 1.0], 1e-4));
    refused(first("reshape", &[]), &["reshape: shape is missing"]);
    for (name, meant) in
        [("add", "add.Tensor"), ("flatten", "flatten.using_ints"), ("layernorm", "layer_norm")]
    {
        let error = first(name, &[]).unwrap_err().to_string();
        assert!(error.contains(meant), "{error}");
    }
    Ok(())
}

#[test]
fn errors_speak_of_what_the_caller_passed() -> Result<()> {
    let (runtime, device) = (runtime(), device("cpu"));
    let (x, weight) = (counting(&device, &[2, 3]), counting(&device, &[4, 3]));
    refused(
        x.linear(&weight.to_dtype(DType::BF16)?, None),
        &["weight (bf16 [4, 3] on", "one dtype"],
    );
    refused(
        x.linear(&weight.i((.., ..2))?.contiguous()?, None),
        &["weight (f32 [4, 2] on", "last extent"],
    );
    let twin = x.to_device(&runtime.device("cpu")?)?;
    refused(&x + &twin, &["second opening of cpu:0", "to_device"]);
    refused(x.linear(&twin, None), &["second opening of cpu:0"]);
    Ok(())
}
