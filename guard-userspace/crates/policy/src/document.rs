//! One policy file's TOML, checked key by key.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::Error;
use crate::keys::{Key, Role, Tier};
use crate::limits::MAX_NAME_BYTES;
use crate::source::Source;

type Value<'a> = Spanned<DeValue<'a>>;

/// The keys of the tables whose lists have a role.
const ROLE_KEYS: [(&str, &str, Role, Key); 15] = [
    ("private", "read", Role::Private, Key::Read),
    ("private", "write", Role::Private, Key::Write),
    ("private", "delete", Role::Private, Key::Delete),
    ("private", "connect", Role::Private, Key::Connect),
    ("private", "program", Role::Program, Key::Exec),
    ("quiet", "read", Role::Quiet, Key::Read),
    ("quiet", "write", Role::Quiet, Key::Write),
    ("quiet", "connect", Role::Quiet, Key::Connect),
    ("record", "write", Role::Record, Key::Write),
    ("record", "delete", Role::Record, Key::Delete),
    ("record", "command", Role::Record, Key::Command),
    ("record", "connect", Role::Record, Key::Connect),
    ("record", "request", Role::Record, Key::Request),
    ("record", "push", Role::Record, Key::Push),
    ("review", "write", Role::Review, Key::Write),
];

/// A string of the file, and where it stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Text {
    pub value: String,
    pub span: Range<usize>,
}

/// What a file may set, or leave to the files that it extends.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub audit: Option<bool>,
    /// By [`Key`].
    pub defaults: [Option<Tier>; Key::WITH_DEFAULT.len()],
}

impl Settings {
    /// Order in `extends` never matters, so where two bases disagree the stricter one holds.
    pub fn beside(self, other: Self) -> Self {
        Self {
            audit: [self.audit, other.audit].into_iter().flatten().min(),
            defaults: std::array::from_fn(|key| self.defaults[key].max(other.defaults[key])),
        }
    }

    /// What a file leaves unset comes from its bases.
    pub fn over(self, bases: Self) -> Self {
        Self {
            audit: self.audit.or(bases.audit),
            defaults: std::array::from_fn(|key| self.defaults[key].or(bases.defaults[key])),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Document {
    pub extends: Vec<Text>,
    pub settings: Settings,
    /// Where a ceiling lets agents work.
    pub workspaces: Option<Vec<Text>>,
    pub lists: Vec<(Tier, Key, Vec<Text>)>,
    /// The lists of `[private]`, `[quiet]`, `[record]` and `[review]`.
    pub roles: Vec<(Role, Key, Vec<Text>)>,
    /// The names of `env.drop` and `env.keep`.
    pub dropped: Vec<Text>,
    pub kept: Vec<Text>,
    /// What it takes out of the deny, ask and private rules of the files that it extends.
    pub excepts: Vec<(Key, Vec<Text>)>,
    /// The policy of each subagent type.
    pub subagents: Vec<(String, Text)>,
    pub credentials: Vec<CredentialText>,
}

/// One table of `[credentials]`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CredentialText {
    pub variable: Text,
    pub from: Option<Text>,
    pub hosts: Vec<Text>,
    pub is_private: bool,
}

impl CredentialText {
    /// What follows `kind` in its `from`.
    pub fn source(&self, kind: &str) -> Option<Text> {
        let Text { value, span } = self.from.as_ref()?;
        Some(Text { value: value.strip_prefix(kind)?.trim().into(), span: span.clone() })
    }
}

/// One policy file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Unit {
    pub source: Source,
    pub document: Document,
    /// Nobody has vouched for it, so it must widen nothing, not even by what it denies.
    pub untrusted: bool,
}

impl Document {
    /// Whether all that it says is in its `[deny]`, `[ask]` and `env.drop`.
    pub fn only_denies(&self) -> bool {
        let Settings { audit, defaults } = self.settings;
        self.lists.iter().all(|(tier, _, texts)| *tier != Tier::Allow || texts.is_empty())
            && self.excepts.iter().all(|(_, texts)| texts.is_empty())
            && self.roles.iter().all(|(.., texts)| texts.is_empty())
            && self.kept.is_empty()
            && self.credentials.is_empty()
            && self.extends.is_empty()
            && self.subagents.is_empty()
            && audit.is_none()
            && defaults.iter().all(Option::is_none)
    }

    pub fn into_denies(mut self) -> Self {
        let asks = self.lists.extract_if(.., |(tier, ..)| *tier == Tier::Ask);
        let roles = asks.map(|(_, key, texts)| (Role::Caution, key, texts)).collect();
        self.lists.retain(|(tier, ..)| *tier == Tier::Deny);
        Self { lists: self.lists, roles, dropped: self.dropped, ..Self::default() }
    }

    /// Every pattern of a rule or an exception.
    pub fn patterns(&self) -> impl Iterator<Item = &Text> {
        let lists = self.lists.iter().map(|it| &it.2).chain(self.roles.iter().map(|it| &it.2));
        let hosts = self.credentials.iter().map(|it| &it.hosts);
        lists.chain(self.excepts.iter().map(|it| &it.1)).chain(hosts).flatten()
    }

