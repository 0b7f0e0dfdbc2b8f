//! The start of a push, which names its refs (gitprotocol-pack(5)), and the answer that refuses them.

use crate::limits::REF_BYTES;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Commands {
    pub refs: Vec<String>,
    capabilities: String,
}

fn is_id(word: &str) -> bool {
    matches!(word.len(), 40 | 64) && word.bytes().all(|c| c.is_ascii_hexdigit())
}

/// As git-check-ref-format(1) has it, as far as that could make one name read as another.
fn is_ref(name: &str) -> bool {
    name.starts_with("refs/")
        && name.len() <= REF_BYTES
        && !name.contains(|c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

/// `None` until `bytes` has the whole list.
pub fn commands(mut bytes: &[u8]) -> Result<Option<Commands>, &'static str> {
    const UNKNOWN: &str = "the push is signed or malformed, so its refs can't be told";
    let mut commands = Commands::default();
    while let Some(digits) = bytes.get(..4) {
        let mut length = [0; 2];
        hex::decode_to_slice(digits, &mut length).map_err(|_| UNKNOWN)?;
        let length = match u16::from_be_bytes(length) {
            0 => return Ok(Some(commands)),
            1..=4 => return Err(UNKNOWN),
            length => length.into(),
        };
        let Some((packet, rest)) = bytes.split_at_checked(length) else { break };
        let line = str::from_utf8(&packet[4..]).map_err(|_| UNKNOWN)?;
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        match Vec::from_iter(line.split(' '))[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) && is_ref(name) => {
                commands.refs.push(name.into())
            }
            _ => return Err(UNKNOWN),
        }
        commands.capabilities += capabilities;
        bytes = rest;
    }
    Ok(None)
}

fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    [format!("{:04x}", content.len() + 4).into_bytes(), content].concat()
}

impl Commands {
    /// A report that rejects each ref, if the client takes one. git shows no other text at this point.
    pub(crate) fn rejection(&self, why: &str) -> Option<Vec<u8>> {
        let why = &why[..why.floor_char_boundary(2000)];
        let rejected =
            self.refs.iter().flat_map(|name| packet(&[format!("ng {name} {why}\n").as_bytes()]));
        let mut report = [packet(&[b"unpack ok\n"]), rejected.collect(), b"0000".into()].concat();
        if self.capabilities.contains("side-band") {
            report =
                report.chunks(900).flat_map(|it| packet(&[&[1], it])).chain(*b"0000").collect();
        }
        self.capabilities.contains("report-status").then_some(report)
    }
}
