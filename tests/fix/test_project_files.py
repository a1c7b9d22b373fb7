"""What a draft would write into the files of pip, uv and Poetry. No installer runs here."""

import io
import os
import re
import zipfile
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement
from support import described
from support.described import CPU_WHEEL, FASTEMBED, lock_of, target, torch, written

from ortboot._data import nvidia_packages
from ortboot._fix import command
from ortboot._fix.files import stand_in, text
from ortboot._fix.installers import pip, poetry, uv
from ortboot._fix.plan import Refusal
from ortboot._gpu import names
from ortboot._system.packages import Package

INSTALLERS = {"pip": pip, "uv pip": pip, "uv": uv, "poetry": poetry}
ON_535 = target(75, driver=535)
HERE = "sys_platform == 'linux' and platform_machine == 'x86_64'"
ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"
WINDOWS = "sys_platform == 'win32' and platform_machine == 'AMD64'"
CUDA_12, CUDA_13 = "# ortboot: CUDA 12 suits the GPU", "# ortboot: CUDA 13 suits the GPU"
GPU_WHEEL_12 = "onnxruntime-gpu>=1.19,<1.27"
STAND_IN = "ortboot-wheels/onnxruntime-1.999+ortboot-py3-none-any.whl"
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


def parsed(draft):
    return tomlkit.parse(edited(draft)).unwrap()


def stand_ins(draft):
    return [os.path.basename(step.path) for step in draft.writes if step.purpose]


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


def platforms_of(marker):
    """Return the platforms on which a marker holds."""
    machines = {"linux": "x86_64", "win32": "AMD64", "darwin": "arm64"}
    marker = Requirement(f"a; {marker}").marker
    return [
        system
        for system, machine in machines.items()
        if marker.evaluate({"sys_platform": system, "platform_machine": machine})
    ]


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


@pytest.mark.parametrize("installer", ["uv", "poetry"])
@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_manifest_keeps_its_byte_order_mark_and_line_ends(installer, start):
    before = pyproject("six")
    plain = edited(first_draft(installer, before, "ort-missing"))
    [write] = first_draft(installer, start + before.replace("\n", "\r\n"), "ort-missing").writes
    assert write.content == (start + plain.replace("\n", "\r\n")).encode()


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
    expected = [f"onnxruntime-{version}+ortboot-py3-none-any.whl"] if version else []
    assert stand_ins(draft) == expected


def test_working_installation_needs_a_stand_in_once():
    lacking = {"fastembed": FASTEMBED["fastembed"]}
    draft = first_draft("pip", "", None, cuda=12, packages=lacking)
    assert (draft.requirements, stand_ins(draft)) == ((), [os.path.basename(STAND_IN)])
    assert command.is_settled(job_for("pip", "", None, cuda=12, packages=WITH_STAND_IN))


def test_stand_in_holds_only_its_record_and_is_the_same_every_time():
    wheel = stand_in.write("/app", "onnxruntime", "1.32.0+ortboot")
    entries = zipfile.ZipFile(io.BytesIO(wheel.content)).infolist()
    folders = {entry.filename.split("/")[0] for entry in entries}
    assert folders == {"onnxruntime-1.32.0+ortboot.dist-info"}
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


def test_package_that_needs_a_release_which_cannot_run_is_a_refusal():
    with pytest.raises(Refusal, match=r"a requires onnxruntime>=1\.30"):
        first_draft("pip", "", packages={**CPU_WHEEL, "a": Package("1", ("onnxruntime>=1.30",))})


