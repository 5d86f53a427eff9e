//! The schemas of custom operators, which come from users and plugins and so are checked in full.

use opdock_base::{ensure, invalid};

use crate::ops::schema::{Argument, Kind, Schema, split_list};
use crate::ops::symbols;
use crate::{Result, Value};

/// PyTorch's namespaces and the host's own.
const RESERVED: [&str; 4] = ["aten", "core", "prim", "prims"];

/// Whether a name has a namespace that is open to custom operators.
pub fn is_custom_name(name: &str) -> bool {
    name.split_once("::").is_some_and(|(namespace, _)| !RESERVED.contains(&namespace))
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// What an operator returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Returns {
    Tensors(usize),
    List,
}

impl Returns {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let listed = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let types = listed.map_or(vec![text], |list| split_list(list).collect()).into_iter().map(
            |result| match result.split_once(' ') {
                Some((ty, name)) => is_identifier(name.trim()).then_some(ty),
                None => Some(result),
            },
        );
        match &types.collect::<Option<Vec<_>>>()?[..] {
            ["Tensor[]"] => Some(Self::List),
            types => types.iter().all(|&ty| ty == "Tensor").then_some(Self::Tensors(types.len())),
        }
    }

    /// Refuses values that are not what it says.
    pub(super) fn check(self, values: &[Value], source: &str) -> Result<()> {
        let (items, count) = match (self, values) {
            (Self::List, [Value::List(items)]) => (&items[..], items.len()),
            (Self::List, _) => return Err(invalid!("{source} did not return one list")),
            (Self::Tensors(count), _) => (values, count),
        };
        ensure!(
            items.len() == count && items.iter().all(|item| item.as_tensor().is_some()),
            "{source} returned {items:?}, but the schema has {count} tensor(s)"
        );
        Ok(())
    }
}

/// Parses a schema, however it is spaced.
pub(crate) fn parse(text: &str) -> Result<Schema> {
    let text = text.replace(['\n', '\r', '\t'], " ");
    ensure!(!text.contains(char::is_control), "the schema {text:?} holds a control character");
    let spaced = text.rsplit_once("->").map(|(call, results)| (call.trim(), results.trim()));
    let spaced = spaced.map_or(text.clone(), |(call, results)| format!("{call} -> {results}"));
    symbols::check_length(&spaced)?;
    // Only a sound schema is kept, so that refused ones do not use up the process's limit.
    check(&Schema::parse(&spaced)?)?;
    Schema::parse(symbols::text(&spaced)?)
}

fn check(schema: &Schema<&str>) -> Result<()> {
    let (name, (base, overload)) = (schema.name, schema.split_name());
    let words = base.split_once("::").map(|(namespace, base)| [namespace, base]);
    ensure!(
        words.is_some_and(|words| words.into_iter().chain(overload.get(1..)).all(is_identifier)),
        "{name:?} is not `namespace::name` or `namespace::name.overload`"
    );
    ensure!(is_custom_name(name), "the namespace of {name} is reserved");
    ensure!(overload != ".default", "the overload of {name} is reserved");
    for (index, argument) in schema.arguments.iter().enumerate() {
        let Argument { name: own, ty, .. } = argument;
        ensure!(
            is_identifier(own) && plain_type(argument).is_some(),
            "`{ty} {own}` in the schema of {name} is malformed"
        );
        ensure!(
            schema.arguments[..index].iter().all(|earlier| earlier.name != *own),
            "the schema of {name} has two arguments named {own}"
        );
        if let Some(default) = argument.default() {
            let malformed = |error| invalid!("a default in the schema of {name} is wrong: {error}");
            argument.accept(&mut default.clone(), false).map_err(malformed)?;
        }
    }
    ensure!(
        Returns::parse(schema.returns).is_some(),
        "{name} must return `()`, new tensors or one `Tensor[]`, not `{}`",
        schema.returns
    );
    Ok(())
}

/// An argument's type as a Rust function's is written, unless it is malformed.
fn plain_type(argument: &Argument<&str>) -> Option<String> {
    let ty = argument.ty;
    let (base, mut rest) = ty.split_at(ty.find(['(', '[', '?']).unwrap_or(ty.len()));
    // A custom operator returns no views, so only a mutation is worth an annotation.
    if let Some(annotated) = rest.strip_prefix('(') {
        let (set, after) = annotated.split_once("!)")?;
        rest = (argument.kind == Kind::Tensor && is_identifier(set)).then_some(after)?;
    }
    let suffix = match argument.list {
        Some(length @ 0..=255) => rest.replace(&format!("[{length}]"), "[]"),
        _ => rest.to_owned(),
    };
    let known = matches!(suffix.as_str(), "" | "?" | "[]" | "[]?" | "?[]");
    known.then(|| match argument.kind {
        Kind::Device if argument.list.is_none() => "Device?".into(),
        _ => format!("{}{suffix}", base.replace("SymInt", "int")),
    })
}

/// The schema of a function with those types, whose arguments have `names` and are numbered without.
pub(super) fn derive(
    name: &str,
    (arguments, returns): (&[&str], &str),
    names: Option<&[String]>,
    mutated: &[String],
) -> Result<String> {
    let numbered: Vec<String> = (0..arguments.len()).map(|index| format!("arg{index}")).collect();
    let names = names.unwrap_or(&numbered);
    ensure!(
        names.len() == arguments.len() && names.iter().all(|name| is_identifier(name)),
        "{names:?} are not the names of the {} arguments of {name}",
        arguments.len()
    );
    let declared =
        arguments.iter().zip(names).zip(('a'..='z').cycle()).map(|((&ty, name), set)| match ty {
            "Device?" => format!("{ty} {name}=None"),
            _ if mutated.contains(name) => {
                format!("{} {name}", ty.replace("Tensor", &format!("Tensor({set}!)")))
            }
            _ => format!("{ty} {name}"),
        });
    Ok(format!("{name}({}) -> {returns}", declared.collect::<Vec<_>>().join(", ")))
}

/// Refuses a function whose Rust types are not the schema's.
pub(super) fn check_types(
    schema: &Schema,
    (arguments, returns): (&[&str], &str),
    source: &str,
) -> Result<()> {
    ensure!(
        schema.arguments.iter().filter_map(plain_type).eq(arguments.iter().copied())
            && Returns::parse(schema.returns) == Returns::parse(returns),
        "{source} is `({}) -> {returns}`, but the schema is `{schema}`",
        arguments.join(", ")
    );
    Ok(())
}
