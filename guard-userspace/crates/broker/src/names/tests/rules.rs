use guard_common::verdict::{CEILING_LAYER, Op, Ruling, Verdict};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::names::ports::{Marks, PortMarks};
use guard_policy::Target;

const SERVER: &str = "192.0.2.53:53";
const EXAMPLE: &str = "allow.connect = ['*.example.com:443', 'example.org:80']";

/// The look-up's event as `VERDICT TARGET RULE`, or `allow`.
fn lookup(rules: &Rules, name: &str) -> String {
    let Some(found) = rules.judge(name, rules.stack.enforcing, SERVER.parse().unwrap()) else {
        return "allow".into();
    };
    let rule = found.blame.rule.map_or("default".into(), |rule| rule.pattern);
    format!("{} {} {rule}", found.verdict.name(), found.blame.target)
}

/// The verdict on a connection to an address that `name` led to: the address's own, with the marks.
fn connect(rules: &Rules, name: &str, peer: &str) -> Verdict {
    let peer: SocketAddr = peer.parse().unwrap();
    let mut ruling = Ruling::default();
    for (bit, policy) in rules.stack.policies() {
        let decision = policy.decide(Op::Connect, &Target::Address(peer));
        ruling.deny |= Layers::from(decision.verdict == Some(Verdict::Deny)) << bit;
        ruling.ask |= Layers::from(decision.verdict == Some(Verdict::Ask)) << bit;
        ruling.soft |= Layers::from(decision.rule.is_none()) << bit;
    }
    let Marks { allow, ask, deny, approved } = rules.marks(name, peer.ip()).at(peer.port());
    Admission { expires: 0, allow, ask, deny, approved }
        .apply(ruling)
        .verdict(rules.stack.enforcing)
        .0
}

fn agent(tables: &str) -> Rules {
    rules(stack(&[tables]), &[])
}

#[test]
fn a_wildcard_covers_only_the_names_below_its_domain() {
    let rules = agent(EXAMPLE);
    for name in ["a.example.com", "a.b.example.com", "example.org"] {
        assert_eq!(lookup(&rules, name), "allow", "{name}");
    }
    for name in ["example.com", "badexample.com", "a.example.com.evil.test", "a.example.org"] {
        assert_eq!(lookup(&rules, name), format!("deny {name}:* default"));
    }
}

#[test]
fn a_name_opens_only_its_own_ports() {
    let rules = agent(EXAMPLE);
    assert_eq!(connect(&rules, "a.example.com", "192.0.2.1:443"), Verdict::Allow);
    assert_eq!(connect(&rules, "a.example.com", "192.0.2.1:80"), Verdict::Deny);
    assert_eq!(connect(&rules, "a.example.com", "192.0.2.1:0"), Verdict::Allow);
    assert_eq!(connect(&rules, "a.test", "192.0.2.1:0"), Verdict::Deny);
}

#[test]
fn a_deny_by_name_beats_an_allow_and_a_default() {
    let narrowed = agent(&format!("{EXAMPLE}\ndeny.connect = ['db.example.com:443']"));
    assert_eq!(lookup(&narrowed, "db.example.com"), "deny db.example.com:* db.example.com:443");

    let open = agent("default.connect = 'allow'\ndeny.connect = ['a.test:1-65535', 'b.test:22']");
    assert_eq!(lookup(&open, "a.test"), "deny a.test:* a.test:1-65535");
    assert_eq!(lookup(&open, "b.test"), "allow");
    assert_eq!(connect(&open, "b.test", "192.0.2.1:22"), Verdict::Deny);
    assert_eq!(connect(&open, "b.test", "192.0.2.1:23"), Verdict::Allow);
}

#[test]
fn a_deny_by_address_beats_a_name() {
    let rules = agent(&format!("{EXAMPLE}\ndeny.connect = ['10.0.0.0/8:*']"));
    assert_eq!(connect(&rules, "a.example.com", "10.1.2.3:443"), Verdict::Deny);
    assert_eq!(rules.blame(&["a.example.com"], "10.1.2.3:443".parse().unwrap(), AGENT_LAYER), None);
}

