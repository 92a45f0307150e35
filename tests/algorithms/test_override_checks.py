"""A subclass is rejected if it defines a method that looks like an override but is never called."""

import pytest

import acritic
from acritic import AcriticError
from acritic.algorithms.override_checks import RENAMED_METHODS


@pytest.mark.parametrize(
    ("name", "intended"),
    [
        *((name, "actor_loss") for name in ("actor_los", "policy_loss", "actorLoss", "loss_actor")),
        *((name, "critic_loss") for name in ("_critic_loss", "value_loss", "crtic_loss", "q_loss")),
    ],
)
@pytest.mark.parametrize("parent", [acritic.SAC, acritic.PPO])
def test_near_miss_of_a_loss_is_rejected(parent, name, intended):
    methods = {name: lambda self, network, samples: 0.0}
    with pytest.raises(AcriticError, match=f"{name}.*Did you mean '{intended}'"):
        type("Custom", (parent,), methods)
    with pytest.raises(AcriticError, match=intended):
        type("Custom", (type("Mixin", (), methods), parent), {})


def test_helper_may_have_a_name_like_a_loss():
    class Custom(acritic.TD3):
        def update(self, *arguments):
            return (lambda: self.value_loss())()

        def value_loss(self):
            return 1

        def actor_lr(self): ...

    assert Custom().update() == 1


def test_loss_that_the_parent_does_not_use_is_rejected():
    with pytest.raises(AcriticError, match="actor_loss, but its parent has none"):
        type("Custom", (acritic.QLearning,), {"actor_loss": lambda self, actor, samples: 0.0})


def test_override_of_a_renamed_method_is_rejected_with_its_new_name():
    with pytest.raises(AcriticError, match="Did you mean 'compute_soft_value'"):

        class Custom(acritic.SAC):
            def soft_value(self, *arguments):
                return 2 * super().soft_value(*arguments)

    # PPO never had such a method, so there the name is free.
    assert type("Custom", (acritic.PPO,), {"soft_value": lambda self: 1})().soft_value() == 1


def test_every_new_name_is_a_method():
    classes = acritic.SAC, acritic.TD3, acritic.DQN, acritic.PPO, acritic.Reinforce
    assert set(RENAMED_METHODS.values()) <= {name for cls in classes for name in dir(cls)}
