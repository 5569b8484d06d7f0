"""Judges the text decoders that both vLLM and transformers know, and writes docs/models.md.

python -m tests.zoo.run [REGEX]    # with a REGEX, it only prints
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import transformers

from tests.support import in_engine, machine, oracle
from tests.support.adapters import train
from tests.support.offline import EngineError, fresh_process, offline, reference
from tests.zoo import shrinking

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- scripts/nox -s zoo writes the rest -->\n"
RECIPES = ("`all-linear`", "DoRA with both tables", "Saved norms and tables")
EXACT, FAULTS = "exact", ("wrong", "stops")
OPTIONS = {"max_model_len": 64, "max_num_batched_tokens": 64, "enable_prefix_caching": False}


class NotJudged(Exception):
    pass


def known_to_both():
    with fresh_process() as process:
        names = process.run(in_engine.text_decoders)
    return sorted((name for name in names if hasattr(transformers, name)), key=str.lower)


def adapters_for(base):
    model = base.load()
    names = {module: name for name, module in model.named_modules()}
    tables = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
    linear = [name for module, name in names.items() if re.search("Linear|Conv1D", type(module).__name__)]
    norms = [n for m, n in names.items() if "norm" in type(m).__name__.lower() and list(m.parameters())]
    return [
        train(base, target_modules="all-linear"),
        train(base, target_modules=[*linear, *tables], use_dora=True, seed=1),
        train(base, target_modules=linear[:1], modules_to_save=[*norms, *tables], seed=2),
    ]


def verdict(engine, adapter):
    try:
        engine.run(in_engine.add, reference(adapter))
    except EngineError as error:
        print(error, file=sys.stderr)
        return f"`{found[1]}`" if (found := re.search(r"lora-compat:([\w-]+)", str(error))) else "stops"
    try:
        plain, tuned = engine.complete([None, adapter])
        oracle.assert_matches_base(adapter.base, plain)
        oracle.assert_matches_peft(adapter, tuned)
    except (EngineError, TimeoutError):
        return "stops"
    except AssertionError:
        return "wrong"
    return EXACT


def runs_as_transformers(base, engine):
    """Closely enough that an adapter, which magnifies any gap, can still be held to the tolerance."""
    return oracle.error(oracle.untuned(base), *engine.complete([None]), base) < oracle.TOLERANCE / 5


def judge(architecture):
    try:
        if shrinking.has_experts(architecture):
            raise NotJudged("It has experts, whose LoRA kernels need a GPU or Triton's slow interpreter")
        base = shrinking.shrunk(architecture)
        adapters = adapters_for(base)
        oracle.logits(adapters[0].oracle)
    except NotJudged:
        raise
    except Exception as error:  # each config has checks of its own
        print(repr(error)[:200], file=sys.stderr)
        raise NotJudged("It could not be shrunk, or PEFT cannot make the three adapters") from None
    with contextlib.suppress(EngineError, TimeoutError, AssertionError):
        with offline(base, machine.reserve(*adapters), **OPTIONS) as engine:
            if runs_as_transformers(base, engine):
                return [verdict(engine, adapter) for adapter in adapters]
    # The base model fails. That is the plugin's fault only if stock vLLM does better.
    try:
        with offline(base, machine.STOCK, **OPTIONS) as engine:
            if runs_as_transformers(base, engine):
                return ["stops"] * len(adapters)
    except (EngineError, TimeoutError) as error:
        print(str(error)[:200], file=sys.stderr)
        raise NotJudged(
            "vLLM does not run the shrunk model with LoRA here, with or without the plugin"
        ) from None
    raise NotJudged("Stock vLLM and transformers differ by over 0.0002 on the shrunk model")


def page(judged, others):
    cells = [cell for verdicts in judged.values() for cell in verdicts]
    lines = [
        f"\nOn vLLM {machine.RELEASE} with transformers {transformers.__version__}, "
        f"{len(judged)} architectures were judged, "
        f"and {cells.count(EXACT)} of their {len(cells)} adapters are exact.\n",
        f"| Architecture | {' | '.join(RECIPES)} |",
        "|---" * (len(RECIPES) + 1) + "|",
        *(f"| {name} | {' | '.join(verdicts)} |" for name, verdicts in judged.items()),
        "\n## Not judged\n\n| Why | Architectures |\n|---|---|",
        *(f"| {why} | {', '.join(names)} |" for why, names in others.items()),
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def main(only=None):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    judged, others, engine_logs = {}, {}, io.StringIO()
    with contextlib.redirect_stdout(engine_logs):
        architectures = [name for name in known_to_both() if re.search(only or "", name)]
    for architecture in architectures:
        name = architecture.removesuffix("ForCausalLM")
        try:
            with contextlib.redirect_stdout(engine_logs):
                judged[name] = judge(architecture)
            print(f"{name}: {', '.join(judged[name])}", flush=True)
        except NotJudged as reason:
            others.setdefault(str(reason), []).append(name)
            print(f"{name}: {reason}", flush=True)
        oracle.untuned.cache_clear()
    if not only:
        PAGE.write_text(page(judged, others))
    return int(any(cell in FAULTS for verdicts in judged.values() for cell in verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
