"""diagnose() and `ortboot doctor`."""

import json
import os
import pty
import subprocess

import pytest
from support.process import codes

from ortboot import _placement

KEYS = {
    *("schema_version", "ok", "ortboot", "python", "device_id", "onnxruntime", "driver", "gpus"),
    *("libraries", "smoke", "placement", "notes", "searched", "rejected", "problems"),
}


def test_healthy_machine_fits_one_screen(working):
    done = working.cli("doctor", "--device", "1")
    assert done.returncode == 0 and len(done.stdout.splitlines()) <= 24
    for words in (
        "for CUDA 12",
        "up to CUDA 13.0",
        "Stand-in 1, compute capability 8.6, 3.0 of 8.0 GiB free",
        "wheel: nvidia/cudnn/lib",
        "passed on GPU 1",
    ):
        assert words in done.stdout
    assert working.contexts() == [1]


def test_every_problem_at_once_root_cause_first(working):
    working.wheel_file("libcudnn_cnn.so.9").unlink()
    working.wheel_file("libcurand.so.10").write_bytes(b"")
    done = working.cli("doctor", "--json", "absent.onnx", FAKE_GPUS=0)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and set(report) == KEYS and report["schema_version"] == 1
    assert codes(report) == ["library-broken", "library-missing", "no-device", "bad-model"]
    assert all(set(problem) == {"code", "message", "fix"} for problem in report["problems"])


def test_fixes_agree_with_each_other_when_the_driver_is_too_old(world):
    report = world.add_ort(13).add_driver().doctor(FAKE_VERSION=12040)
    assert codes(report) == ["library-missing", "driver-too-old"]
    assert report["problems"][0]["fix"] == report["problems"][1]["fix"]
    assert "onnxruntime-gpu>=1.19,<1.27" in report["problems"][0]["fix"][-1]


def test_verbose_shows_where_it_looked_and_what_it_turned_down(working):
    working.write("/usr/lib64/libcublas.so.12", "junk")
    done = working.cli("doctor", "-v", ORTBOOT_PATH=working.root / "usr/lib64")
    assert "(ORTBOOT_PATH)" in done.stdout and "libcublas.so.12 is not a shared" in done.stdout
    assert "Looked in" not in working.cli("doctor").stdout


@pytest.mark.parametrize(
    "env, code, words",
    [
        ({"FAKE_ORT": "crash-on-import"}, "crashed", "SIGSEGV) while importing ONNX Runtime"),
        ({"FAKE_ORT": "abort"}, "crashed", "SIGABRT) while running the smoke model"),
        ({"FAKE_ORT": "old-glibc"}, "ort-incompatible", "GLIBC_2.29"),
        ({"FAKE_ORT": "drop-cuda"}, "cpu-fallback", "the stand-in's reason"),
    ],
)
def test_survives_the_runtime_and_keeps_what_it_had_found(working, env, code, words):
    report = working.doctor(**env)
    assert codes(report) == [code] and words in report["problems"][0]["message"]
    assert len(report["gpus"]) == 2 and report["libraries"] and not report["ok"]


def test_hang_gets_a_sign_of_life_then_an_end(working):
    done = working.cli("doctor", "--json", FAKE_ORT="hang", ORTBOOT_TIMEOUT=4)
    assert "still checking" in done.stderr and codes(json.loads(done.stdout)) == ["crashed"]


def test_process_that_keeps_the_childs_pipes_open_is_no_hang(working):
    assert working.doctor(FAKE_ORT="start-daemon", ORTBOOT_TIMEOUT=15)["ok"]


def test_fallback(working):
    done = working.cli("doctor", "--fallback", "cpu", FAKE_GPUS=0)
    assert done.returncode == 0
    assert "passed on the CPU" in done.stdout and "[no-device]" in done.stdout
    assert working.cli("doctor", "--fallback", "cpu", FAKE_ORT="old-glibc").returncode == 1


def test_nothing_installed(world):
    done = world.cli("doctor")
    assert done.returncode == 1 and "[ort-missing]" in done.stdout and not done.stderr


@pytest.mark.parametrize("words", [[], ["doctor", "--device", "-1"], ["doctor", "--nope"], ["run"]])
def test_wrong_call(world, words):
    done = world.cli(*words)
    assert done.returncode == 2 and "usage:" in done.stderr


def test_bad_time_limit_is_a_wrong_call(world):
    done = world.cli("doctor", ORTBOOT_TIMEOUT="soon")
    assert done.returncode == 2 and "ORTBOOT_TIMEOUT" in done.stderr


@pytest.mark.parametrize("env, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(world, env, coloured):
    assert "\033" not in world.cli("doctor").stdout
    ours, theirs = pty.openpty()
    env = {**world.env, "TERM": "xterm", "NO_COLOR": "", **env}
    subprocess.run([world.python, "-m", "ortboot", "doctor"], stdout=theirs, env=env)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert (b"\033[" in terminal.read(1 << 16)) == coloured


def test_ascii_console(working):
    done = working.cli("doctor", "модель.onnx", PYTHONIOENCODING="ascii")
    assert done.returncode == 1 and "\\u043c" in done.stdout and not done.stderr


def test_file_in_the_working_directory_does_not_shadow_the_childs_imports(working):
    working.write(working.home / "elsewhere" / "json.py", "raise SystemExit(9)")
    assert working.run("os.chdir('elsewhere'); tell(ortboot.diagnose().ok)")


@pytest.mark.parametrize("frozen", [False, True])
def test_diagnose(working, frozen):
    ok, text, data, clean = working.run(f"""
        sys.frozen = {frozen}
        report = ortboot.diagnose(open("model.onnx", "rb").read())
        tell([report.ok, str(report), report.to_dict(), "onnxruntime" not in sys.modules])
    """)
    assert ok and text.endswith("works on GPU 0.") and set(data) == KEYS and clean != frozen
    assert sum(data["placement"]["cpu"].values()) >= 3, "the stand-in computes on the CPU"


@pytest.mark.parametrize(
    "lines",
    [
        [
            "Node placements",
            " Node(s) placed on [CUDAExecutionProvider]. Number of nodes: 3",
            *("  Abs (a)", "  Abs ()", "  MemcpyToHost (Memcpy)"),
            " Node(s) placed on [CPUExecutionProvider]. Number of nodes: 1",
            "  Det (/d (1))",
        ],
        [
            " Provider: [CUDAExecutionProvider]: [Abs (a), Abs (), MemcpyToHost (Memcpy), ]",
            " Provider: [CPUExecutionProvider]: [Det (d), ]",
        ],
    ],
)
def test_placement_in_both_forms_of_the_log(lines):
    log = "".join(f"[V:onnxruntime:, x.cc:1 VerifyEachNodeIsAssignedToAnEp] {x}\n" for x in lines)
    assert _placement.summarise(_placement.parse(log)) == {
        "gpu": {"Abs": 2},
        "cpu": {"Det": 1},
        "copies": {"to_cpu": 1, "to_gpu": 0},
    }
