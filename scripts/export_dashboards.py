"""Write deploy/grafana/dashboards: `python scripts/export_dashboards.py`. A test fails when the two differ."""

from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, VisibilityMode
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DashboardLinkType, DataSourceRef

FOLDER = Path(__file__).parent.parent / "deploy" / "grafana" / "dashboards"
PROMETHEUS = DataSourceRef(type_val="prometheus", uid="prometheus")
SHARE = "percentunit"
WASTED = '{outcome!="used"}'


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def figure(title: str, meaning: str, query: str, unit: str = "none") -> Any:
    """The last value in the time range, so it stays when a finished run's services exit. A rate shows its mean."""
    reduced = common.ReduceDataOptions().calcs(["mean" if "$__rate_interval" in query else "lastNotNull"])
    panel = stat.Panel().reduce_options(reduced).color_mode(BigValueColorMode.NONE).span(4).height(4)
    return _asking(panel, title, meaning, {title: query}, unit)


def curves(title: str, meaning: str, queries: dict[str, str], unit: str = "none") -> Any:
    panel = timeseries.Panel().legend(common.VizLegendOptions().show_legend(True)).show_points(VisibilityMode.NEVER)
    return _asking(panel.line_width(2).fill_opacity(8).span(8).height(8), title, meaning, queries, unit)


def _asking(panel: Any, title: str, meaning: str, queries: dict[str, str], unit: str) -> Any:
    for name, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(name).expr(query).legend_format(legend).range())
    return panel.title(title).description(meaning).unit(unit).datasource(PROMETHEUS)


def learning() -> list[Any]:
    by_source = "By data source, over the last five versions."
    return [
        figure("Version", "The number of updates so far.", "stream_rl_learner_version"),
        figure("Reward", "The last batch's mean.", "stream_rl_reward"),
        figure("Held-out pass@1", "The last validation's score.", "stream_rl_validation_pass_ratio", SHARE),
        figure(
            "Tasks with signal",
            "The share of all tasks so far that gave a gradient.",
            'sum(stream_rl_groups_total{outcome="trained"}) / sum(stream_rl_groups_total)',
            SHARE,
        ),
        figure("Entropy", "Nats a token. Near 0, a group's episodes are all alike.", "stream_rl_entropy_nats"),
        figure("Alerts firing", "Prometheus lists them.", 'count(ALERTS{alertstate="firing"}) or vector(0)'),
        curves(
            "Reward",
            "Each batch's mean, and each data source's over the last five versions.",
            {"batch": "stream_rl_reward", "{{source}}": "stream_rl_window_reward"},
        ),
        curves(
            "Pass rate",
            "The share of episodes that were correct.",
            {
                "batch": "stream_rl_pass_ratio",
                "held-out": "stream_rl_validation_pass_ratio",
                "{{source}}": "stream_rl_window_pass_ratio",
            },
            SHARE,
        ),
        curves("Reward of each source", "The configured sources.", {"{{source}}": "stream_rl_source_reward"}),
        curves(
            "Reward of each role",
            "The roles that programs name.",
            {"{{role}}": "stream_rl_role_reward", "{{role}}, held out": "stream_rl_role_validation_reward"},
        ),
        curves(
            "Held-out pass@1 of each source",
            "The configured sources.",
            {"{{source}}": "stream_rl_source_validation_pass_ratio"},
            SHARE,
        ),
        curves("Tasks by how often they are solved", "Only `sometimes` teaches.", {"{{solved}}": "stream_rl_tasks"}),
        curves("Outcomes", "Tasks so far, by what became of them.", {"{{outcome}}": "stream_rl_groups_total"}),
        curves(
            "End reasons", "Episodes so far, by why they ended.", {"{{end_reason}}": "stream_rl_episodes_total > 0"}
        ),
        curves("Tool errors a step", by_source, {"{{source}}": "stream_rl_window_tool_errors_per_step"}),
        curves("Sampled tokens an episode", by_source, {"{{source}}": "stream_rl_window_length_tokens"}),
        curves("Entropy", "Nats a token.", {"entropy": "stream_rl_entropy_nats"}),
        curves("Loss", "The mean over trained tokens.", {"loss": "stream_rl_loss"}),
        curves("Gradient norm", "Before clipping.", {"norm": "stream_rl_grad_norm"}),
        curves(
            "Importance weights",
            "The mean should stay near 1, and few should be at their cap.",
            {"mean": "stream_rl_importance_weight", "share truncated": "stream_rl_importance_weight_truncated_ratio"},
        ),
        curves(
            "Sampler/learner gap",
            "Between their log-probabilities, in nats a token. At staleness 0 it should be near 0.",
            {"gap": "stream_rl_logprob_gap_nats"},
        ),
    ]


