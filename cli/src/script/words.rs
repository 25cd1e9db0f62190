//! Expands the words of a shell command, as far as that is possible without running anything.

use std::collections::BTreeMap;
use std::ops::Range;

use tree_sitter::Node;

/// Stands in front of a part of a word whose value is not known. The part's source text follows it.
pub const UNKNOWN: char = '\u{e000}';
/// A longer value counts as unknown, so that a script cannot fill the memory by doubling a variable.
const LONGEST_VALUE: usize = 4096;
/// Slurm gives each task its own values of these. In the batch script they are all 0.
pub(super) const TASK_VARIABLES: [&str; 3] = ["SLURM_LOCALID", "SLURM_PROCID", "SLURM_NODEID"];

/// A text with its unknown parts as they were typed.
pub fn for_display(text: &str) -> String {
    text.replace(UNKNOWN, "")
}

/// The place where a script expands one of the [`TASK_VARIABLES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TaskVariable {
    pub name: &'static str,
    pub line: usize,
}

/// The value of a shell variable.
#[derive(Debug, Clone, Default)]
pub struct Value {
    pub text: String,
    /// The line of the assignment. It is 0 for a variable that the script did not set.
    pub line: usize,
    /// The task variable that the value was made from, if any.
    pub made_from: Option<TaskVariable>,
    pub is_exported: bool,
}

impl Value {
    pub fn is_known(&self) -> bool {
        !self.text.contains(UNKNOWN)
    }
}

pub type Variables = BTreeMap<String, Value>;

pub(super) fn line_of(node: Node) -> usize {
    node.start_position().row + 1
}

/// Expands nodes of the syntax tree of `source`.
pub(super) struct Expander<'a> {
    pub source: &'a str,
    pub variables: &'a Variables,
    /// The first task variable that an expansion has used.
    pub made_from: Option<TaskVariable>,
}

impl Expander<'_> {
    /// The arguments that one word of a command becomes. An unquoted variable is split at spaces.
    pub fn arguments(&mut self, word: Node) -> Vec<String> {
        let text = self.text(word);
        match word.kind() {
            "simple_expansion" | "expansion" => {
                text.split_whitespace().map(str::to_owned).collect()
            }
            "string" if ["\"$@\"", "\"${@}\""].contains(&&self.source[word.byte_range()]) => {
                text.split_whitespace().map(str::to_owned).collect()
            }
            _ => vec![text],
        }
    }

    /// The value of a word, without splitting.
    pub fn text(&mut self, word: Node) -> String {
        let source = &self.source[word.byte_range()];
        let text = match word.kind() {
            "word" | "number" => Some(unescaped(source, |_| true)),
            "raw_string" => Some(source.trim_matches('\'').to_owned()),
            "string" => Some(self.between(word, word.start_byte() + 1..word.end_byte() - 1)),
            "concatenation" | "command_name" => {
                Some(children(word).map(|part| self.text(part)).collect())
            }
            "simple_expansion" | "expansion" => self.expansion(word),
            "arithmetic_expansion" => self.number(word).map(|number| number.to_string()),
            _ => None,
        };
        text.filter(|text| text.len() <= LONGEST_VALUE)
            .unwrap_or_else(|| unknown(source))
    }

    /// Expands the `range` of a string in double quotes, or of a here-document.
    pub fn between(&mut self, string: Node, range: Range<usize>) -> String {
        let all = self.source;
        let literal = |from: usize, to: usize| {
            unescaped(all.get(from..to).unwrap_or(""), |next| {
                "$`\"\\\n".contains(next)
            })
        };
        let mut text = String::new();
        let mut done = range.start;
        for part in children(string).filter(|part| !part.kind().ends_with("_content")) {
            // The parser counts the spaces in front of an expansion as part of it.
            let source = &self.source[part.byte_range()];
            text += &literal(done, part.end_byte() - source.trim_start().len());
            text += &self.text(part);
            done = part.end_byte();
        }
        text + &literal(done, range.end)
    }

    /// `$NAME`, `${NAME}`, and `${NAME:-DEFAULT}` if the variable has a value.
    fn expansion(&mut self, expansion: Node) -> Option<String> {
        let name = expansion.named_child(0)?;
        let operator = expansion
            .child_by_field_name("operator")
            .map(|operator| operator.kind());
        let value = self.variable(name)?;
        match operator {
            None => Some(value),
            Some(":-" | ":=" | ":?" | "-") if !value.is_empty() => Some(value),
            Some(_) => None,
        }
    }

    fn variable(&mut self, name: Node) -> Option<String> {
        let text = &self.source[name.byte_range()];
        let value = self.variables.get(text)?;
        let own = TASK_VARIABLES
            .into_iter()
            .find(|known| *known == text && value.line == 0);
        let own = own.map(|known| TaskVariable {
            name: known,
            line: line_of(name),
        });
        self.made_from = self.made_from.or(value.made_from).or(own);
        Some(value.text.clone())
    }

    fn number(&mut self, node: Node) -> Option<i64> {
        match node.kind() {
            "arithmetic_expansion" | "parenthesized_expression"
                if node.named_child_count() == 1 =>
            {
                self.number(node.named_child(0)?)
            }
            "variable_name" => self.variable(node)?.parse().ok(),
            "binary_expression" => {
                let left = self.number(node.child_by_field_name("left")?)?;
                let right = self.number(node.child_by_field_name("right")?)?;
                match node.child_by_field_name("operator")?.kind() {
                    "+" => left.checked_add(right),
                    "-" => left.checked_sub(right),
                    "*" => left.checked_mul(right),
                    "/" => left.checked_div(right),
                    "%" => left.checked_rem(right),
                    _ => None,
                }
            }
            "number" | "simple_expansion" | "expansion" => self.text(node).parse().ok(),
            _ => None,
        }
    }
}

pub(super) fn children(node: Node) -> impl Iterator<Item = Node> {
    node.named_children(&mut node.walk())
        .collect::<Vec<_>>()
        .into_iter()
}

/// Marks a part whose value is not known. It stays one word.
pub(super) fn unknown(source: &str) -> String {
    let start: String = source
        .trim()
        .chars()
        .take_while(|c| !c.is_whitespace())
        .take(40)
        .collect();
    format!("{UNKNOWN}{start}")
}

/// Removes each backslash in front of a character that it `escapes`. An escaped line break disappears.
fn unescaped(source: &str, escapes: impl Fn(char) -> bool) -> String {
    let mut text = String::new();
    let mut characters = source.chars().peekable();
    while let Some(character) = characters.next() {
        match characters.next_if(|next| character == '\\' && escapes(*next)) {
            Some('\n') => {}
            Some(next) => text.push(next),
            None => text.push(character),
        }
    }
    text
}
