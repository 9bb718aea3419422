"""Counting tokens with a model's own tokenizer and chat template."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import transformers

from ..._core.error_kinds import causes
from ..._core.errors import InvalidInput, Undecidable, one_line
from ..checkpoints.hub import explain_hub_error, is_path, require_hub_access
from .records import CALLS, REASONING, Conversation, texts_of

_NETWORK_PACKAGES = ("httpx", "httpcore", "requests", "urllib3")


class TokenCounter:
    """Count the tokens of a text or of ``(messages, tools)``: untruncated, with special tokens."""

    def __init__(self, tokenizer: object) -> None:
        self._tokenizer = load_tokenizer(tokenizer)
        self._has_template = bool(self._tokenizer.chat_template)
        name = self._tokenizer.name_or_path or type(self._tokenizer).__name__
        template = "with its" if self._has_template else "which has no"
        self.source = f"tokenizer of {name}, {template} chat template"

    def __call__(self, sample: str | Conversation, left_out: set[str]) -> int:
        if isinstance(sample, str):
            return self._length(sample, add_special_tokens=True)
        messages, tools = sample
        if not self._has_template or not messages:
            parts = [part for turn in messages for part in texts_of(turn)]
            return self("\n\n".join(str(part) for part in (tools, *parts) if part), left_out)
        try:
            text = self._rendered(messages, tools)
            for what, keys in (("reasoning", REASONING), ("tool calls", CALLS)):
                if any(turn.get(key) for turn in messages for key in keys):
                    without = [
                        {k: v for k, v in turn.items() if k not in keys} for turn in messages
                    ]
                    with contextlib.suppress(Exception):  # a template that needs them uses them
                        if self._rendered(without, tools) == text:
                            left_out.add(f"{what}, which the chat template drops,")
            if tools and self._rendered(messages, None) == text:
                left_out.add("tools, which the chat template drops,")
        except ImportError as error:
            raise Undecidable(f"the chat template cannot run: {one_line(error)}") from error
        except Exception as error:
            raise InvalidInput(
                f"the model's chat template refuses the record: {one_line(error)}"
            ) from error
        return self._length(text, add_special_tokens=False)  # the template writes them

    def _rendered(self, messages: Sequence[object], tools: list[object] | None) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))

    def _length(self, text: str, **options: bool) -> int:
        return len(self._tokenizer(text, truncation=False, verbose=False, **options)["input_ids"])


def load_tokenizer(source: object) -> transformers.PreTrainedTokenizerBase:
    """Return the tokenizer for a Hub id, a folder, a processor or a tokenizer.

    Remote code never runs. Raise ``Undecidable`` if the tokenizer cannot be loaded.
    """
    if isinstance(source, os.PathLike) or (isinstance(source, str) and is_path(source)):
        return _from_folder(Path(source).expanduser())
    if isinstance(source, str):
        return _from_hub(source)
    tokenizer = getattr(source, "tokenizer", source)  # a processor holds one
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        kind = type(source).__name__
        raise InvalidInput(f"tokenizer is a Hub id, a folder or a transformers tokenizer: {kind}")
    if _is_empty(tokenizer):
        raise Undecidable(f"the {type(tokenizer).__name__} has no vocabulary")
    return tokenizer


def _from_folder(path: Path) -> transformers.PreTrainedTokenizerBase:
    folder = path.parent if path.is_file() else path
    if not folder.is_dir():
        raise InvalidInput(f"tokenizer {str(path)!r} is not a Hub id or a folder")
    try:
        return _load(str(folder), local_files_only=True)
    except Exception as error:
        raise _unloadable(str(folder), error) from error


def _from_hub(name: str) -> transformers.PreTrainedTokenizerBase:
    with contextlib.suppress(Exception):  # the cache often holds the config alone
        return _load(name, local_files_only=True)
    try:
        # transformers hides an unreachable Hub behind whichever files are cached.
        require_hub_access(name)
    except Exception as error:
        if not type(error).__name__.endswith("EntryNotFoundError"):
            trouble = explain_hub_error(name, error)
            raise Undecidable(f"no tokenizer: {trouble}", transient=True) from error
    try:
        return _load(name, local_files_only=False)
    except Exception as error:
        modules = (base.__module__ for link in causes(error) for base in type(link).__mro__)
        if any(module.startswith(_NETWORK_PACKAGES) for module in modules):
            trouble = explain_hub_error(name, error)
            raise Undecidable(f"no tokenizer: {trouble}", transient=True) from error
        raise _unloadable(name, error) from error


def _load(name: str, *, local_files_only: bool) -> transformers.PreTrainedTokenizerBase:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, local_files_only=local_files_only, trust_remote_code=False
    )
    if _is_empty(tokenizer):
        raise FileNotFoundError("it has no vocabulary file")
    return tokenizer


def _is_empty(tokenizer: transformers.PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer has no real vocabulary.

    From a config alone, transformers builds one with special tokens and at most a word separator.
    """
    added = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    return len(tokenizer.get_vocab().keys() - added) <= 1


def _unloadable(name: str, error: Exception) -> Undecidable:
    if "trust_remote_code" in str(error):
        return Undecidable(f"the tokenizer of {name} needs remote code; load it and pass it in")
    return Undecidable(f"{name} has no tokenizer that can be loaded ({one_line(error, 150)})")
