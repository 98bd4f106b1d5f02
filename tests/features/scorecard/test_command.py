import csv
import json
import re
from pathlib import Path

import pytest

import fake_results
import tierbench
from fake_results import roof, whole
from fake_runs import timed
from tierbench.cli import main
from tierbench.features.scorecard.criteria import built_ins
from tierbench.features.scorecard.document import CRITERIA
from tierbench.results import to_json
from tierbench.results.schema import ScalingPoint

NASTY = "=<b>[red]$x|"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(toml, *files, only="hardware"):
    Path("c.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
    return tierbench.scorecard(*files, criteria="c.toml" if toml else None, only=only).scorecards[0]


def standing(card, name):
    return next(each for each in card.standings if each.candidate.name in (name, f"{name} x1"))


def cell(card, name, key):
    return standing(card, name).candidate.cells[key]


def machine(name, *records, **changes):
    host = fake_results.results().host.model_copy(update={"cpu": name})
    results = fake_results.results(host=host, records=list(records), **changes)
    Path(f"{name}.json").write_text(to_json(results))
    return f"{name}.json"


def net(model, seconds, **changes):
    return whole(model, seconds=seconds, samples=[], interval_seconds=None, **changes)


def duel(ours, theirs, more=""):
    """Two candidates, scored on size and latency alone."""
    rows = [
        f"[overrides.{name}]\nsize = {size!r}\nlatency = {latency!r}\n"
        for name, (size, latency) in (("cpu", ours), ("gpu", theirs))
    ]
    return scored(f"{more}\n[weights]\ndefault = 0\nsize = 3\nlatency = 1\n{''.join(rows)}", "cpu", "gpu")


def test_classes_are_model_labelled_and_give_reasons():
    assert {each.name for each in built_ins("hardware")} == {"cpu", "gpu", "fpga", "asic"}
    for each in built_ins("hardware"):
        assert list(each.cells) == list(CRITERIA["hardware"])
        for found in each.cells.values():
            assert found.note and found.basis == ("model-labelled" if found.score else None)
            assert bool(found.source) == bool(found.date)


def test_unknown_cells_make_a_range():
    card = duel((4, 4), (4, "unknown"))
    gpu = standing(card, "gpu")
    assert (gpu.low, gpu.high, gpu.coverage) == (3.25, 4.25, 0.75)
    assert (card.leaders, card.contenders) == (["CPU"], ["GPU"])
    assert "depends on the unknown scores" in card.conclusion
    assert "unknown" not in duel((5, 5), (4, "unknown")).conclusion


def test_the_least_change_of_weight_is_found():
    card = duel((4, 2.5), (3, 5))  # 14.5 against 14
    assert (card.upset.criterion, card.upset.change) == ("size", pytest.approx(-1 / 6))
    assert "GPU would tie with 17% less weight on size" in card.conclusion
    assert duel((5, 5), (3, 3)).upset is None
    assert "CPU and GPU tie, with 3.00" in duel((3, 3), (3, 3)).conclusion
    assert "Too close to call" in duel((3, 3.1), (3, 3)).conclusion


def test_an_unknown_neither_passes_nor_fails():
    need = "[require]\nlatency = 3"
    card = duel((2, 3), (5, "unknown"), need)
    assert [each.outcome for each in card.standings] == ["pass", "unknown"]
    assert (card.leaders, card.contenders) == (["CPU"], ["GPU"])
    assert "No candidate is known to meet" in duel((5, 2), (1, "unknown"), need).conclusion
    assert duel((5, 2), (5, 2), need).leaders == []


def test_required_words():
    card = scored(
        """require.languages = ["c++", "Python"]
        frameworks.yes.languages = ["Python", "C++"]
        frameworks.no.languages = ["Python", "C"]
        frameworks.perhaps.languages = { values = "Python", partial = true }
        frameworks.silent = {}""",
        only="frameworks",
    )
    outcomes = [standing(card, name).outcome for name in ("yes", "no", "perhaps", "silent")]
    assert outcomes == ["pass", "fail", "unknown", "unknown"]
    Path("c.toml").write_text('require.systems = "Andriod"')
    assert "did you mean Android?" in tierbench.scorecard(criteria="c.toml").warnings[0]


def test_only_shared_verified_cases_count():
    fast = machine("fast", net("a", 0.01, watts=80), net("a", 0.05, backend="slow"), net("own", 9))
    slow = machine("slow", net("a", 0.04, watts=10), net("a", 0.001, backend="x", status="inexact"))
    card = scored("", fast, slow)
    for key, scores in {"throughput": [5, 3], "latency": [5, 3], "energy": [4, 5]}.items():
        cells = [cell(card, name, key) for name in ("fast", "slow")]
        assert [each.score for each in cells] == pytest.approx(scores)
        assert {(each.basis, each.judged, each.figure.over) for each in cells} == {
            ("measured", False, "1 shared network")
        }
    assert cell(card, "fast", "size").basis == "model-labelled"


def test_a_doctored_record_is_left_out_and_a_repeated_device_is_named():
    Path("again.json").write_text(Path(machine("one", timed([4e-5] * 5))).read_text())
    document = tierbench.scorecard("one.json", "again.json", machine("two", timed([4e-5] * 5, ops=10**7)))
    assert "an earlier file has one x1 too" in document.warnings[0]
    assert "two.json: left out 1 record" in document.warnings[1]
    assert cell(document.scorecards[0], "two", "latency").figure is None


def test_a_name_does_not_make_a_case_shared():
    other = net("a", 0.04, problem={"kind": "network", "digest": "another"})
    card = scored("", machine("one", net("a", 0.01)), machine("two", other, roofs=[]))
    assert cell(card, "one", "latency").basis == "model-labelled"
    assert "one x1 and two x1, no case was timed in common" in card.conclusion


def test_a_network_counts_at_its_best_batch():
    def at(batch, per_second):
        problem = {"kind": "network", "digest": f"at {batch}", "inputs": {"x": [batch, 8]}}
        return net("n", 0.01, batch=batch, family="any", problem=problem, inputs_per_second=per_second)

    card = scored("", machine("ab", at(1, 100), at(8, 800)), machine("b", at(1, 150), at(4, 400)))
    cells = [cell(card, name, "throughput") for name in ("ab", "b")]
    assert [each.figure.value for each in cells] == pytest.approx([800, 400])
    assert [each.score for each in cells] == pytest.approx([5, 4])


def test_scalability_is_taken_at_a_shared_thread_count():
    def points(**efficiencies):
        return [
            ScalingPoint(**roof("fp32", 1e11, threads=int(count[1:])).model_dump(), efficiency=efficiency)
            for count, efficiency in efficiencies.items()
        ]

    card = scored("", machine("big", scaling=points(x2=1, x64=0.1)), machine("small", scaling=points(x2=0.5)))
    assert [cell(card, name, "scalability").score for name in ("big", "small")] == pytest.approx([5, 4])


def test_simulated_and_datasheet_figures_never_rank_as_measured():
    simulated = net("a", 1e-4, device="fpga:8x8", basis="simulated")
    card = scored("", machine("fast", net("a", 0.01), simulated), machine("slow", net("a", 0.02)), "l4")
    for name, basis in (("fpga:8x8 (simulated)", "simulated"), ("l4", "datasheet")):
        found = cell(card, name, "throughput")
        assert (found.basis, found.figure.basis) == ("model-labelled", basis)
    fast, slow = (cell(card, name, "throughput") for name in ("fast", "slow"))
    assert (fast.score, slow.score, fast.judged) == (2, pytest.approx(1), True)  # held to the CPU class
    assert cell(scored("", "l4", "h100-sxm"), "l4", "throughput").basis == "datasheet"


def test_prices():
    toml = "prices = { laptop = 400, L4 = 1600 }\nrequire.price.at_most = 400"
    card = scored(toml, machine("laptop"), "l4")
    assert [(each.outcome, each.candidate.cells["price"].score) for each in card.standings] == [
        ("pass", 5),
        ("fail", pytest.approx(3)),
    ]
    assert standing(scored(toml, "laptop.json", "l4", "fpga"), "fpga").outcome == "unknown"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    typed = '[Weights]\r\n"Energy Efficiency" = 4\r\n[OVERRIDES.Fpga]\r\nTime-to-market = 5\r\n'
    assert scored(typed.encode(encoding)) == scored("weights.energy = 4\noverrides.fpga.time_to_market = 5")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("weights.latancy = 1", "'latancy'; did you mean latency?"),
        ("latency = 1", "move it under a line [weights]"),
        ("weights.size = -1", "weights.size is -1"),
        ("weights.size = nan", "weights.size is nan"),
        ("weights.size = true", "weights.size is True"),
        ("weights.default = 0", "every weight for hardware is 0"),
        ("weights = 3", "weights is 3"),
        ("require.size = 9", "require.size is 9"),
        ("require.price = 5", "at_most = 500"),
        ("prices.gpuu = 5", "did you mean gpu?"),
        ("prices.gpu = '$5'", "prices.gpu is '$5'"),
        ("overrides.gpu.licence = 5", "overrides.gpu.licence is not a criterion for hardware"),
        ("overrides.gpu.size = 'big'", "overrides.gpu: size takes a score"),
        ("hardware.gpu.size = 1", "use [overrides.NAME]"),
        ("hardware.ours.class = 'fpgaa'", "hardware.ours.class is 'fpgaa'"),
        ("# empty", "it sets nothing"),
        ("[weights", "not valid TOML"),
    ],
)
def test_errors_name_the_key(toml, message):
    with pytest.raises(tierbench.InputError, match=rf"^c.toml(, line 1)?: .*{re.escape(message)}"):
        scored(toml)


