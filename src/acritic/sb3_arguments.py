"""Error hints for the argument names of Stable-Baselines3 (2.9) and its RL Zoo."""

import string
from collections.abc import Callable, Container

# Each hint names acritic's equivalents in braces. Where an argument has several hints, the first
# whose settings all exist for the algorithm is used.
HINTS: dict[str, tuple[str, ...]] = {
    # Constructors
    "policy": ("acritic has no equivalent: the observation space selects the networks.",),
    "env": ("The environment is the second argument of train.",),
    "seed": ("Pass {seed} to train.",),
    "device": ("Pass {device} to train.",),
    "verbose": ("Pass {progress} to train.",),
    "tensorboard_log": ("Pass {tensorboard} to train, which logs to the {out} directory.",),
    "policy_kwargs": ("Use {width}, {depth}, {activation}, {initialisation} and {optimiser}.",),
    "n_steps": ("Use {rollout_steps}.", "Use {n_step}."),
    "n_epochs": ("Use {epochs}.",),
    "clip_range": ("Use {clip}.",),
    "normalize_advantage": ("Use {normalise_advantages}.",),
    "ent_coef": (
        "Use {entropy_bonus}.",
        "Use {alpha}, and turn {learn_alpha} off to keep it constant.",
    ),
    "vf_coef": (
        "acritic has no equivalent: the critic has its own optimiser and {critic_learning_rate}.",
    ),
    "target_kl": ("acritic has no equivalent: PPO always completes its {epochs}.",),
    "use_rms_prop": ("Set {optimiser} to rmsprop or adam.",),
    "buffer_size": ("Use {replay_capacity}.",),
    "learning_starts": ("Use {warmup}.",),
    "train_freq": ("Use {collect_steps}.",),
    "gradient_steps": (
        "Use {updates_per_step}, which equals gradient_steps / (train_freq * n_envs).",
    ),
    "action_noise": (
        "Use {exploration_std}, and {noise_correlation} for Ornstein-Uhlenbeck noise.",
        "acritic has no equivalent for SAC, whose noise follows {target_entropy}.",
    ),
    "replay_buffer_class": ("For HerReplayBuffer, use {hindsight}. No other has an equivalent.",),
    "target_update_interval": (
        "acritic has no equivalent: target networks get Polyak updates with {tau}.",
    ),
    "target_policy_noise": ("Use {smoothing_std}.",),
    "target_noise_clip": ("Use {smoothing_clip}.",),
    "exploration_fraction": ("Use {epsilon_decay}.",),
    "exploration_initial_eps": ("acritic has no equivalent: ε decays from 1 to {epsilon}.",),
    "exploration_final_eps": ("Use {epsilon}.",),
    # learn
    "total_timesteps": ("Pass {steps} to train.",),
    "callback": ("From Python, pass train a function of a Report as callback.",),
    "progress_bar": ("Pass {progress} to train.",),
    "tb_log_name": ("Pass {tensorboard} to train, which logs to the {out} directory.",),
    "reset_num_timesteps": ("To continue a run, use resume, with the new total as {steps}.",),
    # policy_kwargs
    "net_arch": ("Use {width} and {depth}.",),
    "activation_fn": ("Use {activation}.",),
    "ortho_init": ("Use {initialisation}.",),
    "log_std_init": ("Use {initial_std}, which is σ and not its logarithm.",),
    "optimizer_class": ("Use {optimiser}.",),
    # make_vec_env and RL Zoo
    "n_envs": ("Use {envs}.",),
    "n_timesteps": ("Pass {steps} to train.",),
    "normalize": ("Use {normalise_observations} and {scale_rewards}.",),
    "frame_stack": ("Use {history}.",),
    "noise_std": ("Use {exploration_std}.",),
}
HINTS |= dict.fromkeys(
    (
        "_init_setup_model",
        "clip_range_vf",
        "log_interval",
        "optimize_memory_usage",
        "replay_buffer_kwargs",
        "rms_prop_eps",
        "rollout_buffer_class",
        "rollout_buffer_kwargs",
        "sde_sample_freq",
        "stats_window_size",
        "use_sde",
        "use_sde_at_warmup",
    ),
    ("acritic has no equivalent.",),
)
TRAIN_ARGUMENTS = {"steps", "seed", "device", "progress", "tensorboard", "out"}


def get_sb3_hint(
    name: str, setting_names: Container[str], format_name: Callable[[str], str] = str
) -> str:
    """Return sentences that give acritic's equivalent of the Stable-Baselines3 argument `name`.

    Args:
        name: The unknown name, spelled with underscores.
        setting_names: The settings that the caller accepts.
        format_name: Spells a setting as the user would type it, such as a command-line flag.

    Returns:
        The hint with a leading space, or "" if `name` isn't a Stable-Baselines3 argument.
    """
    if name not in HINTS or name in setting_names:
        return ""
    prefix = " That is a Stable-Baselines3 argument."
    for template in HINTS[name]:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field]
        if all(field in setting_names or field in TRAIN_ARGUMENTS for field in fields):
            return f"{prefix} {template.format(**{field: format_name(field) for field in fields})}"
    return f"{prefix} It has no equivalent here."
