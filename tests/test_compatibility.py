"""What programs rely on. Add to these tables; a change to an entry breaks someone's program."""

import inspect
import json
import pickle
import re
import typing
import warnings

import pytest
from support import described, machine, models, native

import ortboot
from ortboot import _errors
from ortboot._doctor.report import Cause
from ortboot._fix import command
from ortboot._fix.installers import pip
from ortboot._system.packages import Package

SIGNATURES = {
    "preload": "(*, search_paths=(), cudnn=True, tensorrt=False, strict=True)",
    "resolve": "(*, search_paths=(), cudnn=True, tensorrt=False)",
    "create_session": "(model, device_id=None, *, provider_options=None, providers=None, "
    "sess_options=None, fallback=None, validate=True, tensorrt=False, search_paths=(), "
    "keep_memory=False, shapes=None)",
    "release_memory": "(session)",
    "provider_options": "(device_id=0, **options)",
    "providers": "(device_id=0, *, fallback=None, **options)",
    "require_gpu": "(session, device_id=None)",
    "is_available": "(device_id=0)",
    "warm_up": "(device_id=None)",
    "patch": "(device_id=None, *, override_cpu=False, provider_options=None, fallback=None, "
    "search_paths=(), keep_memory=False, shapes=None)",
    "unpatch": "()",
    "diagnose": "(model=None, device_id=None, *, provider_options=None, search_paths=())",
}
CODES = {
    *("bad-option", "bad-model", "bad-device-id"),
    *("ort-missing", "ort-cpu-only", "ort-conflict", "ort-incompatible"),
    *("library-broken", "library-missing", "library-mismatch"),
    *("driver-missing", "driver-broken", "driver-too-old"),
    *("no-device", "gpu-unsupported", "forked", "out-of-memory"),
    *("smoke-failed", "crashed", "cpu-fallback"),
    *("process-limit", "restart-needed", "context-lost", "session-failed"),
}
FLAGS = {
    "": {"-h", "--help", "--version"},
    "doctor": {"-h", "--help", "--device", "--json", "--fallback", "-v", "--verbose", "--strict"},
    "tune": {"-h", "--help", "--shape", "--dim", "--inputs", "--threads", "--device", "--json"},
    "check": {"-h", "--help", "--gpu", "--driver", "--tensorrt", "--json"},
    "fix": {
        *("-h", "--help", "--gpu", "--driver", "--tensorrt", "--json"),
        *("--dry-run", "-y", "--yes"),
        *("--extra", "--group", "-r", "--requirement", "--upgrade"),
    },
    "run": {
        "-h",
        "--help",
        "--device",
        "--override-cpu",
        "-m",
        "--option",
        "--fallback",
        "--keep-memory",
        "--shapes",
        "-v",
        "--verbose",
    },
    "env": {"-h", "--help", "--export", "--tensorrt"},
}
VARIABLES = {
    *("ORTBOOT_PATH", "ORTBOOT_IGNORE", "ORTBOOT_TIMEOUT"),
    *("ORTBOOT_RUN", "ORTBOOT_BUNDLE_TENSORRT"),
}
# Each value is replaced by its type, and each list by its first item.
JSON = {
    "schema_version": int,
    "ok": bool,
    "ortboot": str,
    "python": {"version": str, "path": str},
    "device_id": int,
    "onnxruntime": {"version": str, "cuda": int, "path": str},
    "driver": {"version": str, "cuda": str, "path": str},
    "gpus": [
        {
            "id": int,
            "name": str,
            "compute_capability": str,
            "free_memory": int,
            "total_memory": int,
            "uuid": str,
        }
    ],
    "smoke": str,
    "placement": {"gpu": {}, "cpu": {"Abs": int}, "copies": {"to_cpu": int, "to_gpu": int}},
    "cpu_operators": [],
    "notes": [str],
    "searched": [{"path": str, "source": str}],
    "rejected": [{"path": str, "reason": str}],
    "libraries": [{"name": str, "path": str, "source": str, "version": str}],
    "problems": [],
}
CPU_OPERATOR_JSON = {
    **dict.fromkeys(["operator", "cause", "message", "remedy"], str),
    "count": int,
    "costly": bool,
    "newest_opset": int,
}
CAUSES = (
    "opset",
    "quantisation",
    "data-type",
    "attributes",
    "no-kernel",
    "unknown",
    "shape",
    "added",
)
TIMES_JSON = {"median": float, "least": float, "most": float}
RESULT_JSON = {
    **dict.fromkeys(["first_run_ms", "new_shape_ms", "steady_ms"], TIMES_JSON),
    "name": str,
    "device": str,
    "provider_options": {},
    "call": str,
    "rewritten": bool,
    "distance": float,
    "ok": bool,
    "problems": [],
}
TUNE_JSON = {
    "schema_version": int,
    "ok": bool,
    "ortboot": str,
    "device_id": int,
    "problems": [],
    "shapes": [{"x": [int]}],
    "threads": int,
    "results": [RESULT_JSON],
    "best": RESULT_JSON,
    "decided_by": str,
    "message": str,
    "notes": [],
    "cpu_operators": [],
}
CHECK_JSON = {
    "schema_version": int,
    "ok": bool,
    "ortboot": str,
    "target": {
        "gpus": [{"name": str, "compute_capability": str}],
        "driver": {"version": str, "cuda": str},
    },
    "notes": [],
    "problems": [{"code": str, "message": str, "fix": [str]}],
}
FIX_JSON = {
    **CHECK_JSON,
    "message": str,
    "remarks": [],
    "requirements": [str],
    "packages": [{"name": str, "old": type(None), "new": str}],
    "steps": [{"kind": str, "words": [str], "command": str}],
    "steps_done": int,
}


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    return type(value)


