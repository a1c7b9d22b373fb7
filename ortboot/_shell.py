"""Writing commands that the user's shell will read as they were meant."""

from __future__ import annotations

from ._host import Host

_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:=+")


def kind(host: Host) -> str:
    if host.system != "windows" or "MSYSTEM" in host.env:
        return "posix"
    return "cmd" if "PROMPT" in host.env else "powershell"  # only cmd.exe exports its prompt


def quote(shell: str, word: str) -> str:
    if word and _PLAIN.issuperset(word if shell == "posix" else word.replace("\\", "")):
        return word
    if shell == "posix":
        return "'" + word.replace("'", "'\"'\"'") + "'"
    if shell == "powershell":  # which takes typographic quotes for plain ones
        return "'" + "".join(c * 2 if c in "'\u2018\u2019\u201a\u201b" else c for c in word) + "'"
    return '"' + word.replace('"', '""').replace("%", '"^%"') + '"'


def command(host: Host, *words: str) -> str:
    shell = kind(host)
    line = " ".join(quote(shell, word) for word in words)
    return f"& {line}" if shell == "powershell" and line.startswith("'") else line


def assign(host: Host, variable: str, value: str) -> str:
    """Set an environment variable, or remove it if the value is empty."""
    shell = kind(host)
    if shell == "cmd":
        return f"set {quote(shell, f'{variable}={value}')}"
    if shell == "powershell":
        text = quote(shell, value)
        return f"$env:{variable} = " + (text if text.startswith("'") else f"'{text}'")
    return f"export {variable}={quote(shell, value)}" if value else f"unset {variable}"
