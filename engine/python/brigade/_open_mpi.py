"""Which interfaces Open MPI must avoid, and whether it can use UCX.

As a script, given libmpi, this prints the interfaces that Open MPI is configured to leave alone.
"""

import ctypes
import os
import subprocess
import sys

_INCLUDE, _EXCLUDE = "btl_tcp_if_include", "btl_tcp_if_exclude"


def avoid(interfaces: list[str], library: str) -> None:
    """Keeps Open MPI's TCP off these interfaces, unless its configuration names those to use.

    It tries each that has an address, and hangs on one that leads back to its own host. Its files
    may hold either list, and it refuses to have both. Another process reads them, since a library
    that has done so does not look at its variables again.
    """
    if not interfaces or any(f"OMPI_MCA_{name}" in os.environ for name in (_INCLUDE, _EXCLUDE)):
        return
    command = [sys.executable, "-I", "-S", __file__, library]
    probe = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=False)
    if excluded := probe.stdout.strip():
        os.environ[f"OMPI_MCA_{_EXCLUDE}"] = ",".join([excluded, *interfaces])


def ucx_lacks_threads() -> bool:
    """Whether there is a UCX, and Open MPI cannot use it under MPI_THREAD_MULTIPLE."""

    class Attributes(ctypes.Structure):
        _fields_ = (("field_mask", ctypes.c_uint64), ("max_thread_level", ctypes.c_int))

    wanted, multiple = Attributes(field_mask=1), 2
    try:
        status = ctypes.CDLL("libucp.so.0").ucp_lib_query(ctypes.byref(wanted))
    except (OSError, AttributeError):  # there is none, or it is older than 1.10
        return False
    return bool(status == 0 and wanted.max_thread_level != multiple)


def _setting(mpi: ctypes.CDLL, name: str) -> str:
    index, handle, size = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_int()
    if mpi.MPI_T_cvar_get_index(name.encode(), ctypes.byref(index)) != 0:
        return ""  # it was built or told to do without TCP
    mpi.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(size))
    value = ctypes.create_string_buffer(size.value + 1)
    mpi.MPI_T_cvar_read(handle, value)
    return value.value.decode()


if __name__ == "__main__":
    _library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    _library.MPI_T_init_thread(0, ctypes.byref(ctypes.c_int()))
    if not _setting(_library, _INCLUDE):
        print(_setting(_library, _EXCLUDE))
