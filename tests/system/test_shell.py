"""Writing the steps of a fix as commands for each shell."""

import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ortboot._errors import Run, SetVariable
from ortboot._system import shell
from ortboot._system.host import Host

AWKWARD = "ab '\"$`\\!*?;&|<>()[]{}#~\n\té%\r\x1b\x9b\u202e\udcff"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@example("sys_platform == 'linux'")
@given(st.lists(st.sampled_from(AWKWARD)).map("".join))
def test_a_real_shell_reads_back_any_word(word):
    line = shell.format_command(Run(("printf", "%s", word)), "posix")
    assert subprocess.check_output(["sh", "-c", line]) == os.fsencode(word)
    assert line.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "env, expected",
    [
        ({"PROMPT": "$P$G"}, '"C:\\Al\'s env\\python.exe" "numpy<2"'),
        ({}, "& 'C:\\Al''s env\\python.exe' 'numpy<2'"),
    ],
)
def test_program_and_arguments_are_quoted_for_windows_shells(env, expected):
    host = Host("windows", "x86_64", env)
    step = Run(("C:\\Al's env\\python.exe", "numpy<2"))
    assert shell.format_command(step, shell.detect_shell(host)) == expected


@pytest.mark.parametrize(
    "kind, value, expected",
    [
        ("posix", "a b", "export NAME='a b'"),
        ("posix", "", "unset NAME"),
        ("cmd", "a;%b%", 'set "NAME=a;"^%"b"^%""'),
        ("cmd", "", "set NAME="),
        ("powershell", "", "$env:NAME = $null"),
        ("powershell", "plain", "$env:NAME = 'plain'"),
        ("powershell", "Al\u2019s", "$env:NAME = 'Al\u2019\u2019s'"),
    ],
)
def test_variable_is_set_or_removed(kind, value, expected):
    assert shell.format_command(SetVariable("NAME", value), kind) == expected
