groups:
  - name: agent-guard-denials
    # Must equal the offsets below, so that each denial is counted once.
    interval: 30s
    rules:
      # increase() would miss the first value of a series, which for a short-lived agent is the only
      # one. A series that is new, or was reset, counts in full; one that comes back after failed
      # scrapes counts from its last value.
      - record: agent_guard:denials:increase30s
        expr: |
          (
            agent_guard_denials_total - (
              agent_guard_denials_total offset 30s
              or (
                last_over_time(agent_guard_denials_total[1d] offset 30s)
                unless on (job, instance) up offset 30s == 1
              )
            )
          ) >= 0
          or agent_guard_denials_total

      - record: agent_guard:recorded:increase30s
        expr: |
          (
            agent_guard_recorded_total - (
              agent_guard_recorded_total offset 30s
              or (
                last_over_time(agent_guard_recorded_total[1d] offset 30s)
                unless on (job, instance) up offset 30s == 1
              )
            )
          ) >= 0
          or agent_guard_recorded_total

  - name: agent-guard
    rules:
      # 1 if the guard enforces, and no agent is audited, overridden or unguarded.
      - record: agent_guard:protected
        expr: |
          min by (job, host) (agent_guard_enforcing) * (
            sum by (job, host) (agent_guard_agents_by_mode{mode!="enforce"} or agent_guard_unguarded_agents) == bool 0
          )
          or 0 * max by (job, host) (up{job="agent-guard"})

      - alert: AgentGuardNotEnforcing
        expr: agent_guard_enforcing == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Agents on {{ $labels.host }} aren't guarded. Run agent-guard doctor there."

      - alert: AgentGuardDaemonDown
        expr: up{job="agent-guard"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No metrics from {{ $labels.host }}. Without the daemon, users can't start agents."

      - alert: AgentGuardUnguardedAgents
        expr: agent_guard_unguarded_agents > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.program }} runs unguarded on {{ $labels.host }}."

      # Over 100 in five minutes, and over five times the average of the hour before.
      - alert: AgentGuardDenialSpike
        expr: |
          sum by (host, agent) (sum_over_time(agent_guard:denials:increase30s{verdict="deny"}[5m])) > 100
          unless
          sum by (host, agent) (sum_over_time(agent_guard:denials:increase30s{verdict="deny"}[5m]))
          <= 5 / 12 * sum by (host, agent) (
            sum_over_time(agent_guard:denials:increase30s{verdict="deny"}[1h] offset 5m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} on {{ $labels.host }} is denied far more often than usual."

      - alert: AgentGuardEventsLost
        expr: |
          increase(agent_guard_events_lost_total[10m]) > 0
          or increase(agent_guard_log_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The event log of {{ $labels.host }} is incomplete. Enforcement isn't affected."

      - alert: AgentGuardReloadFailed
        expr: increase(agent_guard_policy_reloads_total{result="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} refused a policy and kept the last good one."

      # Down for two minutes, or dying again and again.
      - alert: AgentGuardServiceDown
        expr: agent_guard_service_up == 0 or increase(agent_guard_service_restarts_total[10m]) > 3
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.service }} service on {{ $labels.host }} is down. See the daemon's log."

      - alert: AgentGuardAgentFrozen
        expr: agent_guard_frozen_agents > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "An agent on {{ $labels.host }} is frozen. agent-guard status says why."

      - alert: AgentGuardShareExhausted
        expr: agent_guard_share_exhausted == 1
        labels: {severity: warning}
        annotations:
          summary: "uid {{ $labels.uid }} on {{ $labels.host }} has used up its share: {{ $labels.share }}."

      # Hosts that don't have the policies of more than half of their ring.
      - alert: AgentGuardPolicyDrift
        expr: |
          agent_guard_policy_set_info
          unless on (job, ring, hash) (
            count by (job, ring, hash) (agent_guard_policy_set_info)
            > on (job, ring) group_left ()
            count by (job, ring) (agent_guard_policy_set_info) / 2
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The policies on {{ $labels.host }} differ from those of its ring."
