"""What this machine offers: cores, memory, GPUs and network addresses."""

import os
import resource
import shutil
import socket
import subprocess
from collections.abc import Iterable
from itertools import takewhile

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def share_environment(threads: int, gpus: Iterable[str]) -> dict[str, str]:
    """The variables that hold libraries to a process's share of the node."""
    visible = ",".join(dict.fromkeys(gpus))
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) | {"CUDA_VISIBLE_DEVICES": visible}


def memory_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def raise_open_files_limit() -> None:
    """Each gang costs its agent several descriptors, and a node may hold hundreds of gangs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def visible_gpus() -> list[str]:
    """Device names as CUDA_VISIBLE_DEVICES takes them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        # CUDA too stops at the first entry that names no device.
        names = (name.strip() for name in listed.split(","))
        return list(
            takewhile(lambda name: name.startswith(("GPU-", "MIG-")) or name.isdigit(), names)
        )
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        found = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError:
        return []
    return found.stdout.split()


def ipv4_addresses() -> dict[str, str]:
    """The address of each network interface, by its name."""
    import psutil

    return {
        interface: address.address
        for interface, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET
    }


def interface_address(interface: str | None) -> str | None:
    return ipv4_addresses().get(interface) if interface else None
