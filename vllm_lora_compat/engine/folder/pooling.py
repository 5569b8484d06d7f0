"""What the current profile does to a pooling request, and to the engine's output for it."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from vllm_lora_compat.adapter.extras import sentences
from vllm_lora_compat.engine.compat import pooling_symbols, symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.folder import rendering
from vllm_lora_compat.engine.folder.profile import Profile, current, using
from vllm_lora_compat.engine.folder.profiles import profiles_of
from vllm_lora_compat.engine.patching.journal import Journal
from vllm_lora_compat.engine.patching.patch import Target
from vllm_lora_compat.engine.shared.process import this_process

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCoreRequest, PoolingMetadata

# In a pooling request's `extra_kwargs`, which reach the worker.
_MODES, _SKIPPED, _IS_RAW = "lora_compat_modes", "lora_compat_skipped", "lora_compat_is_raw"


def with_defaults(params: Any, profile: Profile) -> Any:
    """Before the engine fills in the base model's."""
    if profile.pooling.sentences is None or getattr(params, "use_activation", True) is not None:
        return params
    params = params.clone()
    params.use_activation = profile.pooling.sentences.normalises
    return params


def complete(request: EngineCoreRequest, profile: Profile) -> None:
    """Once the engine has copied the parameters."""
    if (pooling := request.pooling_params) is None:
        return
    if pooling.task == "embed" and profile.pooling.sentences:
        pooling.extra_kwargs = {**(pooling.extra_kwargs or {}), _MODES: list(profile.pooling.sentences.modes)}
    elif pooling.task == "classify" and profile.pooling.activation is not None and pooling.use_activation:
        pooling.use_activation, pooling.extra_kwargs = False, {**(pooling.extra_kwargs or {}), _IS_RAW: True}


def finish_outputs(state: Any, request: EngineCoreRequest, profile: Profile) -> None:
    """`state` is the front end's record of a new request."""
    params = request.pooling_params
    if params and {_MODES, _IS_RAW} & (params.extra_kwargs or {}).keys():
        wrap = type(state)._new_pooling_output  # unbound, or the state would keep itself alive
        state._new_pooling_output = lambda output: wrap(None, _finished(output, params, profile))


def _finished(output: Tensor, params: Any, profile: Profile) -> Tensor:
    if not output.numel():  # the engine's stand-in for a request that was aborted
        return output
    output = output.float()
    if (own := profile.pooling.sentences) is None or _MODES not in params.extra_kwargs:
        return output if profile.pooling.activation is None else profile.pooling.activation(output)
    for layer in own.layers:
        output = layer(output)
    # vLLM normalises what a request's `dimensions` leave, and sentence-transformers cuts after normalising.
    output = output[: params.dimensions]
    output = sentences.normalise(output) if params.use_activation else output
    return output[: own.width or None]


def render_for_pooling(original: Function) -> Function:
    def render(io_processor: Any, render_params: Any, *args: object, **kwargs: object) -> object:
        if not (profiles := profiles_of(io_processor)):
            return original(io_processor, render_params, *args, **kwargs)
        profile = profiles.find(render_params["lora_requests"])
        with using(profile):
            if profile.pooling.sentences:
                render_params = _as_sentences(render_params, profile, io_processor.renderer.tokenizer)
            return original(io_processor, render_params, *args, **kwargs)

    return render


def _as_sentences(given: Any, profile: Profile, tokenizer: Any) -> Any:
    assert profile.pooling.sentences is not None
    params, limits = with_defaults(given["params"], profile), given["tok_params"]
    changed = {**given, "params": params}
    if not isinstance(prompt := given.get("prompts"), dict) or "prompt" not in prompt:
        return changed  # tokens and chats are taken as they are
    changed["prompts"] = {**prompt, "prompt": profile.pooling.prompt + prompt["prompt"]}
    longest = profile.pooling.sentences.longest
    if limits.truncate_prompt_tokens is None and 0 < longest <= (limits.max_input_tokens or 0):
        changed["tok_params"] = replace(limits, truncate_prompt_tokens=longest)
    if profile.pooling.prompt and not profile.pooling.sentences.pools_prompt:
        ids = tokenizer.encode(profile.pooling.prompt)
        params = changed["params"] = params.clone()
        skipped = len(ids) - sum(last in tokenizer.all_special_ids for last in ids[-1:])
        params.extra_kwargs = {**(params.extra_kwargs or {}), _SKIPPED: skipped}
    return changed


def build_classification(original: Function) -> Function:
    def build(handler: object, context: object) -> object:
        response = original(handler, context)
        if not (labels := current.get().pooling.labels):
            return response
        body = json.loads(response.body)
        for item in body["data"]:
            item["label"] = labels.get(max(range(len(item["probs"])), key=item["probs"].__getitem__))
        return type(response)(content=body)

    return build


class _OwnPooling(nn.Module):
    """In a worker. The front end does the rest, so no layer needs room on the device."""

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> object:
        outputs = super().forward(hidden_states, pooling_metadata)
        marks = [params.extra_kwargs or {} for params in pooling_metadata.pooling_params]
        if not any(_MODES in each for each in marks):
            return outputs
        lengths = pooling_symbols.STEP_LENGTHS.of(pooling_metadata.get_pooling_cursor()).tolist()
        texts = hidden_states[: sum(lengths)].split(lengths)
        return [
            sentences.pool(tokens, own[_MODES], own.get(_SKIPPED, 0)) if _MODES in own else output
            for tokens, own, output in zip(texts, marks, outputs, strict=True)
        ]


def load_lora_model(original: Function) -> Function:
    def load(runner: Any, *args: object, **kwargs: object) -> object:
        model = original(runner, *args, **kwargs)
        if runner.model_config.runner_type == "pooling" and isinstance(model.pooler, nn.Module):
            runner.lora_compat_journal = journal = Journal()
            journal.of("adapter-folder").mix_in(model.pooler, _OwnPooling)
            this_process.worker_journals.add(journal)
        return model

    return load


TARGETS = (
    Target(pooling_symbols.CHECK_POOLING_MODEL, rendering.check_model, ("request",)),
    Target(pooling_symbols.RENDER_FOR_POOLING, render_for_pooling, ("render_params",)),
    Target(pooling_symbols.BUILD_CLASSIFICATION, build_classification),
    Target(symbols.LOAD_LORA_MODEL, load_lora_model),
)
