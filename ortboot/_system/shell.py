"""Writing the steps of a fix as commands that the user can paste into a shell.

The standard library quotes only for POSIX shells. `subprocess.list2cmdline` is no help on Windows,
because it leaves the shell's own special characters bare, such as the < in numpy<2.
"""

from __future__ import annotations

import itertools
import os
import re
import shlex
from typing import Literal

from ortboot._errors import Run, SetVariable, printable
from ortboot._system.host import Host

Shell = Literal["posix", "cmd", "powershell"]

SAFE_IN_DOUBLE_QUOTES = re.compile(r"[A-Za-z0-9_./:=<>,;*+' \[\]-]+")
SAFE_ON_WINDOWS = re.compile(r"[A-Za-z0-9_./:=+\\-]+")
# PowerShell takes the typographic single quotes for plain ones.
POWERSHELL_QUOTES = re.compile("['\u2018\u2019\u201a\u201b]")


def detect_shell(host: Host) -> Shell:
    """Guess which shell the user has. Git Bash and MSYS2 on Windows count as POSIX shells."""
    if host.system != "windows" or "MSYSTEM" in host.env:
        return "posix"
    return "cmd" if "PROMPT" in host.env else "powershell"  # Only cmd.exe exports its prompt.


def format_command(step: Run | SetVariable, shell: Shell) -> str:
    """Return the command line that carries out a step in the given shell."""
    if isinstance(step, SetVariable):
        return _format_assignment(step, shell)
    if shell == "posix":
        return " ".join(map(_quote_for_posix, step.words))
    line = " ".join(_quote_for_windows(word, shell) for word in step.words)
    if shell == "powershell" and not SAFE_ON_WINDOWS.fullmatch(step.words[0]):
        return f"& {line}"  # Without the call operator, a quoted program is just a string.
    return line


def _format_assignment(step: SetVariable, shell: Shell) -> str:
    """Return the command that sets a variable, or removes it if the value is empty."""
    name, value = step
    if shell == "cmd":
        return f"set {_quote_for_windows(f'{name}={value}', shell)}"
    if shell == "powershell":
        # From PowerShell 7.5, assigning an empty string no longer removes a variable.
        return f"$env:{name} = {_quote_for_powershell(value) if value else '$null'}"
    return f"export {name}={_quote_for_posix(value)}" if value else f"unset {name}"


def _quote_for_posix(word: str) -> str:
    """Quote a word with shlex, except where the result would be unreadable or unsafe to print."""
    if "'" in word and SAFE_IN_DOUBLE_QUOTES.fullmatch(word):
        # shlex would make a requirement's marker, such as os_name == 'nt', very hard to read.
        return f'"{word}"'
    if all(map(_is_safe_to_print, word)):
        return shlex.quote(word)

    # A path may hold control characters, which must not reach the terminal. The command has printf
    # produce them instead.
    pieces = []
    for is_safe, characters in itertools.groupby(word, _is_safe_to_print):
        text = "".join(characters)
        if is_safe:
            pieces.append(shlex.quote(text))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces)


def _is_safe_to_print(character: str) -> bool:
    # A line end has to be printed as it is, because $(...) would drop it.
    return character == "\n" or printable(character) == character


def _quote_for_windows(word: str, shell: Shell) -> str:
    """Quote a word for cmd.exe or PowerShell, if it needs quotes."""
    if SAFE_ON_WINDOWS.fullmatch(word):
        return word
    if shell == "powershell":
        return _quote_for_powershell(word)
    # cmd.exe expands a percent sign even inside quotes, so that is escaped outside them.
    return '"' + word.replace('"', '""').replace("%", '"^%"') + '"'


def _quote_for_powershell(word: str) -> str:
    return "'" + POWERSHELL_QUOTES.sub(lambda quote: quote.group() * 2, word) + "'"
