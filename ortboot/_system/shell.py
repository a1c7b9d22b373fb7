"""Writing steps as commands that the user's shell will read as they were meant."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from typing import Literal

from ortboot._errors import Run, SetVariable, printable
from ortboot._system.host import Host

Shell = Literal["posix", "cmd", "powershell"]

PLAIN_IN_DOUBLE_QUOTES = re.compile(r"[A-Za-z0-9_./:=<>,;*+' \[\]-]+")
PLAIN_ON_WINDOWS = re.compile(r"[A-Za-z0-9_./:=+\\-]+")
# PowerShell takes the typographic single quotes for plain ones.
POWERSHELL_QUOTES = re.compile("['\u2018\u2019\u201a\u201b]")


def detect_shell(host: Host) -> Shell:
    if host.system != "windows" or "MSYSTEM" in host.env:
        return "posix"
    return "cmd" if "PROMPT" in host.env else "powershell"  # only cmd.exe exports its prompt


def format_command(step: Run | SetVariable, shell: Shell) -> str:
    if isinstance(step, SetVariable):
        return _assignment(step, shell)
    if shell == "posix":
        return " ".join(map(_quote_for_posix, step.words))
    line = " ".join(_quote_if_needed(word, shell) for word in step.words)
    if shell == "powershell" and not PLAIN_ON_WINDOWS.fullmatch(step.words[0]):
        return f"& {line}"  # or the quoted program would be a mere string
    return line


def _assignment(step: SetVariable, shell: Shell) -> str:
    name, value = step
    if shell == "cmd":
        return f"set {_quote_if_needed(f'{name}={value}', shell)}"
    if shell == "powershell":
        # From 7.5, an empty string is a value like any other.
        return f"$env:{name} = {_quote_for_powershell(value) if value else '$null'}"
    return f"export {name}={_quote_for_posix(value)}" if value else f"unset {name}"


def _quote_for_posix(word: str) -> str:
    """What a terminal must not be sent is left for printf to make."""
    if "'" in word and PLAIN_IN_DOUBLE_QUOTES.fullmatch(word):  # as in a requirement's marker
        return f'"{word}"'
    pieces = []
    for is_plain, characters in itertools.groupby(word, _is_plain):
        text = "".join(characters)
        if is_plain:
            pieces.append(shlex.quote(text))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or shlex.quote(word)


def _is_plain(character: str) -> bool:
    return character == "\n" or printable(character) == character  # $() would drop a line end


def _quote_if_needed(word: str, shell: Shell) -> str:
    if PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return _quote_for_powershell(word) if shell == "powershell" else _quote_for_cmd(word)


def _quote_for_powershell(word: str) -> str:
    return "'" + POWERSHELL_QUOTES.sub(lambda quote: quote.group() * 2, word) + "'"


def _quote_for_cmd(word: str) -> str:
    # A percent sign is expanded even inside quotes, so it is escaped outside them.
    return '"' + word.replace('"', '""').replace("%", '"^%"') + '"'