@pytest.mark.parametrize("installer", ["pip", "uv", "poetry"])
@pytest.mark.parametrize("dependency", ["onnxruntime>=1.20", "fastembed"])
def test_second_fix_has_nothing_to_write(installer, dependency):
    before = f"{dependency}\n" if installer == "pip" else pyproject(dependency)
    packages = FASTEMBED if dependency == "fastembed" else CPU_WHEEL
    draft = first_draft(installer, before, packages=packages)
    save(draft)
    after = Path("requirements.txt" if installer == "pip" else "pyproject.toml").read_text()
    packages = {**WITH_STAND_IN} if dependency == "fastembed" else {}
    if stand_ins(draft):
        packages["onnxruntime"] = WITH_STAND_IN["onnxruntime"]
    for name, versions in list(draft.wheels.needed.items())[1:]:
        packages[name] = Package(versions.lstrip("=").replace("*", "9"))
    assert command.is_settled(job_for(installer, after, None, cuda=12, packages=packages))


def test_uv_keeps_the_cpu_wheel_for_other_machines():
    draft = first_draft("uv", pyproject("fastembed"), packages=FASTEMBED)
    document = parsed(draft)
    ours = [f"{each}; {HERE}" for each in draft.requirements]
    assert document["project"]["dependencies"] == ["fastembed", *ours, "onnxruntime"]
    assert document["tool"]["uv"] == {
        "sources": {"onnxruntime": [{"path": STAND_IN, "marker": HERE}]}
    }
    assert os.path.abspath(STAND_IN) in written(draft.writes)


@pytest.mark.parametrize("installer", ["uv", "poetry"])
def test_second_platform_leaves_the_first_ones_lines(installer):
    windows = target(86, system="windows")
    first = first_draft(installer, pyproject("fastembed"), on=windows, packages=FASTEMBED)
    save(first)
    second = first_draft(installer, edited(first), packages=FASTEMBED)
    before, after = (parsed(each)["project"]["dependencies"] for each in (first, second))
    assert after == before + [f"{each}; {HERE}" for each in second.requirements]
    tool = parsed(second)["tool"][installer]
    table = tool["sources"] if installer == "uv" else tool["group"]["ortboot"]["dependencies"]
    entries = [
        (each.get("path"), platforms_of(each.get("marker") or each["markers"]))
        for each in table["onnxruntime"]
    ]
    real = [(None, ["darwin"])] if installer == "poetry" else []
    assert entries == [(STAND_IN, ["win32"]), (STAND_IN, ["linux"]), *real]


@pytest.mark.parametrize("installer", ["uv", "poetry"])
def test_our_lines_in_a_manifest_are_replaced_exactly(installer):
    before = pyproject("six", f"nvidia-nccl-cu13; {HERE}")
    for_13 = edited(first_draft(installer, before, "ort-missing", on=target(75, driver=580)))
    for_12 = edited(first_draft(installer, before, "ort-missing"))
    assert CUDA_13 in for_13 and edited(to_cuda_12(installer, for_13)) == for_12


@pytest.mark.parametrize(
    "on, python, limit",
    [
        (target(), ">=3.9", " and python_version >= '3.11'"),
        (target(), ">=3.11", ""),
        (target(driver=470), ">=3.11", " and python_version <= '3.11'"),
    ],
)
def test_gpu_build_is_declared_only_for_the_pythons_that_it_suits(on, python, limit):
    draft = first_draft("uv", pyproject("onnxruntime", python=python), on=on)
    cpu, gpu, *_ = parsed(draft)["project"]["dependencies"]
    assert gpu.endswith(f"; {HERE}{limit}")
    opposite = limit.replace(" and", " or").replace(">=", "<").replace("<=", ">")
    assert cpu == f"onnxruntime; {ELSEWHERE}{opposite}"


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


def test_our_extra_follows_to_the_new_cuda():
    draft = to_cuda_12("uv", pyproject("ortboot[cu13,onnx]", "jax[cu13]"))
    assert without_our_lines(edited(draft)) == pyproject("ortboot[cu12,onnx]", "jax[cu13]")


