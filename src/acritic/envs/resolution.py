"""Resolves an id, a file reference, a class, a factory or an instance to a `ResolvedEnv`."""

import copy
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from acritic.envs.adapters.api_checks import ensure_gymnasium_api
from acritic.envs.adapters.registry import adapt_library_env, is_library_env_name, list_wrapped_envs
from acritic.envs.factory import EnvFactory
from acritic.envs.fingerprint import EnvFingerprint
from acritic.envs.lookup import find_env_source
from acritic.envs.pool import EnvPool
from acritic.envs.properties import EnvProperties
from acritic.envs.redaction import REDACTED, find_strings, is_redacted, restore_value
from acritic.envs.registration import EXACT_ENV_CLASSES, get_spec_overrides, register_envs
from acritic.envs.wrapper_utils import find_time_limit, get_env_name, iter_layers, unwrap_env
from acritic.errors import AcriticError
from acritic.spaces.codec import CodecOptions, SpaceCodec
from acritic.user_code import module_snapshot
from acritic.user_code.loader import load_object
from acritic.user_code.source_hash import hash_source

# This follows the id in the name of an environment that the id and stored kwargs can't rebuild.
MODIFIED_SPEC_SUFFIX = " (changed)"
CLASSIC_CONTROL_PREFIXES = ("CartPole", "Pendulum", "Acrobot", "Mountain")


@dataclasses.dataclass(frozen=True)
class ResolvedEnv:
    """An immutable description of an environment, with one instance of it.

    The `with_` methods and probing return new descriptions. These share one `pool`, so closing any
    of them closes every instance that acritic built.

    Attributes:
        name: The name for messages and for the run directory.
        id: The id in Gymnasium's registry or in another library's, if there is one.
        kwargs: The arguments of the constructor.
        env: One instance. It is the user's own unless `is_owned`.
        factory: Builds another instance. None if only `env` may be used.
        codec: The codec of its spaces.
        max_episode_steps: The time limit, if one is declared.
        jax_env: The environment that the compiled engine would run, if there is one.
        compilation_key: Equal keys promise equal dynamics, so compiled functions can be reused.
        has_jax_port: Whether `jax_env` is acritic's port of a Gymnasium environment.
        is_owned: Whether acritic built `env`, and therefore closes it.
        properties: What probing found.
        source_digest: The hash of the user's source files as they were loaded, if there are any.
        origins: The observation offsets that probing suggests for `CodecOptions.origins`.
        pending_reset: The result of a reset that probing did on the user's instance. The first
            episode pops it instead of resetting again.
        first_reset: The seed and result of such a reset, on an instance that acritic built.
        fingerprint: Identifies the constructor's inputs, to detect a change on resuming.
        pool: Owns every instance that acritic built.
    """

    name: str
    id: str | None
    kwargs: dict[str, Any] = dataclasses.field(repr=False)
    env: Any
    factory: Callable[[], Any] | None
    codec: SpaceCodec
    max_episode_steps: int | None
    jax_env: Any = None
    compilation_key: Hashable = None
    has_jax_port: bool = False
    is_owned: bool = True
    properties: EnvProperties = dataclasses.field(default_factory=EnvProperties)
    source_digest: str | None = None
    origins: list[float] | None = None
    pending_reset: list = dataclasses.field(default_factory=list)
    first_reset: tuple | None = None
    fingerprint: EnvFingerprint = dataclasses.field(default_factory=EnvFingerprint, repr=False)
    pool: EnvPool = dataclasses.field(default_factory=EnvPool, repr=False)

    @property
    def fixed_env_count(self) -> int | None:
        """The number of environments if no more can be built, and otherwise None."""
        return None if self.factory else getattr(self.env, "num_envs", 1)

    @property
    def is_vector(self) -> bool:
        """Whether `env` is a Gymnasium vector environment."""
        return isinstance(self.env, gymnasium.vector.VectorEnv)

    @property
    def is_published(self) -> bool:
        """Whether the environment is a registered one that involves none of the user's code."""
        return self.id is not None and self.source_digest is None

    def close(self) -> None:
        """Close every open instance that acritic built."""
        self.pool.close()
        self.fingerprint.record_final_state()

    def compute_fingerprint(self) -> str:
        """Return text that changes when the environment's source or inputs change."""
        return self.fingerprint.compute_text(self.source_digest)

    def find_private_strings(self) -> set[str]:
        """Return the strings among `kwargs` and a registered spec's, which may be secrets."""
        spec = getattr(unwrap_env(self.env), "spec", None)
        return set(find_strings([self.kwargs, getattr(spec, "kwargs", None)]))

    def with_codec_options(self, options: CodecOptions) -> "ResolvedEnv":
        """Return this environment with a codec of the same spaces that has `options`."""
        return dataclasses.replace(self, codec=self.codec.with_options(**options._asdict()))

    def with_stored_codec(self, codec: SpaceCodec, owner: str) -> "ResolvedEnv":
        """Return this environment with an existing `codec`, whose key order networks rely on.

        Args:
            codec: The codec of a policy, a stored run or the training environment.
            owner: What `codec` belongs to, such as "The policy", to begin an error message.

        Raises:
            AcriticError: If `codec` doesn't fit this environment's spaces.
        """
        codec.check_compatible(self.codec, owner)
        old, new = self.codec.to_dict(), codec.to_dict()
        encodes_equally = all(old.get(key) == new.get(key) for key in ("observation", "origins"))
        compilation_key = self.compilation_key if encodes_equally else object()
        return dataclasses.replace(self, codec=codec, compilation_key=compilation_key)

    def with_all_observation_keys(self) -> "ResolvedEnv":
        """Return this environment for a controller, which may read the `critic_only` keys too."""
        codec = self.codec.with_options(critic_only=None)
        native_codec = SpaceCodec.from_env(self.env)
        if native_codec.to_dict()["observation"] != codec.to_dict()["observation"]:
            codec = native_codec.with_options(mask=codec.options.mask)
        return dataclasses.replace(self, codec=codec)

    def to_dict(self) -> dict[str, Any]:
        """Return what a run directory records. `kwargs` is None if JSON would alter them."""
        return {"name": self.name, "id": self.id, "kwargs": _to_json_kwargs(self.kwargs)}


