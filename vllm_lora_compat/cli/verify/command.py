"""Questions the server and PEFT alike, and reports the verdict."""

import argparse
import contextlib
import dataclasses
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import transformers

from vllm_lora_compat.adapter.saved import Adapter, read_folder
from vllm_lora_compat.cli import folders
from vllm_lora_compat.cli.report import FINE, PROBLEM, Report, Stop, Table, counted, first_line
from vllm_lora_compat.cli.verify import judging, reference
from vllm_lora_compat.cli.verify.client import Client, ServerError
from vllm_lora_compat.cli.verify.local import local_server
from vllm_lora_compat.cli.verify.tasks import PROMPTS, TASKS, Classification, Task
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.mappers.trainer_prefixes import clean_key
from vllm_lora_compat.refusal import Findings

_MEANINGS = {
    judging.MATCHES: "the server applies the adapter as PEFT does.",
    judging.IGNORED: "the server answers as the base model does.",
    judging.DIFFERS: "the server answers as neither PEFT nor the base model: it may apply only a part.",
    judging.CANNOT_TELL: "the adapter's effect is not clearly above the server's own error. "
    "Check --base, or give prompts like the training data with --prompt.",
}


def run(options: argparse.Namespace, serve_arguments: Sequence[str]) -> Report:
    folder = folders.adapter_folder(options.adapter)
    findings = Findings()
    adapter, base = read_folder(folder, clean_key, findings), folders.base_of(folder, options.base)
    loading = {"trust_remote_code": options.trust_remote_code}
    try:
        has_vision = hasattr(transformers.AutoConfig.from_pretrained(base, **loading), "vision_config")
    except Exception as error:  # transformers' errors have no common class
        raise Stop(
            f"the base model {base} cannot be read: {first_line(error)} Give it with --base."
        ) from None
    kind, name = options.task or _usual_task(adapter, has_vision), options.model or "adapter"
    with contextlib.ExitStack() as running:
        if options.url:
            client = Client(options.url)
        else:
            pooling = ["--runner", "pooling", "--convert", kind] if kind in ("classify", "embed") else []
            trust = ["--trust-remote-code"] * options.trust_remote_code
            client = running.enter_context(
                local_server(base, name, folder, [*pooling, *trust, *serve_arguments])
            )
        base_name = client.base_name(name)
        if kind == "classify" and not options.task and _generates(client, base_name):
            kind = "digits"
        task = TASKS[kind](base, options.prompt or PROMPTS, loading, options.image)
        probes = task.probes()
        served = _ask_about_adapter(task, client, name, probes)
        served_base = _ask_about_base(task, client, base_name, probes)
    try:
        tuned, untuned = reference.answers(task, base, folder, adapter, served_base, loading, options.device)
    except Exception as error:  # nor have PEFT's
        raise Stop(f"PEFT cannot run this adapter on {base}: {first_line(error)}", PROBLEM) from None
    report = _report(judging.judge(served, served_base, tuned, untuned), kind, len(probes), untuned is None)
    report.data["repairs"] = findings.notes
    if findings.notes and report.status != FINE:
        repairs = "; ".join(findings.notes)
        report.blocks.append(f"PEFT may itself misread this adapter. The plugin has {repairs}; PEFT has not.")
    return report


def _ask_about_adapter(task: Task, client: Client, name: str, probes: list[Any]) -> judging.Answers:
    try:
        return [task.ask_server(client, name, p) for p in counted("Asking the server's adapter", probes)]
    except ServerError as error:
        if error.code == HTTPStatus.NOT_FOUND and name not in (models := client.models()):
            raise Stop(f"the server has no model named {name}. It has: {', '.join(models)}.") from None
        advice = "If it cannot load the adapter, its log or `vllm-lora-compat check` gives the cause."
        raise ServerError(f"{error} {advice}", error.code) from None


def _ask_about_base(task: Task, client: Client, name: str, probes: list[Any]) -> judging.Answers:
    try:
        return [task.ask_server(client, name, probe) for probe in counted("Asking its base model", probes)]
    except ServerError as error:
        # A head that the checkpoint lacks is uninitialised memory, and the server cannot send NaN.
        if isinstance(task, Classification) and error.code == HTTPStatus.BAD_REQUEST:
            return [[] for _ in probes]
        raise


def _usual_task(adapter: Adapter, has_vision: bool) -> str:
    if any(is_in_head(module.name) for module in adapter.modules):
        return "classify"
    if adapter.config.task == "FEATURE_EXTRACTION":
        return "embed"
    return "image" if has_vision else "text"


def _generates(client: Client, model: str) -> bool:
    try:
        client.next_token(model, [0])
    except ServerError:
        return False
    return True


def _report(found: judging.Judgement, kind: str, probes: int, is_assumed: bool) -> Report:
    def figure(value: float | None) -> str:
        return "not comparable" if value is None else f"{value:.2g}"

    bound = "at most " * (found.noise == judging.LEAST_NOISE)
    rows = [
        ("The adapter's effect in PEFT", figure(found.effect)),
        ("The server's error with the adapter", figure(found.error)),
        ("Its error on the base model", bound + f"{found.noise:.2g}" + " (assumed)" * is_assumed),
    ]
    title = f"{found.verdict}: {_MEANINGS[found.verdict]}"
    note = f"Root mean square differences over {probes} {kind} probes."
    data = dataclasses.asdict(found) | {"task": kind, "probes": probes}
    return Report(data, [title, Table(rows), note], FINE if found.verdict == judging.MATCHES else PROBLEM)
