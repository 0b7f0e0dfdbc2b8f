"""Writes the dashboards, with Grafana's own SDK, into the directory given."""

import sys
from collections.abc import Sequence
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard, DashboardLink
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardLinkType, Panel

from panels import (
    data_source,
    event_log,
    event_table,
    history,
    label_filter,
    metric_table,
    number,
    ranking,
)

HOSTS = 'job="agent-guard", host=~"$host"'
# Recorded by ../prometheus/rules.yml.
DENIALS = "agent_guard:denials:increase30s"
RECORDED = "agent_guard:recorded:increase30s"
# Quoted, so that an agent's newlines and escape codes stay text.
AS_LINE = (
    ' | line_format `{{.verdict}} {{.op}} {{printf "%q" .target}}'
    ' {{.host}} {{.agent}} {{printf "%q" .subagent}}`'
)


def board(title: str, panels: Sequence[Builder[Panel]]) -> Dashboard:
    others = DashboardLink("Dashboards").type(DashboardLinkType.DASHBOARDS).tags(["agent-guard"])
    # The SDK's default hides the link in a menu.
    others.build().placement = None  # type: ignore[assignment]
    result = (
        Dashboard(f"agent-guard: {title}")
        .tags(["agent-guard"])
        .time("now-6h", "now")
        .refresh("1m")
        .link(others.include_vars(True).keep_time(True))
        .with_variable(data_source("prometheus"))
        .with_variable(label_filter("host", 'up{job="agent-guard"}'))
    )
    for panel_id, panel in enumerate(panels, start=1):
        panel.build().id_val = panel_id
        result.with_panel(panel)
    return result


def fleet() -> Dashboard:
    def metric(name: str) -> str:
        return f"agent_guard_{name}{{{HOSTS}}}"

    failed_reloads = f'agent_guard_policy_reloads_total{{{HOSTS}, result="error"}}'
    panels: list[Builder[Panel]] = [
        number("Enforcing", "Hosts that enforce.", f"sum({metric('enforcing')})"),
        number(
            "Not enforcing",
            "Hosts that report no enforcement, or don't answer.",
            f"count({metric('enforcing')} == 0 or up{{{HOSTS}}} == 0)",
            red_from=1,
        ),
        number("Guarded agents", "Agents running now.", f"sum({metric('agents')})"),
        number(
            "Unguarded agents",
            "Known agent programs running outside the guard now.",
            f"sum({metric('unguarded_agents')})",
            red_from=1,
        ),
        number("Approvals", "Requests awaiting a person.", f"sum({metric('approvals_pending')})"),
        number(
            "Policy sets",
            "Different sets of policies in force. Expect one for each ring.",
            f"count(count by (hash) ({metric('policy_set_info')}))",
        ),
        number(
            "Failed reloads",
            "Reloads refused in the time range.",
            f"sum(increase({failed_reloads}[$__range]))",
            red_from=1,
        ),
        number(
            "Lost events",
            "Denials in the time range that were counted but not logged.",
            f"sum(increase({metric('events_lost_total')}[$__range]))",
            red_from=1,
        ),
        metric_table(
            "Protected hosts",
            "1: the guard enforces, and no agent is audited, overridden or unguarded now.",
            "protected",
            f"min by (host) (agent_guard:protected{{{HOSTS}}})",
        ).span(12),
        metric_table(
            "Agents by mode",
            "In audit and override, an agent's own policy blocks nothing.",
            "agents",
            f"sum by (host, mode) ({metric('agents_by_mode')}) > 0",
        ).span(12),
        history(
            "Denials by verdict",
            "would_deny is what enforcing an audited policy would block.",
            "verdict",
            f"sum by (verdict) (sum_over_time({DENIALS}{{{HOSTS}}}[$__interval]))",
        ),
        history(
            "Guarded agents by host",
            "Agents running at each moment.",
            "host",
            f"sum by (host) ({metric('agents')})",
        ),
        metric_table(
            "Hosts",
            "1: enforcing. 0: not enforcing, or no answer.",
            "enforcing",
            f"min by (host) ({metric('enforcing')} or up{{{HOSTS}}})",
        ),
        metric_table(
            "Unguarded agents by host",
            "Where a shim or a drop-in is missing.",
            "agents",
            f"sum by (host, program) ({metric('unguarded_agents')}) > 0",
        ),
        metric_table(
            "Policy hashes",
            "Hosts with the rarest set of policies have drifted.",
            "hosts with this set",
            f"max by (host, hash) ({metric('policy_set_info')})"
            f" * on (hash) group_left () count by (hash) ({metric('policy_set_info')})",
        ),
        metric_table(
            "Versions",
            "Versions of the daemon.",
            "hosts",
            f"count by (version) ({metric('build_info')})",
        ),
    ]
    return board("fleet", panels)