#[test]
fn a_name_does_not_undo_an_exception_to_a_rule_for_all_hosts() {
    let rules = agent("allow.connect = ['*:443', '!10.0.0.0/8:*']");
    assert_eq!(connect(&rules, "a.test", "192.0.2.1:443"), Verdict::Allow);
    assert_eq!(connect(&rules, "a.test", "10.0.0.1:443"), Verdict::Deny);
}

#[test]
fn a_name_never_admits_a_link_local_address() {
    let by_name = agent("allow.connect = ['a.test:*']");
    let approved = rules(stack(&["ask.connect = ['a.test:*', '*:80']"]), &["a.test:*"]);
    for peer in
        ["169.254.169.254:80", "[::ffff:169.254.0.1]:80", "[fe80::1]:80", "[fd00:ec2::254]:80"]
    {
        assert_eq!(connect(&by_name, "a.test", peer), Verdict::Deny, "{peer}");
        assert_ne!(connect(&approved, "a.test", peer), Verdict::Allow, "{peer}");
        let blame = by_name.blame(&["a.test"], peer.parse().unwrap(), AGENT_LAYER).unwrap();
        assert!(blame.target == peer && blame.reason.unwrap().contains("a.test"));
    }
}

#[test]
fn a_link_local_address_needs_its_own_rule_in_every_layer() {
    let named = "allow.connect = ['a.test:*', '169.254.7.7:80']";
    assert_eq!(connect(&agent(named), "a.test", "169.254.7.7:80"), Verdict::Allow);
    assert_eq!(connect(&agent(named), "a.test", "169.254.7.7:81"), Verdict::Deny);
    let capped = rules(under_ceiling("allow.connect = ['a.test:*']", stack(&[named])), &[]);
    assert_eq!(connect(&capped, "a.test", "169.254.7.7:80"), Verdict::Deny);
}

#[test]
fn all_layers_must_allow_a_name_on_the_same_port() {
    let parent = "allow.connect = ['a.test:{80,443}', 'b.test:443', 'c.test:443']";
    let rules =
        rules(stack(&[parent, "allow.connect = ['a.test:443', 'b.test:80', 'd.test:*']"]), &[]);
    assert_eq!(lookup(&rules, "a.test"), "allow");
    assert_eq!(connect(&rules, "a.test", "192.0.2.1:443"), Verdict::Allow);
    assert_eq!(connect(&rules, "a.test", "192.0.2.1:80"), Verdict::Deny);
    assert_eq!(lookup(&rules, "b.test"), "deny b.test:* default");
    let layer = |name| rules.judge(name, Layers::MAX, SERVER.parse().unwrap()).unwrap().layer;
    assert_eq!((layer("c.test"), layer("d.test")), (AGENT_LAYER + 1, AGENT_LAYER));
}

#[test]
fn a_layer_without_host_rules_judges_by_address() {
    let under = |ceiling| rules(under_ceiling(ceiling, stack(&[EXAMPLE])), &[]);
    for ceiling in ["default.connect = 'allow'", "allow.connect = ['*:*']"] {
        assert_eq!(lookup(&under(ceiling), "example.org"), "allow");
        assert_eq!(connect(&under(ceiling), "example.org", "10.0.0.1:80"), Verdict::Allow);
    }
    let network = under("allow.connect = ['192.0.2.0/24:*']");
    assert_eq!(lookup(&network, "example.org"), "allow");
    assert_eq!(connect(&network, "example.org", "192.0.2.1:80"), Verdict::Allow);
    assert_eq!(connect(&network, "example.org", "10.0.0.1:80"), Verdict::Deny);

    let offline = under("allow.connect = ['self']");
    let objection = offline.judge("example.org", Layers::MAX, SERVER.parse().unwrap()).unwrap();
    assert_eq!(objection.layer, CEILING_LAYER);
    assert!(objection.blame.reason.unwrap().contains(SERVER));
}

