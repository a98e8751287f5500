"""CUDA graph capture and replay: one launch from the host in place of one for each kernel."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class GraphRecorder:
    """Captures graphs that share one memory pool, so that a new graph allocates no new activations."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._last_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive
        self._compiled_keys: set[Hashable] = set()

    def wrap_function(self, function: Callable[[], Tensor], kernel_key: Hashable) -> Callable[[], Tensor]:
        """Capture `function` on its first call and replay it on every call. It must be idempotent.

        Functions with the same `kernel_key` must launch the same compiled kernels.
        """
        graph = torch.cuda.CUDAGraph()
        outputs: list[Tensor] = []

        def replay_graph() -> Tensor:  # this closure also keeps alive the tensors whose addresses the graph holds
            if not outputs:
                outputs.append(self._capture_graph(graph, function, kernel_key))
            graph.replay()
            return outputs[0].clone()

        return replay_graph

    def _capture_graph(
        self, graph: torch.cuda.CUDAGraph, function: Callable[[], Tensor], kernel_key: Hashable
    ) -> Tensor:
        if kernel_key not in self._compiled_keys:  # kernels are compiled and loaded outside the capture
            function()
            self._compiled_keys.add(kernel_key)
        # torch.cuda.graph would synchronize the device and empty the allocator's cache on every capture.
        with torch.cuda.stream(self._stream):
            # In the default mode, another thread or the garbage collector could invalidate the capture.
            graph.capture_begin(self._last_graph.pool() if self._last_graph else None, capture_error_mode="relaxed")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._last_graph = graph
        return output
