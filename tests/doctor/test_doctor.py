"""diagnose() and `ortboot doctor`."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from support import models, native
from support.process import codes

KEYS = {
    *("schema_version", "ok", "ortboot", "python", "device_id", "onnxruntime", "driver", "gpus"),
    *("libraries", "smoke", "placement", "notes", "searched", "rejected", "problems"),
    "cpu_operators",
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
    end = {8: "1.20", 9: "1.20", 10: "1.24"}.get(sys.version_info.minor, "1.27")  # of its wheels
    assert f"onnxruntime-gpu>=1.19,<{end}" in report["problems"][0]["fix"][-1]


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


@pytest.mark.parametrize(
    "env",
    [
        {"FAKE_ORT": "abort"},
        {"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": 5},
        {"FAKE_DELAY_MS": 600_000, "ORTBOOT_TIMEOUT": 5},
    ],
)
def test_fallback_is_tried_after_a_crash_or_a_hang(working, env):
    done = working.cli("doctor", "model.onnx", "--fallback", "cpu", **env)
    assert done.returncode == 0 and "passed on the CPU" in done.stdout
    assert "[crashed]" in done.stdout


def test_fallback_that_crashes_too_or_cannot_load_the_model(working):
    assert working.cli("doctor", "--fallback", "cpu", FAKE_ORT="crash-on-import").returncode == 1
    done = working.cli("doctor", "absent.onnx", "--fallback", "cpu", FAKE_GPUS=0)
    assert done.returncode == 1 and done.stdout.count("[bad-model]") == 1


def test_doctor_does_not_send_the_user_to_the_doctor(working):
    session = "ortboot.create_session('model.onnx')"
    for env in ({"FAKE_ORT": "drop-cuda"}, {}):
        if not env:
            shutil.rmtree(working.site / "nvidia")
        assert "ortboot doctor" in working.error(session, **env)["text"]
        assert "ortboot doctor" not in working.cli("doctor", **env).stdout


@pytest.mark.parametrize("length", [600, 60_000])
def test_logged_reason_keeps_its_end_and_loses_its_colour(working, length):
    said = f"start {'x' * length} the cause\nand its second line"
    [problem] = working.doctor(FAKE_ORT=f"log:{said}")["problems"]
    assert problem["message"].endswith("x the cause\n  and its second line")
    assert "] start x" in problem["message"] and "x1b" not in problem["message"]
    assert (said.splitlines()[0] in problem["message"]) == (length == 600)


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
    assert sum(count for side in ("gpu", "cpu") for count in data["placement"][side].values()) >= 3


def test_report_has_typed_attributes_and_cannot_be_changed(working):
    assert working.run("""
        import dataclasses, pickle
        report = pickle.loads(pickle.dumps(ortboot.diagnose("model.onnx", 1)))
        try: report.smoke = "cpu"
        except dataclasses.FrozenInstanceError:
            tell([report.smoke, report.gpus[1].free_memory, report.onnxruntime.cuda,
                  report.driver.cuda, report.libraries[0].name, report.placement.copies.to_cpu])
    """) == ["gpu", 3 * 2**30, 12, "13.0", "libcudart.so.12", 0]


def test_waiver_is_shown(working):
    done = working.cli("doctor", FAKE_ARCH=61, ORTBOOT_IGNORE="gpu-unsupported")
    assert done.returncode == 0 and "ORTBOOT_IGNORE waives [gpu-unsupported]" in done.stdout


def test_gpu_that_this_process_holds_exclusively(working):
    assert working.run("""
        os.environ["FAKE_EXCLUSIVE_TO"] = str(os.getpid())
        ortboot.create_session("model.onnx")
        tell(ortboot.diagnose().ok)
    """)


def test_each_way_that_a_library_gives_its_version(working):
    sources = {
        "libcudart.so.12": "int cudaRuntimeGetVersion(int *v) { *v = 12040; return 0; }",
        "libnvrtc.so.12": "int nvrtcVersion(int *a, int *b) { *a = 12, *b = 6; return 0; }",
        "libcurand.so.10": "int curandGetProperty(int i, int *v) { *v = 10 - i; return 0; }",
        "libcufft.so.11": "int cufftGetProperty(int i, int *v) { return 1; }",
    }
    for name, source in sources.items():
        native.library(working.wheel_file(name).parent, name, source=source)
    versions = {library["name"]: library["version"] for library in working.doctor()["libraries"]}
    assert [versions[name] for name in sources] == ["12.4", "12.6", "10.9.8", None]


def test_crash_on_import_does_not_hide_the_machines_faults(working):
    report = working.doctor(FAKE_ORT="crash-on-import", FAKE_ARCH=61, FAKE_VERSION=11080)
    assert codes(report) == ["driver-too-old", "gpu-unsupported", "crashed"]
    assert report["gpus"][0]["free_memory"] == 3 * 2**30


def test_memory_of_the_other_gpus_comes_from_nvml(working):
    native.nvml(working.home / "driver")
    other = working.doctor(FAKE_FREE="15")["gpus"][1]
    assert (other["free_memory"], other["total_memory"]) == (5 * 2**30, 9 * 2**30)
    assert working.contexts() == [0]


def test_model_in_bytes_that_is_larger_than_a_pipe(working):
    model = models.matmul()
    model.doc_string = "x" * 2**21
    (working.home / "large.onnx").write_bytes(model.SerializeToString())
    assert working.run("tell(ortboot.diagnose(open('large.onnx', 'rb').read()).ok)")


def test_diagnose_takes_search_paths_and_refuses_a_wrong_option(working):
    (working.site / "nvidia" / "cudnn").rename(working.home / "cudnn")
    without, found, wrong = working.run("""
        tell([ortboot.diagnose().ok, ortboot.diagnose(search_paths="cudnn/lib").ok,
              attempt(ortboot.diagnose, provider_options={"gpu_limit": 1})["code"]])
    """)
    assert (without, found, wrong) == (False, True, "bad-option")


@pytest.mark.parametrize("words", [["--strict"], ["model.onnx", "--strict", "--fallback", "cpu"]])
def test_strict_that_could_never_fail_is_a_wrong_call(working, words):
    assert working.cli("doctor", *words).returncode == 2