    pub fn parse(source: &Source) -> Result<Self, Error> {
        let table = DeTable::parse(&source.text).map_err(|error| {
            let place = source.place(&error.span().unwrap_or(0..0));
            let mut fault = Error::new(format!("invalid TOML: {}", error.message()));
            if place.parts.concat().contains(['“', '”', '‘', '’']) {
                fault = fault.help("use straight quotes (\")");
            } else if place.parts.concat().contains('\u{a0}') {
                fault = fault.help("the line has a no-break space: type a plain one");
            } else if error.message().contains("escape") {
                fault = fault.help("put a pattern that has a backslash in 'single quotes'");
            }
            fault.at(place)
        })?;
        Reader(source).document(table.get_ref())
    }
}

struct Reader<'a>(&'a Source);

impl Reader<'_> {
    fn document(&self, table: &DeTable<'_>) -> Result<Document, Error> {
        const KEYS: [&str; 16] = [
            "version",
            "extends",
            "mode",
            "allow",
            "ask",
            "deny",
            "except",
            "private",
            "quiet",
            "record",
            "review",
            "env",
            "credentials",
            "default",
            "subagents",
            "workspaces",
        ];
        // A later version may have other keys, so its number is the better complaint.
        let version = table.iter().find(|(key, _)| key.get_ref() == "version");
        if let Some((_, version)) = version {
            self.version(version)?;
        }
        let mut document = Document::default();
        for (key, value) in table {
            match key.get_ref().as_ref() {
                "version" => {}
                "extends" => document.extends = self.strings("extends", value)?,
                "workspaces" => document.workspaces = Some(self.strings("workspaces", value)?),
                "mode" => {
                    let mode = self.choice("mode", value, &["enforce", "audit"])?;
                    document.settings.audit = Some(mode == 1);
                }
                "except" => document.excepts = self.lists("except", value)?,
                table @ ("private" | "quiet" | "record" | "review") => {
                    let (names, roles): (Vec<_>, Vec<_>) = ROLE_KEYS
                        .iter()
                        .filter(|it| it.0 == table)
                        .map(|it| (it.1, (it.2, it.3)))
                        .unzip();
                    for (index, texts) in self.named_lists(table, value, &names)? {
                        document.roles.push((roles[index].0, roles[index].1, texts));
                    }
                }
                "env" => {
                    for (index, texts) in self.named_lists("env", value, &["drop", "keep"])? {
                        *[&mut document.dropped, &mut document.kept][index] = texts;
                    }
                }
                "credentials" => {
                    for (name, table) in self.table("credentials", value)? {
                        let variable =
                            Text { value: name.get_ref().to_string(), span: name.span() };
                        document.credentials.push(self.credential(variable, table)?);
                    }
                }
                "default" => self.defaults(value, &mut document.settings)?,
                "subagents" => document.subagents = self.subagents(value)?,
                name => match Tier::ALL.into_iter().find(|tier| tier.name() == name) {
                    Some(tier) => {
                        let lists = self.lists(name, value)?.into_iter();
                        document.lists.extend(lists.map(|(key, texts)| (tier, key, texts)));
                    }
                    None => return Err(self.unknown(name, key.span(), None, &KEYS)),
                },
            }
        }
        if version.is_none() {
            let error =
                Error::new("`version` is missing").help("start the file with `version = 1`");
            return Err(error.at(self.0.place(&(0..0))));
        }
        Ok(document)
    }

    fn version(&self, value: &Value<'_>) -> Result<(), Error> {
        let error = match value.get_ref().as_integer() {
            Some(number) if number.as_str() == "1" => return Ok(()),
            Some(number) => Error::new(format!("policy version {number} is not supported"))
                .help("this agent-guard reads version 1"),
            None => Error::new("`version` must be a whole number").help("write `version = 1`"),
        };
        Err(error.at(self.0.place(&value.span())))
    }

    fn lists(&self, table: &str, value: &Value<'_>) -> Result<Vec<(Key, Vec<Text>)>, Error> {
        let lists = self.named_lists(table, value, &Key::ALL.map(Key::name))?;
        Ok(lists.into_iter().map(|(index, texts)| (Key::ALL[index], texts)).collect())
    }

    /// A table's lists, each with the index of its key among `keys`.
    fn named_lists(
        &self,
        table: &str,
        value: &Value<'_>,
        keys: &[&str],
    ) -> Result<Vec<(usize, Vec<Text>)>, Error> {
        let mut lists = Vec::new();
        for (name, list) in self.table(table, value)? {
            let Some(index) = keys.iter().position(|key| key == name.get_ref()) else {
                return Err(self.unknown(name.get_ref(), name.span(), Some(table), keys));
            };
            lists.push((index, self.strings(keys[index], list)?));
        }
        Ok(lists)
    }

    fn defaults(&self, value: &Value<'_>, settings: &mut Settings) -> Result<(), Error> {
        for (name, verdict) in self.table("default", value)? {
            match Key::from_name(name.get_ref()) {
                Some(Key::Command) => {
                    let error = Error::new("`command` has no default")
                        .help("a command that no rule matches takes its `exec` verdict");
                    return Err(error.at(self.0.place(&name.span())));
                }
                Some(Key::Listen) => {
                    let error = Error::new("`listen` has no default of its own").help(
                        "it takes that of `connect`; to open every port, allow `listen = [\"*\"]`",
                    );
                    return Err(error.at(self.0.place(&name.span())));
                }
                Some(key) if key.is_for_gateway() => {
                    let error = Error::new(format!("`{}` has no default of its own", key.name()))
                        .help("what no rule matches takes the verdict of `connect` for its host");
                    return Err(error.at(self.0.place(&name.span())));
                }
                Some(key) => {
                    let tier = self.choice(key.name(), verdict, &Tier::ALL.map(Tier::name))?;
                    settings.defaults[key as usize] = Some(Tier::ALL[tier]);
                }
                None => {
                    let keys = Key::WITH_DEFAULT.map(Key::name);
                    return Err(self.unknown(name.get_ref(), name.span(), Some("default"), &keys));
                }
            }
        }
        Ok(())
    }

    fn credential(&self, variable: Text, value: &Value<'_>) -> Result<CredentialText, Error> {
        let name = format!("credentials.{}", variable.value);
        let mut it = CredentialText { variable, from: None, hosts: Vec::new(), is_private: false };
        for (key, value) in self.table(&name, value)? {
            match key.get_ref().as_ref() {
                "from" => it.from = Some(self.string("from", value)?),
                "hosts" => it.hosts = self.strings("hosts", value)?,
                "private" => {
                    let error = || self.mismatch("private", value, "true or false");
                    it.is_private = value.get_ref().as_bool().ok_or_else(error)?;
                }
                other => {
                    let keys = ["from", "hosts", "private"];
                    return Err(self.unknown(other, key.span(), Some(&name), &keys));
                }
            }
        }
        Ok(it)
    }

    fn subagents(&self, value: &Value<'_>) -> Result<Vec<(String, Text)>, Error> {
        let mut types = Vec::new();
        for (kind, policy) in self.table("subagents", value)? {
            if !(1..=MAX_NAME_BYTES).contains(&kind.get_ref().len()) {
                let message = format!("a subagent type has 1 to {MAX_NAME_BYTES} bytes");
                return Err(Error::new(message).at(self.0.place(&kind.span())));
            }
            types.push((kind.get_ref().to_string(), self.string(kind.get_ref(), policy)?));
        }
        Ok(types)
    }

    fn unknown(&self, key: &str, span: Range<usize>, table: Option<&str>, keys: &[&str]) -> Error {
        let error = match table {
            Some(table) => Error::new(format!("unknown key `{key}` in [{table}]")),
            None => Error::new(format!("unknown key `{key}`")),
        };
        let error = if table.is_none() && Key::from_name(key).is_some() {
            error.help("put it under [allow], [ask] or [deny]")
        } else if ["version", "extends", "mode", "workspaces"].contains(&key) {
            error.help("move it above the first [table]")
        } else {
            error.choose_from(key, keys)
        };
        error.at(self.0.place(&span))
    }

    fn mismatch(&self, key: &str, value: &Value<'_>, expected: &str) -> Error {
        let found = value.get_ref().type_str();
        Error::new(format!("`{key}` takes {expected}, not this {found}"))
            .at(self.0.place(&value.span()))
    }

    fn table<'v, 'i>(&self, key: &str, value: &'v Value<'i>) -> Result<&'v DeTable<'i>, Error> {
        let error = || self.mismatch(key, value, "a table").help(format!("write [{key}]"));
        value.get_ref().as_table().ok_or_else(error)
    }

    fn string(&self, key: &str, value: &Value<'_>) -> Result<Text, Error> {
        let text = value.get_ref().as_str().ok_or_else(|| self.mismatch(key, value, "text"))?;
        Ok(Text { value: text.to_owned(), span: value.span() })
    }

    fn strings(&self, key: &str, value: &Value<'_>) -> Result<Vec<Text>, Error> {
        let error = || self.mismatch(key, value, "a list").help(format!("write {key} = [\"…\"]"));
        let items = value.get_ref().as_array().ok_or_else(error)?;
        items.iter().map(|item| self.string(key, item)).collect()
    }

    /// The index of the value among `choices`.
    fn choice(&self, key: &str, value: &Value<'_>, choices: &[&str]) -> Result<usize, Error> {
        let Text { value, span } = self.string(key, value)?;
        choices.iter().position(|choice| *choice == value).ok_or_else(|| {
            let error = Error::new(format!("`{key}` can't be \"{value}\""));
            error.choose_from(&value, choices).at(self.0.place(&span))
        })
    }
}
