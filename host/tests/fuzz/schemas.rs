//! A sound schema is read as it was meant, and any other text is refused or read as a sound one.

use fastrand::Rng;
use opdock::custom::CustomOp;
use opdock::{Error, Result, Runtime, Value};
use regex::Regex;

use crate::{cases, damaged, naming, pick};

/// Each type, with some defaults that it takes.
const TYPES: &[(&str, &[&str])] = &[
    ("Tensor", &[]),
    ("Tensor?", &["None"]),
    ("Tensor(a!)", &[]),
    ("Tensor(b!)[]", &[]),
    ("Tensor?[]", &["[]"]),
    ("Scalar", &["1", "-0.5", "True"]),
    ("SymInt", &["-9223372036854775808"]),
    ("int[2]", &["1", "[1, 2]"]),
    ("int[]?", &["None", "[]"]),
    ("float", &["1e-05", "3"]),
    ("bool", &["False"]),
    ("str", &["\"\"", "\"a, b\"", "\"(\"", "\"]\"", "\"x=y\"", "\") -> (\""]),
    ("str[]", &["[\"[\", \",\"]"]),
    ("ScalarType?", &["None", "long"]),
    ("Device?", &["None"]),
];
const RESULTS: &[&str] = &["()", "Tensor", "Tensor[]", "(Tensor, Tensor)", "(Tensor a, Tensor b)"];
const TOKENS: &[&str] =
    &["(", ")", "[", "]", ",", "*", "?", "!", "=", "\"", " ", "->", "::", ".", "7", "é", "Tensor"];

/// What a schema that was accepted must look like, written apart from the parser.
fn grammar() -> Regex {
    let ty = r"[A-Za-z]+(\(\w+!\))?(\?|\?\[\d*\]|\[\d*\]\??)?";
    let plain = r#"("[^"]*"|[\w.+-]+)"#;
    let list = |item: &str| format!(r"( *{item} *(, *{item} *)*| *)");
    let argument = format!(r"(\*, )?{ty} \w+(=({plain}|\[{}\]))?", list(plain));
    let result = r"Tensor(\[\])?( +\w+)?";
    let (arguments, results) = (list(&argument), list(result));
    Regex::new(&format!(r"^\w+::\w+(\.\w+)?\({arguments}\) -> ({result}|\({results}\))$")).unwrap()
}

/// A schema as the host prints it, and the same with other spacing.
fn sound(rng: &mut Rng) -> [String; 2] {
    let argument = |index| {
        let (ty, defaults) = pick(rng, TYPES);
        let default = rng.choice(defaults).filter(|_| rng.bool());
        format!("{ty} x{index}{}", default.map_or(String::new(), |text| format!("={text}")))
    };
    let mut arguments: Vec<String> = (0..4).map(argument).collect();
    arguments.truncate(rng.usize(..=4));
    if !arguments.is_empty() && rng.bool() {
        arguments.insert(rng.usize(..arguments.len()), "*".into());
    }
    let (name, results) = (pick(rng, &["lab::f", "lab::f.out"]), pick(rng, RESULTS));
    let space = pick(rng, &["", "  ", "\t", "\r\n"]);
    [
        format!("{name}({}) -> {results}", arguments.join(", ")),
        format!("{name}({space}{}){space}->{space}{results}", arguments.join(&format!("{space},"))),
    ]
}

/// The schema as the host prints it.
fn define(schema: &str) -> Result<String> {
    let nothing = |_: &[Value]| -> Result<Vec<Value>> { Ok(Vec::new()) };
    Ok(Runtime::new().define(CustomOp::composite(schema, nothing))?.schema())
}

#[test]
fn a_sound_schema_is_read_however_it_is_spaced() {
    // Each is kept for good, so they may take only a part of the process's limit.
    for seed in 0..cases(500).min(8000) {
        let [printed, spaced] = sound(&mut Rng::with_seed(seed));
        naming(seed, spaced.as_bytes(), || assert_eq!(define(&spaced).unwrap(), printed));
    }
}

#[test]
fn a_damaged_schema_is_refused_or_read_as_a_sound_one() {
    let (grammar, mut accepted) = (grammar(), 0);
    for seed in 0..cases(3000) {
        let rng = &mut Rng::with_seed(seed);
        let [printed, _] = sound(rng);
        let bytes = damaged(rng, &printed, TOKENS);
        naming(seed, &bytes, || match define(&String::from_utf8_lossy(&bytes)) {
            Ok(printed) => {
                assert!(grammar.is_match(&printed), "{printed}");
                assert_eq!(define(&printed).unwrap(), printed);
                accepted += 1;
            }
            Err(error) => {
                assert!(matches!(error, Error::Invalid { .. }), "{error:?}");
                assert!(!error.to_string().contains("reached its limit"), "{error}");
            }
        });
        // These too are kept for good.
        if accepted == 20_000 {
            break;
        }
    }
    assert!(accepted > 0);
}

#[test]
fn refused_schemas_do_not_use_up_the_limit() {
    let runtime = Runtime::new();
    for index in 0..=1 << 16 {
        let operator = CustomOp::pointwise(&format!("lab::f({index}) -> ()"), |[x]| x);
        assert!(runtime.define(operator).is_err());
    }
    assert!(define("lab::still_room() -> ()").is_ok());
}
