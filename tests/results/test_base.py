import json

import pytest

from fake_results import results
from tierbench.errors import InputError, Message, code_of, summary_of
from tierbench.results import read_results, to_json


def test_warnings_are_saved_as_strings_and_keep_their_codes(tmp_path):
    warnings = [Message("slow (by 5%)", "busy", "slow"), "plain", Message(f"{tmp_path}/m.onnx is odd", "odd")]
    (path := tmp_path / "r.json").write_text(to_json(results(warnings=warnings)))
    assert json.loads(path.read_text())["warnings"] == ["slow (by 5%)", "plain", "m.onnx is odd"]
    assert str(tmp_path) not in path.read_text()
    found = read_results(path).warnings
    assert (list(map(code_of, found)), summary_of(found[0])) == (["busy", "", "odd"], "slow")


@pytest.mark.parametrize("messages", [[1], [{"code": "busy"}], "busy"])
def test_damaged_codes_are_refused(tmp_path, messages):
    (path := tmp_path / "r.json").write_text(json.dumps(results().model_dump() | {"messages": messages}))
    with pytest.raises(InputError, match="messages"):
        read_results(path)
