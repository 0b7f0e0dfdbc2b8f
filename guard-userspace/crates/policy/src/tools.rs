//! What is known about each tool and harness. The data is policies/data/tools.toml.

/// The text of that file.
pub const TEXT: &str = include_str!("../../../../policies/data/tools.toml");
pub const TOOLS: &[Tool] = include!(concat!(env!("OUT_DIR"), "/tools.rs"));

type Texts = &'static [&'static str];

/// One entry. The head of the file explains each key.
#[derive(Debug)]
pub struct Tool {
    pub name: &'static str,
    pub programs: Texts,
    pub settings: Texts,
    pub secrets: Texts,
    pub tokens: Texts,
    pub optional: bool,
    pub public: bool,

    pub on_path: &'static str,
    pub siblings: Texts,

    pub sources: Texts,
    pub project_sources: Texts,
    pub format: &'static str,
    pub includes: Texts,
    pub files: Texts,
    pub runs: Texts,

    pub shared: Texts,
    pub variable: Texts,
    pub login: bool,
    pub node: bool,

    pub cache: &'static str,
    pub cache_key: &'static str,
    pub cache_settings: Texts,
    pub cached: Texts,
    pub linked: Texts,
    pub link_files: bool,
    pub store: Texts,

    pub harness: bool,
    pub home: Texts,
    pub project_settings: Texts,
    pub project_open: Texts,
    pub project_files: Texts,
    pub binaries: Texts,
    pub scripts: Texts,
    pub titles: Texts,
    pub environment: Texts,
    pub servers: Texts,
    pub exports: Texts,
}

impl Tool {
    pub fn named(name: &str) -> Option<&'static Self> {
        TOOLS.iter().find(|tool| tool.name == name)
    }

    /// The agents that have a preset, which has the name of their command.
    pub fn harnesses() -> impl Iterator<Item = &'static Self> {
        TOOLS.iter().filter(|tool| tool.harness)
    }

    /// Whether only a pattern that names it, such as `${settings:ssh}`, grants its files.
    pub fn is_on_request(&self) -> bool {
        self.optional || self.harness
    }

    /// The pattern for what agents read of its cache, given the pattern for the cache itself.
    pub fn cached_below(&self, cache: &str) -> Option<String> {
        match self.cached {
            [] => None,
            [part] => Some(format!("{cache}/{part}/**")),
            parts => Some(format!("{cache}/{{{}}}/**", parts.join(","))),
        }
    }

    pub(crate) fn patterns(&self) -> impl Iterator<Item = &'static str> {
        let Self { programs, settings, secrets, tokens, sources, shared, cache, .. } = *self;
        let lists = [programs, settings, secrets, tokens, sources, shared].into_iter().flatten();
        lists.copied().chain(Some(cache).filter(|it| !it.is_empty()))
    }
}
