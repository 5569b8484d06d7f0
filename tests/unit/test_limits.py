"""Files that ask for too much are refused, in a process that has little memory and time to spare."""

import io
import json
import multiprocessing
import resource
import zipfile

import psutil
import pytest
import torch
from safetensors.torch import save

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.adapter.saved import read_folder
from vllm_lora_compat.mappers.trainer_prefixes import clean_key
from vllm_lora_compat.refusal import AdapterRefused, Findings

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MODULE = "model.language_model.layers.11.self_attn.q_proj"
FACTORS = {f"{MODULE}.lora_A.weight": torch.ones(2, 3), f"{MODULE}.lora_B.weight": torch.ones(5, 2)}
SPARE_BYTES, CPU_SECONDS = 512 << 20, 5


def config(**fields):
    return {CONFIG: json.dumps({"r": 2, "lora_alpha": 4} | fields).encode()}


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return {WEIGHTS: None, PICKLE: buffer.getvalue()}


def compressed_zeros():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(64 << 20))
    return {WEIGHTS: None, PICKLE: buffer.getvalue()}


def many_tensors():
    entry = '"{}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'
    index = ("{" + ",".join(map(entry.format, range(limits.TENSORS + 1))) + "}").encode()
    return {WEIGHTS: len(index).to_bytes(8, "little") + index}


CASES = {
    "size of adapter_config.json": lambda: {CONFIG: (b"{", 200 << 20)},
    "number of values": lambda: config(notes=[[]] * 2_000_000),
    "depth": lambda: config(notes=json.loads("[" * 100 + "]" * 100)),
    "takes too long": lambda: config(rank_pattern={r"(.|\w|\w\w)*(.|\w)*\d{9}": 2}),
    "number of expressions": lambda: config(rank_pattern={f"{n}+": 2 for n in range(5000)}),
    "number of repeats": lambda: config(rank_pattern={"((a{9999}){9999}){9999}": 2}),
    "length of a key of alpha_pattern": lambda: config(alpha_pattern={"a" * 5000: 2}),
    "length of modules_to_save": lambda: config(modules_to_save=["a"] * 50_000),
    "size of the index": lambda: {WEIGHTS: ((90 << 20).to_bytes(8, "little"), 91 << 20)},
    "number of tensors": many_tensors,
    "length of a tensor's key": lambda: {WEIGHTS: save({"a." * 5000 + "weight": torch.ones(1)})},
    "safetensors would take 1.02e": lambda: {WEIGHTS: (bytes(8), 1 << 40)},
    "bin would take 4.1e": lambda: pickled({"q.lora_A.weight": torch.ones(1).expand(2**20, 2**20)}),
    "bin would take 0.0625": compressed_zeros,
}


def read_under_caps(folder, results):
    room = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    torch.set_num_threads(1)
    try:
        read_folder(folder, clean_key, Findings())
    except AdapterRefused as refusal:
        results.put(str(refusal))


@pytest.mark.parametrize("cause", CASES)
def test_is_refused_within_the_caps(tmp_path, monkeypatch, cause):
    monkeypatch.setenv("VLLM_LORA_COMPAT_HOST_GIB", "0.05")
    for name, content in (config() | {WEIGHTS: save(FACTORS)} | CASES[cause]()).items():
        if content is not None:
            start, size = content if isinstance(content, tuple) else (content, len(content))
            with (tmp_path / name).open("wb") as file:
                file.write(start)
                file.truncate(size)  # sparse, so it takes no disk
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    (process := context.Process(target=read_under_caps, args=(tmp_path, results))).start()
    process.join()
    assert process.exitcode == 0 and not results.empty()
    assert "lora-compat:too-large" in (message := results.get()) and cause in message


def test_a_rank_for_each_module_of_a_large_mixture_of_experts_is_within_the_limits():
    names = [f"model.layers.{n // 768}.mlp.experts.{n // 3 % 256}.w{n % 3}" for n in range(61 * 768)]
    ranks = {name: number % 64 + 1 for number, name in enumerate(names)}
    parsed = parse_config({"r": 2, "lora_alpha": 4, "rank_pattern": ranks}, Findings())
    assert {name: parsed.rank_of(name) for name in names} == ranks
