"""What the docs point at exists: links, anchors, files, make targets, commands and flags."""

import re
import shlex
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from tierbench.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = {"": get_command(app), **get_command(app).commands}
FLAGS = {name: {flag for each in command.params for flag in each.opts} for name, command in COMMANDS.items()}
SCRIPTS = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("microbench/**/time_kit.py")]
OF_OTHER_TOOLS = {"--help", "--exclusive"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Those within the project, each as a path and an anchor."""
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    inside = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in inside]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def shell_lines(page):
    blocks = [
        each for each in tokens(page) if each.type in ("fence", "code_block") and each.info in ("", "sh")
    ]
    lines = [line for block in blocks for line in block.content.replace("\\\n", " ").splitlines()]
    return [part.strip() for line in lines for part in re.sub(r"\s#.*", "", line).split("&&")]


@each_page
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [PAGES[0]]
    for page in reached:
        reached += {path for path, _ in links(page) if path in PAGES and path not in reached}
    assert set(PAGES) - set(reached) == set()


@each_page
def test_command_lines_parse(page):
    for line in shell_lines(page):
        if re.match(r"tierbench \w", line):
            _, name, *words = shlex.split(re.split(r" [>|] ", line)[0])
            COMMANDS[name].make_context(name, words)


@each_page
def test_commands_and_flags_in_the_text_exist(page):
    of_scripts = {flag for path in SCRIPTS for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}
    for span in spans(page):
        first, _, rest = span.removeprefix("tierbench ").partition(" ")
        if first.startswith("--"):
            known = of_scripts.union(*FLAGS.values())
        elif first in COMMANDS or (span.startswith("tierbench ") and first.islower()):
            known = FLAGS[first]
        else:
            continue
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", f"{first} {rest}")) <= known | OF_OTHER_TOOLS, span


def test_every_command_and_flag_is_documented():
    shown = " ".join(text for page in PAGES for text in (*spans(page), *shell_lines(page)))
    flags = {flag for flags in FLAGS.values() for flag in flags if flag.startswith("-")}
    assert flags - set(re.findall(r"--?[\w-]+", shown)) == set()
    table = " ".join(spans(ROOT / "docs" / "reference" / "commands.md"))
    assert [name for name in COMMANDS if f"tierbench {name}" not in table] == []


@each_page
def test_files_and_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets += [f"bench-{path.stem}" for path in SCRIPTS]
    for text in (*spans(page), *shell_lines(page)):
        for path in re.findall(r"(?<![\w/.])(?:benchmarks|csrc|docs|examples|tests|training)/[\w./-]*", text):
            assert (ROOT / path).exists(), text
        if made := re.match(r"make ([a-z\d-]+)(?: |$)", text):
            assert made[1] in targets, text


def test_the_tour_of_the_code_names_what_exists():
    roots = [ROOT, ROOT / "microbench" / "tierbench", ROOT / "csrc"]
    named = spans(ROOT / "docs" / "develop" / "architecture.md")
    paths = {text: [root / text for root in roots if (root / text).exists()] for text in named if "/" in text}
    assert [text for text, found in paths.items() if not found] == []
    folders = (ROOT / "microbench", ROOT / "kernels", ROOT / "csrc")
    sources = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cpp")
    ]
    words = {word for path in sources for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))}
    assert {text for text in named if text.isidentifier()} - words == set()