@pytest.mark.parametrize(
    "setting",
    [
        'exclude-dependencies = ["onnxruntime"]',
        "override-dependencies = [\"onnxruntime; os_name == 'x'\"]",
    ],
)
@pytest.mark.parametrize("gpu", ["onnxruntime-gpu", "ortboot[cu12]"])
def test_project_that_is_right_is_left_alone(setting, gpu):
    manifest = pyproject("fastembed", gpu, more=f"[tool.uv]\n{setting}\n")
    ortboot = Package("1", ("onnxruntime-gpu; extra == 'cu12'",))
    packages = {"fastembed": FASTEMBED["fastembed"], "ortboot": ortboot}
    assert command.is_settled(job_for("uv", manifest, None, cuda=12, packages=packages))


def test_override_of_an_earlier_release_gives_way_to_a_stand_in():
    override = f'[tool.uv]\noverride-dependencies = ["onnxruntime; {ELSEWHERE}"]\n'
    draft = first_draft("uv", pyproject("fastembed", more=override), packages=FASTEMBED)
    assert set(parsed(draft)["tool"]["uv"]) == {"sources"}


def test_what_was_installed_by_hand_is_declared():
    packages = {"nvidia-cublas-cu12": Package("12.1.0")}
    draft = first_draft("uv", pyproject(), None, cuda=12, packages=packages, lock="")
    declared = [f"{GPU_WHEEL_12}; {HERE}", f"nvidia-cublas-cu12==12.*; {HERE}"]
    assert (draft.requirements, parsed(draft)["project"]["dependencies"]) == ((), declared)


def test_damage_is_repaired_with_no_change_to_the_project(tmp_path):
    wheels, manifest = {"nvidia-cublas": Package("13.1.0")}, pyproject("onnxruntime-gpu")
    installation = described.project(tmp_path, "uv", manifest, cuda=13, packages=wheels)
    draft = next(uv.drafts(described.job(installation, "library-broken", ["cublas"])))
    assert (draft.writes, draft.requirements) == ((), ("nvidia-cublas==13.1.0",))


def test_described_machines_are_remembered_in_the_manifest():
    machines = {"machines": ((names.read_gpu("T4"), names.read_driver("535")),)}
    draft = first_draft("uv", pyproject(), "ort-missing", options=machines)
    assert parsed(draft)["tool"]["ortboot"] == {"targets": [{"gpu": "T4", "driver": "535"}]}


@pytest.mark.parametrize(
    "torchs, on, is_replaced",
    [
        ((13, "9.19.0"), ON_535, True),
        ((13, "9.19.0"), target(70, driver=580), True),
        ((12, "9.19.0"), target(70, driver=580), False),  # The two have the same name.
        ((12, "9.1.0.70"), target(75, driver=470), False),  # torch would not import with cuDNN 8.
    ],
)
def test_torchs_cudnn_is_replaced_in_a_lock_only_where_torch_can_spare_it(torchs, on, is_replaced):
    beside = {"packages": torch(*torchs), "torch": torchs[0], "faulty": ["cudnn"]}
    draft = first_draft("uv", pyproject("torch"), "ort-missing", on, **beside)
    assert any(name.startswith("nvidia_cudnn") for name in stand_ins(draft)) == is_replaced
    assert any("cudnn" in wheel.name for wheel in draft.wheels.aside) != is_replaced


@pytest.mark.parametrize("driver, is_replaced", [(535, True), (580, False)])
def test_lock_with_both_cudnns_is_settled_if_the_next_sync_could_break_it(driver, is_replaced):
    both = {**torch(13, "9.19.0"), "nvidia-cudnn-cu12": Package("9.29.0")}
    manifest, on = pyproject("torch", "onnxruntime-gpu"), target(75, driver=driver)
    draft = first_draft("uv", manifest, None, on, cuda=12, packages=both, torch=13)
    wheel = "nvidia_cudnn_cu13-9.19.0+ortboot-py3-none-any.whl"
    assert (wheel in stand_ins(draft)) == is_replaced


