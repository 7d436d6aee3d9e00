"""Turns a request's token ids and images into vLLM's input."""

import time
from functools import lru_cache
from typing import Any

from vllm.inputs import tokens_input

from rltrain.errors import InputError, RunStoppedError, describe
from rltrain.models.vision import VisionProcessor, fingerprint
from rltrain.types import Request


class PromptRenderer:
    """Makes vLLM's input for a request.

    vLLM writes an image's placeholders itself. It is given one for each, and must arrive at the request's ids.
    """

    def __init__(self, renderer: Any, vision: VisionProcessor | None, path: str) -> None:
        self._renderer, self._vision, self._path = renderer, vision, path
        if vision:
            self._open = lru_cache(maxsize=16)(vision.open)

    def render(self, request: Request) -> Any:
        """The result must go to the engine next: vLLM sends an image's pixels only with the first prompt to have it."""
        if not request.images:
            return tokens_input(request.token_ids)
        if not (vision := self._vision):
            raise InputError(f"{self._path} was given images. Only Qwen3-VL and SmolVLM models take them.")
        try:
            prompt = {
                "prompt_token_ids": vision.collapse(request.token_ids, request.images),
                "multi_modal_data": {"image": [self._open(image) for image in request.images]},
                "multi_modal_uuids": {"image": [f"{fingerprint(image):x}" for image in request.images]},
                "mm_processor_kwargs": vision.processor_args,
            }
        except ValueError as error:
            raise RunStoppedError(f"A prompt does not fit its images. {describe(error)}") from None
        rendered = self._renderer.process_for_engine(prompt, time.time())
        if (read := rendered["prompt_token_ids"]) != request.token_ids:
            raise RunStoppedError(
                f"vLLM writes other tokens for an image than the trainer: a prompt of {len(request.token_ids)} "
                f"became one of {len(read)}. Set rollout.engine=torch."
            )
        return rendered
