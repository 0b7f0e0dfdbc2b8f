//! Takes the tokens out of a file of settings. Each function also says whether there were any.

use regex_lite::Regex;

/// How the keys of secrets end, in lower case.
const SECRET_KEYS: [&str; 14] = [
    "_auth",
    "authident",
    "token",
    "password",
    "passwd",
    "pass",
    "pwd",
    "passphrase",
    "secret",
    "key",
    "credentials",
    "apikey",
    "pat",
    "authorization",
];

fn is_secret_key(key: &str) -> bool {
    let key = key.trim_end_matches([' ', '\t', '"', '\'', '[', ']']).to_lowercase();
    // Short words also end harmless ones, such as `compat` and `bypass`.
    let stands_alone = |head: &str| !head.ends_with(|c: char| c.is_ascii_alphabetic());
    SECRET_KEYS.iter().any(|word| {
        key.strip_suffix(word)
            .is_some_and(|head| !matches!(*word, "pat" | "pass") || stands_alone(head))
    })
}

/// `${NPM_TOKEN}` names a secret, and isn't one.
fn is_reference(value: &str) -> bool {
    let value = value.trim().trim_matches(['"', '\'']);
    let name =
        value.strip_prefix("${").and_then(|it| it.strip_suffix('}')).or(value.strip_prefix('$'));
    name.is_some_and(|name| {
        name.bytes().all(|c| c.is_ascii_uppercase() || b"_.env?0123456789".contains(&c))
    })
}

/// Whether a line gives a secret's key a value, as `key=value` or `key: value`.
fn has_secret(line: &str) -> bool {
    let mut signs =
        line.match_indices(['=', ':']).map(|(at, sign)| (&line[..at], sign, &line[at + 1..]));
    let is_pair = signs.any(|(key, sign, value)| {
        // In `@scope:registry=…` the colon is part of the key.
        let separates = sign == "="
            || value.is_empty()
            || value.starts_with([' ', '\t'])
            || !value.contains('=');
        separates && is_secret_key(key) && !is_reference(value)
    });
    // Yarn 1 has `key "value"`.
    is_pair
        || line
            .trim()
            .split_once(" \"")
            .is_some_and(|(key, value)| is_secret_key(key) && !is_reference(value))
}

/// `line` without the user and password of any HTTP URL.
fn without_logins(line: &str) -> String {
    let mut parts = line.split("://");
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let authority = part.find(['/', ' ', '"', '\'', '<']).unwrap_or(part.len());
        let login = part[..authority].rfind('@').filter(|_| !out.ends_with("ssh"));
        out = format!("{out}://{}", &part[login.map_or(0, |at| at + 1)..]);
    }
    out
}

/// For INI, properties, YAML and TOML. Comments go too, since old tokens are often kept in them.
pub fn lines(text: &str) -> (String, bool) {
    let (mut out, mut has_tokens) = (String::new(), false);
    // The indentation of a secret's key, while its value may go on.
    let (mut dropping, mut continues) = (None, false);
    for line in
        text.trim_start_matches('\u{feff}').split(['\n', '\r']).filter(|it| !it.trim().is_empty())
    {
        let indent = line.len() - line.trim_start().len();
        let goes_on = continues || !line.contains('=') && dropping.is_some_and(|key| indent > key);
        dropping = if goes_on { dropping } else { has_secret(line).then_some(indent) };
        continues = dropping.is_some() && line.ends_with('\\');
        let plain = without_logins(line);
        has_tokens |= dropping.is_some() || plain != line;
        if dropping.is_none() && !line.trim_start().starts_with(['#', ';']) {
            out = out + &plain + "\n";
        }
    }
    (out, has_tokens)
}

/// For Maven: without comments, servers, and the properties that are named like secrets.
pub fn xml(text: &str) -> (String, bool) {
    let regex = |pattern| Regex::new(pattern).expect("the pattern is valid");
    let is_secret =
        |found: &regex_lite::Captures| is_secret_key(&found[1]) && !is_reference(&found[2]);
    let (hidden, element) = (
        regex(r"(?s)<!--.*?-->|<servers[\s>].*?</servers\s*>"),
        regex(r"(?s)<([\w.:-]+)(?:\s[^>/]*)?>([^<]*|\s*<!\[CDATA\[.*?\]\]>\s*)</[^>]*>"),
    );
    let has_tokens = element.captures_iter(text).any(|it| is_secret(&it) || &it[1] == "value")
        || without_logins(text) != text;
    let bare = hidden.replace_all(text, "");
    let bare = element.replace_all(&bare, |found: &regex_lite::Captures| {
        if is_secret(found) { String::new() } else { found[0].to_owned() }
    });
    (without_logins(&bare), has_tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_stay_and_tokens_go_however_the_file_was_saved() {
        let npmrc = "\u{feff}ignore-scripts=true\r\n@secret:registry=https://me:hunter2@npm.test/\r\n\
            //npm.test/:_authToken = hunter2\r\n;//old.test/:_auth=hunter2\r\n//ci.test/:_authToken=${NPM_TOKEN}\r\n\
            always-auth=true\r\n_password=\"hunter2\"\r\nkey=hunter2";
        let kept = "ignore-scripts=true\n@secret:registry=https://npm.test/\n\
            //ci.test/:_authToken=${NPM_TOKEN}\nalways-auth=true\n";
        assert_eq!(lines(npmrc), (kept.into(), true));
        assert_eq!(lines(kept), (kept.into(), false));
    }

    #[test]
    fn a_secret_goes_with_all_its_lines() {
        for text in [
            "a: 1\nnpmAuthToken: >\n  hunter2\n",
            "a: 1\nsigning.password=hun\\\nter2=\n",
            "a: 1\nregistry = { url = \"x\", token = \"hunter2\" }",
            "a: 1\n\"//npm.test/:_authToken\" \"hunter2\"",
        ] {
            assert_eq!(lines(text), ("a: 1\n".into(), true), "{text}");
        }
    }

    #[test]
    fn maven_keeps_its_mirrors() {
        let mirror = "<mirrors><mirror><url>https://repo.test/</url></mirror></mirrors>";
        let settings = format!(
            "<settings><!-- hunter2 --><servers>\n<server><password>hunter2</password></server></servers>\
             {mirror}<gpg.passphrase><![CDATA[hunter2<]]></gpg.passphrase></settings>"
        );
        assert_eq!(xml(&settings), (format!("<settings>{mirror}</settings>"), true));
        assert!(!xml(mirror).1);
    }
}
