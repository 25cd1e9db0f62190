//! Removes a mapping from an environment, so that later steps and jobs do not inherit it.
//!
//! A mapping records each variable that it changed, with the new and the old value. If a variable no longer has our
//! value, the user has changed it, and it stays. A user can forge these notes, so they restore only variables that a
//! mapping can write.

mod record;

pub use record::Record;
pub(crate) use record::task_of;

use crate::model::variables;
use crate::model::variables::{Use, use_of};
use crate::{Change, Environment};

/// Holds the notes: `NAME@written@replaced`, with `/` between them.
pub const UNDO_NOTES: &str = "GPU_REMAP_UNDO";
/// Stands for a variable that is not set. No escaped value looks like it.
const UNSET: &str = "%";
/// A longer value is no list of GPUs, and could push the notes over the kernel's limit for a variable.
const LONGEST_REPLACED: usize = 4096;

/// The changes that restore the environment of `srun`, `sbatch` or `salloc`.
pub fn before_launch(env: &Environment) -> Vec<Change> {
    let mut changes = restoration(env);
    changes.extend(variables::names(Use::ForNodes).map(|name| Change::new(name, None)));
    env.difference(changes)
}

/// The changes that restore a job's environment on a node. Slurm's own variables stay, because Slurm may have written
/// the same value as we did.
pub fn after_launch(env: &Environment) -> Vec<Change> {
    let mut changes = restoration(env);
    changes.retain(|change| !slurm_may_write(&change.name));
    env.difference(changes)
}

/// The changes that remove an outer step's mapping. A mapping of this same task stays.
pub fn leftovers(env: &Environment) -> Vec<Change> {
    if Record::read(env).is_some_and(|record| record.is_from_task(env)) {
        return Vec::new();
    }
    after_launch(env)
}

/// The changes that remove any earlier mapping from `env`, apply `wanted`, and record how to undo it.
pub(crate) fn noted(env: &Environment, wanted: Vec<Change>) -> Vec<Change> {
    let restoring = restoration(env);
    let mut names: Vec<&str> = Vec::new();
    for Change { name, .. } in wanted.iter().chain(&restoring) {
        if name != UNDO_NOTES && !names.contains(&name.as_str()) {
            names.push(name);
        }
    }
    let for_this_task = env.with(&after_launch(env)).with(&wanted);
    let for_later_steps = env.with(&restoring);

    let mut changes = Vec::new();
    let mut notes = Vec::new();
    for name in names {
        let written = for_this_task.get(name);
        changes.push(Change::new(name, written.map(str::to_owned)));
        notes.extend(note(name, written, for_later_steps.get(name)));
    }
    let notes = (!notes.is_empty()).then(|| notes.join("/"));
    changes.push(Change::new(UNDO_NOTES, notes));
    env.difference(changes)
}

/// The text of a [`Note`], if there is something to undo.
fn note(name: &str, written: Option<&str>, replaced: Option<&str>) -> Option<String> {
    if written == replaced || !is_noted(name) {
        return None;
    }
    let replaced = replaced.filter(|value| value.len() <= LONGEST_REPLACED);
    Some([name, &escape(written), &escape(replaced)].join("@"))
}

fn slurm_may_write(name: &str) -> bool {
    use_of(name) == Some(Use::AlsoSlurms)
}

fn is_noted(name: &str) -> bool {
    matches!(
        use_of(name),
        Some(Use::Written | Use::AlsoSlurms | Use::AlsoTorchruns)
    )
}

/// One variable that a mapping changed.
struct Note<'a> {
    text: &'a str,
    name: &'a str,
    written: Option<String>,
    replaced: Option<String>,
}

/// The notes on variables that still hold what the mapping wrote.
fn valid_notes(env: &Environment) -> impl Iterator<Item = Note<'_>> {
    let notes = env.get(UNDO_NOTES).unwrap_or("").split('/');
    let notes = notes.filter_map(|text| {
        let &[name, written, replaced] = text.split('@').collect::<Vec<_>>().as_slice() else {
            return None;
        };
        Some(Note {
            text,
            name,
            written: unescape(written),
            replaced: unescape(replaced),
        })
    });
    notes.filter(|note| is_noted(note.name) && env.get(note.name) == note.written.as_deref())
}

/// Whether the variable holds what a mapping put there.
pub(crate) fn is_ours(env: &Environment, name: &str) -> bool {
    valid_notes(env).any(|note| note.name == name)
}

/// Forgets our notes on some variables, which then count as the user's.
pub(crate) fn disown(env: &mut Environment, is_users: impl Fn(&str) -> bool) {
    let others = valid_notes(env).filter(|note| !is_users(note.name));
    let notes = others.map(|note| note.text).collect::<Vec<_>>().join("/");
    env.set(UNDO_NOTES, (!notes.is_empty()).then_some(&notes));
}

fn restoration(env: &Environment) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    for note in valid_notes(env) {
        if changes.iter().all(|change| change.name != note.name) {
            changes.push(Change::new(note.name, note.replaced));
        }
    }
    changes.extend(
        variables::names(Use::Own)
            .filter(|name| env.get(name).is_some())
            .map(|name| Change::new(name, None)),
    );
    changes
}

fn escape(value: Option<&str>) -> String {
    value.map_or(UNSET.to_owned(), |value| {
        value
            .replace('%', "%25")
            .replace('/', "%2F")
            .replace('@', "%40")
    })
}

fn unescape(text: &str) -> Option<String> {
    (text != UNSET).then(|| {
        text.replace("%40", "@")
            .replace("%2F", "/")
            .replace("%25", "%")
    })
}
