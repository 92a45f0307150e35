"""Every format computes the policy's actions, for every algorithm, network and space."""

import json
import runpy
import shutil
import subprocess
import sys

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from support.exports import (
    assert_exports_match,
    load_c_policy,
    make_function_policy,
    run_numpy_file,
    run_onnx_file,
    to_deterministic_policy,
)
from support.policies import (
    ACTION_BOX,
    DISCRETE_SPACE,
    MIXED_SPACE,
    OBSERVATION_BOX,
    make_random_policy,
    with_weights,
)

import acritic
from acritic import AcriticError
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.cli.main import main
from acritic.export import BACKENDS, to_c
from acritic.runs.directory import BEST_POLICY_FILE

CATEGORY_TUPLE = spaces.Tuple([spaces.Discrete(5, start=2), spaces.MultiDiscrete([2, 3])])
CUSTOM_ALGORITHM_SOURCE = """
import acritic, equinox as eqx

def make_network(input_size, output_size, key):
    return eqx.nn.Linear(input_size, output_size, key=key)

Custom = acritic.A2C(network=make_network)
"""


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_every_algorithm(name, tmp_path):
    is_discrete = name in ("q-learning", "dqn", "reinforce", "a2c-q", "a2c")
    actions = DISCRETE_SPACE if is_discrete else ACTION_BOX
    assert_exports_match(make_random_policy(name, OBSERVATION_BOX, actions), tmp_path)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "settings"),
    [
        ("q-learning", CATEGORY_TUPLE, DISCRETE_SPACE, {"network": "tabular", "double": True}),
        ("actor-critic", spaces.Discrete(7), ACTION_BOX, {"network": "tabular"}),
        (
            "dpg",
            OBSERVATION_BOX,
            ACTION_BOX,
            {"network": "linear", "normalise_observations": False},
        ),
        ("ppo", MIXED_SPACE, spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [7, 3]]), {}),
        ("ppo", OBSERVATION_BOX, spaces.MultiBinary(3), {}),
        ("ppo", OBSERVATION_BOX, spaces.Box(-3, 9, (2,), np.int16), {"std": "state"}),
        ("dpg", OBSERVATION_BOX, spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf])), {}),
        ("sac", OBSERVATION_BOX, spaces.Box(0.1, 0.3, (), np.float64), {}),
    ],
)
def test_every_network_and_space(name, observations, actions, settings, tmp_path):
    assert_exports_match(make_random_policy(name, observations, actions, **settings), tmp_path)


def test_images_export_to_onnx_and_numpy_and_are_rejected_in_c(tmp_path):
    front, depth = (spaces.Box(0, 255, shape, np.uint8) for shape in ((2, 9, 12), (8, 10)))
    policy = make_random_policy("ppo", spaces.Dict(front=front, pose=OBSERVATION_BOX, depth=depth))
    with pytest.raises(AcriticError, match=r"observation\['(front|depth)'\] is an image"):
        policy.export(tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())
    assert_exports_match(policy, tmp_path, (".onnx", ".py"))


class ManyPrimitivesNetwork(eqx.Module):
    first: eqx.nn.MLP
    norm: eqx.nn.LayerNorm
    last: eqx.nn.Linear

    def __init__(self, input_size, output_size, key):
        self.first = eqx.nn.MLP(input_size, 6, 8, 1, jax.nn.gelu, key=key)
        self.norm = eqx.nn.LayerNorm(6)
        self.last = eqx.nn.Linear(18, output_size, key=key)

    def __call__(self, x):
        x = self.norm(self.first(x))
        x = x + jax.nn.silu(x) * jax.nn.elu(x[::-1]) - jax.nn.softplus(x) * jnp.sign(x).min()
        tokens = x.reshape(2, 3)
        attended = jax.nn.softmax(tokens @ tokens.T) @ tokens
        smooth = jax.nn.gelu(jnp.sin(x), approximate=False) + (1.5 + jnp.cos(x)) ** -2
        gathered = jnp.pad(jax.nn.leaky_relu(x)[np.array([4, 0, 0, 2])], 1, constant_values=0.5)
        return self.last(jnp.concatenate([attended.T.ravel(), smooth, gathered]))


