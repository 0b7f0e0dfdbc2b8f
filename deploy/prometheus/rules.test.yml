# promtool test rules rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 30s
group_eval_order: [agent-guard-denials, agent-guard]

tests:
  - name: each denial is counted once
    interval: 30s
    input_series:
      - {series: 'up{instance="a"}', values: 1x9}
      - {series: 'agent_guard_denials_total{instance="a", agent="brief"}', values: _ 7 stale}
      - {series: 'agent_guard_denials_total{instance="a", agent="reset"}', values: 5 9 2 3x6}
      - {series: 'agent_guard_denials_total{instance="a", agent="again"}', values: 4 stale _ _ 6x5}
      - {series: 'up{instance="b"}', values: 1 1 0 0 1x5}
      - {series: 'agent_guard_denials_total{instance="b", agent="outage"}', values: 50 50 stale _ 53x5}
    promql_expr_test:
      - expr: sum by (agent) (sum_over_time(agent_guard:denials:increase30s[1h]))
        eval_time: 4m
        exp_samples:
          - {labels: '{agent="brief"}', value: 7}
          - {labels: '{agent="reset"}', value: 12}
          - {labels: '{agent="again"}', value: 10}
          - {labels: '{agent="outage"}', value: 53}

  - name: a host is protected only while every agent is enforced
    interval: 1m
    input_series:
      - {series: 'agent_guard_enforcing{host="safe"}', values: 1}
      - {series: 'agent_guard_agents_by_mode{host="safe", mode="enforce"}', values: 2}
      - {series: 'agent_guard_agents_by_mode{host="safe", mode="audit"}', values: 0}
      - {series: 'agent_guard_enforcing{host="audited"}', values: 1}
      - {series: 'agent_guard_agents_by_mode{host="audited", mode="audit"}', values: 1}
      - {series: 'agent_guard_enforcing{host="bare"}', values: 1}
      - {series: 'agent_guard_agents_by_mode{host="bare", mode="audit"}', values: 0}
      - {series: 'agent_guard_unguarded_agents{host="bare", program="codex"}', values: 1}
      - {series: 'agent_guard_enforcing{host="broken"}', values: 0}
      - {series: 'agent_guard_agents_by_mode{host="broken", mode="audit"}', values: 0}
      - {series: 'up{job="agent-guard", host="gone"}', values: 0}
    promql_expr_test:
      - expr: min by (host) (agent_guard:protected)
        eval_time: 1m
        exp_samples:
          - {labels: '{host="safe"}', value: 1}
          - {labels: '{host="audited"}', value: 0}
          - {labels: '{host="bare"}', value: 0}
          - {labels: '{host="broken"}', value: 0}
          - {labels: '{host="gone"}', value: 0}

  - name: enforcement down
    interval: 1m
    input_series:
      - {series: 'agent_guard_enforcing{host="a"}', values: 1 0x9}
      - {series: 'agent_guard_enforcing{host="b"}', values: 1x10}
      - {series: 'up{job="agent-guard", host="gone"}', values: 1 0x9}
      - {series: 'up{job="agent-guard", host="restarted"}', values: 1 1 1 1 1 1 0 0 1}
      - {series: 'up{job="node", host="other"}', values: 0x10}
    alert_rule_test:
      - {alertname: AgentGuardNotEnforcing, eval_time: 1m}
      - alertname: AgentGuardNotEnforcing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, host: a}
            exp_annotations: {summary: Agents on a aren't guarded. Run agent-guard doctor there.}
      - alertname: AgentGuardDaemonDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: agent-guard, host: gone}
            exp_annotations: {summary: "No metrics from gone. Without the daemon, users can't start agents."}

  - name: services, frozen agents and shares
    interval: 1m
    input_series:
      - {series: 'agent_guard_service_up{host="a", service="resolver"}', values: 1 0x5}
      - {series: 'agent_guard_service_up{host="a", service="page"}', values: 1 1 0 1 1 1}
      - {series: 'agent_guard_service_restarts_total{host="a", service="page"}', values: 0 0 1 1 1 1}
      - {series: 'agent_guard_service_restarts_total{host="b", service="page"}', values: 0+6x5}
      - {series: 'agent_guard_frozen_agents{host="a"}', values: 0 1x5}
      - {series: 'agent_guard_frozen_agents{host="b"}', values: 0 0 0 0 1 1}
      - {series: 'agent_guard_share_exhausted{host="a", uid="1000", share="scopes"}', values: _ _ 1x3}
    alert_rule_test:
      - alertname: AgentGuardServiceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, service: resolver}
            exp_annotations: {summary: The resolver service on a is down. See the daemon's log.}
          - exp_labels: {severity: warning, host: b, service: page}
            exp_annotations: {summary: The page service on b is down. See the daemon's log.}
      - alertname: AgentGuardAgentFrozen
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, host: a}
            exp_annotations: {summary: An agent on a is frozen. agent-guard status says why.}
      - {alertname: AgentGuardShareExhausted, eval_time: 1m}
      - alertname: AgentGuardShareExhausted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, uid: "1000", share: scopes}
            exp_annotations: {summary: "uid 1000 on a has used up its share: scopes."}

  - name: unguarded agents
    interval: 1m
    input_series:
      - {series: 'agent_guard_unguarded_agents{host="a", program="codex"}', values: 1x12}
      - {series: 'agent_guard_unguarded_agents{host="a", program="claude"}', values: 0x9 1 1 0}
    alert_rule_test:
      - alertname: AgentGuardUnguardedAgents
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, program: codex}
            exp_annotations: {summary: codex runs unguarded on a.}

  - name: denial spike
    interval: 1m
    input_series:
      - {series: 'agent_guard_denials_total{host="a", agent="new", verdict="deny"}', values: _x69 500x9}
      - {series: 'agent_guard_denials_total{host="a", agent="steady", verdict="deny"}', values: 0+60x80}
      - {series: 'agent_guard_denials_total{host="a", agent="quiet", verdict="deny"}', values: 0x69 20x9}
      - {series: 'agent_guard_denials_total{host="a", agent="audit", verdict="would_deny"}', values: 0x69 500x9}
    alert_rule_test:
      - alertname: AgentGuardDenialSpike
        eval_time: 72m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, agent: new}
            exp_annotations: {summary: new on a is denied far more often than usual.}
      - {alertname: AgentGuardDenialSpike, eval_time: 77m}

  - name: lost events
    interval: 1m
    input_series:
      - {series: 'agent_guard_events_lost_total{host="flood"}', values: 0 0 40x20}
      - {series: 'agent_guard_log_errors_total{host="full"}', values: 0 0 1x20}
      - {series: 'agent_guard_events_lost_total{host="long-ago"}', values: 9x22}
    alert_rule_test:
      - alertname: AgentGuardEventsLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, host: flood}
            exp_annotations: {summary: The event log of flood is incomplete. Enforcement isn't affected.}
          - exp_labels: {severity: warning, host: full}
            exp_annotations: {summary: The event log of full is incomplete. Enforcement isn't affected.}
      - {alertname: AgentGuardEventsLost, eval_time: 15m}

  - name: failed reload
    interval: 1m
    input_series:
      - {series: 'agent_guard_policy_reloads_total{host="a", result="error"}', values: 0 0 1x5}
      - {series: 'agent_guard_policy_reloads_total{host="b", result="ok"}', values: 0 0 1x5}
    alert_rule_test:
      - alertname: AgentGuardReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, result: error}
            exp_annotations: {summary: a refused a policy and kept the last good one.}

  - name: policy drift
    interval: 1m
    input_series:
      - {series: 'agent_guard_policy_set_info{host="a", ring="stable", hash="1"}', values: 1x40}
      - {series: 'agent_guard_policy_set_info{host="b", ring="stable", hash="1"}', values: 1x40}
      - {series: 'agent_guard_policy_set_info{host="c", ring="stable", hash="2"}', values: 1x40}
      - {series: 'agent_guard_policy_set_info{host="d", ring="canary", hash="2"}', values: 1x40}
    alert_rule_test:
      - {alertname: AgentGuardPolicyDrift, eval_time: 29m}
      - alertname: AgentGuardPolicyDrift
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, host: c, ring: stable, hash: "2"}
            exp_annotations: {summary: The policies on c differ from those of its ring.}
