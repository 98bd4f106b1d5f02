"""The addresses that tiles prefetch. Those past an array's end would cost a page walk in every step."""

import itertools
import subprocess
from pathlib import Path

import pytest

LINE = 64
PROGRAM = """
#include <iostream>
#include "prefetch.h"
int main() {
  tierbench::Index tiles, steps, step_bytes;
  std::cin >> tiles >> steps >> step_bytes;
  tierbench::Sweep sweep(nullptr, steps * step_bytes, tiles * steps, step_bytes);
  while (tiles--) {
    const tierbench::Prefetch tile = sweep.next(steps);
    std::cout << tierbench::Index(tile.start) << " " << tile.stride << " " << tile.gap << "\\n";
  }
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("prefetch") / "sweep"
    command = ["c++", "-std=c++17", f"-I{Path(__file__).parents[2] / 'csrc'}", "-xc++", "-", "-o", path]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    return path


@pytest.mark.parametrize("step_bytes", [32, 64, 192, 256])
@pytest.mark.parametrize("tiles", [2, 7, 16, 256])
def test_tiles_prefetch_every_line_of_a_piece_and_no_other(program, tiles, step_bytes):
    steps, lines = 576, set()
    printed = subprocess.check_output([program], input=f"{tiles} {steps} {step_bytes}", text=True)
    for start, stride, gap in (map(int, row.split()) for row in printed.splitlines()):
        for step, offset in itertools.product(range(steps), range(0, step_bytes, LINE)):
            lines.add((start + step * stride + offset + gap * (2 * offset >= step_bytes)) // LINE)
    assert lines == set(range(steps * step_bytes // LINE))
