"""Export as word2vec text and as CSV."""

import csv
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from riemtorch import embed
from riemtorch.cli import main
from riemtorch.embed import InputError
from riemtorch.embed.spaces import SPACES
from tests.support.embeddings import AWKWARD, exact_distance, product, product_distances, tree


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
