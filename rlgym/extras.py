"""How to install an optional dependency. The project is on no package index, so that is done in its checkout."""


def how_to_install(extra: str) -> str:
    return f"In rltrain's checkout, run `uv sync --extra {extra}` or `pip install '.[{extra}]'`."
