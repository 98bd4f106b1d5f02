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
_FILE_NAME = re.compile(rf"{_SUFFIX}$")
# Matches a string that is one path. It may have spaces, but nothing like a sentence, flag or second file.
_WHOLE_PATH = re.compile(rf"(?:\w+:)?(/(?!/)(?:(?![:,;] | --?\w|[ '\"`(]/|=/|{_SUFFIX} ).)*{_SUFFIX})")
_PREFIX_AND_PATH = re.compile(r"(\w+:(?!//)|--[\w-]+=)?(.*)", re.DOTALL)  # as in fpga:design.toml
_QUOTED_COMMAND = re.compile(r"(?<=`)tierbench [^`]+(?=`)")
_PATH_START = r"""(?:(?<![^\s'"`(\[<=:,])|(?<=file://))"""
_PATH_CHAR = r"""[^\s'"`()\[\]<>=:,;]"""  # a character of a path, within a sentence
_HOME_FOLDER = re.compile(r"/(?:home|Users)/([^/]+)")
_SYSTEM_PATH = re.compile(r"/(sys|proc|etc|bin|dev(?!/shm))/")  # these reveal nothing about the user
_COMMON_ROOT_FOLDERS = re.compile(
    r"/(root|tmp|var|opt|usr|srv|mnt|media|private|Volumes|scratch|work|data|nfs|lustre|gpfs)/"
)
_ONNX_NODE_NAME = re.compile(
    r"/([A-Z]\w*|output_\d+)$"
)  # exporters name nodes like paths: /layer1/conv1/Conv


def without_paths(value: _Value) -> _Value:
    """Shortens every path in a document, string or collection. Returns `value` itself if it has no paths."""
    texts: set[str] = set()
    _collect_strings(value, texts)
    users = _user_names()
    paths = sorted({path for text in texts for path in _paths_in(text, users)}, key=lambda p: (-len(p), p))
    if not paths:
        return value
    names = dict(zip(paths, distinct_names(paths), strict=True))
    known = re.compile(rf"{_PATH_START}(?:{'|'.join(map(re.escape, paths))})(?=\.*(?!{_PATH_CHAR}))")

    def shortened(text: str) -> str:
        if _command_words(text):
            return _shortened_command(text, names, users)
        if text.startswith("tierbench."):  # a PyTorch module's record has a Python call as its command
            return known.sub(lambda found: _relative_path(found[0], users), text)
        text = _QUOTED_COMMAND.sub(lambda found: _shortened_command(found[0], names, users), text)
        return known.sub(lambda found: names[found[0]], text)

    changed: _Value = _with_strings_replaced(
        value, {text: new for text in texts if (new := shortened(text)) != text}
    )
    return changed


def shown_paths(paths: Sequence[str]) -> list[str]:
    """Like `distinct_names`, except that a path that is repeated gets the same name each time."""
    different = list(dict.fromkeys(paths))
    names = dict(zip(different, distinct_names(different), strict=True))
    return [names[path] for path in paths]


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Returns each file's name, with enough of its folders to make it unique, or else with a number.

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
    """Returns the names of the current user, and of the user whose home folder holds the path."""
    names = {PurePosixPath(_home()).name, *(found.groups() if (found := _HOME_FOLDER.match(path)) else ())}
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
    if words := _command_words(text):
        given = (_split_argument(word)[1] for word in words)
        yield from (path for path in given if _is_private(path, users))
    elif whole := _WHOLE_PATH.fullmatch(text):
        yield whole[1]
    else:
        for quoted in _QUOTED_COMMAND.findall(text):
            yield from _paths_in(quoted, users)
        tokens = re.findall(rf"{_PATH_START}(?!//)(?:{re.escape(_home())}|{_PATH_CHAR}*/){_PATH_CHAR}*", text)
        paths = (token if token.endswith("/.") else token.rstrip(".") for token in tokens)
        yield from (path for path in paths if _is_private(path, users) and _is_path(path))


