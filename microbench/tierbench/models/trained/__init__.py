"""Names the shipped Fashion-MNIST classifiers and test images, which training/train.py writes."""

from pathlib import Path

FAMILY = "fashion"  # this name stands for all of the models
TRAINED_NAMES = tuple(
    f"{FAMILY}-{network}-{precision}"
    for network in ("mlp-64", "mlp-256", "cnn-32", "cnn-64")
    for precision in ("fp32", "int8", "ternary", "binary")
)
TEST_DATA = "fashion-mnist"

FOLDER = Path(__file__).parent
TEST_IMAGES = FOLDER / "fashion-mnist-images-idx3-ubyte.gz"
TEST_LABELS = FOLDER / "fashion-mnist-labels-idx1-ubyte.gz"


def expand_family(model: str) -> tuple[str, ...]:
    """Returns all the trained models' names if `model` is `FAMILY`, and otherwise just `model`."""
    return TRAINED_NAMES if model == FAMILY else (model,)
