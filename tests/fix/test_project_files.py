"""Drafts for pip, uv and Poetry, and edits of their files. No installer runs here."""

import io
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement
from support import described
from support.described import CPU_WHEEL, FASTEMBED, target, written

from ortboot._data import nvidia_packages
from ortboot._fix import command
from ortboot._fix.files import stand_in, text
from ortboot._fix.files.declarations import Scope
from ortboot._fix.files.manifest import Manifest
from ortboot._fix.installers import pip, poetry, uv
from ortboot._fix.plan import Refusal
from ortboot._system.packages import Package

INSTALLERS = {"pip": pip, "uv pip": pip, "uv": uv, "poetry": poetry}
ON_535 = target(75, driver=535)
HERE = "sys_platform == 'linux' and platform_machine == 'x86_64'"
ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"
WINDOWS = "sys_platform == 'win32' and platform_machine == 'AMD64'"
CUDA_12, CUDA_13 = "# ortboot: CUDA 12 suits the GPU", "# ortboot: CUDA 13 suits the GPU"
GPU_WHEEL_12 = "onnxruntime-gpu>=1.19,<1.27"
WITH_STAND_IN = {**FASTEMBED, "onnxruntime": Package("1.999+ortboot", ("onnxruntime-gpu",))}


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_for(installer, content, code="ort-cpu-only", on=ON_535, options=(), **installed):
    """Write a project into the working directory, and return the job of curing one problem."""
    installed.setdefault("packages", CPU_WHEEL if code == "ort-cpu-only" else {})
    faulty = installed.pop("faulty", nvidia_packages.STACK)
    installation = described.project(Path.cwd(), installer, content, **installed)
    return described.job(installation, code, on=on, faulty=faulty, **dict(options))


def first_draft(installer, content, *arguments, **more):
    return next(INSTALLERS[installer].drafts(job_for(installer, content, *arguments, **more)))


def to_cuda_12(installer, content, **more):
    return first_draft(installer, content, "driver-too-old", cuda=13, **more)


def edited(draft):
    """Return the new text of the one file that a draft edits."""
    [content] = (step.content for step in draft.writes if not step.purpose)
    return text.decode(content)


def stand_ins(draft):
    """Return the name and the version of each stand-in that a draft writes."""
    return [os.path.basename(step.path).rsplit("-", 4)[0] for step in draft.writes if step.purpose]


def save(draft):
    for path, content in written(draft.writes).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)


def pyproject(*dependencies, more="", python=">=3.11"):
    rows = "".join(f'    "{each}",  # why\n' for each in dependencies)
    head = f'[project]\nname = "app"\nrequires-python = "{python}"\n'
    return f"{head}dependencies = [\n{rows}]\n{more}"


def without_our_lines(content):
    return "".join(line for line in content.splitlines(True) if "# ortboot:" not in line)


@pytest.mark.parametrize(
    "line, revised",
    [
        ("onnxruntime-gpu==1.32.0  # pinned", f"onnxruntime-gpu==1.32.0; {ELSEWHERE}  # pinned"),
        (
            "  Onnxruntime_GPU[cuda] >= 1.27; os_name == 'posix'",
            f"  Onnxruntime_GPU[cuda] >= 1.27; (os_name == 'posix') and ({ELSEWHERE})",
        ),
        ("../ortboot[cu13]", "../ortboot[cu12]"),
        ("-e ./ortboot[onnx, CU13]", "-e ./ortboot[onnx, cu12]"),
        (
            "ortboot[cu13] @ git+https://host/a;b#egg=x",
            "ortboot[cu12] @ git+https://host/a;b#egg=x",
        ),
        ("nvidia-cudnn-cu13==9.29  # why", f"nvidia-cudnn-cu13==9.29; {ELSEWHERE}  # why"),
        ("onnxruntime-gpu==1.23.2", None),
        ("onnxruntime-gpu>=1.27; sys_platform == 'win32'", None),
        ("jax[cu13]", None),
        ("# onnxruntime-gpu==1.32.0 and ortboot[cu13]", None),
    ],
)
def test_requirements_file_no_longer_contradicts_the_fix(line, revised):
    def file(line):
        return f"# é\n\n{line}\n-r more.txt\n"

    # With this driver, no stack of CUDA 13 is left to agree with the line.
    draft = to_cuda_12("pip", file(line), packages={"nvidia-cudnn-cu13": Package("9.29")})
    after = edited(draft) if draft.writes else file(line)
    assert without_our_lines(after) == file(revised or line)