#[test]
fn audit_mode_relaxes_only_its_own_layer() {
    let mut audited = under_ceiling("allow.connect = ['*.test:443']", stack(&[EXAMPLE]));
    audited.enforcing &= !AGENT;
    let rules = rules(audited, &[]);
    assert_eq!(lookup(&rules, "a.test"), "would_deny a.test:* default");
    assert_eq!(connect(&rules, "a.test", "192.0.2.1:443"), Verdict::WouldDeny);
    assert_eq!(lookup(&rules, "example.org"), "deny example.org:* default");
}

#[test]
fn an_asked_name_waits_for_approval_of_the_ports_that_ask() {
    for (tables, target, rule) in [
        ("ask.connect = ['a.test:443']", "a.test:443", "a.test:443"),
        ("ask.connect = ['*.test:400-499']", "a.test:400-499", "*.test:400-499"),
        ("ask.connect = ['a.test:{80,443}']", "a.test:443", "a.test:{80,443}"),
        ("ask.connect = ['*:443']", "a.test:443", "*:443"),
        ("default.connect = 'ask'\ndeny.connect = ['a.test:22']", "a.test:*", "default"),
    ] {
        assert_eq!(lookup(&agent(tables), "a.test"), format!("ask {target} {rule}"));
        assert_eq!(connect(&agent(tables), "a.test", "192.0.2.1:443"), Verdict::Ask);
        let blame = agent(tables).blame(&["a.test"], "192.0.2.1:443".parse().unwrap(), AGENT_LAYER);
        assert_eq!(blame.unwrap().target, "a.test:443");

        let approved = rules(stack(&[tables]), &[target]);
        assert_eq!(lookup(&approved, "a.test"), "allow");
        assert_eq!(connect(&approved, "a.test", "192.0.2.1:443"), Verdict::Allow, "{tables}");
        assert_eq!(connect(&approved, "a.test", "192.0.2.1:22"), Verdict::Deny, "{tables}");
        assert_ne!(lookup(&approved, "b.test"), "allow");
    }
}

#[test]
fn an_approval_lifts_no_deny_and_answers_the_ceiling() {
    let denied = rules(stack(&[EXAMPLE]), &["a.test:*"]);
    assert_eq!(lookup(&denied, "a.test"), "deny a.test:* default");
    assert_eq!(connect(&denied, "a.test", "192.0.2.1:443"), Verdict::Deny);

    let capped =
        under_ceiling("ask.connect = ['a.test:*']", stack(&["allow.connect = ['a.test:*']"]));
    let capped = rules(capped, &["a.test:*"]);
    assert_eq!(connect(&capped, "a.test", "192.0.2.1:443"), Verdict::Allow);
}

#[test]
fn only_host_names_are_approvals_of_ours() {
    for target in ["10.0.0.1:80", "[::1]:80", "unix:/run/a:80", "unix:@a:80", "a.test", "a.test:x"]
    {
        assert_eq!(Approval::new("id", target, 0, false), None, "{target}");
    }
}

#[test]
fn of_the_names_of_an_address_the_strictest_is_blamed() {
    let rules = agent("allow.connect = ['*.test:*']\ndeny.connect = ['db.test:5432']");
    let peer = "192.0.2.1:5432".parse().unwrap();
    let blame = rules.blame(&["www.test", "db.test"], peer, AGENT_LAYER).unwrap();
    assert_eq!((&*blame.target, &*blame.rule.unwrap().tier), ("db.test:5432", "deny"));
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 100, ..Config::default()
    })]

    #[test]
    fn blocks_give_every_port_its_marks(
        ranges in prop::collection::vec((any::<u16>(), any::<u16>(), 0..17_u32, 1..8_u16), 0..6),
    ) {
        let mut marks = PortMarks::default();
        for &(first, length, shift, allow) in &ranges {
            let last = first.saturating_add(length.checked_shr(shift).unwrap_or(0));
            marks.add(first..=last, Marks { allow, ..Marks::default() });
        }
        let blocks = marks.blocks();
        let mut painted = vec![Marks::default(); 1 << 16];
        for block in blocks.iter().rev() {
            painted[block.port.into()..][..1 << block.bits].fill(block.marks);
        }
        prop_assert!((0..=u16::MAX).all(|port| painted[usize::from(port)] == marks.at(port)));
        prop_assert!(blocks.len() <= 106 * ranges.len());
    }
}
