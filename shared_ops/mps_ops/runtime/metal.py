"""The runtime for Apple GPUs. Nothing else calls ``torch.mps.compile_shader``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .source import as_ascii, place_of_kernel, with_source_lines


class MetalProgram:
    """Metal source, compiled for the ``mps`` device."""

    def __init__(self, source: str) -> None:
        self._source = source
        try:
            self._library = torch.mps.compile_shader(as_ascii(source))
        except (SyntaxError, RuntimeError) as error:
            # Older releases of torch raise a RuntimeError for bad source too.
            if not isinstance(error, SyntaxError) and "Failed to create metal library" not in str(error):
                raise
            raise SyntaxError(with_source_lines(str(error), source)) from None
        # Building a pipeline is slow and can fail even though the source compiled, so each is built once.
        self._pipeline = functools.cache(self._build_pipeline)

    def _build_pipeline(self, name: str) -> Any:
        try:
            pipeline = getattr(self._library, name)
        except RuntimeError as error:
            # Apple's message for this stage names no place in the source.
            message = f"{place_of_kernel(name, self._source)}: {error}"
            raise RuntimeError(with_source_lines(message, self._source)) from None
        if pipeline.thread_execution_width != 32:
            raise RuntimeError(f"{name} needs SIMD groups of 32, not {pipeline.thread_execution_width}.")
        return pipeline

    def _with_grid(self, name: str, groups: Sequence[int], group: Sequence[int]) -> Callable[..., None]:
        pipeline = self._pipeline(name)
        if group[0] * group[1] * group[2] > pipeline.max_threads_per_threadgroup:
            limit = pipeline.max_threads_per_threadgroup
            raise RuntimeError(f"This GPU runs {name} in groups of at most {limit} threads, not {group}.")
        threads = [count * size for count, size in zip(groups, group, strict=True)]
        return functools.partial(pipeline, threads=threads, group_size=list(group))

    def launch(self, name: str, arguments: Sequence[Any], groups: Sequence[int], group: Sequence[int]) -> None:
        """Queue a kernel, with ``groups`` threadgroups of ``group`` threads along three axes."""
        self._with_grid(name, groups, group)(*arguments)

    def bind(
        self, name: str, arguments: Sequence[Any], groups: Sequence[int], group: Sequence[int]
    ) -> Callable[..., None]:
        """Return a function that launches a kernel. It takes the tensors, if any, that come before ``arguments``."""
        queue = self._with_grid(name, groups, group)
        return lambda *tensors: queue(*tensors, *arguments)
