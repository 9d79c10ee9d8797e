"""Find room for labels. Places are complex numbers, and so are sizes: width + i·height."""

import numpy as np

_GAPS = (0.012, 0.03, 0.055, 0.085)
_GAPS_IF_NEEDED = tuple(np.arange(0.12, 1, 0.04))
_TURNS = np.exp(1j * np.pi / 8 * np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6, 7, -7, 8]))


class Page:
    """A square about the origin, on which no two labels overlap and none hides a reserved point."""

    def __init__(
        self, half_side: float, reserved: np.ndarray, dot_size: float, ink: tuple[np.ndarray, np.ndarray]
    ) -> None:
        self._ink, self._ink_weights = ink
        self._half_side = half_side
        self._centres = reserved
        self._sizes = np.full(len(reserved), dot_size * (1 + 1j))

    def place(self, node: complex, size: complex, insist: bool) -> complex | None:
        """Reserve a free box near the node that hides few edges, and return its centre, or None if there is none."""
        gaps = np.array(_GAPS + _GAPS_IF_NEEDED if insist else _GAPS)[:, None]
        directions = np.exp(1j * np.angle(node)) * _TURNS
        sides = (2 * directions.real).clip(-1, 1) * size.real + 1j * (2 * directions.imag).clip(
            -1, 1
        ) * size.imag
        centres = (node + gaps * directions + sides / 2).ravel()
        free = ~_inside(centres[:, None] - self._centres, (size + self._sizes) / 2).any(1)
        free &= _inside(centres, self._half_side * (1 + 1j) - size / 2)
        if not free.any():
            return None
        centres, distances = centres[free], gaps.repeat(len(_TURNS))[free]
        hidden = _inside(self._ink - centres[:, None], size / 2) @ self._ink_weights
        centre = complex(centres[np.argmin(hidden + distances)])
        self._centres, self._sizes = np.append(self._centres, centre), np.append(self._sizes, size)
        return centre


def nearest_in_box(point: complex, centre: complex, size: complex) -> complex:
    offset = point - centre
    return centre + complex(
        np.clip(offset.real, -size.real / 2, size.real / 2),
        np.clip(offset.imag, -size.imag / 2, size.imag / 2),
    )


def _inside(offsets: np.ndarray, reach: np.ndarray | complex) -> np.ndarray:
    return (np.abs(offsets.real) < reach.real) & (np.abs(offsets.imag) < reach.imag)