def resolve_env(env: Any, kwargs: Mapping[str, Any] | None = None) -> ResolvedEnv:
    """Build one instance of `env`, unless it is one, and describe it. The caller closes the result.

    Args:
        env: An id, "file.py:Name", "module:Name", an `EnvSpec`, a class, a factory or an instance.
        kwargs: The arguments of the constructor.

    Raises:
        AcriticError: If `env` names no environment, can't be built with `kwargs`, or has an
            unsupported space.
    """
    pool = EnvPool()
    try:
        resolved_env = _build_resolved_env(env, _validate_kwargs(kwargs), pool)
    except BaseException:
        pool.close()
        raise
    if resolved_env.is_owned:
        pool.replace_all(resolved_env.env)
    return resolved_env


def _validate_kwargs(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        type_name = type(kwargs).__name__
        raise AcriticError(f'env_kwargs must be a mapping such as {{"g": 9.8}}, not a {type_name}.')
    kwargs = dict(kwargs or {})
    for name, value in kwargs.items():
        if is_redacted(value):
            raise AcriticError(
                f"The value of {name} is {REDACTED}, and no run.json has the original. "
                "Give it with --env-kwargs or --eval-env-kwargs (env_kwargs= or eval_env_kwargs=)."
            )
    return kwargs


def _build_resolved_env(env: Any, kwargs: dict[str, Any], pool: EnvPool) -> ResolvedEnv:
    # `source` may be a file reference, which a worker can load. `target` is the object itself.
    source = find_env_source(env) if isinstance(env, str) else env
    target = adapt_library_env(load_object(source) if isinstance(source, str) else source)
    is_instance = not inspect.isclass(target) and hasattr(target, "step")
    if is_instance and kwargs:
        raise AcriticError(
            "env_kwargs can't change an environment that is already built. Pass its class instead."
        )
    if not (is_instance or callable(target) or isinstance(target, EnvSpec)):
        raise AcriticError(
            f"{env!r} is not an environment. Give a Gymnasium id, path/to/file.py:Name, "
            "or an environment's class, factory or instance."
        )
    fingerprint = _create_fingerprint(target, kwargs)  # before a constructor can modify its inputs
    factory = None if is_instance else EnvFactory(source, kwargs)
    instance = ensure_gymnasium_api(pool.add(pool.build(factory)) if factory else target)

    if is_library_env_name(env):
        name, env_id, source_digest = env, env, None
    else:
        env_id = target.id if isinstance(target, EnvSpec) else None
        if env_id:
            name = _get_spec_name(target)
        else:
            name = get_source_name(source) or get_env_name(instance)
        if name == env_id:  # the stored kwargs must be enough to rebuild the spec from its id
            kwargs = (get_spec_overrides(target) or {}) | kwargs
        source_digest = _hash_env_source(target, kwargs, instance)
    if factory:  # the constructor may have imported more of the user's modules
        factory.module_snapshot = module_snapshot.take_snapshot()

    is_unmodified_id = name == env_id
    if is_unmodified_id and name in EXACT_ENV_CLASSES and "max_episode_steps" not in kwargs:
        fields = _describe_jax_env(instance.unwrapped.jax_env, name, env_id, kwargs)
    elif _is_jax_env(instance):
        fields = _describe_jax_env(instance, name, env_id, kwargs)
    else:
        fields = {
            "env": instance,
            "factory": None if isinstance(instance, gymnasium.vector.VectorEnv) else factory,
            "codec": SpaceCodec.from_env(instance),
            "max_episode_steps": find_time_limit(instance),
            "is_owned": not is_instance,
        }
        if is_unmodified_id and not kwargs and name.startswith(CLASSIC_CONTROL_PREFIXES):
            fields |= _describe_jax_port(name)
    return ResolvedEnv(
        name,
        env_id,
        kwargs,
        source_digest=source_digest,
        fingerprint=fingerprint,
        pool=pool,
        **fields,
    )


def _is_jax_env(env: Any) -> bool:
    from acritic.envs.jax_env import JaxEnv

    if isinstance(env, JaxEnv):
        return True
    return hasattr(env, "max_steps") and list(inspect.signature(env.reset).parameters) == ["key"]


def _describe_jax_env(
    jax_env: Any, name: str, env_id: str | None, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the fields of `ResolvedEnv` for a JAX environment, with Gymnasium adapters of it."""
    from acritic.envs.adapters.jax_to_gymnasium import JaxToGymnasium

    # Compiled functions hold this object, so the user's later assignments must not reach it.
    jax_env = copy.copy(jax_env)
    codec = SpaceCodec.from_env(jax_env)
    if not isinstance(getattr(jax_env, "max_steps", None), int) or jax_env.max_steps < 1:
        raise AcriticError(
            f"{name} needs max_steps, the length at which an episode is truncated. "
            "Set that attribute to a positive integer."
        )
    # A closure is used because the factory would copy `jax_env` if it were an argument.
    factory = EnvFactory(lambda: JaxToGymnasium(jax_env), {})
    is_identified = env_id and _to_json_kwargs(kwargs) is not None
    return {
        "env": factory(),
        "factory": factory,
        "codec": codec,
        "max_episode_steps": jax_env.max_steps,
        "jax_env": jax_env,
        "compilation_key": (env_id, json.dumps(kwargs)) if is_identified else object(),
    }


def _describe_jax_port(env_id: str) -> dict[str, Any]:
    """Return the fields of `ResolvedEnv` for acritic's JAX port of `env_id`, if there is one."""
    from acritic.envs.classic_control import find_jax_port

    jax_env = find_jax_port(env_id)
    return {"jax_env": jax_env, "has_jax_port": jax_env is not None, "compilation_key": env_id}


def _create_fingerprint(target: Any, kwargs: dict[str, Any]) -> EnvFingerprint:
    if not isinstance(target, EnvSpec):
        return EnvFingerprint(target, kwargs)
    creator: Any = target.entry_point
    if isinstance(creator, str) and module_snapshot.find_module_source(creator.partition(":")[0]):
        creator = load_env_creator(creator)
    kwargs = target.kwargs | {"max_episode_steps": target.max_episode_steps or -1} | kwargs
    return EnvFingerprint(target.id, creator, tuple(target.additional_wrappers), kwargs)


def _hash_env_source(target: Any, kwargs: dict[str, Any], instance: Any) -> str | None:
    """Return the hash of the user's source files behind `instance`, or None if there are none."""
    objects = [*kwargs.values(), *iter_layers(instance)]
    spec = target if isinstance(target, EnvSpec) else _find_registered_spec(instance)
    if spec is None:
        return hash_source(target, *objects, *list_wrapped_envs(instance))
    creator: Any = spec.entry_point
    if isinstance(creator, str):
        creator = load_env_creator(creator)
    # The call to `register` may be in a file that neither the factory nor the class imports.
    registration = json.dumps([_to_json_kwargs(spec.kwargs), spec.max_episode_steps])
    return hash_source(target, creator, *objects, extra_text=registration)


def _find_registered_spec(env: Any) -> EnvSpec | None:
    spec = getattr(unwrap_env(env), "spec", None)
    return gymnasium.registry.get(spec.id) if isinstance(spec, EnvSpec) else None


def restore_env_source(
    stored: Mapping[str, Any], env: Any, kwargs: Mapping[str, Any] | None, argument: str = "env"
) -> tuple[Any, Mapping[str, Any] | None]:
    """Return the arguments of `resolve_env` for a stored environment.

    A run directory may be untrusted, so it can't choose a module or a file. It supplies only an id
    that is already registered, and kwargs that can't be paths.

    Args:
        stored: The result of `ResolvedEnv.to_dict`, as read from a file.
        env: The environment that the user gave, which takes precedence, or None.
        kwargs: The arguments that the user gave, which take precedence, or None.
        argument: "env" or "eval_env", for error messages.

    Raises:
        AcriticError: If the user must give the environment or its arguments again.
    """
    register_envs()
    flag = "--" + argument.replace("_", "-")
    spec_overrides = get_spec_overrides(env) if isinstance(env, EnvSpec) else None
    if env is None:
        env = _find_stored_env(stored)
    if env is None:
        raise AcriticError(
            f"This run used {stored['name']!r}, and a run directory holds no code to build it. "
            f"Name it again with {flag} path/to/file.py:Name ({argument}= from Python)."
        )
    if kwargs is not None:
        # A printed command has placeholders, and passing them is consent to use the stored values.
        return env, restore_value(kwargs, stored["kwargs"])
    is_instance = not inspect.isclass(env) and (hasattr(env, "step") or isinstance(env, tuple))
    is_id = isinstance(env, str) and (env in gymnasium.registry or is_library_env_name(env))
    if is_instance or (is_id and env != stored["id"]):
        return env, None
    kwargs = stored["kwargs"]
    if kwargs is None or may_contain_path(kwargs):
        raise AcriticError(
            f"The {argument}_kwargs of its training aren't kept in a policy file, nor taken from "
            "a run directory if they hold paths, tuples or other objects. Give them again with "
            f"{flag}-kwargs ({argument}_kwargs= from Python)."
        )
    if spec_overrides:  # the values in the user's spec take precedence
        kwargs = {name: value for name, value in kwargs.items() if name not in spec_overrides}
    return env, kwargs


def _find_stored_env(stored: Mapping[str, Any]) -> EnvSpec | str | None:
    """Return the library name or the registered spec of `stored`, if it is the one that was run."""
    if is_library_env_name(stored["id"]):
        return stored["id"]
    spec = gymnasium.registry.get(stored["id"]) if isinstance(stored["id"], str) else None
    if spec is None:
        return None
    was_modified = stored["name"] == spec.id + MODIFIED_SPEC_SUFFIX
    return None if was_modified and _get_spec_name(spec) != stored["name"] else spec


def get_source_name(env: Any) -> str | None:
    """Return the name of an id, a class or a function, or None for an instance or a lambda."""
    if is_library_env_name(env):
        return env
    name = env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "__name__", None)
    return None if name == "<lambda>" else name


def may_contain_path(value: Any) -> bool:
    """Return whether a string in the JSON data `value` could be a path, a URL or a module name."""
    if isinstance(value, dict):
        return any(map(may_contain_path, value.values()))
    if isinstance(value, list):
        return any(map(may_contain_path, value))
    return isinstance(value, str) and bool(re.search(r"[./\\:~]", value))


def _get_spec_name(spec: EnvSpec) -> str:
    """Return the id of `spec`, with a suffix if a run directory can't record how it differs."""
    overrides = get_spec_overrides(spec)
    if overrides is None or _to_json_kwargs(overrides) is None or may_contain_path(overrides):
        return spec.id + MODIFIED_SPEC_SUFFIX
    return spec.id


def _to_json_kwargs(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return a copy of `kwargs`, or None if JSON would alter them, as it turns tuples to lists."""
    try:
        stored = json.loads(json.dumps(kwargs, allow_nan=False))
    except (TypeError, ValueError):
        return None
    return stored if stored == kwargs else None
