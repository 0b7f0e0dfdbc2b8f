//! Events as structured entries of systemd's journal.

use std::os::unix::net::UnixDatagram;

use guard_policy::text::printable;
use guard_protocol::events::Event;

pub struct Journald(UnixDatagram);

impl Journald {
    /// The journal, if this process's own output goes there.
    pub fn connect() -> Option<Self> {
        std::env::var_os("JOURNAL_STREAM")?;
        let socket = UnixDatagram::unbound().ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self(socket))
    }

    /// Drops the event if the journal is behind: the log is the record.
    pub fn send(&self, event: &Event) {
        let mut entry =
            format!("MESSAGE={}\nPRIORITY=5\nSYSLOG_IDENTIFIER=agent-guard\n", event.describe());
        // Escaped values have no newline with which to start a field of their own.
        for (name, value) in event.fields() {
            let name = name.trim_end_matches(".pattern").replace('.', "_").to_uppercase();
            let value = value.as_str().map_or_else(|| value.to_string(), printable);
            entry += &format!("AGENT_GUARD_{name}={value}\n");
        }
        let _ = self.0.send_to(entry.as_bytes(), "/run/systemd/journal/socket");
    }
}
