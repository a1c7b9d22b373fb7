"""Windows layouts and faults, with DLLs that mingw builds and Wine's loader loads."""

import ctypes
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import machine, native, oracles
from support.wine import spelt

import ortboot
from ortboot import _binary
from ortboot._binary import fatbin
from ortboot._libraries import ort_problems
from ortboot._system.host import Host
from ortboot._system.ort_install import OrtInstall

pytestmark = pytest.mark.wine
PROVIDER = "site/onnxruntime/capi/onnxruntime_providers_cuda.dll"
LOAD_WITH_ALTERED_SEARCH_PATH = 8
LOAD_LIBRARY_SEARCH_DEFAULT_DIRS = 0x1000


def loads(name, flags=0):
    """Return whether a DLL loads. cuDNN loads its parts like this, with no flags."""
    return bool(ctypes.windll.kernel32.LoadLibraryExW(name, None, flags))


def provider_loads():
    """Return whether the provider loads in the way that ONNX Runtime loads it."""
    return loads(os.path.abspath(PROVIDER), LOAD_WITH_ALTERED_SEARCH_PATH)


def add_ort(windows, cuda=12):
    (windows.site / "packaging").symlink_to(machine.installed("packaging"))
    capi = (windows.home / PROVIDER).parent
    files = native.names(cuda, "windows")
    needs = [files["cublas"], files["cudart"], f"cudnn64_{8 if cuda < 12 else 9}.dll"]
    native.library(
        capi, "onnxruntime_providers_cuda.dll", needs, native.gpu_code(75, section=".nv_fatb")
    )
    native.library(capi, "onnxruntime_providers_shared.dll")
    shutil.copy(capi / "onnxruntime_providers_shared.dll", capi / "onnxruntime_pybind11_state.pyd")
    (capi / "_pybind_state.py").touch()
    (capi.parent / "__init__.py").write_text("__version__ = '1.23.2'\nInferenceSession = None\n")
    return windows


@pytest.fixture
def working(windows):
    native.wheels(windows.site, 12, "windows")
    return add_ort(windows)


@pytest.mark.parametrize("cuda", [11, 12, 13])
def test_wheels_serve_the_provider_and_loads_by_bare_name(windows, cuda):
    native.wheels(add_ort(windows, cuda).site, cuda, "windows")
    late = [native.names(cuda, "windows")["nvrtc-builtins"]]
    late.append("cudnn_cnn_infer64_8.dll" if cuda == 11 else "cudnn_cnn64_9.dll")

    def program():
        before, path = [provider_loads(), *map(loads, late)], os.environ["PATH"]
        ortboot.preload()
        return before, [provider_loads(), *map(loads, late)], path == os.environ["PATH"]

    assert windows.run(program) == [[False] * 3, [True] * 3, True]


def test_process_that_searches_only_the_default_folders(working):
    def program():
        ctypes.windll.kernel32.SetDefaultDllDirectories(LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)
        ortboot.preload()
        return provider_loads()

    assert working.run(program)


@pytest.mark.parametrize(
    "folder, variable, source",
    [
        ("site/torch/lib", "", "torch"),
        ("kit/Library/bin", "CONDA_PREFIX", "conda"),
        ("kit/bin", "CUDA_PATH", "CUDA_PATH"),
        ("kit/bin/x64", "CUDA_PATH_V12_4", "CUDA_PATH_V12_4"),
        ("kit/bin/12.9", "CUDNN_PATH", "CUDNN_PATH"),
        ("kit", "WINEPATH", "PATH"),
    ],
)
def test_layouts(windows, folder, variable, source):
    native.toolkit(add_ort(windows).home / folder, 12, "windows")
    libraries = windows.preload(**{variable or "UNUSED": spelt(windows.home / "kit")})
    assert {(path.parent, how) for path, how in libraries.values()} == {
        (windows.home / folder, source)
    }


def test_program_files_with_several_majors(windows):
    base = add_ort(windows).home / "Program Files ü"
    for major, cuda, cudnn in ((12, "v12.4/bin", "12.9"), (13, "v13.0/bin/x64", "13.0/x64")):
        toolkit = base / "NVIDIA GPU Computing Toolkit/CUDA" / cuda
        native.cuda(lambda _, toolkit=toolkit: toolkit, major, "windows")
        native.cudnn(base / "NVIDIA/CUDNN/v9.14/bin" / cudnn, major, system="windows")
    folder = spelt(base)
    libraries = windows.preload(before=lambda: os.environ.update(PROGRAMFILES=folder))
    assert libraries["cudnn64_9.dll"][0].parent == base / "NVIDIA/CUDNN/v9.14/bin/12.9"
    assert "v12.4" in libraries["cublas64_12.dll"][0].parts


