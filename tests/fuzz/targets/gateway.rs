//! What the gateway parses by itself: a client's first bytes, a path, a push's refs and a GraphQL body.
#![no_main]

use guard_common::verdict::Op;
use guard_gateway::{git, graphql, greeting};
use guard_policy::{Key, Lift, Target, Tier};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    greeting::classify(bytes);
    graphql::mutations(bytes);
    let refs = git::commands(bytes).into_iter().flatten().flat_map(|it| it.refs);
    let pushes = refs.map(|name| (Key::Push, format!("a.test/r {name}")));
    let path = str::from_utf8(bytes).ok().filter(|it| !it.contains('#'));
    for (key, text) in
        pushes.chain(path.map(|it| (Key::Request, format!("GET https://a.test/{it}"))))
    {
        // What `allow` offers must be that very target, and no other operation.
        if let Ok(target) = Target::parse(key.op(), &text)
            && let Some(Ok(lift)) =
                Lift::pattern_for(&target).map(|it| Lift::new(key, &it, Tier::Deny))
        {
            assert!(
                lift.covers(key.op(), &target) && !lift.covers(Op::Connect, &target),
                "{text:?}"
            );
        }
    }
});