def pipeline() -> list[Any]:
    learner_idle = rate('stream_rl_idle_seconds_total{job="learner"}')
    worker_idle = rate('stream_rl_idle_seconds_total{job="worker"}')
    sampled = f"sum({rate('stream_rl_sampled_tokens_total')})"
    return [
        figure("Workers", "Those that take tasks.", "stream_rl_workers"),
        figure("Tasks waiting", "In the inbox.", 'stream_rl_lag_records{topic="tasks"}'),
        figure("Sampled tokens a second", "By all workers, over the time range.", sampled),
        figure("Learner idle", "Over the time range. If only it is idle, add workers.", learner_idle, SHARE),
        figure(
            "Workers idle",
            "Over the time range. If only they are, the learner is slower.",
            f"avg({worker_idle})",
            SHARE,
        ),
        figure("Dead letters", "`stream-rl inspect --dead-letters` lists them.", "stream_rl_dead_letters_total"),
        curves(
            "Idle time",
            "The side that is never idle holds the run back. If both are, it lacks tasks.",
            {"learner": learner_idle, "worker {{instance}}": worker_idle},
            SHARE,
        ),
        curves(
            "Tokens a second",
            "Only the tokens of groups with signal are trained.",
            {"sampled": sampled, "trained": rate("stream_rl_trained_tokens_total")},
        ),
        curves(
            "Lag",
            "Tasks not admitted, groups not sampled, and steps that the monitor has not tallied.",
            {"{{topic}}": "stream_rl_lag_records"},
        ),
        curves(
            "Groups in flight",
            "A group is open from its admission to its update.",
            {"open": "stream_rl_open_groups", "worker {{instance}}": "stream_rl_running_groups"},
        ),
        curves(
            "Versions",
            "Workers should follow the learner closely.",
            {"learner": "stream_rl_learner_version", "worker {{instance}}": "stream_rl_worker_version"},
        ),
        curves(
            "Staleness", "In versions, of a batch's oldest token.", {"oldest token": "stream_rl_staleness_versions"}
        ),
        curves(
            "Weight transfer",
            "The mean time to fetch, load and probe a version, over 10 minutes.",
            {
                "{{instance}}": "rate(stream_rl_weight_transfer_seconds_sum[10m])"
                " / rate(stream_rl_weight_transfer_seconds_count[10m])"
            },
            "s",
        ),
        curves(
            "Errors",
            "So far. A worker's counts start again with it.",
            {
                "dead letters": "stream_rl_dead_letters_total",
                "failed tasks": 'stream_rl_groups_total{outcome="failed"}',
                "failed weight loads": "sum(stream_rl_weight_failures_total)",
            },
        ),
        curves(
            "Steps a second",
            "By all workers.",
            {
                "steps": f"sum({rate('stream_rl_steps_total')})",
                "tool errors": f"sum({rate('stream_rl_tool_errors_total')})",
            },
        ),
        curves("Services that answer", "Scrapes that worked.", {"{{job}}": "sum by (job) (up)"}),
        curves("CPU", "In cores.", {"{{job}} {{instance}}": rate("process_cpu_seconds_total")}),
        curves("Memory", "Resident.", {"{{job}} {{instance}}": "process_resident_memory_bytes"}, "bytes"),
    ]


