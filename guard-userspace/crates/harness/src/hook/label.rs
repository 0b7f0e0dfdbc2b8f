//! Makes a harness's ids safe to use.

use sha2::{Digest, Sha256};

pub const MAX_LABEL: usize = 64;

pub fn is_label_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

/// `text` as an id or type: safe in a shell comment and as a file name.
pub fn label(text: &str) -> String {
    let mut label: String = text.chars().map(|c| if is_label_char(c) { c } else { '_' }).collect();
    if !label.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        label.insert(0, 'x');
    }
    if label.len() > MAX_LABEL {
        label.truncate(MAX_LABEL - 16);
        label += &hex::encode(&Sha256::digest(text)[..8]);
    }
    label
}
