"""`train` on several ranks equals `train` on one."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from lecture_code import criteo, distributed, hardware, training
from lecture_code.cli import main
from lecture_code.criteo import writing
from lecture_code.distributed import LostRankError, ShardedDLRM, cost, launch, rank, world_size
from lecture_code.models.dlrm import DLRM, DLRMConfig
from lecture_code.training import memory
from lecture_code.training.checkpoint import Checkpoint
from lecture_code.training.stepping import make_sharded_backward
from tests.distributed import checks

# 152 rows leave 121 to train and 31 to validate. No batch splits in three, and the last has a single row.
ROWS = 152
ADAM = DLRMConfig(
    cardinalities=[3 + 7 * table % 31 for table in range(26)], embedding_dim=4, bottom_hidden=(8,),
    top_hidden=(8,), learning_rate=0.01, batch_size=5,
)  # fmt: skip
SPARSE = dataclasses.replace(ADAM, optimizer="sgd", sparse_gradients=True, learning_rate=0.1, batch_size=40)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--nproc-per-node"]

two_and_three = pytest.mark.parametrize("ranks", [2, 3])


def train(config, **options):
    return training.train(training.Options(config=config, **{"rows": ROWS, **options}))


def summary(config, options):
    return train(config, **options).summary()


def train_on(ranks, config, **options):
    return launch(summary, ranks, config, options)


def assert_same_files(one, other, atol=1e-5):
    """The weights, and the optimiser's state."""
    assert_close(load_file(one), load_file(other), atol=atol, rtol=1e-4)
    assert Checkpoint(one).position == Checkpoint(other).position


def gradients_of_a_step(fused):
    device = hardware.device()
    for interaction, batch_size in ("dot", 2), ("cat", 7), ("outer", 1):
        config = dataclasses.replace(ADAM, interaction=interaction, batch_size=batch_size, embedding_dim=2)
        torch.manual_seed(0)
        whole = DLRM(config).to(device)
        torch.manual_seed(0)
        model, batch = ShardedDLRM(config).to(device), criteo.synthetic(batch_size).to(device)
        assert torch.equal(model.embeddings.weight, model.embeddings.take(whole.embeddings.weight))
        assert len(model.embeddings.weight) < sum(config.cardinalities) / world_size() + max(
            config.cardinalities
        )
        logits = whole(batch.dense, batch.sparse)
        (expected := F.binary_cross_entropy_with_logits(logits, batch.labels)).backward()
        with distributed.counting() as sent:
            assert_close(make_sharded_backward(model, False, fused, torch.float32)(batch), expected)
        assert sent == cost.dlrm_step(config, world_size(), rank()).messages
        grads = {name: parameter.grad for name, parameter in whole.named_parameters()}
        grads["embeddings.weight"] = model.embeddings.take(grads["embeddings.weight"])
        assert_close({name: parameter.grad for name, parameter in model.named_parameters()}, grads)
        assert_close(model(batch.dense, batch.sparse), logits)


@two_and_three
def test_a_step_has_the_gradients_of_one_process_and_the_predicted_bytes(ranks):
    launch(lambda: [gradients_of_a_step(fused) for fused in (False, True)], ranks)


@two_and_three
@pytest.mark.parametrize("config", [ADAM, SPARSE], ids=["adam", "sparse"])
def test_a_run_equals_one_process(config, ranks, tmp_path):
    alone = train(config, epochs=2, steps=27, save=tmp_path / "alone")
    for result in train_on(ranks, config, epochs=2, steps=27, save=tmp_path / "split"):
        assert (result["steps"], result["validation_rows"], result["processes"]) == (alone.steps, 31, ranks)
        assert (result["loss"], result["auc"]) == pytest.approx((alone.loss, alone.auc), abs=1e-5)
    assert_same_files(tmp_path / "split", tmp_path / "alone")


def test_a_checkpoint_goes_from_one_process_to_three_to_two_and_back(tmp_path):
    path = tmp_path / "run"
    train(ADAM, steps=4, save=path)
    train_on(3, None, steps=9, resume=path, save=path)
    train_on(2, None, epochs=2, steps=27, resume=path, save=path)
    train(None, epochs=2, steps=30, resume=path, save=path)
    train(ADAM, epochs=2, steps=30, save=tmp_path / "unbroken")
    assert_same_files(path, tmp_path / "unbroken")


def test_fused_and_bfloat16_runs(tmp_path):
    alone = train(SPARSE, save=tmp_path / "alone")
    train_on(3, SPARSE, fused=True, precision="float32", save=tmp_path / "fused")
    assert_same_files(tmp_path / "fused", tmp_path / "alone")
    for options in {"fused": True}, {"precision": "bfloat16"}:
        result = train_on(2, SPARSE, **options)[0]
        assert 1e-7 < abs(result["loss"] - alone.loss) < 5e-3


