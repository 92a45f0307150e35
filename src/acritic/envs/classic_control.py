"""Gymnasium's classic control environments, ported to JAX for the compiled engine.

Each state is one float32 vector, in the order of Gymnasium's own `state`.
"""

import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from acritic.envs.jax_env import JaxEnv

StepOutput = tuple[Array, Array, Array, Array]


class _JaxPort(JaxEnv):
    """The dynamics and spaces of a Gymnasium environment, with other random initial states."""

    fast_keys = True
    cheap_reset = True


class CartPole(_JaxPort):
    """Balance a pole by pushing its cart left or right. State: x, ẋ, θ, θ̇, with θ = 0 upright."""

    max_steps = 500
    MAX_POSITION = 2.4
    MAX_ANGLE = math.radians(12)

    def __init__(self) -> None:
        self.observation_space = _make_symmetric_box(
            2 * self.MAX_POSITION, np.inf, 2 * self.MAX_ANGLE, np.inf
        )
        self.action_space = Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        gravity = 9.8
        pole_mass = 0.1
        total_mass = 1.1
        half_length = 0.5
        dt = 0.02
        _, velocity, angle, angular_velocity = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force = jnp.where(action == 1, 10.0, -10.0)

        # With M the total mass:  M ẍ + m l cos θ θ̈ = F + m l θ̇² sin θ = f1,
        #                         cos θ ẍ + 4/3 l θ̈ = g sin θ = f2.
        coupling = pole_mass * half_length * cos
        f1 = force + pole_mass * half_length * angular_velocity**2 * sin
        f2 = gravity * sin
        effective_length = 4 / 3 * half_length
        determinant = total_mass * effective_length - coupling * cos
        acceleration = (effective_length * f1 - coupling * f2) / determinant
        angular_acceleration = (total_mass * f2 - cos * f1) / determinant

        state = state + dt * jnp.stack(
            [velocity, acceleration, angular_velocity, angular_acceleration]
        )
        terminated = (jnp.abs(state[0]) > self.MAX_POSITION) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        return state, state, jnp.float32(1), terminated


class Pendulum(_JaxPort):
    """Swing a rod upright with a weak motor. State: θ in [-π, π], with 0 upright, and θ̇."""

    max_steps = 200
    MAX_ANGULAR_VELOCITY = 8.0
    MAX_TORQUE = 2.0

    def __init__(self) -> None:
        self.observation_space = _make_symmetric_box(1, 1, self.MAX_ANGULAR_VELOCITY)
        self.action_space = _make_symmetric_box(self.MAX_TORQUE)

    def reset(self, key: Array) -> tuple[Array, Array]:
        limits = np.array([math.pi, 1], np.float32)
        state = jax.random.uniform(key, (2,), jnp.float32, -limits, limits)
        return state, self._get_obs(state)

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        gravity = 10.0
        dt = 0.05
        angle, angular_velocity = state
        torque = jnp.clip(jnp.float32(action[0]), -self.MAX_TORQUE, self.MAX_TORQUE)
        cost = angle**2 + 0.1 * angular_velocity**2 + 0.001 * torque**2

        # A rod of unit mass and length has inertia 1/3 about its end, and its weight acts halfway.
        angular_velocity = angular_velocity + dt * 3 * (gravity / 2 * jnp.sin(angle) + torque)
        angular_velocity = jnp.clip(
            angular_velocity, -self.MAX_ANGULAR_VELOCITY, self.MAX_ANGULAR_VELOCITY
        )
        state = jnp.stack([_wrap_angle(angle + dt * angular_velocity), angular_velocity])
        return state, self._get_obs(state), -cost, jnp.bool_(False)

    def _get_obs(self, state: Array) -> Array:
        angle, angular_velocity = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), angular_velocity])


