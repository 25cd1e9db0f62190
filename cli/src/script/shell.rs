//! Lists the commands of a shell script, in the order of its text, each with the variables that it would get.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gres_mapper::{Error, ErrorKind};
use tree_sitter::{Node, ParseOptions, ParseState, Parser};

use super::command::Command;
use super::words::{Expander, Value, Variables, children, line_of, unknown};

const MAX_DEPTH: usize = 100;
const MAX_COMMANDS: usize = 2000;
const MAX_VARIABLES: usize = 500;
/// The parser needs milliseconds for a real script, but can take much longer to recover from errors.
const TIMEOUT: Duration = Duration::from_secs(1);

/// What a script's text says.
#[derive(Default)]
pub struct Listing {
    pub commands: Vec<Command>,
    /// Each comment, with its line and column.
    pub comments: Vec<(String, usize, usize)>,
    /// The files that the script writes with `cat` and a here-document, by their name without a directory.
    pub written_files: BTreeMap<String, String>,
    /// The first line that is not valid shell syntax. The listing stops there.
    pub syntax_error: Option<usize>,
}

fn too_large(cause: String) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
        .with_remedy("check a shorter script, with only the #SBATCH lines and the launch")
}

/// Reads `source`, which starts with these `variables`.
pub fn read(source: &str, variables: Variables) -> Result<Listing, Error> {
    let mut parser = Parser::new();
    parser
        .set_language(&tree_sitter_bash::LANGUAGE.into())
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    let start = Instant::now();
    let mut is_late = |_: &ParseState| start.elapsed() > TIMEOUT;
    let options = ParseOptions::new().progress_callback(&mut is_late);
    let tree = parser.parse_with_options(
        &mut |at, _| source.as_bytes().get(at..).unwrap_or(&[]),
        None,
        Some(options),
    );
    let tree = tree.ok_or_else(|| {
        too_large(format!(
            "the script cannot be parsed in {} s",
            TIMEOUT.as_secs()
        ))
    })?;
    check_depth(tree.root_node(), 0)?;
    let mut reader = Reader {
        source,
        variables: Arc::new(variables),
        listing: Listing::default(),
    };
    for statement in children(tree.root_node()) {
        if statement.has_error() || tree.root_node().is_error() {
            reader.listing.syntax_error = Some(line_of(statement));
            break;
        }
        reader.visit(statement, true)?;
    }
    Ok(reader.listing)
}

fn check_depth(node: Node, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(too_large(format!(
            "line {} nests over {MAX_DEPTH} levels deep",
            line_of(node)
        )));
    }
    children(node).try_for_each(|child| check_depth(child, depth + 1))
}

/// The outermost command substitutions below a node.
fn substitutions(node: Node) -> Vec<Node> {
    let of_part = |part| {
        if Node::kind(&part) == "command_substitution" {
            vec![part]
        } else {
            substitutions(part)
        }
    };
    children(node).flat_map(of_part).collect()
}

struct Reader<'a> {
    source: &'a str,
    variables: Arc<Variables>,
    listing: Listing,
}

