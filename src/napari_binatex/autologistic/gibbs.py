"""The Gibbs sampler, which resamples free pixels from a table of 81 conditional probabilities.

The four sub-lattices (row mod 2, column mod 2) are stored separately and flat, so that a pixel's
neighbours lie at fixed offsets and each loop vectorises. A pixel first compares one random byte
with the top byte of its probability. Only on a tie, with probability 1/256, does it draw 24 more
bits. Random numbers depend only on (seed, sweep, position), not on the thread count.
"""

from functools import partial
from math import ceil
from typing import Literal

import numpy as np
from numpy import uint8, uint32, uint64

from ..core.jit import count_trailing_zeros, hash64, inline, kernel, popcount
from ..core.parallel import get_thread_count, run_parallel
from ..core.phases import UNKNOWN
from ..core.progress import track_progress
from ..core.simd import LANES, TABLE_BYTES, look_up_lanes
from ..core.validation import draw_seed
from .fit_options import DEFAULT_SWEEPS

# Cells per run, resampled together. The scratch arrays must fit in the L1 cache. Random numbers are
# keyed by run, so changing this length changes seeded samples.
_RUN_LENGTH = 2048
# Pixel updates between two cancellation checks.
_UPDATES_PER_STEP = 1 << 27
# Below this many pixels per thread, synchronisation costs more than parallelism saves.
_PIXELS_PER_THREAD = 1 << 21


def sample_torus(
    probabilities: np.ndarray,
    shape: tuple[int, ...],
    foreground_fraction: float,
    rng: np.random.Generator,
    sweeps: int = DEFAULT_SWEEPS,
) -> np.ndarray:
    """Sample an image on a torus, without conditioning pixels."""
    return sample_unknown_pixels(
        probabilities, np.full(shape, UNKNOWN, uint8), foreground_fraction, rng, sweeps, edge="wrap"
    )


def sample_unknown_pixels(
    probabilities: np.ndarray,
    state: np.ndarray,
    foreground_fraction: float,
    rng: np.random.Generator,
    sweeps: int,
    *,
    edge: Literal["wrap", "reflect"],
) -> np.ndarray:
    """Sample the UNKNOWN pixels of `state`, and return the foreground mask.

    They are initialised as foreground with probability `foreground_fraction`, because a constant
    initial state can be absorbing.
    """
    height, width = state.shape
    if edge == "wrap" and (height % 2 or width % 2 or min(height, width) < 4):
        # Otherwise wrapped neighbours would share a sub-lattice.
        pad_widths = [(0, max(4 - axis_length, axis_length % 2)) for axis_length in state.shape]
        state = np.pad(state, pad_widths, constant_values=UNKNOWN)
    random_words = rng.integers(0, 2**64, ceil(state.size / 8), uint64)
    random_bytes = random_words.view(uint8)[: state.size].reshape(state.shape)
    sampled = random_bytes < min(max(round(256 * foreground_fraction), 1), 255)
    free_mask = state == UNKNOWN
    initial = (sampled & free_mask) | (state == 1)
    return _sample_lattices(probabilities, initial, free_mask, edge, sweeps, draw_seed(rng))[
        :height, :width
    ]


