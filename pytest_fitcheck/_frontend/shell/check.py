"""The ``check`` command, which decides for one model on some cards."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import shutil
from collections.abc import Mapping
from typing import cast

from ..._control.checker import CheckerSettings, make_checker
from ..._control.decide.permissions import Permissions
from ..._control.engines import PROBES, require_virtual_gpu
from ..._core.decision import Decision, Verdict
from ..._core.errors import InvalidInput, unknown_name
from ..._core.records import DecisionRecord
from ..._core.workload import DEFAULTS, from_fields
from ..plugin.ini_cards import cards_in_ini_file
from ..report.terminal import single_case

_ONLY_IN_TESTS = ("model", "inputs", "step", "body", "exclusive")
_FLAGS = {f"--{name.replace('_', '-')}": name for name in DEFAULTS if name not in _ONLY_IN_TESTS}
_MAY_STAND_ALONE = ("lora", "compile", "heal")
_LISTS = ("lora_targets", "heal", "device")
_TEXT = ("dataset", "text_field", "precision", "compute_dtype")


def main(arguments: list[str]) -> int:
    """Print a decision for each card. Return 0 if all fit or are healed, and otherwise 1."""
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    try:
        for word in unknown:
            known = [*_FLAGS, "--target", "--probe", "--timeout", "--json"]
            raise unknown_name("option", word.partition("=")[0], known)
        fields = {"model": options.model} | {
            name: _value(name, vars(options)[name]) for name in _FLAGS.values() if name in options
        }
        if not options.timeout > 0:
            raise InvalidInput("--timeout must be a positive number of seconds")
        settings = CheckerSettings(
            probe=options.probe, cards=cards_in_ini_file(), timeout=options.timeout
        )
        decisions = _decide(fields, options.target, settings)
    except InvalidInput as error:
        parser.error(str(error))
    records = [cast("DecisionRecord", decision.describe()) for decision in decisions]
    if options.json:
        print(json.dumps(records, indent=2))
    else:
        width = shutil.get_terminal_size().columns
        print("\n\n".join("\n".join(single_case(record, fields, width)) for record in records))
    return int(any(each.verdict not in (Verdict.FITS, Verdict.HEALED) for each in decisions))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m pytest_fitcheck check",
        usage="%(prog)s MODEL [--target CARDS] [--json] [--FIELD VALUE]...",
        description="Tell whether a model fits some cards, and what it needs.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument(
        "--target",
        action="append",
        metavar="CARDS",
        help="such as t4,2xl4; the default is this machine",
    )
    parser.add_argument("--probe", choices=PROBES, default="auto", help="which engine answers")
    parser.add_argument(
        "--timeout", type=float, default=CheckerSettings.timeout, help="seconds for one dry run"
    )
    parser.add_argument("--json", action="store_true", help="print a list of decisions")
    group = parser.add_argument_group(
        "fields of @pytest.mark.fits", "as in --mode train --batch-size 8 --lora 16"
    )
    for flag, name in _FLAGS.items():
        if name in _MAY_STAND_ALONE or isinstance(DEFAULTS[name], bool):
            group.add_argument(
                flag, nargs="?", const="true", default=argparse.SUPPRESS, metavar="VALUE"
            )
        else:
            group.add_argument(flag, default=argparse.SUPPRESS, metavar="VALUE")
    return parser


def _value(field: str, text: str) -> object:
    """Return what a mark would hold for a flag's text: JSON where it is that, and else the text."""
    if field in _TEXT:
        return text
    if field == "image_size" and (sides := re.fullmatch(r"(\d+)[x,](\d+)", text)):
        return [int(side) for side in sides.groups()]
    with contextlib.suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text.split(",") if field in _LISTS and re.fullmatch(r"[\w.]+(,[\w.]+)+", text) else text


def _decide(
    fields: Mapping[str, object], cards: list[str] | None, settings: CheckerSettings
) -> list[Decision]:
    workload, checker = from_fields(fields), make_checker(settings)
    names = dict.fromkeys(name.strip() for each in cards or () for name in each.split(","))
    with contextlib.closing(checker.prober):
        machine = checker.machine
        targets = [machine.named_target(name) for name in names] or [machine.local_target()]
        if settings.probe == "virtual":
            require_virtual_gpu(targets)
        permissions = Permissions("safe" if workload.heal is None else workload.heal)
        return [checker.decide(workload, target, permissions) for target in targets]
