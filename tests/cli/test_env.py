"""`ortboot env`, as a shell and a terminal see it."""

import contextlib
import os
import pty
import subprocess

import pytest
from support import native

# These lines of shell use the output of the command that is their arguments.
USE_VALUE = 'export LD_LIBRARY_PATH="$("$@")"'
USE_COMMAND = 'eval "$("$@" --export)"'


def test_env_serves_a_program_without_ortboot(world):
    native.wheels(world.home / "it's here")
    provider = world.add_ort().capi / "libonnxruntime_providers_cuda.so"
    export = world.cli("env", "--export", PYTHONPATH="it's here", LD_LIBRARY_PATH="/kept").stdout
    linked = world.command(
        "sh", "-c", f'{export} ldd "$0"; echo "$LD_LIBRARY_PATH"', provider
    ).stdout
    assert "not found" not in linked and "it's here/nvidia/cudnn" in linked
    assert linked.endswith(":/kept\n")
    failed = world.cli("env")
    assert (failed.returncode, failed.stdout) == (1, "") and "[library-missing]" in failed.stderr


def test_folders_come_in_the_order_of_the_search(working):
    """cuDNN is loaded last, but here its folder is the first to be searched."""
    native.cudnn(working.home / "chosen")
    folders = working.cli("env", ORTBOOT_PATH=working.home / "chosen").stdout.split(":")
    assert folders[0] == str(working.home / "chosen") and "/nvidia/" in folders[1]


@pytest.mark.parametrize(
    "name, use",
    [
        (b"caf\xe9 " + "库".encode() + b" a\x1b[2Jb", USE_VALUE),
        (b"caf\xe9", USE_COMMAND),
        ("库".encode(), USE_COMMAND),
        (b"a\x1b[2Jb", USE_COMMAND),
    ],
    ids=["value", "export-latin-1", "export-utf-8", "export-escape"],
)
def test_folder_with_an_awkward_name(world, name, use):
    native.wheels(world.home / os.fsdecode(name))
    provider = world.add_ort().capi / "libonnxruntime_providers_cuda.so"
    env = {"PYTHONPATH": os.fsdecode(name), "PYTHONIOENCODING": "ascii"}
    words = (f'{use}; ldd "$0"', provider, world.python, "-m", "ortboot", "env")
    linked = world.command("sh", "-c", *words, **env).stdout
    assert "not found" not in linked and "nvidia/cudnn/lib/libcudnn.so.9" in linked


@pytest.mark.parametrize("words", ["env", "env --export", "doctor -v"])
def test_terminal_is_sent_no_control_character_from_a_name(working, words):
    native.toolkit(working.home / "a\x1b[2Jb")
    env = {**working.env, "NO_COLOR": "1", "ORTBOOT_PATH": str(working.home / "a\x1b[2Jb")}
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [working.python, "-m", "ortboot", *words.split()], stdout=theirs, env=env
    ):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while True:  # Reading raises once the other end is closed.
                shown += terminal.read(4096)
    assert b"[2Jb" in shown and b"\x1b" not in shown