@pytest.mark.large
def test_zlibwapi_is_optional_unless_cudnn_imports_it(windows):
    native.wheels(add_ort(windows, 11).site, 11, "windows")
    native.library(windows.home / "zlib", "zlibwapi.dll")
    assert "zlibwapi.dll" not in windows.preload()
    assert "zlibwapi.dll" in windows.preload({"search_paths": "zlib"})
    needs = ["cudnn_ops_infer64_8.dll", "zlibwapi.dll"]
    native.library(windows.site / "nvidia/cudnn/bin", "cudnn_cnn_infer64_8.dll", needs)
    problem = windows.error(ortboot.preload)
    assert problem["code"] == "library-missing" and "needs zlibwapi.dll" in problem["text"]
    assert "zlibwapi.dll" in windows.preload(WINEPATH=spelt(windows.home / "zlib"))


@pytest.mark.large
def test_errors_126_and_193_name_the_dll_at_fault(working):
    folder = working.site / "nvidia/cudnn/bin"
    native.library(folder, "cudnn_graph64_9.dll", ["middle.dll"])
    native.library(folder, "middle.dll", ["deepest.dll"])
    text = working.error(ortboot.preload)["text"]
    assert "middle.dll needs deepest.dll, which was not found" in text and "error 126" in text
    (folder / "deepest.dll").write_text("<html>")
    problem = working.error(ortboot.preload)
    assert problem["code"] == "library-broken" and "deepest.dll is not a shared" in problem["text"]


def test_error_127_names_the_function_and_the_dll(working):
    """Wine loads a DLL whose import is missing, so the search is called directly."""
    folder = working.site / "nvidia/cudnn/bin"
    shutil.copy(native.library(working.home, "other.dll"), folder / "cudnn_graph64_9.dll")
    path = spelt(folder / "cudnn_ops64_9.dll")

    def culprit():
        from ortboot._system import loader_windows

        return loader_windows._problem_in_imports(path)[:2]

    code, text = working.run(culprit)
    assert code == "library-mismatch" and "cudnn_graph64_9.dll lacks cudnn_graph_works" in text


@pytest.mark.parametrize("reason", ["is truncated", "is for another processor"])
@pytest.mark.large
def test_damaged_dll(working, reason):
    path = working.site / "nvidia/cublas/bin/cublasLt64_12.dll"
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, struct.unpack_from("<I", data, 0x3C)[0] + 4, 0xAA64)
    path.write_bytes(data[:2000] if "truncated" in reason else data)
    assert f"cublasLt64_12.dll {reason}" in working.error(ortboot.preload)["text"]


def test_driver_doctor_and_a_fix_in_the_words_of_cmd(working):
    assert "nvcuda.dll was not found" in working.error(lambda: ortboot.create_session("m"))["text"]
    native.driver(working.home / "driver", system="windows")
    (working.site / "nvidia/cudnn/bin/cudnn_adv64_9.dll").unlink()
    report = working.doctor(WINEPATH=spelt(working.home / "driver"), PROMPT="$P$G", FAKE_ARCH=75)
    [problem] = report["problems"]
    assert report["gpus"][1]["name"] == "Stand-in 1" and "cudnn_adv64_9.dll" in problem["message"]
    assert 'python.exe -m pip install "nvidia-cudnn-cu12==9.*"' in problem["fix"][-1]


def test_check_and_fix_know_the_driver_by_its_file_version(working):
    (working.home / "v.rc").write_text("1 VERSIONINFO FILEVERSION 30,0,14,7212 {}")
    machine.call("x86_64-w64-mingw32-windres", "v.rc", "v.o", cwd=working.home)
    native.library(working.home / "driver", "nvcuda.dll", flags=[str(working.home / "v.o")])
    # This Python has no pip to make a plan with, so only the JSON of `fix` has the requirements.
    for words in (["check"], ["fix", "--dry-run", "--json"]):
        done = working.cli(*words, WINEPATH=spelt(working.home / "driver"))
        said = done.stdout + done.stderr
        assert "driver 472.12 (CUDA 11.4)" in said and "onnxruntime-gpu>=1.15,<1.19" in said


def test_cudnns_parts_are_read_from_it(working):
    folder, opens = working.site / "nvidia/cudnn/bin", {"cudnn_graph": ("heuristic", "new")}
    native.cudnn(folder, system="windows", opens=opens)
    (folder / "cudnn_new64_9.dll").unlink()
    assert "needs cudnn_new64_9.dll," in working.error(ortboot.preload)["text"]


