"""The pinned trainings of the reproducible mode. The GPUs here are stand-ins that compute on the CPU."""

import json
import sys

import pytest

from fpsim import InputError
from fpsim.verify import suite, verification
from fpsim.verify.checks import trainings
from fpsim.verify.recordings.json_file import decode, encode, write
from tests.verify import stand_in

ENTRIES = [entry for entry in suite.SUITE["torch"] if entry.check == "training"]
PINS = json.loads(trainings.PINS.read_text())


def verified(patch, entries):
    patch.setattr(verification, "SUITE", {"torch": entries})
    patch.setattr(verification, "REFERENCE_CHECKS", {})
    patch.setattr("fpsim.verify.measuring.Worker", stand_in.InProcessWorker)
    return verification.verify()


@pytest.fixture(scope="module")
def live():
    pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        return verified(patch, ENTRIES)


def replayed(live, path, change):
    """The replay of a recording in which `change` has edited the outputs of the CPU's second training."""
    recording = json.loads(json.dumps(live.recording))
    observations = recording["backends"][0]["observations"]
    recorded = next(each for each in observations if each["title"] in trainings.CPU_ENTRIES)["cases"][1]
    recorded |= encode(change(decode(recorded).copy()))
    write(path, recording)
    return verification.replay(path)


@pytest.mark.slow
def test_the_cpu_gives_the_pins_by_both_ways_and_an_absent_gpu_is_not_run(live):
    assert stand_in.titles(live, "pass") >= trainings.CPU_ENTRIES.keys() and live.passed, live.outcomes
    for kind in ("CUDA", "MPS"):
        outcomes = {(each.status, each.detail) for each in live.outcomes if kind in each.check}
        found = live.setups[0]["devices"][kind.lower()]
        assert outcomes == {("pass", "") if found else ("not run", f"PyTorch finds no {kind} device")}


@pytest.mark.slow
def test_a_recording_replays_without_pytorch(live, tmp_path, monkeypatch):
    for name in ("torch", "fpsim.torch.reproducing.trainings"):
        monkeypatch.setitem(sys.modules, name, None)
    assert replayed(live, tmp_path / "r.json", lambda outputs: outputs).outcomes == live.outcomes


@pytest.mark.slow
@pytest.mark.parametrize(("byte", "said"), [(0, "the initial weights differ"), (13, "step 1 is the first to differ")])
def test_a_tampered_recording_fails_at_its_first_wrong_step(live, tmp_path, byte, said):
    def tamper(outputs):
        outputs[byte:] ^= 1
        return outputs

    (failure,) = [each for each in replayed(live, tmp_path / "r.json", tamper).outcomes if each.status == "fail"]
    assert said in failure.detail and "training=convolutional" in failure.detail


@pytest.mark.slow
def test_a_recording_that_lacks_a_step_is_refused(live, tmp_path):
    with pytest.raises(InputError, match="not a valid recording"):
        replayed(live, tmp_path / "r.json", lambda outputs: outputs[:-6])


def test_one_gpu_of_each_kind_is_run_and_the_wrong_one_is_named(monkeypatch):
    torch = pytest.importorskip("torch")
    ran = []

    def train(name, device, *, float64):
        ran.append(device)
        return [*PINS[name][:-1], "0000 0000 0000"] if device == "cuda:2" else PINS[name]

    monkeypatch.setattr("fpsim.torch.reproducing.trainings.train_reproducibly", train)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["stand-in A", "stand-in A", "stand-in B"].__getitem__)
    (outcome,) = verified(monkeypatch, [entry for entry in ENTRIES if entry.title.endswith("CUDA")]).outcomes
    assert set(ran) == {"cuda:0", "cuda:2"}
    assert outcome.status == "fail" and outcome.detail.startswith("on stand-in B, step 2 is the first to differ")


@pytest.mark.slow
@pytest.mark.parametrize("name", trainings.NAMES)
def test_the_adversary_gives_the_pins_and_native_pytorch_does_not(name):
    torch = pytest.importorskip("torch")
    from fpsim.torch.reproducing.trainings import train, train_reproducibly
    from tests.pytorch.reproducing.adversary import adversary

    with adversary():
        assert train_reproducibly(name, "cpu", float64=True) == PINS[name]
    assert len({*PINS[name], *train(name, torch.device("cpu"))}) == 2 * len(PINS[name])
