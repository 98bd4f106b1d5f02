"""The schemas of a device's datasheet, and of a cost model fitted to its measured network times."""

from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field

from tierbench.results.base import BaseDocument, Count, Model, Positive
from tierbench_kernels.precision import ARITHMETICS

DeviceKind: TypeAlias = Literal["cpu", "gpu", "fpga", "accelerator"]
if TYPE_CHECKING:
    Arithmetic: TypeAlias = str
else:
    Arithmetic = Literal[ARITHMETICS]


class Fact(Model):
    """A figure, and where it comes from."""

    value: Positive
    source: str
    note: str | None = None  # the part of the chip that is meant, or how the value was worked out


class DatasheetFit(Model):
    """The time of a batch as a weighted sum of terms, which roofline/datasheet.py defines."""

    weights: dict[str, Annotated[float, Field(ge=0)]]  # the coefficient of each term
    measurements: Count
    configurations: Count  # the number of pairs of a network and a precision
    # In leave-one-out tests, 80% of the estimates were within this factor. None if there are too few.
    error_factor: Annotated[float, Field(ge=1)] | None
    precisions: list[str]
    ranges: dict[str, tuple[float, float]]  # the smallest and largest measured value of each quantity


class Datasheet(BaseDocument):
    name: str
    title: str | None = None
    aliases: list[str] = []
    kind: DeviceKind | None = None
    dataflow: bool = False  # whether all layers are on the chip at once, streaming into each other
    peaks: Annotated[dict[Arithmetic, Fact], Field(min_length=1)]  # dense operations a second; a MAC is two
    bandwidth: Fact | None = None  # bytes a second, of main memory
    memory: Fact | None = None  # bytes
    on_chip: Fact | None = None  # bytes
    power: Fact | None = None  # watts
    fit: DatasheetFit | None = None


class DeviceList(Model):
    devices: list[Datasheet]
