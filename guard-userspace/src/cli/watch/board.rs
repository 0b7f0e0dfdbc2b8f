//! What the pane lists, and which row a key is meant for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use guard_common::verdict::Verdict;
use guard_policy::text::printable;
use guard_protocol::approvals::{Listing, Pending};
use guard_protocol::calls;
use guard_protocol::events::Event;
use ratatui::crossterm::event::KeyCode;

use super::item::Item;

/// A row takes no answer until it has been shown this long: the key was meant for the one before.
const SETTLE: Duration = Duration::from_millis(400);
const MAX_DENIALS: usize = 100;
/// Lines of the details for one Page Down.
const PAGE: usize = 5;

#[derive(Default)]
pub struct Board {
    /// Held commands first: they time out.
    pub requests: Vec<Pending>,
    /// Newest first, each with its item's id.
    pub denials: Vec<(String, Event)>,
    /// An `allow` may have come to cover some of them.
    is_stale: bool,
    pub selection: Selection,
    pub problems: Vec<String>,
    /// What became of the last row.
    pub message: String,
    /// A request is new.
    pub rings: bool,
}

#[derive(Default)]
pub struct Selection {
    id: String,
    /// When it was first drawn.
    shown: Option<Instant>,
    pub reveals: bool,
    /// The first line of its details that is in view.
    pub scroll: usize,
}

impl Board {
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let denials = self.denials.iter().map(|it| Item::Denial(&it.1));
        self.requests.iter().map(Item::Request).chain(denials)
    }

    pub fn selected(&self) -> Option<(usize, Item<'_>)> {
        self.items().enumerate().find(|(_, item)| item.id() == self.selection.id)
    }

    fn select(&mut self, row: usize) {
        let id = self.items().nth(row).map(Item::id);
        if let Some(id) = id.filter(|id| *id != self.selection.id) {
            self.selection = Selection { id, ..Selection::default() };
        }
    }

    pub fn note_shown(&mut self) {
        self.selection.shown.get_or_insert_with(Instant::now);
    }

    pub fn takes_answers(&self, time: Instant) -> bool {
        self.selection.shown.is_some_and(|shown| time >= shown + SETTLE)
    }

    /// Drops the denials that are allowed by now, and selects the first row if none is.
    pub fn tidy(&mut self) {
        if std::mem::take(&mut self.is_stale) && !self.denials.is_empty() {
            let events = self.denials.iter().map(|it| it.1.clone()).collect();
            let allowed = guard_protocol::ask(calls::AreAllowed { events });
            let mut allowed = allowed.unwrap_or_default().into_iter();
            self.denials.retain(|_| allowed.next() != Some(true));
        }
        if self.selected().is_none() {
            self.selection = Selection::default();
            self.select(0);
        }
    }

    /// An `ask` is listed as its request, and an `override` counts for nothing.
    pub fn add(&mut self, event: Arc<Event>) {
        if event.count == 0 || event.verdict == Verdict::Ask.name() {
            return;
        }
        let (id, mut event) = (Item::Denial(&event).id(), Arc::unwrap_or_clone(event));
        event.count +=
            self.denials.extract_if(.., |it| it.0 == id).map(|it| it.1.count).sum::<u64>();
        self.denials.insert(0, (id, event));
        self.denials.truncate(MAX_DENIALS);
        self.is_stale = true;
    }

    pub fn update(&mut self, listing: anyhow::Result<Listing>) {
        let (mut pending, ended, problems) = match listing {
            Ok(listing) => (listing.pending, listing.ended, listing.problems),
            Err(error) => (Vec::new(), Vec::new(), vec![format!("{error:#}; still trying")]),
        };
        pending.sort_by_key(|request| request.pids.is_empty());
        let is_known =
            |new: &Pending| self.requests.iter().any(|it| it.summary.id == new.summary.id);
        let first_new = pending.iter().position(|it| !is_known(it));
        let was_request = matches!(self.selected(), Some((_, Item::Request(_))));
        (self.requests, self.problems, self.is_stale) = (pending, problems, true);
        self.rings |= first_new.is_some();
        if let Some(row) = first_new.filter(|_| !was_request) {
            self.select(row);
        } else if let Some(it) = ended.iter().rfind(|it| it.summary.id == self.selection.id) {
            self.message = format!("{}: {}", it.summary.id, it.describe());
        }
    }

    pub fn press(&mut self, key: KeyCode, time: Instant) {
        let Some((row, item)) = self.selected() else { return };
        match key {
            KeyCode::Up => self.select(row.saturating_sub(1)),
            KeyCode::Down => self.select(row + 1),
            KeyCode::Char('s') => self.select((row + 1) % self.items().count()),
            KeyCode::PageUp => self.selection.scroll = self.selection.scroll.saturating_sub(PAGE),
            KeyCode::PageDown => self.selection.scroll += PAGE,
            KeyCode::Char('r') => self.selection.reveals = true,
            KeyCode::Char(key) if self.takes_answers(time) => {
                let action = item.actions().into_iter().find(|it| it.0 == key);
                match action.map(|(.., work)| work()) {
                    Some(Ok(done)) => {
                        let id = std::mem::take(&mut self.selection).id;
                        self.requests.retain(|it| it.summary.id != id);
                        (self.message, self.is_stale) = (done, true);
                    }
                    Some(Err(error)) => self.message = printable(&format!("{error:#}")),
                    None => {}
                }
            }
            _ => {}
        }
    }
}
