"""What the current profile does to a request's parameters, and to the engine's output for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.frontend.folder import pooling
from vllm_lora_compat.engine.frontend.folder.profile import STRUCTURED, Profile, current
from vllm_lora_compat.engine.frontend.folder.refusals import rejection

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCoreRequest

_MOST_STOPS = 128  # the engine's core raises on more


def with_defaults(params: Any, profile: Profile) -> Any:
    """Before the engine fills in the base model's."""
    return pooling.with_defaults(params, profile)


def complete(request: EngineCoreRequest, profile: Profile) -> None:
    """Once the engine has copied the parameters."""
    sampling = request.sampling_params
    # The engine's core matches both against the served tokenizer.
    if sampling and (
        sampling.structured_outputs or getattr(sampling, "thinking_token_budget", None) is not None
    ):
        profile.require(STRUCTURED)
    if sampling and profile.end_ids:
        sampling.update_from_generation_config({"eos_token_id": profile.end_ids}, sampling.eos_token_id)
        stops = sampling.all_stop_token_ids if sampling.min_tokens else sampling.stop_token_ids
        if len(stops or ()) > _MOST_STOPS:
            raise rejection(f"A request takes at most {_MOST_STOPS} stop tokens, with the adapter's own.")
    banned = (token for word in (sampling and sampling.bad_words_token_ids) or () for token in word)
    if profile.vocabulary and max(banned, default=0) >= profile.vocabulary:
        raise rejection("bad_words holds a token of the adapter's tokenizer that its tables lack.")
    pooling.complete(request, profile)


def new_request_state(original: Function) -> Function:
    def create(cls: type, **kwargs: Any) -> object:
        profile = current.get()
        if profile.tokens.tokenizer is not None:
            kwargs["tokenizer"] = profile.tokens.tokenizer
        state = original(cls, **kwargs)
        pooling.finish_outputs(state, kwargs["request"], profile)
        return state

    return create
