"""What a plan does to a project's files, and the commands that go with that."""

import io
import re
import zipfile

import pytest
import tomlkit
from packaging.requirements import Requirement
from support.described import CPU_WHEEL, FASTEMBED, commands, fix, target, torch, written

from ortboot._fix.files import line_ends, stand_in
from ortboot._system.packages import Package

ON_535 = target(75, driver=535)
HERE = "sys_platform == 'linux' and platform_machine == 'x86_64'"
ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def pyproject(*dependencies, more="", python=">=3.11"):
    rows = "".join(f'    "{text}",  # why\n' for text in dependencies)
    return (
        f'[project]\nname = "app"\nrequires-python = "{python}"\ndependencies = [\n{rows}]\n{more}'
    )


def edited(planned):
    [content] = (content for path, content in written(planned).items() if path[-4:] != ".whl")
    return content.decode()


def to_cuda_12(manifest, installer, **more):
    return fix("driver-too-old", on=ON_535, cuda=13, installer=installer, manifest=manifest, **more)


@pytest.mark.parametrize(
    "line, revised",
    [
        ("onnxruntime-gpu==1.32.0  # pinned", "onnxruntime-gpu>=1.19,<1.27  # pinned"),
        (
            "  Onnxruntime_GPU[cuda] >= 1.27; os_name == 'posix'",
            "  Onnxruntime_GPU[cuda]>=1.19,<1.27; os_name == 'posix'",
        ),
        ("../ortboot[cu13]", "../ortboot[cu12]"),
        ("-e ./ortboot[onnx, CU13]", "-e ./ortboot[onnx,cu12]"),
        (
            "ortboot[cu13] @ git+https://host/a;b#egg=x",
            "ortboot[cu12] @ git+https://host/a;b#egg=x",
        ),
        ("nvidia-cudnn-cu13==9.29  # why", "# nvidia-cudnn-cu13==9.29  # why"),
        ("onnxruntime-gpu==1.23.2", None),
        ("onnxruntime-gpu>=1.27; sys_platform == 'win32'", None),
        ("jax[cu13]", None),
        ("# onnxruntime-gpu==1.32.0 and ortboot[cu13]", None),
    ],
)
@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n")])
def test_requirements_file_no_longer_contradicts_the_fix(line, revised, start, end):
    def file(line):
        return f"{start}# é{end}{end}{line}{end}-r more.txt".encode()

    planned = to_cuda_12(file(line), "pip", packages={"nvidia-cudnn-cu13": Package("9.29")})
    assert list(written(planned).values()) == ([file(revised)] if revised else [])


