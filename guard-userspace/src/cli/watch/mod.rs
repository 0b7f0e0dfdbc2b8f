//! `agent-guard watch`: one live pane for requests, held changes and denials.

mod board;
mod inputs;
mod item;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;
use guard_protocol::Client;
use ratatui::DefaultTerminal;
use ratatui::buffer::Cell;
use ratatui::crossterm::event::{DisableBracketedPaste, EnableBracketedPaste};
use ratatui::crossterm::execute;

use self::board::Board;
use self::inputs::{BACKLOG, Input};

/// How often the pane is drawn while nothing happens, for its keys and countdowns.
const TICK: Duration = Duration::from_millis(200);
/// How often every cell is written again, since the daemon or wall(1) may write to the terminal too.
const REPAINT: Duration = Duration::from_secs(2);

pub fn run() -> anyhow::Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`watch` needs a terminal; scripts can use `approvals list --json` and `events --follow`"
    );
    Client::connect()?;
    let result = ratatui::try_init().map_err(Into::into).and_then(|mut it| watch(&mut it));
    let _ = execute!(io::stdout(), DisableBracketedPaste);
    ratatui::restore();
    result.map(|()| ExitCode::SUCCESS)
}

fn watch(terminal: &mut DefaultTerminal) -> anyhow::Result<()> {
    execute!(io::stdout(), EnableBracketedPaste)?;
    let (inputs, mut board) = (inputs::start(), Board::default());
    let mut painted = Instant::now();
    loop {
        board.tidy();
        if painted.elapsed() > REPAINT {
            // Unlike clearing, a last frame that differs everywhere doesn't flicker.
            terminal.current_buffer_mut().content.fill(Cell::new("\u{fffd}"));
            terminal.swap_buffers();
            painted = Instant::now();
        }
        terminal.draw(|frame| screen::draw(frame, &mut board))?;
        board.note_shown();
        if std::mem::take(&mut board.rings) {
            io::stdout().write_all(b"\x07").and_then(|()| io::stdout().flush())?;
        }
        for input in inputs.recv_timeout(TICK).into_iter().chain(inputs.try_iter()).take(BACKLOG) {
            match input {
                Input::Key(key, time) => board.press(key, time),
                Input::Listing(listing) => board.update(listing),
                Input::Denial(event) => board.add(event),
                Input::Quit => return Ok(()),
            }
        }
    }
}
