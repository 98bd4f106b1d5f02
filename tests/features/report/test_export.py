import csv
import io
import json

import pytest

import tierbench
from decoder_configs import LLAMA, saved
from fake_results import network, network_results, profile, record, results
from fake_runs import run
from tierbench.cli import main
from tierbench.features.report.tidy import TABLES
from tierbench.results import to_json


def rows(*documents, **options):
    return list(csv.DictReader(io.StringIO(tierbench.export(*documents, **options), newline="")))


def test_a_record_is_a_row_with_its_basis_and_status_and_unknown_is_empty():
    skipped = record(status="skipped", seconds=None, interval_seconds=None, basis="simulated")
    timed, untimed = rows(results(records=[record(), skipped]))
    figures = [float(timed[name]) for name in ("seconds", "interval_seconds_low", "gops")]
    assert figures == pytest.approx([4e-5, 3.9e-5, 50])
    assert (timed["status"], timed["basis"], timed["host"]) == ("ok", "measured", "Invented CPU")
    assert (untimed["status"], untimed["basis"]) == ("skipped", "simulated")
    assert {untimed[name] for name in ("seconds", "interval_seconds_high", "gops", "power_basis")} == {""}


def test_every_file_has_the_same_columns():
    plain, *_, scored = rows(results(), network_results())
    assert list(plain) == list(scored) == list(rows(results())[0])
    assert (scored["top1_share"], scored["power_loaded_watts"]) == ("0.88", "30.0")


def test_other_tables_come_on_request_or_where_there_are_no_records():
    roofs = [(each["name"], each["work_unit"]) for each in rows(results(records=[]))]
    assert roofs == [("fp32", "operations"), ("L2", "bytes"), ("DRAM", "bytes")]
    samples = rows(results(records=[record(samples=[1, 2], canary_samples=[3])]), table="Samples")
    assert [each["series"] + each["seconds"] for each in samples] == ["compute1.0", "compute2.0", "canary3.0"]
    assert [each["name"] for each in rows(results(networks=[network()]), table="steps")] == ["conv1", "pool1"]
    assert rows(profile(), table="costs")[0]["seconds_per_unit"] == "2e-06"


def test_a_prediction_keeps_its_bound_apart_from_its_estimate():
    predicted = tierbench.predict("fashion-mlp-64-fp32", device="l4")
    (row,) = rows(predicted)
    assert float(row["bound_seconds"]) == predicted.predictions[0].bound_seconds
    assert (row["bound_basis"], row["estimate_seconds"], row["estimate_basis"]) == ("datasheet", "", "")
    assert len(rows(predicted, table="layers")) == len(predicted.predictions[0].layers)


def test_a_comparison_names_its_sources_and_its_markdown_opens_with_the_conclusion(tmp_path):
    slowed = run(1, slowdown=2, cases=3, version="1")
    models = ["fashion-mlp-64-fp32", saved(tmp_path, LLAMA)]
    compared = tierbench.compare(run(0, cases=2), slowed, "l4", models=models)
    verdicts = [(row["source"], row["verdict"]) for row in rows(compared)]
    assert verdicts == [("results", ""), ("results (2)", "slower")] * 2
    for table in set(TABLES[type(compared)]) - {"flags"}:
        assert all(None not in row and None not in row.values() for row in rows(compared, table=table))
    assert tierbench.export(compared, format="md")[:12] == compared.conclusion[0][:12]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"])
def test_a_formula_stays_text_and_a_negative_number_stays_a_number(name):
    (row,) = rows(results(records=[record(name=name, shape='a,"b"\n=c\x1b', tune_seconds=-1.5)]))
    assert (row["name"], row["shape"], row["tune_seconds"]) == (f"'{name}", 'a,"b"\n=c\\x1b', "-1.5")


def test_markdown_keeps_markup_as_text():
    from markdown_it import MarkdownIt  # Rich brings it

    name = "a|b\\|<i>&amp; *c* _d_ e_f `g` [h](i) ~~j~~\nk"
    text = tierbench.export(results(records=[record(name=name)]), format="md")
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    assert "<td>a|b\\|&lt;i&gt;&amp;amp; *c* _d_ e_f `g` [h](i) ~~j~~<br>k</td>" in html
    assert html.count("<tr>") == 2


def test_the_command_prints_or_writes_and_refuses_clearly(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text(to_json(results()))
    (tmp_path / "c.json").write_text(to_json(tierbench.compare(run(0, cases=1), run(1, cases=1))))
    assert main(["export", "a.json"]) == main(["export", "a.json", "-o", "a.CSV"]) == 0
    assert capsys.readouterr().out.encode() == (tmp_path / "a.CSV").read_bytes()
    assert main(["export", "a.json", "a.json", "-o", "a.md"]) == 0
    assert (tmp_path / "a.md").read_text().count("| a.json | 1 | square |") == 2
    assert main(["export", "a.json", "--json", "-o", "c.csv"]) == 0
    printed, saved = json.loads(capsys.readouterr().out), (tmp_path / "c.csv").read_text()
    assert printed["table"] == "records" and printed["rows"][0]["seconds"] == results().records[0].seconds
    assert [list(row) for row in printed["rows"]] == [list(row) for row in csv.DictReader(io.StringIO(saved))]
    for words, said in {
        "a.json -o a.xlsx": "end it in .csv, .md or .json",
        "a.json --format xml": "give csv, md or json",
        "a.json --format csv --json": "both want standard output",
        "a.json --table cases": "has records, samples",
        "a.json --table costs": "try --table records or samples or roofs",
        "a.json c.json -o b.csv": "c.json: holds comparison",
        "a.json --format csv -o a.json": "is one of the files to be read",
    }.items():
        assert main(["export", *words.split()]) == 2
        assert said in capsys.readouterr().err
    assert not (tmp_path / "b.csv").exists()
