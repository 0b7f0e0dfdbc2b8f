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

/// Text that any pattern matches has white space, or else one of these in some case. Most words
/// have none, and a build's commands are too many to try every pattern on.
#[rustfmt::skip]
const CLUES: [&str; 29] = [
    ":", "pass", "secret", "token", "credential", "auth", "cookie", "sig", "key", "_pwd",
    "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "npm_", "hf_", "pypi-",
    "sk-", "k_live_", "k_test_", "xox", "akia", "asia", "aiza", "eyj", "hooks.slack",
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
    if is_option(previous) || short_option == Some((previous, true)) {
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
    is_option(name).then_some(name.len() + 1)
}

fn has_clue(text: &str) -> bool {
    static BY_FIRST_BYTE: LazyLock<[Vec<&[u8]>; 256]> = LazyLock::new(|| {
        let clues = CLUES.map(str::as_bytes).into_iter();
        std::array::from_fn(|byte| clues.clone().filter(|it| usize::from(it[0]) == byte).collect())
    });
    let (text, clues) = (text.to_ascii_lowercase(), &*BY_FIRST_BYTE);
    let starts = |at: &[u8]| clues[usize::from(at[0])].iter().any(|it| at.starts_with(it));
    text.contains(char::is_whitespace) || (0..text.len()).any(|at| starts(&text.as_bytes()[at..]))
}

fn is_option(word: &str) -> bool {
    word.starts_with('-') && has_clue(word) && OPTION.is_match(word)
}

fn may_hide(value: &str) -> bool {
    let value = value.trim_start_matches(['\'', '"']);
    !value.is_empty() && !["/", "./", "../", "~", "-", "$"].iter().any(|s| value.starts_with(s))
}

fn redact_text(text: &str) -> String {
    if !has_clue(text) {
        return text.to_owned();
    }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PIECES: &str = "pass|PASS|word|Secret|token|credential|auth|orization|cookie|sig|api|Key|_pwd|\
        gh|p_|o_|u_|s_|r_|github_pat_|glpat-|npm_|hf_|pypi-|s|r|k-|k_live_|k_test_|xoxb-|AKIA|ASIA|\
        AIza|eyJ|hooks.slack.com/services/|Bearer| |-|--|_|=|:|//|@|.|'|ABCDEFGH12345678|abcdefghijklmnopqrst";

    proptest! {
        #![proptest_config(crate::fuzz::config())]

        #[test]
        fn text_without_a_clue_matches_no_pattern(
            pieces in prop::collection::vec(prop::sample::select(Vec::from_iter(PIECES.split('|'))), 1..5),
            tail in prop::sample::select(&["", "ABCDEFGH12345678", "abcdefghij0123456789abcdefghij01234"][..]),
        ) {
            let text = pieces.concat() + tail;
            let matches = OPTION.is_match(&text) || IN_TEXT.iter().any(|it| it.is_match(&text));
            prop_assert!(has_clue(&text) || !matches, "{text}");
        }
    }
}
