"""The plugin's LoRA kernels: by themselves against plain torch, and in an engine against PEFT."""

import os
import re

import numpy
import pytest

from tests.support import counting, in_engine, kernels, planting, trainers
from tests.support.adapters import train
from tests.support.compiling import compiled
from tests.support.kinds import assert_mixed_batch
from tests.support.machine import FOR_TRITON, FORK, GPU_DTYPE, TRITON
from tests.support.models import base_model
from tests.support.offline import EngineError, fresh_process, offline, planted, reference
from tests.support.oracle import HALF_TOLERANCE, PROMPT, assert_matches_base, assert_matches_peft
from tests.support.server import FORKED, serve

pytestmark = pytest.mark.releases(">=0.10.2")
EAGER = FOR_TRITON | {"enforce_eager": True}  # a GPU's replayed graph launches nothing that can be counted
SHORT = PROMPT[:6]
OFF = {"VLLM_LORA_COMPAT_DISABLE": "lora-kernels"}


@pytest.fixture(scope="module")
def process():
    with fresh_process() as process:
        yield process


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWN_KERNELS", 30))))
def test_drawn_layers_match_plain_torch_and_nan_stays_in_its_row(process, seed):
    (actual, plain, base, beside_nan), row, epsilon = process.run(kernels.compare, seed)
    tolerance = 4 * epsilon * max(1, abs(plain).max())
    assert abs(actual - plain).max() <= tolerance
    assert (actual == base)[plain == base].all()
    assert numpy.array_equal(numpy.delete(beside_nan, row, 0), numpy.delete(actual, row, 0))


def test_batch_invariance_gives_a_row_one_result_in_any_batch(process):
    assert process.run(kernels.results_in_batches, True) == 1
    assert process.run(kernels.results_in_batches, False) > 1


@pytest.mark.slow
@pytest.mark.releases(">=0.36")
def test_offsets_past_32_bits(process):
    error, effect = process.run(kernels.error_past_32_bits)
    assert error < 0.01 and effect > 1


@pytest.mark.skipif(bool(GPU_DTYPE), reason="a GPU has real streams, which the start-up check uses")
def test_in_a_capture_the_shrink_runs_on_a_second_stream_beside_the_bases_product(process):
    events, error = process.run(kernels.order_in_a_capture)
    assert error < 0.01
    assert events == [
        "Shrink.allocate on main",
        "second waits for main",
        "Shrink.launch on second",
        "the base's product",
        "main waits for second",
        "Expand.launch on main",
    ]


def test_the_host_prepares_the_metadata_that_vllm_would(process):
    differing, fields = process.run(kernels.metadata_differences, 0)
    assert not differing and fields >= 6


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def adapters(base):
    return [train(base, lora_alpha=16), train(base, r=16, lora_alpha=32, seed=1)]


def assert_exact(engine, base, adapters):
    assert_mixed_batch(engine, base, adapters, HALF_TOLERANCE, SHORT, prompt_logprobs=None)


def on_our_kernels(engine):
    return [int(count) for count in re.findall(r"LoRA kernels: the plugin's on (\d+)", engine.log())]


def launches(engine, adapter):
    """Of our expand, and of vLLM's kernels on linear layers, in one step."""
    counts = engine.run(counting.launches, SHORT, reference(adapter))
    return counts["expand_kernel"], engine.run(counting.engine_calls, SHORT, reference(adapter))[0]


def test_linear_layers_run_our_kernels_alone_and_a_step_without_adapters_runs_none(base, adapters):
    with offline(base, TRITON, **EAGER) as engine:
        assert_exact(engine, base, adapters)
        assert on_our_kernels(engine) == [8] and launches(engine, adapters[0]) == (8, 0)
        assert not engine.run(counting.launches, SHORT, None)
        assert engine.run(counting.sorts_on_the_device, SHORT, reference(adapters[1])) == 0


@pytest.mark.releases(">=0.11")
@pytest.mark.parametrize(
    "workers", [1, pytest.param(2, marks=[pytest.mark.two_workers, pytest.mark.releases(">=0.34")])]
)
def test_a_server_runs_them(base, adapters, workers):
    options = FOR_TRITON | {"tensor_parallel_size": workers}
    habit = planting.forbid_the_engines_kernels
    with serve(
        base, static=adapters, settings=TRITON | FORK, command=FORKED, habit=habit, **options
    ) as server:
        for adapter in adapters:
            assert_matches_peft(adapter, server.complete(adapter, SHORT, max_tokens=2), HALF_TOLERANCE)
        assert_matches_base(base, server.complete(None, SHORT, max_tokens=2), HALF_TOLERANCE)
        assert set(on_our_kernels(server)) == {8}


