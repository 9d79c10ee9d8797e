"""Select rows of a table whose rows have any shape and dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from riemtorch.linalg.readable import holds_plain_numbers


class _SparseRows(torch.autograd.Function):
    """`index_select` with a sparse gradient, which autograd cannot carry through a reshape of the table."""

    @staticmethod
    def forward(table: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
        return table.index_select(0, indices)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        table, indices, ctx.padding_idx = inputs
        ctx.shape = table.shape
        ctx.save_for_backward(indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (indices,) = ctx.saved_tensors
        if ctx.padding_idx is not None:
            kept = indices != ctx.padding_idx
            indices, grad = indices[kept], grad[kept]
        rows = torch.sparse_coo_tensor(
            indices.long()[None], grad.contiguous(), ctx.shape, check_invariants=False
        )
        return rows, None, None


# The compiler's front end refuses a backward pass that makes a sparse tensor, but does not look inside an operator.
torch.library.define("riemtorch::sparse_rows", "(Tensor table, Tensor indices, int? padding_idx) -> Tensor")
torch.library.impl("riemtorch::sparse_rows", "CompositeImplicitAutograd", _SparseRows.apply)


def look_up(table: Tensor, indices: Tensor, padding_idx: int | None, sparse: bool) -> Tensor:
    """Return `table[indices]`, with no gradient for the padding row. Negative indices are errors."""
    if sparse and padding_idx is not None and torch.compiler.is_compiling():
        # A graph cannot drop a number of rows that depends on the data, so it lists them as zeros.
        rows = look_up(table, indices, None, sparse)
        is_padding = (indices == padding_idx).reshape(indices.shape + (1,) * (table.ndim - 1))
        return torch.where(is_padding, rows.detach(), rows)
    if table.ndim == 2 and not table.is_complex():
        if not sparse and padding_idx is None and table.is_cpu and holds_plain_numbers(table):
            # On a CPU the backward pass of `embedding` makes a call for each index, which is slow for short rows.
            return table.index_select(0, indices.flatten()).view(*indices.shape, table.shape[1])
        return functional.embedding(indices, table, padding_idx, sparse=sparse)
    if sparse:
        select = torch.ops.riemtorch.sparse_rows if torch.compiler.is_compiling() else _SparseRows.apply
        return select(table, indices.flatten(), padding_idx).reshape(indices.shape + table.shape[1:])
    reals = torch.view_as_real(table) if table.is_complex() else table
    rows = functional.embedding(indices, reals.reshape(table.shape[0], -1), padding_idx)
    rows = rows.reshape(indices.shape + reals.shape[1:])
    return torch.view_as_complex(rows) if table.is_complex() else rows
