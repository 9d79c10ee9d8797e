"""Pictures of an embedding."""

import itertools
import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from riemtorch import embed
from riemtorch.cli import main
from riemtorch.embed import Embedding
from riemtorch.embed.plot.geometry import balanced, geodesics
from riemtorch.embed.plot.scene import scene_of
from riemtorch.embed.spaces import SPACES, ModelGeometry, chart_of, factors_of
from tests.support.embeddings import AWKWARD, exact_distance, product, tree


def scene(model, label=(), root=None, shrink=True, max_nodes=3000):
    return scene_of(model, label, root, shrink, max_nodes)


def disk_distance(a, b):
    return 2 * np.arctanh(np.abs((a - b) / (1 - np.conj(a) * b)))


def test_edges_are_geodesics():
    starts, ends = np.array([0.9, 0.5j, 0, 0.3 + 0.3j]), np.array([0.8j, -0.7j, 0.6 - 0.2j, -0.9 + 0.1j])

    def globe_distance(a, b):  # by the spherical law of cosines
        r, s = np.pi * np.abs(a), np.pi * np.abs(b)
        return np.arccos(np.cos(r) * np.cos(s) + np.sin(r) * np.sin(s) * np.cos(np.angle(a) - np.angle(b)))

    for space, distance in ("poincare", disk_distance), ("sphere", globe_distance):
        curves = geodesics(starts, ends, space)
        assert curves[:, 0] == pytest.approx(starts) and curves[:, -1] == pytest.approx(ends)
        assert distance(curves[:, 1:], curves[:, :-1]).sum(1) == pytest.approx(distance(starts, ends))


@pytest.mark.parametrize(("root", "undirected"), [(None, False), ("n1", False), ("n1", True)])
def test_the_unshrunk_disk_is_isometric(root, undirected):
    model = replace(tree(radius=6), settings={"undirected": undirected})
    drawn = scene(model, root=root, shrink=False)
    points = model.points[[model.names.index(name) for name in drawn.names]]
    exact = [exact_distance(points[0], point, "lorentz") for point in points[1:]]
    assert disk_distance(drawn.positions[0], drawn.positions[1:]) == pytest.approx(exact)
    assert len(drawn.names) == (13 if root and not undirected else 40)
    assert (drawn.positions[0] == 0) == undirected


@pytest.mark.parametrize(("flags", "factor"), [([], 2), (["--factor", "1"], 1)])
def test_one_factor_of_a_product_is_drawn(folder, capsys, flags, factor):
    model, parts = product()
    alone = replace(parts[factor - 1], settings={"undirected": True})
    drawn = scene_of(model, [], None, True, 99, factor if flags else None)
    assert drawn.positions == pytest.approx(scene(alone).positions)
    model.save("model.npz")
    assert main(["plot", "--out", "d.svg", "--labels", "0", *flags]) == 0
    assert f"Only factor {factor} of {model.manifold}" in capsys.readouterr().out


def test_balancing_centres_a_far_cluster():
    shift = np.array([[np.cosh(12), np.sinh(12), 0], [np.sinh(12), np.cosh(12), 0], [0, 0, 1]])
    near = tree(radius=4).points
    chart = balanced(chart_of(near @ shift, "lorentz"))
    assert np.abs(chart.coordinates.mean(0)).max() < 1e-6
    exact = [exact_distance(near[0], point, "lorentz") for point in near[1:]]
    assert ModelGeometry(factors_of("lorentz:2"), (chart,), np.ones(1)).from_rows([0])[
        0, 1:
    ] == pytest.approx(exact)


@pytest.mark.parametrize("dim", [2, 6])
def test_radii_shrink_by_the_factor_in_the_caption(dim):
    model = tree(dim=dim, radius=24)
    drawn = scene(model)
    radii = np.arccosh(model.points[[model.names.index(name) for name in drawn.names], 0])
    assert disk_distance(0, drawn.positions) == pytest.approx(radii * 4 / radii.max())
    assert f"shrunk to {4 / radii.max():.2g} " in " ".join(drawn.notes)


def test_projection_keeps_a_cluster_of_directions_together():
    groups = np.arange(60) % 5
    points = 0.8 * np.eye(5)[groups] + 0.02 * np.random.default_rng(0).standard_normal((60, 5))
    drawn = scene(Embedding([str(i) for i in range(60)], points, "poincare"))
    around = groups[np.array(drawn.names, int)][np.argsort(np.angle(drawn.positions))]
    assert np.sum(around != np.roll(around, 1)) == 5


def test_a_large_graph_keeps_its_top_and_the_named_nodes():
    drawn = scene(tree(names=121), label=["n120"], max_nodes=14)
    assert set(drawn.names) == {"n120", *(f"n{i}" for i in range(13))}
    assert len(drawn.edges) == 12 and "Of 121 nodes, the 14 " in " ".join(drawn.notes)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("dim", [1, 2, 5])
def test_every_kind_of_graph_fits_the_page(space, dim):
    model = tree(space, dim)
    cyclic = replace(model, edges=np.vstack([model.edges, [[0, 39], [5, 5]]]))
    for graph, root in itertools.product([model, cyclic, replace(model, edges=None)], [None, "n39"]):
        drawn = scene(graph, root=root)
        assert (np.abs(drawn.positions) <= 1).all() and (np.abs(drawn.curves) <= 1 + 1e-12).all()
        assert ("Projected from 5" in " ".join(drawn.notes)) == (dim == 5)


def test_labels_are_plain_text_whatever_the_matplotlibrc(folder, capsys):
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        assert main(["plot", "--out", "d.svg", "--json"]) == 0
        assert matplotlib.rcParams["text.usetex"]
    assert json.loads(capsys.readouterr().out)["warnings"] == []
    texts = {text.text for text in ElementTree.parse("d.svg").iterfind(".//{*}text")}
    assert texts >= {*AWKWARD[:6], r"a\x1b[2Jb", r"two\nlines", "NA", "007"}


def test_labels_do_not_overlap_or_leave_the_page(tmp_path, monkeypatch):
    boxes = []

    def measure(figure, *args, **kwargs):
        boxes.extend(text.get_window_extent() for text in figure.axes[0].texts)
        assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)

    monkeypatch.setattr(Figure, "savefig", measure)
    model = tree(names=[f"a rather long name {i}" for i in range(200)])
    result = embed.plot(model, tmp_path / "d.svg", labels=80, label="a rather long name 199")
    assert len(boxes) == len(result.labels) > 40 and result.labels[0] == "a rather long name 199"
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("suffix", ["png", "svg"])
def test_the_same_model_gives_the_same_picture(folder, suffix):
    results = [embed.plot(Embedding.load("model.npz"), f"{name}.{suffix}") for name in "ab"]
    assert (folder / f"a.{suffix}").read_bytes() == (folder / f"b.{suffix}").read_bytes()
    if suffix == "png":
        with Image.open("a.png") as image:
            assert len(image.getcolors()) > 20
        assert len(results[0].warnings) == 1 and "犬" in results[0].warnings[0]


def test_without_matplotlib_the_error_names_the_extra(folder, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "riemtorch.embed.plot.drawing", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["plot"]) == 2
    assert "riemtorch[plot]" in capsys.readouterr().err
