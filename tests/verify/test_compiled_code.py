"""The code that `fpsim verify` hands to CuPy, compiled by real NVRTC as CuPy would, and read back by nvdisasm."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from fpsim.verify.backends import cuda_kernels
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks import ptx_samples, tensor_cores
from tests.verify import stand_in

pytestmark = pytest.mark.slow
# What CuPy 14.2 adds to a RawKernel's options, but for its folders of headers.
CUPY_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")


class CuPyNvrtc:
    """Real NVRTC behind the functions of `cupy.cuda.nvrtc`. Like CuPy's, its getCUBIN drops the last byte."""

    NVRTCError = RuntimeError

    def __init__(self):
        self.nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
        try:
            self.getVersion()
        except Exception:
            pytest.skip("NVRTC is not installed")

    def getVersion(self):
        return self.nvrtc.nvrtcVersion()[1:]

    def createProgram(self, source, name, headers, names):
        return self.nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])[1]

    def compileProgram(self, program, options):
        assert self.nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options]) == (0,)

    def whole_cubin(self, program):
        data = bytearray(self.nvrtc.nvrtcGetCUBINSize(program)[1])
        self.nvrtc.nvrtcGetCUBIN(program, data)
        return bytes(data)

    def getCUBIN(self, program):
        self.compiled = self.whole_cubin(program)
        return self.compiled[:-1]

    def destroyProgram(self, program):
        self.nvrtc.nvrtcDestroyProgram(program)


def disassembled(cubin, folder):
    """The machine code of each kernel, by name."""
    wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    tool = shutil.which("nvdisasm", path=wheel) or shutil.which("nvdisasm") or pytest.skip("nvdisasm is not installed")
    (folder / "kernels.cubin").write_bytes(cubin)
    listing = subprocess.run([tool, "-c", "kernels.cubin"], cwd=folder, capture_output=True, text=True, check=True)
    _, *parts = re.split(r"(?m)^\.text\.(\w+):", listing.stdout)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def loading(capability, nvrtc=None):
    """A backend that runs nothing, and the files that it was given, as they were when CuPy would read them."""
    loaded = {}

    def raw_module(*, path):
        def get_function(name):
            loaded[name] = Path(path).read_bytes()
            return lambda *_, **__: None

        return SimpleNamespace(get_function=get_function)

    backend = NumPyBackend()
    backend.gpu = {"name": stand_in.NAME, "capability": capability}
    backend.xp = SimpleNamespace(RawModule=raw_module, cuda=SimpleNamespace(nvrtc=nvrtc))
    return backend, loaded


def as_raw_kernel(source, capability):
    nvrtc = CuPyNvrtc()
    program = nvrtc.createProgram(source, "kern.cu", (), ())
    nvrtc.compileProgram(program, (*CUPY_OPTIONS, f"-arch=sm_{capability}"))
    return nvrtc.whole_cubin(program)


@pytest.mark.parametrize(("capability", "instruction"), [(90, "QGMMA.64x8x32"), (100, "UTCQMMA")])
def test_the_file_for_a_native_instruction_is_whole(capability, instruction, tmp_path):
    nvrtc = CuPyNvrtc()
    backend, loaded = loading(capability, nvrtc)
    for cases in tensor_cores.NATIVE_ENTRIES.values():
        tensor_cores.observe(backend, cases[0])
    assert len(loaded) == 4 and set(loaded.values()) == {nvrtc.compiled}
    kernels = disassembled(loaded["native_e4m3_binary32"], tmp_path)
    assert all(instruction in kernels[name] for name in loaded)
    with pytest.raises(subprocess.CalledProcessError):
        disassembled(nvrtc.compiled[:-1], tmp_path)


def test_the_file_of_a_sample_is_whole():
    backend, loaded = loading(90)
    for name, sample in ptx_samples.SAMPLES.items():
        ptx_samples.observe(backend, {"kernel": name})
        assert loaded[sample.entry].decode() == ptx_samples.ptx(sample.file)


def test_under_cupy_s_options_each_probe_has_its_tensor_core_instruction(tmp_path):
    kernels = disassembled(as_raw_kernel(tensor_cores.source(tensor_cores.PROBES), 90), tmp_path)
    for case, *_ in tensor_cores.MMA_ENTRIES.values():
        accumulator = "F16" if case["output"] == "binary16" else "F32"
        assert re.search(rf"HMMA\.\d+\.{accumulator}", kernels[f"mma_{case['storage']}_{case['output']}"]), case


def test_under_cupy_s_options_only_global_atomics_flush(tmp_path):
    kernels = disassembled(as_raw_kernel(cuda_kernels.source(), 90), tmp_path)
    # Correctly rounded division and square root flush in steps that their results do not depend on.
    plain = "".join(code for name, code in kernels.items() if not name.startswith("arithmetic_"))
    assert set(re.findall(r"(?:FADD|FMUL|FFMA|RED|ATOM)\S*FTZ", plain)) == {"REDG.E.ADD.F32.FTZ"}
    assert "FADD " in kernels["atomic_shared_binary32"] and "MUFU.TANH" in kernels["approximate_tanh"]
