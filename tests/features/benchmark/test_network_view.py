"""Tiers 2 and 3, in the terminal and on the page."""

import itertools

import pytest
from matplotlib.figure import Figure

from fake_results import network_results, parts, record, results, scored, whole
from tierbench.features.benchmark.view import run_view, summary_view
from tierbench.features.benchmark.view.layers import layer_times, layers_table
from tierbench.features.benchmark.view.networks import (
    draw_front,
    front_table,
    latency_table,
    speed_table,
    trade_offs,
)
from tierbench.features.report.command import render_page
from tierbench.render.terminal import print_sections
from tierbench.results.machine import BackendEntry, PowerSource
from tierbench.results.schema import Fallback, Power
from views import best_cells


@pytest.fixture
def printed(capsys, monkeypatch):
    def printed(shown, columns=80, brief=False):
        monkeypatch.setenv("COLUMNS", str(columns))
        print_sections((summary_view if brief else run_view)(shown, False))
        lines = capsys.readouterr().out.splitlines()
        assert max(map(len, lines)) <= columns
        return [" ".join(line.split()) for line in lines]

    return printed


@pytest.mark.parametrize("columns", [80, 120])
def test_every_figure_of_a_network_fits(printed, columns):
    output = " ".join(printed(network_results(), columns))
    for words in (
        "resnet50 native 40.0 ms 42.0 ms 44.0 ms 48.0 ms",
        "80.0 ms 22.5 100 70% 150 MB",
        "onnxruntime CUDA: 5 steps fell back to the CPU (resize0, resize1, resize2 and 2 more):",
        "30.0 s 25.0 20.0 80% 48 to 90 2.98 to 2.40",
        "Governor: powersave.",
        "resnet50 native yes 41.0 ms 44.0 ms 50.0 ms",
        "These are not MLPerf results.",
        "the run was too short",
        "resnet50 native 8.00 40.0 2.50 1.60 J",
        "from RAPL, which covers the CPU package.",
        "fashion-mlp-256-ternary native 87.50 (86.1-88.8) 99.60 (99.2-99.8) 99.95",
        "Pareto front of energy per input on clothes",
    ):
        assert words in output


def test_run_is_brief_and_ends_with_the_answer(printed):
    lines = printed(network_results(), brief=True)
    assert len(lines) < 70
    assert "resnet50 40.0 ms 55.0 ms" in lines[-4:]


def test_a_sweep_names_what_varies_and_titles_what_does_not():
    sweep = [whole(batch=batch, streams=streams) for batch in (1, 8) for streams in (1, 2)]
    table = speed_table(sweep)
    assert table.title == "Latency and throughput, 1 thread (measured)"
    assert [column.heading for column in table.columns[:4]] == ["network", "backend", "batch", "streams"]
    assert [row[2:4] for row in table.rows] == [["1", "1"], ["1", "2"], ["8", "1"], ["8", "2"]]
    assert not best_cells(table)


def test_only_a_verified_network_wins():
    refused = whole(backend="tvm").model_copy(update={"status": "unsupported", "seconds": None})
    table = latency_table(
        [
            whole(backend="hasty", seconds=0.01, status="inexact"),
            whole(),
            whole(backend="slow", seconds=1),
            refused,
        ]
    )
    assert table.rows == [["resnet50", "inexact: 10.0 ms", "40.0 ms", "1.00 s", "unsupported"]]
    assert best_cells(table) == {("native", 0)}


def test_extra_time_is_beside_the_kernels_and_the_bound():
    first = whole()
    noisy = parts(first)[2].model_copy(update={"name": "fc2", "interval_seconds": (1.8e-3, 2.1e-3)})
    (times,) = layer_times(results(records=[first, *parts(first), noisy]))
    table = layers_table(times, "layer")
    assert table.rows[0][3:9] == ["2.50 ms", "4.00 ms", "5.00 ms", "+1.00 ms", "+25%", "50%"]
    assert [row[7] for row in table.rows] == ["+25%", "-", "-5%", "noise"]
    assert [each.total for each in table.columns[4:7]] == ["8.00 ms", "9.80 ms", "+800 us"]
    assert any("1.00 ms" in note and "no pool kernel" in note for note in table.notes)
    assert [row[0] for row in layers_table(times, "layer", max_rows=1).rows] == ["conv1"]


@pytest.mark.parametrize(("share", "warned"), [(0.95, False), (0.25, True)])
def test_a_profilers_overhead_is_not_passed_off_as_extra_time(share, warned):
    layers = [each for each in parts(whole()) if each.scope == "layer"]
    run = whole().model_copy(update={"seconds": share * sum(each.seconds for each in layers)})
    (times,) = layer_times(results(records=[run, *layers]))
    assert any("timing adds" in note for note in layers_table(times, "layer").notes) == warned


