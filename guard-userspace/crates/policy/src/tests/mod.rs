//! Tests of the policy language, and what they share.

mod automaton;
mod ceiling;
mod except;
mod expect;
mod fuzz;
mod imports;
mod language;
mod launch;
mod lifts;
mod own;
mod presets;
mod private;
mod recording;
mod scale;
mod spelling;
mod web;

use std::path::Path;

use guard_common::table::{State, Table, fs_key, record, tag};
use guard_common::verdict::{Op, Right, Ruling, Verdict};
use proptest::test_runner::{Config, RngSeed};

use self::expect::*;
use super::*;

const UID: u32 = 1000;

#[allow(clippy::disallowed_methods, reason = "the variables set how long a test runs")]
fn seeded(cases: u32) -> Config {
    let number = |name| std::env::var(name).ok().and_then(|text| text.parse::<u32>().ok());
    let rng_seed = RngSeed::Fixed(number("PROPTEST_RNG_SEED").unwrap_or(1).into());
    let cases = number("PROPTEST_CASES").unwrap_or(cases);
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}

fn parse(tables: &str) -> Result<Parsed, Error> {
    load_text("test", &format!("version = 1\n{tables}"))
}

fn try_policy(tables: &str, context: &Context) -> Result<Resolved, Error> {
    parse(tables)?.resolve(context, &EmptySystem)
}

#[track_caller]
fn policy(tables: &str) -> Resolved {
    try_policy(tables, &context()).unwrap_or_else(|error| panic!("{error}"))
}

fn move_class(table: &[u64], directory: &str) -> u64 {
    field(table, &file_key(fs_key::FIRST_DYNAMIC, Path::new(directory), true), record::MOVE_CLASS)
}

fn ruling(table: &[u64], keys: &[Vec<u8>], right: Right) -> Ruling {
    Ruling::from_cell(keys.iter().fold(0, |cell, key| cell | field(table, key, right as u32)))
}