@pytest.mark.parametrize(
    "start, end, encoding",
    [
        ("", "\n", "utf-8"),
        ("", "\r\n", "utf-8"),
        ("\ufeff", "\r\n", "utf-8"),
        ("\ufeff", "\r\n", "utf-16-le"),
        ("\ufeff", "\n", "utf-16-be"),
        ("", "\n", "latin-1"),
    ],
)
def test_requirements_file_keeps_its_encoding_and_line_ends(start, end, encoding):
    def file(content):
        return (start + content.replace("\n", end)).encode(encoding)

    draft = first_draft("pip", file("# é\nonnxruntime\nsix"))
    ours = "".join(f"{each}; {HERE}  {CUDA_12}\n" for each in draft.requirements)
    assert draft.requirements[0] == GPU_WHEEL_12
    assert draft.writes[0].content == file(f"# é\nonnxruntime; {ELSEWHERE}\nsix\n{ours}")


@pytest.mark.parametrize(
    "original, new, expected",
    [
        (b"a\r\nb\r\n", "a\nx\nb\n", b"a\r\nx\r\nb\r\n"),
        (b"a\nb\r\nc", "a\nb\nc\nx\n", b"a\nb\r\nc\nx\n"),
        (b"\xef\xbb\xbfa\r\n", "a\nx", b"\xef\xbb\xbfa\r\nx"),
        (b"", "x\n", b"x\n"),
    ],
)
def test_each_line_keeps_its_own_end(tmp_path, original, new, expected):
    (tmp_path / "file").write_bytes(original)
    assert text.read("file").edited(new) == [("file", expected, original, "")]


@pytest.mark.parametrize(
    "content, words",
    [(b"#" * (text.MAX_BYTES + 1), "larger than 1 MiB"), (b"\xff\xfea", "cannot be read")],
    ids=["huge", "cut short"],
)
def test_requirements_file_that_cannot_be_read(content, words):
    obstacle = command.make_plan(job_for("pip", content)).obstacle
    assert "requirements.txt" in obstacle and words in obstacle


@pytest.mark.parametrize(
    "content", ["onnxruntime-gpu==1.32.0 \\\n    --hash=sha256:ab\n", "-r base.txt\n"]
)
def test_compiled_or_included_file_that_would_undo_the_fix_is_named(tmp_path, content):
    (tmp_path / "base.txt").write_text("-r requirements.txt\nonnxruntime-gpu>=1.27\n")
    with pytest.raises(Refusal, match="would undo a fix") as refusal:
        to_cuda_12("pip", content)
    assert f"\n  {GPU_WHEEL_12}; {HERE}\n" in str(refusal.value)


def test_requirements_file_that_merely_lies_in_the_working_directory_gets_a_remark():
    job = job_for("pip", "onnxruntime-gpu==1.32.0\n", "driver-too-old", cuda=13)
    draft = next(pip.drafts(job._replace(installation=described.installation(13))))
    assert draft.writes == () and "is not edited" in " ".join(draft.remarks)


def test_only_the_requirement_file_that_is_named_is_edited(tmp_path):
    (tmp_path / "gpu.txt").write_text("six\n")
    named = {"requirement_files": (str(tmp_path / "gpu.txt"),)}
    draft = first_draft("pip", "onnxruntime\n", options=named)
    assert draft.writes[0].path == str(tmp_path / "gpu.txt")
    assert edited(draft).startswith(f"six\n{GPU_WHEEL_12}; {HERE}")


def test_environment_of_another_tool_gets_the_lines_to_declare(tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / "pdm.lock").touch()
    with pytest.raises(Refusal, match=f"(?s)a project of PDM.*{GPU_WHEEL_12}"):
        first_draft("pip", "")


def test_gpu_wheel_from_a_url_is_not_replaced_unasked():
    with pytest.raises(Refusal, match="comes from a URL"):
        to_cuda_12("pip", "onnxruntime-gpu @ https://host/a.whl\n")


def test_our_lines_in_a_requirements_file_are_replaced_and_a_second_platforms_are_kept():
    kept = f"six\nonnxruntime-gpu>=1.27; {WINDOWS}  {CUDA_13}\nnvidia-nccl-cu13; {HERE}  # mine\n"
    old = f"onnxruntime-gpu>=1.27; {HERE}  {CUDA_13}\nnvidia-cublas==13.*; {HERE}  {CUDA_13}\n"
    draft = to_cuda_12("pip", old + kept)
    assert edited(draft) == kept + "".join(f"{r}; {HERE}  {CUDA_12}\n" for r in draft.requirements)


