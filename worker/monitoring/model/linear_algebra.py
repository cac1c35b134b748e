"""Linear algebra for kernels. Results do not depend on the batch size, whereas BLAS rounding does."""

import numpy as np

from detectors.jit.decorators import inline_kernel
from detectors.jit.simd import FLOAT64_LANES, broadcast, make_prefix_mask, masked_load, masked_store
from worker.readings import BoolArray, Float64Array

ROW_BLOCK_SIZE = 16  # few enough rows for the hardware prefetcher to follow each


def create_implicit_identity(size: int) -> Float64Array:
    """Return a matrix without columns, which `multiply_vector_matrix` takes for the identity and need not read."""
    return np.empty((size, 0))


@inline_kernel
def multiply_vector_matrix(vector: Float64Array, matrix: Float64Array, product: Float64Array) -> None:
    """Write `vector @ matrix` to `product`, summing in a fixed order. `matrix` must be C-ordered."""
    row_count, column_count = matrix.shape
    for row in range(0 if column_count else row_count):
        product[row] = vector[row]
    for first_row in range(0, row_count, ROW_BLOCK_SIZE):
        for start in range(0, column_count, FLOAT64_LANES):
            lane_mask = make_prefix_mask(column_count - start)
            total = masked_load(product, start, lane_mask) if first_row else broadcast(0.0)
            for row in range(first_row, min(first_row + ROW_BLOCK_SIZE, row_count)):
                total = total + vector[row] * masked_load(matrix, row * column_count + start, lane_mask)
            masked_store(product, start, lane_mask, total)


@inline_kernel
def compute_squared_distance(vector: Float64Array, precision: Float64Array, weighted: Float64Array) -> float:
    """Return the squared Mahalanobis norm of `vector`, and write `vector @ precision` to `weighted`."""
    multiply_vector_matrix(vector, precision, weighted)
    return compute_dot_product(vector, weighted)


@inline_kernel
def compute_dot_product(left: Float64Array, right: Float64Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@inline_kernel
def impute_conditional_mean(
    vector: Float64Array, missing_mask: BoolArray, precision: Float64Array, workspace: Float64Array
) -> None:
    """Set the missing entries of `vector[:m]` to their conditional mean under a zero-mean Gaussian.

    `precision` has shape (m, m). `workspace` has at least shape (m, m + 1), and is overwritten.
    """
    size = len(precision)
    missing_count = 0
    for row in range(size):
        if missing_mask[row]:
            workspace[missing_count, size] = 0.0
            column = 0
            for other in range(size):
                if missing_mask[other]:
                    workspace[missing_count, column] = precision[row, other]
                    column += 1
                else:
                    workspace[missing_count, size] -= precision[row, other] * vector[other]
            missing_count += 1
    for pivot in range(missing_count):  # Gauss-Jordan; a positive definite matrix needs no row exchange
        for row in range(missing_count):
            if row != pivot:
                factor = workspace[row, pivot] / workspace[pivot, pivot]
                for column in range(pivot, missing_count):
                    workspace[row, column] -= factor * workspace[pivot, column]
                workspace[row, size] -= factor * workspace[pivot, size]
    solved_count = 0
    for row in range(size if missing_count else 0):
        if missing_mask[row]:
            vector[row] = workspace[solved_count, size] / workspace[solved_count, solved_count]
            solved_count += 1
