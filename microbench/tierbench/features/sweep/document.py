"""The document that `sweep` returns: designs of the FPGA overlay, each with its speed and resources."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share
from tierbench.results.schema import FORMAT, Basis

Resource: TypeAlias = Literal["luts", "brams", "dsps"]
RESOURCES: tuple[Resource, ...] = ("luts", "brams", "dsps")
TIE_SHARE = 0.02  # the cycle model cannot tell speeds apart that differ by less than this share


class Resources(Model):
    luts: Count  # logic, LUT RAM and shift registers
    brams: Annotated[float, Field(ge=0)]  # 36 Kibit blocks; an 18 Kibit block counts as half
    dsps: Count

    def of(self, resource: Resource) -> float:
        return float(getattr(self, resource))

    def over(self, budget: "Resources") -> list[Resource]:
        return [each for each in RESOURCES if self.of(each) > budget.of(each)]

    def shares(self, budget: "Resources") -> dict[Resource, float]:
        """Returns the share of each resource that is used. A resource with a budget of 0 is left out."""
        return {each: self.of(each) / budget.of(each) for each in RESOURCES if budget.of(each)}


class Board(Model):
    name: str
    chip: str
    family: str  # as synth_xilinx names it
    budget: Resources
    source: str
    overridden: list[Resource] = []  # the resources whose budget the user gave


class SweptDesign(Model):
    precision: str  # the precision of most of the network's MACs
    retyped: bool  # the network was given this precision, for timing only
    pe: Annotated[int, Field(ge=1)]
    simd: Annotated[int, Field(ge=1)]  # a PE's input width, in bits
    weight_words: Count
    arithmetic: list[str]  # the precisions that the design has hardware for
    seconds: Positive  # the time of one batch on the engine, without the host's work
    inputs_per_second: Positive
    resident: bool  # its weights stay on chip between batches
    mac_share: Share  # the share of the network's MACs that the engine runs
    resources: Resources
    flip_flops: Count
    exceeds: list[Resource]  # the resources that are over budget
    toml: str  # the file for --backend fpga:FILE.toml
    vivado: str  # the command that builds it


class Sweep(BaseDocument):
    format: int = FORMAT
    model: str
    digest: str
    batch: int
    model_flags: list[str] = []  # the --input, --dim and --batch that the model was loaded with
    board: Board
    clock_hertz: Positive
    dram_bytes_per_second: Positive
    speed_basis: Basis = "estimated"
    synthesis: str  # the tool and command that counted the resources
    designs: Annotated[list[SweptDesign], Field(min_length=1)]
    warnings: list[str] = []
