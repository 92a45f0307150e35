"""Policies with random weights, for tests that need a policy but no training."""

import jax
import numpy as np
from gymnasium import spaces

from acritic import registry
from acritic.engines.learner import get_policy_param_shapes
from acritic.policy.policy import Policy
from acritic.spaces.codec import SpaceCodec
from acritic.training.codec_options import apply_algorithm_options

OBSERVATION_BOX = spaces.Box(-np.inf, np.inf, (3,))
ACTION_BOX = spaces.Box(np.float32([-2, 0.1]), np.float32([2, 0.7]))
DISCRETE_SPACE = spaces.Discrete(3, start=-1)
MIXED_SPACE = spaces.Dict(
    [
        ("speed", spaces.Box(-5, 5, (2, 2), np.float64)),
        ("gear", spaces.Discrete(4, start=-1)),
        ("arm", spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (), np.int16)])),
        ("dials", spaces.MultiDiscrete([2, 3], start=[5, 0])),
    ]
)
POSITIVE_FIELDS = (".std", ".scale", ".samples", ".squares", ".visits")


def make_random_policy(
    algorithm,
    observations=OBSERVATION_BOX,
    actions=ACTION_BOX,
    env="Task",
    codec_options=(),
    **settings,
):
    """Return a policy of `algorithm` for these spaces, with seeded weights of plausible sizes."""
    algorithm = registry.create_algorithm(algorithm, settings={"width": 8} | settings)
    codec = apply_algorithm_options(algorithm, SpaceCodec(observations, actions))
    codec = codec.with_options(**dict(codec_options))
    spec = codec.build_spec()
    algorithm = registry.select_action_variant(algorithm, spec).resolve_auto_settings(spec, 10_000)
    rng = np.random.default_rng(0)

    def sample_array(path, template):
        values = rng.standard_normal(template.shape)
        if jax.tree_util.keystr(path).endswith(POSITIVE_FIELDS):
            values = 0.5 + np.abs(values)
        elif jax.tree_util.keystr(path).endswith(".contrast.gain"):
            values = (0.5 + np.abs(values)) / 255
        elif template.ndim > 1:
            values *= 1.5 / np.sqrt(template.shape[0])
        else:
            values *= 0.2
        return np.asarray(values, template.dtype)

    weights = jax.tree.map_with_path(sample_array, get_policy_param_shapes(algorithm, spec))
    origin = {
        "algorithm": registry.serialise_algorithm(algorithm),
        "env": {"name": env, "id": env, "kwargs": {}},
    }
    return Policy(weights, codec, origin)


def make_linear_policy(actions, weight, bias):
    """Return a policy whose actor computes `obs @ weight + bias`, with a log σ of 0."""
    algorithm = registry.find_algorithm("ppo").classic(network="linear", scale_rewards=True)
    policy = make_random_policy(algorithm, OBSERVATION_BOX, actions)
    values = {".weight": weight, ".bias": bias, ".log_std": 0}

    def fill_array(path, template):
        return np.full(template.shape, values[str(path[-1])], np.float32)

    return with_weights(policy, actor=jax.tree.map_with_path(fill_array, policy.weights.actor))


def with_weights(policy, **fields):
    """Return a copy of `policy` in which these fields of its `PolicyParams` are replaced."""
    return Policy(policy.weights._replace(**fields), policy.codec, policy.origin)


def sample_observations(space, count=24):
    space.seed(0)
    return [space.sample() for _ in range(count)]
