"""The kinds of panel and variable that the dashboards are made of."""

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    logs,
    loki,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

METRICS = kinds.DataSourceRef(type_val="prometheus", uid="${prometheus}")
EVENTS = kinds.DataSourceRef(type_val="loki", uid="${loki}")


def data_source(kind: str) -> dashboard.DatasourceVariable:
    return dashboard.DatasourceVariable(kind).label(kind.capitalize()).type(kind)


def label_filter(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(METRICS)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def _query(expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").expr(expr)


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def number(title: str, description: str, expr: str, *, red_from: int | None = None) -> stat.Panel:
    steps = [model.Threshold(color="blue" if red_from is None else "green")]
    if red_from is not None:
        steps.append(model.Threshold(value=red_from, color="red"))
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(METRICS)
        .with_target(_query(f"{expr} or vector(0)").instant())
        .reduce_options(_last_value())
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .decimals(0)
        .span(3)
        .height(4)
    )


def ranking(title: str, label: str, series: str) -> bargauge.Panel:
    expr = f"sort_desc(topk(10, sum by ({label}) (sum_over_time({series}[$__range])) > 0))"
    return (
        bargauge.Panel()
        .title(title)
        .description("The ten largest totals in the time range.")
        .datasource(METRICS)
        .with_target(_query(expr).instant().legend_format(f"{{{{{label}}}}}"))
        .reduce_options(_last_value())
        .orientation(kinds.VizOrientation.HORIZONTAL)
        .display_mode(kinds.BarGaugeDisplayMode.BASIC)
        # Without this, a lone bar is shown with no name.
        .display_name(f"${{__field.labels.{label}}}")
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue"))
        .min(0)
        .decimals(0)
        .span(6)
        .height(8)
    )


def history(title: str, description: str, label: str, expr: str) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(METRICS)
        .with_target(_query(expr).range().legend_format(f"{{{{{label}}}}}"))
        .interval("1m")
        .draw_style(kinds.GraphDrawStyle.BARS)
        .fill_opacity(80)
        .stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
        .legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
        .min(0)
        .decimals(0)
        .span(12)
        .height(8)
    )


def _table(title: str, description: str, value: str) -> table.Panel:
    # Grafana calls the column "Value" for Prometheus and "Value #A" for Loki.
    names = {"Value": value, "Value #A": value}
    columns = {"excludeByName": {"Time": True}, "renameByName": names}
    return (
        table.Panel()
        .title(title)
        .description(description)
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=columns))
        .sort_by([common.TableSortByFieldState().display_name(value).desc(True)])
        .filterable(True)
        .height(9)
    )


def metric_table(title: str, description: str, value: str, expr: str) -> table.Panel:
    query = _query(expr).instant().format(PromQueryFormat.TABLE)
    return _table(title, description, value).datasource(METRICS).with_target(query).span(6)


def event_table(title: str, description: str, expr: str) -> table.Panel:
    query = loki.Dataquery().ref_id("A").expr(expr).query_type("instant")
    return _table(title, description, "count").datasource(EVENTS).with_target(query).span(12)


def event_log(title: str, description: str, expr: str) -> logs.Panel:
    return (
        logs.Panel()
        .title(title)
        .description(description)
        .datasource(EVENTS)
        .with_target(loki.Dataquery().ref_id("A").expr(expr).query_type("range"))
        .show_time(True)
        .enable_log_details(True)
        .sort_order(kinds.LogsSortOrder.DESCENDING)
        .span(24)
        .height(12)
    )
