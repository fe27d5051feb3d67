"""The CPU that the benchmark runs on."""

import os
import platform
from pathlib import Path

from model_modifier.errors import RefusalError


def cpu_facts() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def has_bfloat16() -> bool:
    facts = cpu_facts()
    return not {"avx512_bf16", "bf16"}.isdisjoint(facts.get("flags", facts.get("Features", "")).split())


def describe_cpu() -> str:
    facts = cpu_facts()
    if "model name" not in facts or "cpu family" not in facts:
        return f"{platform.machine()} (part {facts.get('CPU part', 'unknown')})"
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def separate_cores() -> list[int]:
    """One logical CPU of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def choose_cpus(threads: int) -> list[int]:
    """The CPUs that every engine is pinned to: whole cores first, then their second threads."""
    cores = separate_cores()
    cpus = cores + sorted(os.sched_getaffinity(0) - set(cores))
    if threads > len(cpus):
        raise RefusalError(f"this process may use {len(cpus)} CPUs, too few for {threads} threads; lower --threads")
    return cpus[:threads]