def lines(labels: str) -> str:
    fields = 'agent, subagent, op, target, exe, count, rule="rule.pattern"'
    return f'{{{labels}}} | json {fields} | agent=~"$agent"'


def top(labels: str, selected: str) -> str:
    # Equal events are folded into one line, so lines can't be counted.
    total = f'sum_over_time({selected} | unwrap count | __error__="" [$__range])'
    return f"topk(50, sum by ({labels}) ({total}))"


def blocked() -> Dashboard:
    denials = f'{DENIALS}{{{HOSTS}, agent=~"$agent", verdict=~"$verdict"}}'
    events = lines(f'{HOSTS}, verdict=~"$verdict"')
    panels: list[Builder[Panel]] = [
        ranking("By host", "host", denials),
        ranking("By agent", "agent", denials),
        ranking("By operation", "op", denials),
        ranking("By role", "role", denials),
        history(
            "Operations over time",
            "Counted in the kernel, so exact even when events are lost.",
            "op",
            f"sum by (op) (sum_over_time({denials}[$__interval]))",
        ),
        history(
            "Policies over time",
            "A step after a rollout points at the policy.",
            "policy",
            f"sum by (policy) (sum_over_time({denials}[$__interval]))",
        ),
        event_table(
            "Subagents",
            "From the event log. A subagent's id is a label given by its harness.",
            top("host, agent, subagent, op", f'{events} | subagent!=""'),
        ),
        event_table(
            "Targets",
            "From the event log. No rule means a default or the floor.",
            top("op, target, rule", events),
        ),
        event_log("Events", "Open a line for the program and the rule.", events + AS_LINE),
    ]
    return (
        board("blocked actions", panels)
        .with_variable(label_filter("agent", f"{DENIALS}{{{HOSTS}}}"))
        .with_variable(label_filter("verdict", f"{DENIALS}{{{HOSTS}}}"))
        .with_variable(data_source("loki"))
    )


def activity() -> Dashboard:
    allowed = f'{RECORDED}{{{HOSTS}, agent=~"$agent"}}'
    denied = f'{DENIALS}{{{HOSTS}, agent=~"$agent", verdict!="would_deny"}}'
    records = lines('job="agent-guard-activity", host=~"$host"')
    events = lines(f'{HOSTS}, verdict!="would_deny"')
    panels: list[Builder[Panel]] = [
        ranking("Allowed by agent", "agent", allowed),
        ranking("Allowed by role", "role", allowed),
        ranking("Blocked by agent", "agent", denied),
        ranking("Blocked by role", "role", denied),
        history(
            "Allowed",
            "Only what a policy's [record], or a checkpoint, asks for.",
            "op",
            f"sum by (op) (sum_over_time({allowed}[$__interval]))",
        ),
        history(
            "Blocked",
            "Denied, or held for an answer.",
            "op",
            f"sum by (op) (sum_over_time({denied}[$__interval]))",
        ),
        event_table("Allowed targets", "From the activity log.", top("op, target", records)),
        event_table("Blocked targets", "From the event log.", top("op, target", events)),
        event_log(
            "Timeline",
            "Allowed and blocked actions, in the order in which they happened.",
            lines('job=~"agent-guard(-activity)?", host=~"$host"') + AS_LINE,
        ),
        number(
            "Lost records",
            "Allowed actions in the time range that were not logged.",
            f"sum(increase(agent_guard_records_lost_total{{{HOSTS}}}[$__range]))",
            red_from=1,
        ),
    ]
    agents = '{__name__=~"agent_guard:(denials|recorded):increase30s", ' + HOSTS + "}"
    return (
        board("allowed and blocked", panels)
        .with_variable(label_filter("agent", agents))
        .with_variable(data_source("loki"))
    )


def main() -> None:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    dashboards = {"fleet": fleet(), "blocked": blocked(), "activity": activity()}
    for name, dashboard in dashboards.items():
        text = encoder.encode(dashboard.uid(f"agent-guard-{name}").build())
        Path(sys.argv[1], f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
