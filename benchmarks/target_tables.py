"""Judgements and their circumstances as Markdown."""

from collections import Counter
from collections.abc import Mapping, Sequence

from judging import Judgement, Score
from rows import Rival, Row
from tables import table
from tierbench.results import Record, Results


def summary(judgements: Sequence[Judgement]) -> str:
    head = ("problem", "against", "mean", "worst shape", "target", "verdict", "of the roof")
    gaps = [f"- Unmeasured in {each.row.title}: {each.gaps[0]}" for each in judgements if each.gaps]
    return "\n".join([table(head, map(_summary_cells, judgements)), *(["", *gaps] if gaps else [])])


def _summary_cells(judgement: Judgement) -> list[str]:
    row = judgement.row
    against = row.against.title if isinstance(row.against, Rival) else row.against
    target = _figure(row, judgement.least)
    if row.least_for_any_shape:
        target += f", each {_figure(row, row.least_for_any_shape)}"
    if row.most_bits_per_weight:
        target += f", {row.most_bits_per_weight} bits"
    if judgement.gaps:
        return [row.title, against, "", "", target, "unmeasured", ""]

    mean, worst = _figure(row, judgement.ratio), judgement.worst
    if row.against == "the DRAM roof":
        mean += f" at {judgement.bits_per_weight:.2f} bits a weight"
    share = f"{judgement.roof_share:.0%}" + (" of DRAM" if row.shapes.session.cache == "cold" else "")
    worst_shape = f"{_figure(row, worst.ratio)} {worst.name}" if len(judgement.scores) > 1 else ""
    return [row.title, against, mean, worst_shape, target, _verdict(judgement.met), share]


def detail(judgement: Judgement) -> str:
    def cells(score: Score) -> list[str]:
        subject = score.subject
        figures = (f"{subject.gops:.0f}", f"{score.roof_share:.0%}", _figure(judgement.row, score.ratio))
        peers = (f"{peer.backend} {peer.variant} {_time(peer)}" for peer in score.peers)
        return [score.name, f"{subject.variant} {_time(subject)}", *figures, "; ".join(peers)]

    head = ("shape", judgement.row.backend, "GOP/s", "of the roof", "ratio", "peers, fastest first")
    gaps = "".join(f"\n\nUnmeasured: {gap}" for gap in judgement.gaps)
    title = f"### {judgement.row.title} (`{judgement.row.key}`)"
    return f"{title}\n\n{table(head, map(cells, judgement.scores))}{gaps}"


def circumstances(runs: Mapping[str, Results]) -> list[str]:
    """What a reader needs to know beside the figures, a sentence each."""
    backends = {entry.spec: entry for results in runs.values() for entry in results.backends}
    records = [record for results in runs.values() for record in results.records]
    versions = {name: version for entry in backends.values() for name, version in entry.versions.items()}
    isa = next((roof.isa for results in runs.values() for roof in results.roofs), None)
    host = next(iter(runs.values())).host
    assert host
    lines = [
        f"Measured on {host.cpu}, {host.threads} cores, with the roofs of {isa}.",
        "Means are geometric. Shares of a roof count operations executed, or for cold weights, bytes stored.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in versions.items()) + ".",
        "Rounds: " + ", ".join(f"{results.rounds} for {name}" for name, results in runs.items()) + ".",
    ]
    lines += [
        f"`{spec}` did not run: {entry.reason}." for spec, entry in backends.items() if not entry.available
    ]
    wrong = Counter(
        (record.status, record.backend, record.precision, record.algorithm or "")
        for record in records
        if record.status in ("inexact", "failed")
    )
    for (status, *path), count in wrong.items():
        lines.append(f"Never ranked: {count} {status} cases of `{' '.join(path).strip()}`.")
    return lines + list(dict.fromkeys(warning for results in runs.values() for warning in results.warnings))


def _figure(row: Row, value: float) -> str:
    return f"{value:.2f}x" if isinstance(row.against, Rival) else f"{value:.0%}"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _time(record: Record) -> str:
    return f"{1e6 * (record.seconds or 0):.0f} us" + (" (inexact)" if record.status == "inexact" else "")
