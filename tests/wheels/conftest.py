import pytest
from support import machine, stacks


@pytest.fixture
def home(linux_with_gcc, no_driver):
    """Return an empty folder for a test's environments."""
    if not machine.uv() or not stacks.can_hide_system_cuda():
        pytest.skip("needs uv, and unshare to hide a system CUDA")
    with machine.workspace() as folder:
        yield folder
