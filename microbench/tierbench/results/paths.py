"""Keeps full paths, and with them the user's name, out of documents that are made for sharing.

A path can be in any string, such as a library's error, so every string of a document is searched. A path is
cut to its file name. In a command, which must still run, it is made relative to the working or home folder.
"""

import getpass
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel

from tierbench.errors import Message

_Value = TypeVar("_Value")

_SUFFIX = r"(?i:\.(onnx\w*|json|toml|csv|txt|np[yz]|gz|bi[nt]|hwh|tcl|png|jpe?g|py|so[.\d]*|dylib|cc|cpp|h))"
_FILE = re.compile(rf"{_SUFFIX}$")
# A text that is one path may hold spaces, but no sign of a sentence, of a flag or of a second file.
_WHOLE_PATH = re.compile(rf"(?:\w+:)?(/(?!/)(?:(?![:,;] | --?\w|[ '\"`(]/|=/|{_SUFFIX} ).)*{_SUFFIX})")
_IN_A_COMMAND = re.compile(r"(\w+:(?!//)|--[\w-]+=)?(.*)", re.DOTALL)  # as in fpga:design.toml
_QUOTED_COMMAND = re.compile(r"(?<=`)tierbench [^`]+(?=`)")
_BEFORE = r"""(?:(?<![^\s'"`(\[<=:,])|(?<=file://))"""  # where a path may start
_PART = r"""[^\s'"`()\[\]<>=:,;]"""  # a character of a path, within a sentence
_HOME = re.compile(r"/(?:home|Users)/([^/]+)")
_SYSTEM = re.compile(r"/(sys|proc|etc|bin|dev(?!/shm))/")  # the same on every machine
_USUAL_TOPS = re.compile(
    r"/(root|tmp|var|opt|usr|srv|mnt|media|private|Volumes|scratch|work|data|nfs|lustre|gpfs)/"
)
_NODE = re.compile(r"/([A-Z]\w*|output_\d+)$")  # exporters name nodes like paths: /layer1/conv1/Conv


def without_paths(value: _Value) -> _Value:
    """Shortens every path in a document, string or collection. With none, it returns the same object."""
    texts: set[str] = set()
    _collect(value, texts)
    users = _user_names()
    paths = sorted({path for text in texts for path in _paths_in(text, users)}, key=lambda p: (-len(p), p))
    if not paths:
        return value
    names = dict(zip(paths, distinct_names(paths), strict=True))
    known = re.compile(rf"{_BEFORE}(?:{'|'.join(map(re.escape, paths))})(?=\.*(?!{_PART}))")

    def shortened(text: str) -> str:
        if _words(text):
            return _command(text, names, users)
        if text.startswith("tierbench."):  # the command of a PyTorch module is a call
            return known.sub(lambda found: _relative_path(found[0], users), text)
        text = _QUOTED_COMMAND.sub(lambda found: _command(found[0], names, users), text)
        return known.sub(lambda found: names[found[0]], text)

    changed: _Value = _replaced(value, {text: new for text in texts if (new := shortened(text)) != text})
    return changed


def shown_paths(paths: Sequence[str]) -> list[str]:
    """Like `distinct_names`, except that a path that is repeated gets the same name each time."""
    different = list(dict.fromkeys(paths))
    names = dict(zip(different, distinct_names(different), strict=True))
    return [names[path] for path in paths]


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Each file's name, with enough of its folders to make it unique, or else with a number.

    A relative path is left as it is, unless one of its folders contains a user's name.
    """
    users = _user_names()
    parts = [public_parts(path) if _is_private(path, users) else (path,) for path in paths]
    tails = Counter(each[-count:] for each in set(parts) for count in range(1, len(each) + 1))
    names: dict[str, None] = {}
    for each in parts:
        ends = (each[-count:] for count in range(1, len(each) + 1))
        plain = "/".join(next((end for end in ends if tails[end] == 1), each))
        numbered = (f"{plain} ({number})" if number > 1 else plain for number in range(1, len(parts) + 2))
        names[next(name for name in numbered if name not in names)] = None
    return list(names)


def public_parts(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Splits a path, with "~" in place of everything up to the last folder that contains a user's name."""
    text = os.fspath(path)
    parts, users = tuple(part for part in PurePosixPath(text).parts if part.strip("/")), _user_names(text)
    folders = parts[:-1] if parts and parts[-1] not in users else parts
    last = max((at for at, part in enumerate(folders) if _names_a_user(part, users)), default=None)
    if last is None:
        return parts or (text,)
    return "~", *parts[last + 1 :]


def _user_names(path: str = "") -> set[str]:
    """The names of the current user, and of the user whose home folder holds the path."""
    names = {PurePosixPath(_home()).name, *(found.groups() if (found := _HOME.match(path)) else ())}
    with suppress(KeyError, OSError):  # a container may run as a user who has no name
        names.add(getpass.getuser())
    return names - {"", "~"}


