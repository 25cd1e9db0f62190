//! Slurm's bracket lists: `gpu[01-16,20],login1` and `/dev/nvidia[0,2-3]`.

use std::fmt;

use gres_mapper::slurm::MAX_GRES;
use gres_mapper::text::{listed, printable};
use gres_mapper::{Error, ErrorKind};

/// Numbers from `first` to `last`, padded with zeros to `width`.
#[derive(Clone, Copy)]
struct Span {
    first: u64,
    last: u64,
    width: usize,
}

enum Part<'a> {
    Text(&'a str),
    Numbers(Vec<Span>),
}

impl Span {
    fn count(&self) -> u64 {
        (self.last - self.first).saturating_add(1)
    }

    /// The number that `digits` spell, if it is one of these and is padded as they are.
    fn number(&self, digits: &str) -> Option<u64> {
        let is_padded =
            digits.len() == self.width || (digits.len() > self.width && !digits.starts_with('0'));
        digits
            .parse()
            .ok()
            .filter(|number| is_padded && (self.first..=self.last).contains(number))
    }

    fn without(self, digits: &str) -> Vec<Self> {
        let Some(number) = self.number(digits) else {
            return vec![self];
        };
        let below = (number > self.first).then(|| Self {
            last: number - 1,
            ..self
        });
        let above = (number < self.last).then(|| Self {
            first: number + 1,
            ..self
        });
        below.into_iter().chain(above).collect()
    }
}

impl Part<'_> {
    fn count(&self) -> u64 {
        match self {
            Self::Text(_) => 1,
            Self::Numbers(spans) => spans.iter().map(Span::count).fold(0, u64::saturating_add),
        }
    }

    /// `position` is below its count.
    fn nth(&self, mut position: u64) -> String {
        let spans = match self {
            Self::Text(text) => return (*text).to_owned(),
            Self::Numbers(spans) => spans,
        };
        for span in spans {
            if position < span.count() {
                return format!("{:0width$}", span.first + position, width = span.width);
            }
            position -= span.count();
        }
        String::new()
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spelt = |&Span { first, last, width }: &Span| {
            if first == last {
                format!("{first:0width$}")
            } else {
                format!("{first:0width$}-{last:0width$}")
            }
        };
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Numbers(spans) => write!(f, "[{}]", listed(spans.iter().map(spelt))),
        }
    }
}

/// Calls `visit` with the parts of each item. Commas and blanks separate them.
fn each_item(list: &str, mut visit: impl FnMut(&[Part]) -> Result<(), Error>) -> Result<(), Error> {
    let refusal = || {
        Error::new(
            ErrorKind::Configuration,
            format!("'{}' is not a list such as name[0-3,7]", printable(list)),
        )
    };
    let span = |text: &str| {
        let number = |digits: &str| {
            if digits.len() > 20 || digits.starts_with('+') {
                return None;
            }
            digits.parse().ok()
        };
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(Span {
            first: number(first)?,
            last: number(last)?,
            width: first.len(),
        })
        .filter(|span| span.first <= span.last)
    };
    let mut rest = list;
    let mut parts = Vec::new();
    loop {
        let (text, after) =
            rest.split_at(rest.find(['[', ']', ',', ' ', '\t']).unwrap_or(rest.len()));
        parts.extend((!text.is_empty()).then_some(Part::Text(text)));
        if parts.len() > 32 || after.starts_with(']') {
            return Err(refusal());
        }
        if let Some(after) = after.strip_prefix('[') {
            let (inside, after) = after.split_once(']').ok_or_else(refusal)?;
            parts.push(Part::Numbers(
                inside
                    .split(',')
                    .map(span)
                    .collect::<Option<_>>()
                    .ok_or_else(refusal)?,
            ));
            rest = after;
            continue;
        }
        if !parts.is_empty() {
            visit(&std::mem::take(&mut parts))?;
        }
        match after.strip_prefix([',', ' ', '\t']) {
            Some(after) => rest = after,
            None => return Ok(()),
        }
    }
}

/// The first name in the list.
pub fn first(list: &str) -> Option<String> {
    nth(list, 0)
}

