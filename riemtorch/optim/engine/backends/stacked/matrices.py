"""View a bucket's weights as matrices, for a rule that measures a step by its spectral norm."""

import torch
from torch import Tensor

from riemtorch.optim.engine.params.member import Member

_CONJUGATE_STEPS = 4


class WeightMatrices:
    """The implementation of `Matrices` for the stacked points x."""

    def __init__(self, member: Member, x: Tensor) -> None:
        assert member.matrix_shape is not None
        self.x, self.manifold, self.shape = x, member.manifold, member.matrix_shape
        self.frame_shape = (len(x), *member.frame_shape)
        view, pair = member.view, member.param.is_complex()
        self.swapped = (-2 - pair, -1 - pair) if view is not None and view.transposed else (0, 0)
        """The axes of a frame array that are in the other order than the weight's."""
        first = 1 + member.batch_axes
        self.moved = (first + view.axis, first) if view is not None else (0, 0)
        """The position of the axis of outputs in the stored entries, and its position in a matrix."""
        bounded = self.manifold.compact or not self.manifold._has_frame
        self.in_entries = bounded and member.frame_shape.numel() == member.shape.numel()
        """Whether a change is measured in the tangent's entries, and not in its frame coordinates.

        Near the boundary of a ball, a bound on the entries would allow steps of any length.
        """

    def read(self, frame: Tensor) -> Tensor:
        return frame.transpose(*self.swapped).reshape(-1, *self.shape)

    def write(self, matrices: Tensor) -> Tensor:
        shape, (i, j) = list(self.frame_shape), self.swapped
        shape[i], shape[j] = shape[j], shape[i]
        return matrices.reshape(shape).transpose(i, j)

    def slopes(self, gradient: Tensor) -> Tensor:
        if self.in_entries and self.manifold._has_frame:
            transpose = torch.func.vjp(lambda u: self.manifold.to_frame(self.x, u), torch.zeros_like(self.x))[
                1
            ]
            return self.nearest_change(self._read_entries(transpose(gradient)[0]))
        return self.nearest_change(self.read(gradient))

    def nearest_change(self, matrices: Tensor) -> Tensor:
        if not self.in_entries:
            return self.read(self.manifold._project_frame(self.x, self.write(matrices)))
        if self.manifold._has_frame:
            return self._read_entries(self.manifold.proju(self.x, self._write_entries(matrices)))
        return self._least_squares(matrices)

    def frame_of(self, change: Tensor) -> Tensor:
        if self.in_entries:
            return self.manifold.to_frame(self.x, self._write_entries(change))
        return self.write(change)

    def _read_entries(self, stored: Tensor) -> Tensor:
        return stored.movedim(*self.moved).reshape(-1, *self.shape)

    def _write_entries(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(self.x.movedim(*self.moved).shape).movedim(*self.moved[::-1])

    def _least_squares(self, target: Tensor) -> Tensor:
        """Return the nearest tangent, by conjugate gradients.

        The `proju` of a manifold with no frame may be oblique.
        """

        def tangent(matrices: Tensor) -> Tensor:
            return self._read_entries(self.manifold.from_frame(self.x, self.write(matrices)))

        def squares(matrices: Tensor) -> Tensor:
            return matrices.square().sum((1, 2), keepdim=True)

        nearest = tangent(target)
        noise = squares(target) * torch.finfo(target.dtype).eps + torch.finfo(target.dtype).tiny
        search, previous = torch.zeros_like(target), noise
        for _ in range(_CONJUGATE_STEPS):
            descent = self.read(self.manifold._egrad2frame(self.x, self._write_entries(target - nearest)))
            size = squares(descent)
            search = tangent(descent) + search * (size / previous)
            nearest = nearest + search * (size / (squares(search) + noise))
            previous = size + noise
        return nearest
