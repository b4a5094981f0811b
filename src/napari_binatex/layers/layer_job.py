"""Splits a layer function into three stages, so that the slow one can run on a worker thread.

The function's body validates the layers and captures their state. `Job.work` computes on arrays
and never accesses a layer. `Job.finish` builds the result layers.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any, get_args

from ..core.progress import track_progress

# napari's layer data tuple: the data, the layer's keywords and the layer type.
type LayerData = tuple[Any, dict[str, Any], str]


@dataclass(frozen=True)
class Call:
    """A call of a public function, without the arguments that equal their defaults."""

    name: str  # Relative to the package, as in "layers.measure".
    arguments: dict[str, Any]
    positional: tuple[str, ...]  # The names of the arguments that are passed without a keyword.


def _record_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
    parameters = inspect.signature(function).parameters
    arguments = {
        name: value
        for name, value in (dict(zip(parameters, args, strict=False)) | kwargs).items()
        if not _is_default(value, parameters[name].default if name in parameters else None)
    }
    required = [name for name, item in parameters.items() if item.default is item.empty]
    return Call(f"layers.{function.__name__}", arguments, tuple(required[: len(args)]))


def _is_default(value: Any, default: Any) -> bool:
    is_scalar = isinstance(value, str | int | float)
    return value is default or (is_scalar and value == default) or (default == () and value == [])


@dataclass(frozen=True)
class Job[T]:
    """Slow `work`, which may run on any thread, and `finish`, which converts its output."""

    work: Callable[[], Any]
    finish: Callable[[Any], T] = lambda output: output
    # The equivalent calls of public functions, for code export.
    calls: tuple[Call, ...] = ()
    # Whether the result is a list with one item for each of `calls`.
    returns_list: bool = False

    def run(self) -> T:
        """Run both stages on this thread."""
        return self.finish(self.work())

    @staticmethod
    def combine(jobs: list[Job[T]]) -> Job[list[T]]:
        """Combine `jobs` into one job that returns the list of their results."""
        return Job(
            lambda: [job.work() for job in track_progress(jobs)],
            lambda outputs: [job.finish(output) for job, output in zip(jobs, outputs, strict=True)],
            tuple(call for job in jobs for call in job.calls),
            returns_list=True,
        )


class layer_function[**P, T]:  # noqa: N801
    """Decorator for a function that returns a Job: a call runs it, and `.job` only prepares it."""

    def __init__(self, prepare: Callable[P, Job[T]]) -> None:
        self._prepare = prepare
        update_wrapper(self, prepare)
        # help() shows the type that a call returns, not Job.
        signature = inspect.signature(prepare)
        result_type = next(iter(get_args(signature.return_annotation)), Any)
        self.__signature__ = signature.replace(return_annotation=result_type)

    def job(self, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Validate the arguments, and return the job without running it."""
        job = self._prepare(*args, **kwargs)
        return replace(job, calls=(_record_call(self._prepare, args, kwargs),), returns_list=False)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.job(*args, **kwargs).run()
