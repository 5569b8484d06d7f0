"""Holds a request to what its adapter can answer."""

import functools
from collections.abc import Sequence
from typing import Any

from vllm_lora_compat.engine import package
from vllm_lora_compat.engine.admission import Verdict
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.refusal import AdapterRefused, Code

# Everything that could change which digit is chosen, or its logprob. Each release has some of these.
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logits_processors"),
    *("allowed_token_ids", "bad_words", "_bad_words_token_ids", "guided_decoding", "structured_outputs"),
    *("stop", "output_text_buffer_length", "thinking_token_budget", "trace_decode_token_ids"),
    *("use_beam_search", "length_penalty", "early_stopping"),
)


def check_prompt(token_ids: Sequence[int] | None, lora_config: Any, verdict: Verdict | None) -> None:
    """Rows that were added for one adapter are zeros for every other, and for the base model."""
    deployment = deployment_of(lora_config)
    limit = (verdict and verdict.vocabulary) or deployment.base_vocabulary
    if limit >= deployment.vocabulary:
        return
    if (token := next((t for t in token_ids or () if limit <= t < deployment.vocabulary), None)) is not None:
        error = package.find(".exceptions:VLLMValidationError") or ValueError
        raise error(
            f"[lora-compat:{Code.VOCABULARY.value}] The prompt holds token {token}, but the requested model "
            f"has only {limit} tokens. Send it to an adapter that has this token."
        )


def answer_with_digit(params: Any) -> None:
    """Makes these sampling parameters pick the most likely label, once."""
    greedy = type(params)(temperature=0, max_tokens=1)
    for name in _SAMPLING_FIELDS:
        if hasattr(greedy, name):
            setattr(params, name, getattr(greedy, name))
    if params.n > 1:  # the engine rejects greedy forks, so each is made greedy once it stands alone
        params.temperature = 1.0
    getattr(params, "__dict__", {}).pop("sampling_type", None)  # a cached property


def add_all_or_none(original: package.Function) -> package.Function:
    def add(llm: Any, *args: Any, **kwargs: Any) -> Any:
        first = llm.request_counter.counter
        try:
            return original(llm, *args, **kwargs)
        except ValueError:
            if (package.config_of(llm.llm_engine) or llm.llm_engine).lora_config:
                llm.llm_engine.abort_request([str(i) for i in range(first, llm.request_counter.counter)])
            raise

    return add


def as_client_error(refusal: AdapterRefused) -> AdapterRefused:
    """New releases answer 500 unless the error is of their own class."""
    return _client_error_class()(refusal.code, refusal.cause, refusal.remedy, refusal.adapter)


@functools.cache
def _client_error_class() -> type[AdapterRefused]:
    theirs = package.find(".exceptions:VLLMClientError")
    if theirs is None:
        return AdapterRefused
    namespace = {
        "__module__": AdapterRefused.__module__,
        "__reduce__": lambda self: (AdapterRefused, self.args),
    }
    return type(AdapterRefused.__name__, (AdapterRefused, theirs), namespace)
