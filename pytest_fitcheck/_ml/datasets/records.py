"""Recognising a record's format, and turning it into what a model would read."""

from __future__ import annotations

import ast
import functools
import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypedDict, cast

from ..._core.errors import InvalidInput, unknown_name


class Message(TypedDict):
    """One turn of a conversation. Other keys, such as ``tool_calls``, are kept as they came."""

    role: str
    content: str


Conversation = tuple[list[Message], list[object] | None]  # the messages, and the tools on offer


class Tokens(NamedTuple):
    """The ids of a record that is tokenized already."""

    ids: tuple[int, ...]


Side = str | Conversation | Tokens  # a preference record has two, and others have one
Fields = dict[str, object]
Reader = Callable[[Fields], list[Side]]

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
_TEXTS = ("text", "content", "document", "sentence")
FIELDS = frozenset((*_TURNS, *_PROMPTS, *_ANSWERS, *_TEXTS, "chosen", "rejected", "input_ids"))
REASONING = ("reasoning_content", "reasoning", "thinking", "rationale", "cot", "complex_cot")
CALLS = ("tool_calls", "function_call")
MEDIA = "(media)"
"""The key under which a message lists the kinds of its parts that are not text."""
_MEDIA_NAME = re.compile(
    r"(?:input_)?(image|video|audio)(?:s|_urls?|_paths?|_files?)?|pixel_values"
)

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", re.IGNORECASE)


def field_name(name: str) -> str:
    """Return a field's name in the form used for matching: trimmed and in lower case."""
    return name.strip().lower()


def fields_of(record: object) -> Fields:
    """Return a record's values by lower-case name.

    A bare string is named ``text``, and a bare list of messages ``messages``. Raise
    ``InvalidInput`` for anything else that is not an object.
    """
    if isinstance(record, dict):
        names = _lower_case_names(tuple(record))
        return record if names is None else dict(zip(names, record.values(), strict=True))
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list) and all(map(is_turn, record)):
        return {"messages": record}
    raise InvalidInput(f"expected an object or a string, not {record!r:.40}")


def is_turn(value: object) -> bool:
    """Return whether ``value`` is one message, in the chat or the ShareGPT spelling."""
    names = {field_name(str(key)) for key in value} if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", *CALLS, *REASONING})


def recognise(first: Fields, text_field: str | None) -> tuple[str, Reader]:
    """Return the format of a file's first record, and the function that reads every record.

    Raise ``InvalidInput`` if it is unclear which field holds the text.
    """
    if text_field is not None:
        if field_name(text_field) not in first:
            raise unknown_name("text_field", text_field, first)
        return _one_field(first, field_name(text_field))
    if "input_ids" in first:
        return _one_field(first, "input_ids")
    if "chosen_input_ids" in first and "rejected_input_ids" in first:
        return "tokenized", _read_tokenized_preference
    if "chosen" in first and "rejected" in first:
        return "preference", _read_preference
    for name in _TURNS:
        if name in first and not _is_prose(first[name]):
            return _one_field(first, name)
    prompts, answers, texts = (
        [name for name in names if name in first] for names in (_PROMPTS, _ANSWERS, _TEXTS)
    )
    if prompts and len(answers) == 1 and (not texts or prompts[0] in ("instruction", "prompt")):
        turns = _turns(first[prompts[0]]) is not None
        read: Reader = functools.partial(_read_pair, prompts[0], answers[0])
        preferred = frozenset(_PROMPTS[: _PROMPTS.index(prompts[0])])
        return "chat" if turns else "alpaca", _refusing_fields(preferred, read)
    if len(texts) == 1 and not prompts and not answers:
        return _one_field(first, texts[0])
    rest = [k for k, v in first.items() if not (_is_number_or_flag(v) or _MEDIA_NAME.fullmatch(k))]
    # In a table without a header the names are sentences, and the first row would be lost.
    if len(rest) == 1 and rest[0].isidentifier() and len(str(first[rest[0]]).split()) > 1:
        record_format, read = _one_field(first, rest[0])
        return record_format, _refusing_fields(FIELDS - first.keys(), read)
    names = ", ".join(f"{name!r:.40}" for name in first) or "no fields"
    raise InvalidInput(
        f"cannot tell which field holds the text (found {names}); name it with text_field"
    )