@pytest.mark.parametrize(
    "content, words",
    [
        (b"onnxruntime-gpu==1.32.0 \\\n    --hash=sha256:ab\n", "would undo this"),
        ("onnxruntime-gpu==1.32.0\n".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_requirements_file_that_is_not_to_be_edited_gets_a_remark(content, words):
    planned = to_cuda_12(content, "pip")
    assert planned.steps and not written(planned) and words in planned.remarks[0]


def test_uv_keeps_the_cpu_wheel_for_other_machines():
    before = pyproject("fastembed")
    planned = fix("ort-cpu-only", on=ON_535, packages=FASTEMBED, installer="uv", manifest=before)
    assert (
        edited(planned)
        == f'{before}\n[tool.uv]\noverride-dependencies = ["onnxruntime; {ELSEWHERE}"]\n'
    )
    add, *rest = commands(planned)
    assert add.startswith(
        f'uv add --project /app --no-sync --marker "{HERE}" \'onnxruntime-gpu>=1.19,'
    )
    assert rest == [
        "uv sync --project /app --inexact",
        "uv pip uninstall --python /env/python onnxruntime onnxruntime-gpu",
        "uv sync --project /app --inexact",
    ]


def test_project_for_older_pythons_too_gets_the_gpu_build_only_where_it_has_wheels():
    manifest = pyproject("fastembed", python=">=3.9")
    planned = fix("ort-cpu-only", packages=FASTEMBED, installer="uv", manifest=manifest)
    assert f"{HERE} and python_version >= '3.11'" in commands(planned)[0]
    assert f"{ELSEWHERE} or python_version < '3.11'" in edited(planned)


def test_second_platform_narrows_the_override():
    override = f'[tool.uv]\noverride-dependencies = ["onnxruntime; {ELSEWHERE}"]\n'
    manifest, windows = pyproject("fastembed", more=override), target(86, system="windows")
    planned = fix("ort-cpu-only", on=windows, packages=FASTEMBED, installer="uv", manifest=manifest)
    [text] = tomlkit.parse(edited(planned))["tool"]["uv"]["override-dependencies"]
    machines = [("linux", "x86_64"), ("win32", "AMD64"), ("darwin", "arm64")]
    marker = Requirement(text).marker
    applies = [marker.evaluate({"sys_platform": s, "platform_machine": m}) for s, m in machines]
    assert applies == [False, False, True]


def test_every_declaration_is_revised_in_its_place():
    more = (
        '[project.optional-dependencies]\ncpu = ["onnxruntime"]\ngpu = ["onnxruntime-gpu{}"]\n'
        '[dependency-groups]\ndev = [{{ include-group = "x" }}, "six"{}]\n'
    )
    before = pyproject(
        "ortboot[cu13,onnx]", "onnxruntime>=1", more=more.format(">=1.27", ', "nvidia-cublas"')
    )
    after = pyproject(
        "ortboot[onnx]", f"onnxruntime>=1; {ELSEWHERE}", more=more.format(">=1.19,<1.27", "")
    )
    assert edited(to_cuda_12(before, "uv", packages=CPU_WHEEL)) == after


@pytest.mark.parametrize(
    "setting",
    [
        'exclude-dependencies = ["onnxruntime"]',
        f'override-dependencies = ["onnxruntime; {ELSEWHERE}"]',
    ],
)
@pytest.mark.parametrize("gpu", ["onnxruntime-gpu", "ortboot[cu13]"])
def test_project_that_is_right_is_left_alone(setting, gpu):
    manifest = pyproject("fastembed", gpu, more=f"[tool.uv]\n{setting}\n")
    packages = {"fastembed": FASTEMBED["fastembed"]}
    assert fix(None, cuda=13, packages=packages, installer="uv", manifest=manifest).steps == ()


def test_what_was_installed_by_hand_is_declared():
    packages = {"six": Package("1"), "nvidia-cublas": Package("13.1.0")}
    planned = fix(
        None, cuda=13, packages=packages, installer="uv", manifest=pyproject(), locked=["six"]
    )
    assert planned.requirements == ("onnxruntime-gpu==1.32.0", "nvidia-cublas==13.1.0")


def test_damage_is_repaired_with_no_change_to_the_project():
    wheels = {"nvidia-cublas": Package("13.1.0")}
    planned = fix(
        "library-broken", ["cublas"], cuda=13, packages=wheels, installer="uv", manifest=pyproject()
    )
    assert commands(planned) == [
        "uv sync --project /app --inexact --reinstall-package=nvidia-cublas"
    ]


@pytest.mark.parametrize(
    "torchs, on, is_replaced",
    [
        ((13, "9.19.0"), ON_535, True),
        ((13, "9.19.0"), target(70, driver=580), True),
        ((12, "9.19.0"), target(70, driver=580), False),  # the same name
        ((12, "9.1.0.70"), target(75, driver=470), False),  # torch would not import with cuDNN 8
    ],
)
def test_torchs_cudnn_is_replaced_in_a_lock_only_where_torch_can_spare_it(torchs, on, is_replaced):
    beside = {"packages": torch(*torchs), "torch": torchs[0], "faulty": ["cudnn"]}
    planned = fix("ort-missing", on=on, installer="uv", manifest=pyproject("torch"), **beside)
    overrides = b"".join(written(planned).values())
    assert (b"nvidia-cudnn" in overrides) == is_replaced
    assert ("ortboot-libs" in commands(planned)[-1]) != is_replaced
    assert any(("keeps to the CPU" if is_replaced else "again") in text for text in planned.remarks)


@pytest.mark.parametrize("installer", ["uv", "poetry"])
@pytest.mark.parametrize(
    "content, words",
    [
        ("[project\n", "cannot be parsed: Unexpected character"),
        ("[project]\nname = 'a'\nname = 'b'", "cannot be parsed"),
        ("[project]\n".encode("utf-16"), "cannot be parsed"),
        ("[project]\nname = 'a'\ndependencies = 'six'", "project.dependencies is not an array"),
        ("project = 1", "project is not a table"),
    ],
)
def test_file_that_cannot_be_parsed(installer, content, words):
    planned = fix("ort-missing", installer=installer, manifest=content)
    assert (
        planned.steps == ()
        and "/app/pyproject.toml" in planned.obstacle
        and words in planned.obstacle
    )


OLD_POETRY = """\
[tool.poetry]
name = "app"

[tool.poetry.dependencies]
python = "^3.11"
onnxruntime = {}  # why
ortboot = {{ path = "../ortboot", extras = {}, develop = true }}

[tool.poetry.group.serve.dependencies]
onnxruntime-gpu = "{}"
{}"""


def test_poetrys_own_tables_are_revised():
    before = OLD_POETRY.format('"^1.20"', '["cu13"]', "^1.27", 'nvidia-cublas = "*"\n')
    limited = f'{{version = "^1.20", markers = "{ELSEWHERE} or python_version < \'3.11\'"}}'
    after = OLD_POETRY.format(limited, "[]", ">=1.19,<1.27", "")
    assert edited(to_cuda_12(before, "poetry", packages=CPU_WHEEL)) == after


def test_poetry_gets_a_stand_in_once():
    planned = fix(
        "ort-cpu-only", packages=FASTEMBED, installer="poetry", manifest=pyproject("fastembed")
    )
    wheel = "ortboot-wheels/onnxruntime-1.32.0+ortboot-py3-none-any.whl"
    group = tomlkit.parse(edited(planned))["tool"]["poetry"]["group"]["ortboot"]["dependencies"]
    entries = [{"path": wheel, "markers": HERE}, {"version": "*", "markers": ELSEWHERE}]
    assert group.unwrap() == {"onnxruntime": entries} and f"/app/{wheel}" in written(planned)

    manifest = edited(planned).replace('"fastembed"', '"fastembed", "onnxruntime-gpu"')
    packages = {**FASTEMBED, "onnxruntime": Package("1.32.0+ortboot")}
    assert fix(None, cuda=13, packages=packages, installer="poetry", manifest=manifest).steps == ()


def test_pixi_takes_conda_forges_build_in_place_of_pypis():
    before = '[pypi-dependencies]\nsix = "*"  # why\nonnxruntime-gpu = "*"  # and why\n'
    planned = to_cuda_12(before, "pixi")
    assert edited(planned) == '[pypi-dependencies]\nsix = "*"  # why\n# and why\n'
    assert [line.replace(" --manifest-path /app/pixi.toml", "") for line in commands(planned)] == [
        "pixi workspace system-requirements add cuda 12",
        "pixi add --no-install --platform linux-64 'onnxruntime=*=*cuda*' cuda-version=12",
        "pixi install --environment default",
        "pixi reinstall --environment default onnxruntime",
    ]


@pytest.mark.parametrize(
    "original, edited, expected",
    [
        (b"a\r\nb\r\n", b"a\nx\nb\n", b"a\r\nx\r\nb\r\n"),
        (b"a\nb\r\nc", b"a\nb\nc\nx\n", b"a\nb\r\nc\nx\n"),
        (b"\xef\xbb\xbfa\r\n", b"a\nx", b"\xef\xbb\xbfa\r\nx"),
        (b"a\n", b"a\r\nx\r\n", b"a\nx\n"),
    ],
)
def test_line_ends(original, edited, expected):
    assert line_ends.as_in(original, edited) == expected


def test_stand_in_holds_only_its_record_and_is_the_same_every_time():
    wheel = stand_in.write("/app", "onnxruntime", "1.32.0+ortboot")
    entries = zipfile.ZipFile(io.BytesIO(wheel.content)).infolist()
    assert {entry.filename.split("/")[0] for entry in entries} == {
        "onnxruntime-1.32.0+ortboot.dist-info"
    }
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


LAYOUTS = [
    '["six", {}, "idna"]  # after',
    '[\n  "six", {},  # shared\n]',
    '[ # top\n  # alone\n  "six",\n\n  {} # its own\n  # last\n]',
    '[\n  "six"\n  , {} # its own\n]',
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", ["nvidia-cublas", "rich"])  # the first is to go
def test_arrays_of_any_layout_keep_their_comments_and_their_meaning(layout, other):
    array = layout.format(f'"{other}"')
    before = f'[project]\nname = "app"\ndependencies = {array}\n'
    before += f"[tool.uv]\noverride-dependencies = {array}"
    after = edited(to_cuda_12(before, "uv", packages=FASTEMBED))
    assert re.findall("#.*", after) == re.findall("#.*", before)
    kept = [name for name in ("six", "rich", "idna") if name in array]
    document = tomlkit.parse(after).unwrap()
    assert document["project"]["dependencies"] == kept
    assert document["tool"]["uv"]["override-dependencies"] == [
        *kept,
        f"onnxruntime; {ELSEWHERE} or python_version < '3.11'",
    ]


@pytest.mark.parametrize("driver, is_replaced", [(535, True), (580, False)])
def test_lock_with_both_cudnns_is_settled_if_the_next_sync_could_break_it(driver, is_replaced):
    both = {**torch(13, "9.19.0"), "nvidia-cudnn-cu12": Package("9.29.0")}
    project = {"installer": "uv", "manifest": pyproject("torch", "ortboot[cu12]")}
    planned = fix(None, on=target(75, driver=driver), cuda=12, packages=both, torch=13, **project)
    override = f"nvidia-cudnn-cu13==9.19.0; (platform_system != 'Darwin') and ({ELSEWHERE})"
    assert (override.encode() in b"".join(written(planned).values())) == is_replaced
