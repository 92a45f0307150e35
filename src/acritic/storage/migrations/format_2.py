"""The migration from format 1 (acritic 0.1) to format 2 (acritic 0.2)."""

import re

import numpy as np

from acritic.storage.migrations.types import Arrays, Metadata

_STATE_VALUE_ALGORITHMS = ("reinforce", "actor-critic", "a2c", "ppo")
_ACTION_VALUE_ALGORITHMS = ("q-learning", "a2c-q", "dpg", "ddpg", "td3", "sac")


def migrate_file(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Convert the content of one file, whose kind is identified by its keys."""
    if "terms" in metadata:  # tune.json
        return _migrate_search(metadata), arrays
    if "algorithm" in metadata:  # run.json, agent.json or a policy
        metadata = _add_new_settings(metadata)
    if "segments" in metadata:  # a checkpoint
        return _migrate_checkpoint_metadata(metadata, arrays), _migrate_checkpoint_arrays(arrays)
    if arrays and "spaces" in metadata:  # a policy
        return _migrate_policy_metadata(metadata, arrays), arrays
    if "seeds" in metadata:  # set.json
        return metadata | {"run": _migrate_run_record(_add_new_settings(metadata["run"]))}, arrays
    if "versions" in metadata:  # run.json
        return _migrate_run_record(metadata), arrays
    return metadata, arrays


def _get_new_settings(settings: Metadata) -> Metadata:
    """Return the settings that format 2 added, with values that reproduce format 1's behaviour.

    The algorithm's family is inferred from the names in `settings`, so that this also covers
    user-defined subclasses.
    """
    names = settings.keys()
    is_off_policy = "warmup_correlation" in names
    added: Metadata = {
        "robust_scaling": False,
        "centre_values": False,
        "cap_penalties": False,
        "preserve_values": False,
        "action_masks": False,
        "history": 0,
        "critic_only": None,
        "cost_limit": None,
        "smoothness": None,
        "imitation": 3.0,
        "imitation_decay": 0.2,
    }
    if is_off_policy or {"gae_lambda", "std_gain"} <= names:
        added |= {"recurrent": False, "cell_size": 64, "sequence_length": 32}
    if is_off_policy:
        added |= {"hindsight": False, "novelty": None}
    if is_off_policy and {"exploration_std", "saturation_penalty"} <= names:  # DDPG and TD3
        added |= {"noise_decay": 0.0, "actor_smoothing": 0.0}
    if {"rollout_steps", "gae_lambda", "normalise_advantages", "std_gain"} <= names:  # A2C and PPO
        added |= {"bound_penalty": 0.0, "novelty": None}
        if {"clip", "epochs"} <= names:  # PPO
            added |= {"advantage_memory": None}
    if {"gamma_n", "exploration_std"} <= names:  # DPG
        added |= {"compatible_critic": False}
    if is_off_policy and {"actor_q", "learn_alpha"} <= names:  # SAC
        added |= {"pessimism": "always", "entropy_fall": 0.0, "choice_entropy": 0.5}
    return added | {"scale_pixels": False, "pad_images": False, "convolve_grids": False}


def _add_new_settings(metadata: Metadata) -> Metadata:
    settings = metadata["algorithm"]["settings"]
    settings = _get_new_settings(settings) | settings
    return metadata | {"algorithm": metadata["algorithm"] | {"settings": settings}}


def _migrate_search(metadata: Metadata) -> Metadata:
    """List as `inherited` the settings whose default changed, so the search keeps their values."""
    added = _get_new_settings(metadata["terms"])
    config = metadata["terms"] | added
    changed_defaults = []
    if "n_step" in config:  # off-policy
        changed_defaults = ["gamma", "optimiser", "n_step", "learning_rate", "noise_correlation"]
        if "pessimism" in added:  # SAC
            changed_defaults += ["critic_norm", "actor_q"]
    elif "bound_penalty" in added:  # A2C and PPO
        changed_defaults = ["gamma", "gae_lambda", "optimiser", "epochs"]
    if config.get("envs", 0) >= 64:
        changed_defaults += ["batch_size", "updates_per_step", "rollout_steps"]
    pinned = [
        name
        for name in changed_defaults
        if isinstance(config.get(name), str | int | float) and name not in config["space"]
    ]
    return metadata | {"terms": config, "inherited": [*added, *pinned]}


def _migrate_run_record(record: Metadata) -> Metadata:
    if result := record["result"]:
        if score := result["score"]:
            score = score | {
                "terminated": None,
                "info_sum": {},
                "info_max": {},
                "ignored": [],
                "in_order": False,
                "action_change": None,
                "is_paired": False,
                "costs": None,
                "mean_length": float(np.mean(score["lengths"])),
            }
        result = result | {"score": score, "final_score": score, "delivered": "final"}
        result |= {"verdict": "", "extra_steps": 0}
    return record | {
        "options": record["options"] | {"eval_share": None},
        "examination": {},
        "code": {},
        "data": None,
        "baseline": None,
        "result": result,
    }


def _migrate_checkpoint_metadata(metadata: Metadata, arrays: Arrays) -> Metadata:
    if "history" not in metadata:  # an Agent's checkpoint
        return metadata
    history = metadata["history"] | {"last_score": None, "best_terms": "", "evaluation_steps": 0}
    history |= dict.fromkeys(("is_endless", "had_start", "has_called"), False)
    # Format 1 seeded every episode from its number, so an unfinished episode's reset snapshot
    # needs no seed and no generator state.
    reset_snapshots: list = [
        [None, 0, {}] if step else None for step in arrays.get("engine/episodes.step", ())
    ]
    engine = metadata["engine"] | {"anchors": reset_snapshots, "ended": []}
    return metadata | {"history": history, "engine": engine}


def _migrate_checkpoint_arrays(arrays: Arrays) -> Arrays:
    old = {name: arrays[name] for name in arrays if not name.startswith("engine/acting.tally.")}
    update_count = old.pop("learner/tally.updates")
    is_compiled = "engine/tick" in old
    new = {}
    for name, array in old.items():
        if name.startswith("learner/tally.sums."):  # each metric now stores [sum, count]
            name = name.replace(".sums", "", 1)
            array = np.array([array, update_count], np.float32)
        elif is_compiled:
            name = re.sub(r"^engine/(?!block|finished)", "engine/world.", name)
        new["engine/real" if name == "engine/rows.mask" else name] = array
    if is_compiled:
        new["engine/world.restarts.due"] = np.zeros(len(new["engine/world.step"]), bool)
        new["engine/world.restarts.begun"] = np.array(0, np.int32)
    elif "engine/episodes.step" not in new:  # an Agent's checkpoint
        obs = new["engine/rows.obs"]
        new["engine/episodes.obs"] = new.pop("episode/obs", np.zeros(obs.shape[1:], obs.dtype))
        new["engine/episodes.step"] = np.array([new.pop("episode/step", 0)], np.int32)
        new["engine/episodes.number"] = np.zeros(1, np.int64)
        new["engine/episodes.earned"] = np.zeros(1)
    return new


def _migrate_policy_metadata(metadata: Metadata, arrays: Arrays) -> Metadata:
    """Add `networks`, and infer `step` and `is_trained` from the normaliser's sample counts."""
    sample_counts = [array for name, array in arrays.items() if name.endswith(".samples")]
    step = int(max(sample_counts)) if sample_counts else None
    is_trained = step is None or step > metadata["algorithm"]["settings"].get("warmup", 0)
    networks = _describe_networks(metadata["algorithm"], arrays)
    return metadata | {"networks": networks, "step": step, "is_trained": is_trained}


def _describe_networks(algorithm: Metadata, arrays: Arrays) -> Metadata | None:
    """Describe the actor and critic that a built-in algorithm's `init` created in format 1.

    Returns None for a user-defined algorithm or network, which only its own code can rebuild.
    """
    name, settings = algorithm["name"], algorithm["settings"]
    is_built_in = name in (*_STATE_VALUE_ALGORITHMS, *_ACTION_VALUE_ALGORITHMS)
    if not (is_built_in and isinstance(settings["network"], str)):
        return None

    def describe_critic_network(path: str) -> Metadata:
        return _describe_network(path, arrays, settings, normalise=settings["critic_norm"])

    critic: Metadata | None = None
    if q_paths := _list_item_paths("critic.networks", arrays):
        critic_type = "ActionValues" if name in ("q-learning", "a2c-q") else "QCritics"
        critic = {"type": critic_type, "networks": list(map(describe_critic_network, q_paths))}
    elif settings.get("baseline", True):
        critic = {"type": "ValueCritic", "network": describe_critic_network("critic.network")}
    if name == "q-learning":
        return {"actor": {"type": "GreedyActor", "q": critic}, "critic": critic}

    actor: Metadata = {"type": "SquashedGaussianActor" if name == "sac" else "DeterministicActor"}
    if "actor.log_std" in arrays:
        actor = {"type": "GaussianActor", "std": settings["std"]}
    elif name in (*_STATE_VALUE_ALGORITHMS, "a2c-q"):
        actor = {"type": "CategoricalActor"}
    actor["network"] = _describe_network("actor.network", arrays, settings, normalise=False)
    return {"actor": actor, "critic": critic}


def _describe_network(path: str, arrays: Arrays, settings: Metadata, normalise: bool) -> Metadata:
    linear = {"type": "Linear"}
    image_encoder = {"type": "ImageEncoder", "convolutions": [linear] * 2, "projection": linear}
    image_count = len(_list_item_paths(f"{path}.encoder.images", arrays))
    images = [image_encoder | {"padded": False}] * image_count

    body: Metadata = {"type": "Table" if settings["network"] == "tabular" else "Linear"}
    if layer_paths := _list_item_paths(f"{path}.body.layers", arrays):
        body = {"type": "MLP", "layers": [linear] * len(layer_paths)}
        body |= {"activation": settings["activation"], "normalise": normalise}
    elif f"{path}.body.linear.bias" in arrays:
        body = {"type": "Quadratic", "linear": linear}
    encoder = {"type": "Encoder", "images": images, "grids": []}
    return {"type": "Network", "encoder": encoder, "body": body}


def _list_item_paths(path: str, arrays: Arrays) -> list[str]:
    """Return "path.0", "path.1" and so on, for each item that `arrays` has of the list `path`."""
    matches = (re.match(rf"{re.escape(path)}\.(\d+)\.", name) for name in arrays)
    item_count = len({match[1] for match in matches if match})
    return [f"{path}.{index}" for index in range(item_count)]
