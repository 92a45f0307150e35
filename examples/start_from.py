"""Fine-tune a saved policy on a modified environment that has the same spaces."""

import acritic

acritic.train("sac", "Pendulum-v1", steps=10_000, out="runs/earth")

higher_gravity = {"g": 13.0}
print("Before:", acritic.evaluate("runs/earth", "Pendulum-v1", env_kwargs=higher_gravity))
run = acritic.train(
    "sac", "Pendulum-v1", steps=5_000, env_kwargs=higher_gravity, start_from="runs/earth"
)
print("After: ", acritic.evaluate(run.policy, "Pendulum-v1", env_kwargs=higher_gravity))
