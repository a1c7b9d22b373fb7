"""Run a command with loopback as its only network: unshare --net python offline.py COMMAND."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
WRAPPER = ("unshare", *AS_ROOT, "--net", sys.executable, __file__)

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    os.execvp(sys.argv[1], sys.argv[1:])
