"""The fallback search against a made-up device, so that hypothesis can drive it."""

import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICES

from pytest_fitcheck import Workload
from pytest_fitcheck._control.decide.decide import decide
from pytest_fitcheck._control.decide.fallback_search import Limits
from pytest_fitcheck._control.decide.permissions import Permissions
from pytest_fitcheck._core.device import Target
from pytest_fitcheck._core.result import Memory, ModelProfile, Outcome, Result

MODEL = ModelProfile(
    model_type="made-up", task="causal-lm", modality="text", precision="fp32", total_parameters=1,
    trainable_parameters=1, active_parameters=1, mixture_of_experts=False, max_seq_len=1024,
    lora_targets=("q",), has_batch_norm=False, supports_checkpointing=True,
)  # fmt: skip
BYTES = {"fp32": 8, "bf16-mixed": 8, "fp16-mixed": 8, "bf16": 4, "fp16": 4, "int8": 2, "nf4": 1}
# The fields that each name in ``heal`` lets the search change.
MAY_CHANGE = {
    "batch_size": {"batch_size", "grad_accum"},
    "grad_accum": set(),
    "gradient_checkpointing": {"gradient_checkpointing"},
    "seq_len": {"seq_len"},
    "precision": {"precision", "compute_dtype"},
    "lora": {"lora"},
    "lora_targets": {"lora_targets"},
    "attention": {"attention"},
    "compile": {"compile"},
}


class FakeDevice:
    """Memory grows as a real model's does, with noise; ``flaky`` batches get no answer."""

    def __init__(self, capacity, card="a100-80gb", model=MODEL, noise=0, flaky=0):
        self.target = Target(label=card, device=DEVICES[card], cap_bytes=capacity)
        self.model, self.noise, self.flaky, self.probed = model, noise, flaky, []

    def result(self, w):
        def answer(outcome, **fields):
            return Result(outcome=outcome, source="simulated", model=self.model, **fields)

        if w.attention == "flash_attention_2":
            return answer(Outcome.UNSUPPORTED, fix={"attention": "sdpa"})
        if w.seq_len > 1024:
            return answer(Outcome.INVALID, fix={"seq_len": 1024})
        if w.batch_size == self.flaky:
            return answer(Outcome.UNKNOWN)
        weights = 1000 * BYTES[w.precision] * (4 if w.mode == "train" and not w.lora else 1)
        tokens = w.batch_size * w.seq_len * (1 if w.gradient_checkpointing else 4)
        need = weights + tokens + (w.batch_size * 7919 + w.seq_len) % (self.noise + 1)
        memory = Memory(source="simulated", required_bytes=need, resident_bytes=weights)
        return answer(Outcome.OK if need <= self.target.cap_bytes else Outcome.OOM, memory=memory)

    def decide(self, workload, heal, limit=10):
        def probe(candidate):
            self.probed.append(candidate)
            return self.result(candidate)

        options = {"permissions": Permissions(heal), "limits": Limits(max_attempts=limit)}
        return decide(workload, self.target, probe, explore=self.result, **options)


workloads = st.builds(
    Workload,
    st.just("model"),
    mode=st.sampled_from(["train", "inference", "generate"]),
    precision=st.sampled_from(list(BYTES)),
    batch_size=st.integers(1, 96),
    grad_accum=st.integers(1, 5),
    seq_len=st.integers(1, 1300),
    lora=st.booleans(),
    gradient_checkpointing=st.booleans(),
    attention=st.sampled_from([None, None, "flash_attention_2"]),
)
devices = st.builds(
    FakeDevice,
    st.integers(500, 60_000),
    st.sampled_from(["t4", "a100-80gb", "cpu"]),
    st.builds(
        dataclasses.replace,
        st.just(MODEL),
        has_batch_norm=st.booleans(),
        supports_checkpointing=st.booleans(),
    ),
    st.sampled_from([0, 3000]),
    st.sampled_from([0, 0, 0, 1, 2]),
)
heals = st.one_of(
    st.sampled_from(["safe", True, False]), st.sets(st.sampled_from(list(MAY_CHANGE)))
)