def test_public_names():
    expected = {
        *SIGNATURES,
        "OrtbootError",
        "FallbackWarning",
        "Plan",
        "Report",
        "SlowModelWarning",
        "ErrorCode",
        "Device",
        "ProviderOptions",
    }
    assert set(ortboot.__all__) == expected and all(getattr(ortboot, name) for name in expected)
    assert {name for name in dir(ortboot) if name[0] != "_"} == expected
    assert re.fullmatch(r"\d+\.\d+\.\d+", ortboot.__version__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(ortboot, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


def test_codes():
    assert set(_errors.CODES) == CODES


@pytest.mark.parametrize("command", FLAGS)
def test_flags(world, command):
    text = world.cli(*command.split(), "--help").stdout
    assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)) == FLAGS[command]


@pytest.mark.parametrize("words, keys", [(["check"], CHECK_JSON), (["fix", "--dry-run"], FIX_JSON)])
def test_json_of_check_and_fix(world, words, keys):
    done = world.add_pip().cli(*words, "--json", "--gpu", "T4", "--driver", "535")
    assert shape(json.loads(done.stdout)) == keys


POETRY_PROJECT_FIXED_BY_0_4 = """\
[project]
dependencies = ["fastembed", "onnxruntime-gpu (>=1.27) ; sys_platform == \\"linux\\""]

[tool.poetry.group.ortboot.dependencies]
onnxruntime = [
    {path = "ortboot-wheels/onnxruntime-1.32.0+ortboot-py3-none-any.whl", \
markers = "sys_platform == 'linux' and platform_machine == 'x86_64'"},
    {version = "*", markers = "sys_platform != 'linux' or platform_machine != 'x86_64'"},
]
"""


@pytest.mark.parametrize(
    "installer, manifest", [("pip", ""), ("poetry", POETRY_PROJECT_FIXED_BY_0_4)]
)
def test_what_an_earlier_fix_left_behind_is_recognised(tmp_path, installer, manifest):
    packages = {**described.FASTEMBED, "onnxruntime": Package("1.32.0+ortboot")}
    (tmp_path / "ortboot-wheels").mkdir()
    (tmp_path / "ortboot-wheels" / "onnxruntime-1.32.0+ortboot-py3-none-any.whl").touch()
    installed = described.project(tmp_path, installer, manifest, cuda=13, packages=packages)
    job = described.job(installed, None)
    if installer == "pip":  # Only the stand-in is migrated, to one that outlasts an upgrade.
        draft = next(pip.drafts(job))
        assert not draft.requirements and [step.purpose != "" for step in draft.writes] == [True]
    else:
        assert command.is_settled(job)


def test_variables():
    source = "".join(path.read_text("utf-8") for path in machine.REPO.glob("ortboot/**/*.py"))
    assert set(re.findall(r'"(ORTBOOT_\w+)"', source)) == VARIABLES


