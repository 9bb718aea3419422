"""The profile, with what the virtual GPU cannot show faked. NVIDIA cards are in gpu/."""

import sys
from types import SimpleNamespace
from unittest import mock

import psutil
import pynvml
import pytest
import torch

from pytest_fitcheck import profile_hardware
from pytest_fitcheck._control.cache import Cache
from pytest_fitcheck._control.prober import Prober
from pytest_fitcheck._core.device import Accelerators
from pytest_fitcheck._core.hardware import host, nvml
from pytest_fitcheck._core.hardware import profile as hardware
from pytest_fitcheck._core.protocol import Inspected
from pytest_fitcheck._core.units import GIB
from pytest_fitcheck._ml import devices

CARDS = [nvml.Card(f"GPU-{name}", name, GIB, 0) for name in ("aa1", "ab2", "cc3")]


def test_this_machine():
    found = profile_hardware()
    assert found.count == torch.accelerator.device_count()
    assert 0 < found.ram_bytes <= psutil.virtual_memory().total
    assert found.versions["torch"].startswith(torch.__version__.partition("+")[0])


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        (None, ["aa1", "ab2", "cc3"]),
        ("", []),
        ("2,0", ["cc3", "aa1"]),
        ("1,-1,0", ["ab2"]),
        ("0,7,1", ["aa1"]),
        ("0,0", []),
        ("GPU-cc,GPU-aa1", ["cc3", "aa1"]),
        ("GPU-a", []),
        ("MIG-1234", ["MIG slice"]),
    ],
)
def test_visibility(setting, names):
    assert [card.name for card in nvml.visible(CARDS, setting)] == names


def files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def test_a_cgroup_v2_ancestor_binds(tmp_path):
    root = files(
        tmp_path,
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/memory.max": 1000,
            "sys/fs/cgroup/pod/memory.current": 700,
            "sys/fs/cgroup/pod/memory.stat": "anon 1\ninactive_file 200\n",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/box/cpu.max": "50000 100000",
        },
    )
    assert host.ram(root) == (1000, 500)
    assert host.cpu_cores(root) == 1


@pytest.mark.parametrize("limit", [2000, 2**63 - 4096])
def test_cgroup_v1(tmp_path, limit):
    root = files(
        tmp_path,
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        },
    )
    assert host.ram(root)[0] == min(limit, psutil.virtual_memory().total)


def test_rocm_is_not_judged_by_nvidias_capabilities(monkeypatch):
    properties = SimpleNamespace(
        name="MI300X", major=9, minor=4, total_memory=15 * GIB, uuid="aa1", gcnArchName="gfx942:x"
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", mock.Mock(side_effect=RuntimeError))
    card = devices._describe("rocm", 0)
    assert (card.kind, card.compute_capability, card.bf16) == ("rocm", None, "native")
    assert (card.architecture, card.torch_device, card.free_bytes) == ("gfx942", "cuda:0", None)


def test_a_card_that_torch_cannot_see_is_unusable(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "read_driver", lambda: nvml.Driver("550", tuple(CARDS[:1])))
    monkeypatch.setattr(hardware, "_torch_build", lambda: "cuda = None\nhip = None")
    found = hardware.profile(lambda fingerprint: Accelerators())
    assert found.unusable == ("aa1: torch is a CPU build",)


def test_a_figure_that_nvml_refuses_is_unknown(monkeypatch):
    def refuse(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0}
    answers |= {"DeviceGetUUID": "GPU-1", "DeviceGetName": "H200", "SystemGetDriverVersion": "1"}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *args, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    assert nvml.read_driver().cards == (nvml.Card("GPU-1", "H200", None, None),)


@pytest.mark.parametrize(
    ("build", "asks"), [("cuda = '12.8'", 2), ("hip = '7.0'", 3), ("xpu = '2025'", 3)]
)
def test_an_empty_profile_is_cached_by_visibility_and_only_for_nvidia(
    tmp_path, monkeypatch, build, asks
):
    monkeypatch.setattr(hardware, "_torch_build", lambda: build)
    monkeypatch.setattr(nvml, "read_driver", nvml.Driver)
    monkeypatch.setattr(hardware.Path, "iterdir", lambda _: [hardware.Path("/dev/nvhost-gpu")])
    prober, asked = Prober(Cache(tmp_path), timeout=9), []
    answer = Inspected(Accelerators())
    monkeypatch.setattr(prober._card_worker, "ask", lambda *a, **k: asked.append(a) or answer)
    for setting in ("0", "0", "1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        hardware.profile(prober.inspect)
    assert len(asked) == asks


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /dev")
def test_torch_is_not_asked_where_cuda_has_no_device_file(monkeypatch):
    monkeypatch.setattr(hardware, "_torch_build", lambda: "cuda = '13.0'")
    monkeypatch.setattr(nvml, "read_driver", nvml.Driver)
    monkeypatch.setattr(hardware.Path, "iterdir", lambda _: [hardware.Path("/dev/nvme0")])
    assert hardware.profile(lambda _: pytest.fail("a worker was asked")).count == 0
