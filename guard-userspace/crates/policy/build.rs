//! Embeds every file of policies/ as a preset.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../../policies");
    let mut names = Vec::new();
    for entry in fs::read_dir("../../../policies")? {
        let file = entry?.file_name();
        names.extend(file.to_str().and_then(|file| file.strip_suffix(".toml")).map(str::to_owned));
    }
    names.sort();
    let mut code = String::from("&[\n");
    for name in names {
        let path =
            format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/../../../policies/{name}.toml\")");
        writeln!(code, "    ({name:?}, include_str!({path})),")?;
    }
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("presets.rs"), code + "]\n")?;
    Ok(())
}
