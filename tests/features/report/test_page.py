import re
from html.parser import HTMLParser

from matplotlib.figure import Figure
from pytest import approx, raises

import tierbench
from fake_results import hybrid_results, network, parts, record, results, whole
from tierbench.features.benchmark.view.kernels import precision_plots, share_plots
from tierbench.features.report.command import render_page
from views import plot_texts


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(render_page(runs))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_page_is_offline_and_shows_sums_flags_and_basis():
    page = Page(results(records=[record(flags=["above-roof"], basis="simulated")], networks=[network()]))
    assert page.tags.count("svg") == 2
    assert page.tags.count("script") == 1
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert {"40.0 us", "20.0 us", "23.0 us", "not timed", "above its roof", "DRAM, 20.0 GB/s"} <= set(
        page.texts
    )
    assert "Kernels on 1 thread, weights warm (simulated)" in page.texts


def test_names_stay_text_in_tables_and_plots():
    name = "<img>$\\x^{$\x07"
    page = Page(results(records=[record(name=name, backend=name)], networks=[network(name)]))
    assert "img" not in page.tags
    assert page.texts.count("<img>$\\x^{$\\x07") == 6  # four table cells, a tick and a legend


def test_runs_with_nothing_to_plot_still_get_a_page():
    skipped = record(status="skipped", reason="too large", seconds=None)
    page = Page(results(roofs=[], records=[skipped]), results(roofs=[], records=[], complete=False))
    assert (page.tags.count("article"), page.tags.count("svg")) == (2, 0)
    assert "too large" in page.texts
    assert any("cut short" in line for line in page.texts)


def test_each_set_of_cpus_has_a_roofline_that_a_faster_library_raises():
    page = Page(hybrid_results())
    assert {line for line in page.texts if line.startswith("cpu ")} == {
        "cpu avx2, 1 thread, 1 P-core (measured)",
        "cpu avx2, 1 thread, 1 E-core (measured)",
        "cpu avx2, 2 threads, 1 P-core, 1 E-core (measured)",
    }
    assert page.texts.count("int8 800, best library (lib)") == 1
    assert {"perfect scaling", "1.50x", "75%", "bf16: May understate."} <= set(page.texts)


def test_each_precision_gets_a_chart_of_its_verified_backends_across_sizes():
    cases = [
        record(
            backend=backend, precision=precision, ops=ops, status=status, problem={"kind": "gemm", "m": ops}
        )
        for backend, status in (("native", "ok"), ("tvm", "ok"), ("sloppy", "inexact"))
        for precision in ("binary", "fp32")
        for ops in (10**6, 10**9)
    ]
    charts = list(share_plots(cases))
    assert [each.title for each in charts] == [
        f"{name} gemm, 1 thread (measured)" for name in ("fp32", "binary")
    ]
    assert all({"native", "tvm", "sloppy"} & set(plot_texts(each)) == {"native", "tvm"} for each in charts)
    assert "Backends against the roof" in Page(results(records=cases)).texts


def test_layers_in_place_get_a_waterfall_from_the_bound_to_the_measurement():
    network = whole(seconds=8e-3)
    texts = Page(results(records=[network, *parts(network)])).texts
    assert {"From the bound to the measurement", "3.95 ms", "compute below peak", "8.00 ms"} <= set(texts)


def precisions():
    seconds = {
        ("native", "fp32"): 4e-5,
        ("native", "binary"): 5e-6,
        ("numpy", "fp32"): 8e-5,
        ("torch", "fp32"): 5e-5,
        ("sloppy", "binary"): 1e-6,
    }
    return [
        record(
            backend=backend,
            precision=precision,
            seconds=each,
            bound_seconds=each / 2,
            status="inexact" if backend == "sloppy" else "ok",
        )
        for (backend, precision), each in seconds.items()
    ]


def test_each_precision_stands_beside_its_roof_and_its_fastest_verified_rival():
    run = results(records=precisions())
    (plot,) = precision_plots(run)
    plot.draw(figure := Figure())
    assert [bar.get_width() for bar in figure.axes[0].patches] == approx([100, 50, 40, 800, 400])
    assert "40.0  torch" in plot_texts(plot)
    assert "400  native  (8.0x fp32)" in Page(run).texts and plot.title.endswith("(measured)")
    assert "other programs" in next(precision_plots(results(records=precisions(), foreign_share=0.5))).title


def test_a_ratio_between_precisions_takes_the_fastest_verified_backend_of_each():
    gops = {
        ("native", "fp32"): 67,
        ("onnxruntime", "fp32"): 98.4,
        ("native", "bf16"): 65,
        ("torch", "bf16"): 174,
        ("torch", "int8"): 295.2,
        ("native", "binary"): 1800,
    }
    records = [record(backend=b, precision=p, seconds=2e-3 / each) for (b, p), each in gops.items()]
    records += [record(backend="sloppy", status="inexact", seconds=1e-6), record(threads=2, seconds=1e-6)]
    ratios = re.findall(r"([\d.]+)x fp32", " ".join(Page(results(records=records)).texts))
    assert ratios == ["1.8", "3.0", "18.3"]


def test_a_report_named_as_a_picture_is_that_plot_alone(tmp_path):
    run = results(records=precisions())
    assert tierbench.report(run, output=tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert "8.0x fp32" in tierbench.report(run, output=tmp_path / "a.svg").read_text()
    with raises(tierbench.InputError, match="several precisions"):
        tierbench.report(results(records=[record()]), output=tmp_path / "b.svg")
    with raises(tierbench.InputError, match=r"writes no \.pdf"):
        tierbench.report(run, output=tmp_path / "a.pdf")
    assert not (tmp_path / "b.svg").exists()
