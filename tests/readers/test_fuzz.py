"""Damaged files give a result or a clear error. TIERBENCH_FUZZ_CASES sets how many each reader gets."""

import faulthandler
import json
import os
import random
import re

import pytest

from reader_samples import JSONS, SAMPLES, TEXTS
from tierbench.errors import InputError

CASES = int(os.environ.get("TIERBENCH_FUZZ_CASES", "60"))
WORDS = [
    *b'0 -1 1.5 1,5 1.000 1e308 1e999 1e-999 nan inf NaN true null "" [] {} [[1]]'.split(),
    *b"\" ' , ; | = # . - : % \\ / ../a [a] {a=1} total 00:00:00 2026-02-30 +99:99 \\u0000 \\ud800".split(),
    *(b"", b" ", b"\n", b"\r", b"\t", b"\0", b"\xff\xfe", b"\x1b[2J", b"9" * 20, b"9" * 5000, b"a" * 5000),
    *(each.encode() for each in "²½٣İß\u2028\ufeff😀"),
]
NUMBERS = [bytes(4), b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\1", b"\1\0"]
VALUES = [None, True, 0, -1, 0.5, 2**64, 10**400, 1e308, "", "x", "\ud800", [], [[]], [None], {}, {"a": {}}]


def with_bytes_changed(content, draw):
    at, span = draw.randrange(len(content) + 1), draw.randint(1, 16)
    number = draw.choice(NUMBERS)
    return content[:at] + draw.choice(
        [
            b"",
            content[at + span :],
            content[max(0, at - span) :],
            draw.choice(WORDS) + content[at:],
            draw.randbytes(1) + content[at + 1 :],
            draw.randbytes(1) + content[at + 1 :],
            number + content[at + len(number) :],
        ]
    )


def with_a_word_changed(content, draw):
    words = re.split(rb'("[^"\n]*"|[\w.]+)', content)
    words[draw.randrange(len(words))] = draw.choice(draw.choice([WORDS, WORDS, words]))
    return b"".join(words)


def with_lines_changed(content, draw):
    lines = content.split(b"\n")
    at = draw.randrange(len(lines))
    lines[at : at + draw.randint(0, 1)] = draw.choices(lines, k=draw.randint(0, 2))
    return b"\n".join(lines)


def with_a_value_changed(content, draw):
    nest = document = json.loads(content)
    while True:
        key = draw.choice(list(nest) if isinstance(nest, dict) else range(len(nest)))
        if not (isinstance(nest[key], dict | list) and nest[key] and draw.random() < 0.85):
            break
        nest = nest[key]
    nest[key] = draw.choice(VALUES)
    if draw.random() < 0.15:
        del nest[key]
    return json.dumps(document).encode()


def damaged(name, number):
    draw, clean = random.Random(f"{name} {number}"), SAMPLES[name].clean
    content = clean.encode() if name in TEXTS else clean
    if name in JSONS and draw.random() < 0.7:
        return with_a_value_changed(content, draw)
    changes = [with_bytes_changed, with_a_word_changed]
    changes += [with_a_word_changed, with_lines_changed] if name in TEXTS else [with_bytes_changed]
    for change in draw.choices(changes, k=draw.choice([1, 1, 2, 4])):
        content = change(content, draw)
    return content


@pytest.fixture(autouse=True)
def a_hang_ends_the_process():
    faulthandler.dump_traceback_later(120 + CASES, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_a_result_or_one_line_that_names_it(tmp_path, name):
    sample, refusals = SAMPLES[name], 0
    assert sample.result(tmp_path, sample.clean)
    for number in range(CASES):
        try:
            sample.result(tmp_path, damaged(name, number))
        except InputError as error:
            refusals += 1
            message = str(error)
            assert re.search(rf"{sample.path(tmp_path).name}|^--scheduler", message), (number, message)
            assert "\n" not in message, (number, message)
    assert refusals
