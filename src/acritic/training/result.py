"""The objects that training returns, passes to callbacks and attaches to exceptions."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from acritic.errors import AcriticError
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.storage.migrations import Metadata


def create_unscored_result(status: str, steps: int = 0, seconds: float = 0) -> Metadata:
    """Return the `result` entry of `run.json` for a run that has no score."""
    return {
        "status": status,
        "steps": steps,
        "extra_steps": 0,
        "seconds": seconds,
        "score": None,
        "final_score": None,
        "delivered": "final",
        "verdict": "",
    }


@dataclass(frozen=True)
class Run:
    """The result of `train` or `resume`.

    Attributes:
        policy: `final_policy`, or `best_policy` if that is clearly better on held-out episodes.
        score: The evaluation of `policy`. None if the run couldn't be evaluated.
        delivered: Which of the two `policy` is: "final" or "best".
        final_policy: The policy at the last step.
        final_score: The evaluation of `final_policy`.
        best_policy: The policy with the highest periodic evaluation.
        verdict: A few sentences on how well the run learned, and what to try next.
        metrics: The columns of `metrics.csv`, which `pandas.DataFrame` accepts.
        steps: The environment steps of training.
        extra_steps: The environment steps of evaluation, probing, the teacher and the baseline.
        seconds: The elapsed time, including that of earlier parts of a resumed run.
        status: "finished", "stop_at", "minutes", "callback", "interrupted" or "failed".
        path: The run directory, or None if nothing was written.
        met_cost_limit: Whether `score` shows that `policy` meets `cost_limit`, if one was set.
    """

    policy: Policy
    score: Evaluation | None = field(repr=False)
    delivered: str
    final_policy: Policy
    final_score: Evaluation | None = field(repr=False)
    best_policy: Policy
    verdict: str = field(repr=False)
    metrics: dict[str, np.ndarray] = field(repr=False)
    steps: int
    extra_steps: int
    seconds: float
    status: str
    path: Path | None
    met_cost_limit: bool | None = field(default=None, kw_only=True)

    def to_dict(self) -> Metadata:
        """Return the `result` entry of `run.json`."""
        return {
            "status": self.status,
            "steps": self.steps,
            "extra_steps": self.extra_steps,
            "delivered": self.delivered,
            "verdict": self.verdict,
            "met_cost_limit": self.met_cost_limit,
            "seconds": round(self.seconds, 3),
            "best_step": self.best_policy.origin["step"],
            "score": self.score and self.score.to_dict(),
            "final_score": self.final_score and self.final_score.to_dict(),
        }


@dataclass
class Report:
    """The argument of a callback, which is called each time a row of metrics is logged.

    Attributes:
        step: The environment steps so far.
        metrics: The logged row.
        policy: The current policy.
    """

    step: int
    metrics: dict[str, float]
    policy: Policy
    _call_env_method: Callable[[str, tuple, dict[str, Any]], list[Any]] = field(repr=False)
    is_stop_requested: bool = False

    def stop(self) -> None:
        """End the run after this callback. It is evaluated and saved, and can be resumed."""
        self.is_stop_requested = True

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each training environment, and then of each evaluation environment.

        Args:
            name: The name of the method.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The result from each environment, in that order.

        Raises:
            AcriticError: If there is no such method, or the run uses the compiled engine.
        """
        return self._call_env_method(name, args, kwargs)


class RunFailure(NamedTuple):
    """The cause of a failed run, without the resume advice. It is the exception's `failure`."""

    cause: str
    step: int | None = None  # None if training hadn't begun

    @classmethod
    def from_exception(cls, error: BaseException, step: int | None = None) -> Self:
        """Describe `error` by its message if it is an `AcriticError`, or else by its traceback."""
        if isinstance(error, AcriticError):
            cause = str(error)
        else:
            cause = "".join(traceback.format_exception(error))
        return cls(cause.strip(), step)

    def __str__(self) -> str:
        return f"{self.cause}\n{self.step_message}".strip()

    @property
    def step_message(self) -> str:
        return "" if self.step is None else f"The run stopped at step {self.step:,}."


class Interrupted(KeyboardInterrupt):
    """Raised when Ctrl-C stops a run.

    Attributes:
        run: The result so far, which is available even if the run has no directory.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(f"stopped at step {run.steps:,}; the run so far is this exception's .run")
        self.run = run

    def __reduce__(self) -> tuple:
        return Interrupted, (self.run,)
