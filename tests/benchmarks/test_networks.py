"""The verdicts of benchmarks/networks.py, on invented records."""

import importlib
from pathlib import Path

import pytest

from fake_results import record


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("networks")


def timed(backend, milliseconds, **fields):
    seconds = milliseconds / 1e3
    return record(
        tier=3, model="resnet50", backend=backend, seconds=seconds, system_seconds=seconds, **fields
    )


@pytest.mark.parametrize(("fastest", "verdict"), [(131, "met"), (129, "**missed**")])
def test_resnet50_is_held_to_its_target_against_the_faster_library(networks, fastest, verdict):
    records = [timed("native", 100), timed("onnxruntime", 200), timed("openvino", fastest)]
    assert networks.row(networks.RACES[0], records, networks.PEERS["fp32"])[-2:] == ["1.3x", verdict]


def test_a_race_in_bf16_takes_the_retyped_records_and_shows_a_library_that_widened(networks):
    records = [
        timed("native", 100),
        timed("native", 10, retyped="bf16", precision="bf16"),
        timed("openvino", 30, retyped="bf16", precision="fp32"),
        timed("torch", 20, retyped="bf16", precision="bf16"),
    ]
    found = networks.row(networks.races_in("bf16")[0], records, networks.PEERS["bf16"])
    assert found == ["resnet50", "10 ms", "30 ms in fp32", "20 ms", "2.00x", "2.00x", "", ""]
