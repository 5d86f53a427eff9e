//! An operator that a plugin brings.

use crate::property::Field;
use crate::{List, OutputInfo, Properties, Result};

/// Gives the tensors that a call returns, or says what is wrong with its arguments.
type Rule = fn(&List<'_, ()>) -> Result<Vec<OutputInfo>>;

/// A schema and its shape rule.
pub struct Operator {
    schema: &'static str,
    pub(crate) rule: Rule,
}

impl Operator {
    /// `schema` is in ATen's notation, under a namespace. `rule` gives the tensors that a call
    /// returns, or says what is wrong with it. It sees no data, and its tensors may be empty.
    pub const fn new(schema: &'static str, rule: Rule) -> Self {
        Self { schema, rule }
    }

    pub(crate) fn to_properties(&self) -> Properties {
        let mut properties = Properties::default();
        self.schema.to_owned().write("schema", &mut properties);
        properties
    }

    #[doc(hidden)]
    pub fn schema_of(properties: &Properties) -> String {
        let mut schema = String::new();
        schema.read("schema", properties);
        schema
    }
}