def test_a_front_ranks_only_verified_records_on_the_same_data():
    records = [
        scored("quick", 1e-3, 0.8),
        scored("good", 2e-3, 0.9),
        scored("beaten", 3e-3, 0.85),
        scored("wrong", 1e-4, 0.95, status="inexact"),
        scored("elsewhere", 1e-4, 0.95, digest="other"),
        whole("unscored", seconds=1e-5),
    ]
    latency, throughput = trade_offs(records)  # and none for energy, which is unknown
    assert (
        [each.name for each in latency.front] == [each.name for each in throughput.front] == ["quick", "good"]
    )
    assert front_table(latency).title.endswith("(measured)")


def test_a_simulated_time_shares_no_front_with_a_measured_one():
    records = [
        scored("quick", 1e-3, 0.8),
        scored("beaten", 2e-3, 0.7),
        scored("dreamt", 1e-6, 0.9, basis="simulated"),
        scored("slower dream", 1e-5, 0.8, basis="simulated"),
    ]
    real, simulated = list(trade_offs(records))[:2]
    assert ([each.name for each in real.front], [each.name for each in simulated.front]) == (
        ["quick"],
        ["dreamt"],
    )
    assert front_table(simulated).title.endswith("(simulated)")


@pytest.mark.parametrize("cost", [0, 1])
def test_names_on_a_crowded_front_do_not_collide(cost):
    crowd = [scored(f"a-network-{n}", 1e-3 * 1.02**n, 0.9 + n * 1e-4) for n in range(8)]
    figure = Figure((10, 4.6), layout="constrained")
    draw_front(list(trade_offs([scored("least", 1e-5, 0.7), *crowd]))[cost], figure)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].texts]
    assert len(boxes) == 9
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_what_is_absent_is_said_once(printed):
    none = Power(reason="no sensor here")
    shown = results(
        records=[record(power=none), whole(power=none), whole("other", power=none)],
        power_source=PowerSource(reason=none.reason),
        backends=[BackendEntry(spec="tvm", available=False, reason="pip install it")],
    )
    for output in ("\n".join(printed(shown)), "\n".join(printed(shown, brief=True)), render_page([shown])):
        assert output.count("no sensor here") == output.count("Not available here: tvm.") == 1
        assert "per W" not in output


def test_kernels_have_power_too(printed):
    power = Power(basis="imported", idle_watts=2, loaded_watts=5, joules_per_call=2e-4, gops_per_watt=10)
    lines = printed(results(records=[record(power=power), record(power=Power(reason="a gap"))]))
    assert "Power of roofs and kernels, 1 thread, warm (imported)" in lines
    assert "square fp32 native 2.00 5.00 10.0 200 uJ" in lines
    assert "No power figures for 1 case: a gap" in lines


def test_the_page_opens_with_latency_and_takes_no_network_for_a_kernel():
    page = render_page([network_results()])
    assert page.index("40.0 ms") < page.index("<svg") < page.index("Layer by layer") < page.index("Rooflines")
    assert page.count("<svg") == 7  # a timeline, three fronts, a waterfall, the layers and a roofline
    assert "fashion" not in page[page.index("What the device can do") :]
    assert "onnxruntime" not in page[page.index("What the device can do") :]


def test_names_of_networks_stay_text(printed):
    name = "<img>$\\x^{$[/x]\x1b"
    first = scored(name, 1e-3, 0.9, backend=name, fallbacks=[Fallback(name=name, reason=name)], notes=[name])
    shown = results(records=[first, scored("other", 2e-3, 0.95), *parts(first)], roofs=[])
    page, output = render_page([shown]), "".join(printed(shown, 120))
    assert "<img" not in page and "\x1b" not in page + output
    assert "&lt;img&gt;" in page and "[/x]" in output


def test_a_selector_that_is_absent_is_given_its_own_reason(printed):
    entry = BackendEntry(spec="fpga:a.bit", available=False, reason="no bitstream")
    output = "\n".join(printed(results(records=[record()], backends=[entry])))
    assert "Not available here: fpga:a.bit (no bitstream)." in output
    assert "tierbench backends" not in output


def test_a_row_names_the_precision_that_a_library_really_computed_in(printed):
    widened = whole(backend="openvino", retyped="bf16", precision="fp32", model_precision="bf16")
    shown = results(records=[whole(retyped="bf16", precision="bf16"), widened])
    output = " ".join(printed(shown, 120))
    assert "openvino in fp32" in output and "native in" not in output