class Acrobot(_JaxPort):
    """Swing two links up with a motor at the elbow. State: θ₁ (0 hangs down), θ₂, θ̇₁, θ̇₂."""

    max_steps = 500
    MAX_ANGULAR_VELOCITIES = np.array([4 * math.pi, 9 * math.pi], np.float32)

    def __init__(self) -> None:
        self.observation_space = _make_symmetric_box(1, 1, 1, 1, *self.MAX_ANGULAR_VELOCITIES)
        self.action_space = Discrete(3)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), jnp.float32, -0.1, 0.1)
        return state, self._get_obs(state)

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        dt = 0.2
        torque = jnp.float32(action) - 1

        # One step of fourth-order Runge-Kutta.
        k1 = self._compute_derivatives(state, torque)
        k2 = self._compute_derivatives(state + dt / 2 * k1, torque)
        k3 = self._compute_derivatives(state + dt / 2 * k2, torque)
        k4 = self._compute_derivatives(state + dt * k3, torque)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        angles = _wrap_angle(state[:2])
        state = jnp.concatenate(
            [angles, jnp.clip(state[2:], -self.MAX_ANGULAR_VELOCITIES, self.MAX_ANGULAR_VELOCITIES)]
        )
        tip_height = -jnp.cos(angles[0]) - jnp.cos(angles[0] + angles[1])
        terminated = tip_height > 1
        return state, self._get_obs(state), jnp.float32(terminated) - 1, terminated

    def _compute_derivatives(self, state: Array, torque: Array) -> Array:
        """Solve M θ̈ = f for links of unit mass, length and inertia, each balanced at its middle."""
        gravity = 9.8
        shoulder, elbow, shoulder_velocity, elbow_velocity = state
        cos = jnp.cos(elbow)
        half_sin = jnp.sin(elbow) / 2
        m11, m12, m22 = 3.5 + cos, 1.25 + cos / 2, 1.25

        outer_gravity = gravity / 2 * jnp.sin(shoulder + elbow)
        inner_gravity = 1.5 * gravity * jnp.sin(shoulder)
        f1 = (
            half_sin * elbow_velocity * (elbow_velocity + 2 * shoulder_velocity)
            - inner_gravity
            - outer_gravity
        )
        f2 = torque - half_sin * shoulder_velocity**2 - outer_gravity

        determinant = m11 * m22 - m12**2
        accelerations = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
        return jnp.stack([shoulder_velocity, elbow_velocity, *accelerations])

    def _get_obs(self, state: Array) -> Array:
        shoulder, elbow, *velocities = state
        return jnp.stack(
            [jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *velocities]
        )


class _MountainCarBase(_JaxPort):
    """The dynamics that both mountain car environments share. State: position, velocity."""

    MIN_POSITION = -1.2
    MAX_POSITION = 0.6
    MAX_SPEED = 0.07

    def __init__(self, action_space: gymnasium.Space) -> None:
        self.observation_space = Box(
            np.array([self.MIN_POSITION, -self.MAX_SPEED], np.float32),
            np.array([self.MAX_POSITION, self.MAX_SPEED], np.float32),
        )
        self.action_space = action_space

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = jax.random.uniform(key, (), jnp.float32, -0.6, -0.4)
        state = jnp.stack([position, jnp.float32(0)])
        return state, state

    def _move_car(self, state: Array, thrust: Array, goal: float) -> tuple[Array, Array]:
        """Return the next state, and whether the car is past the goal and not rolling back."""
        position, velocity = state
        velocity = velocity + thrust - 0.0025 * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.MAX_SPEED, self.MAX_SPEED)
        position = jnp.clip(position + velocity, self.MIN_POSITION, self.MAX_POSITION)
        velocity = jnp.where(position <= self.MIN_POSITION, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), (position >= goal) & (velocity >= 0)


class MountainCar(_MountainCarBase):
    """Drive an underpowered car out of a valley by accelerating left, not at all, or right."""

    max_steps = 200

    def __init__(self) -> None:
        super().__init__(Discrete(3))

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        state, terminated = self._move_car(state, 0.001 * (jnp.float32(action) - 1), goal=0.5)
        return state, state, jnp.float32(-1), terminated


class MountainCarContinuous(_MountainCarBase):
    """Drive an underpowered car out of a valley, with a penalty on the squared throttle."""

    max_steps = 999

    def __init__(self) -> None:
        super().__init__(_make_symmetric_box(1))

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        throttle = jnp.float32(action[0])
        state, terminated = self._move_car(state, 0.0015 * jnp.clip(throttle, -1, 1), goal=0.45)
        # As in Gymnasium, the penalty is on the throttle before it is clipped.
        return state, state, 100 * jnp.float32(terminated) - 0.1 * throttle**2, terminated


JAX_PORTS: dict[str, type[JaxEnv]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}

_GYMNASIUM_ENTRY_POINTS = {
    "CartPole-v1": "cartpole:CartPoleEnv",
    "Pendulum-v1": "pendulum:PendulumEnv",
    "Acrobot-v1": "acrobot:AcrobotEnv",
    "MountainCar-v0": "mountain_car:MountainCarEnv",
    "MountainCarContinuous-v0": "continuous_mountain_car:Continuous_MountainCarEnv",
}


def find_jax_port(env_id: str) -> JaxEnv | None:
    """Return the JAX port of the Gymnasium environment `env_id`.

    Returns:
        None if there is no port, or if the id's registration differs from Gymnasium's original.
    """
    port_class = JAX_PORTS.get(env_id)
    spec = gymnasium.registry.get(env_id)
    if port_class is None or spec is None:
        return None
    is_unmodified = (
        spec.entry_point == f"gymnasium.envs.classic_control.{_GYMNASIUM_ENTRY_POINTS[env_id]}"
        and spec.max_episode_steps == port_class.max_steps
        and not spec.kwargs
        and not spec.additional_wrappers
    )
    return port_class() if is_unmodified else None


def _make_symmetric_box(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _wrap_angle(angle: Array) -> Array:
    """Return the same angle in [-π, π]. Unlike a remainder, this leaves small angles exact."""
    return angle - math.tau * jnp.round(angle / math.tau)
