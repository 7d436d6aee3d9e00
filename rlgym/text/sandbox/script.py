"""Packs modules of this package into one script, since a sandbox is given no other file and cannot import rlgym."""

from importlib.resources import files

_PACKAGE = "rlgym.text.sandbox"
_LOADER = """
import sys, types
for name, source in {sources!r}:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
if __name__ == "__main__":
    module.main()
"""


def as_script(*modules: str) -> str:
    """Each module may import the standard library and those before it. The script calls the last one's `main`."""
    folder = files(_PACKAGE)
    sources = [(f"{_PACKAGE}.{name}", folder.joinpath(f"{name}.py").read_text(encoding="utf-8")) for name in modules]
    return _LOADER.format(sources=sources)