impl<'a> Reader<'a> {
    fn source_of(&self, node: Node) -> &'a str {
        &self.source[node.byte_range()]
    }

    fn expander(&self) -> Expander<'_> {
        Expander {
            source: self.source,
            variables: &self.variables,
            made_from: None,
        }
    }

    /// `is_certain` is false for a statement that may not run, or may run several times.
    fn visit(&mut self, node: Node, is_certain: bool) -> Result<(), Error> {
        if self.listing.commands.len() > MAX_COMMANDS || self.variables.len() > MAX_VARIABLES {
            return Err(too_large(format!(
                "the script has over {MAX_COMMANDS} commands or {MAX_VARIABLES} variables"
            )));
        }
        match node.kind() {
            "comment" => {
                let comment = (
                    self.source_of(node).to_owned(),
                    line_of(node),
                    node.start_position().column,
                );
                self.listing.comments.push(comment);
            }
            "command" => {
                // A command substitution in its arguments can hold commands too.
                for substitution in substitutions(node) {
                    self.visit_branches(substitution)?;
                }
                self.add_command(node, is_certain);
            }
            "variable_assignment" => {
                substitutions(node)
                    .into_iter()
                    .try_for_each(|part| self.visit_branches(part))?;
                let (name, value) = self.assignment(node);
                self.set(name, value);
            }
            "declaration_command" => {
                let exports = self.source_of(node).starts_with("export");
                for part in children(node) {
                    self.visit(part, is_certain)?;
                    let name = self.source_of(part.child_by_field_name("name").unwrap_or(part));
                    if let Some(value) = Arc::make_mut(&mut self.variables).get_mut(name) {
                        value.is_exported |= exports;
                    }
                }
            }
            "unset_command" => {
                for name in children(node) {
                    let (name, line) = (self.source_of(name).to_owned(), line_of(node));
                    Arc::make_mut(&mut self.variables).insert(
                        name,
                        Value {
                            line,
                            ..Value::default()
                        },
                    );
                }
            }
            "redirected_statement" | "variable_assignments" | "compound_statement" => {
                self.add_written_file(node);
                children(node).try_for_each(|part| self.visit(part, is_certain))?;
            }
            _ => self.visit_branches(node)?,
        }
        Ok(())
    }

    /// For a condition, a loop, a function or a subshell. Whatever it assigns is unknown outside the branch that does so.
    fn visit_branches(&mut self, node: Node) -> Result<(), Error> {
        let assigned = self.assigned_in(node);
        let before = Arc::clone(&self.variables);
        let forget = |reader: &mut Self| {
            for &(name, line) in &assigned {
                reader.set(
                    name,
                    Value {
                        text: unknown(&format!("${name}")),
                        line,
                        ..Value::default()
                    },
                );
            }
        };
        if node.kind() == "function_definition" {
            // A function sees the variables at the time of its call, so only Slurm's are known.
            Arc::make_mut(&mut self.variables).retain(|_, value| value.line == 0);
        }
        if !["subshell", "list", "pipeline"].contains(&node.kind()) {
            forget(self);
        }
        children(node).try_for_each(|part| self.visit(part, false))?;
        if ["subshell", "function_definition"].contains(&node.kind()) {
            self.variables = before;
        }
        if node.kind() != "subshell" {
            forget(self);
        }
        Ok(())
    }

    /// The variables that a statement or its parts may change, each with a line.
    fn assigned_in(&self, node: Node) -> Vec<(&'a str, usize)> {
        let names: Vec<Node> = match node.kind() {
            "command" => return Vec::new(),
            "variable_assignment" => node.child_by_field_name("name").into_iter().collect(),
            "for_statement" => node.child_by_field_name("variable").into_iter().collect(),
            "unset_command" => children(node).collect(),
            _ => Vec::new(),
        };
        let own = names
            .into_iter()
            .map(|name| (self.source_of(name), line_of(name)));
        own.chain(children(node).flat_map(|part| self.assigned_in(part)))
            .collect()
    }

    fn assignment(&self, node: Node) -> (&'a str, Value) {
        let name = node
            .child_by_field_name("name")
            .map_or("", |name| self.source_of(name));
        let mut expander = self.expander();
        let mut text = node
            .child_by_field_name("value")
            .map_or(String::new(), |value| expander.text(value));
        if self.source_of(node)[name.len()..].starts_with('+') {
            text = unknown(&format!("${name}"));
        }
        (
            name,
            Value {
                text,
                line: line_of(node),
                made_from: expander.made_from,
                is_exported: false,
            },
        )
    }

    fn set(&mut self, name: &str, mut value: Value) {
        value.is_exported = self.variables.get(name).is_some_and(|old| old.is_exported);
        Arc::make_mut(&mut self.variables).insert(name.to_owned(), value);
    }

    fn add_command(&mut self, node: Node, is_certain: bool) {
        let mut variables = Arc::clone(&self.variables);
        let mut words = Vec::new();
        let mut expander = self.expander();
        for part in children(node) {
            match part.kind() {
                "variable_assignment" => {
                    let (name, value) = self.assignment(part);
                    Arc::make_mut(&mut variables).insert(
                        name.to_owned(),
                        Value {
                            is_exported: true,
                            ..value
                        },
                    );
                }
                "command_name" => {
                    words.extend(children(part).flat_map(|name| expander.arguments(name)))
                }
                "file_redirect" | "herestring_redirect" | "comment" => {}
                _ => words.extend(expander.arguments(part)),
            }
        }
        let is_in_background = std::iter::successors(Some(node), Node::parent)
            .any(|part| part.next_sibling().is_some_and(|next| next.kind() == "&"));
        let command = Command {
            line: line_of(node),
            words,
            variables,
            made_from: expander.made_from,
            is_certain,
            is_in_background,
        };
        if command.words.first().is_some_and(|name| name == "read") {
            for name in &command.words[1..] {
                self.set(
                    name,
                    Value {
                        text: unknown(&format!("${name}")),
                        line: command.line,
                        ..Value::default()
                    },
                );
            }
        }
        self.listing.commands.push(command);
    }

    /// Keeps the text of `cat >FILE <<END`, with which scripts write their wrappers.
    fn add_written_file(&mut self, statement: Node) {
        let parts: Vec<Node> = children(statement)
            .flat_map(|part| [part].into_iter().chain(children(part)))
            .collect();
        let find = |kind: &str| parts.iter().find(|part| part.kind() == kind).copied();
        let file =
            find("file_redirect").and_then(|redirect| redirect.child_by_field_name("destination"));
        let (Some(file), Some(delimiter), Some(body)) =
            (file, find("heredoc_start"), find("heredoc_body"))
        else {
            return;
        };
        let mut expander = self.expander();
        let path = expander.text(file);
        let is_quoted = self.source_of(delimiter).contains(['"', '\'', '\\']);
        let text = if is_quoted {
            self.source_of(body).to_owned()
        } else {
            expander.between(body, body.byte_range())
        };
        self.listing
            .written_files
            .insert(path.rsplit('/').next().unwrap_or("").to_owned(), text);
    }
}
