"""The block as a whole: one result on staged machines, rows against batches, refusals, and what it puts back."""

# ruff: noqa: E402

import math
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader

import fpsim
from fpsim.errors import InputError, NotReproducibleError
from fpsim.torch import reproducible
from fpsim.torch.reproducing import programs
from fpsim.torch.reproducing.composites import attention
from fpsim.torch.reproducing.digests import digest
from fpsim.torch.reproducing.rules import convolutions
from tests.pytorch.reproducing.adversary import adversary

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(20, 16), nn.GELU(), nn.Dropout(0.1), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)]
    return nn.Sequential(*layers, nn.Linear(16, 3)), torch.randn(4, 5, 20)


def train(wrap=lambda model: model):
    model, x = network()
    optimizer, wrapped = torch.optim.Adam(model.parameters()), wrap(model)
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(x).square().mean().backward()
        optimizer.step()
    return digest(model.parameters())


@pytest.fixture(scope="module")
def trained():
    with reproducible():
        return train()


@contextmanager
def changed(put, value, back):
    put(value)
    try:
        yield
    finally:
        put(back)


MACHINES = {
    "adversary": lambda: adversary(1, float64=True),
    "adversary without float64": lambda: adversary(2),
    "simulated tf32": lambda: fpsim.torch.simulate("a100", tf32=True),
    "three threads": lambda: changed(torch.set_num_threads, 3, torch.get_num_threads()),
    "bfloat16 products": lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: changed(torch.use_deterministic_algorithms, True, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_training_gives_one_result_on_staged_machines(machine, trained):
    with MACHINES[machine](), reproducible(float64=machine != "bfloat16 products"):
        assert train() == trained


def test_natively_the_staged_machines_differ(trained):
    with MACHINES["adversary"]():
        hostile = train()
    assert len({train(), hostile, trained}) == 3


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda model: torch.compile(model, fullgraph=True)])
def test_a_compiled_model_runs_op_by_op(wrap, trained):
    with reproducible():
        assert train(wrap) == trained


def test_the_bits_do_not_depend_on_autograd_or_vmap():
    with reproducible():
        model, x = network()
        expected = model.eval()(x)
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                assert torch.equal(model(x), expected)
        assert torch.equal(torch.vmap(model)(x[:, None])[:, 0], expected)


def test_the_bits_do_not_depend_on_the_size_of_the_pieces(monkeypatch):
    def results():
        torch.manual_seed(0)
        x = torch.randn(5, 3, 9, 8, requires_grad=True)
        layers = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Conv2d(3, 4, 3))
        y = F.interpolate(F.avg_pool2d(F.gelu(layers(x)), 2), scale_factor=3, mode="bilinear")
        loss = F.cross_entropy((y * y.sum(1, keepdim=True)).softmax(2).flatten(1), torch.arange(5))
        return digest([y, *torch.autograd.grad(loss, [x, *layers.parameters()])])

    with reproducible():
        whole = results()
        monkeypatch.setattr(programs, "piece_size", lambda device: 50)
        monkeypatch.setattr(convolutions, "piece_size", lambda device: 50)
        assert results() == whole


# Rows and batches