def test_child_never_outlives_its_parent(working):
    native.driver(working.home / "driver", system="windows")
    script = working.script(lambda: ortboot.diagnose(), "parent.py")

    def kill_the_parent():
        parent, log = subprocess.Popen([sys.executable, script]), Path("calls")
        while parent.poll() is None and not (log.exists() and log.read_text()):
            time.sleep(0.1)
        synchronize, kernel32 = 0x100000, ctypes.windll.kernel32
        child = kernel32.OpenProcess(synchronize, False, int(log.read_text().split()[0]))
        before = kernel32.WaitForSingleObject(child, 0)
        parent.kill()
        return before, kernel32.WaitForSingleObject(child, 60_000)

    env = {"WINEPATH": spelt(working.home / "driver"), "FAKE_LOG": "calls"}
    still_running, ended = 0x102, 0
    assert working.run(kill_the_parent, FAKE_DELAY_MS=120_000, **env) == [still_running, ended]


@pytest.mark.large
def test_run_keeps_arguments_and_exit_status(working):
    def app():
        print(provider_loads(), sys.argv[1:])
        sys.exit(7)

    script, driver = working.script(app), spelt(working.home / "driver")
    assert "[driver-missing]" in working.cli("run", script).stderr
    native.driver(working.home / "driver", system="windows")
    for how in ([], ["python"]):
        done = working.cli("run", *how, script, "a b", WINEPATH=driver, FAKE_ARCH=75)
        assert done.returncode == 7 and "True ['a b']" in done.stdout, done.stderr
    assert working.cli("run", "no-such-command").returncode == 127


def test_delay_imports_and_gpu_code_agree_with_pefile(windows):
    (windows.home / "late.def").write_text("LIBRARY cufft64_11.dll\nEXPORTS\nplan\n")
    machine.call("x86_64-w64-mingw32-dlltool", "-d", "late.def", "-y", "late.a", cwd=windows.home)
    source = "int plan(void); int use(void) { return plan(); }"
    source += native.gpu_code(75, "+120", section=".nv_fatb")
    path = native.library(windows.home, "a.dll", ["b.dll"], source, [str(windows.home / "late.a")])
    # GNU ld writes the descriptor but not the directory entry that points to it.
    with oracles.pefile.PE(data=path.read_bytes()) as pe:
        name = pe.get_rva_from_offset(pe.__data__.find(b"cufft64_11.dll"))
        descriptor = pe.get_rva_from_offset(pe.__data__.find(struct.pack("<II", 1, name)))
        pe.OPTIONAL_HEADER.DATA_DIRECTORY[13].VirtualAddress = descriptor
        pe.OPTIONAL_HEADER.DATA_DIRECTORY[13].Size = 32
        data = pe.write()
        end = pe.get_offset_from_rva(descriptor) + 32
    path.write_bytes(data[:end] + bytes(32) + data[end + 32 :])
    oracles.check_pe(path)
    assert _binary.read(str(path)).delayed == ("cufft64_11.dll",)
    assert [*map(str, fatbin.gpu_code(str(path)))] == ["sm_75", "compute_120"]


def test_damage_raises_nothing_else_and_takes_little_memory(windows):
    @oracles.seeded
    @given(st.data())
    def check(data):
        source = native.gpu_code(75, section=".nv_fatb")
        oracles.check_damaged(native.library(windows.home, "a.dll", ["b.dll"], source), data)

    check()


@pytest.mark.parametrize(
    "version, endings",
    [(None, ["it was not found."]), ("14,29,30133", ["is 14.29.30133."]), ("14,44,1", [])],
)
def test_visual_cpp_runtime(windows, version, endings):
    """Wine always has a runtime of its own, so the check is given a made-up tree."""
    home = windows.home
    provider = native.library(home / "capi", "provider.dll", ["MSVCP140.dll"])
    data = bytearray(provider.read_bytes())
    struct.pack_into("BB", data, struct.unpack_from("<I", data, 0x3C)[0] + 26, 14, 44)
    provider.write_bytes(data)
    if version:
        (home / "v.rc").write_text(f"1 VERSIONINFO FILEVERSION {version},0 {{}}")
        machine.call("x86_64-w64-mingw32-windres", "v.rc", "v.o", cwd=home)
        native.library(home / "System32", "msvcp140.dll", flags=[str(home / "v.o")])
    host = Host("windows", "x86_64", {"SYSTEMROOT": str(home)})
    problems = list(ort_problems.msvc_problems(OrtInstall(provider=str(provider)), host))
    assert len(problems) == len(endings)
    for problem, ending in zip(problems, endings):
        assert problem.code == "ort-incompatible" and problem.summary.endswith(ending)
        assert problem.steps == (ort_problems.INSTALL_MSVC_RUNTIME,)
