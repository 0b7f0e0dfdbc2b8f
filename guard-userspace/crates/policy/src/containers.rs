//! Who may have containers.

use guard_common::table::Facility;
use guard_common::verdict::{AGENT_LAYER, Op, Verdict};

use crate::rules::{Resolved, RuleRef};
use crate::stack::Stack;
use crate::target::Target;

const CONTAINERS: Target = Target::Facility(Facility::Containers);

impl Resolved {
    pub fn admits_containers(&self) -> bool {
        self.decide(Op::Connect, &CONTAINERS).verdict == Some(Verdict::Allow)
    }

    /// The rule of its own that asks for them. Neither a default nor `allow` does.
    pub fn containers_rule(&self) -> Option<RuleRef> {
        let rule = self.decide(Op::Connect, &CONTAINERS).rule;
        rule.filter(|it| !it.is_approval() && self.admits_containers())
    }
}

impl Stack {
    /// Whether the agent's policy asks for them, and no layer that enforces objects.
    pub fn allows_containers(&self) -> bool {
        self.layer(AGENT_LAYER).and_then(Resolved::containers_rule).is_some()
            && self.explain(Op::Connect, &CONTAINERS).verdict >= Verdict::WouldDeny
    }
}