LAYOUTS = [
    '["six", {}, "idna"]  # after',
    '[\n  "six", {},  # shared\n]',
    '[ # top\n  # alone\n  "six",\n\n  {} # its own\n  # last\n]',
    '[\n  "six"\n  , {} # its own\n]',
    "[\n\t'six',\n\t{},\n\t# last\n\t]",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", ["onnxruntime", "rich"])
def test_arrays_of_any_layout_keep_their_comments_and_their_meaning(layout, other):
    array = layout.format(f'"{other}"')
    before = f'[project]\nname = "app"\nrequires-python = ">=3.11"\ndependencies = {array}\n'
    draft = first_draft("uv", before)
    assert re.findall("#(?! ortboot:).*", edited(draft)) == re.findall("#.*", before)
    kept = tomlkit.parse(before)["project"]["dependencies"].unwrap()
    kept[1] += f"; {ELSEWHERE}" if other == "onnxruntime" else ""
    ours = [f"{each}; {HERE}" for each in draft.requirements]
    assert parsed(draft)["project"]["dependencies"] == kept + ours


EXTRAS, GROUPS = "[project.optional-dependencies]\n", "[dependency-groups]\n"


@pytest.mark.parametrize(
    "more, options, section",
    [
        (EXTRAS + 'docs = ["sphinx"]', {}, "dependencies"),
        (EXTRAS + 'cpu = ["onnxruntime"]\nfast = ["onnxruntime-gpu"]', {}, "fast"),
        (EXTRAS + 'infer = ["onnxruntime"]', {}, "infer"),
        (GROUPS + 'serve = [{ include-group = "x" }, "onnxruntime"]', {}, "serve"),
        (EXTRAS + 'cpu = ["onnxruntime"]', {"extra": "gpu"}, "gpu"),
        (EXTRAS + 'My_GPU = ["six"]', {"extra": "my-gpu"}, "My_GPU"),
        ("", {"group": "cuda"}, "cuda"),
    ],
)
def test_choice_of_section(more, options, section):
    draft = first_draft("uv", pyproject(more=more + "\n"), options=options)
    document = parsed(draft)
    sections = {"dependencies": document["project"]["dependencies"]}
    sections.update(document["project"].get("optional-dependencies", {}))
    sections.update(document.get("dependency-groups", {}))
    ours = f"{GPU_WHEEL_12}; {HERE}"
    assert [name for name, lines in sections.items() if ours in lines] == [section]
    assert sections.get("cpu", ["onnxruntime"]) == ["onnxruntime"]
    assert any("Name that" in each for each in draft.remarks) == (section != "dependencies")


@pytest.mark.parametrize(
    "extras",
    [
        'cpu = ["onnxruntime"]',
        'intel = ["onnxruntime-openvino"]',
        'a = ["onnxruntime-gpu"]\nb = ["onnxruntime-gpu"]',
    ],
)
def test_project_that_does_not_show_where_the_gpu_build_belongs(extras):
    with pytest.raises(Refusal, match="Say so with --extra NAME or --group NAME"):
        first_draft("uv", pyproject(more=f"{EXTRAS}{extras}\n"))


def test_stand_in_for_an_extra_holds_only_with_that_extra():
    job = {"packages": FASTEMBED, "options": {"extra": "gpu"}}
    settings = parsed(first_draft("uv", pyproject("fastembed"), **job))["tool"]["uv"]
    assert settings["sources"]["onnxruntime"] == [
        {"path": STAND_IN, "marker": HERE, "extra": "gpu"}
    ]
    assert settings["conflicts"][0][0] == {"extra": "gpu"}
    with pytest.raises(Refusal, match="Poetry cannot keep it out of just the extra gpu"):
        first_draft("poetry", pyproject("fastembed"), **job)


def test_member_of_a_workspace_that_has_the_cpu_wheel_is_edited(tmp_path):
    member = tmp_path / "libs" / "infer" / "pyproject.toml"
    member.parent.mkdir(parents=True)
    member.write_text(pyproject("onnxruntime").replace('"app"', '"infer"'))
    lock = '[manifest]\nmembers = [\n    "infer",\n]\n\n' + lock_of(CPU_WHEEL)
    lock += '[[package]]\nname = "infer"\nversion = "1"\nsource = { editable = "libs/infer" }\n'
    draft = first_draft("uv", pyproject("infer"), lock=lock)
    assert list(written(draft.writes)) == [str(member)] and GPU_WHEEL_12 in edited(draft)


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
        ("[project]\nname = 'a'\ndependencies = { six = '*' }", "project.dependencies is not an"),
    ],
)
def test_malformed_manifest_is_refused_with_the_key(installer, content, words):
    plan = command.make_plan(job_for(installer, content, "ort-missing"))
    assert plan.steps == () and "pyproject.toml" in plan.obstacle and words in plan.obstacle


