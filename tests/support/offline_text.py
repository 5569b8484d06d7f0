"""Runs inside an engine's process: the offline calls that take text."""

from tests.support import in_engine


def beam_search(adapters):
    from vllm.sampling_params import BeamSearchParams

    requests = [in_engine.lora_request(each) for each in adapters]
    in_engine.llm.beam_search(
        [{"prompt": "Hi"}] * len(requests), BeamSearchParams(2, 2), lora_request=requests
    )


def about_image(prompt, image):
    from vllm import SamplingParams

    given = {"prompt": prompt, "multi_modal_data": {"image": image}}
    return in_engine.llm.generate(given, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt_token_ids


def chat(messages, adapter):
    from vllm import SamplingParams

    request = in_engine.lora_request(adapter)
    return in_engine.llm.chat(messages, SamplingParams(max_tokens=1), lora_request=request)[
        0
    ].prompt_token_ids
