"""`fpsim.torch.simulate`, against fpsim's own operations bit for bit, and against PyTorch in float64."""

import json
from collections import Counter

import numpy as np
import pytest

import fpsim
from tests.oracles import normal_tensor as normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack  # noqa: E402

from fpsim.gpu import cuda_math  # noqa: E402
from fpsim.torch import simulate  # noqa: E402
from tests import torch_models  # noqa: E402

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def same(tensor, expected):
    expected = expected.detach().double().numpy() if torch.is_tensor(expected) else expected
    return np.array_equal(tensor.detach().double().numpy(), expected)


def distance(got, wanted):
    got, wanted = (torch.cat([x.detach().double().flatten() for x in side]) for side in (got, wanted))
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("device", "dtype", "tf32", "order"),
    [
        ("h100", BF16, False, "tensor-core"),
        ("v100", F16, False, "tensor-core"),
        ("a100", F32, True, "tensor-core"),
        ("h100", F16, True, "tensor-core"),
        ("h100", F32, False, "sequential"),
        ("h100", torch.float64, True, "sequential"),
    ],
)
def test_products_and_their_gradients_are_fpsims(device, dtype, tf32, order):
    x, weight, bias, grad = (normal(*shape, dtype=dtype) for shape in ((5, 700), (9, 700), (9,), (5, 9)))
    with simulate(device, tf32=tf32):
        y = functional.linear(x.requires_grad_(), weight.requires_grad_(), bias)
        y.backward(grad)
    options = {"storage": dtype, "result_format": dtype, "order": order, "device": device}
    wide = torch.promote_types(dtype, F32)
    unbiased = torch.tensor(fpsim.matmul(x, weight.T, **options | {"result_format": wide}).value)
    assert same(y, (unbiased + bias).to(dtype))
    small = {"order": "sliced"} if (dtype, order) == (F32, "sequential") else {}
    assert same(x.grad, fpsim.matmul(grad, weight, **options | small).value)
    assert same(weight.grad, fpsim.matmul(grad.T, x, **options).value)


def test_tf32_inputs_round_with_ties_away():
    tie = torch.tensor([[1 + 2.0**-11]])
    with simulate(tf32=True):
        assert (tie @ torch.ones(1, 1)).item() == 1 + 2.0**-10


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_every_variant_of_a_product_is_simulated(context):
    a, b, c = normal(4, 64), normal(64, 6, seed=1), normal(4, 6, seed=2)
    plain = fpsim.matmul(a, b, order="tensor-core").value
    added = plain + c.numpy()
    with simulate(tf32=True) as report, context():
        out = torch.empty(0)
        assert torch.mm(a, b, out=out) is out
        products = [out, a @ b, functional.linear(a, b.T), torch.einsum("ik,kj->ij", a, b), (a[None] @ b[None])[0]]
        sums = [c.clone().addmm_(a, b), torch.addmm(c, a, b, out=torch.empty(6, 4).T)]
    assert all(same(x, plain) for x in products)
    assert all(same(x, added) for x in sums)
    assert not report.native


def test_foreach_and_in_place_steps_are_simulated():
    x = normal(4000)
    expected = cuda_math.call("tanh", x.numpy(), device="h100")
    listed, alone = [x[:1000].clone(), x[1000:].clone()], x.clone()
    with simulate():
        fresh = torch._foreach_tanh(listed)
        torch._foreach_tanh_(listed)
        alone.tanh_()
    assert all(same(y, expected) for y in (torch.cat(fresh), torch.cat(listed), alone))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("sum", lambda x: x.sum(), {}),
        ("sum", lambda x: x.sum(0), {"axis": 0}),
        ("mean", lambda x: x.mean(1), {"axis": 1}),
        ("var", lambda x: x.var(1), {"axis": 1, "ddof": 1}),
        ("std", lambda x: x.std(), {"ddof": 1}),
        ("cumsum", lambda x: x.cumsum(1), {}),
        ("softmax", lambda x: x.softmax(1), {}),
        ("log_softmax", lambda x: x.log_softmax(0), {"axis": 0}),
        ("layer_norm", lambda x: functional.layer_norm(x, x.shape[1:]), {}),
    ],
)
def test_reductions_follow_cudas_kernels(name, function, options, dtype):
    x = normal(12, 600, dtype=dtype)
    with simulate("a100") as report:
        y = function(x)
    result = fpsim.evaluate(name, x, order="torch", device="a100", **options)
    assert same(y, result.value) and {entry.evidence for entry in report.simulated} == {result.evidence}


