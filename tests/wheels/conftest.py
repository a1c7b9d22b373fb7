import pytest
from support import machine, stacks


@pytest.fixture
def home(linux_with_gcc, no_driver):
    """A folder on the cache's file system, where uv can link files instead of copying them."""
    if not machine.uv() or not stacks.can_hide_system_cuda():
        pytest.skip("needs uv, and unshare to hide a system CUDA")
    with machine.workspace() as folder:
        yield folder
