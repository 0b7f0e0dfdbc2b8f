//! The files that run later. The list is policies/data/run-later.toml.

use std::sync::LazyLock;

use gix_glob::wildmatch::Mode;
use serde::Deserialize;

pub const TEXT: &str = include_str!("../../../../policies/data/run-later.toml");

pub static LATER: LazyLock<Later> =
    LazyLock::new(|| toml::from_str(TEXT).expect("the text is a constant, parsed by the tests"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Later {
    project: Vec<Pattern>,
    except: Vec<Pattern>,
    pub outside: Vec<Outside>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Outside {
    pub variable: Option<String>,
    pub default: String,
    pub saved: Vec<String>,
    pub keys: Vec<String>,
    pub caches: Vec<String>,
}

/// A pattern for each name.
#[derive(Deserialize)]
#[serde(from = "String")]
struct Pattern(Vec<String>);

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self(text.split('/').map(str::to_owned).collect())
    }
}

fn ends_with(names: &[&[u8]], patterns: &[String]) -> bool {
    let fits = |(pattern, name): (&String, &&[u8])| {
        gix_glob::wildmatch(pattern.as_str().into(), (*name).into(), Mode::empty())
    };
    patterns.len() <= names.len() && patterns.iter().rev().zip(names.iter().rev()).all(fits)
}

fn names(path: &[u8]) -> Vec<&[u8]> {
    path.split(|&byte| byte == b'/').collect()
}

fn covers(patterns: &[Pattern], names: &[&[u8]]) -> bool {
    (1..=names.len()).any(|end| patterns.iter().any(|it| ends_with(&names[..end], &it.0)))
}

impl Later {
    /// For a path that is relative to the workspace.
    pub fn has(&self, path: &[u8]) -> bool {
        let names = names(path);
        !covers(&self.except, &names) && covers(&self.project, &names)
    }

    /// Whether a pattern starts at or above this directory, and goes on below it.
    pub fn leads_through(&self, directory: &[u8]) -> bool {
        let names = names(directory);
        self.project.iter().any(|it| (1..it.0.len()).any(|end| ends_with(&names, &it.0[..end])))
    }

    /// Whether nothing at or below this path counts.
    pub fn excepts(&self, path: &[u8]) -> bool {
        covers(&self.except, &names(path))
    }
}
