//! Random edits by an agent, its subagents and a person.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::faults::{Fault, with};
use super::world::{World, differing};
use crate::Selection;
use crate::disk::bytes;

#[derive(Clone, Debug)]
enum Edit {
    Write(PathBuf, u8),
    Directory(PathBuf),
    Link(PathBuf, PathBuf),
    Mode(PathBuf, u32),
    Remove(PathBuf),
    Rename(PathBuf, PathBuf),
}

fn edit() -> impl Strategy<Value = Edit> {
    let path = || vec(select(&["a", "b", "c"][..]), 1..4).prop_map(PathBuf::from_iter);
    prop_oneof![
        4 => (path(), 0..4_u8).prop_map(|(path, byte)| Edit::Write(path, byte)),
        1 => path().prop_map(Edit::Directory),
        1 => (path(), path()).prop_map(|(path, target)| Edit::Link(path, target)),
        1 => (path(), select(&[0o700, 0o755, 0o750][..])).prop_map(|(it, mode)| Edit::Mode(it, mode)),
        2 => path().prop_map(Edit::Remove),
        2 => (path(), path()).prop_map(|(from, to)| Edit::Rename(from, to)),
    ]
}

/// Many edits fail, as they would for anybody.
fn make(world: &World, edit: &Edit) {
    let at = |path: &Path| world.workspace.join(path);
    let room = |path: &Path| fs::create_dir_all(at(path).with_file_name("")).map(|()| at(path));
    let _: io::Result<()> = match edit {
        Edit::Write(path, byte) => room(path).and_then(|it| fs::write(it, [*byte])),
        Edit::Directory(path) => fs::create_dir_all(at(path)),
        Edit::Link(path, target) => room(path).and_then(|it| symlink(target, it)),
        Edit::Mode(path, mode) => fs::set_permissions(at(path), Permissions::from_mode(*mode)),
        Edit::Remove(path) => fs::remove_file(at(path)).or_else(|_| fs::remove_dir_all(at(path))),
        Edit::Rename(from, to) => room(to).and_then(|it| fs::rename(at(from), it)),
    };
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer run.
fn seeded() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_RNG_SEED").is_none() {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_undo_reverts_the_agent_spares_the_person_and_can_be_undone(
        start in vec(edit(), 0..10),
        during in vec((select(&["", "one", "one/inner", "two", "person"][..]), edit()), 1..10),
        later in vec(edit(), 0..2),
        subagent in select(&[None, None, Some("one")][..]),
        fault in proptest::option::of((select(&[Fault::Crash, Fault::Full][..]), 0..40_usize)),
    ) {
        let mut world = World::new("");
        start.iter().for_each(|edit| make(&world, edit));
        let before = world.begin();
        for (who, edit) in &during {
            match *who {
                "person" => make(&world, edit),
                who => world.recorded(who, |world| make(world, edit)),
            }
        }
        world.close();
        let closed = world.tree();
        later.iter().for_each(|edit| make(&world, edit));
        let present = world.tree();

        let selection = Selection { subagent: subagent.map(String::from), ..Selection::default() };
        if let Some((fault, step)) = fault {
            with(fault, step, || world.try_undo(&world.id, &selection));
        }
        let between = world.tree();
        let (undo, lefts) = world.try_undo(&world.id, &selection).unwrap();
        let result = world.tree();

        let is_meant = |who: &str| subagent.is_none_or(|it| who.starts_with(it));
        let by = |path: &Path| {
            Vec::from_iter(world.changed.iter().filter(|it| it.0 == bytes(path)).map(|it| it.1.as_str()))
        };
        for path in differing(&present, &result) {
            let is_needed = !present.contains_key(&path) && path.is_dir();
            let is_agents = !by(&path).is_empty() && by(&path).into_iter().all(is_meant);
            prop_assert!(is_needed || is_agents, "{path:?} isn't the agent's");
            prop_assert_eq!(result.get(&path), before.get(&path), "{:?}", &path);
            let is_lost = path.is_file() && present.contains_key(&path) && present.get(&path) != closed.get(&path);
            prop_assert!(!is_lost, "a later edit of {path:?} was lost");
        }
        let named = BTreeSet::from_iter(lefts.iter().flat_map(|it| &it.1).map(|it| world.workspace.join(it)));
        for path in differing(&before, &closed).intersection(&differing(&before, &result)) {
            let is_named = named.iter().any(|it| it.starts_with(path));
            prop_assert!(is_named || !by(path).into_iter().any(is_meant), "{path:?} was passed over");
        }
        if later.is_empty() && subagent.is_none() && during.iter().all(|it| it.0 != "person") {
            world.assert_is(&before);
        }

        world.try_undo(&undo, &Selection::default()).unwrap();
        let mut differences = differing(&world.tree(), &between);
        differences.retain(|it| !it.ends_with(format!(".undo-{}", world.id)));
        prop_assert!(differences.is_empty(), "{differences:?}");
    }
}
