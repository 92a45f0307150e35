"""The text that a run prints before and after training. `diagnostics` writes the verdict."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from acritic.envs.goal_reward import GoalReward, HindsightUnavailableError
from acritic.envs.redaction import redact_kwargs
from acritic.runs.identity import ENV_ROLES, has_env_changed
from acritic.settings import AUTO, get_setting_definitions
from acritic.storage.migrations import Metadata
from acritic.training.history import TrainingHistory
from acritic.training.prepared_run import PreparedRun
from acritic.training.result import Run
from acritic.utils.formatting import format_count, format_number

STATUS_LABELS = {
    "finished": "Finished",
    "stop_at": "Reached stop_at",
    "minutes": "Out of time",
    "callback": "Stopped by the callback",
    "interrupted": "Interrupted",
}

WORKERS_SKIPPED_MESSAGE = (
    "Workers would miss variables that your script, its modules or a callback set, so one process "
    "steps all environments. --workers N overrides this."
)


def format_budget(prepared_run: PreparedRun) -> str:
    """Return the run's length, in minutes or steps."""
    if prepared_run.options.has_time_budget:
        return f"{prepared_run.options.minutes:g} minutes"
    return f"{prepared_run.total_steps:,} steps"


def format_run_header(prepared_run: PreparedRun, worker_count: int) -> str:
    """Return the first lines of a run's output, which say what trains and where."""
    config, options, env = prepared_run.config, prepared_run.options, prepared_run.env
    text = f"{prepared_run.title}: {format_budget(prepared_run)}"
    if config.is_offline:
        return f"{text}, each an update from data, seed {options.seed}"
    text += f", seed {options.seed}, {options.engine} engine"
    if options.engine == "compiled" and env.has_jax_port:
        text += " on a JAX port"
    text += f", {format_count(config.algorithm.envs, 'environment')}"
    if worker_count == 1:
        text += " in 1 worker process"
    elif worker_count:
        text += f" in {worker_count} worker processes"
    if prepared_run.device.platform != "cpu":
        text += " on the GPU"
    if warmup := config.algorithm.experience.warmup:
        text += f"; learning starts at step {warmup:,}"
    if not options.has_time_budget and config.total_steps < options.steps:
        text += f"\nRounded down from {options.steps:,} steps to a whole number of rollouts."
    if config.evaluates_on_training_env and env.is_vector:
        text += "\nWith a vector environment and no eval_env, only the last policy is evaluated."
    return text


def list_findings(prepared_run: PreparedRun) -> Iterator[str]:
    """Yield a line for each unusual property of the run's inputs, with its consequence."""
    env, eval_env, dataset = prepared_run.env, prepared_run.eval_env, prepared_run.dataset
    yield from env.properties.list_findings(prepared_run.algorithm.envs)
    if eval_env:
        yield from eval_env.properties.list_findings(1)
    if prepared_run.config.has_no_spare_instance:
        yield "No instance is left for evaluation, so only the last policy is evaluated."
    if (eval_env or env).properties.is_slow and prepared_run.options.eval_share == AUTO:
        yield "Steps are slow. To limit evaluation to a fifth of them, give --eval-share 0.2."
    yield from _explain_env_count(prepared_run)
    yield from _explain_gamma(prepared_run)
    if dataset and dataset.summary and not dataset.has_gaps:  # with gaps, it was a warning
        yield dataset.summary
    if prepared_run.spec.mask_components:
        yield "The environment has action masks. The policy obeys them, and needs one to act."
    yield from _explain_hindsight(prepared_run)
    yield from _advise_on_slow_steps(prepared_run)
    yield from _advise_on_eval_env_kwargs(prepared_run)


def _explain_env_count(prepared_run: PreparedRun) -> Iterator[str]:
    """Yield a line if long episodes lowered the default number of environments."""
    env, algorithm = prepared_run.env, prepared_run.algorithm
    if "envs" in algorithm.explicit_names or env.fixed_env_count:
        return
    assumed_length = env.max_episode_steps if env.jax_env else 0
    length = env.properties.episode_length or assumed_length or 0
    is_reduced = algorithm.envs < get_setting_definitions(type(algorithm))["envs"].default
    if is_reduced and 2 * (algorithm.envs + 1) * length > prepared_run.total_steps:
        is_measured = length < prepared_run.options.nominal_steps
        duration = f"up to {length:,} steps" if is_measured else "very long, or never end"
        yield f"An episode can last {duration}, so envs is {algorithm.envs}."


