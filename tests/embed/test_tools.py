import csv
import functools
import io
import itertools
import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import mpmath
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from scipy.sparse.csgraph import floyd_warshall
from sklearn.metrics import roc_auc_score

from riemtorch import embed
from riemtorch.cli import main
from riemtorch.embed import Embedding, InputError
from riemtorch.embed.plot.geometry import balanced, geodesics
from riemtorch.embed.plot.scene import scene_of
from riemtorch.embed.spaces import SPACES, ModelGeometry, chart_of, factors_of

AWKWARD = ["$x^2$", r"$\broken{$", "<b>&amp;", "_under", "=1+1", "犬", "a\x1b[2Jb", "two\nlines", "NA", "007"]


def tree(space="lorentz", dim=2, names=40, radius=12.0):
    """Random points, where the parent of node i is (i - 1) // 3."""
    names = [f"n{i}" for i in range(names)] if isinstance(names, int) else names
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((len(names), dim))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = rng.uniform(0.1, radius, (len(names), 1))
    points = {
        "lorentz": np.hstack([np.cosh(radii), np.sinh(radii) * directions]),
        "poincare": np.tanh(radii / 2) * directions,
        "euclidean": radii * directions,
        "sphere": np.hstack([np.cos(radii), np.sin(radii) * directions]),
    }[space]
    children = np.arange(1, len(names))
    return Embedding(names, points, space, np.column_stack([children, (children - 1) // 3]))


def exact_distance(x, y, space):
    with mpmath.workdps(60):
        x, y = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        if space == "lorentz":
            x, y = x[1:, 0], y[1:, 0]
            times = mpmath.sqrt((1 + mpmath.fdot(x, x)) * (1 + mpmath.fdot(y, y)))
            return float(mpmath.acosh(times - mpmath.fdot(x, y)))
        if space == "poincare":
            gaps = (1 - mpmath.fdot(x, x)) * (1 - mpmath.fdot(y, y))
            return float(mpmath.acosh(1 + 2 * mpmath.norm(x - y) ** 2 / gaps))
        return float(mpmath.acos(mpmath.fdot(x, y)) if space == "sphere" else mpmath.norm(x - y))


def product():
    """The tree on three factors, of which the second holds most of the distances."""
    parts = [tree("sphere"), tree("lorentz", 3, radius=4), tree("euclidean", 1, radius=2)]
    model = replace(
        parts[0], points=np.hstack([part.points for part in parts]), scales=np.array([0.5, 2, 1.5])
    )
    return replace(
        model, manifold="sphere:2,lorentz:3,euclidean:1", settings={"objective": "distortion"}
    ), parts


@functools.cache
def product_distances():
    (model, parts), distances = product(), np.zeros((40, 40))
    for i, j in itertools.combinations(range(40), 2):
        each = [exact_distance(part.points[i], part.points[j], part.manifold) for part in parts]
        distances[i, j] = distances[j, i] = np.linalg.norm(model.scales * each)
    return distances


def scene(model, label=(), root=None, shrink=True, max_nodes=3000):
    return scene_of(model, label, root, shrink, max_nodes)


def disk_distance(a, b):
    return 2 * np.arctanh(np.abs((a - b) / (1 - np.conj(a) * b)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(names=[*AWKWARD, "dog.n.01"], radius=24).save("model.npz")
    return tmp_path


@pytest.mark.parametrize("space", SPACES)
def test_neighbors_are_the_nearest_by_exact_distance(space):
    model = tree(space, 3)
    exact = sorted((exact_distance(model.points[0], model.points[i], space), f"n{i}") for i in range(1, 40))
    found = embed.neighbors(model, "n0", k=100)
    assert [name for name, _ in found] == [name for _, name in exact]
    assert [distance for _, distance in found] == pytest.approx([distance for distance, _ in exact], rel=1e-9)
    assert embed.neighbors(model, "n0") == found[:10]


def test_neighbors_in_a_product_use_the_scales():
    exact = product_distances()[7]
    assert embed.neighbors(product()[0], "n7", 39) == [
        (f"n{i}", pytest.approx(exact[i])) for i in exact.argsort()[1:]
    ]


def test_a_twin_is_a_neighbor_and_the_node_itself_is_not():
    assert embed.neighbors(Embedding(["a", "b"], np.zeros((2, 1)), "euclidean"), "b") == [("a", 0.0)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dog", "dog.n.01"),
        ("DOG.N.01", "dog.n.01"),
        ("dgo", "dog.n.01"),
        ("mamal", "mammal.n.01"),
        ("sao paulo", "São Paulo"),
        ("item_4711x", "item_4711"),
    ],
)
def test_an_unknown_name_suggests_the_one_meant(typed, meant):
    names = [*(f"item_{i}" for i in range(9000)), "dogma.n.01", "dog.n.01", "mammal.n.01", "São Paulo", ""]
    with pytest.raises(InputError, match=f"did you mean '{meant}'"):
        embed.neighbors(tree(names=names), typed)


@pytest.mark.parametrize(
    "arguments",
    ["NA -k 20", "model.npz NA -k 20", "model.npz -k 20 NA", "-k 20 --model model.npz NA"],
)
def test_neighbors_command_escapes_control_characters_except_in_json(folder, capsys, arguments):
    assert main(["neighbors", *arguments.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert {one["name"] for one in json.loads(out)["neighbors"]} == {*AWKWARD, "dog.n.01"} - {"NA"}
    assert "\x1b" not in err and r"a\x1b[2Jb" in err and len(err.splitlines()) == len(AWKWARD)


def test_a_name_outside_the_terminals_encoding_is_escaped(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["neighbors", "NA"]) == 0
    assert rb"\u72ac" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("arguments", "lengths"),
    [
        ("stored.npz", True),
        ("stored.npz --no-lengths", False),
        ("trained.npz --held-out held.txt", True),
        ("bare.npz train.txt --held-out held.txt --lengths", True),
        ("trained.npz whole.txt --held-out held.txt", True),
        ("bare.npz train.txt --held-out held.txt", False),
    ],
)
def test_eval_scores_a_disconnected_graph_as_scipy_and_scikit_learn_do(folder, capsys, arguments, lengths):
    model, distances = product()[0], product_distances()
    # Two subtrees are cut loose, and so is the last node.
    edges, held = model.edges[2:-1], np.array([[1, 0], [2, 0], [5, 30], [39, 12]])
    weights = np.linspace(0.5, 3, len(edges))
    trained = replace(model, edges=edges, lengths=weights)
    trained.save("trained.npz")
    replace(trained, held_out=held).save("stored.npz")
    replace(model, edges=None).save("bare.npz")
    train = "".join(f"n{a} n{b} {weight}\n" for (a, b), weight in zip(edges, weights, strict=True))
    (folder / "train.txt").write_text(train)
    (folder / "held.txt").write_text("".join(f"n{a} n{b}\n" for a, b in held))
    (folder / "whole.txt").write_text(train + "".join(f"n{a} n{b} 0.1\n" for a, b in held))
    matrix, wanted = np.zeros((2, 40, 40))
    matrix[*edges.T], wanted[*held.T] = weights if lengths else 1, 1
    paths, scored = floyd_warshall(matrix, directed=False), np.triu(matrix + matrix.T == 0, 1)
    connected = np.isfinite(paths) & (paths > 0)
    distortion = np.abs(distances[connected] / paths[connected] - 1).mean()
    auc = roc_auc_score((wanted + wanted.T)[scored], -distances[scored])
    assert main(["eval", *arguments.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["distortion"], json.loads(out)["held_out"]["auc"]) == pytest.approx(
        (distortion, auc)
    )
    assert f"distortion {distortion:.4f}\n" in err and f"4 held-out edges: AUC {auc:.4f}\n" in err


def test_eval_says_what_it_samples(folder, capsys):
    replace(tree(names=1100), held_out=np.array([[5, 9]])).save("model.npz")
    assert main(["eval", "--sample", "9", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "at the best scale (a sample of 9 of 1,100 nodes)" in err and "a sample of 500,000 pairs" in err
    assert json.loads(out)["distortion_sampled"] and json.loads(out)["held_out"]["auc_sampled"]


def test_a_complete_graph_keeps_its_other_scores(folder, capsys):
    replace(tree(names=3), held_out=np.array([[1, 2]]), settings={"objective": "links"}).save("model.npz")
    assert main(["eval", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["held_out"]["auc"] is None and "no AUC, since there is no unrelated pair" in err


def test_word2vec_text_keeps_far_distances(tmp_path):
    model = tree(dim=3, names=["a b", "c\u00a0d", "e\nf", *"ghijklmn"], radius=24)
    result = embed.export(model, tmp_path / "v.txt")
    header, *rows = (line.split(" ") for line in (tmp_path / "v.txt").read_text("utf-8").splitlines())
    assert header == ["11", "3"] and [row[0] for row in rows[:4]] == ["a_b", "c_d", "e_f", "g"]
    assert (result.changed_names, result.beyond_float32) == (3, np.sum(model.points[:, 0] > np.cosh(15)))
    ball = np.array([row[1:] for row in rows], float)
    for i, j in itertools.combinations(range(11), 2):
        # At radius 24, one rounding of a coordinate moves a point by e²⁴·2⁻⁵⁴ = 1.5e-6.
        assert exact_distance(ball[i], ball[j], "poincare") == pytest.approx(
            exact_distance(model.points[i], model.points[j], "lorentz"), abs=1e-5
        )


def test_max_radius_moves_only_the_far_points(tmp_path):
    model = tree("poincare", radius=24)
    before = model.points.copy()
    result = embed.export(model, tmp_path / "v.csv", max_radius=10)
    ball = np.loadtxt(tmp_path / "v.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    norms = np.linalg.norm(before, axis=1, keepdims=True)
    assert ball == pytest.approx(before / norms * norms.clip(max=np.tanh(5)), rel=1e-12)
    assert result.moved_points == np.sum(norms > np.tanh(5)) > 0
    assert (model.points == before).all()


@given(st.lists(st.text("=+-@\t\r\n'\",; aé", max_size=4), min_size=1, unique=True), st.sampled_from(SPACES))
@example([*AWKWARD, "'", "'=a", " =a", "-1", "@a", "\ta", "\ra", "a;=1"], "lorentz")
def test_csv_holds_no_formula_and_gives_everything_back(tmp_path, names, space):
    model = tree(space, names=names)
    embed.export(model, tmp_path / "v.csv")
    with open(tmp_path / "v.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[:3] == ["name", "x0", "x1"]
    assert not [row for row in rows if row[0].lstrip(" ").startswith(tuple("=+-@\t\r"))]
    assert [row[0].removeprefix("'") for row in rows] == names
    assert (np.array([row[1:] for row in rows], float) == model.points).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tree(names=["a b", "a_b"]), {}, "would both be written"),
        (tree(names=["a", "\ud800"]), {}, "not valid Unicode"),
        (tree(radius=60), {}, "--max-radius"),
        (tree("sphere"), {"coordinates": "poincare"}, "no place in the Poincaré ball"),
        (tree(), {"format": "xml"}, "unknown format"),
        (tree("poincare", radius=60), {}, "off the manifold"),
        (replace(tree(), names=["a"]), {}, "1 names"),
        (replace(tree(), edges=np.array([[0, 40]])), {}, "edges"),
    ],
)
def test_a_refused_export_leaves_the_earlier_file(tmp_path, model, options, message):
    (tmp_path / "v.txt").write_text("earlier")
    with pytest.raises(InputError, match=message):
        embed.export(model, tmp_path / "v.txt", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("coordinates", ["stored", "poincare"])
def test_a_products_csv_holds_all_that_its_distances_need(tmp_path, coordinates):
    embed.export(product()[0], tmp_path / "v.csv", coordinates=coordinates)
    with open(tmp_path / "v.csv", newline="") as file:
        first, second, *_ = csv.DictReader(file)
    squares = 0
    for prefix in "sphere1", "lorentz2" if coordinates == "stored" else "poincare2", "euclidean3":
        x, y = (
            np.array([row[key] for key in row if key.startswith(f"{prefix}_x")], float)
            for row in (first, second)
        )
        squares += (float(first[f"{prefix}_scale"]) * exact_distance(x, y, prefix[:-1])) ** 2
    assert squares**0.5 == pytest.approx(product_distances()[0, 1])


def test_one_factor_is_exported_as_a_model_of_its_own(folder, capsys):
    model, parts = product()
    model.save("model.npz")
    embed.export(parts[1], "alone.txt")
    assert main(["export", "--out", "v.txt", "--factor", "2"]) == 0
    assert (folder / "v.txt").read_text() == (folder / "alone.txt").read_text()
    assert "by the model's scale, 2.0" in capsys.readouterr().out


def test_export_command_says_how_to_load_the_file(folder, capsys):
    assert main(["export", "--out", "v.vec", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["coordinates"] == "poincare"
    assert "datatype=numpy.float64" in err and "underscores" in err and "float32" in err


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("neighbors NA -k 0", "1 or more"),
        ("neighbors São Paulo", "quotes"),
        ("neighbors zzzz", "none is close"),
        ("neighbors absent.npz NA", "cannot read"),
        ("neighbors nan.npz n0", "'n3' is NaN"),
        ("plot nan.npz", "'n3' is NaN"),
        ("plot cut.npz", "damaged"),
        ("plot --out d.gif", ".png or .svg"),
        ("plot absent.npz --out nowhere/d.png", "cannot be written"),
        ("plot --labels -1", "0 or more"),
        ("plot --root dog", "did you mean 'dog.n.01'"),
        ("plot --root 007 --label NA", "not below"),
        ("export nan.npz --out v.csv", "'n3' is NaN"),
        ("export --out v.xlsx", "--format"),
        ("export --out v.txt.gz --format word2vec", "plain text"),
        ("export --out model.npz --format csv", "overwrite the input"),
        ("export --out v.txt --max-radius nan", "above 0"),
        ("export product.npz --out v.txt", "write a .csv, or pass --factor"),
        ("export product.npz --out v.csv --factor 0", "from 1 to 3"),
        ("plot product.npz --factor 4", "from 1 to 3"),
        ("plot --factor 2", "leave it out"),
        ("eval product.npz --lengths", "does not record its edges' lengths"),
        ("eval product.npz --held-out seen.txt", "trained on 1 of the 2 held-out edges"),
        ("eval product.npz new.txt --held-out new.txt", "all the edges are held out"),
        ("eval product.npz new.txt --lengths", "no weights"),
        ("eval lengths.npz new.txt", "--no-lengths"),
        ("eval product.npz - --held-out -", "standard input"),
        ("eval --undirected --held-out new.txt", "lacks 3 of"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(folder, capsys, arguments, message):
    broken = tree()
    broken.points[3, 1] = np.nan
    broken.save("nan.npz")
    product()[0].save("product.npz")
    replace(product()[0], lengths=np.full(39, 2.0)).save("lengths.npz")
    (folder / "seen.txt").write_text("n0 n1\nn1 n2\n")
    (folder / "new.txt").write_text("n3 n2\nn1 n2\n")
    (folder / "cut.npz").write_bytes((folder / "model.npz").read_bytes()[:200])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
