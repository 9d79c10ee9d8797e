"""Multi-head attention on the hyperboloid."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import full_precision
from riemtorch.manifolds import Lorentz
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.nn.centroid import centroid_from_sums
from riemtorch.nn.layer import as_count, require_floats, require_kind, rounded
from riemtorch.nn.linear import LorentzLinear
from riemtorch.nn.squares import squared_norm

_ALIGNMENT = 4  # a GPU's fused kernel takes float32 rows of a multiple of this length


class LorentzMultiheadAttention(nn.Module):
    """Multi-head attention for points of the hyperboloid.

    Each query gets the `Centroid` of the values, weighted by its squared Lorentzian distances to the keys.

        wᵢⱼ = softmaxⱼ(-d²(qᵢ, kⱼ)/√n),  d²(q, k) = -2K - 2⟨q, k⟩  on `Lorentz(K)`

    From Chen et al., "Fully Hyperbolic Neural Networks" (2022). Queries, keys and values come from the `LorentzLinear`
    layers `q_proj`, `k_proj` and `v_proj`. Each head takes n = (embed_dim - 1)/num_heads of their spatial coordinates,
    and has a time coordinate of its own. The heads' spatial coordinates are joined again for `out_proj`.

    The arguments, shapes and results are those of `nn.MultiheadAttention`, less `add_bias_kv` and `add_zero_attn`.

    Args:
        embed_dim: The number of a query's coordinates, with the time. It is 1 more than a multiple of `num_heads`.
        num_heads: The number of heads.
        manifold: The `Lorentz` manifold of all inputs and the output.
        dropout: The probability that an attention weight is zeroed in training.
        bias: Whether the four linear layers have biases.
        kdim: The number of a key's coordinates, with the time, if it is not `embed_dim`.
        vdim: Likewise for a value.
        batch_first: Whether the batch axis comes before the sequence's.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        Queries are (L, [batch,] embed_dim), keys (S, [batch,] kdim) and values (S, [batch,] vdim), or with
        `batch_first` the batch axis leads. The output has the queries' shape, and the weights are ([batch,] L, S).

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> attention = rt.nn.LorentzMultiheadAttention(9, 2, lorentz, batch_first=True)
        >>> x = lorentz.random(4, 6, 9)
        >>> y, weights = attention(x, x, x)
        >>> y.shape, weights.shape
        (torch.Size([4, 6, 9]), torch.Size([4, 6, 6]))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        manifold: Lorentz,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_kind(self, manifold, (Lorentz,))
        self.embed_dim, self.num_heads = as_count("embed_dim", embed_dim), as_count("num_heads", num_heads)
        self.head_dim, left_over = divmod(self.embed_dim - 1, self.num_heads)
        if left_over or not self.head_dim:
            raise ValueError(
                f"embed_dim counts the time coordinate, so it must be 1 more than a multiple of num_heads={num_heads}; "
                f"got {embed_dim}"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability; got {dropout!r}")
        self.kdim = embed_dim if kdim is None else as_count("kdim", kdim)
        self.vdim = embed_dim if vdim is None else as_count("vdim", vdim)
        self.manifold, self.dropout, self.batch_first = manifold, dropout, batch_first
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            LorentzLinear(size, embed_dim, manifold, bias, device=device, dtype=dtype)
            for size in (embed_dim, self.kdim, self.vdim, embed_dim)
        )

    def reset_parameters(self, *, keep_manifold: bool = False) -> None:
        """Initialise the four linear layers, and a learned curvature unless `keep_manifold` is set."""
        for layer in (self.q_proj, self.k_proj, self.v_proj, self.out_proj):
            layer.reset_parameters(keep_manifold=keep_manifold)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output points, and the attention weights or None.

        True in a mask hides a key, and a floating-point mask is added to the scores. A query that sees no key has zero
        weights, and its heads give the origin.

        Args:
            query: The L points that attend.
            key: The S points that they are compared with.
            value: The S points that are averaged.
            key_padding_mask: A ([batch,] S) mask for all queries.
            need_weights: Whether to return the weights. False runs `scaled_dot_product_attention`.
            attn_mask: An (L, S) or (batch · num_heads, L, S) mask.
            average_attn_weights: Whether the weights are averaged over the heads, or have an axis for them.
            is_causal: Whether to hide later keys. It needs no `attn_mask`, and applies on top of one.
        """
        self._check(query, key, value)
        dtype = torch.promote_types(query.dtype, self.out_proj.weight.dtype)
        wide, batched = working_dtype(dtype), query.ndim == 3
        with full_precision(query.device):  # the scores and centroids magnify rounding, so TF32 will not do
            q = self._heads(self.q_proj(query.to(wide)))
            k, v = self._heads(self.k_proj(key.to(wide))), self._heads(self.v_proj(value.to(wide)))
            # torch's kernel takes `is_causal` only with no mask beside it.
            by_kernel = attn_mask is None and key_padding_mask is None and not need_weights
            mask = self._mask(q, k, attn_mask, key_padding_mask, is_causal and not by_kernel, batched)
            heads, weights = self._attend(q, k, v, mask, is_causal and by_kernel, need_weights)
            joined = (
                heads.permute(0, 2, 1, 3) if self.batch_first or not batched else heads.permute(2, 0, 1, 3)
            )
            # The linear layer computes the time coordinate.
            y = rounded(self.manifold, self.out_proj(functional.pad(joined.flatten(-2), (1, 0))), dtype)
        if weights is not None:
            weights = (weights.mean(1) if average_attn_weights else weights).to(dtype)
        return (y, weights) if batched else (y[0], None if weights is None else weights[0])

    def _heads(self, x: Tensor) -> Tensor:
        """Split the spatial coordinates among the heads, as (batch, heads, length, head_dim)."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x[..., 1:].unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the spatial coordinates of each head's centroids, and the weights or None.

        With the time appended, and negated in the queries, an ordinary dot product is the Minkowski one.
        """
        number, size = self.manifold.number_for(q), self.head_dim
        spare = 1 + -(size + 2) % _ALIGNMENT

        def extended(x: Tensor, time: Tensor, filler: float) -> Tensor:
            return torch.cat([x, time, x.new_full((*x.shape[:-1], spare), filler)], -1)

        # Subtracting the origin's time from every key's shifts whole rows of scores, which the softmax ignores.
        # It keeps the scores small where space is nearly flat.
        square = squared_norm(k)
        k = extended(k, square / ((number + square).sqrt() + number**0.5), 0)
        q = extended(q, -(number + squared_norm(q)).sqrt(), 0)
        # A column of ones yields the total weight, which is not 1 after dropout or where every key is hidden.
        v = extended(v, (1 + squared_norm(v) / number).sqrt(), 1)
        scale, dropout, weights = 2 / math.sqrt(size), self.dropout if self.training else 0.0, None
        if need_weights:
            weights = functional.dropout(_softmax(scale * q @ k.mT, mask), dropout)
            sums = weights @ v
        else:
            sums = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale)
        space, time, total, _ = sums.split([size, 1, 1, spare - 1], -1)
        return centroid_from_sums(self.manifold, space, time, total, q.dtype, nonnegative=True)[
            ..., 1:
        ], weights

    def _mask(
        self, q: Tensor, k: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool, batched: bool
    ) -> Tensor | None:
        """Combine the masks into one that is added to the scores. Return None if there is none."""
        (batch, heads, queries), keys, parts = q.shape[:3], k.shape[2], []
        if attn_mask is not None:
            part = _additive("attn_mask", attn_mask, q, (queries, keys), (batch * heads, queries, keys))
            parts.append(part if part.ndim == 2 else part.unflatten(0, (batch, heads)))
        if key_padding_mask is not None:
            part = _additive("key_padding_mask", key_padding_mask, q, (batch, keys) if batched else (keys,))
            parts.append(part.reshape(batch, 1, 1, keys))
        if is_causal:
            parts.append(q.new_full((queries, keys), -math.inf).triu(1))
        return sum(parts[1:], parts[0]) if parts else None

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for x in (query, key, value):
            require_floats(self, "points", x)
        axis, sizes = 0 if self.batch_first else 1, (self.embed_dim, self.kdim, self.vdim)
        if (
            query.ndim not in (2, 3)
            or key.ndim != query.ndim
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[axis] != key.shape[axis])
            or (query.shape[-1], key.shape[-1], value.shape[-1]) != sizes
        ):
            layout = "[batch,] length" if self.batch_first else "length, [batch,]"
            raise ValueError(
                f"query, key and value must have shapes ({layout} size) with sizes {sizes}, one batch, and as many "
                f"values as keys; got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
            )

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, batch_first={self.batch_first}"


def _additive(name: str, mask: Any, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """Check a mask's type and shape, and return it as numbers to add to the scores."""
    if not isinstance(mask, Tensor) or not (mask.is_floating_point() or mask.dtype == torch.bool):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a boolean or floating-point tensor; got {found}")
    if not any(mask.shape == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}; got {tuple(mask.shape)}")
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the masked softmax. A row that is all hidden gives zeros, as in `scaled_dot_product_attention`."""
    if mask is None:
        return scores.softmax(-1)
    all_hidden = (mask == -math.inf).all(-1, keepdim=True)
    return (scores + mask.masked_fill(all_hidden, 0)).softmax(-1) * ~all_hidden
