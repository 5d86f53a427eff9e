//! ATen's schemas: `name.overload(Type name=default, ...) -> results`.

use std::fmt;

use opdock_base::{ensure, invalid};

use crate::{Result, Scalar, Value};

/// Its text is borrowed only while a custom operator's schema is checked, before it is kept for good.
#[derive(Clone)]
pub(crate) struct Schema<Text = &'static str> {
    pub(crate) name: Text,
    pub(crate) arguments: Vec<Argument<Text>>,
    pub(crate) returns: Text,
}

#[derive(Clone)]
pub(crate) struct Argument<Text = &'static str> {
    pub(crate) name: Text,
    pub(crate) kind: Kind,
    /// As written, such as `Tensor(a!)[]`.
    pub(crate) ty: Text,
    /// A list, with the length to which a single integer is repeated (0 for none).
    pub(crate) list: Option<usize>,
    optional: bool,
    optional_items: bool,
    pub(crate) mutated: bool,
    keyword_only: bool,
    /// As written, and as a value.
    default: Option<(Text, Value)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Tensor,
    Scalar,
    Int,
    Float,
    Bool,
    Text,
    DType,
    MemoryFormat,
    Device,
    /// `Layout` and `Generator`, which can only be absent.
    Unsupported,
}

/// Splits at the commas that no bracket or quote encloses. A stray comma gives an empty part.
pub(crate) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut quoted, is_empty) = (0, false, text.trim().is_empty());
    let parts = text.split(move |c| {
        match c {
            '"' => quoted = !quoted,
            '(' | '[' if !quoted => depth += 1,
            ')' | ']' if !quoted => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0 && !quoted
    });
    parts.map(str::trim).filter(move |_| !is_empty)
}

fn parse_default(text: &str) -> Option<Value> {
    Some(match text {
        "None" => Value::None,
        "long" => crate::DType::I64.into(),
        "True" | "False" => (text == "True").into(),
        _ if text.starts_with('"') => {
            text[1..].strip_suffix('"').filter(|inner| !inner.contains('"'))?.into()
        }
        _ if text.starts_with('[') => {
            let item = |text: &str| if text.starts_with('[') { None } else { parse_default(text) };
            split_list(text[1..].strip_suffix(']')?).map(item).collect::<Option<_>>()?
        }
        _ => text
            .parse::<i64>()
            .map(Value::from)
            .or_else(|_| text.parse::<f64>().map(Value::from))
            .ok()?,
    })
}

impl<'a> Schema<&'a str> {
    pub(crate) fn parse(text: &'a str) -> Result<Self> {
        let parts =
            text.split_once('(').and_then(|(name, rest)| Some((name, rest.rsplit_once(") -> ")?)));
        let (name, (list, returns)) =
            parts.ok_or_else(|| invalid!("{text:?} is not `name(arguments) -> results`"))?;
        let (mut arguments, mut keyword_only) = (Vec::new(), false);
        for part in split_list(list) {
            keyword_only |= part == "*";
            if part != "*" {
                let argument = Argument::parse(part, keyword_only);
                arguments
                    .push(argument.ok_or_else(|| {
                        invalid!("{part:?} in the schema of {name} is malformed")
                    })?);
            }
        }
        Ok(Self { name, arguments, returns })
    }

    /// The name without its overload, and the overload with its dot.
    pub(crate) fn split_name(&self) -> (&'a str, &'a str) {
        self.name.split_at(self.name.find('.').unwrap_or(self.name.len()))
    }

    /// The schema of the form that writes its result to its first argument.
    pub(crate) fn in_place(&self, name: Option<&'static str>) -> Self {
        let (base, overload) = self.split_name();
        let mut schema = self.clone();
        let list = schema.arguments[0].list.is_some();
        schema.name = name.unwrap_or_else(|| format!("{base}_{overload}").leak());
        (schema.arguments[0].ty, schema.returns) =
            if list { ("Tensor(a!)[]", "()") } else { ("Tensor(a!)", "Tensor(a!)") };
        schema.arguments[0].mutated = true;
        schema
    }

    /// Completes leading arguments and named ones with the defaults, and checks their types.
    pub(crate) fn bind(
        &self,
        mut values: Vec<Value>,
        named: &[(&str, Value)],
        numbers_for_tensors: bool,
    ) -> Result<Vec<Value>> {
        let count = self.arguments.len();
        ensure!(values.len() <= count, "it takes {count} arguments, not {}", values.len());
        for (name, _) in named {
            let index = self.arguments.iter().position(|argument| argument.name == *name);
            ensure!(index.is_some(), "it has no argument {name:?}");
            ensure!(index >= Some(values.len()), "{name} is given twice");
        }
        for argument in &self.arguments[values.len()..] {
            let given =
                named.iter().find(|(name, _)| *name == argument.name).map(|(_, value)| value);
            values.push(
                given
                    .or(argument.default())
                    .ok_or_else(|| invalid!("{} is missing", argument.name))?
                    .clone(),
            );
        }
        for (argument, value) in self.arguments.iter().zip(&mut values) {
            argument.accept(value, numbers_for_tensors)?;
        }
        Ok(values)
    }
}

