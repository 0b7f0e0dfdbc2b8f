//! Builds, tests, benchmarks and packages agent-guard. Each command installs what it needs.

mod agents;
mod bench;
mod build;
mod cache;
mod demo;
mod ebpf;
mod fleet;
mod fuzz;
mod guest;
mod host;
mod image;
mod kernel;
mod lab;
mod package;
mod payload;
mod released;
mod rustc_wrapper;
mod test;
mod toolchain;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", about)]
enum Task {
    /// Show a misbehaving agent under the guard
    Demo(demo::Args),
    /// Run the unit tests, then the end-to-end tests in guests
    Test(test::Args),
    /// Rebuild the committed eBPF object
    Ebpf(ebpf::Args),
    /// Run a shell script as root in a guest that has agent-guard
    Guest(guest::Args),
    /// Build the Debian and RPM packages
    Package(package::Args),
    /// Test the package and the deployment files
    Fleet(fleet::Args),
    /// Measure what the guard costs
    Bench(bench::Args),
    /// Fuzz the parsers
    Fuzz(fuzz::Args),
}

fn run() -> anyhow::Result<ExitCode> {
    if rustc_wrapper::is_active() {
        return Err(rustc_wrapper::exec());
    }
    match Task::parse() {
        Task::Guest(args) => return guest::run(&args),
        Task::Demo(args) => demo::run(&args),
        Task::Test(args) => test::run(&args),
        Task::Ebpf(args) => ebpf::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Fleet(args) => fleet::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
