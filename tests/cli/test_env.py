"""`ortboot env`."""

from support import native


def test_env_serves_a_program_without_ortboot(world):
    native.wheels(world.home / "it's here")
    provider = world.add_ort().capi / "libonnxruntime_providers_cuda.so"
    export = world.cli("env", "--export", PYTHONPATH="it's here", LD_LIBRARY_PATH="/kept").stdout
    linked = world.command(
        "sh", "-c", f'{export} ldd "$0"; echo "$LD_LIBRARY_PATH"', provider
    ).stdout
    assert "not found" not in linked and "it's here/nvidia/cudnn" in linked
    assert linked.endswith(":/kept\n")
    failed = world.cli("env")
    assert (failed.returncode, failed.stdout) == (1, "") and "[library-missing]" in failed.stderr
