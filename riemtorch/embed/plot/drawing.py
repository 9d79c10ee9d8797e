"""Draw a scene with matplotlib, which only this module imports."""

import textwrap
import warnings
from typing import BinaryIO

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image

from riemtorch.embed.plot.labels import Page, nearest_in_box
from riemtorch.embed.plot.scene import Scene, shortened

_INCHES, _DPI, _HALF_SIDE = 9.0, 160, 1.06
_CAPTION_LINE_INCHES = 0.17
_INK, _NEUTRAL = "#1c2330", "#77808f"
_PALETTE = [
    *("#1f6fb4", "#e3701a", "#2a9147", "#cf3339", "#8559b8", "#0f9ba8"),
    *("#cc4f9f", "#a38b00", "#8c564b", "#4a4fc4", "#6f9c1f", "#b0305f"),
]
# Applied over matplotlib's defaults, not the user's matplotlibrc, which could send names through TeX.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "riemtorch"}


def draw(scene: Scene, file: BinaryIO, format: str, labels: int) -> list[str]:
    """Write the picture, and return the names that got a label."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing|Matplotlib currently does not support")
        caption = textwrap.wrap(" ".join(scene.notes), 130)
        height = _INCHES + _CAPTION_LINE_INCHES * (len(caption) + 0.5)
        figure = Figure((_INCHES, height), _DPI)
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_axes((0, 1 - _INCHES / height, 1, _INCHES / height))
        axes.set(xlim=(-_HALF_SIDE, _HALF_SIDE), ylim=(-_HALF_SIDE, _HALF_SIDE))
        axes.set_axis_off()
        figure.text(0.5, 0.1 / height, "\n".join(caption), ha="center", va="bottom", size=8, color="#555c68")
        colours = _colours(scene.branches)
        _draw_graph(axes, scene, colours)
        labelled = _draw_labels(axes, scene, colours, labels)
        if format == "svg":
            figure.savefig(file, format="svg", metadata={"Date": None})
        else:
            canvas.draw()
            # A palette makes the file a third of the size.
            image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
            image.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
    return labelled


def lacking_glyphs(names: list[str]) -> list[str]:
    """Return the names whose labels have a character that the font of a PNG cannot draw."""
    with style.context("default"):
        known = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
    return [name for name in names if any(ord(letter) not in known for letter in shortened(name))]


def _colours(branches: np.ndarray) -> np.ndarray:
    colours = np.tile(to_rgb(_NEUTRAL), (len(branches), 1))
    tops, sizes = np.unique(branches[branches >= 0], return_counts=True)
    for place, colour in zip(np.argsort(-sizes, kind="stable"), _PALETTE, strict=False):
        colours[branches == tops[place]] = to_rgb(colour)
    return colours


def _draw_graph(axes: Axes, scene: Scene, colours: np.ndarray) -> None:
    if scene.has_rim:
        axes.add_patch(Circle((0, 0), 1, fill=False, edgecolor="#aab1bd", linewidth=0.9, zorder=0))
    if len(scene.edges):
        prominence = scene.prominence[scene.edges].min(1)
        room = np.clip((1200 / len(scene.edges)) ** 0.4, 0.4, 2)
        opacity = np.minimum((0.4 + 0.5 * prominence) * room, 0.9)
        axes.add_collection(
            LineCollection(
                [_thinned(curve) for curve in scene.curves],
                colors=np.column_stack([colours[scene.edges[:, 0]], opacity]),
                linewidths=0.4 * room + 2 * prominence**1.5 * min(room, 1),
                zorder=1,
            )
        )
    least_area = np.clip(3000 / len(scene.names), 2, 20)
    areas = least_area + np.round(55 * scene.prominence**2)
    for area in np.unique(areas):  # dots of one size share their outline in an SVG
        dots = scene.positions[areas == area]
        axes.scatter(dots.real, dots.imag, area, colours[areas == area], linewidths=0, zorder=2)


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Return as few of the curve's points as keep it within a fraction of a pixel, for a smaller SVG."""
    bend = np.abs(np.diff(curve, 2)).max()
    stride = next((step for step in (64, 32, 16, 8, 4, 2) if bend * step**2 / 8 < 3e-4), 1)
    return np.column_stack([curve.real, curve.imag])[::stride]


def _ink(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return points along the boldest edges, and the cost of hiding each behind a label."""
    prominence = scene.prominence[scene.edges].min(1)
    boldest = np.argsort(-prominence, kind="stable")[:100]
    curves = scene.curves[boldest]
    return curves[:, 1:].ravel(), (np.abs(np.diff(curves)) * prominence[boldest, None]).ravel()


def _draw_labels(axes: Axes, scene: Scene, colours: np.ndarray, count: int) -> list[str]:
    count = min(max(count, scene.named), len(scene.names))
    page = Page(_HALF_SIDE, scene.positions[: min(count, 100)], dot_size=0.018, ink=_ink(scene))
    per_pixel = 2 * _HALF_SIDE / (_INCHES * _DPI)
    labelled: list[str] = []
    # A node with no room nearby is skipped.
    for node, name in enumerate(scene.names[: 4 * count]):
        if len(labelled) == count:
            break
        text = axes.text(
            0,
            0,
            shortened(name),
            ha="center",
            va="center",
            size=8 + 4 * scene.prominence[node] ** 2,
            weight="bold" if node < scene.named else "normal",
            color=tuple(0.6 * colours[node] + 0.4 * np.array(to_rgb(_INK))),
            zorder=5,
        )
        extent = text.get_window_extent()
        size = complex(extent.width + 10, extent.height + 8) * per_pixel
        position = scene.positions[node]
        centre = page.place(position, size, insist=node < max(scene.named, min(count, 10)))
        if centre is None:
            text.remove()
            continue
        text.set_position((centre.real, centre.imag))
        text.set_bbox({"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0, "alpha": 0.85})
        end = nearest_in_box(position, centre, size - (6 + 4j) * per_pixel)
        axes.plot([position.real, end.real], [position.imag, end.imag], color=_INK, linewidth=0.5, zorder=3)
        area = 12 + 55 * scene.prominence[node] ** 2
        axes.scatter(position.real, position.imag, area, [colours[node]], edgecolors=_INK, lw=0.6, zorder=4)
        labelled.append(name)
    return labelled