def serving() -> list[Any]:
    def latency(quantile: float) -> str:
        return f"histogram_quantile({quantile}, sum by (le) ({rate('stream_rl_request_seconds_bucket')}))"

    requests, rated = rate("stream_rl_requests_total"), "sum(stream_rl_rated_episodes_total)"
    served = "sum(stream_rl_served_episodes_total)"
    final, pending = "stream_rl_feedback_total", "stream_rl_pending_feedback"
    return [
        figure("Served version", "The oldest that a gateway serves.", "min(stream_rl_served_version)"),
        figure("Requests a second", "To all gateways, over the time range.", f"sum({requests})"),
        figure("Median latency", "From a chat request to its last byte.", latency(0.5), "s"),
        figure("Rated", "Of all live episodes so far.", f"{rated} / {served}", SHARE),
        figure("Held-out pass@1", "The last validation's score.", "stream_rl_validation_pass_ratio", SHARE),
        figure("Rollbacks", "By the gate, the canary or by hand.", "stream_rl_rollbacks_total"),
        curves(
            "Requests a second",
            "By route and status.",
            {"{{route}} {{status}}": f"sum by (route, status) ({requests})"},
        ),
        curves("Latency", "From a chat request to its last byte.", {"median": latency(0.5), "99%": latency(0.99)}, "s"),
        curves("Queue", "Past `serve.max_queue`, calls get a 429.", {"{{instance}}": "stream_rl_queued_replies"}),
        curves(
            "Versions",
            "Gateways follow the promoted version, which follows the learner while its versions pass their checks.",
            {
                "learner": "stream_rl_learner_version",
                "promoted": "stream_rl_promoted_version",
                "gateway {{instance}}": "stream_rl_served_version",
                "candidate of {{instance}}": "stream_rl_candidate_version >= 0",
            },
        ),
        curves(
            "Verdicts",
            "The version of the last verdict. `stream-rl status` gives its reason.",
            {"{{result}} by {{by}}": "stream_rl_verdict_version", "candidate": "stream_rl_canary_version"},
        ),
        curves(
            "The canary's feedback",
            "Each version's, with its interval. A difference of 10% is as much as ten points of success.",
            {"{{of}} {{bound}}": 'stream_rl_canary_feedback{of!="difference"}'},
            SHARE,
        ),
        curves(
            "The candidate less the served version",
            "It is withdrawn once `high` is below 0. To be promoted, `low` must be above minus `serve.max_drop`.",
            {"{{bound}}": 'stream_rl_canary_feedback{of="difference"}'},
            SHARE,
        ),
        curves(
            "The canary's rated episodes",
            "How many it has, and how many more a verdict is likely to take.",
            {"rated": "stream_rl_canary_rated_episodes", "needed": "stream_rl_canary_needed_episodes"},
        ),
        curves(
            "Live episodes",
            "So far, by what became of them. One counts again when later feedback has an update take it again.",
            {"{{outcome}}": "stream_rl_live_episodes_total", "rated": rated, "all": served},
        ),
        curves(
            "Feedback",
            "So far, by what became of it. If most of it is not `used`, `stream-rl status` says why and what to do.",
            {"{{outcome}}": f"sum by (outcome) ({final} or {pending})"},
        ),
        curves(
            "Feedback that taught nothing",
            "Pieces a second, by reason. docs/monitoring.md explains each, and `stream-rl status` gives its remedy.",
            {"{{reason}}": f"sum by (reason) ({rate(final + WASTED)})"},
        ),
        curves(
            "Feedback that waits",
            "`waiting` includes a window's worth. `overdue` grows if the learner is behind. `unmatched` has no target.",
            {"{{outcome}}": pending, "overdue": "stream_rl_overdue_feedback"},
        ),
        curves(
            "Spool",
            "What gateways hold on disk until the broker takes it.",
            {"{{instance}}": "stream_rl_spool_bytes", "limit of {{instance}}": "stream_rl_spool_limit_bytes"},
            "bytes",
        ),
        curves("Records in the spool", "Replies and feedback.", {"{{instance}}": "stream_rl_spool_records"}),
        curves(
            "Replies not logged",
            "So far. Neither the broker nor the spool took them, so their feedback stays unmatched.",
            {"{{instance}}": "stream_rl_unlogged_replies_total"},
        ),
    ]


def render() -> dict[str, str]:
    files = {}
    for name, panels in {"learning": learning(), "pipeline": pipeline(), "serving": serving()}.items():
        others = dashboard.DashboardLink("stream-rl").type(DashboardLinkType.DASHBOARDS).tags(["stream-rl"])
        board = dashboard.Dashboard(f"stream-rl: {name}").uid(f"stream-rl-{name}").tags(["stream-rl"]).readonly()
        board.time("now-30m", "now").refresh("10s").tooltip(DashboardCursorSync.CROSSHAIR).link(others.keep_time(True))
        for number, panel in enumerate(panels, 1):
            board.with_panel(panel.id(number))
        files[f"{name}.json"] = JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"
    return files


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
