"""Compiled code keeps its bits under a capture, and is judged against its own ops. No test needs a C++ compiler."""

import pytest

import fpsim
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.records import COMPILED

torch = pytest.importorskip("torch")
nn = torch.nn
from torch._decomp import get_decompositions  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._functorch.aot_autograd import make_boxed_func  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.slow
aten = torch.ops.aten


class Model(nn.Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.first = nn.Linear(5, 6)
        self.block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.GELU())
        self.middle, self.calls = middle, []

    def forward(self, x):
        self.calls.append(None)
        return self.block(self.middle(self.first(x)))


def by_other_formulas(edit=lambda graph: graph):
    """A correct backend with its own roundings, which has one node of autograd as Inductor does."""
    formulas = get_decompositions([aten.gelu, aten.gelu_backward, aten._native_batch_norm_legit_functional])
    forward, backward = (lambda graph, _: make_boxed_func(graph)), (lambda graph, _: make_boxed_func(edit(graph)))
    return aot_autograd(fw_compiler=forward, bw_compiler=backward, decompositions=formulas)


def scaling(factor):
    return lambda graph, _: lambda *args: [factor * result for result in graph(*args)]


def with_wrong_gradient(graph):
    def run(*args):
        return [-x if x is not None and x.shape == (6, 6) else x for x in graph(*args)]

    return run


def forgetting_buffers(graph, _):
    return lambda *args: graph(*(x if x.requires_grad else x.clone() for x in args))


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def only_block(model, backend):
    model.block = torch.compile(model.block, backend=backend)
    return model


def in_function(model, backend):
    return torch.compile(lambda x: model(x).sin(), backend=backend)


def train(compiling, backend, *middle, dtype=torch.float32, steps=1):
    """Everything that the script can see afterwards."""
    torch.manual_seed(0)
    model = Model(*middle).to(dtype)
    compiled, optimizer = compiling(model, backend), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        result = compiled(torch.randn(8, 5).to(dtype))
        result.square().sum().backward()
        optimizer.step()
    return [result, *model.state_dict().values(), torch.rand(1), torch.tensor(len(model.calls))]


@pytest.fixture
def path(tmp_path):
    torch._dynamo.reset()
    yield tmp_path / "run.fpsim"
    torch._dynamo.reset()


def audited(path, *args, **options):
    plain = train(*args, **options)
    with fpsim.torch.capture(path):
        captured = train(*args, **options)
    assert all(map(torch.equal, plain, captured))
    return fpsim.torch.audit(path)


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize(
    ("compiling", "dtype"), [(whole, torch.float32), (in_place, torch.bfloat16), (in_function, torch.float32)]
)
def test_a_correct_backend_keeps_its_bits_and_is_rounding(path, compiling, dtype):
    audit = audited(path, compiling, by_other_formulas(), dtype=dtype, steps=2)
    assert audit.verdict == "rounding"
    assert any("of the size of" in each.cause for each in audit.findings if each.op == COMPILED)
    records = list(Capture(path))
    wanted = [(step, phase, "") for step in (0, 1) for phase in ("forward", "backward")]
    assert [(each.step, each.phase, each.module) for each in records if each.op == COMPILED] == wanted
    products = {(each.module, each.args[2].name) for each in records if each.op == "aten.addmm.default"}
    assert products == {("first", "first.weight"), ("block.0", "block.0.weight")}
    assert {each.module for each in records if each.op == "aten.gelu_backward.default"} == {"block.2"}


