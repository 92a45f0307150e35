"""Call an `Agent` from a simulator's own loop. A second run continues where the first stopped."""

from pathlib import Path

import gymnasium

import acritic

simulator = gymnasium.make("Pendulum-v1")  # or any source of observations and rewards
directory = Path("runs/rig")
session_steps = 4_000

if directory.exists():
    agent = acritic.Agent.load(directory)
else:
    agent = acritic.Agent(
        "sac", simulator.observation_space, simulator.action_space, steps=2 * session_steps
    )

obs, _ = simulator.reset(seed=agent.steps)
for _ in range(session_steps):
    obs, reward, terminated, truncated, _ = simulator.step(agent.act(obs))
    agent.observe(obs, reward, terminated, truncated)
    if terminated or truncated:
        obs, _ = simulator.reset()

agent.save(directory)
print(f"After {agent.steps} steps: {acritic.evaluate(agent.policy, 'Pendulum-v1')}")
