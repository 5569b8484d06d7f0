"""An adapter's chat templates: what each can show, and which one a conversation gets."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.engine.compat import folder_symbols, symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.folder import sandbox
from vllm_lora_compat.refusal import printable

TOOLS, MEDIA = "tools", ("image", "video", "audio")
_MARK = "zq_marker"
_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_SPECIAL = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "")
_checked: WeakValueDictionary[int, Template] = WeakValueDictionary()
# Apart from the engine's own threads, so that a slow template holds up no other request.
_threads = ThreadPoolExecutor(4, "lora-compat-template")


class Template(str):
    """One that is only ever rendered in the sandbox."""

    fault = ""  # why it must not even be parsed here
    turn: asyncio.Lock  # so that it takes only one of the threads

    @functools.cached_property
    def shows(self) -> set[str]:
        """Measured, since a template may name tools or images and still leave them out."""

        def rendered(content: object, **more: object) -> str:
            with contextlib.suppress(sandbox.TemplateFailed):
                return sandbox.render(str(self), [{"role": "user", "content": content}], **_SPECIAL, **more)
            return ""

        words = [{"type": "text", "text": "Hello"}]
        shown = (
            {TOOLS}
            if _MARK in (rendered("Hello", tools=[_TOOL]) or rendered(words, tools=[_TOOL]))
            else set()
        )
        if (plain := rendered(words)) and "'type'" not in plain:  # which is a list printed as it is
            shown |= {kind for kind in MEDIA if rendered([{"type": kind}, *words]) not in ("", plain)}
        return shown


def checked(text: str) -> Template:
    """Adapters with the same text share one."""
    if (known := _checked.get(hash(text))) is not None and known == text:
        return known
    template = Template(text)
    template.turn = asyncio.Lock()
    try:
        if len(text) > limits.TEMPLATE_LENGTH:
            raise sandbox.TemplateFailed(f"it is longer than {limits.TEMPLATE_LENGTH:,} characters")
        sandbox.check_compiles(text)
        template.shows  # noqa: B018  # now, and not in a request
    except sandbox.TemplateFailed as error:
        template.fault = printable(error)
    _checked[hash(text)] = template
    return template


def needs_of(messages: Iterable[Any], tools: object) -> set[str]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    names = " ".join(str(part.get("type") or list(part)) for part in parts if isinstance(part, Mapping))
    return {kind for kind in MEDIA if kind in names} | ({TOOLS} if tools else set())


def rejection(message: str) -> Exception:
    error: type[Exception] = symbols.VALIDATION_ERROR.get() or ValueError
    return error(message)


def failure(cause: object) -> Exception:
    return rejection(f"The adapter's chat template failed: {cause}")


class _Sandboxed:
    """A tokenizer, as far as the engine uses one to apply a template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def apply_chat_template(
        self, conversation: object, chat_template: str, tokenize: bool, **variables: Any
    ) -> object:
        variables = {**self._tokenizer.special_tokens_map, **variables}
        try:
            text = sandbox.render(str(chat_template), conversation, **variables)
        except sandbox.TemplateFailed as error:
            raise failure(printable(error)) from None
        return self._tokenizer.encode(text, add_special_tokens=False) if tokenize else text


def apply_template(original: Function) -> Function:
    def apply(model_config: object, tokenizer: object, *args: object, **kwargs: object) -> object:
        is_ours = isinstance(kwargs.get("chat_template"), Template)
        return original(model_config, _Sandboxed(tokenizer) if is_ours else tokenizer, *args, **kwargs)

    return apply


def apply_apart(usual: Function) -> Function:
    """In place of a renderer's own asynchronous call."""

    async def apply(*args: object, **kwargs: object) -> object:
        if not isinstance(template := kwargs.get("chat_template"), Template):
            return await usual(*args, **kwargs)
        call = functools.partial(folder_symbols.APPLY_TEMPLATE.get(), *args, **kwargs)
        async with template.turn:
            return await asyncio.get_running_loop().run_in_executor(_threads, call)

    return apply
