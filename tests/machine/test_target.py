"""What a driver's file name says, for when the driver is not to be loaded."""

import pytest

from ortboot._machine.target import driver_by_its_name


@pytest.mark.parametrize(
    "release, cuda", [("580.95.05", 13), ("535.104.05", 12), ("470.82.01", 11), ("390.1", None)]
)
def test_release_in_the_links_target(tmp_path, release, cuda):
    (tmp_path / "libcuda.so.1").symlink_to(f"libcuda.so.{release}")
    driver = driver_by_its_name(str(tmp_path / "libcuda.so.1"))
    assert (driver and driver.cuda[0]) == cuda


def test_name_without_a_release(tmp_path):
    assert driver_by_its_name(str(tmp_path / "libcuda.so.1")) is None
