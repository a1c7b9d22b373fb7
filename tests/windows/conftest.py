import pytest
from support import machine, wine


@pytest.fixture
def windows(linux_with_gcc):
    if wine.missing_tools() or not machine.uv():
        pytest.skip(f"needs uv and {', '.join(wine.TOOLS)}")
    with machine.workspace() as folder:
        yield wine.Windows(folder)
