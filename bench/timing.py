"""Timing and reporting that the speed benchmarks share."""

import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import jax


def seconds(call, budget=0.3):
    """The least time of repeated calls, and the extra time that the first one took."""
    times = []
    while len(times) < 3 or (sum(times[1:]) < budget and len(times) < 200):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
        if len(times) > 1 and times[-1] > 3 * budget:
            break
    return min(times[1:]), times[0] - min(times[1:])


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    device = jax.devices()[0]
    hardware = f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}"
    versions = ", ".join(f"{package} {version(package)}" for package in ("jax", "dynamax", "hmmlearn"))
    return f"{hardware if device.platform == 'cpu' else device.device_kind}; {versions}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
