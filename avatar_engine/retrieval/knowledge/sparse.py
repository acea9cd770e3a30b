"""Helpers for sparse rows and sorted arrays, whose cost follows the entries and not the nodes."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from avatar_engine.core.data import Array

_FEW, _WORTH_NARROWING = 64, 32


def row_indices(matrix: sparse.csr_array) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def flat_indices(matrix: sparse.csr_array) -> Array:
    """Where each stored entry would be in the dense matrix, flattened."""
    starts = np.arange(matrix.shape[0]) * matrix.shape[1]
    return np.repeat(starts, np.diff(matrix.indptr)) + matrix.indices


def concat_ranges(starts: Array, sizes: Array) -> Array:
    """The ranges that have these starts and sizes, one after another."""
    ends = sizes.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - (ends - sizes), sizes)


def gather(values: Array, starts: Array, sizes: Array) -> Array:
    """The slices of `values` that have these starts and sizes, one after another."""
    if sizes.sum() <= _FEW * len(sizes):
        return values[concat_ranges(starts, sizes)]
    runs = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.concatenate([values[start:end] for start, end in runs])


def product(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """`left @ right`, for which SciPy would clear arrays as long as `right` is wide."""
    if _WORTH_NARROWING * (right.nnz + 1000) > right.shape[1]:
        return left @ right
    used, column = np.unique(right.indices, return_inverse=True)
    parts = (right.data, column.astype(right.indptr.dtype), right.indptr)
    found = left @ sparse.csr_array(parts, (right.shape[0], len(used)))
    parts = (found.data, used[found.indices], found.indptr)
    return sparse.csr_array(parts, (left.shape[0], right.shape[1]))


def find_sorted(known: Array, sought: Array) -> Array:
    """The index of each of `sought` in the sorted array `known`, or -1."""
    if not len(known):
        return np.full(len(sought), -1)
    place = known.searchsorted(sought)
    return np.where(known.take(place, mode="clip") == sought, place, -1)


def above_cutoff(scores: Array, k: int) -> tuple[Array, Array, Array]:
    """In each row, best first, the scores above the cutoff, which is the one after the first `k`.

    Returns each one's row, column and cutoff.
    """
    count, width = scores.shape
    cutoff = np.zeros(count, np.float32)
    if width > k:  # the maxima of a few blocks give a bound that leaves little to sort
        blocks = min(width, 16 * k)
        peaks = scores[:, : width - width % blocks].reshape(count, -1, blocks).max(axis=1)
        cutoff = np.sort(peaks, axis=1)[:, -k - 1]
    row, column = np.divmod(np.flatnonzero(scores > cutoff[:, None]), max(1, width))
    order = np.lexsort((-scores[row, column], row))
    row, column = row[order], column[order]
    after = np.arange(len(row)) - np.searchsorted(row, row) == k
    cutoff[row[after]] = scores[row[after], column[after]]
    ahead = scores[row, column] > cutoff[row]
    return row[ahead], column[ahead], cutoff[row[ahead]]


def stacked(matrices: Sequence[sparse.csr_array]) -> sparse.csr_array:
    """`sparse.vstack`, without its checks, which take longer than a small stack."""
    sizes = np.concatenate([np.diff(matrix.indptr) for matrix in matrices])
    values, columns = (
        np.concatenate([getattr(m, n) for m in matrices]) for n in ("data", "indices")
    )
    starts = np.append(0, sizes.cumsum()).astype(columns.dtype)
    return sparse.csr_array((values, columns, starts), (len(sizes), matrices[0].shape[1]))
