//! The kernel side of agent-guard: thin hooks, one decision, one report.
//!
//! Functions marked `#[unsafe(no_mangle)]` are global to the verifier, which checks each once per
//! program instead of at every call. They take their state through one pointer, whose contents the
//! verifier doesn't track; that is also what lets their loops converge at once.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod address;
mod command;
mod consult;
mod containers;
mod decide;
mod directories;
mod feed;
mod filesystem;
mod held_files;
mod hooks;
mod kernel;
mod launch;
mod listeners;
mod locate;
mod maps;
mod marks;
mod moves;
mod notes;
mod own_files;
mod path_state;
mod pids;
mod redirect;
mod report;
mod request;
mod required;
mod scope;
mod standing;
mod walk;
mod writers;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_info: &core::panic::PanicInfo) -> ! {
    // Never reached: the verifier refuses a program that contains this loop.
    loop {}
}
