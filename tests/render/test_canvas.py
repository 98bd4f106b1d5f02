from tierbench.render.canvas import MAX_COLUMNS, Speed, heatmap
from views import plot_texts


def texts(speeds):
    plot = heatmap(speeds)
    return [*plot_texts(plot), *plot.notes]


def test_each_figure_shows_its_basis():
    shown = texts(
        [
            Speed("a", "chip", "int8", 200, "datasheet bound"),
            Speed("b", "chip", "int8", 100, "estimated"),
            Speed("a", "other", "fp32", 300, "imported"),
            Speed("a", "unable", "fp32", None, "datasheet"),
        ]
    )
    assert {"\u2264200", "~100", "300", "-"} <= set(shown)
    assert any(text.endswith("imported, ~ estimated, \u2264 datasheet bound.") for text in shown)
    assert not any("unable" in text for text in shown)


def test_names_stay_text():
    shown = texts([Speed("<b>$x^2$</b>", "a\x1b[31m", "int8", 1, "imported")])
    assert {"<b>$x^2$</b>", "a\\x1b[31m  int8"} <= set(shown)


def test_it_says_when_it_leaves_some_out():
    cells = [Speed(f"net{index}", "chip", "int8", 1, "imported") for index in range(MAX_COLUMNS + 1)]
    assert any(text.startswith("Only the first") for text in texts(cells))
