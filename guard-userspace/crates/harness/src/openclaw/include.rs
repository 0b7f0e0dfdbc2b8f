//! Expands `$include` and `${VAR}` in an OpenClaw configuration.

use std::path::{Path, PathBuf};

use regex_lite::{Captures, Regex};
use serde_json::{Map, Value};

use crate::{Error, document};

/// OpenClaw's own limit.
const MAX_DEPTH: usize = 10;
/// Without this, ten small files that each include the next many times would never finish.
const MAX_FILES: usize = 1000;

/// The configuration at `path`, and every file that it was read from.
pub fn load(path: &Path) -> Result<(Value, Vec<PathBuf>), Error> {
    let mut loader = Loader::default();
    let mut document = loader.file(path)?;
    let variable = Regex::new(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}").expect("a valid expression");
    substitute(&mut document, &variable, &|name| std::env::var(name).ok());
    Ok((document, loader.files))
}

#[derive(Default)]
struct Loader {
    open: Vec<PathBuf>,
    files: Vec<PathBuf>,
}

impl Loader {
    fn file(&mut self, path: &Path) -> Result<Value, Error> {
        let document = document::read_json5(path)?;
        // A pipe, such as /dev/stdin, has no canonical name.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if self.open.contains(&real) {
            return Err(Error::invalid(path, "$include leads back to this file"));
        }
        if self.open.len() > MAX_DEPTH {
            return Err(Error::invalid(path, format!("$include is over {MAX_DEPTH} files deep")));
        }
        if self.files.len() == MAX_FILES {
            return Err(Error::invalid(path, format!("$include reads over {MAX_FILES} files")));
        }
        self.files.push(real.clone());
        self.open.push(real);
        let expanded = self.expand(document, path);
        self.open.pop();
        expanded
    }

    fn expand(&mut self, value: Value, path: &Path) -> Result<Value, Error> {
        match value {
            Value::Array(items) => items.into_iter().map(|item| self.expand(item, path)).collect(),
            Value::Object(mut object) => {
                let include = object.shift_remove("$include");
                let mut siblings = Map::new();
                for (key, value) in object {
                    siblings.insert(key, self.expand(value, path)?);
                }
                let Some(include) = include else { return Ok(siblings.into()) };
                let mut included = self.include(include, path)?;
                if !siblings.is_empty() {
                    if !included.is_object() {
                        return Err(Error::invalid(path, "keys beside $include need an object"));
                    }
                    merge(&mut included, siblings.into());
                }
                Ok(included)
            }
            scalar => Ok(scalar),
        }
    }

    fn include(&mut self, names: Value, path: &Path) -> Result<Value, Error> {
        let names = match names {
            Value::Array(names) => names,
            name => vec![name],
        };
        let mut merged = Value::Object(Map::new());
        for name in names {
            let name = name
                .as_str()
                .ok_or_else(|| Error::invalid(path, "$include takes a path or a list of paths"))?;
            merge(&mut merged, self.file(&path.parent().unwrap_or(path).join(name))?);
        }
        Ok(merged)
    }
}

/// Objects merge deeply and arrays concatenate; otherwise `later` wins.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                merge(earlier.entry(key).or_insert(Value::Null), value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}

/// An unset variable stays as written: most hold secrets, which nothing here needs.
fn substitute(value: &mut Value, variable: &Regex, lookup: &dyn Fn(&str) -> Option<String>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|v| substitute(v, variable, lookup)),
        Value::Object(map) => map.values_mut().for_each(|v| substitute(v, variable, lookup)),
        Value::String(text) => {
            let replace = |found: &Captures| {
                let escaped = !found[1].is_empty();
                lookup(&found[2])
                    .filter(|value| !escaped && !value.is_empty())
                    .unwrap_or_else(|| format!("${{{}}}", &found[2]))
            };
            *text = variable.replace_all(text, replace).into_owned();
        }
        _ => {}
    }
}
