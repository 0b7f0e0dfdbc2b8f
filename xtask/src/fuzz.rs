//! Runs the targets of tests/fuzz under libFuzzer. Their corpora grow in the target directory.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::host;

/// What cargo-fuzz passes, less the sanitizer, which needs a nightly compiler.
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
/// With a target, build scripts don't get the flags.
const TARGET: &str = "x86_64-unknown-linux-gnu";

#[derive(clap::Args)]
pub struct Args {
    /// Names of files in tests/fuzz/targets [default: all]
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, default_value_t = 180)]
    seconds: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let (source, output) = (host::root().join("tests/fuzz"), host::root().join("target/fuzz"));
    let mut targets = args.targets.clone();
    if targets.is_empty() {
        let files = fs::read_dir(source.join("targets"))?.flatten();
        targets
            .extend(files.filter_map(|file| Some(file.path().file_stem()?.to_str()?.to_owned())));
    }
    host::install(&["g++"])?;
    let mut cargo = host::cargo();
    cargo.args(["build", "--package", "guard-fuzz", "--features", "libfuzzer", "--target", TARGET]);
    host::run(cargo.arg("--target-dir").arg(&output).env("RUSTFLAGS", FLAGS))?;
    for target in targets {
        let corpus = output.join("corpus").join(&target);
        fs::create_dir_all(&corpus)?;
        let mut fuzzer = Command::new(output.join(format!("{TARGET}/debug/fuzz-{target}")));
        fuzzer.arg(&corpus).arg(source.join("seeds").join(&target)).current_dir(&output);
        fuzzer.args([
            "-timeout=60",
            "-print_final_stats=1",
            &format!("-max_total_time={}", args.seconds),
        ]);
        ensure!(
            fuzzer.status()?.success(),
            "{target} failed; its input is in {}",
            output.display()
        );
    }
    Ok(())
}
