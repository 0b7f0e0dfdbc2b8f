//! The one binary: the command line, `run`, and the start of each of the daemon's processes.

mod cli;
mod containers;
mod roles;

// The unwinder, linked in. Loading it from libgcc_s would slow the start of every `run`.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

fn main() -> std::process::ExitCode {
    cli::main()
}
