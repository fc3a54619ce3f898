"""With this folder on PYTHONPATH, Lumabri takes Linux for macOS, and loses what macOS lacks."""

import errno
import fcntl
import mmap
import os
import resource
import socket
import struct
import sys

from lumabri import machine

_MISSING = {
    os: "sched_getaffinity fdatasync posix_fadvise posix_fallocate memfd_create pipe2 O_PATH",
    mmap: "MADV_REMOVE MADV_DONTDUMP MADV_DODUMP MADV_HUGEPAGE MAP_POPULATE",
    fcntl: "F_OFD_SETLK",
    socket: "TCP_USER_TIMEOUT TCP_INFO TCP_QUICKACK TCP_KEEPIDLE SO_DOMAIN SOCK_NONBLOCK",
}
_F_PUNCHHOLE, _MADV_REMOVE, _linux_fcntl = 99, mmap.MADV_REMOVE, fcntl.fcntl


def _fcntl(descriptor, command, argument=0):
    if command != _F_PUNCHHOLE:
        return _linux_fcntl(descriptor, command, argument)
    offset, size = struct.unpack("8xqq", argument)
    if offset % 4096 or size % 4096:
        raise OSError(errno.EINVAL, "Invalid argument")
    with mmap.mmap(descriptor, 0) as data:
        return data.madvise(_MADV_REMOVE, offset, size)


def _is_ours():
    """Whether Lumabri itself is calling. psutil may go on reading /proc."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("lumabri")


def _refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")) and _is_ours():
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
    if event == "socket.bind" and str(arguments[1][0]).startswith("127.1."):
        raise OSError(errno.EADDRNOTAVAIL, "Can't assign requested address")
    if event == "resource.setrlimit" and arguments[0] == resource.RLIMIT_AS:
        raise ValueError("current limit exceeds maximum limit")


machine.IS_LINUX = False
for module, names in _MISSING.items():
    for name in names.split():
        vars(module).pop(name, None)
mmap.MADV_DONTNEED = mmap.MADV_NORMAL  # On macOS it is a hint, which clears nothing.
fcntl.fcntl = _fcntl
sys.addaudithook(_refuse)