def texts_of(message: Message) -> list[str]:
    """Return a message's reasoning, content and tool calls, as text."""
    if len(message) == 2:
        return [message["content"]]
    return [str(part) for name in (*REASONING, "content", *CALLS) if (part := message.get(name))]


def media_in(fields: Fields) -> list[str]:
    """Return the kinds of media that a record has in columns of their own."""
    return [
        kind
        for name, kind in _media_columns(tuple(fields))
        if fields[name] not in (None, "", [], "[]")
    ]


@functools.lru_cache(maxsize=16)
def _media_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(name, found[1] or "image") for name in names if (found := _MEDIA_NAME.fullmatch(name))]


@functools.lru_cache(maxsize=16)
def _lower_case_names(keys: tuple[object, ...]) -> tuple[str, ...] | None:
    """Return the keys in lower case, or None if they already are."""
    names = tuple(field_name(str(key)) for key in keys)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidInput(f"two fields are named {twice!r}, letter case aside; rename one")
    return None if names == keys else names


def _refusing_fields(names: frozenset[str], read: Reader) -> Reader:
    """Wrap ``read`` to refuse a record that has one of ``names``.

    The first record lacked those fields, so the chosen reader would leave them uncounted.
    """

    def checked(fields: Fields) -> list[Side]:
        if found := names.intersection(fields):
            raise InvalidInput(f"the record has {min(found)!r}, which the first record lacks")
        return read(fields)

    return checked