@pytest.mark.parametrize(
    "packages, requirements, version",
    [
        (FASTEMBED, "", "1.999"),
        (CPU_WHEEL, "", "1.999"),
        (FASTEMBED, "OnnxRuntime == 1.20.1  # pinned\r\n", "1.20.1"),
        (
            {**CPU_WHEEL, "a": Package("2", ("onnxruntime<1.22; extra=='cpu'",))},
            "a[cpu]",
            "1.21.999",
        ),
        ({}, "onnxruntime; sys_platform == 'darwin'\n", None),
    ],
)
def test_stand_in_satisfies_whoever_asks_for_the_cpu_wheel(packages, requirements, version):
    draft = first_draft("pip", requirements, packages=packages)
    expected = [f"onnxruntime-{version}+ortboot"] if version else []
    assert stand_ins(draft) == expected


def test_working_installation_needs_a_stand_in_once():
    lacking = {"fastembed": FASTEMBED["fastembed"]}
    draft = first_draft("pip", "", None, cuda=12, packages=lacking)
    assert (draft.requirements, stand_ins(draft)) == ((), ["onnxruntime-1.999+ortboot"])
    assert command.is_settled(job_for("pip", "", None, cuda=12, packages=WITH_STAND_IN))


def test_stand_in_holds_only_its_record_and_is_the_same_every_time():
    wheel = stand_in.write("/app", "onnxruntime", "1.32.0", ["a"])
    entries = zipfile.ZipFile(io.BytesIO(wheel.content)).infolist()
    folders = {entry.filename.split("/")[0] for entry in entries}
    assert folders == {"onnxruntime-1.32.0+ortboot.dist-info"}
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}
    assert stand_in.write("/app", "onnxruntime", "1.32.0", ["b"]).path != wheel.path


def test_package_that_needs_a_release_which_cannot_run_is_a_refusal():
    with pytest.raises(Refusal, match=r"a requires onnxruntime>=1\.30"):
        first_draft("pip", "", packages={**CPU_WHEEL, "a": Package("1", ("onnxruntime>=1.30",))})


@pytest.mark.parametrize(
    "pin, wanted, remark",
    [
        ("==1.20.1", "==1.20.1", ""),
        (">=1.21", ">=1.21,<1.27", ""),
        (">=1.30", ">=1.19,<1.27", "The GPU build cannot keep to onnxruntime>=1.30."),
    ],
)
def test_pin_of_the_cpu_wheel_carries_over_if_it_can(pin, wanted, remark):
    draft = first_draft("uv", pyproject(f"onnxruntime{pin}"))
    assert (draft.wheels.needed["onnxruntime-gpu"], "".join(draft.remarks)) == (wanted, remark)


