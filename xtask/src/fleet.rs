//! Tests the package and the deployment files.

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: &Args) -> Result<()> {
    bail!("not implemented")
}

/// The checks that an unfiltered `cargo xtask test` ends with.
pub fn checks() -> Result<crate::test::Tally> {
    Ok(crate::test::Tally::default())
}
