"""Gives a pooling request the tokens that its adapter's library would give the model."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter.extras.encoding import Cut, Encoder, Tokens
from vllm_lora_compat.adapter.extras.inputs import NOT_VARIABLES, Unanswerable
from vllm_lora_compat.adapter.extras.sentences import SETTINGS
from vllm_lora_compat.engine.compat import pooling_symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.frontend.folder import pooling_params
from vllm_lora_compat.engine.frontend.folder.pooling_params import (
    INPUT_TYPE,
    IS_UNCUT,
    SKIPPED,
    noted,
    notes_of,
)
from vllm_lora_compat.engine.frontend.folder.profile import BASE, Profile, current, using
from vllm_lora_compat.engine.frontend.folder.profiles import profiles_of
from vllm_lora_compat.refusal import printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import PoolingIOProcessor

RenderParams = dict[str, Any]


def preprocess(original: Function) -> Function:
    """On a server, before vLLM looks `input_type` up among the base model's prompts."""

    async def run(handler: object, io_processor: object, ctx: Any) -> object:
        profile, request = current.get(), ctx.request
        input_type, is_cohere = getattr(request, INPUT_TYPE, None), hasattr(request, "output_dimension")
        ctx.pooling_params = pooling_params.with_defaults(ctx.pooling_params, profile)
        if profile.pooling.encoder:
            notes = {INPUT_TYPE: input_type, IS_UNCUT: is_cohere and request.truncate == "NONE"}
            ctx.pooling_params = noted(ctx.pooling_params, notes)
            ctx.request = request.model_copy(update={INPUT_TYPE: None}) if input_type is not None else request
        elif not is_cohere:
            _check_no_base_prompt(io_processor, profile, input_type)
        return await original(handler, io_processor, ctx)

    return run


def _check_no_base_prompt(io_processor: object, profile: Profile, input_type: object) -> None:
    """An adapter without prompts has the base model's, which vLLM applies on one route only."""
    prompts = pooling_symbols.BASE_PROMPTS.of(io_processor) or {}
    if profile is not BASE and isinstance(input_type, str) and prompts.get(input_type):
        cause = f"it has no {SETTINGS}. For the base model's prompt '{printable(input_type)}', use /v2/embed"
        raise pooling_params.refused(profile, cause)


def _as_its_own(original: Function, render: Function) -> Function:
    def run(io_processor: PoolingIOProcessor, render_params: RenderParams) -> object:
        if not (profiles := profiles_of(io_processor)):
            return original(io_processor, render_params)
        with using(profile := profiles.find(render_params["lora_requests"])):
            if profile is BASE:
                return original(io_processor, render_params)
            try:
                return render(original, io_processor, render_params, profile)
            except Unanswerable as error:
                raise pooling_params.refused(profile, error) from None

    return run


def render_text(original: Function) -> Function:
    return _as_its_own(original, _render_text)


def render_pair(original: Function) -> Function:
    return _as_its_own(original, _render_pair)


def _render_text(
    original: Function, io_processor: PoolingIOProcessor, given: RenderParams, profile: Profile
) -> object:
    params = pooling_params.with_defaults(given["params"], profile)
    given, own, input_type = {**given, "params": params}, profile.pooling, notes_of(params).get(INPUT_TYPE)
    if own.similarity and pooling_symbols.BI_ENCODER.is_class_of(io_processor):
        cause = f"{SETTINGS} compares vectors by '{own.similarity}', and vLLM scores by the cosine"
        raise Unanswerable(f"{cause}. Ask for the embeddings, and compare them yourself")
    if (encoder := own.encoder) is None:
        _check_no_base_prompt(io_processor, profile, input_type)
        return original(io_processor, given)
    prompt, task = encoder.inputs.choose(input_type)
    longest, sent = own.longest[task], given.get("prompts")
    if "conversations" in given:
        return _checked(original(io_processor, _as_chat(given, encoder, prompt, task)), encoder, longest)
    is_text = isinstance(sent, dict) and "prompt" in sent and "prompt_token_ids" not in sent
    # A CrossEncoder's template takes only pairs, so a single text has already been through it.
    if not is_text or (encoder.template and not encoder.inputs.is_embedder):
        if input_type is not None:
            raise Unanswerable("this input is taken as it is, so it cannot have an input_type")
        return original(io_processor, given)
    assert sent is not None
    if sent.get("multi_modal_data") or getattr(params, "late_chunking_params", None):
        _check_plain(encoder, prompt, "a text with media or with late chunking")
        return _checked(original(io_processor, _uncased(given)), encoder, longest)
    tokens = _encode(encoder, [sent["prompt"]], prompt, task, longest, given, {})
    if any(_token_types(tokens.types, io_processor)):
        raise Unanswerable("its tokenizer gives a single text a second token type")
    given["prompts"] = {key: value for key, value in sent.items() if key != "prompt"}
    given["prompts"]["prompt_token_ids"] = tokens.ids
    if tokens.prompt_length:
        given["params"] = noted(params, {SKIPPED: tokens.prompt_length})
    return original(io_processor, given)


def _encode(
    encoder: Encoder,
    texts: Sequence[str],
    prompt: str,
    task: str,
    longest: int,
    given: RenderParams,
    variables: Mapping[str, object],
) -> Tokens:
    """A request may lower the adapter's limit, and choose the side."""
    limits, is_uncut = given["tok_params"], notes_of(given["params"]).get(IS_UNCUT)
    room, asked = limits.max_input_tokens or 0, limits.truncate_prompt_tokens
    # With one token more than there is room for, the engine rejects the text.
    caps = [longest + bool(is_uncut and longest), room + bool(room), room if asked == -1 else asked or 0]
    is_left = limits.truncation_side == "left" if limits.truncation_side else encoder.inputs.cuts_left
    if not limits.add_special_tokens and not encoder.has_processor:  # whose default that is
        encoder = copy.copy(encoder)
        encoder.inputs = replace(encoder.inputs, adds_special_tokens=False)
    tokens = encoder.encode(texts, prompt, task, Cut(min(filter(None, caps), default=0), is_left), variables)
    if is_uncut and 0 < longest < len(tokens.ids):
        raise Unanswerable(f"it reads at most {longest} tokens, and truncate is NONE")
    return tokens


