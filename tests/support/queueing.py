"""Runs inside an engine's process: adds requests and takes steps one at a time."""

import threading

from tests.support import in_engine

read_in_step = []


def watch_files(waiting_bytes=None):
    from vllm_lora_compat.engine import reading
    from vllm_lora_compat.engine.worker.store import versions

    usual, state = reading.read_request, in_engine.model_runner().lora_manager._adapter_manager.lora_compat

    def read(request, findings):
        read_in_step.extend([request.lora_path] * state.shelf.is_in_step)
        return usual(request, findings)

    reading.read_request = read
    if waiting_bytes is not None:
        versions.MAX_WAITING_BYTES = waiting_bytes


def files_read_in_steps():
    return read_in_step


def queue(name, prompt, adapter):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    request = in_engine.lora_request(adapter)
    in_engine.llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling, lora_request=request)


def abort(name):
    in_engine.llm.llm_engine.abort_request([name])


def step():
    """The tokens and logprobs of each request that ended. It has none if it failed."""
    ended = {result.request_id: result.outputs[0] for result in in_engine.llm.llm_engine.step()}
    return {
        name: (
            list(answer.token_ids),
            [{t: e.logprob for t, e in row.items()} for row in answer.logprobs or []],
        )
        for name, answer in ended.items()
    }


def forget_prefixes():
    assert in_engine.llm.reset_prefix_cache()


def take_a_dummy_step():
    """As an idle data-parallel engine does, on the releases where that clears vLLM's cache."""
    runner = in_engine.model_runner()
    with runner.maybe_setup_dummy_loras(runner.lora_config):
        pass


def begin_loading(adapter, meanwhile):
    """In the background, as a server would. `meanwhile` runs after its first derivation."""
    from vllm_lora_compat.engine import reading
    from vllm_lora_compat.engine.core import scheduling
    from vllm_lora_compat.engine.worker.store import loads

    def derive(work):
        values = usual(work)
        if not reached.is_set():
            reached.set()
            opened.wait()
        return values

    usual, loads._alone, reached, opened = loads._alone, derive, threading.Event(), threading.Event()
    request, engine = in_engine.lora_request(adapter), in_engine.llm.llm_engine.engine_core.engine_core
    assert scheduling.admit(engine, request, reading.ticket_for(request)).is_pending and reached.wait(60)
    meanwhile()
    opened.set()