def test_an_unsettled_kernel_states_its_fallback():
    x = normal(300)
    torch.use_deterministic_algorithms(True)
    try:
        with simulate() as report:
            y = x.cumsum(0)
    finally:
        torch.use_deterministic_algorithms(False)
    [entry] = report.simulated
    assert same(y, np.cumsum(x.numpy()))
    assert entry.evidence == "model"
    assert "unknown" in entry.method


SCATTERS = {
    "index_add": lambda x, index: torch.ones(3).index_add(0, index, x),
    "scatter_add_": lambda x, index: torch.ones(3).scatter_add_(0, index, x),
    "gather's backward": lambda x, index: torch.func.vjp(lambda y: y.gather(0, index), torch.ones(3))[1](x)[0] + 1,
}


@pytest.mark.parametrize("name", SCATTERS)
def test_the_seed_decides_the_order_of_atomics(name):
    x, index = normal(3000), torch.arange(3000) % 3

    def run(seed):
        with simulate(seed=seed):
            return tuple(SCATTERS[name](x, index).tolist())

    results = [run(seed) for seed in (0, 0, 1, 2)]
    assert results[0] == results[1]
    assert len(set(results)) == 3
    assert np.allclose(results, 1 + x.double().reshape(-1, 3).sum(0).numpy(), atol=1e-3)


def test_half_atomics_round_every_addition():
    with simulate():
        total = torch.zeros(1, dtype=BF16).index_add(0, torch.zeros(1000, dtype=int), torch.ones(1000, dtype=BF16))
    assert total.item() == 256


