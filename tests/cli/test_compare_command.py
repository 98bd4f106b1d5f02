"""`compare`, as a user types it."""

import json
import shlex
from pathlib import Path

import pytest

import tierbench
from decoder_configs import LLAMA_70B, saved
from fake_runs import run
from tierbench.cli import main
from tierbench.render.text import duration, rate
from tierbench.results import to_json


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for seed, (name, slowdown) in enumerate({"old": 1, "new": 1.5}.items()):
        Path(name).mkdir()
        Path(name, "results.json").write_text(to_json(run(seed, slowdown, cases=2)))


@pytest.fixture
def compared(capfd):
    def compared(line, status=0):
        assert main(["compare", *shlex.split(line)]) == status
        out, errors = capfd.readouterr()
        return errors if status == 2 else json.loads(out) if "--json" in line else out

    return compared


def test_the_conclusion_comes_first_and_the_gate_sets_the_status(compared):
    assert compared("old new").startswith("new/results against old/results, case by case: 2 slower")
    assert compared("old new --fail-slower 10%", status=1).startswith("FAILED: new/results")
    assert compared("old new --baseline new/results.json --fail-slower 10").startswith("Passed")


@pytest.mark.parametrize(
    ("slowdown", "samples", "percent", "status"),
    [
        pytest.param(1.15, 3, 5, 3, id="slower, in too few rounds to show it"),
        pytest.param(1.01, 3, 5, 3, id="too few rounds to rule it out"),
        pytest.param(1.04, 100, 2, 3, id="the same, but over the limit"),
        pytest.param(1.28, 100, 30, 3, id="slower, perhaps by more than the limit"),
        pytest.param(1.15, 3, 200, 0, id="inconclusive, but within the limit"),
        pytest.param(1.01, 100, 5, 0, id="the same"),
        pytest.param(2.0, 3, 5, 1, id="plainly slower"),
    ],
)
def test_the_gate_exits_3_when_it_cannot_tell(compared, slowdown, samples, percent, status):
    for side, each in enumerate((1, slowdown)):
        results = run(0, each, cases=1, samples=samples, drift=0)
        Path(f"{side}.json").write_text(to_json(results))
    gate = compared(f"0.json 1.json --fail-slower {percent} --json -o page.html", status)["gate"]
    assert (gate["passed"], bool(gate["failures"])) == (status == 0, status == 1)
    assert ("CANNOT TELL" in Path("page.html").read_text()) == (status == 3)


def test_a_folder_of_repeats_resolves_what_one_run_cannot(compared):
    for first, (name, slowdown) in enumerate({"before": 1, "after": 1.05}.items()):
        Path(name).mkdir()
        for seed in range(10 * first, 10 * first + 6):
            Path(name, f"{seed}.json").write_text(to_json(run(seed, slowdown, cases=2, drift=0.001)))
    assert "slower" not in compared("before/0.json after/10.json --json")["sources"][1]["verdicts"]
    assert compared("before after --json")["sources"][1]["verdicts"] == {"slower": 2}
    Path("after/other.json").write_text(to_json(run(99, cases=2, distribution="sparse")))
    assert "name the files instead" in compared("before after", status=2)


def test_limits_take_units_and_the_saved_file_is_the_printed_one(compared):
    found = compared(
        "old new --max-latency 50us --min-accuracy 76 --price 'new/results=$1,200' -o c.json --json"
    )
    assert (found["max_latency_seconds"], found["min_accuracy"]) == pytest.approx((5e-5, 0.76))
    assert found["prices"] == {"Invented CPU (new/results)": 1200}
    assert [each["rank"] for each in found["contests"][0]["standings"]] == [1, None]
    assert json.loads(Path("c.json").read_text()) == found


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "FILE"),
        ("old absent.json", "absent.json: no such file"),
        ("old nwe", "'nwe' is not a file"),
        ("old rows.csv", "tierbench import"),
        ("old new --max-latency soon", "10ms"),
        ("old new --max-latency nan", "above 0"),
        ("old new --min-accuracy 120", "--min-accuracy"),
        ("old new --fail-slower -1", "--fail-slower"),
        ("old new --price 5", "NAME=2500"),
        ("old new --price l4=0", "above 0"),
        ("old new --batch 4", "--model"),
        ("old new --context 4", "--model"),
        ("old new --model mlp --context 4", "config.json"),
        ("old new -o old/results.json", "one of the files to be read"),
        ("old new --plots old/results.json", "name a folder"),
    ],
)
def test_bad_input_is_named_in_one_line(compared, line, named):
    error = compared(line, status=2)
    assert named in error and error.count("\n") == 1


def test_many_files_with_odd_names_stay_short_and_stay_text(compared):
    name = "[red]<b>$x$\x1b[2J"
    for number in range(40):
        results = run(number, 1 + number / 10, cases=3, samples=40)
        host = results.host.model_copy(update={"cpu": f"{name}{number}"})
        records = [each.model_copy(update={"name": name}) for each in results.records[number % 2 :]]
        Path(f"{number}.json").write_text(
            to_json(results.model_copy(update={"host": host, "records": records}))
        )
    out = compared(" ".join(f"{number}.json" for number in range(40)) + " --fail-slower 5", status=1)
    assert "[red]<b>$x$\\x1b[2J" in out and "\x1b" not in out
    assert len(out.splitlines()) < 130 and max(map(len, out.splitlines())) <= 80


def test_predictions_say_what_they_leave_out(compared):
    out = " ".join(compared("hailo-8 fpga --model fashion-cnn-32-binary").split())
    assert "(dataflow, without the host's layers)" in out and "engine" in out
    assert "hailo-8 has no peak for binary" in out and "it can only rule a device out" in out


def test_a_language_model_gets_the_decode_rate_and_first_token_that_predict_gives(compared):
    config, devices = saved(Path("llama"), LLAMA_70B), ["l4", "h100-sxm", "mi300x"]
    line = f"{' '.join(devices)} --model llama --context 512,4096 --price mi300x=10"
    found = compared(f"{line} --json -o c.json")
    predicted = tierbench.predict(config, device=devices, contexts=[512, 4096]).generations
    assert not found["forecasts"]
    assert [each["generation"] for each in found["generations"]] == [
        each.model_dump(mode="json") for each in predicted
    ]
    assert [(each["tokens_per_second"], each["first_token_seconds"]) for each in found["generations"]] == [
        (each.decode.bound_tokens_per_second, each.prefill.bound_seconds) for each in predicted
    ]
    assert [bool(each["excluded"]) for each in found["generations"]] == [True] * 4 + [False] * 2  # 141 GB
    best = found["generations"][4]
    assert best["tokens_per_second_per_dollar"] == best["tokens_per_second"] / 10
    said = f"{rate(best['tokens_per_second'])} tokens/s, on mi300x"
    for text in (" ".join(compared(line).split()), tierbench.report("c.json").read_text()):
        assert said in text and duration(best["first_token_seconds"]) in text and "inputs/s" not in text
    assert "first_token_seconds" in tierbench.export("c.json", table="generations")
    limited = compared(f"{line} --max-latency {2 * best['first_token_seconds']} --json")["generations"]
    assert [each["excluded"] for each in limited[4:]] == [None, "over the latency limit"]


def test_a_language_model_is_compared_at_the_contexts_of_predict_by_default(compared):
    saved(Path("llama"), LLAMA_70B)
    found = compared("mi300x --model llama --model mlp --json")
    assert [each["prediction"]["model"] for each in found["forecasts"]] == ["mlp"]
    assert [each["generation"]["context"] for each in found["generations"]] == [128, 1024, 8192]
