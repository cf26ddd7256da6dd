"""The least that a step could take: its products and attention, timed alone, and one pass of the update."""

import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

KINDS = {
    "gemm": re.compile(r"aten\.(mm|addmm|bmm|convolution|convolution_backward)\."),
    "attention": re.compile(r"aten\._scaled_dot_product_|torch_attn\._varlen_attn"),
}
GPU_BYTES_PER_S = 3e12


def other_ways(func: Any, args: Any) -> list[Callable[[], object]]:
    """With AMD's AVX-512, oneDNN multiplies over twice as fast as the MKL behind PyTorch's products."""
    if func not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        return []
    left, right = args[-2:]
    if left.is_cuda or left.dtype != torch.float32 or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return []
    return [partial(torch.ops.mkldnn._linear_pointwise, left, right.t(), None, "none", [], None)]


class LibraryCalls(TorchDispatchMode):
    """Counts the calls of those kinds that run under it, and keeps one of each shape to run again."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[tuple[str, str]] = Counter()
        self.calls: dict[tuple[str, str], list[Callable[[], object]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        for kind, pattern in KINDS.items():
            if pattern.match(str(func)):
                shapes = [(each.shape, each.stride()) if torch.is_tensor(each) else each for each in args]
                key = (kind, repr((func, shapes)))
                self.counts[key] += 1
                self.calls.setdefault(key, [call, *other_ways(func, args)])
        return call()


def best_ms(call: Callable[[], object], on_gpu: bool) -> float:
    """On a GPU it is replayed in a graph, since a small product is shorter than its launch."""
    call()
    repeats = 1
    if on_gpu:
        graph, repeats = torch.cuda.CUDAGraph(), 50
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()
        call = graph.replay
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1000 * min(times) / repeats


def measure_floor(
    forward_and_backward: Callable[[], None], update_bytes: int, on_gpu: bool
) -> dict[str, float]:
    """Milliseconds by kind. A CPU's memory is as fast as a large copy shows it to be."""
    library = LibraryCalls()
    with library:
        forward_and_backward()
    floor = dict.fromkeys(KINDS, 0.0)
    with torch.no_grad():
        for key, ways in library.calls.items():
            floor[key[0]] += library.counts[key] * min(best_ms(call, on_gpu) for call in ways)
    if on_gpu:
        return floor | {"update": 1000 * update_bytes / GPU_BYTES_PER_S}
    source, copy = torch.ones(2, 2**25)
    return floor | {
        "update": best_ms(partial(copy.copy_, source), on_gpu) * update_bytes / (2 * source.nbytes)
    }
