"""A bound on the steepest slope under the spectral norm, by dual ascent in NumPy and SciPy."""

import numpy as np
from scipy.linalg import orth
from scipy.optimize import minimize


def steepest_slope(gradient, equations, x):
    """No change of spectral norm 1 that keeps `equations(x)` constant has a greater slope than this.

    For every normal N, <G, U> = <G + N, U> is at most the nuclear norm of G + N, which is minimised here.
    The equations are quadratic, so a central difference is their exact derivative. All else about the
    manifold is unknown to this function.
    """
    units = [1, 1j] if np.iscomplexobj(x) else [1]
    basis = np.concatenate([unit * np.eye(x.size) for unit in units]).reshape(-1, *x.shape)
    jacobian = np.stack([(equations(x + e) - equations(x - e)).ravel() for e in basis])
    normals = orth(np.concatenate([jacobian.real, jacobian.imag], 1), 1e-9).T @ basis.reshape(len(basis), -1)

    def nuclear_norm(multipliers, smoothing):
        u, s, vh = np.linalg.svd(gradient + (multipliers @ normals).reshape(x.shape), full_matrices=False)
        smooth = np.hypot(s, smoothing)
        return smooth.sum(), (normals.conj() @ (u * (s / smooth) @ vh).ravel()).real

    multipliers, size = np.zeros(len(normals)), np.linalg.norm(gradient)
    for smoothing in (1e-2, 1e-3, 1e-4):
        multipliers = minimize(nuclear_norm, multipliers, (smoothing * size,), "L-BFGS-B", True).x
    return nuclear_norm(multipliers, 1e-12 * size)[0]
