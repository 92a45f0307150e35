"""The network and optimiser settings of all built-in algorithms, and their gradient steps."""

from typing import NamedTuple

from jax import Array

from acritic.algorithm import Algorithm
from acritic.algorithms.override_checks import check_method_names
from acritic.clock import Clock
from acritic.networks.architecture import Architecture, FunctionClass
from acritic.networks.layers import Activation, InitialisationScheme, Initialiser
from acritic.optim.trainable import Optimiser, OptimiserMethod, Trainable
from acritic.settings import Settings, setting
from acritic.spaces.spec import Spec
from acritic.types import Metrics, PyTree

LARGE_ENV_COUNT = 64  # from this many environments, the default batch size grows with `envs`
LARGE_WIDTH = 256  # from this width, networks train faster on a GPU


class ActorCriticState(NamedTuple):
    """The training state of most algorithms. Only PPO uses `advantage_scale`."""

    actor: Trainable
    critic: Trainable
    advantage_scale: PyTree = None

    def get_losses(self) -> Metrics:
        """Return the latest loss of each network, as metrics."""
        return {"actor_loss": self.actor.loss, "critic_loss": self.critic.loss}


class GradientBasedAlgorithm(Algorithm):
    """An algorithm that fits networks by gradient descent on `critic_loss` and `actor_loss`."""

    network: FunctionClass = setting(
        "mlp",
        "Function class. In Python also a factory f(inputs, outputs, key=) of Equinox modules.",
    )
    width: int = setting(64, "Units in each hidden layer.", low=1, high=2**16)
    depth: int = setting(2, "Number of hidden layers.", low=0, high=100)
    activation: Activation = setting("tanh", "Activation function of the hidden layers.")
    initialisation: InitialisationScheme = setting("uniform", "Weight initialisation scheme.")
    critic_norm: bool = setting(False, "Apply RMS normalisation to the critic's hidden layers.")
    optimiser: OptimiserMethod = setting(
        "adam", "Optimiser. In Python also a function of the learning rate, such as optax.adamw."
    )
    learning_rate: float = setting(1e-3, "Learning rate at the start of the run.", low=0)
    critic_learning_rate: float | None = setting(
        None, "Initial learning rate of the critic; none uses learning_rate.", low=0
    )
    learning_rate_decay: float = setting(
        1.0, "Fraction of the learning rate that linear decay removes over the run.", low=0, high=1
    )
    max_grad_norm: float | None = setting(
        None, "Clip the gradient of each network to this norm.", above=0
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_method_names(cls)

    @property
    def has_large_networks(self) -> bool:
        return self.width >= LARGE_WIDTH

    def critic_loss(self, critic: PyTree, samples: PyTree) -> Array:
        """Compute the scalar loss that the critic descends. A subclass may override this.

        Args:
            critic: The critic's network, which the gradient is taken with respect to.
            samples: The batch and its targets, as `update` prepared them. They are constants.
        """
        raise NotImplementedError

    def actor_loss(self, actor: PyTree, samples: PyTree) -> tuple[Array, Metrics]:
        """Compute the loss that the actor descends. A subclass may override this.

        Args:
            actor: The actor's network, which the gradient is taken with respect to.
            samples: The batch and its targets, as `update` prepared them. They are constants.

        Returns:
            The scalar loss, and metrics to log by name.
        """
        raise NotImplementedError

    def update_critic(self, critic: Trainable, samples: PyTree, clock: Clock) -> Trainable:
        """Return `critic` after one gradient step on `critic_loss` for `samples`."""
        return critic.descend(lambda network: self.critic_loss(network, samples), clock)

    def update_actor(
        self, actor: Trainable, samples: PyTree, clock: Clock
    ) -> tuple[Trainable, Metrics]:
        """Return `actor` after one gradient step on `actor_loss` for `samples`, and its metrics."""
        return actor.descend(lambda network: self.actor_loss(network, samples), clock, has_aux=True)

    def update_actor_and_critic(
        self, state: ActorCriticState, samples: PyTree, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        """Return `state` after one step of each network on the same `samples`, and the metrics."""
        critic = self.update_critic(state.critic, samples, clock)
        actor, metrics = self.update_actor(state.actor, samples, clock)
        state = state._replace(actor=actor, critic=critic)
        return state, state.get_losses() | metrics

    def get_actor_architecture(self, spec: Spec) -> Architecture:
        """Return the architecture that the network settings describe, for `spec`."""
        init = Initialiser(self.initialisation)
        return Architecture(spec, self.network, self.width, self.depth, self.activation, init=init)

    def get_critic_architecture(self, spec: Spec) -> Architecture:
        """Return the actor's architecture for `spec`, with `critic_norm` applied."""
        return self.get_actor_architecture(spec)._replace(normalise=self.critic_norm)

    def make_trainable_actor(self, network: PyTree, *, target: bool = False) -> Trainable:
        """Pair `network` with the actor's optimiser, and with a target network if `target`."""
        return Trainable.of(network, self._make_optimiser(self.learning_rate), target=target)

    def make_trainable_critic(self, network: PyTree, *, target: bool = False) -> Trainable:
        """Pair `network` with the critic's optimiser, and with a target network if `target`."""
        learning_rate = self.critic_learning_rate
        if learning_rate is None:
            learning_rate = self.learning_rate
        return Trainable.of(network, self._make_optimiser(learning_rate), target=target)

    def _make_optimiser(self, learning_rate: float) -> Optimiser:
        return Optimiser(
            learning_rate, self.optimiser, self.learning_rate_decay, self.max_grad_norm
        )


class RecurrentMixin(Settings):
    """The settings of an algorithm whose batches can be sequences. List it before other bases."""

    recurrent: bool = setting(False, "Give each network a GRU, which remembers the episode.")
    cell_size: int = setting(64, "With recurrent, the size of each GRU's state.", low=1, high=2**12)
    sequence_length: int = setting(
        32, "With recurrent, the number of steps that gradients flow back through.", low=1
    )

    @property
    def recurrent_state_size(self) -> int:
        """The size of each network's recurrent state; 0 for feedforward networks."""
        return self.cell_size if self.recurrent else 0

    @property
    def batch_sequence_length(self) -> int | None:
        """The length of the sequences in a batch; None if it consists of single steps."""
        return self.sequence_length if self.recurrent else None