def test_a_planted_fault_is_caught_and_those_layers_get_vllms_kernels(base, adapters):
    with planted(planting.drop_the_last_slice, base, TRITON, **EAGER) as engine:
        assert_exact(engine, base, adapters)
        assert on_our_kernels(engine) == [4] and launches(engine, adapters[0]) == (4, 4)
        assert re.search(
            r"failed their check, so model\.layers\.\[0-1\]\.self_attn\.qkv_proj get", engine.log()
        )
        assert "vLLM's on 4, because they failed the check" in engine.log()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (OFF, {}, None),
        # An older Triton takes over five minutes to interpret vLLM's kernels at this rank.
        pytest.param(
            {},
            {"max_lora_rank": 128},
            "vLLM's on 8, because their rank is above 64",
            marks=pytest.mark.releases(">=0.34"),
        ),
    ],
    ids=["switched off", "high rank"],
)
def test_vllms_kernels_stay(base, adapters, settings, options, reason):
    with offline(base, TRITON | settings, **EAGER | options) as engine:
        assert_exact(engine, base, adapters)
        assert launches(engine, adapters[0]) == (0, 8)
        assert reason in engine.log() if reason else not on_our_kernels(engine)


@pytest.mark.slow
@pytest.mark.releases(">=0.34")
@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("qwen2", {}, {"model_impl": "transformers"}),
        ("qwen2", {"VLLM_BATCH_INVARIANT": "1"}, {}),
        ("qwen2", {}, {"dtype": "bfloat16"}),
        pytest.param("qwen2_moe", {}, {}, marks=pytest.mark.releases(">=0.35")),
    ],
    ids=["transformers", "batch-invariant", "bfloat16", "routers"],
)
def test_other_deployments(name, settings, options):
    base = base_model(name)
    targets = r".*\.(\w_proj|shared_expert\.\w+_proj|shared_expert_gate)" if "moe" in name else "all-linear"
    adapter = train(base, target_modules=targets, lora_alpha=32)
    tolerance = 0.15 if options.get("dtype") else HALF_TOLERANCE
    with planted(planting.allow_batch_invariance, base, TRITON | settings, **EAGER | options) as engine:
        assert_mixed_batch(engine, base, [adapter], tolerance, SHORT, prompt_logprobs=None)
        assert launches(engine, adapter) == (*on_our_kernels(engine), 0)
        assert engine.run(counting.batch_invariance) == {bool(settings)}


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize("way", ["compiled", "replayed"])
def test_compiled_and_replayed(way, tmp_path):
    base = base_model("qwen3_shallow")
    adapters = [train(base, lora_alpha=16), train(base, lora_alpha=16, seed=1)]
    static = adapters if way == "compiled" else None
    with compiled(base, {}, tmp_path, planting.forbid_the_engines_kernels, static) as engine:
        for batch in (adapters, adapters[::-1], adapters[:1]):
            assert_exact(engine, base, batch)
        assert not engine.run(counting.launches, SHORT, None)
        assert way == "compiled" or engine.run(in_engine.replays)
        assert re.search(rf"Self-check: (\d+) of \d+ .*{way}", engine.log())[1] != "0"
        assert "refused" not in engine.log()


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_a_warm_compile_cache_does_not_bring_back_kernels_that_now_fail(tmp_path):
    base, keys = base_model("qwen3_shallow"), []
    adapter = train(base, lora_alpha=16)
    for habit in (None, planting.drop_the_last_slice):
        with compiled(base, {}, tmp_path, habit, [adapter]) as engine:
            assert_exact(engine, base, [adapter])
            keys.append(engine.run(in_engine.cache_key)["kernels"])
    assert keys[0] != keys[1]


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_kernels_that_the_compiler_leaves_out_are_refused_with_a_remedy_that_works(tmp_path):
    base = base_model("qwen3_shallow")
    adapter, habit = train(base, lora_alpha=16), planting.lose_our_kernels_when_compiled
    with compiled(base, {}, tmp_path, habit) as engine:
        with pytest.raises(EngineError, match=r"kernel for it has no effect.*DISABLE=lora-kernels"):
            engine.complete([adapter])
    with compiled(base, OFF, tmp_path, habit) as engine:
        assert_exact(engine, base, [adapter])


def test_a_trainers_factors_that_are_not_finite_never_reach_a_slot(base, adapters):
    """These factors are finite in float32, and overflow in float16 and in bfloat16."""
    diverged = adapters[0].with_tensors(
        lambda tensors: [t.fill_(3.4e38) for k, t in tensors.items() if "lora_B" in k]
    )
    with planted(trainers.replace_the_loader, base, TRITON, **EAGER) as engine:
        with pytest.raises(EngineError, match="not-finite"):
            engine.run(trainers.hand_to_the_worker, 7, diverged.path)
        request = engine.run(trainers.hand_to_the_worker, 8, adapters[1].path)
        assert_matches_peft(adapters[1], *engine.complete([request], [SHORT]), HALF_TOLERANCE)
