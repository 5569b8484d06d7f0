"""Makes a front end's one renderer follow the current profile, and chooses that for each request."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter.extras.text import DEFAULT_TEMPLATE
from vllm_lora_compat.engine.compat import folder_symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.folder import processors, templates
from vllm_lora_compat.engine.folder.profile import BASE, Profile, current, using
from vllm_lora_compat.engine.folder.profiles import ATTRIBUTE, Profiles, profiles_of
from vllm_lora_compat.engine.shared.process import this_process

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import InputProcessor, LoRARequest

    _Renderer = Any
else:
    _Renderer = abc.ABC  # as the engine's, or Python will not swap an instance's class


class _Following(_Renderer):  # type: ignore[misc]
    @property
    def tokenizer(self) -> object:
        own = current.get().tokens.tokenizer
        return vars(self)["tokenizer"] if own is None else own

    @tokenizer.setter
    def tokenizer(self, served: object) -> None:
        self.__dict__.update(tokenizer=served)

    def get_eos_token_id(self) -> object:
        with using(BASE):  # the profile's own are added to it
            return super().get_eos_token_id()

    def validate_token_ids(self, *args: object, **kwargs: object) -> object:
        with using(BASE):  # a multimodal model would let through whatever the tokenizer has
            return super().validate_token_ids(*args, **kwargs)

    def render_messages(self, messages: list[Any], params: Any) -> object:
        return super().render_messages(*_as_trained(messages, params))

    async def render_messages_async(self, messages: list[Any], params: Any) -> object:
        return await super().render_messages_async(*_as_trained(messages, params))


class _WithEnds:
    """On the input processor. Beam search takes its end tokens from here, and not from a request."""

    renderer: Any

    @property
    def generation_config_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = vars(self)["generation_config_fields"]
        if not (own := current.get().end_ids):
            return fields
        usual = fields.get("eos_token_id")
        ends = {*own, *(usual if isinstance(usual, list) else [usual]), self.renderer.get_eos_token_id()}
        return fields | {"eos_token_id": list(ends - {None})}


def process_media(original: Function) -> Function:
    """On the class, since a renderer binds this method as it is built."""
    signature = inspect.signature(original)

    def process(*args: object, **kwargs: object) -> object:
        if not (own := current.get().image_arguments):
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = call.arguments["mm_processor_kwargs"] or {}
        ours = {key: value for key, value in own.items() if key not in processors.named_in(given)}
        call.arguments["mm_processor_kwargs"] = {
            **given,
            "images_kwargs": ours | given.get("images_kwargs", {}),
        }
        return original(*call.args, **call.kwargs)

    return process


def _as_trained(messages: list[Any], params: Any) -> tuple[list[Any], Any]:
    profile, variables = current.get(), params.chat_template_kwargs
    roles = (message.get("role") for message in messages if isinstance(message, Mapping))
    if profile.system and {"system", "developer"}.isdisjoint(roles):
        messages = [{"role": "system", "content": profile.system}, *messages]
    if not profile.templates or params.chat_template is not None or variables.get("chat_template"):
        return messages, params
    needs = templates.needs_of(messages, variables.get("tools"))
    name = "tool_use" if templates.TOOLS in needs and "tool_use" in profile.templates else DEFAULT_TEMPLATE
    if (template := profile.templates.get(name)) is None:
        return messages, params
    if template.fault:
        raise templates.failure(template.fault)
    if not (lacking := (needs - template.shows) & profile.base_shows):
        return messages, replace(params, chat_template=template)
    for kind in lacking - profile.logged_fallbacks:
        profile.logged_fallbacks.add(kind)
        message = "Adapter '%s': its chat template cannot show %s, so such requests get the base model's."
        logger.warning(message, profile.name, kind)
    return messages, params


def start_processor(original: Function) -> Function:
    def start(processor: InputProcessor, *args: object, **kwargs: object) -> None:
        original(processor, *args, **kwargs)
        if processor.lora_config and not profiles_of(processor):
            _follow(processor, Profiles(processor))

    return start


def _follow(processor: InputProcessor, profiles: Profiles) -> None:
    changes, renderer = profiles.journal.of("adapter-folder"), processor.renderer
    changes.mix_in(processor, _WithEnds)
    changes.set(renderer, ATTRIBUTE, profiles)
    changes.mix_in(renderer, _Following)
    for executor in (folder_symbols.TEXT_THREADS.of(renderer), folder_symbols.MEDIA_THREADS.of(renderer)):
        changes.set(executor, "submit", _in_context(executor.submit))
    if name := folder_symbols.APPLY_TEMPLATE_ASYNC.name_on(renderer):
        changes.set(renderer, name, templates.apply_apart(getattr(renderer, name)))
    this_process.worker_journals.add(profiles.journal)


def _in_context(submit: Function) -> Function:
    return lambda call, /, *args, **kwargs: submit(contextvars.copy_context().run, call, *args, **kwargs)


async def _choose(handler: Any, request: Any) -> None:
    """For the rest of this HTTP request's task."""
    if profiles := profiles_of(handler.models):
        adapter = handler.models.lora_requests.get(request.model)
        if adapter is None and folder_symbols.CREATE_CHAT.name_on(handler):
            adapter = folder_symbols.ADAPTER_BY_MEDIUM.of(handler)(request)
        current.set(await profiles.find_async(adapter))