def _is_private(path: str, users: Collection[str]) -> bool:
    """Whether a path must be shortened: it is absolute and no system path, or a folder names a user."""
    if path.startswith("/"):
        return bool(path.strip("/")) and not _SYSTEM_PATH.match(path)
    return _names_a_user(path.rpartition("/")[0], users)


def _is_path(text: str) -> bool:
    """Whether the text is a file path and not an ONNX node's name. The file need not exist here."""
    if _FILE_NAME.search(text) or _HOME_FOLDER.match(text) or os.path.lexists(text):
        return True
    if _ONNX_NODE_NAME.search(text) or not text.startswith("/"):
        return False
    return bool(_COMMON_ROOT_FOLDERS.match(text)) or os.path.isdir("/".join(text.split("/")[:3]))  # noqa: PTH112


def _command_words(text: str) -> list[str]:
    """Splits a tierbench command into words. Any other text gives an empty list."""
    with suppress(ValueError):
        if re.match(r"tierbench [a-z]+ ", text) and shlex.join(words := shlex.split(text)) == text:
            return words
    return []


def _split_argument(word: str) -> tuple[str, str]:
    """Splits a word of a command into a prefix and a path. The name of a model's input is not a path."""
    found = None if word.startswith(("--input=", "--dim=", "--value=")) else _PREFIX_AND_PATH.fullmatch(word)
    return (found[1] or "", found[2]) if found else (word, "")


def _shortened_command(text: str, paths: Collection[str], users: Collection[str]) -> str:
    words = []
    for prefix, path in map(_split_argument, _command_words(text)):
        relative = _relative_path(path, users) if path in paths else path
        if (
            path in paths and relative.startswith("~/") and not prefix
        ):  # a shell expands it only outside quotes
            words.append(f"~/{shlex.quote(relative[2:])}")
        else:
            words.append(shlex.quote(prefix + relative))
    return " ".join(words) or text


def _relative_path(path: str, users: Collection[str]) -> str:
    """Returns the path relative to the working folder if that is near, else to home, else its file name."""
    candidates, users = [], {*users, *_user_names(path)}
    with suppress(OSError, ValueError):  # the working folder may have been removed
        here, given = Path.cwd(), Path(os.path.abspath(path))  # noqa: PTH100 - which keeps links as they are
        for target in (given, Path(os.path.realpath(given.parent), given.name)):
            shared = Path(os.path.commonpath([here, target]))
            # If they share too few folders, the relative path would reveal the full one.
            if len(shared.parts) > (1 if shared == here else 2):
                candidates.append(os.path.relpath(target, here))
        if _home() != "/" and given.is_relative_to(_home()):
            candidates.append(f"~/{given.relative_to(_home())}")
    name = public_parts(path)[-1]
    anonymous = (each for each in candidates if not _names_a_user(os.path.dirname(each), users))  # noqa: PTH120
    relative = next(anonymous, name)
    # "./" is added if the path could be mistaken for a flag or a built-in model's name.
    is_mistakable = relative.startswith("-") or not {"/", "."} & set(relative)
    return f"./{relative}" if is_mistakable else relative


def _collect_strings(value: Any, texts: set[str]) -> None:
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
            _collect_strings(member, texts)


def _with_strings_replaced(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, Message) and value in texts:
        return Message(texts[value], value.code)  # without its summary, which may hold the path too
    if isinstance(value, str):
        return texts.get(value, value)
    if isinstance(value, BaseModel):
        fields = {
            key: new
            for key, old in vars(value).items()
            if (new := _with_strings_replaced(old, texts)) is not old
        }
        return value.model_copy(update=fields) if fields else value
    if isinstance(value, dict):
        return {
            _with_strings_replaced(key, texts): _with_strings_replaced(each, texts)
            for key, each in value.items()
        }
    if type(value) in (list, tuple) and value and type(value[0]) is not float:
        return type(value)(_with_strings_replaced(each, texts) for each in value)
    return value
