"""The worker process: it reads requests from its input and answers each with one line.

torch is imported only when a request needs it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys

from .._core import protocol
from .._core.allocator.passes import load_compiled
from .._core.allocator.runtime import with_collectives
from .._core.channel import open_channel
from .._core.errors import Undecidable, one_line
from .._core.fields import BITSANDBYTES_OPTIMIZERS, QUANTIZED
from .._core.garbage import rare_collections
from .._core.protocol import Answer, Ask, Envelope, Imported, Inspected, engine_of, lost, step_of
from .._core.recording import Recording
from .._core.result import DEVICE, META, VIRTUAL
from .._core.units import MIB
from .._core.user_code.sources import Sources
from .._core.user_code.torch_settings import apply_settings, settings_kept
from .._core.workload import Workload, has_ranks

_STACK_BYTES = 120 * MIB  # Linux keeps 128 MiB below the stack free of mappings


def main() -> None:
    """Answer requests until the input closes."""
    requests, send = open_channel()
    sources = Sources()
    _allow_deep_stack()
    for line in requests:
        envelope = protocol.decode(line, Envelope)
        for name in os.environ.keys() - envelope.environ.keys():
            del os.environ[name]
        os.environ.update(envelope.environ)
        sys.path[:] = envelope.import_path
        os.chdir(envelope.folder)
        reply = _reply(envelope.message, sources)
        send(protocol.encode(reply))
        # A simulation's garbage is all young, and the traces that it keeps are slow to walk.
        question = getattr(envelope.message, "question", None)
        simulated = isinstance(question, protocol.Request) and question.engine == META
        if not isinstance(envelope.message, protocol.ImportLibraries):
            gc.collect(1 if simulated else 2)


def _allow_deep_stack() -> None:
    """Let the stack grow, since torch frees the graph of a long recurrence by recursion."""
    if sys.platform == "linux":
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_STACK)
        if 0 <= now < _STACK_BYTES:
            with contextlib.suppress(ValueError):  # the hard limit is lower
                resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, most))


def _reply(request: protocol.Message, sources: Sources) -> Inspected | Imported | Answer:
    if isinstance(request, protocol.Inspect):
        from .._ml.devices import inspect_devices

        return Inspected(inspect_devices())
    if isinstance(request, protocol.ImportLibraries):
        _import_libraries(request.workload.without_code())
        return Imported()
    assert isinstance(request, Ask)
    on_ranks = has_ranks(step_of(request.question).workload.without_code())
    if on_ranks and engine_of(request.question) == DEVICE:
        from .ranks import run_on_ranks

        return run_on_ranks(_answer_on_rank, request)
    return _answer(request, sources)


def _answer_on_rank(request: Ask) -> Answer:
    return _answer(request, Sources())


def _answer(request: Ask, sources: Sources) -> Answer:
    """Import the user's functions, do the dry run, and list what its recording depends on."""
    from .._ml.checkpoints.files import watched_files
    from .._ml.datasets.files import watched_paths
    from .importing import imported

    question, subject = request.question, step_of(request.question)
    user_code, keyed, spent = subject.workload.has_user_code, True, False
    cuda = subject.device.kind in ("cuda", "rocm") if engine_of(question) == META else None
    local = isinstance(question, protocol.Request) and question.local
    try:
        with (
            sources.watching() if user_code else contextlib.nullcontext(),
            settings_kept() as settings,
            imported(subject.workload, cuda=cuda, local=local) as code,
        ):
            apply_settings(settings | subject.torch_settings)
            recording = _dry_run(request, code.workload)
        keyed, spent = not user_code or sources.can_key(code.reads), code.left_state
    except Undecidable as error:
        recording = lost(question, str(error))
    except Exception as error:
        recording, spent = lost(question, f"fitcheck itself failed: {one_line(error)}"), True
    plain = subject.workload.without_code()
    data = watched_files(plain.model, tokenizer=bool(plain.dataset))
    data += watched_paths(plain.dataset) if plain.dataset else []
    if recording.engine == VIRTUAL and not spent:
        from .virtual_run import is_spent

        spent = is_spent(request.conditions.device)
    return Answer(recording, sources.collect(user_code=user_code, data=data), keyed, spent)


@rare_collections()
def _import_libraries(workload: Workload) -> None:
    loaded = len(sys.modules)
    load_compiled()
    with contextlib.suppress(Exception):  # the dry run meets the error again, and reports it
        from .dryrun import real  # noqa: F401
        from .simulator import simulated  # noqa: F401

        if workload.lora:
            importlib.import_module("peft")
        if workload.precision in QUANTIZED or workload.optimizer in BITSANDBYTES_OPTIMIZERS:
            importlib.import_module("bitsandbytes")
    if len(sys.modules) > loaded:
        gc.freeze()  # collections need not walk the libraries again


def _dry_run(request: Ask, workload: Workload) -> Recording:
    """Hand a question to the function that answers its kind."""
    from .dataset_length import dataset_length
    from .dryrun import real
    from .dryrun.counters import OtherUsers
    from .simulator import safety, simulated

    question, conditions = request.question, request.conditions
    subject, device, capacity = step_of(question), conditions.device, question.subject.capacity
    if has_ranks(workload):
        device = with_collectives(device)
    match question:
        case protocol.Request() if question.engine == META:
            identity = repr([request.trace_scope, subject.workload, subject.torch_settings])
            return simulated.record(workload, device, question, identity)
        case protocol.Request():
            others = OtherUsers(conditions.others_bytes, conditions.own_bytes)
            if question.engine == DEVICE:
                return real.measure(workload, device, capacity, request.free_ram, others)
            from . import virtual_run

            return virtual_run.record(workload, device, capacity, others, question.how)
        case protocol.PredictBatch(budget=budget):
            return simulated.predict_batch(workload, device, capacity or budget, budget)
        case protocol.CheckSafety():
            return safety.check_safety(workload, device)
        case protocol.DatasetLength():
            return dataset_length(workload, device)
        case protocol.ProfileModel():
            return simulated.profile(workload, device)
