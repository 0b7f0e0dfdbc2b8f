use tempfile::TempDir;

use super::*;
use crate::names::ScopeId;
use crate::names::admissions::Admitted;
use crate::names::claims::Claim;
use crate::names::hosts::parse_hosts;
use guard_protocol::dns_limits::CLAIMS_PER_AGENT;

const WEB: &str = "allow.connect = ['*.test:443']";

struct Rig {
    admitted: Admitted,
    map: Map,
    directory: TempDir,
}

impl Rig {
    fn new(room: usize) -> Self {
        Self::over(Map::with_room(room), TempDir::new().unwrap())
    }

    /// Takes over from an earlier controller, whose scope 20 is gone.
    fn over(map: Map, directory: TempDir) -> Self {
        let admitted =
            Admitted::new(Box::new(map.clone()), directory.path().into(), |serial| serial != 20)
                .unwrap();
        Self { admitted, map, directory }
    }

    /// Opens a scope. Its agent's serial is its own less the last digit.
    fn open(&mut self, serial: u32, tables: &str) {
        let id = ScopeId { serial, agent: serial / 10 * 10 };
        self.admitted.open(id, rules(stack(&[tables]), &[]));
        self.revise(serial, tables, "");
    }

    fn revise(&mut self, serial: u32, tables: &str, hosts: &str) {
        let hosts = parse_hosts(hosts.as_bytes());
        self.admitted.revise(serial, rules(stack(&[tables]), &[]), &hosts, 0).unwrap();
    }

    fn claim(&mut self, serial: u32, name: &str, address: &str, expires: BootTime) {
        let claim = Claim { name: name.into(), address: ip(address), expires, alias: false };
        self.admitted.claim(serial, vec![claim]).unwrap();
    }

    fn flood(&mut self, serial: u32, count: usize) {
        (0..count).for_each(|n| self.claim(serial, "n.test", &format!("2001:db8::{n:x}"), 9));
    }
}

#[test]
fn an_admission_is_for_one_scope_and_ends_with_it() {
    let mut rig = Rig::new(100);
    [10, 20].into_iter().for_each(|serial| rig.open(serial, WEB));
    rig.claim(10, "a.test", "192.0.2.1", 9);
    assert!(rig.map.admits(10, "192.0.2.1:443") && !rig.map.admits(20, "192.0.2.1:443"));
    rig.admitted.close(10).unwrap();
    assert_eq!((rig.map.len(), rig.directory.path().read_dir().unwrap().count()), (0, 0));
}

#[test]
fn each_name_of_an_address_keeps_its_own_ports_for_its_own_time() {
    let mut rig = Rig::new(100);
    rig.open(10, "allow.connect = ['a.test:443', 'b.test:80']");
    rig.claim(10, "a.test", "192.0.2.1", 9);
    rig.claim(10, "a.test", "192.0.2.1", 3);
    rig.claim(10, "b.test", "192.0.2.1", 5);
    assert!(rig.map.admits(10, "192.0.2.1:80"));
    rig.admitted.expire(5).unwrap();
    assert!(!rig.map.admits(10, "192.0.2.1:80"));
    assert_eq!(rig.map.find(10, "192.0.2.1:443").unwrap().expires, 9);
    rig.admitted.expire(9).unwrap();
    assert_eq!(rig.map.len(), 0);
}

#[test]
fn new_rules_apply_to_earlier_answers() {
    let mut rig = Rig::new(100);
    rig.open(10, WEB);
    rig.claim(10, "a.test", "192.0.2.1", 9);
    rig.claim(10, "b.test", "192.0.2.2", 9);
    rig.revise(10, "allow.connect = ['a.test:8000-8999']", "");
    assert!(rig.map.admits(10, "192.0.2.1:8000") && rig.map.admits(10, "192.0.2.1:8999"));
    for peer in ["192.0.2.1:443", "192.0.2.1:7999", "192.0.2.1:9000", "192.0.2.2:443"] {
        assert!(!rig.map.admits(10, peer), "{peer}");
    }
}

#[test]
fn an_approved_address_expires_in_the_kernel_with_its_approval() {
    let mut rig = Rig::new(100);
    rig.open(10, "ask.connect = ['a.test:443']");
    rig.claim(10, "a.test", "192.0.2.1", 9);
    let mut approved = rules(stack(&["ask.connect = ['a.test:443']"]), &["a.test:443"]);
    approved.approvals[0].expires = 4;
    rig.admitted.revise(10, approved, &Default::default(), 0).unwrap();
    assert!(rig.map.admits(10, "192.0.2.1:443"));
    assert_eq!(rig.map.find(10, "192.0.2.1:443").unwrap().expires, 4);
}

