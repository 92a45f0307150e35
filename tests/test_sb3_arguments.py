"""Each Stable-Baselines3 argument gets acritic's equivalent, from Python, a flag and TOML."""

import pytest

import acritic
from acritic import AcriticError, registry
from acritic.cli.main import main
from acritic.settings import get_setting_definitions

# The signatures of the constructors and of `learn` in Stable-Baselines3 2.9.2.
COMMON = """policy env learning_rate n_steps gamma stats_window_size tensorboard_log policy_kwargs
    verbose seed device _init_setup_model total_timesteps callback log_interval tb_log_name
    reset_num_timesteps progress_bar """
ON_POLICY = f"""{COMMON} gae_lambda normalize_advantage ent_coef vf_coef max_grad_norm use_sde
    sde_sample_freq rollout_buffer_class rollout_buffer_kwargs """
OFF_POLICY = f"""{COMMON} buffer_size learning_starts batch_size tau train_freq gradient_steps
    replay_buffer_class replay_buffer_kwargs optimize_memory_usage """
SB3_ARGUMENTS = {
    "ppo": f"{ON_POLICY} batch_size n_epochs clip_range clip_range_vf target_kl",
    "a2c": f"{ON_POLICY} rms_prop_eps use_rms_prop",
    "sac": f"""{OFF_POLICY} action_noise ent_coef target_update_interval target_entropy use_sde
        sde_sample_freq use_sde_at_warmup""",
    "td3": f"{OFF_POLICY} action_noise policy_delay target_policy_noise target_noise_clip",
    "ddpg": f"{OFF_POLICY} action_noise",
    "dqn": f"""{OFF_POLICY} target_update_interval exploration_fraction exploration_initial_eps
        exploration_final_eps max_grad_norm""",
}


@pytest.mark.parametrize("algorithm", SB3_ARGUMENTS)
def test_every_sb3_argument_is_a_setting_or_has_a_hint_for_its_algorithm(algorithm):
    algorithm_class = registry.find_algorithm(algorithm)
    for name in (
        set(SB3_ARGUMENTS[algorithm].split()) - get_setting_definitions(algorithm_class).keys()
    ):
        with pytest.raises(AcriticError, match="Stable-Baselines3 argument") as error:
            algorithm_class(**{name: 1})
        assert "Did you mean" not in str(error.value)
        assert "no equivalent here" not in str(error.value)


@pytest.mark.parametrize(
    ("algorithm", "name", "expected"),
    [
        ("ppo", "n_steps", "Use rollout_steps."),
        ("sac", "n_steps", "Use n_step."),
        ("ppo", "total_timesteps", "Pass steps to train."),
        ("a2c", "ent_coef", "Use entropy_bonus."),
        ("sac", "ent_coef", "Use alpha,"),
        ("td3", "ent_coef", "no equivalent here"),
        ("dqn", "buffer_size", "Use replay_capacity."),
        ("ppo", "use_sde", "acritic has no equivalent."),
    ],
)
def test_train_and_toml_name_the_equivalent_setting(algorithm, name, expected, tmp_path, capsys):
    with pytest.raises(AcriticError) as error:
        acritic.train(algorithm, "Pendulum-v1", **{name: 1})
    assert expected in str(error.value)
    config = tmp_path / "config.toml"
    config.write_text(f"{name} = 1")
    with pytest.raises(SystemExit):
        main(["train", algorithm, "Pendulum-v1", "--config", str(config)])
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train ppo CartPole-v1 --n-steps 2048", "Use --rollout-steps."),
        ("train sac Pendulum-v1 --n_steps=3", "Use --n-step."),
        ("tune ppo CartPole-v1 --total-timesteps 1000", "Pass --steps to train."),
        ("train ppo CartPole-v1 --learning_rate 0.1", "Did you mean '--learning-rate'?"),
        ("eval directory --progress-bar", "There is no option --progress-bar. See"),
    ],
)
def test_the_command_line_names_the_equivalent_flag(command, expected, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert expected in capsys.readouterr().err


def test_positional_constructor_arguments_point_to_train():
    with pytest.raises(AcriticError, match=r"not 'MlpPolicy'.*acritic\.train\(PPO"):
        acritic.PPO("MlpPolicy", "CartPole-v1")
