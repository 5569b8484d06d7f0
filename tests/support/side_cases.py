"""Adapters whose verdict is reached after planning, as a worker loads them."""

import torch
from safetensors.torch import save

from tests.support.adapters import LINEAR, NORMS, TABLES, train


def new_embeddings_cases(base):
    def with_rows(adapter, rows=4, keys=("input_embeddings", "output_embeddings")):
        tensors = {key: torch.full((rows, 128), 0.1) for key in keys}
        return adapter.with_file("new_embeddings.safetensors", save(tensors))

    with_copies = train(base, target_modules=[*LINEAR, *TABLES])
    both = with_copies.without("base_layer")
    return {
        "both tables": with_rows(both),
        "embedding": with_rows(both.without("lm_head")),
        "compiled": with_rows(both.renamed(r"^base_model\.model\.", r"\g<0>_orig_mod.")),
        "no tables": with_rows(both.without("lm_head|embed_tokens")),
        "bare backbone": with_rows(both.renamed(r"model\.model\.embed", "model.embed")),
        "saved copies": with_rows(with_copies),
        "no output rows": with_rows(both, keys=("input_embeddings",)),
        "too many rows": with_rows(both, rows=257),
        "empty file": with_rows(both, keys=()),
        "damaged file": both.with_file("new_embeddings.safetensors", b"damaged" * 1000),
    }


def overflowing_cases(base):
    """Each with one large value, and whether that is too much for a float16 server."""

    def with_value(adapter, part, value):
        def change(tensors):
            next(tensor for key, tensor in tensors.items() if part in key).view(-1)[0] = value

        return adapter.with_tensors(change)

    plain = train(base)
    return {
        "factor": (with_value(plain, "lora_A", 1e5), True),
        "factor once scaled": (with_value(plain, "lora_B", 4e4), True),
        "factor that fits": (with_value(plain, "lora_A", 4e4), False),
        "norm": (with_value(train(base, modules_to_save=NORMS), "norm", 1e5), True),
        "rows": (with_value(train(base, modules_to_save=["lm_head"]), "lm_head", 1e5), True),
        "bias": (with_value(train(base, bias="lora_only"), ".bias", 1e5), True),
    }
