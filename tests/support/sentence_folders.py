"""Adapters that sentence-transformers itself saves and loads, and edits of their files."""

import dataclasses
import functools
import json

import peft
import tokenizers
import torch
import transformers

from tests.support.adapters import Adapter
from tests.support.models import Base, base_model, scratch

SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
SHORT, LONG = "A Short one.", "And ANOTHER, which is rather longer than the first of the two, by far."
TEXTS = [SHORT, LONG]
PROMPTS = {"query": "find: ", "document": "passage: ", "title": "Title: "}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if task %}({{ task }}){% endif %}{% if add_generation_prompt %}<reply>{% endif %}"
)
WIDTH = 128


def word_pieces(letters="abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ,.:<>()0123456789\u03c3\u03c2"):
    """BERT's tokenizer, with its special tokens and token types, and a piece for each letter."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    return transformers.BertTokenizerFast(
        tokenizer_object=core, vocab=vocabulary, do_lower_case=False, **special
    )


@functools.cache
def encoder(is_reranker=False):
    name = "bert_classifier" if is_reranker else "bert"
    base, path = base_model(name), scratch() / f"{name}-with-word-pieces"
    torch.manual_seed(0)
    base.load(**{"num_labels": 1, "ignore_mismatched_sizes": True} if is_reranker else {}).save_pretrained(
        path
    )
    word_pieces().save_pretrained(path)
    return Base(path, base.model_class)


def saved(model, base, name):
    model.add_adapter(
        peft.LoraConfig(target_modules=["query", "value"], lora_alpha=32, init_lora_weights=False)
    )
    model.save(str(path := scratch() / name), create_model_card=False)
    return Adapter(base, path, 0, path).copy()


@functools.cache
def embedder():
    """Mean pooling, a Dense layer and Normalize."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    base = encoder()
    torch.manual_seed(0)
    modules = [Transformer(str(base.path)), Pooling(WIDTH, "mean"), Dense(WIDTH, 24), Normalize()]
    return saved(SentenceTransformer(modules=modules), base, "embedder")


@functools.cache
def reranker():
    from sentence_transformers import CrossEncoder

    base = encoder(is_reranker=True)
    torch.manual_seed(0)
    return saved(CrossEncoder(str(base.path), activation_fn=torch.nn.Identity()), base, "reranker")


def edited(adapter, name, **fields):
    path = adapter.path / name
    copy = adapter.with_file(name, json.dumps(json.loads(path.read_bytes()) | fields).encode())
    return dataclasses.replace(copy, as_saved=copy.path)


def with_prompts(adapter, default=None):
    return edited(adapter, SETTINGS, prompts=PROMPTS, default_prompt_name=default)


def with_longest(adapter, longest):
    return edited(adapter, "tokenizer_config.json", model_max_length=longest)


def with_template(adapter, template=TEMPLATE, layout="flat", **variables):
    modalities = json.loads((adapter.path / TRANSFORMER).read_bytes())["modality_config"]
    modalities["message"] = modalities["text"] | {"format": layout}
    adapter = adapter.with_file("chat_template.jinja", template.encode())
    return edited(
        adapter, TRANSFORMER, modality_config=modalities, processing_kwargs={"chat_template": variables}
    )


def library(adapter):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    is_reranker = "Classification" in adapter.base.model_class
    return (CrossEncoder if is_reranker else SentenceTransformer)(str(adapter.path), device="cpu")
