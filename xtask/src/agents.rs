//! The real agent harnesses that guest tests run.

use anyhow::Result;

use crate::payload::Payload;

/// Adds what the named test cases need. `cases` holds every case that this guest will run.
pub fn add_to(_payload: &mut Payload, _cases: &[String]) -> Result<()> {
    Ok(())
}
