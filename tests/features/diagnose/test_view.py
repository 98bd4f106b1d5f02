"""What a diagnosis says, and how a long table of layers is kept short."""

import pytest

from tierbench.features.diagnose.causes import Step, diagnosis_of, remedy
from tierbench.features.diagnose.document import Evidence, Loss
from tierbench.features.diagnose.view import conclusion, kinds_table, layers_table, waterfall
from tierbench.render.sections import Table
from tierbench.results.predictions import Case
from tierbench.roofline.bound import Bound


def transformer(norms=4):
    """One GEMM of 6 ms, and norms of 1 ms each."""
    work = Evidence(ops=10**6, executed_ops=10**6, roof_ops_per_second=2e8)
    steps = [Step("dense", "gemm", "", 6e-3, Bound(5e-3, "compute"), work)]
    steps += [Step(f"norm{number}", "norm", "", 1e-3, None, Evidence()) for number in range(norms)]
    case = Case(model="bert", digest="d", device="cpu", precision="fp32", batch=1)
    return diagnosis_of(case, steps, basis="measured", bound_basis="measured")


def test_many_small_layers_are_added_up_by_kind():
    assert kinds_table(transformer()).rows == [
        ["gemm", "1", "6.00 ms", "60%", "5.00 ms", "+1.00 ms"],
        ["norm", "4", "4.00 ms", "40%", "-", "+4.00 ms"],
    ]
    assert "Layers that multiply no matrices take 40%." in conclusion(transformer())
    assert "matrices" not in conclusion(transformer(norms=1))
    assert kinds_table(transformer(norms=0)) is None


def test_evidence_is_given_once_for_the_rows_that_share_it():
    table = layers_table(transformer(), 5)
    rows = ", ".join(f"#{row[0]}" for row in table.rows if row[2] == "norm")
    assert f"{rows}: no roof describes its work." in table.notes


@pytest.mark.parametrize(
    ("int8_seconds", "ending"),
    [
        (4e-3, ". What would help most is int8 precision: 2.50x (measured)."),
        (8e-3, "1.25x (measured). A device with twice the compute would give 2.00x (estimated)."),
        (1e-2, "compared helps. A device with twice the compute would give 2.00x (estimated)."),
    ],
)
def test_a_setting_is_advised_before_other_hardware(int8_seconds, ending):
    found = transformer()
    remedies = [
        remedy("precision", "int8", found.seconds, int8_seconds, "measured"),
        remedy("compute", "2x", found.seconds, 5e-3, "estimated"),
    ]
    remedies.sort(key=lambda each: each.seconds)
    assert conclusion(found.model_copy(update={"remedies": remedies})).endswith(ending)


def test_slight_losses_share_one_bar():
    slight = [Loss(cause="memory", level=level, seconds=2e-5) for level in ("L1", "L2")]
    found = transformer().model_copy(update={"losses": [Loss(cause="compute", seconds=4.96e-3), *slight]})
    _, _, rest, whole = waterfall(found)
    assert (rest.label, rest.seconds) == ("2 smaller causes", 4e-5)
    assert rest.start_seconds + rest.seconds == pytest.approx(whole.seconds)


def test_the_blocks_of_an_exported_transformer_fold_unless_their_figures_differ():
    rows = [[f"/encoder/layer.{number}/{name}", "1"] for number in range(4) for name in ("query", "key")]
    rows[-1][1] = "2"
    table = Table("", rows)
    table.add("layer", lambda row: row[0])
    table.add("MACs", lambda row: row[1])
    table.merge_repeated_blocks()
    assert table.rows == [
        ["/encoder/layer.*/query (x4)", "1"],
        ["/encoder/layer.*/key (x3)", "1"],
        ["/encoder/layer.3/key", "2"],
    ]
