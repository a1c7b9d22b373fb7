"""Reading this machine's files."""

import os

from ortboot._system import host


def test_the_kernels_own_settings_can_be_read(linux_with_gcc):
    """/proc/sys refuses a large buffer, and WSL is recognised by this file."""
    assert host.read_text("/proc/sys/kernel/osrelease").strip() == os.uname().release


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 2**34)
    assert len(host.read_bytes(str(tmp_path / "large"))) == host.MAX_FILE_BYTES
