"""Messages here are worded apart from the libraries' own, so that the rules have to generalise."""

import pytest
import torch
import transformers

from pytest_fitcheck import classify_error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("anything"), "oom"),
        (RuntimeError("HIP error: out of memory"), "oom"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)"), "oom"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "oom"),
        (RuntimeError("UR backend failed: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"), "oom"),
        (
            RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"'),
            "oom",
        ),
        (MemoryError(), "host_oom"),
        (
            RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes"),
            "host_oom",
        ),
        (RuntimeError("CUDA error: misaligned address"), "device_assert"),
        (RuntimeError("No CUDA GPUs are available"), "no_device"),
        (RuntimeError("\"triu_tril_cuda_template\" not implemented for 'BFloat16'"), "precision"),
        (RuntimeError("FlashAttention-2 only supports Ampere or newer"), "attention"),
        (ValueError("`.to` is not supported for 8-bit bitsandbytes models"), "quantization"),
        (ValueError("Target module Dropout() is not supported"), "lora_targets"),
        (RuntimeError("index 1026 is out of bounds for dimension 1 with size 1026"), "seq_len"),
        (
            ImportError("Using this requires Accelerate: `pip install accelerate`"),
            "missing_package",
        ),
        (OSError("a/b does not appear to have a file named config.json"), "model_unavailable"),
        (RuntimeError("probability tensor contains either inf or nan"), "precision"),
        (RuntimeError("The total norm for gradients is non-finite"), "precision"),
        (ValueError("Unknown quantization type, got foo"), "quantization"),
        (ValueError("dequantize_4bit requires both absmax and out"), "quantization"),
        (ValueError("invalid blocksize 3"), "quantization"),
        (ValueError("All modules were excluded."), "lora_targets"),
        (ValueError("`flex_attention` does not support `dropout`"), "attention"),
        (ImportError("DeepSpeed is not installed"), "missing_package"),
        (RuntimeError("Attempting to deserialize object on a CUDA device"), "no_device"),
        (ValueError("Labels' length 500 exceeds the maximum allowed length"), "seq_len"),
        (TypeError("f() got an unexpected keyword argument 'quantization_config'"), "other"),
        (ValueError("bloom needs more headroom in this room"), "other"),
        (AttributeError("no attribute 'CUDA out of memory'"), "other"),
        (RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 8"), "other"),
        (RuntimeError("index 7 is out of bounds for dimension 1 with size 3"), "other"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_kinds(error, kind):
    assert classify_error(error) == kind


def test_real_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert classify_error(caught.value) == "host_oom"


def test_causes_count_unless_they_are_disowned():
    wrapper = RuntimeError("comparison failed")
    wrapper.__context__ = torch.OutOfMemoryError()
    wrapper.__context__.__context__ = wrapper
    assert classify_error(wrapper) == "oom"
    wrapper.__suppress_context__ = True
    assert classify_error(wrapper) == "other"


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: torch.multinomial(torch.tensor([torch.nan]), 1), "precision"),
        (lambda: torch.ones(1, dtype=torch.bfloat16).numpy(), "precision"),
        (lambda: transformers.BitsAndBytesConfig(bnb_4bit_quant_type=4), "quantization"),
        (lambda: transformers.GPTQConfig(bits=4, damp_percent=7), "quantization"),
        (lambda: transformers.quantizers.AutoQuantizationConfig.from_dict({}), "quantization"),
    ],
)
def test_errors_as_the_libraries_raise_them(fail, kind):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
        fail()
    assert classify_error(caught.value) == kind