impl<'a> Argument<&'a str> {
    fn parse(text: &'a str, keyword_only: bool) -> Option<Self> {
        let (declaration, default) = match text.split_once('=') {
            Some((declaration, default)) => (
                declaration.trim_end(),
                Some((default.trim_start(), parse_default(default.trim_start())?)),
            ),
            None => (text, None),
        };
        let (ty, name) = declaration.rsplit_once(' ').map(|(ty, name)| (ty.trim_end(), name))?;
        let kind = match ty.split(['(', '[', '?']).next()? {
            "Tensor" => Kind::Tensor,
            "Scalar" => Kind::Scalar,
            "int" | "SymInt" => Kind::Int,
            "float" => Kind::Float,
            "bool" => Kind::Bool,
            "str" => Kind::Text,
            "ScalarType" => Kind::DType,
            "MemoryFormat" => Kind::MemoryFormat,
            "Device" => Kind::Device,
            "Layout" | "Generator" => Kind::Unsupported,
            _ => return None,
        };
        let list = match ty.split_once('[') {
            Some((_, rest)) => Some(rest.split_once(']')?.0.parse().unwrap_or(0)),
            None => None,
        };
        let (optional, optional_items, mutated) =
            (ty.ends_with('?'), ty.contains("?["), ty.contains('!'));
        Some(Self {
            name,
            kind,
            ty,
            list,
            optional,
            optional_items,
            mutated,
            keyword_only,
            default,
        })
    }

    /// The same argument under another name and type, with no default.
    pub(crate) fn retyped(&self, name: &'static str, ty: &'static str) -> Self {
        let (kind, list) = (
            if ty.starts_with("Tensor") { Kind::Tensor } else { Kind::Scalar },
            ty.contains('[').then_some(0),
        );
        let (optional, optional_items) = (ty.ends_with('?'), false);
        let default =
            self.default.clone().filter(|_| list.is_none() && (optional || kind == self.kind));
        Self { name, kind, ty, list, optional, optional_items, default, ..*self }
    }

    /// The same argument, which may also be given by position.
    pub(crate) fn positional(&self) -> Self {
        Self { keyword_only: false, ..self.clone() }
    }

    /// What it is when left out. An optional argument is then absent.
    pub(crate) fn default(&self) -> Option<&Value> {
        self.default.as_ref().map(|(_, value)| value).or(self.optional.then_some(&Value::None))
    }

    pub(crate) fn is_optional(&self) -> bool {
        self.optional
    }

    pub(crate) fn is_integer_list(&self) -> bool {
        self.list.is_some() && self.kind == Kind::Int
    }

    pub(crate) fn accept(&self, value: &mut Value, numbers_for_tensors: bool) -> Result<()> {
        let wrong =
            |value: &Value| invalid!("{} must be {}, not {}", self.name, self.ty, value.describe());
        if self.optional && matches!(value, Value::None) {
            return Ok(());
        }
        let Some(length) = self.list else {
            let wrapped = numbers_for_tensors
                && self.kind == Kind::Tensor
                && !self.mutated
                && matches!(value, Value::Number(_));
            return if wrapped || self.kind.accepts(value) { Ok(()) } else { Err(wrong(value)) };
        };
        if let ([single @ Value::Number(_)], Kind::Int, 1..) = (value.items(), self.kind, length) {
            *value = Value::List(vec![single.clone(); length]);
        }
        let Value::List(items) = value else { return Err(wrong(value)) };
        for item in items {
            if !(self.kind.accepts(item) || (self.optional_items && matches!(item, Value::None))) {
                return Err(invalid!(
                    "{} must be {}, but holds {}",
                    self.name,
                    self.ty,
                    item.describe()
                ));
            }
        }
        Ok(())
    }
}

impl Kind {
    /// Whether a value is of this kind, once an integer is made the float or flag that it stands for.
    fn accepts(self, value: &mut Value) -> bool {
        match (self, &*value) {
            (Self::Float, &Value::Number(Scalar::Int(integer))) => *value = (integer as f64).into(),
            (Self::Bool, &Value::Number(Scalar::Int(flag @ 0..=1))) => *value = (flag == 1).into(),
            (Self::Int, &Value::Number(Scalar::Bool(flag))) => *value = i64::from(flag).into(),
            _ => {}
        }
        matches!(
            (self, value),
            (Self::Tensor, Value::Tensor(_))
                | (Self::Scalar, Value::Number(_))
                | (Self::Int, Value::Number(Scalar::Int(_)))
                | (Self::Float, Value::Number(Scalar::Float(_)))
                | (Self::Bool, Value::Number(Scalar::Bool(_)))
                | (Self::Text, Value::Text(_))
                | (Self::DType, Value::DType(_))
                | (Self::MemoryFormat, Value::MemoryFormat(_))
                | (Self::Device, Value::Device(_))
        )
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.name)?;
        let first_keyword = self.arguments.iter().position(|argument| argument.keyword_only);
        for (index, argument) in self.arguments.iter().enumerate() {
            let comma = if index > 0 { ", " } else { "" };
            let star = if first_keyword == Some(index) { "*, " } else { "" };
            write!(f, "{comma}{star}{} {}", argument.ty, argument.name)?;
            argument.default.as_ref().map_or(Ok(()), |(text, _)| write!(f, "={text}"))?;
        }
        write!(f, ") -> {}", self.returns)
    }
}
