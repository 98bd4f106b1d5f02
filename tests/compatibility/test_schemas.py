"""The published JSON Schemas are current, and describe what the commands really print."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from json_schemas import DOCUMENTS, json_schema
from tierbench.cli import main

FOLDER = Path(__file__).parents[2] / "docs" / "schema"
FORMAT_1 = Path(__file__).with_name("format1")
CURE = "run `python tests/support/json_schemas.py docs/schema`"


def published(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def faults(name, document):
    return [
        f"{error.json_path}: {error.message[:200]}"
        for error in Draft202012Validator(published(name)).iter_errors(document)
    ]


def test_they_are_current():
    assert {path.stem for path in FOLDER.iterdir()} == DOCUMENTS.keys(), CURE
    assert [name for name in DOCUMENTS if published(name) != json_schema(name)] == [], CURE


@pytest.mark.parametrize("file", ["results.json", "profile.json"])
def test_files_of_format_1_conform(file):
    assert faults("results", json.loads((FORMAT_1 / file).read_bytes())) == []


def test_a_fresh_run_conforms(fresh_results):
    assert faults("results", json.loads(fresh_results.read_bytes())) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("inspection", ["inspect", "cnv"]),
        ("devices", ["devices"]),
        ("predictions", ["predict", "mlp", "--device", "l4", "--device", str(FORMAT_1 / "profile.json")]),
        ("diagnoses", ["diagnose", "mlp", "--device", "l4"]),
        ("comparison", ["compare", "l4", "hailo-8", "--model", "mlp"]),
        ("scorecard", ["scorecard"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_fresh_document_conforms_and_is_the_one_saved(name, words, tmp_path, capfd):
    assert main([*words, "--json", "-o", str(tmp_path / "saved.json")]) == 0
    document = json.loads(capfd.readouterr().out)
    assert faults(name, document) == []
    assert json.loads((tmp_path / "saved.json").read_bytes()) == document


def test_a_damaged_file_does_not_conform():
    Draft202012Validator.check_schema(published("results"))
    document = json.loads((FORMAT_1 / "results.json").read_bytes())
    document |= {"roofs": [], "networks": [], "records": document["records"][:1]}
    document["records"][0] |= {"status": "fine", "samples": [-1]}
    del document["host"]
    places = {fault.partition(":")[0] for fault in faults("results", document)}
    assert places == {"$", "$.records[0].status", "$.records[0].samples[0]"}
