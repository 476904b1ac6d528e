"""The stand-ins work on any x86 CPU."""

from sglang.srt.utils import device


def test_sglang_calls_no_kernel_of_its_own_on_a_cpu_with_amx(monkeypatch):
    """It asks for both the CPU's feature and an operator that our `sgl_kernel` does not define."""
    monkeypatch.setattr(device, "is_amx_tile_supported", True)
    assert not device.cpu_has_amx_support()
