//! Measures agent-guard beside the kernel's own sandboxes. `cargo xtask bench` runs it as root.

mod contenders;
mod controller;
mod discovery;
mod landlock;
mod sharing;
mod tree;
mod work;

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Parser;

use crate::contenders::{Contender, Daemon};
use crate::tree::Tree;

#[derive(Parser)]
enum Mode {
    /// Compare everything, and print the tables
    Compare {
        /// Who runs the work
        user: String,
        /// Leave out the whole jobs and the controller's figures
        #[arg(long)]
        quick: bool,
    },
    /// Do one part of the work in the current directory, and print each figure
    Work {
        part: work::Part,
        #[arg(long)]
        landlock: bool,
    },
    /// Measure only what one user costs another
    Sharing { user: String },
    /// Play a part in that
    Act { act: sharing::Act },
    /// Time what `run` looks at in this directory
    Discover,
    /// Time the start of a command
    Launch { daemon: u32, command: Vec<String> },
}

/// Nanoseconds for each piece of work, in the order in which they were done.
type Figures = Vec<(String, f64)>;

/// The first contender is the base. Small work shows what the others add; jobs, by how much.
fn print_table(results: &BTreeMap<Contender, Figures>, columns: &[Contender]) {
    let base = &results[&Contender::None];
    let titles: Vec<_> = columns.iter().map(|column| column.title()).collect();
    println!(
        "\n| | no guard | {} |\n|---|{}",
        titles.join(" | "),
        "--:|".repeat(columns.len() + 1)
    );
    for (name, base) in base {
        let figure = |column| results[column].iter().find(|it| it.0 == *name).map(|it| it.1);
        let cell = |figure: Option<f64>| match figure {
            None => "-".to_owned(),
            Some(figure) if *base > 1e7 => format!("{:+.1}%", 100.0 * (figure / base - 1.0)),
            Some(figure) => format!("{:+.0}", figure - base),
        };
        let cells: Vec<_> = columns.iter().map(figure).map(cell).collect();
        let base = if *base > 1e7 { format!("{:.0}M", base / 1e6) } else { format!("{base:.0}") };
        println!("| {name} | {base} | {} |", cells.join(" | "));
    }
}

fn compare(user: &str, quick: bool) -> Result<()> {
    Daemon::require_absent()?;
    let tree = Tree::make(user, !quick)?;
    let mut results = BTreeMap::new();
    let mut measure = |contender: Contender| {
        eprintln!("measuring: {}", contender.title());
        contender.measure(&tree, quick).map(|figures| drop(results.insert(contender, figures)))
    };
    // The others run with none of the guard's programs loaded.
    Contender::PEERS.into_iter().try_for_each(&mut measure)?;
    let daemon = Daemon::start()?;
    Contender::GUARDS.into_iter().try_for_each(&mut measure)?;
    print_table(&results, &[&Contender::GUARDS[..], &Contender::PEERS[1..]].concat());
    controller::report(&tree, daemon, quick)
}

fn main() -> Result<()> {
    match Mode::parse() {
        Mode::Compare { user, quick } => compare(&user, quick),
        Mode::Work { part, landlock } => {
            if landlock {
                landlock::restrict()?;
            }
            work::run(part)
        }
        Mode::Sharing { user } => {
            Daemon::require_absent()?;
            let (tree, _daemon) = (Tree::make(&user, false)?, Daemon::start()?);
            sharing::report(&tree)
        }
        Mode::Discover => discovery::time(),
        Mode::Act { act } => sharing::act(act),
        Mode::Launch { daemon, command } => controller::time_launch(daemon, &command),
    }
}
