"""Stock vLLM, vLLM with the plugin, and PEFT, on adapters that mergekit extracts from a real model."""

import contextlib
import io
import subprocess
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

import transformers

from tests.support import oracle
from tests.support.adapters import Adapter
from tests.support.machine import STOCK
from tests.support.models import Base, scratch
from tests.support.server import RUN_TIME_LOADING, RequestFailed, Server, serve

BASE, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRACTIONS = {"embed-lora": ["--embed-lora", "--skip-undecomposable"], "default": []}
QUESTION, NEW_TOKENS = "What is the capital of France?", 10
LOG = Path(".envs", "demo.log")


def extract(program: str, name: str, number: int) -> Adapter:
    path, options = scratch() / name, ["--max-rank", "16", *EXTRACTIONS[name]]
    print(f"Running mergekit-extract-lora {' '.join(options)} ...", flush=True)
    command = [program, "--model", TUNED, "--base-model", BASE, "--out-path", str(path), *options]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(result.stderr)
    return Adapter(Base(Path(BASE), "LlamaForCausalLM"), path, number, path)


@contextlib.contextmanager
def logged(serving: contextlib.AbstractContextManager[Server]) -> Iterator[Server]:
    """The tests' servers print the end of their log as they stop."""
    with contextlib.redirect_stdout(io.StringIO()), serving as server:
        try:
            yield server
        finally:
            with LOG.open("a") as log:
                log.write(server.log())


def ask(server: Server, adapter: Adapter, prompt: list[int], load: bool) -> oracle.Completion | str:
    try:
        if load:
            server.load(adapter)
        return server.complete(adapter, prompt, max_tokens=NEW_TOKENS)
    except RequestFailed as error:
        message = str(error).rpartition("failed: ")[2].rpartition('"message":"')[2]
        return f"refused: {textwrap.shorten(message, 62, placeholder=' ...')}"


def main(mergekit: str) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    adapters = [extract(mergekit, name, number) for number, name in enumerate(EXTRACTIONS, 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TUNED)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    prompt, base = list(chat["input_ids"]), adapters[0].base
    LOG.parent.mkdir(exist_ok=True)
    LOG.write_text("")
    print(f"Serving them on stock vLLM, with its log in {LOG} ...", flush=True)
    with logged(serve(base, settings=STOCK | RUN_TIME_LOADING)) as server:
        stock = [ask(server, adapter, prompt, load=True) for adapter in adapters]
    print("Serving them with the plugin ...", flush=True)
    with logged(serve(base, static=adapters)) as server:
        plugin = [ask(server, adapter, prompt, load=False) for adapter in adapters]

    print(f"\n{QUESTION}")
    matches = []
    for adapter, *answers in zip(adapters, stock, plugin, strict=True):
        print(f"\n{adapter.name + ' extraction':24}{'gap to PEFT':14}answer")
        gaps = []
        for label, answer in zip(("stock vLLM", "vLLM with the plugin"), answers, strict=True):
            is_refused = isinstance(answer, str)
            gaps.append(float("inf") if is_refused else oracle.error(adapter.oracle, answer, base))
            text = answer if is_refused else repr(tokenizer.decode(answer.tokens))
            print(f"  {label:22}{'' if is_refused else f'{gaps[-1]:.1e}':14}{text}")
        print(f"  {'PEFT':36}{tokenizer.decode(oracle.greedy(adapter.oracle, prompt, NEW_TOKENS))!r}")
        matches.append(gaps[-1] < oracle.TOLERANCE)
    print("\nThe gap is the largest difference in log-probability among the top five tokens of each step.")
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
