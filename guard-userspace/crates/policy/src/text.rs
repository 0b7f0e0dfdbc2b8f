//! Keeps text that came from an agent inert.

use std::fmt::Write;

/// Whether showing `c` could move the cursor, start an escape sequence, hide or reorder text.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{061c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// `text` for a terminal, a log line or a chat message: control characters become escapes.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Says something on standard error. Line breaks stay, for messages that quote a policy.
pub fn warn(message: &str) {
    let lines: Vec<String> = message.lines().map(printable).collect();
    // One write, so that it isn't mixed with the agent's output; a closed stream is no reason to stop.
    let text = format!("agent-guard: {}\n", lines.join("\n"));
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}

/// `bytes` as a string, with `\xNN` for each byte that isn't UTF-8.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut out = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        out.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(out, "\\x{byte:02x}");
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_stay_text() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn invalid_bytes_stay_visible() {
        assert_eq!(from_bytes(b"caf\xe9/\xc3\xa9"), "caf\\xe9/é");
    }
}
