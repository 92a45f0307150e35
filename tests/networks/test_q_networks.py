"""The limit on the size of a Q function for discrete actions."""

import pytest
from gymnasium import spaces

from acritic import AcriticError, Agent


def test_q_function_rejects_too_many_joint_actions():
    with pytest.raises(AcriticError, match="1,048,576 joint actions"):
        Agent("q-learning", spaces.Discrete(2), spaces.MultiBinary(20))