def test_a_compiled_run(tmp_path):
    train(SPARSE, save=tmp_path / "alone")
    launch(summary, 2, SPARSE, {"compile": True, "save": tmp_path / "compiled"}, timeout=300)
    assert_same_files(tmp_path / "compiled", tmp_path / "alone")


def test_only_rank_0_writes_and_it_exports_the_whole_model(tmp_path):
    import onnxruntime
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run():
        return summary(SPARSE, {name: tmp_path / str(rank()) / name for name in outputs})

    outputs = "onnx", "profile", "save", "tensorboard"
    result, folder = launch(run, 2)[0], tmp_path / "0"
    assert list(tmp_path.iterdir()) == [folder] and (folder / "profile" / "trace.json").exists()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2, 3, 4]
    assert board.Scalars("validation/auc")[-1].value == pytest.approx(result["auc"])
    batch, session = criteo.synthetic(5), onnxruntime.InferenceSession(folder / "onnx")
    (logits,) = session.run(None, {"dense": batch.dense.numpy(), "sparse": batch.sparse.numpy()})
    assert_close(torch.tensor(logits), training.load_model(folder / "save")(batch.dense, batch.sparse))


def signalled(number, victim, path):
    """A run whose rank `victim` gets a signal in its third update."""
    step, calls = torch.optim.SGD.step, iter(range(1, 100))

    def interrupted(optimizer):
        if next(calls) == 3 and rank() == victim:
            os.kill(os.getpid(), number)
        step(optimizer)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.optim.SGD.step = interrupted
    train(SPARSE, save=path, save_every=0 if number == signal.SIGKILL else 600)


def test_ctrl_c_on_one_rank_stops_all_at_one_step(tmp_path):
    for error in launch(signalled, 3, signal.SIGINT, 2, tmp_path / "run", return_errors=True):
        assert isinstance(error, KeyboardInterrupt) and "after step 3" in str(error)
    train(SPARSE, steps=3, save=tmp_path / "alone")
    assert_same_files(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_last_checkpoint(victim, tmp_path):
    errors = launch(signalled, 3, signal.SIGKILL, victim, tmp_path / "run", return_errors=True)
    del errors[victim]
    for error in errors:
        assert isinstance(error, LostRankError) and "has died" in str(error) and "holds step 2" in str(error)
    train(SPARSE, steps=2, save=tmp_path / "alone")
    assert_same_files(tmp_path / "run", tmp_path / "alone")


def test_bad_input_on_one_rank_is_refused_on_all(tmp_path):
    for seed in 0, 1:
        writing.write_synthetic(tmp_path / f"{seed}.txt", ROWS, seed=seed)
    train(SPARSE, steps=1, save=(path := tmp_path / "run"))
    before = path.read_bytes()
    (tmp_path / "damaged").write_bytes(before[:-4] + b"\1\2\3\4")

    def refusals():
        for kind, words, options in [
            (OSError, "rank 1: .*missing.txt", {"data": tmp_path / ["0.txt", "missing.txt"][rank()]}),
            (ValueError, "checksum must be the same", {"data": tmp_path / f"{rank()}.txt"}),
            (ValueError, "seed must be the same", {"seed": rank()}),
            (ValueError, "rank 1: .*not what was saved", {"resume": [path, tmp_path / "damaged"][rank()]}),
            (OSError, "rank 0: cannot write save", {"save": path / "run"}),
            (ValueError, "rank 0: there is no step left", {"steps": 0, "profile": tmp_path / "profile"}),
            (FloatingPointError, "diverged", {"resume": path, "save": path, "learning_rate": 1e20}),
        ]:
            with pytest.raises(kind, match=words):
                train(SPARSE, **options)
        with pytest.raises(MemoryError, match="GB"):
            train(dataclasses.replace(SPARSE, cardinalities=[10**12] * 26))

    launch(refusals, 2)
    assert path.read_bytes() == before


def test_a_ranks_memory_falls_with_the_number_of_ranks():
    config = DLRMConfig.load("kaggle")
    alone = memory.training_bytes(config, 128)
    assert max(memory.rank_bytes(config, 128, False, 3, rank) for rank in range(3)) < 0.4 * alone


def command(*arguments):
    sys.argv = ["lecture-code", "train", *map(str, arguments)]
    with pytest.raises(SystemExit) as end:
        main()
    return end.value.code


def test_only_rank_0_prints(capsys):
    assert launch(command, 3, "--rows", ROWS, "--json") == [0, 0, 0]
    out, err = capsys.readouterr()
    assert json.loads(out)["processes"] == 3 and err.count("sharded over 3 processes") == 1
    assert launch(command, 3, "--epochs", 0) == [1, 1, 1]
    assert capsys.readouterr() == ("", "error: epochs must be at least 1 and below 2**63, got 0\n")


def test_a_rank_that_fails_by_itself_says_why(capsys):
    def fail_on_rank_1():
        def full(_optimizer):
            raise torch.OutOfMemoryError

        if rank() == 1:
            torch.optim.Adam.step = full
            sys.argv = ["lecture-code", "train", "--rows", str(ROWS)]
            main()
        return command("--rows", ROWS)

    launch(fail_on_rank_1, 2, return_errors=True)
    said = capsys.readouterr().err
    assert "error on rank 1: training ran out of memory" in said
    assert "error on rank 0: stopped after step 1: another rank has died" in said


def test_under_torchrun_a_script_can_join_again(tmp_path, monkeypatch):
    """A late rank must not be looked for at the address that it had the last time."""
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "cpu")
    (script := tmp_path / "script.py").write_text(
        "import os, time, torch\n"
        "from lecture_code import distributed\n"
        "for late in '010':\n"
        "    time.sleep(0.3 * (os.environ['RANK'] == late))\n"
        "    with distributed.joined(60):\n"
        "        assert distributed.summed(torch.ones(1)) == 2\n"
    )
    run = subprocess.run([*TORCHRUN, "2", script], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr


def test_under_torchrun_a_killed_rank_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "cpu")
    (config := tmp_path / "config.json").write_text(ADAM.to_json())
    options = [
        "--config",
        config,
        "--rows",
        ROWS,
        "--epochs",
        10**6,
        "--save",
        tmp_path / "run",
        "--save-every",
        0,
    ]
    with (tmp_path / "errors").open("w") as errors:
        run = subprocess.Popen(
            [*TORCHRUN, "2", "-m", "lecture_code", "train", *map(str, options)], stderr=errors
        )
    try:
        deadline = time.monotonic() + 300
        while not (tmp_path / "run").exists():
            assert run.poll() is None and time.monotonic() < deadline, (tmp_path / "errors").read_text()
            time.sleep(0.1)
        workers = {child.environ().get("RANK"): child for child in psutil.Process(run.pid).children()}
        workers["0"].kill()
        assert run.wait(60) == 1 and not workers["1"].is_running()
    finally:
        run.terminate()
    assert "another rank has died" in (said := (tmp_path / "errors").read_text())
    assert "error on rank 1: stopped after step" in said
    step = Checkpoint(tmp_path / "run").position.step
    assert train(None, epochs=10**6, steps=step + 1, resume=tmp_path / "run").steps == step + 1