def layers():
    yield nn.Sequential(nn.Conv1d(6, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.ConvTranspose1d(8, 2, 3, 2))
    yield nn.Sequential(nn.Linear(40, 1100), nn.ReLU(), nn.Linear(1100, 7), nn.LogSoftmax(-1))
    yield nn.TransformerEncoderLayer(40, 4, 64, batch_first=True)
    yield nn.LSTM(40, 9, 2, batch_first=True, bidirectional=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_equals_its_batch(dtype):
    with reproducible(), torch.no_grad():
        torch.manual_seed(0)
        x = (torch.randn(9, 6, 40) * torch.randn(9, 1, 40).mul(3).exp()).to(dtype)
        x[0, 0, 0] = math.inf
        for layer in layers():
            run = layer.eval().to(dtype) if not isinstance(layer, nn.LSTM) else lambda x, m=layer: m.to(dtype)(x)[0]
            whole = run(x)
            assert whole[1:].isfinite().all()
            assert torch.equal(run(x[3:4]), whole[3:4]) and torch.equal(run(x[5:]), whole[5:])


@pytest.mark.parametrize("scores", [1, attention._SCORES], ids=["in blocks", "whole"])
def test_left_padding_and_decoding_change_nothing_in_attention(scores, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES", scores)
    attend = F.scaled_dot_product_attention
    with reproducible():
        torch.manual_seed(0)
        q, k, v = (torch.randn(2, heads, 70, 8) for heads in (4, 2, 2))
        v *= torch.randn(70, 1).mul(3).exp()
        prefill = attend(q, k, v, is_causal=True, enable_gqa=True)
        for t in (0, 33, 69):
            decoded = attend(q[:, :, t : t + 1], k[:, :, : t + 1], v[:, :, : t + 1], enable_gqa=True)
            assert torch.equal(decoded, prefill[:, :, t : t + 1])
        seen = torch.ones(75, 75, dtype=torch.bool).tril() & (torch.arange(75) >= 5)
        padded = attend(*(F.pad(x, (0, 0, 5, 0), value=1e4) for x in (q, k, v)), attn_mask=seen, enable_gqa=True)
        assert torch.equal(padded[:, :, 5:], prefill) and not padded[:, :, :5].any()


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_blocks_has_the_right_gradients_and_keeps_no_scores(is_causal, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 2, 70, 4)] * 3 + [(70, 70)] * (not is_causal)]

    def gradients(inputs):
        y = F.scaled_dot_product_attention(*inputs, is_causal=is_causal)
        return torch.autograd.grad(y.square().sum(), inputs)

    saved = []
    with reproducible(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours = gradients(inputs)
    for got, right in zip(ours, gradients([x.double() for x in inputs]), strict=True):
        assert (got - right).norm() < 5e-7 * right.norm()
    assert not any(x.ndim > 2 and x.shape[-1] > 4 for x in saved)


def test_dropout_in_blocks_of_attention_has_one_mask_for_both_passes(monkeypatch):
    monkeypatch.setattr(attention, "_SCORES", 1)
    with reproducible():
        torch.manual_seed(0)
        q, v = torch.randn(1, 70, 4), torch.eye(70)[None].requires_grad_()
        weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
        weights[0, 40].sum().backward()
    assert 20 < weights[0, 40].count_nonzero() < 50
    torch.testing.assert_close(v.grad[0, :, 0], weights[0, 40])


@pytest.mark.parametrize("least", [torch.finfo().tiny, 1e-38, 1e-40, torch.tensor(torch.finfo().tiny)])
def test_a_tiny_number_still_guards_a_logarithm_and_a_quotient(least):
    zeros = torch.zeros(3)
    with reproducible():
        guarded = [zeros.clamp(min=least), zeros + least, zeros.bfloat16().clamp_min(float(least)).float()]
        logarithms, quotients = torch.stack(guarded).log(), zeros / torch.stack(guarded)
        assert not (zeros + 1e-50).any() and not (torch.full((3,), 1e20) * 1e-42).any()
    torch.testing.assert_close(logarithms, torch.full((3, 3), math.log(torch.finfo().tiny)), rtol=0.001, atol=0)
    assert torch.equal(quotients, torch.zeros(3, 3))


def test_a_script_that_names_cuda_gets_autocast_and_a_scaler_on_any_machine():
    def step(device):
        model, x = network()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=64)
        with torch.autocast(device, torch.float16):
            y = model(x)
        scaler.scale(y.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return y.dtype, scaler.get_scale(), digest(model.parameters())

    with reproducible():
        assert step("cuda") == step("cpu") == (torch.float16, 64, step("cpu")[2])


# Refusals


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x)


def test_an_op_with_no_rule_is_refused_by_name_and_module():
    model, sparse = nn.Sequential(nn.Identity(), nn.Sequential(Spectrum())), torch.eye(3).to_sparse()
    with reproducible():
        with pytest.raises(NotReproducibleError, match=r"^aten\._linalg_svd\.default, in 1\.0 \(Spectrum\), cannot"):
            model(torch.ones(3, 3))
        with pytest.raises(NotReproducibleError, match=r"outside any module.*sparse"):
            sparse @ torch.ones(3, 3)
        with pytest.raises(NotReproducibleError, match="flash_attention_for_cpu"):
            aten._scaled_dot_product_flash_attention_for_cpu(*[torch.ones(1, 1, 2, 2)] * 3)


def test_a_refusal_gets_out_of_torchscript():
    scripted = torch.jit.script(Spectrum())
    with pytest.raises(NotReproducibleError, match="_linalg_svd"), reproducible():
        scripted(torch.ones(3, 3))


def test_a_backward_op_is_refused_with_its_node():
    y = torch.fft.rfft(torch.ones(4, requires_grad=True))
    with reproducible(), pytest.raises(NotReproducibleError, match="in the backward pass, for FftR2CBackward"):
        y.backward(torch.ones_like(y))


def test_an_extensions_op_is_refused():
    with torch.library._scoped_library("fpsim_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        with reproducible(), pytest.raises(NotReproducibleError, match=r"fpsim_test\.twice"):
            torch.ops.fpsim_test.twice(torch.ones(2))


class Faulty(TorchDispatchMode):
    """A stand-in for a device on which one op is wrong."""

    def __init__(self, op, spoil):
        super().__init__()
        self.op, self.spoil = op, spoil

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return self.spoil(result, *args) if op is self.op else result


def toward_zero(result, a, b):
    overshoots = result.is_floating_point() and result.double().abs() > (a.double() * b).abs()
    return torch.where(overshoots, result.nextafter(result * 0), result) if torch.is_tensor(overshoots) else result


def missing(*args):
    raise NotImplementedError("no such kernel")


FAULTS = {
    "round float32 arithmetic": (aten.mul.Tensor, toward_zero),
    "keep infinities and NaN": (aten.maximum.default, lambda result, a, b: a.fmax(b)),
    "matrices of small integers": (aten.bmm.default, lambda result, a, b: result.bfloat16().to(result.dtype)),
    "at repeated indices": (aten.index_add_.default, lambda result, *args: result.copy_(result.int())),
    r"sort stably \(no such kernel\)": (aten.sort.stable, missing),
}


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("assumption", FAULTS)
def test_a_device_that_fails_the_self_test_is_refused_every_time(assumption, float64, trained):
    with Faulty(*FAULTS[assumption]), reproducible(float64=float64):
        for _ in range(2):
            with pytest.raises(NotReproducibleError, match=f"^cpu cannot give reproducible results: .*{assumption}"):
                torch.ones(2) + 1


def test_a_bad_option_is_refused():
    with pytest.raises(InputError, match="float64 must be True or False, not 'no'"):
        reproducible(float64="no")


# Threads, processes, and the end of the block


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.randn(40).exp()


@pytest.mark.slow
def test_threads_and_workers_are_covered(trained):
    def batches(method):
        torch.manual_seed(0)
        return digest(DataLoader(Noisy(), num_workers=1, multiprocessing_context=method))

    with reproducible():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(train).result() == trained
        forked, spawned = batches("fork"), batches("spawn")
    assert forked == spawned != batches("fork")


def test_a_thread_that_outlives_the_block_computes_natively():
    def draw():
        return torch.rand(3, generator=torch.Generator().manual_seed(0)).tolist()

    with ThreadPoolExecutor(1) as pool:
        with reproducible():
            inside = pool.submit(draw).result()
        assert pool.submit(draw).result() == draw() != inside


def test_everything_is_put_back_after_nested_blocks_and_an_error(trained):
    def state():
        with torch.autocast("cpu"):
            summed = torch.ones(2, dtype=torch.bfloat16).sum().dtype
        starts = threading.Thread.start, multiprocessing.process.BaseProcess.start
        flags = torch.backends.mha.get_fastpath_enabled(), torch.get_autocast_dtype("cuda")
        return train(), summed, starts, flags, _get_current_dispatch_mode_stack()

    before = state()
    with pytest.raises(KeyError), ExitStack() as stack:
        stack.enter_context(reproducible())
        with reproducible(float64=False):
            assert train() == trained
        assert train() == trained
        raise KeyError
    assert state() == before


# Captures


@pytest.mark.slow
def test_captures_of_reproducible_runs_are_equal_and_pass_their_audits(tmp_path, trained):
    with fpsim.torch.capture(tmp_path / "a"), reproducible():
        assert train() == trained
    with reproducible(float64=False), fpsim.torch.capture(tmp_path / "b"):
        assert train() == trained
    audit = fpsim.torch.audit(tmp_path / "a", against=tmp_path / "b")
    assert (audit.verdict, audit.difference, audit.run["flags"]["reproducible"]) == ("rounding", None, True)


@pytest.mark.parametrize(("error", "verdict"), [(0, "rounding"), (1e-4, "not-rounding")])
def test_an_audit_accepts_the_modes_own_products_and_no_others(tmp_path, error, verdict):
    torch.manual_seed(0)
    scales = torch.tensor([60.0] + [1.0] * 63)
    a, b = torch.randn(50, 64) * scales, torch.randn(64, 50) / scales[:, None]
    spoiled = Faulty(aten.mm.default, lambda result, *args: result * (1 + error))
    with reproducible(), spoiled, fpsim.torch.capture(tmp_path / "run"):
        product = a @ b
    assert fpsim.torch.audit(tmp_path / "run").verdict == verdict
    with Faulty(aten.mm.default, lambda *args: product.clone()), fpsim.torch.capture(tmp_path / "native"):
        a @ b
    assert fpsim.torch.audit(tmp_path / "native").verdict != "rounding"
