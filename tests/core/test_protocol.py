import math

import msgspec
import pytest
from support import DEVICES
from transformers import LlamaConfig

from pytest_fitcheck import Workload
from pytest_fitcheck._core import protocol
from pytest_fitcheck._core.user_code import encoding


def test_a_request_arrives_as_it_was_sent():
    config = LlamaConfig(limits=[0.0, math.inf])
    workload = encoding.encode_workload(Workload(config, lora_targets=["q_proj"], lora=4))
    question = protocol.PredictBatch(protocol.Step(DEVICES["t4"], 2**70, workload, {}), 5)
    request = protocol.Ask(question, protocol.Conditions(DEVICES["t4"]), 1, "")
    sent = protocol.Envelope(request, {"NOT_UTF_8": "\udcff"}, "/\udcff", [])

    arrived = protocol.decode(protocol.encode(sent), protocol.Envelope)
    assert arrived.environ == sent.environ
    assert type(arrived.message.question) is protocol.PredictBatch
    subject = arrived.message.question.subject
    assert subject.device == DEVICES["t4"]
    assert subject.capacity == 2**70
    decoded = encoding.decode_workload(subject.workload, encoding.import_functions(workload))
    assert decoded.model.limits == [0.0, math.inf]
    assert decoded.lora_targets == ("q_proj",)


def test_an_unknown_request_is_an_error():
    line = b'{"message": {"type": "Dance"}, "environ": {}, "folder": "", "import_path": []}'
    with pytest.raises(msgspec.ValidationError, match="Dance"):
        protocol.decode(line, protocol.Envelope)