def test_dynamic_dependencies_get_the_lines_to_declare():
    with pytest.raises(Refusal, match=f"(?s)has dynamic dependencies.*{GPU_WHEEL_12}"):
        first_draft("uv", '[project]\nname = "app"\ndynamic = ["dependencies"]\n')


POETRY = '[tool.poetry]\nname = "app"\n\n[tool.poetry.dependencies]\npython = "^3.11"\n'


def test_poetrys_own_tables_are_revised():
    before = POETRY + 'onnxruntime = "^1.20"  # why\nonnxruntime-gpu = { version = "^1.27" }\n'
    before += 'ortboot = { path = "../ortboot", extras = ["cu13", "onnx"], develop = true }\n'
    draft = to_cuda_12("poetry", before, packages=CPU_WHEEL)
    table = parsed(draft)["tool"]["poetry"]["dependencies"]
    assert table["onnxruntime"] == {"version": "^1.20", "markers": ELSEWHERE}
    assert table["onnxruntime-gpu"] == {"version": "^1.27", "markers": ELSEWHERE}
    assert table["onnxruntime_gpu"] == {"version": "<1.27,>=1.20", "markers": HERE}
    assert table["ortboot"] == {"path": "../ortboot", "extras": ["cu12", "onnx"], "develop": True}
    assert "  # why\n" in edited(draft)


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


def test_poetrys_extra_lists_the_optional_wheels_and_forgets_the_old_ones():
    options = {"extra": "gpu"}
    for_13 = first_draft("poetry", POETRY, "ort-missing", target(75, driver=580), options)
    draft = to_cuda_12("poetry", edited(for_13), options=options)
    tables = parsed(draft)["tool"]["poetry"]
    assert sorted(tables["extras"]["gpu"]) == sorted(draft.wheels.needed)
    assert tables["dependencies"].pop("python") and all(
        entry["optional"] for entry in tables["dependencies"].values()
    )
    assert set(tables["dependencies"]) == set(draft.wheels.needed)


def test_poetrys_group_that_has_the_gpu_wheel_gets_the_stack():
    before = POETRY + '\n[tool.poetry.group.serve.dependencies]\nonnxruntime-gpu = "*"\n'
    draft = to_cuda_12("poetry", before)
    assert without_our_lines(edited(draft)) == before
    assert "nvidia-cudnn-cu12" in parsed(draft)["tool"]["poetry"]["group"]["serve"]["dependencies"]


def test_poetry_gets_a_stand_in_in_a_group_of_its_own():
    draft = first_draft("poetry", pyproject("fastembed"), packages=FASTEMBED)
    entries = [{"path": STAND_IN, "markers": HERE}, {"version": "*", "markers": ELSEWHERE}]
    group = parsed(draft)["tool"]["poetry"]["group"]["ortboot"]
    assert group == {"dependencies": {"onnxruntime": entries}}
    assert os.path.abspath(STAND_IN) in written(draft.writes)