def _uncased(given: RenderParams) -> RenderParams:
    """Without the base model's do_lower_case."""
    return {**given, "tok_params": replace(given["tok_params"], do_lower_case=False)}


def _check_plain(encoder: Encoder, prompt: str, what: str) -> None:
    if prompt:
        raise Unanswerable(f"its prompt in {SETTINGS} cannot be put before {what}. Send plain text")
    if encoder.inputs.lowers:
        raise Unanswerable(f"do_lower_case in {encoder.inputs.file} cannot reach {what}. Send plain text")


def _as_chat(given: RenderParams, encoder: Encoder, prompt: str, task: str) -> RenderParams:
    """vLLM renders it, since only vLLM can fetch its media."""
    messages, chat = list(given["conversations"]), given["chat_params"]
    _check_plain(encoder, "" if encoder.template else prompt, "a chat")
    if encoder.inputs.messages and encoder.inputs.messages.template:
        raise Unanswerable(
            f"the template that {encoder.inputs.file} names cannot reach a chat. Send plain text"
        )
    if prompt and all(message.get("role") != "system" for message in messages):
        messages.insert(0, encoder.message("system", prompt))
    variables = encoder.variables(task) | {
        k: v for k, v in chat.chat_template_kwargs.items() if v is not None
    }
    for name in ("add_generation_prompt", "continue_final_message"):  # False in every request that omits them
        if encoder.variables(task).get(name):
            variables[name] = True
    return _uncased(given) | {
        "conversations": messages,
        "chat_params": replace(chat, chat_template_kwargs=variables),
    }


def _checked(rendered: Any, encoder: Encoder, longest: int) -> object:
    """For what vLLM has tokenised in its own way."""
    prompt = rendered["prompts"]
    if 0 < longest < len(prompt.get("prompt_token_ids") or ()):
        raise Unanswerable(
            f"it reads at most {longest} tokens, and only plain text is cut. Shorten the input"
        )
    if media := encoder.inputs.media.keys() & (prompt.get("mm_placeholders") or {}).keys():
        raise Unanswerable(f"processing_kwargs.{min(media)} in {encoder.inputs.file} cannot be applied")
    return rendered


def _token_types(types: Sequence[int], io_processor: PoolingIOProcessor) -> list[int]:
    """One that the model's table lacks would stop the engine."""
    if not (known := getattr(io_processor.model_config.hf_text_config, "type_vocab_size", 0)):
        return []
    if max(types, default=0) >= known:
        raise Unanswerable(f"its tokenizer gives the token type {max(types)}, and the model has {known}")
    return list(types)


def _render_pair(original: Function, io_processor: Any, given: RenderParams, profile: Profile) -> object:
    """The processor keeps its tokenizer and serves several threads, so each request gets a copy of it."""
    own, stand_in = profile.pooling, copy.copy(io_processor)
    encoder, texts, longest = own.encoder, [given["data_1"], given["data_2"]], own.longest.get("", 0)
    stand_in.tokenizer = io_processor.renderer.tokenizer
    prompt, task = encoder.inputs.choose(notes_of(given["params"]).get(INPUT_TYPE)) if encoder else ("", "")
    is_text, has_template = all(isinstance(text, str) for text in texts), given["chat_template"] is not None
    if encoder and is_text and not has_template:
        for index, name in enumerate(("max_tokens_per_query", "max_tokens_per_doc")):
            if given[name] > 0:
                texts[index] = pooling_symbols.CUT_TEXT.get()(texts[index], stand_in.tokenizer, given[name])
        variables = (given["prompt_extras"] or {}).get("chat_template_kwargs") or {}
        if reserved := variables.keys() & {*NOT_VARIABLES, "chat_template"}:
            raise Unanswerable(f"chat_template_kwargs cannot set {min(reserved)}")
        tokens = _encode(encoder, texts, prompt, task, longest, given, variables)
        encoded = {"prompt_token_ids": tokens.ids, "token_type_ids": _token_types(tokens.types, io_processor)}
        stand_in.get_score_prompt = lambda **_: ("", encoded)
        return original(stand_in, given)

    if encoder:
        _check_plain(encoder, prompt, "a pair with media, or one for the server's own chat template")
    is_templated = (
        encoder.template if encoder else profile.templates and pooling_symbols.PAIR_TEMPLATE.of(stand_in)
    )
    if is_templated and not has_template:
        raise Unanswerable(
            "its chat template cannot be applied to this pair. Restart with it as --chat-template"
        )
    limits = given["tok_params"]
    if is_text and 0 < longest <= (limits.max_input_tokens or 0):
        asked = limits.truncate_prompt_tokens
        limits = replace(
            limits, truncate_prompt_tokens=min(asked, longest) if asked and asked > 0 else longest
        )
    usual = pooling_symbols.PAIR_PROMPT.of(copy.copy(stand_in))

    def with_known_types(**arguments: object) -> object:
        text, encoded = usual(**arguments)
        return text, encoded | {"token_type_ids": _token_types(encoded.get("token_type_ids", ()), stand_in)}

    if profile.tokens.tokenizer is not None:
        stand_in.get_score_prompt = with_known_types
    rendered = original(stand_in, {**given, "tok_params": limits})
    return _checked(rendered, encoder, longest) if encoder else rendered