LAYOUTS = [
    '["six", {}, "idna"]  # after',
    '[\n  "six", {},  # shared\n]',
    '[ # top\n  # alone\n  "six",\n\n  {} # its own\n  # last\n]',
    '[\n  "six"\n  , {} # its own\n]',
    "[\n\t'six',\n\t{},\n\t# last\n\t]",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_of_any_layout_keep_their_comments_and_their_meaning(tmp_path, layout):
    before = "[project]\ndependencies = " + layout.format('"onnxruntime"') + "\n"
    (tmp_path / "file").write_text(before)
    manifest, key = Manifest("file"), ("project", "dependencies")
    [line] = (e for e in manifest.declarations(*key) if e.requirement.name == "onnxruntime")
    line.leave_to_others(Scope("linux", "x86_64"))
    manifest.append(*key, items=["a", "b"], comment=CUDA_12)
    assert re.findall("#(?! ortboot:).*", manifest.text) == re.findall("#.*", before)
    kept = tomlkit.parse(before)["project"]["dependencies"].unwrap()
    kept[1] += f"; {ELSEWHERE}"
    assert manifest.array(*key) == [*kept, "a", "b"]

    for line in manifest.declarations(*key):
        line.restore(Scope("linux", "x86_64"))
        if line.is_ours:
            del line.holder[line.key]
    assert tomlkit.parse(manifest.text).unwrap() == tomlkit.parse(before).unwrap()
    assert re.findall("#.*", manifest.text) == re.findall("#.*", before)


@pytest.mark.parametrize(
    "entry",
    [
        '["onnxruntime==1.22.0"]',
        """["onnxruntime; os_name == 'posix' or (os_name == 'nt' and python_version < '3.13')"]""",
        '["onnxruntime @ https://host/a;b.whl"]',
        '{ onnxruntime = "^1.20" }',
        """{ onnxruntime = { version = "1.20", markers = "os_name == 'nt'", optional = true } }""",
    ],
)
@pytest.mark.parametrize("scope", [Scope("linux", "x86_64"), Scope("linux", "x86_64", 10, 13)])
def test_line_that_was_left_to_other_platforms_can_be_restored(tmp_path, entry, scope):
    (tmp_path / "file").write_text(f"a = {entry}\n")
    manifest = Manifest("file")
    manifest.declarations("a")[0].leave_to_others(scope)
    assert "sys_platform != 'linux'" in manifest.text
    manifest.declarations("a")[0].restore(Scope("linux", "x86_64"))
    assert tomlkit.parse(manifest.text).unwrap() == tomlkit.parse(f"a = {entry}").unwrap()


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_manifest_keeps_its_byte_order_mark_and_line_ends(tmp_path, start):
    (tmp_path / "file").write_bytes(f"{start}[a]\r\nb = 1\r\n".encode())
    manifest = Manifest("file")
    manifest.set("c", "d", value=2)
    assert manifest.writes()[0].content == f"{start}[a]\r\nb = 1\r\n\r\n[c]\r\nd = 2\r\n".encode()


@pytest.mark.parametrize("dependency", ["onnxruntime>=1.20", "fastembed"])
def test_second_fix_of_a_requirements_file_has_nothing_to_write(dependency):
    is_indirect = dependency == "fastembed"
    draft = first_draft("pip", f"{dependency}\n", packages=FASTEMBED if is_indirect else CPU_WHEEL)
    save(draft)
    packages = {**WITH_STAND_IN} if is_indirect else {"onnxruntime": WITH_STAND_IN["onnxruntime"]}
    for name, versions in list(draft.wheels.needed.items())[1:]:
        packages[name] = Package(versions.lstrip("=").replace("*", "9"))
    after = Path("requirements.txt").read_text()
    assert command.is_settled(job_for("pip", after, None, cuda=12, packages=packages))


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the line is for earlier Pythons")
def test_requirements_file_is_fixed_for_the_pythons_of_its_line_and_names_the_rest():
    draft = first_draft("pip", "onnxruntime; python_version < '3.14'\n")
    assert f"{GPU_WHEEL_12}; {HERE} and python_version <= '3.13'" in edited(draft)
    assert "This leaves out Python 3.14," in " ".join(draft.remarks)


EXTRAS = "[project.optional-dependencies]\n"


@pytest.mark.parametrize("installer", ["uv", "poetry"])
@pytest.mark.parametrize(
    "content, words",
    [
        ("[project\n", "cannot be parsed: Unexpected character"),
        ("[project]\nname = 'a'\nname = 'b'", "cannot be parsed"),
        ("[project]\nname = 'a'\ndependencies = 'six'", "project.dependencies is not an array"),
        ("project = 1", "project is not a table"),
        ("tool = []\n[project]\nname = 'a'", "tool is not a table"),
        ("dependency-groups = 1\n[project]\nname = 'a'", "dependency-groups is not a table"),
        (pyproject(more=EXTRAS + "gpu = 1"), "project.optional-dependencies.gpu is not an array"),
    ],
)
def test_malformed_manifest_is_refused_with_the_key(installer, content, words):
    plan = command.make_plan(job_for(installer, content, "ort-missing"))
    assert plan.steps == () and "pyproject.toml" in plan.obstacle and words in plan.obstacle


POETRY = '[tool.poetry]\nname = "app"\n\n[tool.poetry.dependencies]\npython = "^3.11"\n'


@pytest.mark.parametrize(
    "version, allowed",
    [
        ('"^1.21"', ["1.21.0", "1.21.1", "1.22.0"]),
        ('"~1.21"', ["1.21.0", "1.21.1"]),
        ('"~1.21.1"', ["1.21.1"]),
        ('"~=1.21"', ["1.21.0", "1.21.1", "1.22.0"]),
        ('"1.21.*"', ["1.21.0", "1.21.1"]),
        ('"1.21.0"', ["1.21.0"]),
        ('">= 1.20, < 1.21"', ["1.20.0"]),
        ('"*"', ["1.20.0", "1.21.0", "1.21.1", "1.22.0"]),
        ('{ version = "1.22.0" }', ["1.22.0"]),
        (
            '[{ version = "1.20.0", markers = "sys_platform == \'darwin\'" }, '
            '{ version = "1.22.0", markers = "sys_platform != \'darwin\'" }]',
            ["1.22.0"],
        ),
        (
            '[{ version = "1.20.0", python = "<3.8" }, { version = "1.22.0", python = ">=3.8" }]',
            ["1.22.0"],
        ),
        (
            '[{ version = "1.20.0", platform = "darwin" }, '
            '{ version = "1.22.0", platform = "linux" }]',
            ["1.22.0"],
        ),
    ],
)
def test_poetrys_version_of_the_cpu_wheel_carries_over(version, allowed):
    draft = first_draft("poetry", f"{POETRY}onnxruntime = {version}\n")
    specifier = Requirement(draft.requirements[0]).specifier
    assert list(specifier.filter(["1.20.0", "1.21.0", "1.21.1", "1.22.0", "1.27.0"])) == allowed
