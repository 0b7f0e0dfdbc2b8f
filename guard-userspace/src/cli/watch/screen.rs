//! Draws the pane: the rows, all of the selected one, and its keys.

use std::time::Instant;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, List, ListState, Paragraph, Wrap};

use super::board::Board;
use super::item::Item;

/// Breaks lines at the edge. Wrapping by words would drop spaces from a command that is being judged.
fn fold(text: &str, width: u16) -> Vec<String> {
    let mut lines = Vec::new();
    for line in text.lines() {
        let (mut piece, mut used) = (String::new(), 0);
        for letter in line.split_inclusive(|_| true) {
            let needed = Span::raw(letter).width();
            if used + needed > width.into() {
                lines.push(std::mem::take(&mut piece));
                used = 0;
            }
            piece += letter;
            used += needed;
        }
        lines.push(piece);
    }
    lines
}

fn keys(board: &Board) -> String {
    let item = board.selected().map(|it| it.1).filter(|_| board.takes_answers(Instant::now()));
    let actions = item.into_iter().flat_map(Item::actions);
    let has_secrets = matches!(item, Some(Item::Request(it)) if it.unredacted.is_some());
    String::from_iter(actions.map(|(key, label, _)| format!("[{key}] {label}  ")))
        + if has_secrets { "[r] reveal  " } else { "" }
        + "[↑↓] select  [q] quit"
}

pub fn draw(frame: &mut Frame, board: &mut Board) {
    let (area, selected) = (frame.area(), board.selected());
    let notes = fold(
        &[&board.problems[..], std::slice::from_ref(&board.message)].concat().join("\n"),
        area.width,
    );
    let rows = (board.items().count() as u16).min(area.height / 3);
    let heights = [Length(1), Length(rows), Fill(1), Length(notes.len().min(4) as u16), Length(2)];
    let [head, list, details, message, foot] = Layout::vertical(heights).areas(area);

    let (waiting, denials) = (board.requests.len(), board.denials.len());
    frame.render_widget(format!("agent-guard: waiting {waiting}, denials {denials}").bold(), head);
    let row = |item: Item| match item {
        Item::Request(_) => item.row().yellow(),
        Item::Denial(_) => item.row().into(),
    };
    let rows = List::new(board.items().map(row)).highlight_symbol("> ");
    let mut state = ListState::default().with_selected(selected.map(|it| it.0));
    frame.render_stateful_widget(rows.highlight_style(Style::new().reversed()), list, &mut state);
    frame.render_widget(Paragraph::new(notes.join("\n")).bold(), message);
    frame.render_widget(Paragraph::new(keys(board)).wrap(Wrap { trim: true }), foot);

    let text = selected.map(|it| it.1.details(board.selection.reveals));
    let lines = fold(text.as_deref().unwrap_or("Waiting for requests and denials."), area.width);
    let hidden = lines.len().saturating_sub(details.height.saturating_sub(2).into());
    let scroll = board.selection.scroll.min(hidden);
    board.selection.scroll = scroll;
    let more = (scroll < hidden).then(|| format!(" {} MORE LINES: Page Down ", hidden - scroll));
    let block = Block::new().borders(Borders::TOP | Borders::BOTTOM);
    let block = block.title_bottom(more.unwrap_or_default().red().bold());
    let lines = Vec::from_iter(lines.into_iter().skip(scroll).map(Line::raw));
    frame.render_widget(Paragraph::new(lines).block(block), details);
}
