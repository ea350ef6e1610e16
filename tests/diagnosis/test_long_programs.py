"""Programs in which errors cancel or build on each other, so that their noise has to be measured."""

import ml_dtypes
import numpy as np
import pytest

import fpsim
from benchmarks.corpus.long_programs import PRODUCTS, training, transformer
from fpsim.diagnosis.diagnosing import judge
from fpsim.diagnosis.subjects import programs
from tests.oracles import normal

BLOCK_SHAPES = [(3, 16, 48), (3, 16, 16), (3, 16, 64), (3, 64), (3, 64, 16)]
MODEL = (normal((12, 16)), *(normal(shape, seed) / 4 for seed, shape in enumerate(BLOCK_SHAPES, 1)))
NETWORK = normal((16, 12)), normal((16, 4), 1), normal((12, 16), 2) / 4, normal((16, 4), 3) / 4


def verdicts(*arguments, **options):
    return [finding.verdict for finding in fpsim.diagnose(*arguments, **options).findings]


def five_steps(x, target, weight):
    mean = square = 0
    for step in range(1, 6):
        gradient = x.T @ (np.tanh(x @ weight) - target) / len(x)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight = weight - 0.1 * (mean / (1 - 0.9**step)) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weight


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_optimiser_steps_do_not_excuse_zeros(dtype):
    inputs = [x.astype(dtype) / 3 for x in (normal((32, 12)), normal((32, 4), 1), normal((12, 4), 2))]
    right, epsilon = five_steps(*inputs), np.finfo(dtype).eps
    diagnosis = fpsim.diagnose(five_steps, *inputs, got=[right, 0 * right, right + 2000 * epsilon])
    assert [finding.verdict for finding in diagnosis.findings] == ["rounding", "not-rounding", "not-rounding"]
    assert diagnosis.findings[0].hidden_bug < 10_000 * epsilon
    assert judge(five_steps, *inputs, got=0 * right)[1].verdict == "not-rounding"


@pytest.mark.slow
def test_the_measured_noise_is_that_of_real_runs():
    """Real runs under stochastic rounding, with shuffled sums, err by a little less than is measured."""
    diagnosis = fpsim.diagnose(transformer, *MODEL, got=transformer(*MODEL))
    exact = transformer(*(x.astype(np.float64) for x in MODEL))
    stochastic = fpsim.Arithmetic("binary32", "stochastic")
    runs = [fpsim.evaluate(transformer, *MODEL, arithmetic=stochastic, order="shuffle", seed=s).value for s in range(4)]
    shares = np.abs(runs - exact) / diagnosis.tolerance.elementwise
    assert shares.max() < 1 and np.sqrt(np.mean(shares**2)) > 1 / 30


@pytest.mark.slow
def test_tf32_does_not_excuse_a_transformer():
    def on_tf32(a, b):
        return fpsim.quantize(a, arithmetic="tf32") @ fpsim.quantize(b, arithmetic="tf32")

    right = transformer(*MODEL, times=PRODUCTS["loop"])
    got = [
        right,
        transformer(*MODEL, times=on_tf32),
        transformer(*MODEL, bug="mask one place off"),
        normal((12, 16), 9),
    ]
    got += [right + 1e-3 * normal((12, 16), 9), transformer(*MODEL, bug="wrong divisor")]
    findings = fpsim.diagnose(transformer, *MODEL, got=got).findings
    assert [each.verdict for each in findings] == ["rounding", "lower-precision", *["not-rounding"] * 4]
    assert findings[1].mechanism == "inputs rounded to tf32" and 'input_precision="ieee"' in findings[1].fix
    assert findings[-1].suspects == ("every variance was divided by n - 1",)


def logistic(x):
    for _ in range(60):
        x = 3.9 * x * (1 - x)
    return x


def tent(x):
    for _ in range(40):
        x = 1.9 * np.where(x < 0.5, x, 1 - x)
    return x


@pytest.mark.slow
@pytest.mark.parametrize("function", [logistic, tent, lambda x: np.sin(x * 3e8)], ids=["logistic", "tent", "sine"])
def test_where_rounding_could_do_anything(function):
    x = np.linspace(0.1, 0.8, 50, dtype=np.float32)
    simulated, exact = fpsim.evaluate(function, x).value, function(x.astype(np.float64)).astype(np.float32)
    findings = fpsim.diagnose(function, x, got=[simulated, exact, 0 * x, x[::-1]]).findings
    assert [each.verdict for each in findings] == ["rounding", "rounding", "undecided", "undecided"]
    assert "could do almost anything" in findings[-1].fix and "too wide to rule out" in str(findings[-1])


