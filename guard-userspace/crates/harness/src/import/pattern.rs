//! Other tools' paths, hosts and commands, in a policy's syntax. An error is a reason for a note.

use std::net::IpAddr;

use guard_policy::{SHELL_BUILTINS, Tier, escape_path, escape_word, normalise_host};

pub type Translation = Result<String, &'static str>;

/// Which characters of the source are wildcards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Literal,
    /// `*`, `**` and `?`.
    Stars,
    /// Those, `[a-z]`, and `\` as an escape.
    Gitignore,
}

fn push_literal(out: &mut String, c: char) {
    match c {
        // Only a space at the very end needs its escape.
        ' ' => out.push(c),
        c => *out += &escape_path(c.to_string()),
    }
}

fn name(source: &str, syntax: Syntax) -> Translation {
    if source == "**" && syntax != Syntax::Literal {
        return Ok(source.into());
    }
    let mut out = String::new();
    let mut chars = source.chars().peekable();
    while let Some(c) = chars.next() {
        match (c, syntax) {
            (c, Syntax::Literal) => push_literal(&mut out, c),
            ('*', _) => {
                while chars.next_if_eq(&'*').is_some() {}
                out.push('*');
            }
            ('?', _) => out.push('?'),
            ('\\', Syntax::Gitignore) => {
                push_literal(&mut out, chars.next().ok_or("it ends in a backslash")?);
            }
            ('[', Syntax::Gitignore) => {
                let class: String = std::iter::from_fn(|| chars.next_if(|&c| c != ']')).collect();
                if chars.next().is_none() || !is_simple_class(&class) {
                    return Err("only [...] of letters, digits and ranges is translated");
                }
                out += &format!("[{class}]");
            }
            (c, _) => push_literal(&mut out, c),
        }
    }
    Ok(out)
}

fn is_simple_class(class: &str) -> bool {
    let plain = |c: &u8| c.is_ascii_alphanumeric() || b"._".contains(c);
    match class.as_bytes() {
        [] => false,
        bytes => bytes.iter().enumerate().all(|(i, c)| {
            plain(c) || *c == b'-' && i > 0 && bytes.get(i + 1).is_some_and(|hi| bytes[i - 1] < *hi)
        }),
    }
}

/// `relative` below `base`, which is already a pattern (empty for the root).
pub fn below(base: &str, relative: &str, syntax: Syntax) -> Translation {
    if relative.contains("${") {
        return Err("it has a variable that isn't set");
    }
    if relative.split('/').any(|name| {
        name.starts_with('$') && name[1..].starts_with(|c: char| c.is_ascii_uppercase())
    }) {
        return Err("it has a variable, which the harness takes for text");
    }
    if relative.contains(char::is_control) {
        return Err("it has a control character");
    }
    let mut out = base.to_owned();
    for part in relative.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." {
            let (parent, last) = out.rsplit_once('/').ok_or("`..` leaves its base directory")?;
            if last == "**" {
                return Err("`..` follows `**`");
            }
            out.truncate(parent.len());
        } else {
            out = format!("{out}/{}", name(part, syntax)?);
        }
    }
    Ok(match out.strip_suffix(' ') {
        Some(head) => format!("{head}\\x20"),
        None if out.is_empty() => "/".into(),
        None => out,
    })
}

/// A path that starts with `/` or `~`.
pub fn absolute(path: &str, syntax: Syntax) -> Translation {
    match path.split_once('/').unwrap_or((path, "")) {
        ("~", rest) => below("~", rest, syntax),
        ("", rest) if !path.is_empty() => below("", rest, syntax),
        _ => Err("it isn't an absolute path"),
    }
}

/// A directory's pattern, and all below it.
pub fn tree(directory: String) -> String {
    format!("{}/**", directory.trim_end_matches("/**").trim_end_matches('/'))
}

/// A host, which may start with `*.`. A grant is for HTTPS; a restriction, for every port.
pub fn host(tier: Tier, host: &str) -> Translation {
    endpoint(host, if tier == Tier::Allow { "443" } else { "*" })
}

fn endpoint(host: &str, port: &str) -> Translation {
    let host = host.trim();
    let (wildcard, name) = host.strip_prefix("*.").map_or(("", host), |name| ("*.", name));
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(IpAddr::V4(address)) => Ok(format!("{address}:{port}")),
        Ok(IpAddr::V6(address)) => Ok(format!("[{address}]:{port}")),
        Err(_) if host == "*" => Ok(format!("*:{port}")),
        Err(_) => normalise_host(name)
            .map(|name| format!("{wildcard}{name}:{port}"))
            .ok_or("it isn't a host name, or one that starts with `*.`"),
    }
}

/// The host and port of an HTTP or WebSocket URL. Credentials in it are dropped.
pub fn url(url: &str) -> Translation {
    let uri: ureq::http::Uri = url.trim().parse().map_err(|_| "it isn't a URL")?;
    let usual = match uri.scheme_str() {
        Some("https" | "wss") => 443,
        Some("http" | "ws") => 80,
        _ => return Err("it isn't an HTTP URL"),
    };
    endpoint(uri.host().unwrap_or_default(), &uri.port_u16().unwrap_or(usual).to_string())
}

/// Shell text with `*` as its wildcard. The kernel sees only the words of one exec.
pub fn command(tier: Tier, text: &str) -> Translation {
    if text.contains(|c: char| !c.is_ascii() && c.is_whitespace() || "‐‑‒–—−“”‘’".contains(c))
    {
        return Err(
            "it has a no-break space, or a typographic dash or quote, so it would match nothing",
        );
    }
    let quoted_tilde = text.contains('~') && text.contains(['\'', '"', '\\']);
    if text.contains(|c| "|&;<>()$`#\n".contains(c)) || quoted_tilde {
        return Err("a command rule sees one program's words, after the shell has expanded them");
    }
    let mut words = shlex::split(text).ok_or("a quote isn't closed")?;
    if words.iter().any(String::is_empty) {
        return Err("it has an empty word");
    }
    let program = words.first_mut().ok_or("it is empty")?;
    if program.contains('=') || SHELL_BUILTINS.contains(&program.as_str()) {
        return Err("the shell does this itself, and starts no program");
    }
    if let Some((_, base)) = program.rsplit_once('/') {
        if tier == Tier::Allow || matches!(base, "" | "*") {
            return Err("a command rule names a program, not its directory");
        }
        *program = base.to_owned();
    }
    Ok(words.iter().map(|text| word(text)).collect::<Vec<_>>().join(" "))
}

/// Keeps `*`, and a `~` that the shell would expand.
fn word(text: &str) -> String {
    let rest = text.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let parts: Vec<_> = rest.unwrap_or(text).split('*').map(escape_word).collect();
    format!("{}{}", if rest.is_some() { "~" } else { "" }, parts.join("*"))
}
