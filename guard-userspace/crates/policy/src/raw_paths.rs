//! Serialises paths as bytes. Users and agents name mount points and approved files, and serde's own
//! form of a path takes only UTF-8.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub mod one {
    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, output: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(input).map(PathBuf::from)
    }
}

pub mod list {
    use super::*;

    pub fn serialize<S: Serializer>(paths: &[PathBuf], output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<OsString>::deserialize(input)?.into_iter().map(PathBuf::from).collect())
    }
}
