"""What an environment is built for."""

from dataclasses import dataclass

VERSION = 2


@dataclass(frozen=True)
class Usage:
    """The purpose for which an environment is built: training or evaluation, and under which version."""

    version: int = VERSION
    """Of how environments are adapted. A network stays with the version that it began to train under.

    Version 1 finds a mask only in the outermost observation or `info`, leaves Atari's lives and clipping to the
    library, holds no rows out, and casts observations without comparing them with their space.
    """
    evaluation: bool = False
    """It shows the data that a task holds out, and the running statistics that it is given stand still."""
    for_policy: bool = False
    """Whoever acts will normalise the observations if `BatchedEnv.needs_normalization` asks for that."""

    @property
    def is_original(self) -> bool:
        return self.version == 1


DEFAULT = Usage()
