"""Where a step goes on the GPU, from the kernels that Nsight Systems saw."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

from outcomes import require

# The first that matches a kernel's name. Attention's kernels are built from a GEMM library, and say so.
PATTERNS = {
    "update": r"dstrain::.*(Update>|::(Squares|Total|Plan)\b)",
    "other": r"dstrain::",
    "collectives": r"(?i)nccl",
    "attention": r"(?i)flash|fmha|sdpa",
    "gemm": r"(?i)gemm|gemv|nvjet|cutlass|xmma|splitk|fprop|dgrad|wgrad|convolve|winograd",
}
# Where kernels overlap, the time goes to the first kind. So a collective counts only while nothing else runs.
KINDS = ("gemm", "attention", "other", "update", "collectives", "idle")
ONCE_A_STEP = re.compile(r"dstrain::.*::Plan\b")


def tracer(database: Path) -> list[str]:
    """The words before a command that make it leave `database`, whose name ends in .sqlite."""
    options = [
        "--trace=cuda",
        "--cuda-graph-trace=node",
        "--sample=none",
        "--cpuctxsw=none",
        "--export=sqlite",
    ]
    return ["nsys", "profile", *options, f"--output={database.with_suffix('')}"]


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in PATTERNS.items() if re.search(pattern, kernel)), "other")


def read_trace(database: Path, last_steps: int) -> dict[str, float]:
    """Mean milliseconds a step by kind. They add up to the step."""
    with closing(sqlite3.connect(database)) as tables:
        names = dict(tables.execute("SELECT id, value FROM StringIds"))
        query = 'SELECT start, "end", demangledName FROM CUPTI_ACTIVITY_KIND_KERNEL ORDER BY start'
        kernels = tables.execute(query).fetchall()
    kinds = {name: kind_of(names[name]) for name in {name for _, _, name in kernels}}
    markers = {name for name in kinds if ONCE_A_STEP.search(names[name])}
    marks = [start for start, _, name in kernels if name in markers]
    require(len(marks) > last_steps, f"the trace has {len(marks)} steps, and needs more than {last_steps}")
    now, last = marks[-1 - last_steps], marks[-1]

    edges = [
        (time, change, kinds[name])
        for *times, name in kernels
        for time, change in zip(times, (1, -1), strict=True)
    ]
    running, spent = Counter({"idle": 1}), dict.fromkeys(KINDS, 0)
    for time, change, kind in sorted(edges):
        until = min(max(time, now), last)
        spent[next(kind for kind in KINDS if running[kind] > 0)] += until - now
        running[kind] += change
        now = until
    return {kind: nanoseconds / 1e6 / last_steps for kind, nanoseconds in spent.items()}
