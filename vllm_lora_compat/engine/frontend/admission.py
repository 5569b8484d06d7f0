"""Admission in the front end of the current engine generation, where a refusal can reach the caller."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.core import prompts, requests, scheduling
from vllm_lora_compat.engine.frontend import aborts, metrics, polling
from vllm_lora_compat.engine.frontend.folder import answers, rendering, weights_only
from vllm_lora_compat.engine.frontend.folder.profile import ANY, BASE, current, using
from vllm_lora_compat.engine.frontend.folder.profiles import profiles_of
from vllm_lora_compat.engine.frontend.folder.store import Store
from vllm_lora_compat.engine.frontend.known import known_to
from vllm_lora_compat.engine.messages import ADMIT, LoadResult
from vllm_lora_compat.engine.process import last_refusal, this_process
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCoreRequest, FrontEnd, InputProcessor, LoRARequest


def admitting(original: Function) -> Function:
    signature = inspect.signature(original)

    def add(front: FrontEnd, *args: object, **kwargs: object) -> object:
        if not _processor(front).lora_config:
            return original(front, *args, **kwargs)
        call, client = _Call(front, signature.bind(front, *args, **kwargs)), front.engine_core
        with call.refusing():
            if call.profiles:
                call.profile = call.profiles.find(call.adapter)
            if call.adapter and (in_this_process := symbols.LOCAL_CORE.of(client)):
                call.take(call.record(scheduling.admit(in_this_process, call.adapter, call.extras())))
            elif call.needs_admission():
                reply = symbols.CALL_CORE.of(client)(ADMIT, call.adapter, call.extras())
                call.take(call.record(LoadResult.from_wire(reply)))
            if call.profiles and call.lacks_profile():
                call.profile = call.profiles.find(call.adapter, again=True)
            call.keep_profile()
        if symbols.LOAD_INPLACE.of(call.adapter) and (register := symbols.REGISTER_ID.of(front)):
            register(call.adapter)  # it allows another folder only with the flag, which is about to come off
        try:
            with using(call.profile):
                return call.proceed(original)
        except AdapterRefused:  # from a core in this process, once the front end has noted the request
            if request_id := call.abortable_id():
                front.abort_request([request_id])  # type: ignore[union-attr]
            raise

    return add


def admitting_async(original: Function) -> Function:
    signature = inspect.signature(original)

    async def add(front: FrontEnd, *args: object, **kwargs: object) -> object:
        if not _processor(front).lora_config:
            return await original(front, *args, **kwargs)
        call = _Call(front, signature.bind(front, *args, **kwargs))
        with aborts.watching(front, call.abortable_id()) as aborted, call.refusing():
            if call.needs_admission():
                await aborts.unless(aborted, _admit(front.engine_core, call))
            elif call.adapter:
                await _find_profile(call)
        with using(call.profile):
            if not aborted.done():
                return await call.proceed(original)
            proceed = functools.partial(call.proceed, original)
            forget = functools.partial(_forget_images, call.processor)
            return await aborts.end(front, call.bound.arguments["request_id"], proceed, forget)

    return add


async def _admit(client: object, call: _Call) -> None:
    assert call.adapter is not None
    if call.profiles:
        call.profile = await call.profiles.find_async(call.adapter)
    try:
        if "background-loads" in this_process.journal.patches():
            call.take(await polling.admit(client, call.adapter, call.extras(), call.record))
        else:
            reply = await symbols.CALL_CORE_ASYNC.of(client)(ADMIT, call.adapter, call.extras())
            call.take(call.record(LoadResult.from_wire(reply)))
    except asyncio.CancelledError:
        call.known.forget(call.adapter.lora_int_id)  # the load may have succeeded all the same
        raise
    await _find_profile(call)


async def _find_profile(call: _Call) -> None:
    if call.profiles and call.lacks_profile():
        call.profile = await call.profiles.find_async(call.adapter, again=True)
    call.keep_profile()


def remove_lora(original: Function) -> Function:
    def remove(front: FrontEnd, lora_id: int) -> object:
        if (processor := _processor(front)).lora_config:
            known_to(processor).forget(lora_id)
            if profiles := profiles_in(processor):
                profiles.forget(lora_id)
        return original(front, lora_id)

    return remove


def process_inputs(original: Function) -> Function:
    def process(processor: InputProcessor, *args: object, **kwargs: object) -> object:
        result = original(processor, *args, **kwargs)
        if processor.lora_config:
            _hold_to_version(processor, result[-1] if isinstance(result, tuple) else result)
        return result

    return process


class _Call:
    """One call to `add_request` or `add_lora`."""

    def __init__(self, front: FrontEnd, bound: inspect.BoundArguments) -> None:
        self.bound, self.processor = bound, _processor(front)
        self.prompt: Any = bound.arguments.get("prompt")  # text, tokens, a dictionary or a processed request
        self.known, self.profiles = known_to(self.processor), profiles_in(self.processor)
        given = bound.arguments.get("lora_request")
        self.adapter: LoRARequest | None = given or getattr(self.prompt, "lora_request", None)
        self.info = None if self.adapter is None or self.needs_admission() else self.known.get(self.adapter)
        self.applies_folders = profiles_of(self.processor) is not None
        self.profile, self.started = BASE, time.monotonic()
        self.is_loaded = self.is_counted = False

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except AdapterRefused as refusal:
            named = refusal.of(self.adapter.lora_name if self.adapter else "")
            if not self.is_counted:
                metrics.count_refusal(named, time.monotonic() - self.started)
            _forget_images(self.processor, self.prompt)
            last_refusal.set(str(named))
            raise requests.as_client_error(named) from None

    def abortable_id(self) -> str | None:
        """A streamed prompt is added later, by a task of its own."""
        return None if isinstance(self.prompt, AsyncIterator) else self.bound.arguments.get("request_id")

    def needs_admission(self) -> bool:
        return self.adapter is not None and self.known.needs_admission(self.adapter)

    def extras(self) -> str | None:
        return (
            self.profiles.digest_if_new(self.adapter, self.profile)
            if self.profiles and self.adapter
            else None
        )

    def record(self, result: LoadResult) -> LoadResult:
        """Once for each load, however many calls wait for it."""
        assert self.adapter is not None
        self.known.keep_only(result.ready)
        if result.info:
            self.known.record(self.adapter, result.info)
        if self.profiles and result.outcome:
            self.profiles.trim(set(result.ready))
        seconds = time.monotonic() - self.started
        if result.refusal:
            metrics.count_refusal(result.refusal.error(self.adapter.lora_name), seconds, result.cached_bytes)
        else:
            metrics.count_load(result.outcome, "", seconds, result.cached_bytes)
        return result

    def take(self, result: LoadResult) -> None:
        self.info, self.is_loaded, self.is_counted = result.info, bool(result.outcome), bool(result.refusal)
        if result.refusal:
            raise result.refusal.error("")

    def lacks_profile(self) -> bool:
        return bool(
            self.profiles
            and self.adapter
            and self.info
            and self.profiles.lacks(self.adapter, self.profile, self.info)
        )

    def keep_profile(self) -> None:
        if self.profiles and self.adapter and self.info:
            self.profile = self.profiles.keep(self.adapter, self.profile, self.info, self.is_loaded)
            rendered_with = current.get()
            if (
                self.prompt
                and rendered_with.name == self.profile.name != ""
                and rendered_with.digest != self.profile.digest
            ):
                raise requests.reloaded_meanwhile()

    def proceed(self, original: Function) -> Any:
        if self.adapter and self.info and not self.known.get(self.adapter):
            self.known.record(self.adapter, self.info)  # another answer came in meanwhile
        if given := self.bound.arguments.get("lora_request"):
            self.bound.arguments["lora_request"] = reading.without_reload(given)
        if named := getattr(self.prompt, "lora_request", None):
            self.prompt.lora_request = reading.without_reload(named)
        try:
            self.profile.require(ANY)
            rendering.check_rendered_as(self.profile, self.prompt)
        except Exception:
            _forget_images(self.processor, self.prompt)
            raise
        if hasattr(self.prompt, "sampling_params"):  # processed before its adapter was admitted
            _hold_to_version(self.processor, self.prompt)
        if isinstance(self.prompt, dict) and not self.applies_folders:
            self.profile.require(*self.prompt.get("multi_modal_data") or ())
        text = self.prompt.get("prompt") if isinstance(self.prompt, dict) else self.prompt
        if self.profile.checks.tokenizer and isinstance(
            text := self.bound.arguments.get("prompt_text") or text, str
        ):
            self.profile.checks.tokenizer.check_text(text)
        if params := self.bound.arguments.get("params"):
            complete = answers.with_defaults if self.applies_folders else weights_only.with_ends
            self.bound.arguments["params"] = params = complete(params, self.profile)
        if self.info and self.info.answers_with_digit and params:  # some releases fork `n` from these
            self.bound.arguments["params"] = params = params.clone()
            requests.answer_with_digit(params)
        return original(*self.bound.args, **self.bound.kwargs)


def _processor(front: FrontEnd) -> InputProcessor:
    processor: InputProcessor = symbols.SYNC_PROCESSOR.of(front)  # both kinds call it the same
    return processor


def profiles_in(processor: InputProcessor) -> Store | None:
    return profiles_of(processor) or weights_only.store_for(processor.model_config)


def _hold_to_version(processor: InputProcessor, request: EngineCoreRequest) -> None:
    assert processor.lora_config is not None
    info = known_to(processor).get(request.lora_request) if request.lora_request else None
    if request.lora_request and not info:
        return  # `add_request` will come back to it
    try:
        requests.check_tokens(request.prompt_token_ids, request.sampling_params, processor.lora_config, info)
        if info and (objection := prompts.objection(request, info, processor.model_config.max_model_len)):
            raise symbols.VALIDATION_ERROR.get()(objection)
        if request.lora_request and profiles_of(processor):
            answers.complete(request, current.get())
        elif request.lora_request:
            media = (feature.modality for feature in symbols.MM_FEATURES.of(request) or ())
            weights_only.check_prompt(current.get(), request.prompt_token_ids, media)
            request.sampling_params = weights_only.with_ends(request.sampling_params, current.get())
    except Exception:
        _forget_images(processor, request)
        raise
    if info and info.answers_with_digit and request.sampling_params:
        requests.answer_with_digit(request.sampling_params)


def _forget_images(processor: InputProcessor, prompt: object) -> None:
    """The front end has noted this request's images as sent, and would leave them out of the next."""
    if isinstance(prompt, dict) and prompt.get("type") == "multimodal":
        images = [image for images in prompt["mm_hashes"].values() for image in images]
    else:
        features = symbols.MM_FEATURES.of(prompt) or ()
        images = [symbols.MM_HASH.of(feature) or feature.identifier for feature in features]
    renderer = symbols.RENDERER.of(processor)
    if images and (forget := symbols.FORGET_IMAGES.of(renderer)):
        forget(images)
    elif images:
        (symbols.FORGET_ALL_IMAGES.of(renderer) or symbols.FORGET_ALL_IMAGES.of(processor))()
