//! Files that hold a tool's settings and its tokens together.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use guard_policy::tools::Tool;
use guard_policy::{Context, Found, ListVariable, StandIn, personal};
use sha2::{Digest, Sha256};

use super::settings::Reader;
use super::{Findings, read, redact};

/// Settings without their tokens, and where the tool will look for them. No agent can write there.
pub struct Redacted {
    pub path: PathBuf,
    pub text: String,
}

impl Redacted {
    pub fn save(&self) -> io::Result<()> {
        if fs::read(&self.path).is_ok_and(|old| old == self.text.as_bytes()) {
            return Ok(());
        }
        let directory = self.path.parent().unwrap_or(&self.path);
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(self.text.as_bytes())?;
        Ok(draft.persist(&self.path).map(drop)?)
    }
}

pub fn find(findings: &mut Findings, context: &Context, tool: &'static Tool) {
    let files =
        Vec::from_iter(tool.shared.iter().flat_map(|it| findings.discovery.paths(it, context)));
    for file in files {
        let Some(bytes) = read(&file) else { continue };
        let text = String::from_utf8_lossy(&bytes);
        let is_xml = file.extension().is_some_and(|it| it == "xml");
        let (text, has_tokens) = if is_xml { redact::xml(&text) } else { redact::lines(&text) };
        if !tool.files.is_empty() {
            Reader::new(findings, context, tool).parse(&file, &[]);
        }
        if !has_tokens && !tool.login {
            let origin = format!("{}'s settings, in which there is no token", tool.name);
            findings.discovery.found.push(Found::new(ListVariable::Settings, &file, origin));
            continue;
        }
        let origin = format!("it may hold {}'s tokens", tool.name);
        findings.discovery.found.push(Found::new(ListVariable::Tokens, &file, origin));
        if tool.variable.is_empty() {
            continue;
        }
        let name = hex::encode(&Sha256::digest(file.as_os_str().as_encoded_bytes())[..4]);
        let directory =
            context.home.join(personal::DIRECTORY).join(format!("settings/{}-{name}", tool.name));
        let path = directory.join(file.file_name().unwrap_or_default());
        let (copy, directory) = (path.display().to_string(), directory.display().to_string());
        let variables =
            tool.variable.iter().filter_map(|it| it.split_once('=')).map(|(name, value)| {
                let old = findings.discovery.variable(name).unwrap_or_default();
                let value = value
                    .replace("{file}", &copy)
                    .replace("{dir}", &directory)
                    .replace("{old}", old);
                (name.to_owned(), value.trim().to_owned())
            });
        let (original, variables) = (file.display().to_string(), variables.collect());
        findings.discovery.stand_ins.push(StandIn { original, copy, variables });
        findings.copies.push(Redacted { path, text });
    }
}
