//! The broker's part in a review: it passes the kernel's notices on to the run's monitor, has the holds
//! journalled, and tells a person whose program was refused a held file. It reads no such file.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use guard_common::review::notice;
use guard_protocol::review::News;
use tokio::sync::{Notify, mpsc};

use crate::mounts::View;
use crate::reports::Decoded;
use crate::reports::describe::names_of;
use crate::sync::on_thread;
use crate::terminals::Terminals;

/// A monitor that is further behind is cut off, and looks for itself.
const BACKLOG: usize = 1024;
/// Most holds end sooner, and are never journalled.
const JOURNAL_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Reviews {
    /// By the agent's serial.
    monitors: HashMap<u32, mpsc::Sender<News>>,
    holds_changed: Arc<Notify>,
}

/// An unguarded process was refused a held file.
pub fn note_refusal(terminals: &mut Terminals, report: &Decoded, host: &View) {
    let path = names_of(report, host).into_iter().next().or(report.target().map(|it| it.1));
    let (path, exe) = (path.unwrap_or_default(), report.exe().1);
    let (program, file) = (exe.file_name().unwrap_or_default().display(), path.to_string_lossy());
    let quoted = shlex::try_quote(&file).unwrap_or_default();
    let text = format!(
        "{program} was refused {file}: an agent changed it, and it is held. To settle it: agent-guard review {quoted}"
    );
    terminals.tell(report.head.uid, report.head.detail, &path, &text);
}

impl Reviews {
    pub fn open(&mut self, agent: u32) -> mpsc::Receiver<News> {
        let (sender, news) = mpsc::channel(BACKLOG);
        self.monitors.insert(agent, sender);
        news
    }

    pub fn tell(&mut self, agent: u32, news: impl FnOnce() -> News) {
        if self.monitors.get(&agent).is_some_and(|it| it.try_send(news()).is_err()) {
            self.monitors.remove(&agent);
        }
    }

    pub fn end(&mut self, agent: u32) {
        self.tell(agent, || News::Ended);
        self.monitors.remove(&agent);
    }

    /// The holds have changed, by this agent if it is known.
    pub fn note_change(&mut self, report: &Decoded, agent: Option<(u32, &View)>) {
        self.holds_changed.notify_one();
        let is = |kind: u32| report.head.detail == u64::from(kind);
        if is(notice::UNHELD) {
            let path = report.target().unwrap_or_default().1;
            tracing::error!("a new file under review couldn't be held: {path:?}");
        }
        let Some((agent, view)) = agent else { return };
        self.tell(agent, || News::Changed {
            names: names_of(report, view),
            has_left: is(notice::LEFT),
            is_unheld: is(notice::UNHELD),
        });
    }

    /// Has the holds journalled now, and after each change.
    pub fn keep_journal(&self) {
        let changed = self.holds_changed.clone();
        tokio::spawn(async move {
            loop {
                let saved = on_thread("journal", guard_enforcer::requests::save_holds).await;
                if let Err(error) = saved.flatten() {
                    tracing::error!(
                        "held files won't stay held over a restart of the machine: {error}"
                    );
                }
                changed.notified().await;
                tokio::time::sleep(JOURNAL_DELAY).await;
            }
        });
    }
}
