"""Adapters that need the base model's weights, wherever the engine found those."""

import shutil
from dataclasses import replace

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from tests.support import in_engine, kinds
from tests.support.adapters import TABLES, train
from tests.support.hub import hub
from tests.support.machine import reserve
from tests.support.models import base_model, retrained
from tests.support.offline import EngineError, offline
from tests.support.oracle import HALF_TOLERANCE, assert_matches_base, assert_matches_peft
from tests.support.quantise import quantised
from tests.support.server import RUN_TIME_LOADING, serve

pytestmark = [pytest.mark.releases(">=0.35"), pytest.mark.slow]
MISTRALS_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}


@pytest.mark.two_workers
def test_a_download_folder_is_read_at_the_commit_that_was_loaded(tmp_path):
    base = base_model("qwen2")
    adapter = train(base, init_lora_weights="pissa")  # which two workers cannot take from their shards
    options = {"download_dir": tmp_path / "downloads", "tensor_parallel_size": 2}
    with hub(tmp_path / "cache") as remote:
        remote.publish("org/base", base.path)
        settings = remote.settings | RUN_TIME_LOADING
        with serve(replace(base, path="org/base"), settings=settings, **options) as server:
            remote.publish("org/base", retrained(base, "moved-branch", lambda _key: True).path)
            snapshot_download("org/base", cache_dir=options["download_dir"], endpoint=settings["HF_ENDPOINT"])
            server.load(adapter)
            assert_matches_peft(adapter, server.complete(adapter))


def test_the_files_that_the_engine_chose_are_read_whatever_they_are_called(tmp_path):
    packed, restored = quantised(base_model("qwen2"), "gptq")
    adapter = train(restored, use_dora=True)
    packed = replace(packed, path=shutil.copytree(packed.path, tmp_path / "base"))
    (packed.path / "model.safetensors").rename(packed.path / "gptq_model-4bit-32g.safetensors")
    with offline(
        packed, reserve("dora"), dtype="float16", max_num_batched_tokens=64, max_model_len=64
    ) as engine:
        assert_matches_peft(
            adapter, *engine.complete([adapter], max_tokens=1, prompt_logprobs=1), HALF_TOLERANCE
        )


def in_mistrals_files(base, folder):
    shutil.copytree(base.path, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {}
    for key, tensor in load_file(base.path / "model.safetensors").items():
        if "q_proj" in key or "k_proj" in key:  # each head's two halves are interleaved
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in MISTRALS_NAMES.items():
            key = key.replace(ours, theirs)
        tensors[key] = tensor.contiguous()
    save_file(tensors, folder / "consolidated.safetensors")
    return replace(base, path=folder)


@pytest.mark.two_workers
def test_start_up_adapters_get_just_their_room_on_mistrals_own_files(tmp_path):
    base = base_model("mistral")
    adapters = list(kinds.train_all(base, ["embedding_lora", "dora", "head_alone"]).values())
    served = in_mistrals_files(base, tmp_path / "base")
    with serve(served, static=adapters, tensor_parallel_size=2, config_format="hf") as server:
        for adapter in adapters:
            assert_matches_peft(adapter, server.complete(adapter))
        assert_matches_base(base, server.complete(None))
        assert "replaced rows (1 output head)" in server.log()
        assert "replaced rows (1 embedding" not in server.log()


@pytest.mark.two_workers
def test_two_workers_with_no_checkpoint_work_from_their_shards():
    base = base_model("qwen2")
    newer = retrained(base, "sharded", lambda _key: True)
    names = ["embedding_lora", "dora", "dora_on_tables", "bias", "head_alone", "shrunk_embedding_lora"]
    adapters = [*kinds.train_all(newer, names).values(), train(newer, modules_to_save=TABLES, seed=9)]
    needs_whole = train(newer, init_lora_weights="pissa")
    settings = reserve("dora", "bias", "tables") | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with offline(base, settings, tensor_parallel_size=2, max_cpu_loras=8) as engine:
        engine.run(in_engine.reload_base, str(newer.path), "workers")
        kinds.assert_mixed_batch(engine, newer, adapters)
        applied = next(line for line in engine.log().splitlines() if f"'{adapters[0].name}' applies" in line)
        assert "replaced rows" not in applied  # PEFT saved the base's own tables beside the factors
        with pytest.raises(EngineError, match="base-unreadable"):
            engine.complete([needs_whole])
