"""The trials of a search on disk: Optuna's journal stores them, and `tune.json` lists them."""

import dataclasses
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from acritic.errors import AcriticError
from acritic.runs import identity
from acritic.storage import files
from acritic.studies.scores import RunScore
from acritic.studies.seed_sweep import SEARCH_FILE
from acritic.studies.tune.journal_storage import open_study
from acritic.studies.tune.private_record import PrivateRecord
from acritic.studies.tune.space import SearchSpace, round_params
from acritic.utils.formatting import format_number, format_setting

JOURNAL_FILE = "journal.log"
REDACTED_ERROR = "see private/run.json"  # an error message may quote secrets and absolute paths


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trial that has ended. The field names are keys of `tune.json`."""

    number: int  # unlike Optuna's number, this doesn't count interrupted trials
    settings: dict[str, Any]
    state: str  # "complete", "pruned" or "failed"
    score: float | None  # the final policy's mean return, if the trial is complete
    returns: list[float]  # the intermediate evaluation returns
    error: str | None

    def __str__(self) -> str:
        outcome = self.state if self.score is None else f"return {format_number(self.score)}"
        settings = (f"{name}={format_setting(value)}" for name, value in self.settings.items())
        return f"trial {self.number}: {outcome}  {' '.join(settings)}"


class SearchJournal:
    """Creates or reopens the stored state of a search.

    Args:
        directory: The search's directory, which the caller has locked.
        config: The settings that must stay equal when the search is continued.
        space: The search space.

    Raises:
        AcriticError: If `directory` holds a search with another `config`, or a damaged file.
    """

    def __init__(self, directory: Path, config: dict[str, Any], space: SearchSpace) -> None:
        self.journal_path = directory / JOURNAL_FILE
        self.listing_path = directory / SEARCH_FILE
        self.config = config
        self.space = space
        self.trials: list[Trial] = []
        self.inherited_settings = read_inherited_settings(directory)
        self.private_record = PrivateRecord(directory)
        if not self.listing_path.exists():
            self._write_listing()
        self._load_study(self._read_listing())
        if {trial.state for trial in self.trials} == {"failed"}:
            # Start again, since the user may have fixed the cause.
            with files.guard_write(self.journal_path):
                self.journal_path.unlink()
            self._load_study([])

    def start_trial(self) -> optuna.Trial:
        """Return a new Optuna trial, with a value for each setting of the space."""
        with files.guard_read(self.journal_path):
            return self.study.ask(dict(self.space))

    def finish_trial(
        self, optuna_trial: optuna.Trial, number: int, score: float | None, error: str | None
    ) -> Trial:
        """Store the outcome of `optuna_trial` as trial `number`, and return that trial.

        It is complete if it has a `score`, failed if it has an `error`, and otherwise pruned.
        """
        optuna_trial.set_user_attr("number", number)
        if error is not None:
            self.private_record.add_error(number, error)
        optuna_trial.set_user_attr("error", None if error is None else REDACTED_ERROR)
        self.study.tell(optuna_trial, score, _get_optuna_state(score))
        self.trials = self._read_trials()
        self._write_listing()
        return next(trial for trial in self.trials if trial.number == number)

    def read_scores(self) -> dict[str, list[RunScore]]:
        """Return each complete trial's score by name, except those restored from `tune.json`."""
        trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        with files.guard_read(self.journal_path):
            return {
                f"trial {trial.user_attrs['number']}": [RunScore(*trial.user_attrs["evaluation"])]
                for trial in trials
                if "evaluation" in trial.user_attrs
            }

    def _load_study(self, listed_trials: list[FrozenTrial]) -> None:
        with files.guard_read(self.journal_path):
            self.study = open_study(self.journal_path)
            for interrupted in self.study.get_trials(states=[TrialState.RUNNING]):
                self.study.tell(interrupted.number, state=TrialState.FAIL)
            # Format 1 has no journal, and the user may have deleted a damaged one.
            known_numbers = {trial.number for trial in self._read_trials()}
            self.study.add_trials(
                trial for trial in listed_trials if trial.user_attrs["number"] not in known_numbers
            )
            self.trials = self._read_trials()
            for trial in self.trials:
                self._to_optuna_trial(trial)  # validates the trial's settings
            self._write_listing()

    def _read_trials(self) -> list[Trial]:
        trials = []
        ended_states = [TrialState.COMPLETE, TrialState.PRUNED]
        for stored in self.study.get_trials(deepcopy=False, states=ended_states):
            number = int(stored.user_attrs["number"])
            error = stored.user_attrs["error"]
            if error == REDACTED_ERROR:
                error = self.private_record.get_error(number) or error
            if error is None:
                state = stored.state.name.lower()
                returns = list(map(float, stored.intermediate_values.values()))
            else:
                state = "failed"
                returns = []
            score = float(stored.values[0]) if state == "complete" else None
            settings = round_params(stored.params, self.space)
            trials.append(Trial(number, settings, state, score, returns, error))
        return trials

    def _to_optuna_trial(self, trial: Trial) -> FrozenTrial:
        """Convert `trial`. Optuna rejects settings outside the space, as in an edited file."""
        return optuna.create_trial(
            state=_get_optuna_state(trial.score),
            value=trial.score,
            params=trial.settings,
            distributions=dict(self.space),
            intermediate_values=dict(enumerate(map(float, trial.returns), 1)),
            user_attrs={"number": int(trial.number), "error": trial.error},
        )

    def _read_listing(self) -> list[FrozenTrial]:
        """Check that `tune.json` has this search's `config`, and return its trials."""
        listing = files.read_json(self.listing_path)
        with files.guard_read(self.listing_path):
            stored_config = listing["terms"]
            if not listing.get("is_redacted"):  # an earlier version wrote it
                self.private_record.import_listing(listing)
                stored_config = _redact_env_kwargs(stored_config)
            config = _redact_env_kwargs(self.config)
            changed_names = [
                name
                for name in stored_config | config
                if name not in self.space and stored_config.get(name) != config.get(name)
            ]
            if changed_names:
                raise AcriticError(
                    f"{self.listing_path.parent} holds a search that differs in "
                    f"{', '.join(changed_names)}. Repeat that search's command to continue it, or "
                    "choose a new directory."
                )
            trials = (Trial(**fields) for fields in listing["trials"])
            return [self._to_optuna_trial(_redact_error(trial)) for trial in trials]

    def _write_listing(self) -> None:
        listing = {
            "terms": _redact_env_kwargs(self.config),
            "is_redacted": True,
            "inherited": list(self.inherited_settings),
            "trials": [dataclasses.asdict(_redact_error(trial)) for trial in self.trials],
        }
        files.write_json(self.listing_path, listing)


def read_inherited_settings(directory: Path) -> dict[str, Any]:
    """Return the settings that a search from an earlier version keeps at that version's values."""
    path = directory / SEARCH_FILE
    if not path.exists():
        return {}
    listing = files.read_json(path)
    with files.guard_read(path):
        return {name: listing["terms"][name] for name in listing["inherited"]}


def _redact_env_kwargs(config: dict[str, Any]) -> dict[str, Any]:
    roles = [role for role in identity.ENV_ROLES if role in config]
    return config | {role: identity.redact_env(config[role]) for role in roles}


def _redact_error(trial: Trial) -> Trial:
    return trial if trial.error is None else dataclasses.replace(trial, error=REDACTED_ERROR)


def _get_optuna_state(score: float | None) -> TrialState:
    """Report a failed trial as pruned, because the sampler ignores failures and repeats them."""
    return TrialState.PRUNED if score is None else TrialState.COMPLETE
