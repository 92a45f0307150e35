"""Use a custom Equinox module as the body of both the actor and the critic."""

import equinox as eqx
import jax

import acritic


class Residual(eqx.Module):
    """Maps one vector to another. acritic adds the batch axes and the distribution."""

    first: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    block: eqx.nn.MLP
    last: eqx.nn.Linear

    def __init__(self, inputs, outputs, *, key):
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Linear(inputs, 32, key=keys[0])
        self.norm = eqx.nn.LayerNorm(32)
        self.block = eqx.nn.MLP(32, 32, 64, depth=1, activation=jax.nn.silu, key=keys[1])
        self.last = eqx.nn.Linear(32, outputs, key=keys[2])

    def __call__(self, x):
        x = self.first(x)
        return self.last(x + self.block(self.norm(x)))


ResidualPPO = acritic.PPO(network=Residual)  # on the command line: custom_network.py:ResidualPPO

if __name__ == "__main__":
    acritic.train(ResidualPPO, "CartPole-v1", steps=50_000, out="runs/residual")
    policy = acritic.load("runs/residual", algorithm=ResidualPPO)
    print(policy.export("residual.py"))
