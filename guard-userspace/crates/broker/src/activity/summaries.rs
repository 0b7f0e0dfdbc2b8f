//! What each run says it changed, for the web page. It is the user's word, and shown only to them
//! and to root.

use std::path::Path;

use anyhow::ensure;
use guard_protocol::journal::RunSummary;
use guard_protocol::paths::JOURNALS;

use super::journals::{self, newest_first};
use crate::files;

const SHOWN: usize = 10;
const MAX_BYTES: usize = 256 << 10;

pub fn save(uid: u32, summary: &RunSummary) -> anyhow::Result<()> {
    journals::open(uid, &summary.run)?;
    let text = serde_json::to_vec(summary)?;
    ensure!(text.len() <= MAX_BYTES, "a run's summary is limited to {MAX_BYTES} bytes");
    Ok(files::replace(
        &journals::path(JOURNALS.as_ref(), uid, &summary.run).with_extension("json"),
        &text,
    )?)
}

/// Those who may have one.
pub fn users() -> impl Iterator<Item = u32> {
    let directories = newest_first(Path::new(JOURNALS)).into_iter();
    directories.filter_map(|(.., path)| path.file_name()?.to_str()?.parse().ok())
}

/// Those that `uid` may see.
pub fn newest(uid: u32) -> Vec<RunSummary> {
    let users = newest_first(Path::new(JOURNALS)).into_iter().map(|it| it.2);
    let own = users.filter(|directory| uid == 0 || directory.ends_with(uid.to_string()));
    let mut files = Vec::from_iter(own.flat_map(|directory| newest_first(&directory)));
    files.retain(|(.., path)| path.extension().is_some_and(|it| it == "json"));
    files.sort_by(|a, b| b.cmp(a));
    let read = |path: &Path| {
        let uid = path.parent()?.file_name()?.to_str()?.parse().ok()?;
        Some(RunSummary { uid, ..serde_json::from_slice(&files::read(path).ok()?).ok()? })
    };
    files.into_iter().filter_map(|(.., path)| read(&path)).take(SHOWN).collect()
}
