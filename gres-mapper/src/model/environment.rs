//! A task's environment, and changes to it.

use std::collections::BTreeMap;
use std::sync::Arc;

/// Environment variables by name. Collect it from pairs of name and value.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Environment(Arc<BTreeMap<String, String>>);

impl Environment {
    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The value of a variable that holds a whole number.
    pub fn number(&self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    /// Sets a variable or, given `None`, removes it.
    pub fn set(&mut self, name: &str, value: Option<&str>) {
        match value {
            Some(value) => Arc::make_mut(&mut self.0).insert(name.to_owned(), value.to_owned()),
            None => Arc::make_mut(&mut self.0).remove(name),
        };
    }

    /// Makes the changes.
    pub fn apply(&mut self, changes: &[Change]) {
        changes
            .iter()
            .for_each(|change| self.set(&change.name, change.value.as_deref()));
    }

    /// A copy with the changes made.
    pub(crate) fn with(&self, changes: &[Change]) -> Self {
        let mut changed = self.clone();
        changed.apply(changes);
        changed
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Returns the changes in `wanted` that would alter this environment.
    pub(crate) fn difference(&self, mut wanted: Vec<Change>) -> Vec<Change> {
        wanted.retain(|change| self.get(&change.name) != change.value.as_deref());
        wanted
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut variables = BTreeMap::new();
        for (name, value) in pairs {
            // Of two entries with one name, getenv finds the first.
            variables.entry(name.into()).or_insert_with(|| value.into());
        }
        Self(Arc::new(variables))
    }
}

/// One variable to set or remove.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The variable.
    pub name: String,
    /// Its new value, or `None` to remove it.
    pub value: Option<String>,
}

impl Change {
    /// Sets `name` to `value` or, given `None`, removes it.
    pub fn new(name: &str, value: Option<String>) -> Self {
        Self {
            name: name.to_owned(),
            value,
        }
    }

    pub(crate) fn set(name: &str, value: impl ToString) -> Self {
        Self::new(name, Some(value.to_string()))
    }
}
