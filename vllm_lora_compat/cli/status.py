"""`status`: what a running server serves under each adapter's name."""

from vllm_lora_compat.cli.client import Client
from vllm_lora_compat.cli.report import PROBLEM, Report, Stop, Table, as_size
from vllm_lora_compat.engine.compat.releases import FIRST_WITH_STATUS

_HEADINGS = ("Adapter", "Version", "State", "Method", "Rank", "Memory", "Applies", "Brings its own")


def run(url: str) -> Report:
    cards = {name: card for name, card in Client(url).models().items() if card.get("parent")}
    if not all(isinstance(card.get("lora_compat"), dict) for card in cards.values()):
        raise Stop(
            f"this server gives no status. It needs the plugin, on vLLM {FIRST_WITH_STATUS} or later.",
            PROBLEM,
        )
    adapters = [{"name": name, **card["lora_compat"]} for name, card in cards.items()]
    rows, warnings = [], []
    for each in adapters:
        rows.append(
            (
                *(each["name"], str(each.get("version", ""))[:12], each.get("state")),
                *(each.get("method") or "", each.get("rank") or "", as_size(each.get("bytes") or 0)),
                *(each.get("applied") or "", ", ".join(each.get("brings") or ())),
            )
        )
        if base := each.get("other_base"):
            warnings.append(f"{each['name']} was trained on {base}, which may not be the served model.")
        if each.get("is_partial"):
            warnings.append(
                f"Only a part of {each['name']} is served. The server's log says what is left out."
            )
    return Report(
        {"adapters": adapters}, [Table(rows, _HEADINGS) if rows else "No adapter is loaded.", *warnings]
    )
