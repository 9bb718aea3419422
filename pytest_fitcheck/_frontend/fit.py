"""The object behind the ``fit`` fixture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .._core.device import Device
from .._core.errors import Unsupported, unknown_name
from .._core.fields import QUANTIZED
from .._core.workload import DEFAULT_SEQ_LEN, DEFAULTS, Workload, has_ranks

if TYPE_CHECKING:
    import torch

    from .._ml.models.build import Builder
    from .._ml.steps.inputs import InputSpec

# Left out of a mark, these get their value from the model or the device.
_FROM_THE_MODEL = ("task", "precision", "compute_dtype", "seq_len")
_USED_BY_LOAD = (
    "precision",
    "compute_dtype",
    "lora",
    "lora_targets",
    "attention",
    "gradient_checkpointing",
    "compile",
)


ASSIGNED: ContextVar[Sequence[Device]] = ContextVar("fitcheck_devices", default=())
"""The devices of the test that is running, for wide fixtures that call ``load()``."""


class Fit:
    """A test's effective settings: each field of the mark is an attribute.

    torch is imported only when the test asks for something that needs it.
    """

    def __init__(
        self,
        workload: Workload,
        *,
        devices: Sequence[Device] = (),
        changes: Mapping[str, object] | None = None,
        known: Workload | None = None,
    ) -> None:
        self._known = known
        self._workload = workload
        self._devices = devices
        self._changes = changes or {}
        self._read: set[str] = set()
        self._inputs: InputSpec | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            names = [*DEFAULTS, *(name for name in dir(Fit) if not name.startswith("_"))]
            raise AttributeError(str(unknown_name("attribute of fit", name, names)))
        self._read.add(name)
        if name in _FROM_THE_MODEL and getattr(self._workload, name) is None:
            if self._known and self._known.seq_len and name != "compute_dtype":
                return getattr(self._known, name)
            if name != "compute_dtype" or self.precision in QUANTIZED:
                self._survey()
        return getattr(self._workload, name)

    def __repr__(self) -> str:
        described = self._workload.describe()
        given = [f"{k}={v!r}" for k, v in described.items() if v != DEFAULTS[k]]
        return f"Fit({', '.join(given)})"

    @property
    def workload(self) -> Workload:
        """All effective fields, as ``check`` and ``load`` take them."""
        self._read.update(DEFAULTS)
        return self._workload

    @property
    def healed(self) -> dict[str, Any]:
        """The fields that healing changed, with their new values. Empty if none did."""
        return dict(self._changes)

    @property
    def device(self) -> torch.device:
        from .._ml.devices import torch_device_of

        return torch_device_of(self._hardware)

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """One for each of the mark's ``gpus``. The first is ``device``."""
        import torch

        from .._ml.devices import torch_device_of

        if self._devices:
            return tuple(map(torch_device_of, self._devices))
        count = self._workload.gpus or 1 if self.device.index is not None else 1
        return (self.device, *(torch.device(self.device.type, index) for index in range(1, count)))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights that are not quantized: fp32 under mixed precision."""
        from .._ml.models.precision import weight_dtype

        precision = self.precision
        compute = self.compute_dtype if precision in QUANTIZED else None
        return weight_dtype(self._workload.replace(precision=precision, compute_dtype=compute))

    def load(self, *, weights: str = "pretrained") -> Any:
        """Return the model on ``device``, with its precision, LoRA and checkpointing applied.

        A Hub id or a folder gets its pretrained weights unless ``weights="random"``.
        """
        from .._ml.steps.inputs import InputSpec

        if weights not in ("pretrained", "random"):
            raise unknown_name("weights", weights, ("pretrained", "random"))
        self._read.update(_USED_BY_LOAD)
        builder = self._builder()
        model = builder.build(pretrained=weights == "pretrained")
        self._workload, self._inputs = builder.workload, InputSpec(model)
        return model

    def batch(self) -> Any:
        """Return random inputs on ``device`` for one micro-batch, like the dry run's."""
        from .._ml.steps.inputs import make_batch

        self._read.update(("batch_size", "seq_len"))
        self._survey()
        return make_batch(self._workload, self._inputs, self.device)

    def split(self, batch: Any, *, shifted: bool | None = None) -> Iterator[tuple[Any, float]]:
        """Yield micro-batches of a whole batch, each with the weight to multiply its mean loss by.

        A part weighs as much as its share of the labels, so the summed gradients equal those of
        the whole batch however it is padded. ``shifted`` says that the first label of a row is
        never predicted; by default, that follows from ``task``.
        """
        from .._ml.steps.splitting import split_batch

        self._read.update(("batch_size", "grad_accum"))
        predicts_next, per_row = self.task in ("causal-lm", "image-text-to-text"), None
        if self.task == "ctc" or (predicts_next and shifted is None):
            self._survey()
        if shifted is None:
            shifted = predicts_next and (self._inputs is None or self._inputs.shifts_labels)
        if self.task == "ctc":
            per_row = getattr(self._inputs and self._inputs.config, "ctc_loss_reduction", "mean")
        return split_batch(batch, self._workload.batch_size, shifted=shifted, per_row=per_row)

    def optimizer(self, model: torch.nn.Module, **options: object) -> torch.optim.Optimizer:
        """Return the mark's optimizer over the trainable parameters. ``options`` may set ``lr``."""
        from .._ml.steps.steps import make_optimizer

        return make_optimizer(self._workload.optimizer, model, **options)

    @property
    def _hardware(self) -> Device:
        from .._ml.devices import device_of_rank, local_device

        device = self._devices[0] if self._devices else local_device(self._workload.device)
        return device_of_rank(device) if has_ranks(self._workload) else device

    def _builder(self) -> Builder:
        from .._ml.models.build import Builder
        from .._ml.models.context import BuildContext

        context = BuildContext(self._hardware)
        if self._workload.parallel == "device_map":
            if self._hardware.index is None:
                raise Unsupported('parallel="device_map" needs cards, and this machine has none')
            context.cards = [device.index for device in self.devices]
        return Builder(self._workload, context)

    def _survey(self) -> None:
        """Fill in the fields that come from the model, by building it without weights."""
        from .._ml.steps.inputs import InputSpec

        if self._inputs is None and self._workload.model is not None:
            builder = self._builder()
            self._inputs = InputSpec(builder.survey())
            self._workload = builder.workload
        elif self._workload.seq_len is None:
            self._workload = self._workload.replace(seq_len=DEFAULT_SEQ_LEN)


def fields_read(fit: Fit) -> frozenset[str]:
    """Return the fields that a test has read, directly or through one of the methods."""
    return frozenset(fit._read)