def test_a_custom_network(tmp_path):
    policy = make_random_policy("td3", network=ManyPrimitivesNetwork)
    assert_exports_match(cloudpickle.loads(cloudpickle.dumps(policy)), tmp_path)


def test_exports_give_hand_computed_actions(tmp_path):
    policy = make_function_policy(lambda obs: obs[:, :2] - obs[:, 2:])
    observations = np.float32([[1, 0, 0.5], [9, -9, 0], [-9, 9, 0]])
    expected = np.float32([[1, 0.25], [2, 0.1], [-2, 0.7]])
    for suffix in BACKENDS:
        policy.export(tmp_path / f"policy{suffix}")
    for actual in (
        run_onnx_file(tmp_path / "policy.onnx", OBSERVATION_BOX, observations),
        run_numpy_file(tmp_path / "policy.py", OBSERVATION_BOX, observations),
        np.array(list(map(load_c_policy(tmp_path / "policy.c", 2), observations))),
    ):
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)
        np.testing.assert_array_equal(actual[1:], expected[1:])


def test_an_actor_that_ignores_its_observation(tmp_path):
    policy = make_function_policy(lambda obs: jnp.full((len(obs), 2), 0.5))
    for suffix in BACKENDS:
        assert policy.export(tmp_path / f"policy{suffix}").difference < 1e-6


@pytest.mark.parametrize("suffix", BACKENDS)
def test_an_unsupported_primitive_is_rejected_by_name(suffix, tmp_path):
    policy = make_function_policy(lambda obs: jnp.cumsum(obs, 1)[:, :2])
    with pytest.raises(AcriticError, match="cumsum"):
        policy.export(tmp_path / f"policy{suffix}")
    assert not list(tmp_path.iterdir())


def test_an_unsupported_primitive_that_the_action_does_not_need_is_dropped(tmp_path):
    policy = make_function_policy(lambda obs: jnp.concatenate([obs, jnp.cumsum(obs, 1)], 1)[:, :2])
    assert policy.export(tmp_path / "policy.py").difference < 1e-6


def test_keys_and_names_are_escaped(tmp_path):
    keys = ["*/ #error /*", '"""\nraise SystemExit\n', "??/\n\\", "é\0\ud800", "{x}%s", ""]
    keys += ["action", "a.b", "constant_0"]
    leaves = [(key, spaces.Box(-1, 1, ())) for key in keys]
    space = spaces.Dict([*leaves, ("a", spaces.Dict(b=spaces.Box(-1, 1, ())))])
    policy = make_random_policy("ppo", space, env="coding: utf-7 +AAo-1/0 */\r\n" + "".join(keys))
    assert_exports_match(policy, tmp_path)
    assert all((tmp_path / name).read_bytes().isascii() for name in ("policy.c", "policy.py"))
    metadata = {x.key: x.value for x in onnx.load(tmp_path / "policy.onnx").metadata_props}
    paths = json.loads(metadata["inputs"])
    assert list(paths.values()) == [*([key] for key in keys), ["a", "b"]]
    assert (paths["action"], paths["a.b"], paths["a.b_"]) == (["action"], ["a.b"], ["a", "b"])


def test_each_header_names_the_inputs_that_the_policy_ignores(tmp_path):
    leaves = [("gear", DISCRETE_SPACE), ("at", OBSERVATION_BOX), ("*/\n'é", ACTION_BOX)]
    policy = make_random_policy("ppo", spaces.Dict(leaves))
    assert b"never varied" not in to_c.render(to_deterministic_policy(policy))
    statistics = policy.weights.statistics
    std = np.float32([0, 1, 0, 1, 1, 0])
    statistics = statistics._replace(
        readings=statistics.readings._replace(std=std),
        scaling=statistics.scaling._replace(scale=std),
    )
    assert_exports_match(with_weights(policy, statistics=statistics), tmp_path)
    for header in (
        onnx.load(tmp_path / "policy.onnx").doc_string,
        (tmp_path / "policy.py").read_text().partition("import numpy")[0],
        (tmp_path / "policy.c").read_text().partition("*/")[0],
    ):
        first, second = (line for line in header.splitlines() if "  observation[" in line)
        assert "never varied" in header and first.endswith(" observation['at'][1]")
        assert second.endswith("][1]") and r"\xe9" in second


