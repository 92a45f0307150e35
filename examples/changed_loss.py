"""PPO with a Huber loss for the critic. It supports both engines, seeds, resume and export.

acritic train examples/changed_loss.py:HuberPPO CartPole-v1 --seeds 10 --huber-delta 0.5
"""

import optax

import acritic


class HuberPPO(acritic.PPO):
    # A setting becomes a keyword argument, a command-line flag and a TOML key.
    huber_delta: float = acritic.setting(1.0, "Errors above this count linearly.", above=0)

    def critic_loss(self, critic, samples):
        errors = critic(samples.obs) - samples.lambda_return
        return optax.huber_loss(errors, delta=self.huber_delta).mean()


if __name__ == "__main__":
    run = acritic.train(HuberPPO(huber_delta=0.5), "CartPole-v1", steps=50_000, out="runs/huber")
    # A run directory contains no code, so pass the algorithm again.
    policy = acritic.load("runs/huber", algorithm=HuberPPO)
    print(acritic.evaluate(policy, "CartPole-v1"))
