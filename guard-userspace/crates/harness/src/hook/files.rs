//! Writing a harness's files, and naming them in its commands.

use std::fs::Permissions;
use std::io::{self, Write};
use std::path::Path;

use crate::Error;

pub(super) fn quote(path: &Path) -> Result<String, Error> {
    let quoted = path.to_str().and_then(|text| shlex::try_quote(text).ok());
    quoted.map(String::from).ok_or_else(|| Error::invalid(path, "the path isn't UTF-8"))
}

/// Never leaves half a file, and writes through a symlink, as dotfile managers need.
pub(super) fn replace(path: &Path, content: &str, permissions: Permissions) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(content.as_bytes())?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}
