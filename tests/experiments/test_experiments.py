"""`acritic reproduce`, and the experiments at a small size."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.stats
from matplotlib.image import imread

from acritic import SAC, ActorCritic
from acritic.cli.main import main
from acritic.envs.exact import ContinuousBandit, LinearQuadratic
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.experiments import (
    bias_variance,
    continuous_bandit,
    entropy,
    exploitation,
    gradient_theorems,
    ladder,
    overestimation,
    result,
    short_corridor,
    td3_ablation,
)
from acritic.experiments.multi_seed import train_policies
from acritic.experiments.sweeps import GridSearch
from acritic.experiments.value_estimates import compute_learned_and_true_values
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.policy_params import PolicyParams


def test_listing_names_every_experiment_without_importing_jax():
    script = "import sys; from acritic.cli.main import main; main(['reproduce']); "
    script += "assert 'jax' not in sys.modules"
    listing = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    modules = [bias_variance, continuous_bandit, entropy, gradient_theorems, ladder]
    modules += [exploitation, overestimation, short_corridor, td3_ablation]
    names = {module.__name__.rpartition(".")[2].replace("_", "-") for module in modules}
    assert {line.split()[0] for line in listing.stdout.decode().splitlines()} == names


def test_a_wrong_name_or_directory_is_rejected_before_anything_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(ladder, "run")
    (tmp_path / "file").touch()
    for arguments, message in (
        (["lader"], "mean 'ladder'"),
        (["ladder", "--out", "file"], "write"),
    ):
        with pytest.raises(SystemExit):
            main(["reproduce", *arguments])
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_entropy_gives_the_boltzmann_policy_and_writes_its_files(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(entropy.run, "__defaults__", (2, 6000))
    main(["reproduce", "entropy", "--out", str(tmp_path / "new")])
    saved = json.loads((tmp_path / "new" / "entropy.json").read_text())
    assert capsys.readouterr().out.strip() == saved["finding"]
    assert imread(tmp_path / "new" / "entropy.png").std() > 0

    alpha = np.array(saved["numbers"]["alpha"])
    weights = np.exp(np.array([1, 0.5, 0]) / alpha[:, None])
    boltzmann = weights / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(saved["numbers"]["probabilities"], [boltzmann] * 2, atol=0.02)
    np.testing.assert_allclose(np.square(saved["numbers"]["std"]), [alpha / 2] * 2, rtol=0.08)


@pytest.mark.slow
def test_the_short_corridor_follows_figure_13_2():
    numbers = short_corridor.run(seeds=15, episodes=400).numbers
    _, plain, _, baseline = (np.median(each, axis=0) for each in numbers["return"].values())
    at_200 = list(numbers["episode"]).index(200)
    assert plain[0] == pytest.approx(-82.1, abs=0.05)
    assert plain[at_200] == pytest.approx(-21, abs=5)
    assert baseline[at_200] == pytest.approx(-12, abs=0.5)
    p_right = list(numbers["p_right"].values())[-1][:, at_200:]
    assert np.median(p_right) == pytest.approx(2 - np.sqrt(2), abs=0.04)


@pytest.mark.slow
def test_sampled_gradients_converge_only_with_gamma_n():
    errors = gradient_theorems.run(seeds=2, episodes=5000).numbers["relative_error"]
    last = {name: each[:, -1].mean() for name, each in errors.items()}
    assert last["stochastic"] < 0.2 and last["with baseline"] < 0.1 and last["deterministic"] < 0.03
    assert last["with baseline, no γ^n"] > 0.5 and last["deterministic, no γ^n"] > 0.5


@pytest.mark.slow
def test_bootstrapping_trades_variance_for_the_critics_bias():
    numbers = bias_variance.run(seeds=2, episodes=5000).numbers
    exact, inexact = numbers["squared_bias"].values()
    for name in ("GAE(0.7)", "TD", "Q critic, expected"):
        assert np.abs(exact[name]).mean() < 0.01
    assert inexact["TD"].mean() > 0.02 and exact["Q critic, max"].mean() > 0.02
    variance = numbers["variance"]["exact critic"]
    by_decreasing_variance = ["Monte Carlo", "with baseline", "GAE(0.9)", "GAE(0.7)", "GAE(0.4)"]
    assert (np.diff([variance[name] for name in by_decreasing_variance], axis=0) < 0).all()


@pytest.mark.slow
def test_the_compatible_critic_beats_a_learned_gaussian_on_a_small_bandit(monkeypatch):
    for name in ("score, fixed σ", "fitted score"):  # each would need one more compilation
        monkeypatch.delitem(continuous_bandit.METHODS, name)
    numbers = continuous_bandit.run(3, batches=300, tuning_seeds=1, dimensions=(10,)).numbers
    sgd, score, fitted = map(np.median, numbers["actions_to_goal"][10].values())
    assert fitted < sgd < score < np.inf

    # Least squares finds the exact slope, so each step multiplies the action's error by 1 - 2αC.
    bandit = ContinuousBandit(dimensions=10)
    rate = numbers["settings"][10]["fitted deterministic"]["learning_rate"]
    action_error = (np.eye(10) - 2 * rate * bandit.C) @ bandit.centre
    exact = action_error @ bandit.C @ action_error / (bandit.centre @ bandit.C @ bandit.centre)
    np.testing.assert_allclose(numbers["cost"][10]["fitted deterministic"][:, 0], exact, rtol=0.1)


@pytest.mark.slow
def test_a_baseline_and_then_bootstrapping_each_learn_the_noisy_rooms_faster(monkeypatch):
    monkeypatch.setattr(ladder, "LEARNING_RATES", (2**-5, 2**-3))
    monkeypatch.setattr(ladder, "CRITIC_LEARNING_RATES", (0.3,))
    numbers = ladder.run(seeds=32, steps=800, tuning_runs=16, tasks=("noisy rooms",)).numbers
    plain, baseline, *bootstrapped = (x.mean() for x in numbers["regret"]["noisy rooms"].values())
    assert 100 > plain > baseline > max(bootstrapped) > 0


def test_regret_runs_from_the_uniform_policy_to_the_best():
    always_correct = np.broadcast_to([0, 50], (7, 2))
    random_first_step = always_correct * (np.arange(7) > 0)[:, None]
    regrets = ladder.compute_regret(
        ladder.make_lock(), np.array([0 * always_correct, random_first_step, always_correct])
    )
    np.testing.assert_allclose(regrets, [100, 100 * (1 / 2) / (1 - 1 / 64), 0], atol=1e-6)


def test_vmapped_runs_equal_separate_runs_and_are_tuned_on_other_seeds():
    env = resolve_env(ladder.make_noisy_rooms())
    algorithm = ActorCritic.classic(network="tabular", gamma=0.95)
    search, loss_inputs = (
        GridSearch(
            env, steps=400, stage_count=ladder.STAGE_COUNT, seed_count=3, tuning_seed_count=2
        ),
        [],
    )

    def loss_fn(tables):
        loss_inputs.append(tables)
        return -np.abs(tables).sum((-2, -1))

    grid = {"learning_rate": (0.1, 0.01), "critic_learning_rate": (1e9, 0.1)}
    settings, tables = search.find_best(algorithm, grid, loss_fn)
    assert settings == {"learning_rate": 0.1, "critic_learning_rate": 0.1}
    assert np.isnan(loss_inputs[0][[0, 2], :, -1]).all()
    assert not any(
        np.allclose(tried, reported) for tried in loss_inputs[0][1] for reported in tables
    )
    (separate_run,) = train_policies(algorithm.replace(**settings), env, 400, seed=2)
    np.testing.assert_allclose(
        tables[2, -1], separate_run.weights.actor.network.body.rows, atol=1e-4
    )


@pytest.mark.slow
def test_each_of_td3s_changes_affects_the_run_and_ddpg_overestimates_more():
    numbers = exploitation.run(seeds=2, steps=240, quiet_seeds=0).numbers["noisy rewards"]
    errors = numbers["error"]
    assert len(np.unique([each[:, -1] for each in errors.values()])) == 9 * 2
    assert np.max(list(numbers["return"].values())) < exploitation.compute_optimal_return()

    slow, fast = td3_ablation.run(seeds=2, steps=240).numbers["error"].values()
    for name in slow:
        assert np.array_equal(slow[name], errors[name]) and (slow[name] != fast[name]).any()

    td3 = exploitation.make_td3_ablations(3000)["TD3"]
    ddpg = td3.replace(critic_target="single", smoothing_std=0, policy_delay=1)
    errors, _ = exploitation.measure_errors_and_returns(
        {"DDPG": ddpg, "TD3": td3}, 1, seeds=2, steps=3000
    )
    ddpg_error, td3_error = (each[:, exploitation.SECOND_HALF].mean() for each in errors.values())
    assert ddpg_error > max(td3_error, 1)


@pytest.mark.slow
def test_the_smaller_of_two_critics_gives_the_lowest_values():
    numbers = overestimation.run(seeds=2, steps=600).numbers
    ddpg, double, clipped = (each[:, -1].mean() for each in numbers["learned"].values())
    assert clipped < min(ddpg, double) < 0


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_true_values_are_exact_for_a_policy_that_ignores_the_state(alpha):
    env = resolve_env(LinearQuadratic([[0.5]], [[0]], [[0]], [[3]], noise=0, bound=1))
    spec, key = env.codec.build_spec(), jax.random.key(0)
    state = SAC.classic(network="linear").resolve_auto_settings(spec, 100).init(spec, key)
    statistics = RunningStatistics.create_empty(
        spec, normalise_observations=False, scale_rewards=False
    )
    actor = eqx.tree_at(lambda x: x.network.body.bias, state.actor.network, np.float32([0.5, -3]))
    weights = PolicyParams(actor, state.critic.network, statistics)
    learned, true = compute_learned_and_true_values(
        JaxVecEnv.from_resolved_env(env), weights, 0.9, 0, alpha
    )

    unsquashed = scipy.stats.norm(0.5, np.exp(-3))
    entropy = unsquashed.entropy() + unsquashed.expect(
        lambda u: -2 * np.log(np.cosh(u)), lb=0, ub=1
    )
    if alpha is None:
        exact = -3 * np.tanh(0.5) ** 2 / (1 - 0.9)
    else:
        exact = (
            -3 * unsquashed.expect(lambda u: np.tanh(u) ** 2, lb=0, ub=1) + 0.9 * alpha * entropy
        ) / 0.1
    assert learned == 0 and true == pytest.approx(exact, abs=0.5 if alpha else 1e-3)


@pytest.mark.parametrize(
    ("statistic", "count"), [(result.estimate_mean, 5), (result.estimate_median, 20)]
)
def test_intervals_have_95_percent_coverage(statistic, count):
    estimate = statistic(np.random.default_rng(0).normal(3, 2, (count, 20_000)))
    assert np.mean((estimate.low < 3) & (estimate.high > 3)) == pytest.approx(0.955, abs=0.01)


def test_non_finite_numbers_are_saved_as_null(tmp_path):
    figure, _ = result.create_panels("", 1)
    result.ExperimentResult("", {10: {"cost": [1, np.inf]}}, figure).save(tmp_path / "x")
    assert json.loads((tmp_path / "x.json").read_text())["numbers"] == {"10": {"cost": [1, None]}}