def test_json_and_to_dict(working):
    driver = working.home / "driver" / "libcuda.so.1"
    driver.rename(driver.with_name("libcuda.so.580.95.05"))
    driver.symlink_to("libcuda.so.580.95.05")
    version = "int cudaRuntimeGetVersion(int *version) { *version = 12040; return 0; }"
    native.library(working.wheel_file("libcudart.so.12").parent, "libcudart.so.12", source=version)
    working.wheel_file("libcufft.so.11").write_text("junk")
    (working.home / "abs.onnx").write_bytes(models.absolute().SerializeToString())
    working.env["ORTBOOT_PATH"] = str(working.site)
    working.env["FAKE_ORT"] = "assigned-to-cpu"
    report = working.doctor("abs.onnx")
    [count] = report["placement"]["cpu"].values()  # an old ORT does not name the operator
    placement = {**report["placement"], "cpu": {"Abs": count}}
    assert shape({**report, "placement": placement, "cpu_operators": []}) == JSON

    def program():
        data = ortboot.diagnose("abs.onnx").to_dict()
        assert data == json.loads(json.dumps(data)), "lists, not tuples"
        return data

    assert working.run(program) == report


@pytest.mark.provider
@pytest.mark.parametrize("release", ["1.32.0"], indirect=True)
def test_json_of_an_operator_on_the_cpu(provider):
    report = provider.doctor(models.save(models.pooling(opset=22), provider))
    assert shape(report["cpu_operators"]) == [CPU_OPERATOR_JSON]
    assert typing.get_args(Cause) == CAUSES


def test_json_of_tune(working):
    model = models.save(models.absolute(rows="rows"), working)
    done = working.tune_once(model, "--json", "--shape=1,64", "--shape=2,64", FAKE_ORT="capture")
    assert shape(json.loads(done.stdout)) == TUNE_JSON


def test_json_when_nothing_is_installed(world, no_driver):
    assert shape(world.doctor()) == {
        **JSON,
        **dict.fromkeys(["onnxruntime", "driver", "placement"], type(None)),
        **{key: [] for key in ("gpus", "notes", "searched", "rejected", "libraries")},
        "problems": [{"code": str, "message": str, "fix": [str]}],
    }


def test_plan_unpacks(working):
    def program():
        plan = ortboot.resolve()
        libraries, [(path, reason)], _notes, [problem] = plan
        (name, file, source), first = libraries[0], libraries[0]
        assert type(plan) is ortboot.Plan and all(type(field) is tuple for field in plan)
        assert (name, file, source) == (first.name, first.path, first.source)
        assert (path, reason) == (plan.rejected[0].path, plan.rejected[0].reason)
        assert isinstance(problem, ortboot.OrtbootError) and type(problem.fix) is tuple
        return plan._fields, name, source, reason, problem.code

    working.wheel_file("libcurand.so.10").write_text("junk")
    assert working.run(program) == [
        ["libraries", "rejected", "notes", "problems"],
        *("libcudart.so.12", "wheel", "is not a shared library", "library-broken"),
    ]


def test_mistake_can_be_pickled():
    with pytest.raises(ortboot.OrtbootError) as caught:
        ortboot.create_session("model.onnx", fallback="gpu")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ortboot.OrtbootError) and isinstance(copy, ValueError)
    assert copy.code == "bad-option" and str(copy) == str(caught.value)


def test_error_and_warning_can_be_pickled(working):
    """They are read in another process than wrote them, as a pool's are."""

    def program():
        with warnings.catch_warnings(record=True) as caught:
            ortboot.create_session("model.onnx", fallback="cpu")
        warning = caught[0].message
        return str(warning), pickle.dumps(warning).hex(), pickle.dumps(warning.cause).hex()

    text, *pickles = working.run(program, CUDA_VISIBLE_DEVICES="")
    warning, error = (pickle.loads(bytes.fromhex(each)) for each in pickles)
    assert type(warning) is ortboot.FallbackWarning and str(warning) == text
    for each in (error, warning.cause):
        assert type(each) is ortboot.OrtbootError and "hides every GPU" in each.message
        assert (each.code, each.fix) == ("no-device", ("unset CUDA_VISIBLE_DEVICES",))


def test_error_that_a_program_makes():
    error = ortboot.OrtbootError("no-device", "What.", fix=["one", "two"])
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, RuntimeError) and copy.args == ("no-device", "What.")
    assert str(copy) == "[no-device] What.\nFix:\n  one\n  two"