def test_the_template_and_the_manual_are_valid(capsys):
    assert main(["scorecard", "--template"]) == 0
    template = capsys.readouterr().out
    assert scored(template) == scored("")
    uncommented = re.sub(r"(?m)^# (?=\w+ = |\[)", "", template)
    assert cell(scored(uncommented), "Our chip", "compatibility").score is None
    manual = (Path(__file__).parents[3] / "docs/reference/comparing.md").read_text()
    assert scored(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]).leaders == ["FPGA"]


def test_every_output_marks_judgements_and_keeps_names_as_text(capsys):
    Path("c.toml").write_text(f"[hardware.'{NASTY}']\nclass = 'asic'")
    command = ["scorecard", "--criteria", "c.toml", "--only", "hardware"]
    for suffix in ("html", "md", "csv", "json"):
        assert main([*command, "-o", f"out.{suffix}"]) == 0
        shown, saved = capsys.readouterr().out, Path(f"out.{suffix}").read_text()
        assert shown.startswith("Hardware: CPU leads") and NASTY in shown
        assert "model-labelled" in saved and "model-labelled" in shown
        assert "<b>[red]" not in saved or suffix in ("csv", "json")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    price = next(row for row in rows if (row["candidate"], row["criterion"]) == (f"'{NASTY}", "price"))
    assert (price["score"], price["score_basis"]) == ("", "unknown")
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(Path("out.json").read_text())
    assert tierbench.report("out.json", output="again.html").read_text() == Path("out.html").read_text()