def _sample_lattices(
    probabilities: np.ndarray,
    initial: np.ndarray,
    free_mask: np.ndarray,
    edge: Literal["wrap", "reflect"],
    sweeps: int,
    seed: int,
) -> np.ndarray:
    """Run `sweeps` sweeps from (rows, columns) `initial`. Each pass updates one sub-lattice."""
    state = _split_lattices(initial)
    free_cells = _split_lattices(free_mask).reshape(-1)
    ghost_indices, source_indices = _find_ghost_cells(initial.shape, state.shape[1:], edge)
    width = state.shape[2]
    flat_state = state.reshape(-1)
    flat_state[ghost_indices] = flat_state[source_indices]

    # Each probability in 32-bit fixed point: the top byte, and the 24 bits that break ties.
    thresholds = np.rint(
        np.pad(probabilities, (0, TABLE_BYTES - len(probabilities))) * 2.0**32
    ).astype(np.int64)
    top_bytes = np.minimum(thresholds >> 24, 255)
    remainders = thresholds - (top_bytes << 24)
    kernel_args = (flat_state, free_cells, width, top_bytes.astype(uint8), remainders, seed)

    # The runs cover a sub-lattice from its first to its last cell inside the padding.
    run_count = ceil((state[0].size - 2 * width - 2) / _RUN_LENGTH)
    thread_count = min(get_thread_count(), initial.size // _PIXELS_PER_THREAD)
    if thread_count > 1:
        run_ranges = [
            (run_count * k // thread_count, run_count * (k + 1) // thread_count)
            for k in range(thread_count)
        ]
        for pass_index in track_progress(range(4 * sweeps)):
            run_parallel(partial(_resample_runs, *kernel_args, pass_index), run_ranges)
            _copy_cells(flat_state, ghost_indices[pass_index % 4], source_indices[pass_index % 4])
    else:
        sweeps_per_step = max(_UPDATES_PER_STEP // initial.size, 1)
        for first_sweep in track_progress(range(0, sweeps, sweeps_per_step)):
            _run_sweeps(
                *kernel_args,
                first_sweep,
                min(first_sweep + sweeps_per_step, sweeps),
                run_count,
                ghost_indices,
                source_indices,
            )
    return _join_lattices(state, initial.shape)


def _split_lattices(image: np.ndarray) -> np.ndarray:
    """Split `image` into its four sub-lattices, each padded by one cell."""
    lattices = np.zeros((4, *((axis_length + 1) // 2 + 2 for axis_length in image.shape)), uint8)
    _copy_lattices(np.ascontiguousarray(image).view(uint8), lattices, False)
    return lattices


def _join_lattices(lattices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Invert `_split_lattices`."""
    image = np.empty(shape, uint8)
    _copy_lattices(image, lattices, True)
    return image.view(bool)


@kernel
def _copy_lattices(image: np.ndarray, lattices: np.ndarray, to_image: bool) -> None:
    """Copy between (rows, columns) and its (4, rows / 2 + 2, columns / 2 + 2) sub-lattices."""
    for y in range(len(image)):
        for parity in range(2):
            row = image[y, parity:]
            cells = lattices[y % 2 * 2 + parity, y // 2 + 1, 1:]
            for x in range((len(row) + 1) // 2):
                if to_image:
                    row[uint64(2 * x)] = cells[x]
                else:
                    cells[x] = row[uint64(2 * x)]


def _find_ghost_cells(
    shape: tuple[int, ...], lattice_shape: tuple[int, ...], edge: Literal["wrap", "reflect"]
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per sub-lattice, the flat indices of the ghost cells and of their sources."""
    height, width = shape
    column_range = np.arange(-1, width + 1)
    row_range = np.arange(height)
    # The ghost cells at the top, bottom, left and right of the image.
    rows = np.concatenate([np.repeat([-1, height], width + 2), row_range, row_range])
    columns = np.concatenate([column_range, column_range, np.repeat([-1, width], height)])
    source_rows = np.pad(row_range, 1, edge)[rows + 1]
    source_columns = np.pad(np.arange(width), 1, edge)[columns + 1]

    def ravel_indices(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the indices of pixels in the flattened sub-lattices."""
        lattice = y % 2 * 2 + x % 2
        return (lattice * lattice_shape[0] + y // 2 + 1) * lattice_shape[1] + x // 2 + 1

    pairs = np.stack([ravel_indices(rows, columns), ravel_indices(source_rows, source_columns)])
    # Index lists are padded with copies of the unused cell 0 onto itself.
    index_lists = np.zeros((2, 4, len(rows) // 2), np.int64)
    for lattice_index in range(4):
        lattice_pairs = pairs[:, rows % 2 * 2 + columns % 2 == lattice_index]
        index_lists[:, lattice_index, : lattice_pairs.shape[1]] = lattice_pairs
    return index_lists[0], index_lists[1]


@inline
def _fill_random(words: np.ndarray, key: np.uint64) -> None:
    """Fill `words` with hashes of their indices. ufuncs keep 32 bits; operators would widen."""
    low = uint32(key)
    high = uint32(key >> uint64(32))
    for i in range(len(words)):
        x = np.multiply(np.add(uint32(i), low), uint32(0x9E3779B1))
        x = np.bitwise_xor(np.bitwise_xor(x, high), np.right_shift(x, uint32(16)))
        x = np.multiply(x, uint32(0x21F0AAAD))
        x = np.multiply(np.bitwise_xor(x, np.right_shift(x, uint32(15))), uint32(0x735A2D97))
        words[i] = np.bitwise_xor(x, np.right_shift(x, uint32(15)))


@kernel
def _copy_cells(state: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> None:
    """Copy `sources` to `targets` in the flat `state`, to update the ghost cells."""
    for k in range(len(targets)):
        state[targets[k]] = state[sources[k]]


@kernel
def _run_sweeps(
    state: np.ndarray,
    free_mask: np.ndarray,
    width: int,
    top_bytes: np.ndarray,
    remainders: np.ndarray,
    seed: int,
    start: int,
    stop: int,
    run_count: int,
    ghost_indices: np.ndarray,
    source_indices: np.ndarray,
) -> None:
    """Run the sweeps in [start, stop) serially. The ghost and source indices are (4, cells)."""
    for pass_index in range(4 * start, 4 * stop):
        # A literal 0 has its own numba type, which would compile `_resample_runs` a second time.
        _resample_runs(
            state,
            free_mask,
            width,
            top_bytes,
            remainders,
            seed,
            pass_index,
            (0 * run_count, run_count),
        )
        _copy_cells(state, ghost_indices[pass_index % 4], source_indices[pass_index % 4])


@kernel
def _resample_runs(
    state: np.ndarray,
    free_mask: np.ndarray,
    width: int,
    top_bytes: np.ndarray,
    remainders: np.ndarray,
    seed: int,
    pass_index: int,
    run_range: tuple[int, int],
) -> None:
    """Resample a range of runs of `_RUN_LENGTH` cells in sub-lattice `pass_index % 4`.

    `state` and `free_mask` hold the four flattened sub-lattices, with rows of `width`. `top_bytes`
    and `remainders` are (96,): the high 8 and low 24 bits of each neighbourhood's probability.
    """
    size = len(state) // 4
    lattice = pass_index % 4
    # Offsets of the upper and left neighbours, which lie in other sub-lattices.
    row_offset = (lattice // 2 - 1) * width
    column_offset = lattice % 2 - 1
    neighbourhoods = np.zeros(_RUN_LENGTH, uint8)
    thresholds = np.empty(_RUN_LENGTH, uint8)
    random_words = np.empty(_RUN_LENGTH // 4, uint32)
    random_bytes = random_words.view(uint8)
    ties = np.empty(_RUN_LENGTH, uint8)
    tie_words = ties.view(uint64)
    tied_words = np.empty(_RUN_LENGTH // 8 + 1, np.int64)
    pass_seed = hash64(seed, pass_index)
    for run in range(run_range[0], run_range[1]):
        offset = width + 1 + run * _RUN_LENGTH
        length = min(_RUN_LENGTH, size - width - 1 - offset)
        pixels = state[lattice * size + offset :]
        free_cells = free_mask[lattice * size + offset :]
        north = state[(lattice ^ 2) * size + offset + row_offset :]
        west = state[(lattice ^ 1) * size + offset + column_offset :]
        upper_diagonal = state[(lattice ^ 3) * size + offset + row_offset + column_offset :]
        south = north[width:]
        lower_diagonal = upper_diagonal[width:]

        # Find each cell's neighbourhood, and the top byte of its probability.
        for i in range(length):
            vertical = north[i] + south[i]
            horizontal = west[i] + west[i + 1]
            falling = upper_diagonal[i] + lower_diagonal[i + 1]
            rising = upper_diagonal[i + 1] + lower_diagonal[i]
            neighbourhoods[i] = 27 * vertical + 9 * horizontal + 3 * falling + rising
        for i in range(0, length, LANES):
            look_up_lanes(top_bytes, neighbourhoods, thresholds, i)

        # Sample with one random byte. The XOR writes only the free cells, without a branch.
        key = hash64(pass_seed, run)
        _fill_random(random_words[: (length + 3) // 4], key)
        for i in range(length):
            sampled = uint8(random_bytes[i] < thresholds[i])
            pixels[i] ^= (pixels[i] ^ sampled) & free_cells[i]
            ties[i] = uint8(random_bytes[i] == thresholds[i]) & free_cells[i]

        # Collect the 8-cell words that contain a tie, and break each tie with 24 more bits.
        ties[length : length + 7] = 0
        tied_word_count = 0
        for i in range((length + 7) // 8):  # Branchless, to avoid mispredictions.
            tied_words[uint64(tied_word_count)] = i
            tied_word_count += tie_words[i] != 0
        for k in range(tied_word_count):
            word = tie_words[tied_words[k]]
            for _ in range(popcount(word)):
                i = 8 * tied_words[k] + count_trailing_zeros(word) // 8
                pixels[i] = np.int64(hash64(key, i) >> uint64(40)) < remainders[neighbourhoods[i]]
                word &= word - uint64(1)  # Clears the lowest set bit.