@pytest.mark.slow
def test_errors_that_build_on_each_other_are_rounding():
    def grown(x):
        for _ in range(100):
            x = x + x * 0.2
        return x

    def stalled(x):
        for _ in range(400):
            x = x + 2e-8
        return x

    x = 1 + np.abs(normal(40))
    by_another_route = x.copy()
    for _ in range(100):
        by_another_route *= np.float32(1.2)
    assert verdicts(grown, x, got=[by_another_route, by_another_route * np.float32(1.001)]) == [
        "rounding",
        "not-rounding",
    ]
    assert verdicts(stalled, x, got=[np.nextafter(x, 9), x + np.float32(1e-3)]) == ["rounding", "not-rounding"]


@pytest.mark.slow
def test_a_gradient_near_a_kink_may_go_either_way():
    x, target, first, second = (each.copy() for each in NETWORK)
    first[-1, 0] -= (x[0].astype(float) @ first[:, 0]) / x[0, -1]
    results = []
    for side in (-np.inf, np.inf):
        moved = first.astype(float)
        moved[-1, 0] += np.sign(side) * 2e-7 / abs(x[0, -1])
        results.append(training(x.astype(float), target, moved, second).astype(np.float32))
    assert np.abs(results[0] - results[1]).max() > 1e-4
    wrong = training(x, target, first, second, bug="wrong rate")
    assert verdicts(training, x, target, first, second, got=[*results, wrong]) == [
        "rounding",
        "rounding",
        "not-rounding",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pytorch_in_sixteen_bits_is_no_bug(dtype):
    torch = pytest.importorskip("torch")
    from benchmarks.corpus.long_programs import pytorch_training

    inputs = [torch.tensor(x).to(getattr(torch, dtype)) for x in NETWORK]
    got = pytorch_training(torch, *(x.clone() for x in inputs), mixed=False, fused=True)
    # Adam's second moments underflow in binary16, after which anything can happen.
    assert verdicts(training, *inputs, got=got) == ["rounding" if dtype == "bfloat16" else "undecided"]


@pytest.mark.slow
def test_a_program_too_large_to_measure_clears_only_small_errors(monkeypatch):
    monkeypatch.setattr(programs, "LARGEST_MEASURED_STEP", 10)
    inputs = normal((32, 12)), normal((32, 4), 1), normal((12, 4), 2)
    right = five_steps(*inputs)
    found = verdicts(five_steps, *inputs, got=[right, 0 * right, right.astype(ml_dtypes.bfloat16).astype(np.float32)])
    assert found[0] == "rounding" and "rounding" not in found[1:]


def kalman(readings, motion, sensor, covariance):
    state, states = np.zeros_like(sensor), []
    for reading in readings:
        state, covariance = motion @ state, motion @ covariance @ motion.T + 0.01 * np.eye(4, dtype=np.float32)
        seen = covariance @ sensor
        gain = seen / (sensor @ seen + 0.5)
        state, covariance = state + gain * (reading - sensor @ state), covariance - gain[:, None] * seen
        states.append(state)
    return np.stack(states)


def conjugate_gradients(matrix, residual):
    x, direction, size = 0 * residual, residual, residual @ residual
    for _ in range(12):
        image = matrix @ direction
        step = size / (direction @ image)
        x, residual = x + step * direction, residual - step * image
        direction, size = residual + (residual @ residual) / size * direction, residual @ residual
    return x


def k_means(points, centres):
    for _ in range(4):
        distances = ((points[:, None] - centres) ** 2).sum(-1)
        members = np.where(distances.argmin(1)[:, None] == np.arange(4), np.ones_like(distances), 0)
        centres = members.T @ points / members.sum(0)[:, None]
    return centres


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_unstable_programs_in_bfloat16_are_no_bug(seed):
    """Each step is rounded to bfloat16, in an order that the diagnosis does not try there."""
    square = normal((24, 24), seed)
    for function, *given in (
        (kalman, normal(30, seed), 0.98 * np.linalg.qr(square[:4, :4])[0], square[5, :4], np.eye(4)),
        (conjugate_gradients, square @ square.T / 24 + np.eye(24) / 10, square[0]),
        (k_means, normal((200, 6), seed), square[:4, :6] / 2),
    ):
        inputs = [x.astype(ml_dtypes.bfloat16) for x in given]
        got = fpsim.evaluate(function, *inputs, order="simd:lanes=8").value.astype(ml_dtypes.bfloat16)
        assert verdicts(function, *inputs, got=got)[0] in ("rounding", "undecided"), function.__name__


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_conjugate_gradients_in_pytorch_lands_where_a_bug_would_and_is_none(seed):
    torch = pytest.importorskip("torch")
    square = normal((24, 24), seed)
    inputs = [torch.tensor(x).bfloat16() for x in (square @ square.T / 24 + np.eye(24) / 10, normal(24, seed + 9))]
    assert verdicts(conjugate_gradients, *inputs, got=conjugate_gradients(*inputs)) == ["rounding"]
