"""`rlgym.make`: builds an environment of either kind, text or control, from its id."""

from typing import TYPE_CHECKING, Any, overload

from rlgym import registry
from rlgym.control.libraries import library_of
from rlgym.text.env import TextEnv

if TYPE_CHECKING:
    from rlgym.control.env import BatchedEnv


@overload
def make(env_id: str, *, num_envs: int, **args: Any) -> "BatchedEnv": ...
@overload
def make(env_id: str, **args: Any) -> Any: ...
def make(env_id: str, **args: Any) -> "TextEnv | BatchedEnv":
    """Builds the environment with this id, or the one at `library:name`, `file.py:Class` or `module:Class`.

    A control environment comes as a `BatchedEnv`. Beside `num_envs`, it takes `device` and `render`.
    """
    factory = registry.find(env_id)
    if "num_envs" in args or (isinstance(factory, str) and library_of(factory)):
        from rlgym.control.registry import make as make_batched  # Loads NumPy.

        settings = {key: args.pop(key) for key in ("num_envs", "device", "render") if key in args}
        return make_batched(env_id, **settings, args=args)
    env = registry.load(factory, args)(**args)
    if isinstance(env, TextEnv):
        return env
    from rlgym.control import factories

    return factories.batch(env_id, lambda: env)
