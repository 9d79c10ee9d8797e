"""What the commands that read a model refuse."""

from dataclasses import replace

import numpy as np
import pytest

from riemtorch.cli import main
from tests.support.embeddings import product, tree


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
