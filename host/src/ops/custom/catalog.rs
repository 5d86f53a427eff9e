//! The custom operators of one runtime, and what implements each.

use std::collections::BTreeMap;
use std::sync::Arc;

use opdock_base::invalid;
use parking_lot::RwLock;

use super::function::Erased;
use super::{Batched, CustomOp};
use crate::{Error, Operator, Plugin, Result};

/// A function that computes an operator.
pub(super) struct Body {
    pub(super) function: Erased,
    /// It is a closure over the host's memory, and not a composite.
    pub(super) on_host: bool,
}

/// What gives the shapes and dtypes of an operator's results.
pub(super) enum Fake {
    Function(Erased),
    /// The shape rule of the plugin's operator with that index.
    Plugin(Plugin, usize),
}

#[derive(Default)]
pub(super) struct Definition {
    /// A pointwise operator has its expression instead, and a plugin's has only its kernel.
    pub(super) body: Option<Body>,
    pub(super) fake: Option<Fake>,
    /// The results whose extents the fake function cannot know.
    pub(super) sized_by_data: Vec<usize>,
    /// The drivers on whose devices it runs, unless that is all.
    pub(super) device_types: Option<Vec<String>>,
    pub(super) batched: Option<Batched>,
}

impl Definition {
    /// The driver that brought it.
    pub(super) fn owner(&self) -> Option<&str> {
        if let Some(Fake::Plugin(plugin, _)) = &self.fake { Some(plugin.name()) } else { None }
    }
}

type Entries = BTreeMap<&'static str, (&'static Operator, Arc<Definition>)>;

#[derive(Default)]
pub(crate) struct Catalog(RwLock<Entries>);

impl Catalog {
    /// Enters all the forms of an operator, or none.
    pub(crate) fn define(&self, operator: CustomOp) -> Result<&'static Operator> {
        let (forms, definition) = operator.finish()?;
        let (mut entries, definition) = (self.0.write(), Arc::new(definition));
        forms.iter().try_for_each(|form| check_free(&entries, form, None))?;
        entries.extend(forms.iter().map(|form| (form.name(), (form, definition.clone()))));
        Ok(&forms[0])
    }

    /// Enters the operators that a plugin brings, in place of those of the driver that it replaces.
    pub(crate) fn adopt(&self, plugin: &Plugin) -> Result<()> {
        let (mut entries, driver) = (self.0.write(), Some(plugin.name()));
        plugin
            .operators()
            .iter()
            .try_for_each(|operator| check_free(&entries, operator, driver))?;
        entries.retain(|_, (_, definition)| definition.owner() != driver);
        for (index, &operator) in plugin.operators().iter().enumerate() {
            let fake = Some(Fake::Plugin(plugin.clone(), index));
            let definition = Definition { fake, ..Definition::default() };
            entries.insert(operator.name(), (operator, Arc::new(definition)));
        }
        Ok(())
    }

    pub(super) fn named(&self, name: &str) -> Option<&'static Operator> {
        self.0.read().get(name).map(|entry| entry.0)
    }

    pub(super) fn operators(&self) -> Vec<&'static Operator> {
        self.0.read().values().map(|entry| entry.0).collect()
    }

    /// It is an error if the operator is another runtime's.
    pub(super) fn definition(&self, operator: &Operator) -> Result<Arc<Definition>> {
        match self.0.read().get(operator.name()) {
            Some((known, definition)) if std::ptr::eq(*known, operator) => Ok(definition.clone()),
            _ => Err(Error::unknown_operator(operator.name(), Vec::new())),
        }
    }
}

/// Refuses a name that is taken, unless by the driver that is being replaced.
fn check_free(entries: &Entries, operator: &Operator, replaced: Option<&str>) -> Result<()> {
    match entries.get(operator.name()).map(|(_, definition)| definition.owner()) {
        Some(None) => Err(invalid!("{} is already defined", operator.name())),
        Some(Some(owner)) if Some(owner) != replaced => {
            Err(invalid!("{} is already defined, by the driver {owner}", operator.name()))
        }
        _ => Ok(()),
    }
}
