"""A table of points."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import without_autocast
from riemtorch.manifolds import Manifold, ProductManifold, Scaled
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.nn.layer import ManifoldLayer, as_count, as_integer
from riemtorch.nn.lookup import look_up
from riemtorch.nn.padding import protect_padding_row
from riemtorch.tensors import ManifoldParameter, ManifoldTensor, manifold_of
from riemtorch.tensors.protocol import require_manifold

_NEAR_ORIGIN = 0.01


# DistributedDataParallel expects sparse gradients only of an `nn.Embedding`.
class ManifoldEmbedding(ManifoldLayer, nn.Embedding):
    """An `nn.Embedding` whose rows are points of a manifold.

    Args:
        num_embeddings: The number of rows.
        shape_or_dim: The stored shape of a row. On `Lorentz` it counts the time coordinate.
        manifold: The manifold of the rows.
        padding_idx: A row that starts at `manifold.origin`, has no gradient, and is put back after every optimizer's
            step. A learned curvature still moves it as far as it must to stay on the manifold.
        sparse: Whether the gradient is a sparse tensor, so that a step costs only the rows that were looked up.
        init_std: Rows start at Gaussian steps from the origin, of this deviation along each unit tangent. Without it
            the deviation is 1 in flat space, as in `nn.Embedding`, and 0.01 on a curved space that has an origin,
            such as a hyperbolic one. Elsewhere rows are `manifold.random`. A product goes factor by factor.
        device: The device of the table.
        dtype: The dtype of the table. It may be complex, and is by default on a manifold that has no real points.

    Shape:
        Integer indices (…) map to points (…, *shape_or_dim).

    Examples:
        >>> ball = rt.PoincareBall()
        >>> table = rt.nn.ManifoldEmbedding(100, 5, ball, sparse=True)
        >>> points = table(torch.tensor([3, 7]))
        >>> ball.dist(points[0], points[1]).backward()
        >>> points.shape, table.weight.grad.is_sparse
        (torch.Size([2, 5]), True)
    """

    def __init__(
        self,
        num_embeddings: int,
        shape_or_dim: Size,
        manifold: Manifold,
        padding_idx: int | None = None,
        sparse: bool = False,
        *,
        init_std: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_manifold(manifold)
        rows, shape = as_count("num_embeddings", num_embeddings), _row_shape(shape_or_dim, manifold)
        if padding_idx is not None:
            if not -rows <= (padding_idx := as_integer("padding_idx", padding_idx)) < rows:
                raise ValueError(f"padding_idx must be one of the {rows} rows; got {padding_idx}")
            padding_idx %= rows
        if init_std is not None and not (isinstance(init_std, Real) and 0 <= init_std < math.inf):
            raise ValueError(f"init_std must be a finite number, 0 or more; got {init_std!r}")
        if dtype is None and not manifold.allows_real:
            dtype = torch.get_default_dtype().to_complex()

        nn.Module.__init__(self)  # nn.Embedding's own would make a plain matrix
        self.num_embeddings, self.embedding_shape, self.embedding_dim = rows, shape, math.prod(shape)
        self.padding_idx, self.sparse, self.init_std = padding_idx, sparse, init_std
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self.manifold = manifold
        self.weight = ManifoldParameter(torch.empty(rows, *shape, device=device, dtype=dtype), manifold)
        self.reset_parameters(keep_manifold=True)
        protect_padding_row(self)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: Tensor,
        manifold: Manifold | None = None,
        freeze: bool = True,
        padding_idx: int | None = None,
        sparse: bool = False,
    ) -> Self:
        """Return a table that holds a copy of these points, the padding row's too.

        Args:
            embeddings: The points, one for each index of the first axis. They must lie on the manifold.
            manifold: Their manifold, which is needed unless they are a `ManifoldTensor`.
            freeze: Whether the points are left untrained. A learned curvature stays trainable.
            padding_idx: As in the constructor.
            sparse: As in the constructor.
        """
        if not isinstance(embeddings, Tensor):
            raise TypeError(f"embeddings must be a tensor; got {type(embeddings).__name__}")
        if not embeddings.ndim:
            raise ValueError("embeddings needs a first axis, along which its points lie")
        if manifold is None and manifold_of(embeddings) is None:
            raise TypeError("embeddings is a plain tensor, so pass the manifold that its points lie on")
        manifold = ManifoldTensor(embeddings, manifold).manifold
        assert manifold is not None
        rows, *shape = embeddings.shape
        table = cls(rows, shape, manifold, padding_idx, sparse, device="meta", dtype=embeddings.dtype)
        points = embeddings.detach().clone(memory_format=torch.contiguous_format)
        if not points.is_meta:
            try:
                with without_autocast(points.device):
                    manifold.assert_check_point_on_manifold(points)
            except ValueError as error:
                raise ValueError(
                    f"embeddings must hold points, but {error}. manifold.projx mends a small error"
                ) from None
        table.weight = ManifoldParameter(points, manifold, requires_grad=not freeze)
        return table

    def _initialise(self) -> None:
        like = {"dtype": working_dtype(self.weight.dtype), "device": self.weight.device}
        points = _starting_points(self.manifold, self.weight.shape, self.init_std, like)
        if self.padding_idx is not None:
            points[self.padding_idx] = self.manifold.origin(self.embedding_shape, **like)
        self._place(self.weight, points)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor) or input.dtype not in (torch.int64, torch.int32):
            found = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise TypeError(f"{type(self).__name__} takes indices in an int64 or int32 tensor; got {found}")
        return look_up(self.weight, input, self.padding_idx, self.sparse)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_shape}{padding}{', sparse=True' * self.sparse}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        protect_padding_row(self)


def _row_shape(shape_or_dim: Size, manifold: Manifold) -> tuple[int, ...]:
    sizes = shape_or_dim if isinstance(shape_or_dim, Sequence) else [shape_or_dim]
    shape = tuple(as_count("a size in shape_or_dim", size) for size in sizes)
    if problem := manifold._shape_problem(torch.Size(shape)):
        raise ValueError(f"{manifold!r} cannot hold rows of shape {shape}: {problem}")
    return shape


def _starting_points(manifold: Any, shape: torch.Size, std: float | None, like: dict[str, Any]) -> Tensor:
    if std is None and isinstance(manifold, Scaled):
        return _starting_points(manifold.base, shape, None, like)
    if std is None and isinstance(manifold, ProductManifold):
        factors = zip(manifold.manifolds, manifold.shapes, strict=True)
        return manifold.pack_point(
            *(_starting_points(factor, shape[:-1] + own, None, like) for factor, own in factors)
        )
    if std is None and (manifold._is_flat or not manifold._has_origin):
        return manifold.random(shape, **like).detach()
    origin = manifold.origin(shape, **like).detach()
    noise = torch.randn(manifold.to_frame(origin, torch.zeros_like(origin)).shape, **like)
    step = manifold.from_frame(origin, noise * (_NEAR_ORIGIN if std is None else std))
    try:  # a retraction is right only for short steps
        return manifold.expmap(origin, step)
    except NotImplementedError:
        return manifold.retr(origin, step)