/// The name at this position in the list, which is not expanded.
pub fn nth(list: &str, position: usize) -> Option<String> {
    let mut left = position as u64;
    let mut found = None;
    let parsed = each_item(list, |parts| {
        let count = parts.iter().map(Part::count).fold(1, u64::saturating_mul);
        if left >= count {
            left -= count;
        } else if found.is_none() {
            // The last part changes fastest.
            let mut name = String::new();
            for part in parts.iter().rev() {
                name.insert_str(0, &part.nth(left % part.count()));
                left /= part.count();
            }
            found = Some(name);
        }
        Ok(())
    });
    parsed.ok().and(found)
}

/// The names of a job's nodes. Unlike [`expand`], this takes a list of any size that a job can have.
pub fn names(list: &str) -> Vec<String> {
    (0..=usize::from(u16::MAX))
        .map_while(|position| nth(list, position))
        .collect()
}

/// Whether `name` is in the list, which is never expanded.
pub fn matches(list: &str, name: &str) -> Result<bool, Error> {
    let mut found = false;
    each_item(list, |parts| {
        found |= item_matches(parts, name);
        Ok(())
    })?;
    Ok(found)
}

fn item_matches(parts: &[Part], name: &str) -> bool {
    // What may be left of the name after each part.
    let mut rests = vec![name];
    for part in parts {
        rests = rests.iter().flat_map(|rest| after(part, rest)).collect();
        rests.sort_by_key(|rest| rest.len());
        rests.dedup();
    }
    rests.contains(&"")
}

/// Whether two lists have a name in common. One of them must be short enough to expand.
pub fn overlap(a: &str, b: &str) -> Result<bool, Error> {
    let (names, list) = match expand(a) {
        Ok(names) => (names, b),
        Err(_) => (expand(b)?, a),
    };
    Ok(names.iter().any(|name| matches(list, name) == Ok(true)))
}

/// The list without `name`; empty if that leaves none.
pub fn without(list: &str, name: &str) -> Result<String, Error> {
    let mut items = Vec::new();
    each_item(list, |parts| {
        let item: String = parts.iter().map(Part::to_string).collect();
        match parts {
            _ if !item_matches(parts, name) => items.push(item),
            [Part::Text(prefix), Part::Numbers(spans)] => {
                let digits = &name[prefix.len()..];
                let others: Vec<Span> =
                    spans.iter().flat_map(|span| span.without(digits)).collect();
                if !others.is_empty() {
                    items.push(format!("{prefix}{}", Part::Numbers(others)));
                }
            }
            _ => items.extend(expand(&item)?.into_iter().filter(|other| other != name)),
        }
        Ok(())
    })?;
    Ok(items.join(","))
}

fn after<'a>(part: &Part, name: &'a str) -> Vec<&'a str> {
    match part {
        Part::Text(text) => name.strip_prefix(text).into_iter().collect(),
        Part::Numbers(spans) => {
            let lengths = 1..=name.bytes().take_while(u8::is_ascii_digit).count().min(20);
            lengths
                .filter(|&n| spans.iter().any(|span| span.number(&name[..n]).is_some()))
                .map(|n| &name[n..])
                .collect()
        }
    }
}

/// The names in a list of device files, in order.
pub fn expand(list: &str) -> Result<Vec<String>, Error> {
    const LONGEST: usize = 4096;
    let too_many = || {
        Error::new(
            ErrorKind::Configuration,
            format!(
                "'{}' names over {MAX_GRES} files, or too long a path",
                printable(list)
            ),
        )
        .with_remedy("shorten it")
    };
    let mut names: Vec<String> = Vec::new();
    each_item(list, |parts| {
        let mut stems = vec![String::new()];
        for part in parts {
            let endings: Vec<String> = match part {
                Part::Text(text) => vec![(*text).to_owned()],
                Part::Numbers(spans) => (spans.iter())
                    .flat_map(|span| {
                        (span.first..=span.last)
                            .map(|number| format!("{number:0width$}", width = span.width))
                    })
                    .take(MAX_GRES as usize + 1)
                    .collect(),
            };
            if names.len() + stems.len() * endings.len() > MAX_GRES as usize
                || stems[0].len() + endings[0].len() > LONGEST
            {
                return Err(too_many());
            }
            stems = stems
                .iter()
                .flat_map(|stem| endings.iter().map(move |ending| format!("{stem}{ending}")))
                .collect();
        }
        names.append(&mut stems);
        Ok(())
    })?;
    Ok(names)
}
