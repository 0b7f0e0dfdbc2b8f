//! Judges a request, and says which secrets it gets.

use guard_common::verdict::{Op, Verdict};
use guard_policy::{HttpRequest, Key, Target};
use guard_protocol::events::Event;
use guard_protocol::gateway::{Attempt, Credentials, Judgement};

use super::{Case, equipment, names};
use crate::approvals::{Subject, redact};
use crate::names::Objection;
use crate::operations::recording;

/// One thing that a request does, as rules match it and as events spell it.
struct Action {
    key: Key,
    target: Target,
    text: String,
    /// The approval that lets it through, if it needs one.
    grant: Option<String>,
}

/// Some APIs have a token in the path.
pub fn shown(text: String) -> String {
    redact(&[text]).concat()
}

fn actions(Attempt { request, pushes, mutations, .. }: &Attempt) -> anyhow::Result<Vec<Action>> {
    let pushes = pushes.iter().map(|it| (Key::Push, it.clone()));
    let mut all = Vec::from_iter(
        pushes.chain(mutations.iter().map(|it| (Key::Request, format!("{request}#{it}")))),
    );
    all.extend(all.is_empty().then(|| (Key::Request, request.clone())));
    let action = |(key, text): (Key, String)| {
        Ok(Action { key, target: Target::parse(key.op(), &text)?, text, grant: None })
    };
    all.into_iter().map(action).collect()
}

impl Case<'_> {
    pub(super) fn judge_request(&mut self, attempt: Attempt) -> anyhow::Result<Judgement> {
        let (request, mut actions) = (HttpRequest::parse(&attempt.request)?, actions(&attempt)?);
        let is_guarded = self.has_secret_for(&request);
        if is_guarded && attempt.has_other_credential && self.enforcing() != 0 {
            let why = "the gateway has the credential for this host, and the agent may use no other there";
            return Ok(Judgement::Refuse(self.refuse(Some(attempt.request), why.into())));
        }
        let (approvals, host) = (&self.state.broker.approvals, &request.origin.host);
        let mut objections = Vec::new();
        if !attempt.pushes.is_empty() {
            // A push's rules take the place of the request's, but for one that denies it.
            let target = Target::Request(request.clone());
            let objection = self.objection(host, (Op::Request, &target, &attempt.request), false);
            let denial =
                objection.filter(|it| it.verdict == Verdict::Deny && it.blame.rule.is_some());
            objections.extend(denial.map(|it| (Op::Request, target, it)));
        }
        for Action { key, target, text, grant } in &mut actions {
            let (op, what) = (key.op(), (key.op(), &*target, &**text));
            let mut objection = self.objection(host, what, false);
            if objection.as_ref().is_some_and(|it| it.verdict == Verdict::Ask) {
                let owner = self.state.scopes.agent_of(self.agent).owner();
                *grant = approvals.answering(&owner, &Subject::Web { op, target: text.clone() });
                objection = self.objection(host, what, grant.is_some());
            }
            objections.extend(objection.map(|it| (op, target.clone(), it)));
        }
        // Nobody is asked about a part of what is denied.
        objections.sort_by_key(|it| it.2.verdict);
        for (op, target, objection) in objections {
            let (verdict, event) = (objection.verdict, self.report(op, target, objection));
            let (refusal, time) = (event.describe(), self.state.broker.config.approvals.timeout);
            match (verdict, event.request) {
                (Verdict::WouldDeny, _) => {}
                (_, Some(id)) => return Ok(Judgement::Wait { id, time, refusal }),
                _ => return Ok(Judgement::Refuse(refusal)),
            }
        }
        for action in &actions {
            action.grant.iter().for_each(|id| approvals.consume(id));
            self.record(action);
        }
        let credentials = self.credentials(&request, &attempt.placeholders, &actions);
        Ok(Judgement::Allow(Credentials { drops_cookies: is_guarded, ..credentials }))
    }

    fn report(&mut self, op: Op, target: Target, mut objection: Objection) -> Event {
        let (text, actor) = (shown(objection.blame.target.clone()), self.actor());
        // The log must not get a secret by way of the pattern that `allow` would take.
        let subject = Some(target)
            .filter(|_| text == objection.blame.target || objection.verdict == Verdict::Ask);
        objection.blame.target = text;
        names::report(self.state, actor, op, subject, objection)
    }

    fn record(&mut self, Action { key, target, text, .. }: &Action) {
        if self.state.scopes[self.client.scope].stack.records(*key, target) {
            let blank = recording::blank(&self.state.scopes, self.client.scope);
            let event = Event { op: key.name().into(), target: shown(text.clone()), ..blank };
            let event = names::with_process(self.state, self.actor(), event);
            self.state.activity.record(event);
        }
    }

    /// Whether the client may bring no credential of its own. A harness may, where the key is its own.
    fn has_secret_for(&self, HttpRequest { origin, .. }: &HttpRequest) -> bool {
        let mut logins =
            self.state.gateways.equipment(self.agent).into_iter().flat_map(|it| &it.logins);
        let credentials = equipment::secrets(self.state, self.client.scope).map(|it| it.0);
        let here = Vec::from_iter(
            credentials.filter(|it| it.sites.iter().any(|site| site.covers(origin))),
        );
        (!here.is_empty() || logins.any(|it| it.site.covers(origin)))
            && !(self.client.is_own && here.iter().any(|it| it.is_private))
    }

    fn credentials(
        &self,
        request: &HttpRequest,
        placeholders: &[String],
        actions: &[Action],
    ) -> Credentials {
        let (stack, origin) = (&self.state.scopes[self.client.scope].stack, &request.origin);
        let is_vouched = |files: &[String]| {
            actions.iter().all(|it| {
                it.grant.is_some() || stack.layers[0].vouches_for(it.key, &it.target, files)
            })
        };
        let is_local = self.addresses(&origin.host).iter().all(|it| it.is_loopback())
            && self.visit.peer.ip().is_loopback();
        let may_go = |site: &guard_policy::Site| {
            site.covers(origin) && (origin.is_secure || !site.is_secure || is_local)
        };
        let mut credentials = Credentials::default();
        for (credential, secret) in equipment::secrets(self.state, self.client.scope) {
            if placeholders.contains(&secret.placeholder)
                && credential.sites.iter().any(|it| it.covers(origin))
            {
                // The person chose how a harness reaches its model.
                let is_given = (credential.is_private || credential.sites.iter().any(may_go))
                    && stack.lets_secret(&secret.variable, origin, self.client.is_own)
                    && (!stack.layers[0].limits(origin, &credential.files)
                        || is_vouched(&credential.files));
                credentials
                    .swaps
                    .push((secret.placeholder.clone(), is_given.then(|| secret.value.clone())));
            }
        }
        // Nobody wrote this token into a policy, so by default it only reads.
        let logins =
            self.state.gateways.equipment(self.agent).into_iter().flat_map(|it| &it.logins);
        let logins =
            logins.filter(|it| may_go(&it.site) && request.path.starts_with(&it.directory));
        let login = logins.max_by_key(|it| it.directory.len());
        let login = login.filter(|_| matches!(&*request.method, "GET" | "HEAD") || is_vouched(&[]));
        Credentials { authorization: login.map(|it| it.authorization.clone()), ..credentials }
    }
}
