"""Imports bitsandbytes without the download that it would start."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any


@cache
def import_bitsandbytes() -> Any:
    """None if it is not installed. Call this before PEFT or transformers imports it, as PEFT does for any adapter.

    On a processor with AVX512-BF16, importing bitsandbytes 0.51 has the package `kernels` fetch a binary from the Hub
    and load it, for a layer that rltrain does not use.
    """
    if not find_spec("bitsandbytes"):
        return None
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.addFilter(lambda record: "kernels-community" not in record.getMessage())
    imported = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if imported:
            sys.modules["kernels"] = imported
