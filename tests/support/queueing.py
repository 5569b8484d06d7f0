"""Runs inside an engine's process: adds requests and takes steps one at a time."""

import threading

from tests.support import in_engine

read_in_step = []


def watch_files(waiting_bytes=None):
    from vllm_lora_compat.engine import reading
    from vllm_lora_compat.engine.core import eviction

    usual, state = reading.read_request, in_engine.model_runner().lora_manager._adapter_manager.lora_compat

    def read(request, *args):
        read_in_step.extend([request.lora_path] * state.store.is_in_step)
        return usual(request, *args)

    reading.read_request = read
    if waiting_bytes is not None:
        eviction.WAITING_BYTES = waiting_bytes


def files_read_in_steps():
    return read_in_step


def queue(name, prompt, adapter, length=1):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=length, logprobs=5, ignore_eos=True)
    request = in_engine.lora_request(adapter)
    prompt = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
    in_engine.llm.llm_engine.add_request(name, prompt, sampling, lora_request=request)


def abort(name):
    in_engine.llm.llm_engine.abort_request([name])


def step():
    """The tokens and logprobs of each request that ended. It has none if it failed."""
    ended = {
        result.request_id: result.outputs[0] for result in in_engine.llm.llm_engine.step() if result.finished
    }
    return {
        name: (
            list(answer.token_ids),
            [{t: e.logprob for t, e in row.items()} for row in answer.logprobs or []],
        )
        for name, answer in ended.items()
    }


def only_on_disk():
    entries = in_engine.model_runner().lora_manager._adapter_manager.lora_compat.store.entries
    in_engine.model_runner().lora_manager._adapter_manager.lora_compat.store.writer.submit(int).result()
    spills = {
        lora_id: entry.spill for lora_id, entry in entries.items() if entry.spill and not entry.in_memory
    }
    return {lora_id for lora_id, spill in spills.items() if not spill.has_failed}


def reload_while_paused(adapter):
    core = in_engine.llm.llm_engine.engine_core.engine_core
    core.pause_scheduler("keep", clear_cache=False)
    in_engine.reload(adapter)
    core.resume_scheduler()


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
    assert scheduling.admit(engine, request, key=reading.load_key(request)).is_pending and reached.wait(60)
    meanwhile()
    opened.set()


def last_salt():
    from tests.support.salted_store import SaltedStore

    return SaltedStore.salt


def pin(lora_id):
    return in_engine.llm.llm_engine.pin_lora(lora_id)
