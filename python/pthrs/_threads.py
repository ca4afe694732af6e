"""How many threads a call may usefully run."""

from __future__ import annotations

import math
import os
from functools import cache

# Past this, memory bandwidth and the kernel's page allocator are the limit.
_MOST_THREADS = 16


def default_threads() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cgroup_quota("/") or _MOST_THREADS, _MOST_THREADS)


@cache
def cgroup_quota(filesystem_root: str) -> int | None:
    """The tightest CPU quota, in whole cores, of this process's cgroups and their ancestors."""
    mount = os.path.join(filesystem_root, "sys/fs/cgroup")
    quotas = []
    for line in _words(os.path.join(filesystem_root, "proc/self/cgroup")):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = [step for step in group.split("/") if step]
        for depth in range(len(steps) + 1):
            if controllers:  # cgroup v1
                folder = os.path.join(mount, "cpu", *steps[:depth])
                words = _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
            else:
                words = _words(os.path.join(mount, *steps[:depth], "cpu.max"))
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def _words(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().split()
    except OSError:
        return []
