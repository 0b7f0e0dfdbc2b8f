//! Hides secrets in a command's words.
//!
//! A person approves what is left, and an agent may dress anything up as a secret. So little is
//! hidden: inside text that may be a script, nothing that ends or starts a shell command, and
//! never a value that looks like a path or an option.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const HIDDEN: &str = "[redacted]";

/// How the name of a variable, option, header or JSON key ends if its value is a secret.
const NAME: &str = concat!(
    "(?i:passw(?:or)?d|passphrase|secret|token|credentials?|authorization|cookie|signature",
    r"|(?:api|access|private|secret)-?key|_key|_pwd|(?:\b|_)(?:pass|auth|sig))",
);
/// An unquoted value inside a script.
const BARE: &str = r#"[^\s'"`;&|<>()]+"#;
/// A quoted one.
const QUOTED: &str = r#"'[^\n'"`;&|<>()]+'|"[^\n'"`;&|<>()]+""#;

/// Credentials that are known by their look.
const SHAPES: [&str; 9] = [
    r"\b(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|pypi-)[\w-]{20,}",
    r"\b(?:sk-|[sr]k_(?:live|test)_)[\w-]{16,}",
    r"\bxox[a-z]-[\w-]{10,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"\bAIza[\w-]{35}",
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"\d{6,}:[\w-]{35}",
    r"hooks\.slack\.com/services/[\w/]+",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:(?:\s|\\n)*[\w+/=]{16,})+",
];

/// Programs with a short option for a password, and whether its value may be the next word.
const SHORT_OPTIONS: [(&str, &str, bool); 6] = [
    ("mysql", "-p", false),
    ("mysqldump", "-p", false),
    ("mariadb", "-p", false),
    ("sshpass", "-p", true),
    ("redis-cli", "-a", true),
    ("login", "-p", true),
];

/// Each pattern's first group is the secret.
static IN_TEXT: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let scheme = "(?i:bearer|basic|token) +";
    [
        format!("({})", SHAPES.join("|")),
        r#"://[^\s/:@]*:([^\s/'"`;&|<>()]+)@"#.into(),
        format!(r#"{NAME}\\?["']?(?:=|: *)(?:{scheme})?({QUOTED}|{BARE})"#),
        format!(r"\s--?[\w-]*{NAME} +({QUOTED}|{BARE})"),
        format!(r"\b(?:mysql|mysqldump|mariadb) (?:[^\n;&|]*? )?-p({QUOTED}|{BARE})"),
        format!(r"\b(?:sshpass|login) (?:[^\n;&|]*? )??-p +({QUOTED}|{BARE})"),
        format!(r"\bredis-cli (?:[^\n;&|]*? )?-a +({QUOTED}|{BARE})"),
        format!(r"\bBearer +({BARE})"),
        format!(r#"\s(?:-u|--user) +["']?[\w.@-]*[a-zA-Z][\w.@-]*:({BARE})"#),
    ]
    .iter()
    .map(|pattern| compile(pattern))
    .collect()
});
static OPTION: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"^--?[\w-]*{NAME}$")));

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are constants, compiled by the tests")
}

/// `words` with each recognised secret replaced by `[redacted]`.
pub fn redact(words: &[String]) -> Vec<String> {
    let mut short_option = None;
    let mut previous = "";
    let mut out = Vec::with_capacity(words.len());
    for word in words {
        out.push(match secret_start(previous, word, short_option) {
            Some(start) if may_hide(&word[start..]) => format!("{}{HIDDEN}", &word[..start]),
            _ => redact_text(word),
        });
        // Only its first use: `sshpass -p SECRET ssh -p 2222`.
        short_option.take_if(|(option, _)| previous.starts_with(*option));
        let name = word.rsplit('/').next().unwrap_or_default();
        if let Some((_, option, apart)) = SHORT_OPTIONS.iter().find(|entry| entry.0 == name) {
            short_option = Some((*option, *apart));
        }
        previous = word;
    }
    out
}

/// `words` as a shell would take them, with secrets hidden.
pub fn command_line(words: &[String]) -> String {
    quote(&redact(words))
}

/// Unlike `shlex`, leaves `if=/dev/zero` and `user@host:path` as people write them.
pub(super) fn quote(words: &[String]) -> String {
    let plain = |c: char| c.is_alphanumeric() || "_-+=@%:,./".contains(c);
    let quoted = words.iter().map(|word| {
        if !word.is_empty() && word.replace(HIDDEN, "").chars().all(plain) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

/// Where the secret starts, if an option says that the rest of `word` is one.
fn secret_start(previous: &str, word: &str, short_option: Option<(&str, bool)>) -> Option<usize> {
    if OPTION.is_match(previous) || short_option == Some((previous, true)) {
        return Some(0);
    }
    if let Some((option, _)) = short_option.filter(|(option, _)| word.starts_with(option)) {
        return Some(option.len());
    }
    if matches!(previous, "-u" | "--user" | "--proxy-user") {
        // `docker run -u 0:0` names no password, and `rsync -u host:dir` none worth hiding.
        let (user, password) = word.split_once(':')?;
        let is_login = user.parse::<u32>().is_err() && !password.contains(['/', ' ']);
        return is_login.then_some(user.len() + 1);
    }
    let (name, _) = word.split_once('=')?;
    OPTION.is_match(name).then_some(name.len() + 1)
}

fn may_hide(value: &str) -> bool {
    let value = value.trim_start_matches(['\'', '"']);
    !value.is_empty() && !["/", "./", "../", "~", "-", "$"].iter().any(|s| value.starts_with(s))
}

fn redact_text(text: &str) -> String {
    IN_TEXT.iter().fold(text.to_owned(), |text, pattern| {
        let replace = |found: &Captures| match (found.get(0), found.get(1)) {
            (Some(all), Some(secret))
                if may_hide(secret.as_str()) || secret.as_str().starts_with("-----BEGIN") =>
            {
                let (before, after) = (all.start()..secret.start(), secret.end()..all.end());
                format!("{}{HIDDEN}{}", &text[before], &text[after])
            }
            _ => found[0].to_owned(),
        };
        pattern.replace_all(&text, replace).into_owned()
    })
}