#[test]
fn an_alias_can_deny_but_not_grant() {
    let mut rig = Rig::new(100);
    rig.open(10, "allow.connect = ['a.test:443', 'cdn.test:80']\ndeny.connect = ['ads.test:*']");
    for (alias, address) in [("cdn.test", "192.0.2.1"), ("ads.test", "192.0.2.2")] {
        let claim = Claim { name: alias.into(), address: ip(address), expires: 9, alias: true };
        rig.admitted.claim(10, vec![claim]).unwrap();
        rig.claim(10, "a.test", address, 9);
    }
    assert!(rig.map.admits(10, "192.0.2.1:443") && !rig.map.admits(10, "192.0.2.1:80"));
    assert!(!rig.map.admits(10, "192.0.2.2:443"));
    let blame = rig.admitted.blame(
        10,
        "[::ffff:192.0.2.2]:443".parse().unwrap(),
        AGENT_LAYER,
        &Default::default(),
    );
    assert_eq!(blame.unwrap().target, "ads.test:443");
}

#[test]
fn a_denied_address_of_the_hosts_file_is_told_by_its_name() {
    let mut rig = Rig::new(100);
    rig.open(10, "allow.connect = ['a.test:443']");
    let hosts = crate::names::hosts::parse_hosts(b"192.0.2.5 db.test\n127.0.0.1 localhost");
    let blame = |peer: &str| rig.admitted.blame(10, peer.parse().unwrap(), AGENT_LAYER, &hosts);
    assert_eq!(blame("192.0.2.5:5432").unwrap().target, "db.test:5432");
    assert_eq!([blame("192.0.2.6:5432"), blame("127.0.0.1:5432")], [None, None]);
}

#[test]
fn the_hosts_file_is_admitted_up_front_and_followed() {
    let tables = "allow.connect = ['*.test:443']\ndeny.connect = ['ads.com:*']";
    let mut rig = Rig::new(100);
    rig.open(10, tables);
    rig.revise(
        10,
        tables,
        "192.0.2.1 a.test\n192.0.2.2 b.com\n127.0.0.1 ads.com\n192.0.2.3 ads.com",
    );
    assert!(rig.map.admits(10, "192.0.2.1:443"));
    assert_eq!(rig.map.find(10, "192.0.2.3:80").unwrap().deny, AGENT);
    assert_eq!(rig.map.len(), 2);
    rig.revise(10, tables, "192.0.2.9 a.test");
    assert!(rig.map.admits(10, "192.0.2.9:443") && rig.map.len() == 1);
}

#[test]
fn an_agent_at_its_bound_loses_its_oldest_and_no_other_agent_suffers() {
    let mut rig = Rig::new(usize::MAX);
    [10, 11, 20].into_iter().for_each(|serial| rig.open(serial, WEB));
    rig.claim(20, "a.test", "192.0.2.1", 9);
    rig.claim(10, "renewed.test", "192.0.2.1", 9);
    rig.claim(10, "old.test", "192.0.2.2", 99);
    rig.claim(10, "renewed.test", "192.0.2.1", 9);
    rig.flood(11, CLAIMS_PER_AGENT - 1);
    assert_eq!(rig.map.len(), CLAIMS_PER_AGENT + 1);
    assert!(!rig.map.admits(10, "192.0.2.2:443"));
    assert!(rig.map.admits(10, "192.0.2.1:443") && rig.map.admits(20, "192.0.2.1:443"));
}

#[test]
fn in_a_full_map_the_largest_agent_makes_way() {
    let mut rig = Rig::new(10);
    [10, 20].into_iter().for_each(|serial| rig.open(serial, WEB));
    rig.claim(20, "a.test", "192.0.2.1", 9);
    rig.flood(10, 50);
    rig.claim(20, "b.test", "192.0.2.2", 9);
    assert!(rig.map.admits(20, "192.0.2.1:443") && rig.map.admits(20, "192.0.2.2:443"));
    assert!(rig.map.admits(10, "[2001:db8::31]:443"));
}

#[test]
fn an_answer_that_cannot_be_admitted_is_an_error() {
    let mut rig = Rig::new(0);
    rig.open(10, WEB);
    let claim = Claim { name: "a.test".into(), address: ip("192.0.2.1"), expires: 9, alias: false };
    assert!(rig.admitted.claim(10, vec![claim]).is_err());
}

#[test]
fn the_next_controller_keeps_what_is_still_allowed_and_nothing_else() {
    let mut rig = Rig::new(100);
    [10, 20, 30].into_iter().for_each(|serial| rig.open(serial, WEB));
    rig.claim(30, "a.test", "192.0.2.1", 9);
    (0..500).for_each(|_| rig.claim(10, "a.test", "192.0.2.1", 9));
    rig.claim(10, "b.test", "192.0.2.2", 9);
    rig.claim(20, "a.test", "192.0.2.1", 9);
    let journal = rig.directory.path().join("10.v1");
    let text = std::fs::read_to_string(&journal).unwrap();
    assert!(text.lines().count() < 100);
    std::fs::write(&journal, text + r#"{"name":"torn"#).unwrap();

    let mut rig = Rig::over(rig.map, rig.directory);
    rig.open(10, "allow.connect = ['a.test:443']");
    rig.admitted.close(30).unwrap();
    assert!(rig.map.admits(10, "192.0.2.1:443"));
    assert_eq!((rig.map.len(), rig.directory.path().read_dir().unwrap().count()), (1, 1));
}
