"""The migration from format 2 (acritic 0.2) to format 3."""

import re

import numpy as np

from acritic.storage.migrations.types import Arrays, Metadata

Renames = dict[str, dict[str, str]]
"""For each regular expression that matches the start of an array's name, up to a field: the new
name of each field that may follow it. Entries apply in order, so later ones see the new names.

Only paths through acritic's own classes are listed. Below an algorithm's state, a user-defined
`Experience` or an environment's state, the field names are the user's, and stay unchanged.
"""

_RENAMES: Renames = {
    r"(?:learner/|engine/acting\.)": {"tally": "metric_sums"},
    r"(?:learner/|best/|engine/acting\.|)statistics\.penalties\.": {
        "lifted": "min_ceiling",
        "worst": "max_penalty",
        "best": "max_reward",
        "first": "initial_magnitude",
        "recent": "recent_magnitude",
    },
    r"engine/": {
        "world": "unroll_state",
        "block": "rollout",
        "finished": "episode_sums",
        "info": "info_sums",
    },
    r"engine/unroll_state\.": {
        "states": "env_states",
        "earned": "episode_return",
        "tick": "vector_step",
        "restarts": "reset_state",
    },
    r"engine/unroll_state\.reset_state\.": {"due": "needs_reset", "begun": "episode_count"},
    r"engine/episodes\.": {"earned": "episode_return"},
}
_REPLAY_BUFFER_RENAMES: Renames = {
    r"learner/storage\.": {"written": "write_count", "credit": "pending_update_fraction"},
}
# With an observation history, format 2 wrapped the algorithm's memory and record in tuples.
_OBSERVATION_HISTORY_RENAMES: Renames = {
    r"engine/(?:unroll_state\.)?memory\.": {"0": "algorithm", "1": "history"},
    r"engine/(?:rows|rollout)\.record\.": {"0": "algorithm", "1": "history", "2": "next_history"},
    r"engine/(?:unroll_state\.)?memory\.history\.": {"numbers": "vector"},
    r"engine/(?:rows|rollout)\.record\.(?:next_)?history\.": {"numbers": "vector"},
}
_ENV_PROPERTY_NAMES = {
    "copies": "instance_relation",
    "has_memory": "has_hidden_state",
    "reach": "effective_horizon",
    "waits": "is_io_bound",
}
_INSTANCE_RELATION_VALUES = {
    "alike": "independent",
    "ageing": "nonstationary",
    "unlike": "heterogeneous",
}
_TRAINING_HISTORY_NAMES = {
    "total": "total_steps",
    "minutes_from": "time_limit_start",
    "best_terms": "best_episode_limit",
    "is_endless": "has_endless_episodes",
    "had_start": "is_warm_started",
    "has_called": "has_called_envs",
}


def migrate_file(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Convert the content of one file, whose kind is identified by its keys."""
    if "segments" in metadata:  # a checkpoint
        return _migrate_checkpoint_metadata(metadata), _migrate_checkpoint_arrays(arrays)
    if "networks" in metadata:  # a policy
        networks = _migrate_network_description(metadata["networks"])
        return metadata | {"networks": networks}, _rename_fields(arrays, _RENAMES)
    if "seeds" in metadata and "run" in metadata:  # set.json
        return metadata | {"run": _migrate_run_record(metadata["run"])}, arrays
    if "examination" in metadata:  # run.json
        return _migrate_run_record(metadata), arrays
    return metadata, arrays


def _migrate_run_record(record: Metadata) -> Metadata:
    env_properties = {
        role: properties and _migrate_env_properties(properties)
        for role, properties in record["examination"].items()
    }
    # Format 2 always probed the environment, and didn't record which settings were explicit.
    return record | {
        "options": record["options"] | {"probe": True},
        "examination": env_properties,
        "explicit": [],
        "fingerprints": {},
    }


def _migrate_env_properties(properties: Metadata) -> Metadata:
    properties = _rename_keys(properties, _ENV_PROPERTY_NAMES)
    if new_value := _INSTANCE_RELATION_VALUES.get(properties.get("instance_relation", "")):
        properties["instance_relation"] = new_value
    return properties


def _migrate_network_description(node: object) -> object:
    """Rename the module `Blind` and the field `blind` throughout a policy's `networks`."""
    if isinstance(node, list):
        return [_migrate_network_description(item) for item in node]
    if not isinstance(node, dict):
        return node
    module = {key: _migrate_network_description(value) for key, value in node.items()}
    if module.get("type") == "Blind":
        module["type"] = "FeatureMask"
    return _rename_keys(module, {"blind": "feature_mask"})


def _migrate_checkpoint_metadata(metadata: Metadata) -> Metadata:
    if "history" not in metadata:  # an Agent's checkpoint
        return metadata
    history = _rename_keys(metadata["history"], _TRAINING_HISTORY_NAMES)
    if terms := history.get("best_episode_limit"):
        # The value began with a JSON list that described the environment, including its kwargs,
        # which may hold secrets. Keep only the episode step limit that followed it.
        history["best_episode_limit"] = "cut at " + terms.rpartition("]")[2]
    return metadata | {"history": history}


def _migrate_checkpoint_arrays(arrays: Arrays) -> Arrays:
    has_replay_buffer = {"learner/storage.written", "learner/storage.credit"} <= arrays.keys()
    has_history = bool({"engine/memory.1.numbers", "engine/world.memory.1.numbers"} & arrays.keys())
    arrays = _rename_fields(arrays, _RENAMES)
    if has_replay_buffer:
        arrays = _rename_fields(_migrate_hindsight_state(arrays), _REPLAY_BUFFER_RENAMES)
    if has_history:
        arrays = _rename_fields(arrays, _OBSERVATION_HISTORY_RENAMES)
    return arrays


def _migrate_hindsight_state(arrays: Arrays) -> Arrays:
    """Replace `storage.endings` with `storage.hindsight`.

    Format 2 didn't record whether hindsight was explicit. The run is treated as if it was, so a
    mismatch between `compute_reward` and the real rewards only gives a warning.
    """
    old_prefix, new_prefix = "learner/storage.endings.", "learner/storage.hindsight."
    if old_prefix + "best_ongoing" not in arrays:
        return arrays
    lowest = np.float32(-3e38)
    state = {
        "is_explicit": np.array(True),
        "has_mismatch": np.array(False),
        "mismatch": np.zeros(2, np.float32),
        "reward_range": np.zeros((), np.float32),
        "max_ongoing": arrays[old_prefix + "best_ongoing"],
        "min_ongoing": np.array(-lowest),
        "top_terminal": np.full(3, lowest),
        "max_failure": np.array(lowest),
    }
    kept = {name: array for name, array in arrays.items() if not name.startswith(old_prefix)}
    return kept | {new_prefix + name: array for name, array in state.items()}


def _rename_fields(arrays: Arrays, renames: Renames) -> Arrays:
    def rename_array(name: str) -> str:
        for prefix, new_fields in renames.items():
            if match := re.fullmatch(rf"({prefix})([^.]+)(.*)", name, re.DOTALL):
                start, field, rest = match.groups()
                name = start + new_fields.get(field, field) + rest
        return name

    return {rename_array(name): array for name, array in arrays.items()}


def _rename_keys(content: Metadata, new_keys: dict[str, str]) -> Metadata:
    return {new_keys.get(key, key): value for key, value in content.items()}
