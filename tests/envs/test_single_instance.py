"""Training and evaluating on an environment of which only one instance exists."""

import gymnasium
import numpy as np
from support.envs import CountingWalk, Rig
from support.training import (
    disable_curve_drawing,  # noqa: F401
    has_same_weights,
    train,
)


def test_a_factory_that_has_one_instance_or_one_licence_trains_on_that_one():
    singleton = CountingWalk()
    licensed = CountingWalk()
    available = [licensed]
    for instance, factory in ((singleton, lambda: singleton), (licensed, lambda: available.pop())):
        run = train(factory, envs=1)
        assert instance.steps_taken == run.steps + run.extra_steps


def find_unfinished_episodes(instance, run):
    """The training step of each episode that was left unfinished."""
    taken = np.cumsum([len(episode["actions"]) for episode in instance.episodes])
    earlier = 2 * np.nansum(run.metrics["eval_length"][:-1])
    return [
        n - earlier for n, item in zip(taken, instance.episodes, strict=True) if not item["ended"]
    ]


def test_one_instance_is_evaluated_only_between_its_episodes():
    instance = Rig()
    run = train(instance, 300, eval_every=50)
    assert np.isfinite(run.metrics["eval_return"]).sum() == 6
    # The run's last step leaves one episode unfinished, and the last evaluation follows it.
    assert find_unfinished_episodes(instance, run) in ([], [300])
    assert has_same_weights(run.policy, train(Rig(), 300, eval_every=50).policy)
    assert not instance.closed


def test_a_wrapper_of_that_instance_as_eval_env_is_still_that_instance():
    instance = Rig()
    run = train(instance, 300, eval_every=50, eval_env=gymnasium.Wrapper(instance))
    assert find_unfinished_episodes(instance, run) in ([], [300])


def test_on_one_instance_stop_at_keeps_the_policy_that_scored():
    whole = train(Rig(), 600, eval_every=50, learning_rate=0.03).metrics["eval_return"]
    target = np.nanmax(whole[:-1])
    run = train(Rig(), 600, eval_every=50, learning_rate=0.03, stop_at=target)
    assert (run.status, run.score.mean) == ("stop_at", target)
    assert run.steps == run.metrics["step"][-1] > 100
    assert run.policy.origin["step"] == run.best_policy.origin["step"] == run.steps
