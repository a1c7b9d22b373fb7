"""How far `patch` reaches into other processes."""

from pathlib import Path

import pytest
from support.process import told

APP = Path(__file__).with_name("programs") / "app_with_workers.py"
PATCH_AT_THE_TOP = "import ortboot; ortboot.patch(override_cpu=lambda path: True)"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_of_workers_get_the_settings_but_no_address(working, method):
    done = working.command(working.python, APP, method, "settings")
    seen = told(done)
    assert (seen["device_id"], seen["gpu_mem_limit"], done.stderr) == ("1", "1024", "")
    assert "user_compute_stream" not in seen


def test_function_that_cannot_be_sent_is_warned_of_and_the_rest_holds(working):
    done = working.command(working.python, APP, "spawn", "lambda")
    assert told(done) == [None, "1"] and "override_cpu cannot be sent" in done.stderr


def test_worker_that_runs_the_patch_again_keeps_its_own_function(working):
    text = APP.read_text().replace("\nCUDA, CPU =", f"\n{PATCH_AT_THE_TOP}\nCUDA, CPU =")
    working.write(working.home / "app.py", text.replace('assert "onnxruntime" not', 'assert "sys"'))
    done = working.command(working.python, "app.py", "spawn", "lambda")
    assert told(done)[0]["device_id"] == "1" and done.stderr == ""


def test_neither_other_programs_nor_workers_after_unpatch_are_reached(working):
    assert told(working.command(working.python, APP, "spawn", "unpatch")) == ["False", None]
