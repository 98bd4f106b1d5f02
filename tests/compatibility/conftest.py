import pytest

import tierbench


@pytest.fixture(scope="session")
def fresh_results(tmp_path_factory):
    """Today's run of a model that format1/results.json has too."""
    path = tmp_path_factory.mktemp("fresh") / "fresh.json"
    tierbench.layers(
        "fashion-cnn-32-int8", backends="onnxruntime", threads=1, budget_seconds=0.01, output=path
    )
    return path
