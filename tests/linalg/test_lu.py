"""Batches of large matrices, whose LU factorisation torch gets wrong once its threads have been set."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_large_rotations_have_determinant_one():
    rotations = rt.SpecialOrthogonal()
    x = rotations.projx(torch.randn(2, 6, 160, 160, dtype=torch.float64))
    assert np.linalg.det(x.numpy()) == pytest.approx(np.ones((2, 6)))
    assert rotations.check_point_on_manifold(x)


def test_large_inverses():
    x = torch.randn(4, 160, 160, dtype=torch.float64)
    x = x @ x.mT / 160 + torch.eye(160)
    assert_close(rt.linalg.sym_invm(x), torch.from_numpy(np.linalg.inv(x.numpy())))


def test_every_factorisation_goes_through_one_file():
    call = r"torch\.linalg\.(inv|solve|slogdet|det|lu|lu_factor)(_ex)?\("
    files = Path(rt.__file__).parent.rglob("*.py")
    assert [path.name for path in files if re.search(call, path.read_text(encoding="utf-8"))] == ["lu.py"]