def _names_a_user(folders: str, users: Iterable[str]) -> bool:
    return any(
        user in folders and re.search(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", folders) for user in users
    )


def _home() -> str:
    return os.path.expanduser("~")  # noqa: PTH111 - unlike Path's, it never raises


def _paths_in(text: str, users: Collection[str]) -> Iterator[str]:
    if words := _words(text):
        given = (_argument(word)[1] for word in words)
        yield from (path for path in given if _is_private(path, users))
    elif whole := _WHOLE_PATH.fullmatch(text):
        yield whole[1]
    else:
        for quoted in _QUOTED_COMMAND.findall(text):
            yield from _paths_in(quoted, users)
        tokens = re.findall(rf"{_BEFORE}(?!//)(?:{re.escape(_home())}|{_PART}*/){_PART}*", text)
        paths = (token if token.endswith("/.") else token.rstrip(".") for token in tokens)
        yield from (path for path in paths if _is_private(path, users) and _is_path(path))


def _is_private(path: str, users: Collection[str]) -> bool:
    """A relative path stays as the user gave it, unless one of its folders has their name."""
    if path.startswith("/"):
        return bool(path.strip("/")) and not _SYSTEM.match(path)
    return _names_a_user(path.rpartition("/")[0], users)


def _is_path(text: str) -> bool:
    """Tells a path from an ONNX node's name. The path may be another machine's, or no longer exist."""
    if _FILE.search(text) or _HOME.match(text) or os.path.lexists(text):
        return True
    if _NODE.search(text) or not text.startswith("/"):
        return False
    return bool(_USUAL_TOPS.match(text)) or os.path.isdir("/".join(text.split("/")[:3]))  # noqa: PTH112


def _words(text: str) -> list[str]:
    """Splits a tierbench command into words. Any other text gives an empty list."""
    with suppress(ValueError):
        if re.match(r"tierbench [a-z]+ ", text) and shlex.join(words := shlex.split(text)) == text:
            return words
    return []


def _argument(word: str) -> tuple[str, str]:
    """Splits a word of a command into a prefix and a path. The name of a model's input is not a path."""
    found = None if word.startswith(("--input=", "--dim=", "--value=")) else _IN_A_COMMAND.fullmatch(word)
    return (found[1] or "", found[2]) if found else (word, "")


def _command(text: str, paths: Collection[str], users: Collection[str]) -> str:
    words = []
    for prefix, path in map(_argument, _words(text)):
        way = _relative_path(path, users) if path in paths else path
        if path in paths and way.startswith("~/") and not prefix:  # a shell expands it only outside quotes
            words.append(f"~/{shlex.quote(way[2:])}")
        else:
            words.append(shlex.quote(prefix + way))
    return " ".join(words) or text


def _relative_path(path: str, users: Collection[str]) -> str:
    """The path relative to the working folder if that is near, or else to home, or else just its name."""
    ways, users = [], {*users, *_user_names(path)}
    with suppress(OSError, ValueError):  # the working folder may have been removed
        here, given = Path.cwd(), Path(os.path.abspath(path))  # noqa: PTH100 - which keeps links as they are
        for there in (given, Path(os.path.realpath(given.parent), given.name)):
            shared = Path(os.path.commonpath([here, there]))
            if len(shared.parts) > (1 if shared == here else 2):  # or the way there spells out the full path
                ways.append(os.path.relpath(there, here))
        if _home() != "/" and given.is_relative_to(_home()):
            ways.append(f"~/{given.relative_to(_home())}")
    name = public_parts(path)[-1]
    way = next((way for way in ways if not _names_a_user(os.path.dirname(way), users)), name)  # noqa: PTH120
    is_mistakable = way.startswith("-") or not {"/", "."} & set(way)  # for a flag, or a built-in name
    return f"./{way}" if is_mistakable else way


def _collect(value: Any, texts: set[str]) -> None:
    """Adds each string that has a slash to `texts`. Lists of floats, most of a document, are skipped."""
    if isinstance(value, BaseModel):
        members: Iterable[Any] = vars(value).values()
    elif isinstance(value, dict):
        members = (*value, *value.values())
    elif isinstance(value, list | tuple):
        members = () if value and type(value[0]) is float else value
    else:
        members = [value] if isinstance(value, str) else ()
    for member in members:
        if isinstance(member, str):
            if "/" in member:
                texts.add(member)
        elif member and type(member) not in (int, float, bool):
            _collect(member, texts)


def _replaced(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, Message) and value in texts:
        return Message(texts[value], value.code)  # without its summary, which may hold the path too
    if isinstance(value, str):
        return texts.get(value, value)
    if isinstance(value, BaseModel):
        fields = {key: new for key, old in vars(value).items() if (new := _replaced(old, texts)) is not old}
        return value.model_copy(update=fields) if fields else value
    if isinstance(value, dict):
        return {_replaced(key, texts): _replaced(each, texts) for key, each in value.items()}
    if type(value) in (list, tuple) and value and type(value[0]) is not float:
        return type(value)(_replaced(each, texts) for each in value)
    return value