def _explain_gamma(prepared_run: PreparedRun) -> Iterator[str]:
    """Yield a line if the effective horizon that probing measured determined `gamma`."""
    horizon, gamma = prepared_run.env.properties.effective_horizon, prepared_run.algorithm.gamma
    if not horizon or "gamma" not in prepared_run.config.auto_setting_names:
        return
    # Hindsight may have chosen a lower gamma than the horizon gives.
    if math.isclose(gamma, 1 - 1 / horizon, abs_tol=1e-3):
        yield (
            f"A horizon of {horizon} steps covers the effect of an action, as far as probing saw, "
            f"so gamma is {gamma}."
        )


def _explain_hindsight(prepared_run: PreparedRun) -> Iterator[str]:
    env = prepared_run.env
    if prepared_run.spec.goals:
        yield "The environment has goals, so steps are also replayed with other goals (hindsight)."
    elif env.codec.goals and "hindsight" in prepared_run.config.auto_setting_names:
        try:
            GoalReward.from_resolved_env(env).check_auto_hindsight()
        except HindsightUnavailableError as error:
            yield f"The environment has goals, but {error}"


def _advise_on_slow_steps(prepared_run: PreparedRun) -> Iterator[str]:
    algorithm, spec = prepared_run.algorithm, prepared_run.spec
    properties = prepared_run.env.properties
    has_default_update_rate = (
        "updates_per_step" not in algorithm.explicit_names
        and algorithm.experience.updates_per_step <= 1
    )
    has_bounded_continuous_actions = not spec.nvec and all(spec.bounded)
    if properties.is_slow and has_bounded_continuous_actions and has_default_update_rate:
        yield (
            f"A step takes {format_number(1000 * properties.step_seconds)} ms. To learn more from "
            "each step, use sac with --preset sample-efficient."
        )


def _advise_on_eval_env_kwargs(prepared_run: PreparedRun) -> Iterator[str]:
    env, eval_env = prepared_run.env, prepared_run.eval_env
    if not (eval_env and eval_env.is_owned and eval_env.name == env.name):
        return
    if env.kwargs and not eval_env.kwargs and prepared_run.sources.eval_env_kwargs is None:
        yield "eval_env is built without env_kwargs. To give it arguments, use eval_env_kwargs."


def list_resume_warnings(stored: Metadata, current: Metadata) -> Iterator[str]:
    """Yield a warning for each difference between the `stored` run.json and the `current` one."""
    if stored["versions"] != current["versions"]:
        yield "Package versions have changed, so the run may not continue bit for bit."
    if stored["baseline"] and not current["baseline"]:
        yield "The baseline was scored in the earlier environment, so it is no longer reported."
    changed_code = [
        role for role, digest in stored["code"].items() if current["code"].get(role) != digest
    ]
    if any(stored["env"][key] != current["env"][key] for key in ("name", "kwargs")):
        old_env, new_env = _format_env(stored["env"]), _format_env(current["env"])
        if old_env == new_env:  # they differ in a redacted value
            new_env = "other values of those arguments"
        yield f"This run was training on {old_env}, and goes on with {new_env}."
    elif changed_code:
        yield (
            f"The code of this run's {' and '.join(changed_code)} has changed since it last "
            "trained. The run continues with the new code, and scores its best policy again."
        )
    elif changed_roles := [role for role in ENV_ROLES if has_env_changed(stored, current, role)]:
        yield (
            f"This run's {changed_roles[0]} differs from the one it last used, in an argument, an "
            "attribute or an input file. The run continues with the new one."
        )


def _format_env(env_metadata: Metadata) -> str:
    kwargs = redact_kwargs(env_metadata["kwargs"] or {})
    return f"{env_metadata['name']!r} {kwargs or ''}".strip()


def format_episode_restart_warning(env_count: int) -> str:
    """Return the warning that a resume couldn't restore the episodes of `env_count` instances."""
    subject = "1 environment starts" if env_count == 1 else f"{env_count} environments start"
    return (
        f"The episodes in progress couldn't be restored, so {subject} a new episode. From here "
        "the run differs from one that never stopped, and any state that an environment kept "
        "across episodes is reset."
    )


