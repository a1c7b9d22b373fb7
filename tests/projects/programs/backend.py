"""A build backend that needs no index. It writes only metadata, from the [project] table.

If the dependencies are dynamic, they are fastembed and ortboot.
"""

import os
import zipfile

import tomllib

WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def metadata(project):
    is_dynamic = "dependencies" in project.get("dynamic", ())
    required = ["fastembed", "ortboot"] if is_dynamic else project.get("dependencies", [])
    rows = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    rows += [f"Requires-Dist: {line}" for line in required]
    for extra, lines in project.get("optional-dependencies", {}).items():
        rows.append(f"Provides-Extra: {extra}")
        for requirement, _, marker in (line.partition(";") for line in lines):
            condition = f"({marker}) and " if marker else ""
            rows.append(f"Requires-Dist: {requirement}; {condition}extra == '{extra}'")
    return "\n".join(rows) + "\n"


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    with open("pyproject.toml", "rb") as file:
        project = tomllib.load(file)["project"]
    stem = f"{project['name']}-{project['version']}"
    wheel = f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(wheel_directory, wheel), "w") as archive:
        for name, text in {"METADATA": metadata(project), "WHEEL": WHEEL, "RECORD": ""}.items():
            archive.writestr(f"{stem}.dist-info/{name}", text)
    return wheel


build_editable = build_wheel
