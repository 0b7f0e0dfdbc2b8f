//! Seeded fuzzing for the parsers. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer run.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

pub fn config() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 5000;
    }
    if std::env::var_os("PROPTEST_RNG_SEED").is_none() {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// `sample` with a few bytes replaced, added, removed or copied, or its end cut off.
pub fn damaged(sample: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let edit = (0..9_u8, any::<Index>(), prop_oneof![any::<u8>(), 0..8_u8]);
    proptest::collection::vec(edit, 1..6).prop_map(move |edits| {
        let mut data = sample.clone();
        for (kind, index, byte) in edits {
            let at = index.index(data.len());
            match kind {
                0 => data.insert(at, byte),
                1 if data.len() > 1 => drop(data.remove(at)),
                2 => data.truncate(at + 1),
                3 | 4 => data[at] = data[usize::from(byte) % data.len()],
                _ => data[at] = byte,
            }
        }
        data
    })
}
