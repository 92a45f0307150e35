import jax
import numpy as np
from numpy.testing import assert_allclose

from acritic.optim.whitening import scale_by_whitening


def test_whitening_gives_every_direction_of_a_hidden_matrix_the_same_step():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(4, 4)))[0] for _ in range(2))
    gradient = {
        "hidden": np.float32(left * [10, 3, 1, 0.5] @ right),
        "bias": np.float32([3, -1e-3]),
    }
    transform = scale_by_whitening()
    step, _ = jax.jit(lambda gradient: transform.update(gradient, transform.init(gradient)))(
        gradient
    )
    assert_allclose(step["hidden"], 0.4 * left @ right, atol=2e-3)  # Its RMS is 0.2.
    assert_allclose(step["bias"], [1, -1], atol=1e-3)  # This is Adam's step.
