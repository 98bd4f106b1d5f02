"""DeepBench's lists through `tierbench kernels --shapes`."""

import pytest

from support import shared_file
from tierbench import cli
from tierbench.measure import session
from tierbench.models.shapes import read_shapes
from tierbench.results import read_results

DEVICE_SHAPES = {"gemm": 13, "conv": 16}


def device_set(kind, folder):
    head, *rows = shared_file(f"deepbench/{kind}.csv").read_text().splitlines()
    path = folder / f"{kind}.csv"
    path.write_text("\n".join([head, *(row for row in rows if row.startswith("inference_device,"))]))
    return path


def kernels(paths, folder):
    lists = [word for path in paths for word in ("--shapes", str(path))]
    settings = ["--backend", "native", "--precision", "fp32", "--threads", "1", "--cache", "warm"]
    status = cli.main(["kernels", *lists, *settings, "--budget", "1", "-o", str(folder / "out.json")])
    return status, read_results(folder / "out.json").records


def names(records):
    return {name for record in records for name in (record.name, *record.aliases)}


def test_the_device_sets_run_and_a_shape_too_large_for_memory_is_skipped(tmp_path, capsys):
    paths = [device_set(kind, tmp_path) for kind in DEVICE_SHAPES]
    shapes = [read_shapes(path) for path in paths]
    assert list(map(len, shapes)) == list(DEVICE_SHAPES.values())
    with paths[0].open("a") as file:
        file.write("\nhuge,500000,500000,500000,0,0")
    status, records = kernels(paths, tmp_path)
    (skipped,) = (record for record in records if record.status != "ok")
    assert (status, skipped.status, skipped.seconds) == (0, "skipped", None)
    assert skipped.name.startswith("huge")
    assert skipped.reason.startswith("too large for memory: it needs about")
    assert "too large for memory" in " ".join(capsys.readouterr().out.split())
    timed = [record for record in records if record.seconds]
    assert names(timed) == {shape.name for listed in shapes for shape in listed}


@pytest.mark.parametrize(("kind", "count"), [("gemm", 248), ("conv", 217)])
def test_with_little_memory_every_shape_is_timed_or_skipped(tmp_path, monkeypatch, kind, count):
    monkeypatch.setattr(session, "memory_budget_bytes", lambda _: 2 * 10**7)
    path = shared_file(f"deepbench/{kind}.csv")
    shapes = read_shapes(path)
    status, records = kernels([path], tmp_path)
    assert (status, len(shapes), names(records)) == (0, count, {shape.name for shape in shapes})
    assert {record.status for record in records} == {"ok", "skipped"}
    ending = "and 20 MB can be spared; free some, or try a smaller --batch"
    assert all(record.seconds or record.reason.endswith(ending) for record in records)