def test_the_numpy_file_imports_only_numpy_and_rejects_invalid_input(tmp_path):
    policy = make_random_policy("ppo", MIXED_SPACE)
    path = policy.export(tmp_path / "policy.py").path
    obs = {"speed": [[1, 2], [3, 4]], "gear": -1, "arm": ([0, 1], 7), "dials": [6, 2]}
    script = f"import policy, sys; print(policy.act({obs}).tolist()); print(*sys.modules)"
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    action, modules = stdout.splitlines()
    np.testing.assert_allclose(json.loads(action), policy.act(obs), atol=1e-5)
    assert not {"jax", "acritic", "gymnasium"} & set(modules.split())
    act = runpy.run_path(str(path))["act"]
    nan_speed = np.full((2, 2), np.nan)
    for change in {"gear": 3}, {"dials": [0, 2]}, {"speed": [1]}, {"speed": nan_speed}:
        with pytest.raises(ValueError, match="The observation"):
            act(obs | change)


def test_invalid_requests_write_nothing(tmp_path):
    policy = make_random_policy("ppo")
    with pytest.raises(AcriticError, match=r"must end in \.onnx, \.py or \.c"):
        policy.export(tmp_path / "policy.pt")
    with pytest.raises(AcriticError, match="Can't write"):
        policy.export(tmp_path / "missing" / "policy.py")
    nan_actor = jax.tree.map(lambda array: array * np.nan, policy.weights.actor)
    with pytest.raises(AcriticError, match="NaN"):
        with_weights(policy, actor=nan_actor).export(tmp_path / "policy.py")
    large_actions = make_random_policy("ppo", actions=spaces.Discrete(3, start=2**24))
    with pytest.raises(AcriticError, match="float can't hold"):
        large_actions.export(tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())


def test_without_a_runtime_or_compiler_only_an_unchecked_export_is_written(tmp_path, monkeypatch):
    policy = make_random_policy("ppo")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(AcriticError, match=r"\[onnx\]"):
        policy.export(tmp_path / "policy.onnx")
    with pytest.raises(AcriticError, match=r"no cc, gcc or clang.*--unchecked.*check=False"):
        policy.export(tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())
    for name in "policy.c", "policy.onnx":
        result = policy.export(tmp_path / name, check=False)
        assert result.difference is None and "NOT checked" in str(result) and result.path.exists()


def test_the_command_exports_the_final_or_best_policy_of_a_run(tmp_path, capsys):
    (tmp_path / "custom.py").write_text(CUSTOM_ALGORITHM_SOURCE)
    algorithm = f"{tmp_path / 'custom.py'}:Custom"
    run_directory, path = tmp_path / "run", tmp_path / "policy.py"
    final_policy = acritic.train(
        algorithm, "Pendulum-v1", 256, out=run_directory, eval_episodes=1, progress=False
    ).policy
    doubled_actor = jax.tree.map(lambda array: 2 * array, final_policy.weights.actor)
    best_policy = with_weights(final_policy, actor=doubled_actor)
    best_policy.save(run_directory / BEST_POLICY_FILE, overwrite=True)
    command = ["export", str(run_directory), str(path)]
    with pytest.raises(SystemExit):
        main(command)
    assert "--algo" in capsys.readouterr().err and not path.exists()
    for policy, flags in (final_policy, []), (best_policy, ["--best"]):
        main([*command, "--algo", algorithm, *flags])
        result = policy.export(tmp_path / "expected.py")
        assert 0 < result.difference < 1e-4
        assert f"is {result.difference:.2g}." in capsys.readouterr().out
        assert path.read_bytes() == result.path.read_bytes()