def check_model(original: Function) -> Function:
    """Every route calls it before it renders, and a resolver may load the adapter in it."""

    async def check(handler: object, request: object) -> object:
        error = await original(handler, request)
        await _choose(handler, request)
        return error

    return check


def create_answer(original: Function) -> Function:
    """Some of these routes take the tokenizer before they check the model, and all may stream."""

    async def create(handler: Any, request: Any, *args: object, **kwargs: object) -> object:
        is_known = request.model in handler.models.lora_requests or handler._is_model_supported(request.model)
        if is_known or not profiles_of(handler):
            await _choose(handler, request)
        elif error := await handler._check_model(request):
            return error
        answer = await original(handler, request, *args, **kwargs)
        is_own_stream = inspect.isasyncgen(answer) and current.get() is not BASE
        return _streamed(answer, current.get()) if is_own_stream else answer

    return create


async def _streamed(events: AsyncGenerator[object, None], profile: Profile) -> AsyncIterator[object]:
    """The server reads a stream in another task than the one that made it."""
    current.set(profile)
    async with contextlib.aclosing(events):
        async for event in events:
            yield event


def search_offline(original: Function) -> Function:
    """It has one tokenizer and one set of end tokens for a whole call."""
    signature = inspect.signature(original)

    def search(llm: Any, *args: object, **kwargs: object) -> object:
        given = signature.bind(llm, *args, **kwargs).arguments.get("lora_request")
        if not given or not (profiles := profiles_of(llm)):
            return original(llm, *args, **kwargs)
        by_id = {
            each and each.lora_int_id: each for each in (given if isinstance(given, Sequence) else [given])
        }
        found = [_offline_profile(llm, profiles, adapter) for adapter in by_id.values()]
        if len(found) > 1 and any(each.end_ids or each.tokens.tokenizer is not None for each in found):
            logger.warning("A beam search over several models uses the base's tokenizer and end tokens.")
        with using(found[0] if len(found) == 1 else BASE):
            return original(llm, *args, **kwargs)

    return search


def _offline_profile(llm: Any, profiles: Profiles, adapter: LoRARequest | None) -> Profile:
    if adapter and profiles.is_in_doubt(adapter):
        llm.llm_engine.add_lora(adapter)
    return profiles.find(adapter)


def add_offline(original: Function) -> Function:
    """The engine renders each prompt as it takes it from the iterator."""

    def add(llm: object, prompts: Iterable[object], *args: object, **kwargs: Any) -> object:
        if (profiles := profiles_of(llm)) and (adapters := kwargs.get("lora_requests")):
            prompts = _each_as_its_own(iter(prompts), (_offline_profile(llm, profiles, a) for a in adapters))
        return original(llm, prompts, *args, **kwargs)

    return add


def _each_as_its_own(prompts: Iterator[object], profiles: Iterable[Profile]) -> Iterator[object]:
    for profile in profiles:
        with using(profile):
            prompt = next(prompts, None)
        if prompt is not None:
            yield prompt
    yield from prompts
