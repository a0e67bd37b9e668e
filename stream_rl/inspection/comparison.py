"""One HTML page that lays several runs' curves over each other. Runs that differ only in their seed are one setting."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from stream_rl.inspection.charts import Bundle, Chart, Line, Point, overlay
from stream_rl.inspection.compared_runs import ComparedRun, Key, may_be_shown
from stream_rl.inspection.curves import Curve, Row, curves_of
from stream_rl.inspection.report import fill

_COLOURS_OF_THE_STYLE = 3
_GOLDEN_ANGLE = 137.5
_NOT_NEWS_IF_ZERO = "Outcomes: ", "Feedback: "


class Setting(NamedTuple):
    runs: list[ComparedRun]
    colour: str

    @property
    def name(self) -> str:
        names = [run.name for run in self.runs]
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


class Cell(NamedTuple):
    text: str
    is_value: bool


def render_comparison(runs: Sequence[ComparedRun]) -> str:
    alike = defaultdict[str, list[ComparedRun]](list)
    for run in runs:
        alike[json.dumps(sorted(run.keys.items()), sort_keys=True)].append(run)
    settings = [Setting(own, _colour(index)) for index, own in enumerate(alike.values())]
    last = max((row["update"] for run in runs for row in run.updates + run.scores), default=0)
    return fill(
        "comparison.html",
        title=f"{len(runs)} runs compared" if len(runs) > 1 else runs[0].name,
        settings=settings,
        differences=dict(_differences([setting.runs[0] for setting in settings])),
        results=_results,
        charts=list(_charts(settings, last)),
    )


def _colour(index: int) -> str:
    further = index - _COLOURS_OF_THE_STYLE
    return f"var(--line{index})" if further < 0 else f"oklch(0.64 0.15 {(150 + further * _GOLDEN_ANGLE) % 360:.0f})"


def _differences(runs: list[ComparedRun]) -> Iterator[tuple[str, list[Cell]]]:
    """Values that may be secret are numbered, which still shows which of them are equal."""

    def cell(key: Key, run: ComparedRun, hidden: list[object]) -> Cell:
        if key not in run.keys:
            return Cell("not set", False)
        if may_be_shown(key, value := run.keys[key]):
            return Cell(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), True)
        hidden += [value] * (value not in hidden)
        return Cell(f"hidden value {hidden.index(value) + 1}", False)

    for key in dict.fromkeys(key for run in runs for key in run.keys):
        if len({json.dumps([run.keys[key]] if key in run.keys else [], sort_keys=True) for run in runs}) > 1:
            hidden = list[object]()
            yield ".".join(key), [cell(key, run, hidden) for run in runs]


def _results(runs: Sequence[ComparedRun]) -> list[str]:
    """The last figures of one run, or their mean and range over several."""

    def last(rows: list[list[Row]], name: str, form: str) -> str:
        own = ([row[name] for row in of_run if row.get(name) is not None] for of_run in rows)
        if not (values := [series[-1] for series in own if series]):
            return ""
        low, mean, high = (format(value, form) for value in (min(values), fmean(values), max(values)))
        return mean if low == high else f"{mean} ({low} to {high})"

    updates, scores = [run.updates for run in runs], [run.scores for run in runs]
    fewest, most = min(map(len, updates)), max(map(len, updates))
    count = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    return [count, last(scores, "pass_at_1", ".0%"), last(scores, "reward", ".3g"), last(updates, "reward", ".3g")]


def _charts(settings: list[Setting], last: int) -> Iterator[Chart]:
    """A colour stands for a setting here, so each line of a run's own report gets a chart."""
    lines = [[_lines_of(run) for run in setting.runs] for setting in settings]
    places = {key: place for runs in lines for own in runs for place, key in enumerate(own)}
    for key in sorted(places, key=places.__getitem__):
        bundles = [
            Bundle(one.colour, [own.get(key, []) for own in runs]) for one, runs in zip(settings, lines, strict=True)
        ]
        is_all_zero = not any(y for bundle in bundles for run in bundle.runs for _, y in run)
        if not (is_all_zero and key[0].startswith(_NOT_NEWS_IF_ZERO)) and (drawn := overlay(*key, bundles, last)):
            yield drawn


def _lines_of(run: ComparedRun) -> dict[tuple[str, str], Sequence[Point]]:
    """By their chart's title and note."""
    passes = Line("held-out", [(row["update"], 100 * row["pass_at_1"]) for row in run.scores])
    return {
        (f"{title}: {line.name}" if line.name else title, note): line.points
        for title, note, lines in [
            Curve("Pass@1", "in percent, by update", [passes]),
            *curves_of(run.updates, run.scores, []),
        ]
        for line in lines
    }
