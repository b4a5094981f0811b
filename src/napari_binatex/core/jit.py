"""numba compilation with a disk cache, and small routines that several kernels share."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import intrinsic

type Kernel = Callable[..., Any]
_GREY_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float32")))
# The increment of SplitMix64: 2^64 divided by the golden ratio.
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@cache
def _hash_package_sources() -> str:
    """Return a digest of all the Python files of this package."""
    digest = blake2b()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _CacheFiles(IndexDataCacheFile):
    """The files of one kernel, which several processes may write at once.

    numba numbers the data files, so two processes can give one name to different signatures. It
    also updates the index first, so a reader can get the code of earlier sources.
    """

    def save(self, key: Any, data: Any) -> None:
        name = self._data_name(int.from_bytes(blake2b(self._dump(key), digest_size=6).digest()))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


class _PackageCache(FunctionCache):
    """A disk cache that any change to the package's sources invalidates.

    numba's default cache checks only the kernel's file, although the compiled code includes
    callees and constants from other files.
    """

    def __init__(self, function: Kernel) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(
            self.cache_path, self._impl.filename_base, _hash_package_sources()
        )


def kernel(function: Kernel) -> Kernel:
    """Compile on first use, release the GIL, and cache on disk where that is possible.

    Never `parallel=True`: on numba's fallback threading layer it aborts the process when
    napari runs a parallel kernel of its own. Use `core.parallel` instead.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # Neither the install nor the home directory is writable.
        dispatcher._cache = _PackageCache(function)
    # Pickle it by name. numba sends a cluster's worker a copy, which has no disk cache.
    dispatcher.__reduce_ex__ = lambda _protocol: function.__qualname__
    return dispatcher


def inline(function: Kernel) -> Kernel:
    """Compile a small function by inlining it into each kernel that calls it."""
    return numba.njit(inline="always", error_model="numpy")(function)


def as_read_only(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a read-only C-contiguous view or copy, so that kernels compile once per dtype."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def as_grey_dtype(array: np.ndarray) -> np.ndarray:
    """Like `as_read_only`, but convert dtypes other than uint8, uint16 and float32 to float64."""
    return as_read_only(array, array.dtype if array.dtype in _GREY_DTYPES else float)


class _CompilationCounter(event.Listener):
    """Counts the compilations in progress, for the status line of the widgets.

    It also pauses the garbage collector, which the compiler's many objects would trigger often.
    """

    active_count = 0
    _was_collecting = False

    def on_start(self, _event: Any) -> None:
        if not self.active_count:
            self._was_collecting = gc.isenabled()
            gc.disable()
        self.active_count += 1

    def on_end(self, _event: Any) -> None:
        self.active_count -= 1
        if not self.active_count and self._was_collecting:
            gc.enable()


compilation_counter = _CompilationCounter()
event.register("numba:compile", compilation_counter)


@inline
def hash64(seed: int, counter: int) -> np.uint64:
    """Return the output at index `counter` of the SplitMix64 generator, in constant time."""
    x = np.uint64(seed) + np.uint64(counter + 1) * SPLITMIX_INCREMENT
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def find_root(parents: np.ndarray, node: int) -> int:
    """Return the root of `node` in a union-find forest, and halve its path."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@intrinsic
def popcount(_typing: Any, word: Any) -> Any:
    """Return the number of set bits in a uint64."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate_code


@intrinsic
def count_trailing_zeros(_typing: Any, word: Any) -> Any:
    """Return the position of the lowest set bit in a uint64, or 64."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate_code