def test_deterministic_algorithms_have_no_atomics():
    x, index = normal(3000), torch.arange(3000) % 3
    torch.use_deterministic_algorithms(True)
    try:
        with simulate(seed=5):
            total = torch.zeros(3).index_add(0, index, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert same(total, fpsim.scatter_add(x, index, size=3).value)


def in_order(rows):
    return sum(rows.float(), torch.zeros(rows.shape[1:]))


@pytest.mark.parametrize("count", [500, 3100])
def test_embedding_backward_sums_chunks_or_sorted_runs(count):
    dtype = BF16 if count <= 3072 else F32
    table, grad, index = normal(600, 3, dtype=dtype), normal(count, 3, dtype=dtype), torch.arange(count) ** 2 % 7 % 4
    with simulate(seed=count):
        functional.embedding(index, table.requires_grad_(), padding_idx=2).backward(grad)
    expected = torch.zeros_like(table)
    for row in (0, 1, 3):
        if count <= 3072:
            for rows, chosen in zip(grad.split(32), index.split(32), strict=True):
                expected[row] += in_order(rows[chosen == row]).to(dtype)
        else:
            expected[row] = in_order(torch.stack([in_order(run) for run in grad[index == row].split(10)]))
    assert same(table.grad, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", torch_models.MODELS)
@pytest.mark.parametrize(
    ("dtype", "tf32", "low", "high"), [(F32, False, 0, 1e-5), (F32, True, 1e-5, 0.03), (BF16, False, 1e-4, 0.2)]
)
def test_a_training_step_is_simulated_whole_and_is_near_float64(name, dtype, tf32, low, high):
    model, x = torch_models.build(name, dtype)
    reference = torch_models.build(name, dtype)[0].double()
    wanted = torch_models.train_step(reference, x.double() if x.is_floating_point() else x)
    with simulate(tf32=tf32) as report:
        loss = torch_models.train_step(model, x, torch_models.adam(model))
    assert not report.native
    assert distance([loss], [wanted]) < high
    assert low < distance([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()]) < high


@pytest.mark.parametrize("name", torch_models.MODELS)
def test_inference_takes_no_fused_path(name):
    model, x = torch_models.build(name)
    with torch.inference_mode():
        native = model.eval()(x)
        with simulate(tf32=True) as report:
            y = model(x)
    assert not report.native
    assert 1e-5 < distance([y], [native]) < 1e-2


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_adams_variants_are_simulated(options):
    (model, x), (reference, _) = torch_models.build("lstm"), torch_models.build("lstm")
    torch_models.train_step(reference, x, torch_models.adam(reference))
    with simulate(tf32=False) as report:
        torch_models.train_step(model, x, torch_models.adam(model, **options))
    assert not report.native
    assert distance(model.parameters(), reference.parameters()) < 1e-6


def test_batch_norm_updates_its_running_statistics_once():
    norm, reference, x = nn.BatchNorm2d(3), nn.BatchNorm2d(3), normal(4, 3, 5, 5) + 2
    reference(x)
    with simulate():
        norm(x)
    assert distance(norm.buffers(), reference.buffers()) < 1e-6


@pytest.mark.parametrize(("device", "options", "half"), [("cuda", {}, F16), ("cpu", {}, BF16)])
def test_autocast_casts_as_cudas_does(device, options, half):
    x, weight = normal(4, 32), normal(8, 32).requires_grad_()
    with simulate() as report, torch.autocast(device, **options):
        y = functional.linear(x, weight)
        widened = [y.softmax(-1), functional.layer_norm(y, (8,)), y.sum(), y.cumsum(0), y.exp(), y**2]
        assert y.sum(dtype=half).dtype == torch.mv(x, x[0]).dtype == half
    assert same(y, fpsim.matmul(x, weight.T, storage=half, result_format=half, order="tensor-core").value)
    assert {z.dtype for z in widened} == {F32}
    assert not report.native
    widened[1].sum().backward()
    assert weight.grad.dtype == F32


def global_state():
    with torch.autocast("cpu"):
        softmax_type = torch.ones(2, dtype=BF16).softmax(0).dtype
    flags = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    return flags, softmax_type, torch.autocast.__init__, _get_current_dispatch_mode_stack()


def test_an_error_is_pytorchs_own_and_leaves_no_state_behind():
    before = global_state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), simulate():
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert global_state() == before


def test_the_inner_simulation_takes_over():
    a, before = normal(8, 64), global_state()
    with simulate() as outer:
        with simulate(tf32=True) as inner:
            narrow = a @ a.T
        wide = a @ a.T
    assert same(narrow, fpsim.matmul(a, a.T, order="tensor-core").value)
    assert same(wide, fpsim.matmul(a, a.T).value)
    assert outer.simulated.total() == inner.simulated.total() == 1
    assert global_state() == before


def test_a_device_that_lacks_a_format_is_refused():
    with pytest.raises(fpsim.InputError, match="v100 has no tensor core for tf32"):
        simulate("v100", tf32=True)
    with pytest.raises(fpsim.InputError, match="t4 has no tensor core for bfloat16"), simulate("t4"):
        torch.ones(2, 2, dtype=BF16) @ torch.ones(2, 2, dtype=BF16)


@pytest.mark.parametrize("options", [{"device": "h900"}, {"tf32": "yes"}, {"seed": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(fpsim.InputError, match=next(iter(options))):
        simulate(**options)


def test_the_report_says_what_was_not_simulated():
    x = normal(4, 4)
    with simulate(tf32=True) as report:
        torch.linalg.qr(functional.dropout(x @ x).relu())
        (x.half() * 1000).exp()
    assert {entry.op for entry in report.native} == {"linalg_qr", "bernoulli_"}
    assert report.exact >= Counter(relu=1)
    assert report.overflow == "exp"
    assert all(words in str(report) for words in ("Only plausible: bernoulli_ (1), linalg_qr (1), mm (1)", "tf32"))
    assert str(report).startswith(f"Simulated h100, tf32, seed 0: {report.faithful.total()} of 7 calls")
    assert report.approximate == Counter(exp=1)
    assert json.loads(json.dumps(report.to_dict()))["simulated"][0]["op"] == "mm"


@pytest.mark.slow
@pytest.mark.parametrize(("capture_first", "tf32"), [(False, False), (True, False), (True, True)])
def test_a_capture_in_either_nesting_is_marked_and_audits_as_its_arithmetic(tmp_path, capture_first, tf32):
    model, x = torch_models.build("gpt")
    with simulate(tf32=tf32):
        alone = torch_models.train_step(model, x)
    path = tmp_path / "run.fpsim"
    contexts = [simulate(tf32=tf32), fpsim.torch.capture(path, model)]
    outer, inner = reversed(contexts) if capture_first else contexts
    with outer, inner:
        loss = torch_models.train_step(model, x)
    audit = fpsim.torch.audit(path)
    assert same(loss, alone)
    assert "simulated by fpsim (h100" in str(audit)
    assert audit.verdict == ("lower-precision" if tf32 else "rounding")
    assert all("mm" in finding.op for finding in audit.findings if finding.verdict != "rounding")


@pytest.mark.parametrize("tf32", [False, True])
def test_a_product_past_the_size_limits_has_the_same_bits_in_chunks(monkeypatch, tf32):
    a, b, c = normal(3, 7, 20), normal(3, 20, 9, seed=1), normal(9, seed=2)

    def products():
        with simulate(tf32=tf32) as report:
            results = [c.baddbmm(a, b), a[0] @ b[0], functional.conv1d(b, a.mT, c[:3], stride=2)]
        assert not report.native
        return results

    whole = products()
    monkeypatch.setattr(fpsim.limits, "MATRIX_PRODUCTS", 150)
    assert all(map(same, products(), whole))


def test_what_cannot_be_cut_is_refused_and_not_run_natively(monkeypatch):
    monkeypatch.setattr(fpsim.limits, "ELEMENTS", 100)
    with pytest.raises(fpsim.InputError, match="convolution cannot be simulated: too many"), simulate():
        functional.conv1d(torch.ones(1, 1, 50), torch.ones(1, 1, 5))


def test_scalars_and_empty_tensors():
    one, first = torch.tensor(1.5), torch.tensor(0)
    with simulate() as report:
        assert one.index_add(0, first, one) == one.scatter_add(0, first, one) == 3
        assert functional.group_norm(torch.ones(0, 4, 2), 2).shape == (0, 4, 2)
        assert (torch.ones(2, 0) @ torch.ones(0, 2)).tolist() == [[0, 0], [0, 0]]
    assert not report.native


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_basic_ops_have_the_bits_and_the_report_of_their_programs(dtype, monkeypatch):
    limits = torch.finfo(dtype)
    x = torch.tensor([0, limits.tiny / 8, limits.tiny, limits.eps / 2, 0.1, 1, 3, limits.max, torch.inf], dtype=dtype)
    x = torch.cat([x, -x, torch.randn(50, dtype=dtype)])

    def run():
        with simulate() as report:
            a, b = x.cuda()[:, None], x.cuda()
            results = [a + b, a - b, a * b, a / b, *(op(a.repeat(1, len(x)), b) for op in in_place)]
            return [
                each.cpu().nan_to_num(7, torch.inf, -torch.inf).numpy().tobytes() for each in results
            ], report.to_dict()

    in_place = torch.Tensor.add_, torch.Tensor.sub_, torch.Tensor.mul_, torch.Tensor.div_
    quick = run()
    monkeypatch.setattr("fpsim.torch.simulation.gpu.is_basic", lambda *_: False)
    assert run() == quick