@pytest.mark.parametrize(
    ("backend", "dtype", "phase", "named"),
    [
        (scaling(2), torch.bfloat16, "forward", "result 0 is off by 1 of its size"),
        (scaling(1.001), torch.float32, "forward", "result 0 is off by 0.001 of its size"),
        (scaling(torch.nan), torch.float32, "forward", "result 0 is not finite"),
        (by_other_formulas(with_wrong_gradient), torch.bfloat16, "backward", "the gradient of block.0.weight"),
        (forgetting_buffers, torch.float32, "forward", "block.1."),
    ],
)
def test_a_miscompilation_is_found_and_placed(path, backend, dtype, phase, named):
    with fpsim.torch.capture(path):
        train(only_block, backend, dtype=dtype)
    found = fpsim.torch.audit(path).first
    assert (found.verdict, found.op, found.module, found.phase) == ("not-rounding", COMPILED, "block", phase)
    assert named in found.cause and "torch.compile" in found.fix


def test_a_compiled_run_compares_with_an_eager_one(path):
    eager = path.with_stem("eager")
    with fpsim.torch.capture(eager):
        train(lambda model, _: model, None)
    for backend, verdict in [(by_other_formulas(), "rounding"), (scaling(2), "not-rounding")]:
        with fpsim.torch.capture(path):
            train(only_block, backend)
        assert fpsim.torch.audit(eager, against=path).verdict == verdict


def test_a_long_sum_in_a_plain_loop_is_rounding_and_one_that_drops_terms_is_not(path):
    x = torch.rand(20_000, generator=torch.Generator().manual_seed(0))
    for terms, verdict in [(x, "rounding"), (x[20:], "not-rounding")]:
        total = torch.tensor(terms.numpy().cumsum()[-1])
        with fpsim.torch.capture(path):
            torch.compile(lambda x: x.sum(), backend=lambda *_, total=total: lambda x: [total])(x)
        assert total != x.sum() and fpsim.torch.audit(path).verdict == verdict


def after_a_break(x):
    torch._dynamo.graph_break()
    return checkpoint(torch.tanh, x, use_reentrant=False)


def test_graph_breaks_and_checkpoints_are_judged(path):
    assert audited(path, whole, "eager", after_a_break).verdict == "rounding"
    assert sum(each.op == COMPILED for each in Capture(path)) == 6


def drawing_otherwise(graph, _):
    return lambda *args: (torch.rand(1), graph(*args))[1]


def changing_an_input(x):
    torch._dynamo.graph_break()
    return x.relu_()


@pytest.mark.parametrize(
    ("backend", "middle", "reason"),
    [
        (drawing_otherwise, nn.Dropout(0.5), "draws its own random numbers"),
        ("eager", changing_an_input, "gradients cannot be judged"),
    ],
)
def test_what_cannot_be_judged_is_undecided(path, backend, middle, reason):
    audit = audited(path, whole, backend, middle)
    assert audit.verdict == "undecided"
    assert reason in (audit.incomplete or audit.unjudged[0].reason)


def test_an_extensions_op_is_not_run_twice(path):
    calls = []

    @torch.library.custom_op("fpsim_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.clone()

    counted.register_fake(torch.empty_like)
    with fpsim.torch.capture(path):
        torch.compile(lambda x: counted(x).sin(), backend="eager")(torch.ones(2))
    assert len(calls) == 1 and "it calls fpsim_tests.counted" in fpsim.torch.audit(path).incomplete


def test_code_that_was_compiled_earlier_is_judged_and_runs_on_afterwards(path):
    compiled, x = torch.compile(lambda x: x.exp(), backend=scaling(2)), torch.ones(3)
    before = compiled(x)
    with fpsim.torch.capture(path):
        during = compiled(x)
    assert before.tolist() == during.tolist() == compiled(x).tolist() == (2 * x.exp()).tolist()
    assert fpsim.torch.audit(path).verdict == "not-rounding"


def test_a_selection_never_passes_compiled_code_unjudged(path):
    with fpsim.torch.capture(path, steps=[1]):
        train(whole, scaling(2), steps=3)
    assert {each.step for each in Capture(path) if each.op == COMPILED} == {1}
    with fpsim.torch.capture(path, modules="block"):
        train(whole, scaling(2))
    assert "only if all of its operations are captured" in fpsim.torch.audit(path).incomplete
