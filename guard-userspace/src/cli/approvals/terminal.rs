//! Reads single keys from the terminal.

use std::io;

use anyhow::Context;
use rustix::stdio::stdin;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// The terminal, without line editing and echo until this is dropped.
pub struct Keyboard {
    saved: Termios,
}

impl Keyboard {
    pub fn take() -> anyhow::Result<Self> {
        let saved = termios::tcgetattr(stdin())
            .context("`approvals watch` needs a terminal; scripts can use `list --json`")?;
        let mut mode = saved.clone();
        // Ctrl-C arrives as a key, so that we leave through `drop`.
        mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        mode.special_codes[SpecialCodeIndex::VMIN] = 1;
        mode.special_codes[SpecialCodeIndex::VTIME] = 0;
        termios::tcsetattr(stdin(), OptionalActions::Flush, &mode)?;
        Ok(Self { saved })
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.saved);
    }
}

/// Waits for a key. `None` for several bytes at once: a paste or an arrow key (`ESC [ A`) is no
/// answer, whatever letters it holds.
pub fn read_key() -> io::Result<Option<u8>> {
    let mut bytes = [0; 4096];
    match rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut bytes[..]))? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        1 => Ok(Some(bytes[0])),
        _ => Ok(None),
    }
}
