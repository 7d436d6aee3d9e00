"""Dotted keys, such as `optim.lr`, for nested settings."""

from collections.abc import Iterator, Mapping
from typing import Any

PLANNED_SWITCHES = (
    "model.gradient_checkpointing",
    "trainer.fsdp.cpu_offload",
    "trainer.megatron.offload",
    "trainer.megatron.cpu_adam",
)
"""Where one is unset, the memory plan turns it on or off. Before there was one, they were off by default."""


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`a: {b: 1}` and `a.b: 1` give the same."""
    for key, value in values.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return dict(leaves(values, prefix))


def within(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def is_planned_off(key: str, value: Any) -> bool:
    """Whether it only forbids what the memory plan might turn on."""
    return key in PLANNED_SWITCHES and value is False
