//! The store's limits, its sharing of content, and its version.

use std::fs;

use super::world::{World, left};
use crate::{Left, Selection};

const OBJECTS: &str = "~/.local/state/agent-guard/checkpoints/objects";

fn objects(world: &World) -> usize {
    world.person(&format!("ls {OBJECTS}")).lines().count()
}

#[test]
fn equal_content_is_stored_once_and_an_unchanged_workspace_adds_nothing() {
    let mut world = World::new("for n in 1 2 3; do echo same >$n; done");
    world.begin();
    // The content, and the list of files.
    assert_eq!(objects(&world), 2);
    world.begin();
    assert_eq!(objects(&world), 2);
}

#[test]
fn what_is_too_large_is_named_and_never_replaced() {
    let mut world = World::new("seq 9999 >large; seq 2000 >medium; echo 1 >small");
    (world.limits.max_file_bytes, world.limits.max_bytes) = (20_000, 8192);
    let unsaved =
        [("large".into(), "it is too large"), ("medium".into(), "there is no room for it")];
    assert_eq!(world.try_begin().unwrap(), unsaved);
    world.agent("echo x >large; seq 9999 >small");
    world.close();
    let lefts = world.undo(&Selection::default());
    assert_eq!(lefts, [left(Left::Irreversible, &["small"]), left(Left::NotSaved, &["large"])]);
}

#[test]
fn the_oldest_runs_go_when_the_store_is_full() {
    let mut world = World::new("");
    world.limits.max_bytes = 300_000;
    let mut ids = Vec::new();
    for _ in 0..6 {
        world.person("head -c 100000 /dev/urandom >a");
        let before = world.begin();
        world.agent("rm a");
        world.close();
        world.store().unwrap().prune().unwrap();
        ids.push((world.id.clone(), before));
    }
    let size: u64 = world.person(&format!("cat {OBJECTS}/* | wc -c")).trim().parse().unwrap();
    assert!(size < 300_000, "{size}");
    assert!(world.store().unwrap().find(&ids[0].0).unwrap().is_none());
    world.undo_all();
    world.assert_is(&ids[5].1);
}

#[test]
fn old_runs_go_unless_the_store_is_in_use() {
    let mut world = World::new("echo 1 >a");
    world.begin();
    world.limits.keep_days = 0;
    let other = world.store().unwrap();
    world.store().unwrap().prune().unwrap();
    assert!(other.find(&world.id).unwrap().is_some());
    drop(other);
    world.store().unwrap().prune().unwrap();
    assert_eq!(objects(&world), 0);
    assert!(world.store().unwrap().find(&world.id).unwrap().is_none());
}

#[test]
fn damaged_content_and_an_unknown_version_are_refused() {
    let mut world = World::new("echo precious >a");
    world.begin();
    world.agent("echo x >a");
    world.close();
    world.person(&format!("echo bad >$(grep -l precious {OBJECTS}/*)"));
    let error = world.try_undo(&world.id, &Selection::default()).unwrap_err();
    assert!(error.to_string().contains("is damaged"), "{error}");
    assert_eq!(world.person("ls -A; cat a"), "a\nx\n");

    fs::write(world.store().unwrap().root.join("version"), "2\n").unwrap();
    assert!(format!("{:#}", world.store().err().unwrap()).contains("version \"2\""));
}