def _is_number_or_flag(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[-+\d.,]+|true|false", value, re.IGNORECASE))
    return isinstance(value, int | float)


def _is_prose(value: object) -> bool:
    if not isinstance(value, str) or _LIST_OF_OBJECTS.match(value):
        return False
    return any(map(str.isalpha, value))


def _one_field(first: Fields, name: str) -> tuple[str, Reader]:
    """Return the format and the reader for records whose text or messages are all in ``name``."""
    if name.endswith("input_ids") or (
        isinstance(ids := first[name], list) and {*map(type, ids)} == {int}
    ):
        return "tokenized", functools.partial(_read_tokenized, name)
    turns = _turns(first[name])
    if turns is None and (name not in _TURNS or _is_prose(first[name])):
        return "text", lambda fields: [_text(_required(fields, name), name)]

    def read(fields: Fields) -> list[Side]:
        value = _required(fields, name)
        if _is_prose(value):
            raise InvalidInput(f"{name!r} is not a list of messages")
        return [_conversation(fields, _messages(value, name, "user"))]

    # The first message's keys tell the two formats apart; without one, the field's name does.
    sharegpt = ("from" in fields_of(turns[0])) if turns else (name == "conversations")
    return "sharegpt" if sharegpt else "chat", read


def _read_pair(prompt: str, answer: str, fields: Fields) -> list[Side]:
    """Read a prompt and its answer as one conversation."""
    reply = _messages(_required(fields, answer), answer, "assistant")
    beside = {name: fields[name] for name in (*REASONING, *CALLS) if _is_given(fields.get(name))}
    if beside and reply:
        reply[-1] = cast(Message, beside | reply[-1])
    return [_conversation(fields, _prompt(fields, prompt) + reply)]


def _is_given(value: object) -> bool:
    return isinstance(value, str | list | dict) and bool(value)


def _read_tokenized(name: str, fields: Fields) -> list[Side]:
    """Read a row's ids, and its labels if those are longer, as a seq2seq model's may be."""
    ids, labels = _ids(fields, name), fields.get("labels")
    if isinstance(labels, list) and len(labels) > len(ids):
        return [Tokens(ids), Tokens(_ids(fields, "labels"))]
    return [Tokens(ids)]


def _read_tokenized_preference(fields: Fields) -> list[Side]:
    """Read the columns that TRL's ``DPOTrainer`` makes."""
    prompt = _ids(fields, "prompt_input_ids") if "prompt_input_ids" in fields else ()
    return [Tokens(prompt + _ids(fields, f"{side}_input_ids")) for side in ("chosen", "rejected")]


def _ids(fields: Fields, name: str) -> tuple[int, ...]:
    ids = _list(_required(fields, name), name)
    if len(ids) == 1 and isinstance(ids[0], list):  # a tokenizer's batch of one
        ids = ids[0]
    if not {*map(type, ids)} <= {int}:
        raise InvalidInput(f"{name!r} is not a list of whole numbers: {ids!r:.60}")
    return cast("tuple[int, ...]", tuple(ids))


def _read_preference(fields: Fields) -> list[Side]:
    """Read the chosen and the rejected side, each with the prompt unless it has its own."""
    source = next((name for name in (*_PROMPTS, *_TURNS) if fields.get(name)), None)
    sides: list[Side] = []
    for name in ("chosen", "rejected"):
        value = _required(fields, name)
        if source is None and _turns(value) is None:
            sides.append(_text(value, name))
            continue
        messages = _messages(value, name, "assistant")
        if source and not (messages and messages[0]["role"] in ("system", "user")):
            messages = _prompt(fields, source) + messages
        sides.append(_conversation(fields, messages))
    return sides


def _prompt(fields: Fields, name: str) -> list[Message]:
    value = _required(fields, name)
    if _turns(value) is not None:
        return _messages(value, name, "user")
    parts = [_text(fields.get(part), part) for part in dict.fromkeys((name, *_CONTEXTS))]
    messages: list[Message] = []
    for exchange in _list(fields.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise InvalidInput("'history' is not a list of [instruction, response] pairs")
        for role, text in zip(("user", "assistant"), exchange, strict=True):
            messages.append({"role": role, "content": _text(text, "history")})
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    system = _text(fields.get("system") or fields.get("system_prompt"), "system")
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return messages, _list(fields.get("tools"), "tools") or None


def _messages(value: object, name: str, role: str) -> list[Message]:
    turns = _turns(value)
    if turns is None:
        return [{"role": role, "content": _text(value, name)}]
    return [_message(turn, name) for turn in turns]


def _message(turn: object, name: str) -> Message:
    if not is_turn(turn):
        raise InvalidInput(
            f"a message in {name!r} needs 'role' and 'content', or 'from' and 'value': {turn!r:.60}"
        )
    rest = {key: value for key, value in fields_of(turn).items() if value is not None}
    role = field_name(str(rest.pop("role", "") or rest.pop("from", "")))
    content = rest.pop("content", None) if "content" in rest else rest.pop("value", None)
    if isinstance(content, list):
        content = "".join(_text_of_part(part, rest) for part in content)
    message = {**rest, "role": _ROLES.get(role, role), "content": _text(content, "content")}
    return cast(Message, message)  # a TypedDict cannot declare the other keys


def _text_of_part(part: object, message: Fields) -> str:
    """Return the text of one part of a message. One that is media is listed in ``message``."""
    fields = {name: value for name, value in fields_of(part).items() if value is not None}
    kind = str(fields.get("type"))
    if media := _MEDIA_NAME.fullmatch(kind):
        message[MEDIA] = [*cast("list[str]", message.get(MEDIA, [])), media[1]]
        return ""
    if isinstance(text := fields.get("text", fields.get(kind)), str):  # a thought is under its type
        return text
    if kind.startswith("tool_"):
        return json.dumps(fields, ensure_ascii=False, default=str)
    raise InvalidInput(f"a message has a part of type {kind!r}, which cannot be counted")


def _turns(value: object) -> list[object] | None:
    """Return the messages that a value holds, or None. A table's cell holds them as text."""
    if isinstance(value, str):
        return _list(value, "the cell") if _LIST_OF_OBJECTS.match(value) else None
    if isinstance(value, list):
        return value if not value or isinstance(value[0], dict) else None
    return [value] if is_turn(value) else None


def _list(value: object, name: str) -> list[object]:
    """Return ``value`` as a list, parsing it if it is JSON or Python text. A blank is empty."""
    if isinstance(value, str) and value.strip():
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list) and _text(value, name).strip():
        raise InvalidInput(f"{name} is not a valid JSON list: {value!r:.60}")
    return value if isinstance(value, list) else []


def _required(fields: Fields, name: str) -> object:
    if name not in fields:
        raise InvalidInput(f"the record has no {name!r}, which the first record has")
    return fields[name]


def _text(value: object, name: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise InvalidInput(f"{name!r} holds a {type(value).__name__}, not text")