def format_summary(run: Run, history: TrainingHistory, prepared_run: PreparedRun) -> str:
    """Return the last lines of a run's output: its scores, its verdict and the next command."""
    uses_jax_port = prepared_run.config.evaluates_on_jax_port
    headline = f"{STATUS_LABELS[run.status]} after {run.steps:,} steps and {run.seconds:,.1f} s."
    if run.extra_steps:
        subject = "The teacher, evaluation" if prepared_run.teacher_steps else "Evaluation"
        headline += f" {subject} and probing took {run.extra_steps:,} more steps."
    final_label = "Final policy in Gymnasium" if uses_jax_port else "Final policy"
    lines = [headline, f"{final_label}: {run.final_score or 'not evaluated'}"]
    has_cost_limit = run.met_cost_limit is not None
    if run.delivered == "best":
        relation = "better, given the cost limit," if has_cost_limit else "clearly better"
        lines.append(
            f"The best policy, from step {history.best_step:,}, is {relation} on held-out "
            f"episodes, and is delivered: {run.score}"
        )
    # Under a cost limit, the held-out comparison has already rejected the best policy.
    elif history.best and history.best_step < run.steps and not has_cost_limit:
        best_label = "Best evaluation on the JAX port" if uses_jax_port else "Best evaluation"
        best_return = format_number(history.best_return)
        lines.append(f"{best_label}: {best_return} at step {history.best_step:,}")
    if run.verdict:
        lines.append(run.verdict)
    if run.path:
        subcommand = "eval" if run.status == "finished" else "resume"
        lines.append(f"Saved in {run.path}")
        lines.append(f"Next: {format_command(subcommand, run.path, prepared_run)}")
    return "\n".join(lines)


def format_resume_hint(
    saved_step: int, path: Path, prepared_run: PreparedRun, has_diverged: bool
) -> str:
    """Return how to resume a failed run, with a tenth of its learning rates if it diverged."""
    current_rates = prepared_run.algorithm.learning_rates if has_diverged else {}
    learning_rates = {name: float(f"{rate / 10:.2g}") for name, rate in current_rates.items()}
    command = format_command("resume", path, prepared_run, **learning_rates)
    return f"Its checkpoint from step {saved_step:,} is intact: {command}"


def format_command(subcommand: str, path: Path, prepared_run: PreparedRun, **options: float) -> str:
    """Return a shell command for the run, or a Python call if the run needs Python objects.

    Args:
        subcommand: "eval" or "resume".
        path: The run directory.
        prepared_run: The run.
        **options: Further arguments. A value of True becomes a flag without a value.
    """
    arguments = prepared_run.required_resume_arguments
    if subcommand == "eval":
        arguments = _select_eval_arguments(arguments, prepared_run)
        if prepared_run.options.eval_sample:
            options["sample"] = True
    if None in arguments.values():
        return _format_python_call(subcommand, path, dict.fromkeys(arguments, "...") | options)
    words = ["acritic", subcommand, str(path)]
    for name, value in (arguments | options).items():
        words.append("--algo" if name == "algorithm" else f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
    return shlex.join(words)


def _select_eval_arguments(
    resume_arguments: Mapping[str, str | None], prepared_run: PreparedRun
) -> dict[str, str | None]:
    """Return the arguments of `eval`, which takes one environment: normally the training one."""
    arguments = {k: v for k, v in resume_arguments.items() if not k.startswith("eval_")}
    if prepared_run.config.is_offline:  # there is no training environment
        arguments["env"] = prepared_run.eval_env.id if prepared_run.eval_env else "ENV"
        for name, value in resume_arguments.items():
            if name.startswith("eval_"):
                arguments[name.removeprefix("eval_")] = value
    return arguments


def _format_python_call(subcommand: str, path: Path, arguments: Mapping[str, object]) -> str:
    def format_call(function: str, first_argument: str, names: Iterable[str]) -> str:
        keywords = [f"{name}={arguments[name]}" for name in names]
        return f"acritic.{function}({', '.join([first_argument, *keywords])})"

    if subcommand == "resume":
        return format_call("resume", repr(str(path)), arguments)
    load_names = [name for name in arguments if name in ("best", "algorithm")]
    policy = format_call("load", repr(str(path)), load_names)
    return format_call("evaluate", policy, [name for name in arguments if name not in load_names])