@pytest.mark.gpu
def test_everything_through_nccl_with_one_rank(tmp_path):
    """One launch, since each costs a GPU's start. It ends in an error, which must not hang NCCL."""

    def everything():
        assert checks.the_backend() == "cuda"
        train(ADAM, steps=9, save=tmp_path / "adam")
        train(None, resume=tmp_path / "adam", save=tmp_path / "adam")
        train(SPARSE, save=tmp_path / "sparse")
        gradients_of_a_step(fused=False)
        for check in checks.halos, checks.an_mlp, checks.collectives, checks.point_to_point:
            check()
        raise ValueError("the end")

    with pytest.raises(ValueError, match=r"^the end"):
        launch(everything, 1)
    for name, config in ("adam", ADAM), ("sparse", SPARSE):
        train(config, save=tmp_path / f"{name}_alone")
        assert_same_files(tmp_path / name, tmp_path / f"{name}_alone")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["one_fused_rank", "too_few_gpus"])
def test_torchrun_on_a_gpu(case):
    fused = case == "one_fused_rank"
    ranks = 1 if fused else torch.cuda.device_count() + 1
    arguments = [str(ranks), "-m", "lecture_code", "train", "--rows", "640", "--json", *["--fused"] * fused]
    environment = os.environ | {hardware.DEVICE_VARIABLE: ""}
    run = subprocess.run(
        [*TORCHRUN, *arguments], capture_output=True, text=True, timeout=120, env=environment
    )
    assert run.returncode == 0 and f"sharded over {ranks} process" in run.stderr, run.stderr
    result, alone = json.loads(run.stdout), train("small", rows=640)
    assert result["device"] == (hardware.card() if fused else "CPU")
    assert ("so they train on the CPU" in run.stderr) != fused
    assert result["loss"] == pytest.approx(alone.loss, abs=5e-3 if fused else 1e-4)
