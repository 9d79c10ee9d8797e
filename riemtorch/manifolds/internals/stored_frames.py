"""Frames in the shape of the stored points, for an optimizer that keeps its state in that shape.

A view's frames are laid out as its points are. A frame with fewer entries than a point gets leading zeros.
"""

from torch import Tensor
from torch.nn.functional import pad

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.views import View


def store_frame(manifold: Manifold, z: Tensor, x: Tensor) -> Tensor:
    """Lay out the frame z like the points x. It keeps its length."""
    if isinstance(manifold, View):
        return manifold._store(store_frame(manifold.base, manifold._view_frame(z), manifold._view(x)))
    if z.shape == x.shape:
        return z
    entries = z[..., None].flatten(x.ndim - manifold.ndim)
    missing = x.shape[x.ndim - manifold.ndim :].numel() - entries.shape[-1]
    if missing < 0:
        raise ValueError(
            f"the frames of {manifold!r} have more entries than its points, so they do not fit a gradient: "
            "use an optimizer of riemtorch.optim"
        )
    return pad(entries, (missing, 0)).reshape(x.shape)


def read_frame(manifold: Manifold, stored: Tensor, like: Tensor) -> Tensor:
    """Undo `store_frame`, for a frame that is shaped like `like`."""
    if isinstance(manifold, View):
        frame = read_frame(manifold.base, manifold._view(stored), manifold._view_frame(like))
        return manifold._store_frame(frame)
    if stored.shape == like.shape:
        return stored
    batch_axes = stored.ndim - manifold.ndim
    return stored[..., None].flatten(batch_axes)[..., -like.shape[batch_axes:].numel() :].reshape(like.shape)
