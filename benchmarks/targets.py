"""Times tierbench's kernels against their peers, and prints each target as met or missed, in Markdown."""

import argparse
import fnmatch
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import shape_sets
import tierbench
from ggml_library import FOLDER_VARIABLE
from judging import judge
from rows import COMPILER_ROWS, PEERS, ROWS, Rival, Row, Session
from target_tables import circumstances, detail, summary
from tierbench.host.facts import read_host
from tierbench.measure.request import Progress
from tierbench.models.shapes import NamedProblem
from tierbench.render.terminal import progress_display
from tierbench.results import Results
from tierbench_kernels.problem import Problem

_FULL_BUDGET_SECONDS = 230.0  # of measuring; preparing and verifying come on top
_LEAST_BUDGET_SECONDS = 5.0
_AVX2_SWITCHES = {
    "TIERBENCH_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_AVX2_NOTE = (
    "Held to AVX2: `native`, OpenBLAS, oneDNN (in OpenVINO and PyTorch) and PyTorch's own kernels. Not held, "
    "and still ranked: ONNX Runtime and OpenVINO's fp32 GEMM, whose MLAS has no switch; MKL on processors "
    "other than Intel's; and ggml, unless its folder has a build without AVX-512."
)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a case failed, and 2 for bad input. A missed target is no fault."""
    arguments = _parser().parse_args(argv)
    if arguments.isa:
        os.environ.update(_AVX2_SWITCHES)
    if arguments.ggml:
        os.environ[FOLDER_VARIABLE] = arguments.ggml
    sets = {"listed": shape_sets.listed(), "unlisted": shape_sets.unlisted(arguments.seed)}
    chosen = {name: shapes for name, shapes in sets.items() if arguments.shapes in (name, "both")}
    shapes = [shape for each in chosen.values() for shape in each]
    rows = [row for row in arguments.rows if _problems([row], shapes)]
    try:
        if not rows:
            raise tierbench.InputError(f"--rows: none of these has {arguments.shapes} shapes")
        full_claim = sum(_claims(ROWS, [*sets["listed"], *sets["unlisted"]]).values())
        runs = _measure(rows, shapes, full_claim, arguments)
    except tierbench.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    for name, shapes in chosen.items():
        judgements = [
            judge(row, shapes, runs[row.shapes.session.name]) for row in rows if _problems([row], shapes)
        ]
        title = "Listed shapes" if name == "listed" else f"Unlisted shapes, seed {arguments.seed}"
        if judgements:
            details = map(detail, judgements if arguments.detail else ())
            print(f"## {title}", summary(judgements), *details, sep="\n\n", end="\n\n")
    notes = circumstances(runs)
    if left_out := [peer for peer in PEERS if peer not in arguments.peers]:
        notes.append(f"Left out by --peers: {', '.join(left_out)}.")
    print("## Notes\n", *(f"- {note}" for note in notes + [_AVX2_NOTE] * bool(arguments.isa)), sep="\n")
    return int(any(record.status == "failed" for results in runs.values() for record in results.records))


def _measure(
    rows: Sequence[Row], shapes: Sequence[NamedProblem], full_claim: float, arguments: argparse.Namespace
) -> dict[str, Results]:
    """By session. By default, a part of the table gets the time that it would have in the whole."""
    claims, runs = _claims(rows, shapes), {}
    with progress_display() as show:
        for session, claim in claims.items():
            members = [row for row in rows if row.shapes.session == session]
            rivals = {
                name for row in members if isinstance(row.against, Rival) for name in row.against.backends
            }
            budget_seconds = max(_FULL_BUDGET_SECONDS * claim / full_claim, _LEAST_BUDGET_SECONDS)
            if arguments.budget is not None:
                budget_seconds = arguments.budget * claim / sum(claims.values())
            runs[session.name] = tierbench.kernels(
                problems=_problems(members, shapes),
                backends=[
                    *dict.fromkeys(row.spec for row in members),
                    *(peer for peer in arguments.peers if peer in rivals),
                ],
                threads=[1, read_host().threads] if session.all_cores else [1],
                caches=[session.cache],
                budget_seconds=budget_seconds,
                seed=arguments.seed,
                output=arguments.output and arguments.output / f"{session.name.replace(' ', '-')}.json",
                progress=partial(_show_in, session, show),
            )
    return runs


def _show_in(session: Session, show: Callable[[Progress], None], progress: Progress) -> None:
    show(progress._replace(phase=f"{session.name}: {progress.phase}"))


def _problems(rows: Sequence[Row], shapes: Sequence[NamedProblem]) -> list[Problem]:
    pairs = (pair for shape in shapes for row in rows for pair in row.problems(shape.problem))
    yardsticks = (row.yardsticks(shape.problem) for shape in shapes for row in rows)
    return list(dict.fromkeys(problem for group in (*pairs, *yardsticks) for problem in group))


def _claims(rows: Sequence[Row], shapes: Sequence[NamedProblem]) -> dict[Session, float]:
    return {
        session: session.weight
        * len(_problems([row for row in rows if row.shapes.session == session], shapes))
        for session in dict.fromkeys(row.shapes.session for row in rows)
    }


def _matching(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        matches = [fnmatch.filter(names, pattern.strip()) for pattern in text.split(",")]
        if not all(matches):
            raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(names)}")
        return [name for name in names if any(name in each for each in matches)]

    return parse


def _parser() -> argparse.ArgumentParser:
    by_key = {row.key: row for row in (*ROWS, *COMPILER_ROWS)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--rows",
        type=lambda text: [by_key[key] for key in _matching(list(by_key))(text)],
        default=ROWS,
        help=f"by default those of `native`; a comma list, where * matches anything, of: {', '.join(by_key)}",
    )
    add("--shapes", choices=("listed", "unlisted", "both"), default="both")
    add("--peers", type=_matching(PEERS), default=PEERS, help=f"a comma list of: {', '.join(PEERS)}")
    add("--detail", action="store_true", help="add a table for each row, with every shape and every peer")
    add("--isa", choices=("avx2",), help="hold every library that has a switch to this instruction set")
    add("--ggml", metavar="FOLDER", help="where libggml-cpu is; by default, in the llama-cpp-python package")
    add("--budget", type=float, metavar="SECONDS", help="the time spent measuring")
    add("--seed", type=int, default=0, help="of the operands, the order of cases and the unlisted shapes")
    add("-o", "--output", type=Path, metavar="FOLDER", help="save the results files here")
    return parser


if __name__ == "__main__":
    sys.exit(main())
