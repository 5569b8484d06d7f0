"""Runs in an engine's process: aborts requests of an `AsyncLLM` while their adapters wait behind a gate."""

import asyncio
import inspect
from pathlib import Path
from types import SimpleNamespace

from tests.support import in_engine


def abort_during_loads(model, options, adapters, prompt, gate):
    in_engine._inspect_models_here()
    return asyncio.run(asyncio.wait_for(_abort(model, options, adapters, prompt, Path(gate)), 240))


async def _abort(model, options, adapters, prompt, gate):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, **options))

    async def ask(name, adapter, choices=1):
        sampling = SamplingParams(
            n=choices, temperature=choices - 1, max_tokens=3, logprobs=5, ignore_eos=True
        )
        request = in_engine.lora_request(adapter)
        outputs = engine.generate({"prompt_token_ids": prompt}, sampling, name, lora_request=request)
        return [output async for output in outputs][-1]

    def derivations():
        return len((gate / "notes").read_text().splitlines())

    async def abort_behind_the_gate(adapter, choices, aborted, abort=engine.abort):
        (gate / "notes").write_text("")
        (gate / "shut").touch()
        asked = {name: asyncio.ensure_future(ask(name, adapter, n)) for name, n in choices.items()}
        while not derivations():
            await asyncio.sleep(0.05)
        await abort(aborted)
        ended = [await asked.pop(name) for name in ([aborted] if isinstance(aborted, str) else aborted)]
        await ask("a base request, which lets the workers hear of it", None)
        (gate / "shut").unlink()
        return ended, [await each for each in asked.values()]

    async def abort_all(name):
        """As the route /abort_requests does without ids, on the releases that have it."""
        if "internal" not in inspect.signature(engine.abort).parameters:
            return await engine.abort(name)
        return await engine.abort(list(engine.output_processor.request_states), internal=True)

    async def pause(name):
        if not hasattr(engine, "pause_generation"):
            return await engine.abort(name)
        await engine.pause_generation()
        return await engine.resume_generation()

    abandoned, shared, *others = adapters
    first, _ = await abort_behind_the_gate(abandoned, {"single": 1, "forked": 2}, ["single", "forked"])
    await ask("a base request, during which the load would go on", None)
    abandoned_after = derivations()
    second, (survivor,) = await abort_behind_the_gate(shared, {"leaves": 1, "stays": 1}, "leaves")
    for adapter, abort in zip(others, (abort_all, pause), strict=True):
        second += (await abort_behind_the_gate(adapter, {abort.__name__: 1}, abort.__name__, abort))[0]
    answers = [survivor, await ask("single", abandoned)]
    return SimpleNamespace(
        ends=[[(c.finish_reason, len(c.token_ids)) for c in each.outputs] for each in first + second],
        prompts=[each.prompt_token_ids for each in first + second],
        abandoned_after=abandoned_after,
        answers=[in_engine.answer_of(each) for each in answers],
        unfinished=engine.output_processor.get_num_unfinished_requests(),
    )
