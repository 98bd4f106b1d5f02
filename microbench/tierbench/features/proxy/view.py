"""Shows a proxy (how to use it, how well it matches and what it reveals) and its validation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from tierbench.features.proxy import document
from tierbench.features.proxy.document import Amount, Bar, Match, Missing, Proxy, Standing, Trial, Validation
from tierbench.render import canvas
from tierbench.render.sections import Card, Plot, Sections, Table, Text, Title
from tierbench.render.text import UNKNOWN, count, duration, figure, percent, sentence, size
from tierbench.wording import plural

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PRIVACY_NOTE = "Unlike the proxy, this names the workload's models and gives their times. Keep it private."
_INTERVAL = f"{document.CONFIDENCE:.0%} interval"
_MAX_SWAPS = 5
_WIDE_INTERVAL = 0.1  # an error with a wider interval is reported as uncertain


def proxy_view(proxy: Proxy, page: bool) -> Sections:
    scale = f"{proxy.scale:,.4f}".rstrip("0").rstrip(".") if proxy.scale >= 1 else f"{proxy.scale:.5g}"
    workload = f"the workload: each model's time x its weight, summed ({proxy.runs:,.12g} runs in all)"
    workload = "one run of the model" if proxy.runs == proxy.models == 1 else workload
    models = plural(proxy.models, "model")
    advice = "" if proxy.validation else " --validate measures how well its time agrees."
    yield Title(proxy.path)
    yield Text(
        f"{proxy.path} ({size(proxy.file_bytes)}) stands in for {models}. Scale: {scale}", "conclusion"
    )
    usage = f"Multiply the time of one run of it by {scale} to estimate {workload}."
    yield Text([usage, f"It does about {figure(100 * proxy.work_share)}% of the workload's work.{advice}"])
    yield Text(proxy_warnings(proxy), "warning")
    yield _match_table(proxy)

    groups = {
        "MACs on channels in": proxy.alignment,
        "weights read from": proxy.memory,
        "layers that": proxy.structure,
    }
    rows = [(lead, each) for lead, shares in groups.items() for each in shares if each.workload or each.proxy]
    note = "Weights are read from the level that their model fits, assuming caches of 1 MiB and 32 MiB."
    table = Table("Alignment, memory level and structure", [each for _, each in rows], [note])
    table.add("share of", [f"{lead} {each.name}" for lead, each in rows], "prose")
    table.add("workload", lambda each: percent(each.workload))
    table.add("proxy", lambda each: percent(each.proxy))
    yield table
    yield Text(map(sentence, proxy.notes), "note")
    yield Card("What the proxy reveals", [Text(_disclosure_lines(proxy))])
    if proxy.validation:
        yield from validation_view(proxy.validation, page)


def proxy_warnings(proxy: Proxy) -> Iterator[str]:
    yield from proxy.warnings
    for each in (each for each in proxy.missing if not each.representable):
        macs = f"{percent(each.mac_share)} of the MACs, " if each.mac_share else ""
        yield (
            f"{_operator_text(each)} cannot be represented, so the scaled time leaves out "
            f"{plural(each.layers, 'layer')} with {macs}{percent(each.byte_share)} of the bytes and about "
            f"{percent(each.work_share)} of the work"
        )
    for nodes in proxy.uncounted:
        yield (
            f"{nodes.operator}: of unknown cost, and left out of the proxy and its scale; such nodes are "
            f"{percent(nodes.layer_share)} of the layers run, and their share of the work is unknown"
        )
    misses = [proxy.total] if abs(proxy.total.macs.error or 0) > document.TOTAL_TOLERANCE else []
    misses += [match for match in proxy.clusters if abs(match.macs.error or 0) > document.CLUSTER_TOLERANCE]
    if errors := "; ".join(f"{match.name} {_error_text(match.macs)}" for match in misses):
        yield f"the MACs are off by more than 1% in total or 3% in a cluster: {errors}"


def _match_table(proxy: Proxy) -> Table[Match]:
    notes = ["MACs, bytes and layers are the workload's. The proxy's are multiplied by the scale to compare."]
    if too_small := [each for each in proxy.missing if each.representable]:
        work = percent(sum(each.work_share for each in too_small))
        notes.append(
            f"Left out as too small, with {work} of the work: {', '.join(map(_operator_text, too_small))}."
        )
    table = Table("Match by cluster", proxy.clusters, notes)
    table.add("cluster", lambda match: match.name, "prose", total=proxy.total.name)
    columns: dict[str, Callable[[Match], str]] = {
        "estimated work": lambda match: percent(match.work_share),
        "MACs": lambda match: count(match.macs.workload) if match.macs.workload else UNKNOWN,
        "MAC error": lambda match: _error_text(match.macs),
        "bytes": lambda match: size(round(match.bytes.workload)),
        "byte error": lambda match: _error_text(match.bytes),
        "layers": lambda match: _count_text(match.layers.workload),
        "proxy layers": lambda match: _count_text(match.layers.proxy),
    }
    for heading, cell in columns.items():
        table.add(heading, cell, total=cell(proxy.total))
    return table


def _disclosure_lines(proxy: Proxy) -> list[str]:
    found = proxy.disclosure
    macs = f", where they do {percent(found.shared_mac_share)} of the MACs" if found.shared_mac_share else ""
    lines = [
        f"Layer shapes: {len(found.shared_shapes)} of its {found.proxy_shapes} are also among the workload's "
        f"{found.workload_shapes}{macs}.",
        f"Weight shapes, whatever the input's size: {found.shared_weight_shapes} of its "
        f"{found.proxy_weight_shapes}.",
        f"Operators: {', '.join(found.operators)}. Precisions: {', '.join(found.precisions) or 'none'}.",
        "Aggregates: the proportions above, and typical windows, widths, image sizes and sequence lengths. "
        "With the scale, which is not in the file, also the totals.",
        "It holds none of the models' names, weights or metadata, and is made without their order of layers.",
    ]
    if proxy.statistics_path:
        lines.append(f"{proxy.statistics_path} reveals more: every layer's shape, by model. Keep it private.")
    return lines


def _operator_text(missing: Missing) -> str:
    return missing.operator + ("" if missing.precision == "fp32" else f" in {missing.precision}")


def _error_text(amount: Amount) -> str:
    if amount.error is None:
        return "extra" if amount.proxy else UNKNOWN
    return f"{amount.error:+.0%}" if abs(amount.error) >= 0.1 else _signed_percent(round(amount.error, 3) + 0)


def _signed_percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:+.1%}"


def _count_text(value: float) -> str:
    return count(value) if value >= 1e4 else f"{value:,.0f}" if value == round(value) else figure(value)


def validation_view(found: Validation, page: bool) -> Sections:
    title = f"{found.proxy} against a workload of {plural(len(found.members) + len(found.absent), 'model')}"
    ranked = sorted((x for x in found.standings if not x.reason), key=lambda x: x.workload_seconds or 0)
    yield Title(title, [*found.facts, _PRIVACY_NOTE])
    yield Text([_time_conclusion(found), _rank_conclusion(found, len(ranked))], "conclusion")
    yield Text(_validation_warnings(found), "warning")
    yield _time_table(found)
    heights = [2.5, 2.5] if found.failed else [2.5, 2.5, 0.5 + 0.3 * len(found.trials)]  # in inches
    yield Plot(title, (11.5, sum(heights) + 0.5), partial(_draw_validation, found, heights))
    yield _device_table(found, ranked)
    if not page:
        yield Text([*found.facts[:1], *found.facts[-1:]], "note")
        return
    members = Table("One run of each model", found.members, folded=True)
    members.add("model", lambda member: member.name, "name")
    members.add("weight", lambda member: f"{member.weight:g}")
    for trial in found.trials:
        members.add(trial.label, map(duration, trial.member_seconds))
    yield members
    for heading, bars in (("kind", found.by_kind), ("operations per byte", found.by_intensity)):
        shares = Table(f"Shares by {heading}", bars, folded=True)
        shares.add(heading, lambda bar: bar.name, "word")
        for amount, side in product(("MACs", "bytes"), ("workload", "proxy")):
            shares.add(f"{amount}, {side}", [f"{share:.1%}" for share in _shares(bars, side, amount)])
        yield shares


def _time_conclusion(found: Validation) -> str:
    if found.absent:
        return (
            f"Not validated, as only saved statistics describe {', '.join(found.absent)}. The proxy was "
            "timed alone, and no devices were ranked. To validate it, give every model's file."
        )
    judged = [trial for trial in found.trials if trial.error is not None]
    if not judged:
        return "Not validated, as no backend ran both the proxy and every model."
    worst = max(judged, key=lambda trial: abs(trial.error or 0))
    speedups = [trial.speedup or 0 for trial in judged]
    span = " to ".join(dict.fromkeys(f"{figure(each)}x" for each in (min(speedups), max(speedups))))
    busy = (
        " The machine was busy, so trust neither the errors nor their intervals." if found.disturbed else ""
    )
    return (
        f"The scaled time's {'worst ' * (len(judged) > 1)}error is {_signed_percent(worst.error)}, "
        f"on {worst.label}. The proxy runs {span} as fast as the workload.{busy}"
    )


def _rank_conclusion(found: Validation, devices: int) -> str:
    if devices < 2:
        return f"A ranking needs two devices, and {devices} could be predicted." if found.standings else ""
    if not found.swaps:
        return f"Proxy and workload rank the {devices} devices alike."
    pairs = plural(devices * (devices - 1) // 2, "pair")
    return (
        f"Proxy and workload rank the {devices} devices differently, in {len(found.swaps)} of {pairs}. "
        f"The widest of those is {found.swaps[0].workload_ratio - 1:.1%} apart on the workload."
    )


def _validation_warnings(found: Validation) -> list[str]:
    lines = [
        f"{trial.label} could not be compared, as {trial.reason}" for trial in found.trials if trial.reason
    ]
    lines += [f"On {trial.label}, {note}" for trial in found.trials for note in trial.notes]
    if unranked := [each for each in found.standings if each.reason]:
        names = "; ".join(each.device for each in unranked)
        subject = "The first" if unranked[1:] else "It"
        lines.append(f"Not ranked: {names}. {subject} has no time for {unranked[0].reason}")
    intervals = {trial.label: trial.error_interval or (0, 0) for trial in found.trials}
    if uncertain := [label for label, (low, high) in intervals.items() if high - low > _WIDE_INTERVAL]:
        lines.append(f"The error is uncertain on {'; '.join(uncertain)}. Stop other work, or raise --budget")
    return [f"{line.removesuffix('.')}." for line in (*lines, *found.warnings)]


def _time_table(found: Validation) -> Table[Trial]:
    bases = " and ".join(dict.fromkeys(trial.basis for trial in found.trials))
    summed = " The workload is each model's time x its weight, in the same rounds." if found.members else ""
    table = Table(f"Time ({bases})", found.trials, [f"The scale is {found.scale:.6g}.{summed}"])
    table.add("backend", lambda trial: trial.label, "prose")
    table.add("workload", lambda trial: duration(trial.workload_seconds))
    table.add("proxy x scale", lambda trial: duration(trial.scaled_seconds))
    table.add("error", lambda trial: _signed_percent(trial.error))
    table.add(_INTERVAL, lambda trial: " to ".join(map(_signed_percent, trial.error_interval or [None])))
    table.add("proxy", lambda trial: duration(trial.proxy_seconds))
    table.add("time saved", lambda trial: f"{1 - 1 / trial.speedup:.0%}" if trial.speedup else None)
    return table


def _device_table(found: Validation, ranked: Sequence[Standing]) -> Table[Standing]:
    notes = [
        f"Swapped: {each.slower} takes {each.workload_ratio:.3f}x as long as {each.faster} on the workload, "
        f"but {each.proxy_ratio:.3f}x on the proxy."
        for each in found.swaps[:_MAX_SWAPS]
    ]
    if more := len(found.swaps[_MAX_SWAPS:]):
        notes.append(f"The JSON also lists {plural(more, 'closer pair')}.")
    if incomplete := [each.device for each in ranked if each.is_partial]:
        notes.append(f"Some layers are left out on {'; '.join(incomplete)}. `tierbench predict` names them.")
    if any(each.is_bound for each in ranked):
        notes.append("A bound sees only operations and bytes, so agreeing on it is a weak test.")
    workload, scaled = [x.workload_seconds or 0 for x in ranked], [x.scaled_seconds or 0 for x in ranked]
    table = Table("Devices (predicted, not run)", ranked, notes)
    table.add("device", lambda each: each.device, "prose")
    table.add("rank", [1 + workload.index(seconds) for seconds in workload])
    table.add("rank by proxy", [1 + sorted(scaled).index(seconds) for seconds in scaled])
    table.add("workload", map(duration, workload))
    table.add("proxy x scale", map(duration, scaled))
    table.add(
        "error", lambda each: _signed_percent((each.scaled_seconds or 0) / (each.workload_seconds or 1) - 1)
    )
    table.add("basis", lambda each: f"{each.basis} bound" if each.is_bound else "estimate", "word", wide=True)
    return table


def _shares(bars: Sequence[Bar], side: str, amount: str) -> list[float]:
    return [getattr(bar, f"{side}_{amount.lower()}") for bar in bars]


def _draw_validation(found: Validation, heights: Sequence[float], drawing: Figure) -> None:
    rows = drawing.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for row, amount in zip(rows, ("MACs", "bytes"), strict=False):
        left, right = row.subplots(1, 2, sharey=True)
        _draw_shares(left, found.by_intensity, amount, "intensity")
        _draw_shares(right, found.by_kind, amount, "kind")
        left.set_xlabel("operations per byte")
        right.legend(loc="upper right")
    if not found.failed:
        _draw_errors(rows[2].add_subplot(), found.trials)


def _draw_shares(axes: Axes, bars: Sequence[Bar], amount: str, grouping: str) -> None:
    for side, width, colour in (("workload", -0.38, canvas.BLUE), ("proxy", 0.38, canvas.ORANGE)):
        axes.bar(range(len(bars)), _shares(bars, side, amount), width, align="edge", color=colour, label=side)
    names = [canvas.label(bar.name) for bar in bars]
    slanted = grouping == "kind" and len(bars) > 6
    axes.set_xticks(range(len(bars)), names, rotation=25 * slanted, ha="right" if slanted else "center")
    canvas.format_ticks(axes.yaxis, "{:.0%}".format)
    canvas.panel_title(axes, f"Share of {amount} by {grouping}")
    axes.grid(axis="y")


def _draw_errors(axes: Axes, trials: Sequence[Trial]) -> None:
    axis_limit = 0.1  # the minimum, so that a small error looks small
    for row, trial in enumerate(trials):
        if trial.error is None:
            canvas.write_beside(axes, (0, row), "not measured", color=canvas.GREY)
            continue
        low, high = trial.error_interval or (trial.error, trial.error)
        axis_limit = max(axis_limit, -low, high)
        axes.plot((low, high), (row, row), color=canvas.ORANGE, linewidth=4, alpha=0.35)
        axes.plot(trial.error, row, "o", color=canvas.ORANGE)
        canvas.write_beside(axes, (high, row), f" {_signed_percent(trial.error)}")
    axes.axvline(0, color=canvas.INK, linewidth=0.8)
    axes.set_xlim(-1.2 * axis_limit, 1.2 * axis_limit)
    canvas.name_rows(axes, [trial.label for trial in trials])
    canvas.format_ticks(axes.xaxis, lambda share: f"{100 * share:+.3g}%" if round(share, 9) else "0")
    canvas.panel_title(axes, f"Error of the scaled time, with its {_INTERVAL}")
    axes.grid(axis="x")
