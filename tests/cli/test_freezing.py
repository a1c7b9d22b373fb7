"""What PyInstaller and Nuitka are shown. tests/wheels/test_frozen.py builds real apps."""

import modulefinder
import os
import runpy
import sys
import types

from support import machine

from ortboot._pyinstaller import hook_folders

# A frozen app runs no command of ortboot's and installs nothing, so it does not need these.
NOT_IN_AN_APP = {"__main__", "_cli", "_fix", "_pyinstaller", "_run", "_tune"}


def test_import_statements_lead_to_every_module_that_an_app_needs():
    finder = modulefinder.ModuleFinder(path=[str(machine.REPO)])
    finder.import_hook("ortboot")
    found = {module.__file__ for module in finder.modules.values()}

    package = machine.REPO / "ortboot"
    needed = {
        str(path)
        for path in package.rglob("*.py")
        if path.relative_to(package).with_suffix("").parts[0] not in NOT_IN_AN_APP
    }
    assert needed - found == set()


def test_hook_collects_orts_files_and_the_libraries(working):
    [folder] = hook_folders()
    cufft = working.wheel_file("libcufft.so.11")
    beside = working.write(cufft.with_name("libnvJitLink.so.12"))

    def run_hook():
        hooks = sys.modules["PyInstaller.utils.hooks"] = types.ModuleType("hooks")
        hooks.collect_dynamic_libs = lambda package: [("its libraries", package)]
        names = runpy.run_path(os.path.join(folder, "hook-ortboot.py"))
        return [names["hiddenimports"], names["datas"], names["binaries"]]

    imports, datas, binaries = working.run(run_hook)
    assert imports == ["onnxruntime", "numpy"]
    assert [str(working.capi / "build_and_package_info.py"), "onnxruntime/capi"] in datas
    assert ["its libraries", "onnxruntime"] in binaries
    assert [str(working.wheel_file("libcudnn.so.9")), "nvidia/cudnn/lib"] in binaries
    assert [str(beside), str(cufft.parent.relative_to(working.site))] in binaries
