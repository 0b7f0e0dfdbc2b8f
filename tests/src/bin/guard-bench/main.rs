//! Measures agent-guard beside the kernel's own sandboxes. `cargo xtask bench` runs it as root.

mod checkpoints;
mod containers;
mod contenders;
mod controller;
mod discovery;
mod gateway;
mod holds;
mod jobs;
mod keys;
mod landlock;
mod neighbours;
mod sharing;
mod tree;
#[expect(dead_code, reason = "the cases use more of it")]
#[path = "../../support/web.rs"]
mod web;
mod work;

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Parser;

use crate::contenders::{Contender, Daemon};
use crate::tree::Tree;
use crate::work::Part;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Section {
    Calls,
    Jobs,
    Launches,
    Checkpoints,
    Sharing,
    Gateway,
    Containers,
}

#[derive(Parser)]
enum Mode {
    /// Measure, and print the tables
    Compare {
        /// Who runs the work
        user: String,
        /// [default: all]
        sections: Vec<Section>,
    },
    /// Do one part of the work in the current directory, and print each figure
    Work {
        part: Part,
        daemon: Option<u32>,
        #[arg(long)]
        landlock: bool,
    },
    /// Play a part in what one user costs another
    Act { act: sharing::Act },
    /// Time connections to the server of the gateway section, through the proxy at this port if any
    Connections { proxy: Option<u16> },
    /// Time what `run` looks at in this directory
    Discover,
    /// Time a checkout of the repository in this directory
    Checkout { daemon: u32 },
    /// Time the start of a command
    Launch { daemon: u32, count: u32, command: Vec<String> },
}

/// Nanoseconds for each piece of work, in the order in which they were done.
type Figures = Vec<(String, f64)>;

/// Small work shows what the others add to no guard; jobs, by how much.
fn print_table(results: &BTreeMap<Contender, Figures>) {
    let columns = Vec::from_iter(results.keys().filter(|&&it| it != Contender::None));
    let titles: Vec<_> = columns.iter().map(|column| column.title()).collect();
    println!("\n| | no guard | {} |\n|---|{}", titles.join(" | "), "--:|".repeat(results.len()));
    for (name, base) in &results[&Contender::None] {
        let cell = |column: &&Contender| {
            let figure = |part| {
                results[column]
                    .iter()
                    .find(|it| it.0.strip_prefix(name) == Some(part))
                    .map(|it| it.1)
            };
            let share = |time: f64| 100.0 * time / base;
            match ["", " listener", " daemon"].map(figure) {
                [Some(all), Some(listener), Some(daemon)] => {
                    format!(
                        "{:+.1}% ({:.1}, {:.1})",
                        share(all - base),
                        share(listener),
                        share(daemon)
                    )
                }
                [Some(all), ..] if *base > 1e7 => format!("{:+.1}%", share(all - base)),
                [Some(all), ..] => format!("{:+.0}", all - base),
                [None, ..] => "-".to_owned(),
            }
        };
        let cells = Vec::from_iter(columns.iter().map(cell));
        let base = if *base > 1e7 { format!("{:.0}M", base / 1e6) } else { format!("{base:.0}") };
        println!("| {name} | {base} | {} |", cells.join(" | "));
    }
}

fn compare(user: &str, sections: &[Section]) -> Result<()> {
    let wants = |section| sections.is_empty() || sections.contains(&section);
    Daemon::require_absent()?;
    let tree = Tree::make(user)?;
    if wants(Section::Jobs) || wants(Section::Launches) {
        jobs::prepare(&tree)?;
    }
    if wants(Section::Jobs) {
        eprintln!("warming up");
        Contender::None.measure(&tree, Part::Jobs, None)?;
    }
    let parts = [(Section::Calls, Part::Calls), (Section::Jobs, Part::Jobs)].into_iter();
    let mut tables =
        Vec::from_iter(parts.filter(|it| wants(it.0)).map(|it| (it.1, BTreeMap::new())));
    let mut measure = |contender: Contender, daemon| {
        for (part, results) in tables.iter_mut().filter(|(part, _)| contender.does(*part)) {
            eprintln!("measuring: {}", contender.title());
            results.insert(contender, contender.measure(&tree, *part, daemon)?);
        }
        anyhow::Ok(())
    };
    // The others run with none of the guard's programs loaded.
    Contender::PEERS.into_iter().try_for_each(|it| measure(it, None))?;
    let mut daemon = Daemon::start()?;
    Contender::GUARDS.into_iter().try_for_each(|it| measure(it, Some(daemon.0.id())))?;
    tables.iter().for_each(|(_, results)| print_table(results));
    if wants(Section::Launches) {
        // A fresh one, without what compiling the large policy left in the allocator.
        drop(daemon);
        daemon = Daemon::start()?;
        controller::report(&tree, daemon.0.id())?;
    }
    if wants(Section::Sharing) {
        sharing::report(&tree)?;
    }
    if wants(Section::Checkpoints) {
        checkpoints::report(&tree, daemon.0.id())?;
        holds::report(&tree)?;
    }
    if wants(Section::Gateway) {
        gateway::report(&tree)?;
    }
    if wants(Section::Containers) {
        containers::report(&tree)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    match Mode::parse() {
        Mode::Compare { user, sections } => compare(&user, &sections),
        Mode::Work { part, daemon, landlock } => {
            if landlock {
                landlock::restrict()?;
            }
            work::run(part, daemon)
        }
        Mode::Checkout { daemon } => checkpoints::time_checkout(daemon),
        Mode::Connections { proxy } => gateway::time_connections(proxy),
        Mode::Discover => discovery::time(),
        Mode::Act { act } => sharing::act(act),
        Mode::Launch { daemon, count, command } => controller::time_launch(daemon, count, &command),
    }
}