@settings(max_examples=1000)
@given(workloads, devices, heals, st.integers(1, 12))
def test_the_search_stays_within_its_limits_and_permissions(workload, device, heal, limit):
    decision = device.decide(workload, heal, limit)
    assert len(set(device.probed)) == len(device.probed)
    assert len(decision.attempts) == len(device.probed)
    assert len(device.probed) <= limit

    safe = set() if device.model.has_batch_norm else {"batch_size", "gradient_checkpointing"}
    named = {"safe": safe if workload.mode == "train" else set(), True: MAY_CHANGE, False: ()}
    allowed = heal if isinstance(heal, set) else named[heal]
    may_change = {field for name in allowed for field in MAY_CHANGE[name]}
    for tried in device.probed:
        changed = {name for name, value in vars(tried).items() if value != getattr(workload, name)}
        assert changed <= may_change
        assert tried.batch_size * tried.grad_accum == workload.batch_size * workload.grad_accum

    if decision.verdict == "healed":
        proof = device.result(decision.effective)
        assert decision.effective in device.probed
        assert proof.outcome == "ok"
        assert proof.memory.required_bytes <= 0.9 * device.target.cap_bytes
        assert workload.seq_len <= 1024 or "seq_len" in (heal if isinstance(heal, set) else ())
    else:
        assert decision.effective == workload


TRAIN = Workload("model", mode="train", precision="fp32", batch_size=16, seq_len=512)


def test_a_later_step_takes_back_what_earlier_ones_gave_up():
    decision = FakeDevice(30_000).decide(TRAIN, True)
    assert decision.changes == {"precision": "bf16", "batch_size": 4, "grad_accum": 4}
    strategies = [attempt.strategy for attempt in decision.attempts]
    assert list(dict.fromkeys(strategies)) == [
        "requested",
        "other precision",
        "take back seq_len",
        "take back checkpointing",
        "take back batch_size",
    ]
    assert {type(strategy) for strategy in strategies} == {str}


def test_weights_that_are_too_big_end_the_search_at_once():
    device = FakeDevice(900)
    decision = device.decide(TRAIN, "safe")
    assert decision.verdict == "too_big"
    assert len(device.probed) == 1
    assert "weights and state alone take" in decision.reason


def test_four_bit_training_brings_lora_only_if_that_is_allowed():
    assert FakeDevice(12_000).decide(TRAIN, ["precision", "batch_size"]).verdict == "too_big"
    healed = FakeDevice(12_000).decide(TRAIN, ["precision", "lora", "batch_size"]).effective
    assert healed.precision == "nf4"
    assert healed.lora is True
    assert healed.batch_size == 4


def test_emulated_bf16_is_replaced_only_if_heal_names_precision():
    workload = TRAIN.replace(precision="bf16-mixed")
    assert FakeDevice(10**6, "t4").decide(workload, True).verdict == "fits"
    assert FakeDevice(10**6, "t4").decide(workload, ["precision"]).changes == {
        "precision": "fp16-mixed"
    }


def test_a_batch_that_gets_no_answer_does_not_hide_a_larger_one():
    assert FakeDevice(50_000, flaky=1).decide(TRAIN, True).changes == {
        "batch_size": 4,
        "grad_accum": 4,
    }


def test_a_step_that_gets_no_answer_does_not_hide_the_next():
    decision = FakeDevice(39_000, flaky=1).decide(TRAIN.replace(batch_size=2, seq_len=1024), True)
    assert decision.changes == {"gradient_checkpointing": True}


def test_batch_norm_keeps_two_rows():
    device = FakeDevice(42_000, model=dataclasses.replace(MODEL, has_batch_norm=True), flaky=1)
    assert device.decide(TRAIN, ["batch_size"]).effective.batch_size == 2
