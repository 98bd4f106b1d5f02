"""A validation as sentences and tables, for both the terminal and the HTML page."""

import itertools

from tierbench.features.proxy.document import CONFIDENCE, Bar, Standing, Trial, Validation
from tierbench.render.tables import Column, Table, filled
from tierbench.render.text import UNKNOWN, duration, figure
from tierbench.wording import plural

PRIVACY = "Unlike the proxy, this names the workload's models and gives their times. Keep it private."
_DISTURBED = " The machine was busy, so trust neither the errors nor their intervals."
_MOST_SWAPS = 5
_WIDE_INTERVAL = 0.1


def signed(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:+.1%}"


def title(found: Validation) -> str:
    return f"{found.proxy} against a workload of {plural(len(found.members) + len(found.absent), 'model')}"


def verdicts(found: Validation) -> list[str]:
    return [_time_verdict(found), *([_order_verdict(found)] if found.standings else [])]


def _time_verdict(found: Validation) -> str:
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
    return (
        f"The scaled time's {'worst ' * (len(judged) > 1)}error is {signed(worst.error)}, on {worst.label}. "
        f"The proxy runs {span} as fast as the workload."
    ) + _DISTURBED * found.disturbed


def _order_verdict(found: Validation) -> str:
    ranked = _ranked(found)
    if len(ranked) < 2:
        return f"A ranking needs two devices, and {len(ranked)} could be predicted."
    if not found.swaps:
        return f"Proxy and workload rank the {len(ranked)} devices alike."
    pairs = plural(len(ranked) * (len(ranked) - 1) // 2, "pair")
    return (
        f"Proxy and workload rank the {len(ranked)} devices differently, in {len(found.swaps)} of {pairs}. "
        f"The widest of those is {found.swaps[0].workload_ratio - 1:.1%} apart on the workload."
    )


def cautions(found: Validation) -> list[str]:
    lines = [f"{trial.label} gives no error, as {trial.reason}" for trial in found.trials if trial.reason]
    lines += [f"On {trial.label}, {note}" for trial in found.trials for note in trial.notes]
    if unranked := [each for each in found.standings if each.reason]:
        names = "; ".join(each.device for each in unranked)
        subject = "The first" if unranked[1:] else "It"
        lines.append(f"Not ranked: {names}. {subject} has no time for {unranked[0].reason}")
    if uncertain := [trial.label for trial in found.trials if _is_uncertain(trial)]:
        lines.append(f"The error is uncertain on {'; '.join(uncertain)}. Stop other work, or raise --budget")
    return [f"{line.removesuffix('.')}." for line in (*lines, *found.warnings)]


def _is_uncertain(trial: Trial) -> bool:
    low, high = trial.error_interval or (0, 0)
    return high - low > _WIDE_INTERVAL


def trials_table(found: Validation) -> Table:
    def cells(trial: Trial) -> list[str]:
        saved = trial.speedup and 1 - 1 / trial.speedup
        return [
            trial.label,
            duration(trial.workload_seconds),
            duration(trial.scaled_seconds),
            signed(trial.error),
            " to ".join(map(signed, trial.error_interval or [None])),
            duration(trial.proxy_seconds),
            f"{saved:.0%}" if saved else UNKNOWN,
        ]

    names = ("workload", "scaled", "error", f"{CONFIDENCE:.0%} interval", "proxy", "time saved")
    bases = " and ".join(dict.fromkeys(trial.basis for trial in found.trials))
    note = f"Scaled is the proxy's time x {found.scale:.6g}."
    note += " The workload is each model's time x its weight, in the same rounds." * bool(found.members)
    columns = [Column("backend", "prose"), *map(Column, names)]
    return filled(Table(f"Time ({bases})", columns, list(map(cells, found.trials)), [note]))


def members_table(found: Validation) -> Table | None:
    columns = [Column("model", "name"), Column("weight"), *(Column(trial.label) for trial in found.trials)]
    rows = [
        [
            member.name,
            f"{member.weight:g}",
            *(duration(trial.member_seconds[index]) for trial in found.trials),
        ]
        for index, member in enumerate(found.members)
    ]
    return Table("One run of each model", columns, rows) if rows else None


def _ranked(found: Validation) -> list[Standing]:
    return sorted(
        (each for each in found.standings if not each.reason), key=lambda s: s.workload_seconds or 0
    )


def standings_table(found: Validation) -> Table | None:
    ranked = _ranked(found)

    def rank(seconds: float | None, name: str) -> str:
        return str(1 + sum(getattr(other, name) < seconds for other in ranked))

    rows = [
        [
            each.device,
            rank(each.workload_seconds, "workload_seconds"),
            rank(each.scaled_seconds, "scaled_seconds"),
            duration(each.workload_seconds),
            duration(each.scaled_seconds),
            signed((each.scaled_seconds or 0) / (each.workload_seconds or 1) - 1),
            f"{each.basis} bound" if each.is_bound else "estimate",
        ]
        for each in ranked
    ]
    notes = [
        f"Swapped: {each.slower} takes {each.workload_ratio:.3f}x as long as {each.faster} on the workload, "
        f"but {each.proxy_ratio:.3f}x on the proxy."
        for each in itertools.islice(found.swaps, _MOST_SWAPS)
    ]
    if more := len(found.swaps[_MOST_SWAPS:]):
        notes.append(f"The JSON also lists {plural(more, 'closer pair')}.")
    if partial := [each.device for each in ranked if each.is_partial]:
        notes.append(f"Some layers are left out on {'; '.join(partial)}. `tierbench predict` names them.")
    if any(each.is_bound for each in ranked):
        notes.append("A bound sees only operations and bytes, so agreeing on it is a weak test.")
    numbers = ("rank", "by proxy", "workload", "scaled", "error")
    columns = [Column("device", "prose"), *map(Column, numbers), Column("basis", "word", wide=True)]
    return Table("Devices (predicted, not run)", columns, rows, notes) if rows else None


def shares_table(heading: str, bars: list[Bar]) -> Table:
    names = ("MACs, workload", "MACs, proxy", "bytes, workload", "bytes, proxy")
    rows = [
        [
            bar.name,
            *(f"{x:.1%}" for x in (bar.workload_macs, bar.proxy_macs, bar.workload_bytes, bar.proxy_bytes)),
        ]
        for bar in bars
    ]
    return Table(f"Shares by {heading}", [Column(heading, "word"), *map(Column, names)], rows)
