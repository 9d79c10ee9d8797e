import numpy as np
import pytest
import torch

from riemtorch.kernels.cpu.jacobi import eigenpairs
from tests.support.catalogue import assert_close

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@DTYPES
@pytest.mark.parametrize("size", [1, 2, 7, 24])
def test_against_numpy_at_any_scale_and_with_repeated_eigenvalues(dtype, size):
    info, noise = torch.finfo(dtype), torch.randn(19, size, size, dtype=torch.float64)
    a = noise + noise.mT
    a[0], a[1], a[2], a[3] = 0, 1, torch.eye(size), noise[3, :, :1] @ noise[3, :, :1].T
    scales = torch.ones(19, 1, 1, dtype=torch.float64)
    scales[4], scales[5], scales[6] = info.max**0.9, info.tiny**0.7, 10 * info.tiny
    values, vectors = (part.double() for part in eigenpairs((a * scales).to(dtype).mT))
    values, tolerance = values / scales[..., 0], 16 * size * info.eps
    assert_close(values, torch.tensor(np.linalg.eigvalsh(a.numpy())), tolerance)
    assert_close(vectors * values[:, None] @ vectors.mT, a, tolerance)
    assert_close(vectors.mT @ vectors, torch.eye(size, dtype=torch.float64).expand_as(a), 16 * info.eps)


@DTYPES
def test_a_matrix_is_not_touched_by_its_neighbors(dtype):
    noise = torch.randn(5, 4, 4, dtype=dtype)
    a = noise + noise.mT
    a[1, 0, 0], a[2, 0, 1], a[2, 1, 0], a[3, 2, 2] = torch.nan, torch.inf, torch.inf, -torch.inf
    values, vectors = eigenpairs(a)
    assert values[1:4].isnan().all()
    for row in (0, 4):
        assert all(map(torch.equal, (values[row], vectors[row]), eigenpairs(a[row])))
