"""Convolution over images whose pixels are points."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import without_autocast
from riemtorch.linalg.vectors import at_least
from riemtorch.manifolds import Lorentz
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.nn.layer import PointLayer, as_count, require_floats, rounded
from riemtorch.nn.squares import squared_norm
from riemtorch.tensors import shards

Pair = int | tuple[int, int]


class LorentzConv2d(PointLayer):
    """A convolution over images whose pixels are points of the hyperboloid.

    The points of each patch are joined into one of higher dimension, z, which goes through a `LorentzLinear`:

        z = (√(k + Σ|sᵢ|²), s₁, …, sₙ),  y = (√(k + |Wz + b|²), Wz + b),  where sᵢ are a pixel's spatial coordinates

    From Bdeir, Schwethelm and Landwehr, "Fully Hyperbolic Convolutional Neural Networks for Computer Vision" (2024).
    Channel 0 is the time coordinate. Otherwise the arguments and shapes are those of `nn.Conv2d`.

    `weight` is that of `nn.Conv2d(in_channels - 1, out_channels - 1, …)`, and starts as it does. W's column for the
    time is `time_weight`. It and the bias start at 0, so the origin maps to the origin.

    Args:
        in_channels: The number of an input pixel's coordinates, with the time.
        out_channels: The number of an output pixel's coordinates, with the time.
        kernel_size: The height and width of a patch.
        manifold: The `Lorentz` manifold of both input and output.
        stride: The step from one patch to the next.
        padding: The number of pixels added on each side, or "same" or "valid".
        dilation: The spacing of a patch's pixels.
        groups: The number of separately convolved groups. It divides `in_channels - 1` and `out_channels - 1`.
        bias: Whether to learn b.
        padding_mode: "zeros", which pads with the origin, or "reflect", "replicate" or "circular".
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        ([batch,] in_channels, height, width) maps to ([batch,] out_channels, new height, new width).

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> images = rt.nn.ToManifold(lorentz, dim=1)(torch.randn(2, 3, 8, 8))
        >>> rt.nn.LorentzConv2d(4, 9, 3, lorentz, padding=1)(images).shape
        torch.Size([2, 9, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        manifold: Lorentz,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, manifold, Lorentz, name="in_channels")
        self.in_channels, self.out_channels = self.in_features, self._point_size("out_channels", out_channels)
        self.groups, inputs, outputs = as_count("groups", groups), self.in_channels - 1, self.out_channels - 1
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"groups={groups} must divide the channels less the time coordinate: {inputs} and {outputs}"
            )
        # torch's layer checks the other arguments, and puts them in one form.
        plain = nn.Conv2d(
            inputs, outputs, kernel_size, stride, padding, dilation, groups, bias, padding_mode, "meta"
        )
        self.kernel_size, self.stride, self.dilation = plain.kernel_size, plain.stride, plain.dilation
        self.padding, self.padding_mode = plain.padding, plain.padding_mode
        self.weight = self._new_weight(*plain.weight.shape, device=device, dtype=dtype)
        self.time_weight = nn.Parameter(self.weight.new_empty(outputs))
        self.bias = nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        self.reset_parameters(keep_manifold=True)

    def _initialise(self) -> None:
        shards.assign(self.weight, self._draw_weight())
        self.time_weight.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        require_floats(self, "points", x)
        if x.ndim not in (3, 4) or x.shape[-3] != self.in_channels:
            raise ValueError(
                f"LorentzConv2d takes images of shape ([batch,] {self.in_channels}, height, width), with the time "
                f"coordinate in channel 0; got {tuple(x.shape)}"
            )
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        wide, groups = working_dtype(dtype), self.groups
        with without_autocast(x.device):
            spatial = x[..., 1:, :, :].to(wide)
            k, bias = self.manifold.number_for(spatial), None if self.bias is None else self.bias.to(wide)
            squares = squared_norm(spatial.movedim(-3, -1).unflatten(-1, (groups, -1))).squeeze(-1)
            box = spatial.new_ones(groups, 1, *self.kernel_size)
            time = (k + at_least(self._convolve(squares.movedim(-1, -3), box, None), 0)).sqrt()
            y = self._convolve(spatial, self.weight.to(wide), bias).unflatten(-3, (groups, -1))
            y = y.addcmul(self.time_weight.to(wide).view(groups, -1, 1, 1), time.unsqueeze(-3)).flatten(
                -4, -3
            )
            time = (k + squared_norm(y.movedim(-3, -1))).sqrt().movedim(-1, -3)
            return rounded(self.manifold, torch.cat([time, y], -3).movedim(-3, -1), dtype).movedim(-1, -3)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return functional.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        if isinstance(self.padding, str):
            spans = zip(self.dilation, self.kernel_size, strict=True)
            rows, columns = (step * (size - 1) * (self.padding == "same") for step, size in spans)
        else:
            rows, columns = (2 * size for size in self.padding)
        sides = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
        x = functional.pad(x, sides, self.padding_mode)
        return functional.conv2d(x, weight, bias, self.stride, 0, self.dilation, self.groups)

    def extra_repr(self) -> str:
        options = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        listed = ", ".join(f"{name}={getattr(self, name)!r}" for name in options)
        return f"{self.in_channels}, {self.out_channels}, {listed}, bias={self.bias is not None}"
