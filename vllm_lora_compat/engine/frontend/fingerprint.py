"""Adds the version of the adapter that produced an answer to its `system_fingerprint`.

That is the one that its name was resolved to, unless the core says that it has followed a trainer's update.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.frontend import names
from vllm_lora_compat.engine.messages import VERSION

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCoreOutput, OpenAIServingChat, OutputProcessor

_ATTRIBUTE = "lora_compat_version"  # on the front end's record of a request, and on its outputs
_OUTPUTS = ("result_generator", "generators", "final_res_batch")  # as the routes' methods call them


def process_outputs(original: Function) -> Function:
    def process(
        processor: OutputProcessor,
        engine_core_outputs: Iterable[EngineCoreOutput],
        *args: object,
        **kwargs: object,
    ) -> object:
        for output in engine_core_outputs:
            if output.trace_headers and (state := processor.request_states.get(output.request_id)):
                setattr(state, _ATTRIBUTE, output.trace_headers.get(VERSION))
        return original(processor, engine_core_outputs, *args, **kwargs)

    return process


def new_output(original: Function) -> Function:
    def create(state: object, *args: object, **kwargs: object) -> object:
        output = original(state, *args, **kwargs)
        if version := getattr(state, _ATTRIBUTE, None):
            setattr(output, _ATTRIBUTE, version)
        return output

    return create


def answering(original: Function) -> Function:
    """For a method that turns outputs into a response. It gets a copy of its handler, for this one answer."""
    signature = inspect.signature(original)

    def answer(handler: OpenAIServingChat, *args: object, **kwargs: object) -> object:
        is_users = symbols.FINGERPRINT_MODE.get() in ("none", "custom")
        if is_users or not (handler.system_fingerprint and handler.models.lora_requests):
            return original(handler, *args, **kwargs)
        call = signature.bind(own := copy.copy(handler), *args, **kwargs)
        name = next(name for name in _OUTPUTS if name in call.arguments)
        call.arguments[name] = _Versions(own).watch(call.arguments[name])
        return original(*call.args, **call.kwargs)

    return answer


class _Versions:
    """The prompts of one answer may have ended before and after a trainer's update."""

    def __init__(self, handler: OpenAIServingChat) -> None:
        self._handler, self._usual, self._seen = handler, handler.system_fingerprint, dict[str, None]()
        self._resolved = names.version()  # beam search makes its outputs itself

    def watch(self, outputs: object) -> object:
        if isinstance(outputs, list):
            return list(map(self.watch, outputs))
        if isinstance(outputs, AsyncGenerator):
            return self._watch_stream(outputs)
        output = outputs[1] if isinstance(outputs, tuple) else outputs
        if (version := getattr(output, _ATTRIBUTE, self._resolved)) and version not in self._seen:
            self._seen[version] = None
            self._handler.system_fingerprint = "-lora-".join([str(self._usual), *self._seen])
        return outputs

    async def _watch_stream(self, outputs: AsyncGenerator[object, None]) -> AsyncIterator[object]:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield self.watch(output)
