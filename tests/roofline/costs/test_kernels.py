import pytest

from tierbench.roofline.costs.decisions import decide, learn
from tierbench.roofline.costs.kernels import broadcast_span, path_facts, transposed_span
from tierbench_kernels.problem import GemmProblem


@pytest.mark.parametrize(
    ("order", "span"), [((0, 2, 1, 3), 5), ((0, 1, 3, 2), 1), ((1, 0, 2, 3), 60), ((1, 2, 3, 0), 60)]
)
def test_a_transpose_moves_runs_of_its_last_axes(order, span):
    assert transposed_span((1, 3, 4, 5), order) == span


@pytest.mark.parametrize(("other", "span"), [((3, 1, 1), 20), ((5,), 5), ((), 60), ((1, 3, 4, 5), 60)])
def test_a_broadcast_runs_along_the_last_axes(other, span):
    assert broadcast_span((1, 3, 4, 5), [(1, 3, 4, 5), other]) == span


def test_a_dynamic_products_path_does_not_depend_on_its_rows():
    def facts(rows, dynamic):
        return path_facts(GemmProblem(m=rows, n=8, k=8, precision="int8", quantizes_input=dynamic))[1]

    tree = learn([(facts(rows, rows > 50), "quantizing" * (rows > 50)) for rows in range(10, 100, 10)])
    assert (decide(tree, facts(20, True)), decide(tree, facts(90, False))) == ("quantizing", "")
