"""The tables that every format shows, as rows of plain text."""

from __future__ import annotations

from .._ci.fleet import card_for
from .._core.decision import Verdict
from .._core.result import SIMULATED, VIRTUAL
from .._core.units import format_size
from .run import Case, Run


def needs_details(case: Case) -> bool:
    """Whether there is more to say than that it fits."""
    tight = any(a["tight"] and a["strategy"] == "requested" for a in case["attempts"])
    return bool(case["verdict"] != Verdict.FITS or tight or case["warnings"] or case["nonfinite"])


def matrix_rows(run: Run, *, needs: bool) -> list[list[str]]:
    """Tests against targets. A plan for several cards adds the smallest that will do."""
    targets, fleet = run.targets(), len(run.cards) > 1
    rows = [["case", *targets, *(["smallest"] if fleet else [])]]
    for test, cases in run.by_test().items():
        cells = [_cell(cases[target], needs) if target in cases else "-" for target in targets]
        smallest = [card_for(list(cases.values()), run.cards) or "none"] if fleet else []
        outcome = next(iter(cases.values()))["outcome"]
        if outcome in ("failed", "error") and needs:
            cells = [f"{cell}; the test FAILED" for cell in cells]
        rows.append([test, *cells, *smallest])
    return rows


def _cell(case: Case, needs: bool) -> str:
    if not needs or case["required_bytes"] is None:
        return str(case["verdict"])
    return f"{case['verdict']}, {need_of(case)} ({source_in(case)})"


def attempt_rows(case: Case) -> list[list[str]]:
    sources = {source_in(attempt) for attempt in case["attempts"]} - {""}
    uniform = len(sources) <= 1
    title = next(iter(sources), "need") if uniform else "need"
    rows = [["precision", "length", "batch", "LoRA", "checkpoint", "result", title, "strategy"]]
    for attempt in case["attempts"]:
        workload, lora = attempt["workload"], attempt["workload"]["lora"]
        rank = lora.get("r", 8) if isinstance(lora, dict) else 8 if lora is True else lora
        accumulation = f"x{workload['grad_accum']}" if workload["grad_accum"] > 1 else ""
        need = need_of(attempt) + ("" if uniform else f" {source_in(attempt)}")
        rows.append(
            [
                workload["precision"] or "own",
                str(workload["seq_len"] or "-") if attempt["takes_tokens"] else "-",
                f"{workload['batch_size']}{accumulation}",
                f"r={rank}" if lora else "no",
                "yes" if workload["gradient_checkpointing"] else "no",
                "nan/inf"
                if attempt["nonfinite"]
                else "tight"
                if attempt["tight"]
                else attempt["result"],
                need,
                attempt["strategy"],
            ]
        )
    return rows


def source_in(record: Case) -> str:
    """Return where the need of a case or of an attempt comes from, if it has one."""
    virtual = record["engine"] == VIRTUAL and record["required_source"] == SIMULATED
    return "virtual GPU" if virtual else record["required_source"] or ""


def need_of(record: Case) -> str:
    if record["required_bytes"] is None:
        return "-"
    return (">" if record["required_is_lower_bound"] else "") + format_size(
        record["required_bytes"]
    )


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
