"""A trial reads back what it writes, and the disk stays as it was."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
from harm import file_operations
from harm.running import PROGRAM, TRAINING, WATCH, run, traces, write

from torchmemlint.cli import main
from torchmemlint.measure import landlock

pytestmark = pytest.mark.skipif(os.name != "posix", reason="only there are writes dropped")
needs_landlock = pytest.mark.skipif(not landlock.guards_truncation(), reason="the kernel lacks Landlock")


def trial(capfd, *command, options=()):
    """The report, and what was printed."""
    main(["watch", "--steps", "12", "--output-format", "json", *options, *(command or PROGRAM)])
    report, printed = capfd.readouterr()
    return json.loads(report), printed


def changes(report):
    return {write["path"]: write["change"] for write in report["dropped_writes"]}


@pytest.mark.parametrize("version", [0, 1, 3], ids="landlock{}".format)
def test_random_operations_go_as_they_would_on_the_disk(folder, capfd, monkeypatch, version):
    if version > landlock.version():
        pytest.skip("the kernel lacks it")
    monkeypatch.setattr(landlock, "version", lambda: version)
    count = int(os.environ.get("TORCHMEMLINT_FILE_SEEDS", 25))
    seeds = [str(version * 10**6 + number) for number in range(count)]
    for seed in seeds:
        (folder / seed).mkdir()
        file_operations.plant(folder / seed, random.Random(seed))
    command = [sys.executable, file_operations.__file__, *seeds]
    before = traces(folder)
    report, printed = trial(capfd, *command)
    assert traces(folder) == before

    lines = printed.splitlines()
    if version < 3:
        assert "warning" in lines.pop(0)
    old = {path: rest for path, *rest in file_operations.tree()}
    assert lines == run(*command).stdout.splitlines()
    new = {path: rest for path, *rest in file_operations.tree()}
    named = changes(report)
    for path in old.keys() | new.keys():
        # What lies in a folder that was deleted, or that took a file's place, is not listed apart.
        is_listed = any(str(place) in named for place in (Path(path), *Path(path).parents))
        assert is_listed or old.get(path) == new.get(path) or (path in new and new[path][0] is False), path
    for path, change in named.items():
        if change != "changed":
            assert (path in old, path in new) == (change == "deleted", change == "created"), path


NATIVE_WRITERS = """
    import dbm, importlib, logging, multiprocessing, pathlib, shutil, sqlite3, subprocess, tempfile, zipfile
    import numpy, safetensors.torch, tokenizers
    run = sys.argv[1]
    class Rows(list):
        def __getitem__(self, index):
            pathlib.Path("worker.txt").write_text(run)
            return index
    next(iter(torch.utils.data.DataLoader(Rows([0]), num_workers=1, multiprocessing_context="fork")))
    subprocess.run([sys.executable, "-c", f"open('child.txt', 'a').write({run!r})"], check=True)
    assert open("worker.txt").read() == run and open("child.txt").read().endswith(run)

    weights = {"run": torch.tensor([float(len(run))])}
    torch.save(weights, "last.pt")
    assert torch.load("last.pt", mmap=True) == weights
    safetensors.torch.save_file(weights, "../outside.safetensors")
    assert safetensors.torch.load_file("../outside.safetensors") == weights
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, len(run)), torch.ones(1)), "traced.pt")
    assert len(torch.jit.load("traced.pt").bias) == len(run)
    tokenizers.Tokenizer(tokenizers.models.WordLevel({run: 0}, run)).save("tokenizer.json")
    assert tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab() == {run: 0}
    pathlib.Path("corpus.txt").write_text(run)
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train(["corpus.txt"], min_frequency=1, show_progress=False)
    assert pieces.save_model(".") == ["./vocab.json", "./merges.txt"]
    loaded = tokenizers.ByteLevelBPETokenizer.from_file("vocab.json", "merges.txt")
    assert loaded.get_vocab() == pieces.get_vocab()
    numpy.save("array.npy", numpy.zeros(4))
    numpy.load("array.npy", mmap_mode="r+")[0] = len(run)
    assert numpy.load("array.npy")[0] == len(run)
    with tempfile.NamedTemporaryFile(delete=False) as staged:
        torch.save(weights, staged.name)
    shutil.move(staged.name, "best.pt")
    pathlib.Path("generated.py").write_text(f"RUN = {run!r}; print(RUN, 'ran')")
    importlib.invalidate_caches()
    assert importlib.import_module("generated").RUN == run
    subprocess.run([sys.executable, "-B", "generated.py"], check=True)
    logging.basicConfig(filename="train.log", filemode="w")
    database = sqlite3.connect("runs.db")
    database.execute("pragma journal_mode=wal")
    database.execute("create table if not exists runs(name)")
    database.execute("insert into runs values (?)", (run,))
    database.commit()
    print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall())

    atexit.register(print, "exit handler")
    total = 0
    try:
        for _ in range(30):
            loss = model(torch.randn(4, 8)).sum()
            loss.backward()
            total += loss
    finally:
        print("finally")
"""


def test_native_writers_workers_and_outside_paths(folder):
    write(NATIVE_WRITERS, TRAINING)
    assert run(sys.executable, "-B", "main.py", "real").returncode == 0
    before = traces(folder.parent)
    confirm = [sys.executable, "-m", "torchmemlint", "confirm", "--steps", "12", "--output-format", "json"]
    done = run(*confirm, "--run", *PROGRAM, "trial run")
    assert done.returncode == 1, done.stderr
    assert traces(folder.parent) == before
    assert "[('real',), ('trial run',)]" in done.stderr
    assert done.stderr.count("trial run ran") == 2
    assert "finally" not in done.stderr and "exit handler" not in done.stderr
    written = {"last.pt", "best.pt", "traced.pt", "worker.txt", "child.txt", "train.log", "tokenizer.json"}
    assert changes(json.loads(done.stdout)).keys() >= {*written, str(folder.parent / "outside.safetensors")}


FRAMEWORKS = """
    import glob, lightning, transformers
    from lightning.pytorch.callbacks import ModelCheckpoint
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    def trainer(steps):
        config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        arguments = transformers.TrainingArguments(
            "out", max_steps=steps, save_steps=1, save_total_limit=2, eval_strategy="steps", eval_steps=1,
            load_best_model_at_end=True, push_to_hub=True, hub_model_id="nobody/model", use_cpu=True,
        )
        return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, None, rows, rows)
    trainer(3).train()
    resumed = trainer(5)
    resumed.train(resume_from_checkpoint=True)
    transformers.GPT2LMHeadModel.from_pretrained("out/checkpoint-5")
    print("kept", sorted(glob.glob("out/checkpoint-*"))[-1], len(glob.glob("out/checkpoint-*")))
    try:
        resumed.push_to_hub()
    except PermissionError as error:
        print(error)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch):
            self.log("number", float(self.global_step))
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    def fit(epochs, **resume):
        saver = ModelCheckpoint("ckpt", "{epoch}", "number", mode="max", save_last=True)
        lightning.Trainer(max_epochs=epochs, callbacks=saver).fit(Task(), torch.ones(2, 4), **resume)
    fit(2)
    fit(4, ckpt_path="ckpt/epoch=1.ckpt")
    Task.load_from_checkpoint("ckpt/last.ckpt")
    print("kept", sorted(os.listdir("ckpt")))
"""


def test_trainer_and_lightning_save_rotate_and_reload(folder, monkeypatch):
    # Nothing listens there, should an upload get through.
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    write(FRAMEWORKS, TRAINING)
    (folder / "out/checkpoint-0").mkdir(parents=True)
    (folder / "out/checkpoint-0/model.safetensors").write_text("of the finished run")
    before = traces(folder.parent)
    done = run(*WATCH, "--steps", "1000", *PROGRAM)
    # Lightning keeps the checkpoint that it resumed from.
    assert "kept ['epoch=1.ckpt', 'epoch=3.ckpt', 'last.ckpt']" in done.stderr, done.stderr
    assert "kept out/checkpoint-5 2" in done.stderr and "`upload_folder` was refused" in done.stderr
    assert "deleted out/checkpoint-0\n" in done.stdout and "ckpt/last.ckpt" in done.stdout
    assert traces(folder.parent) == before


@needs_landlock
def test_a_write_that_cannot_be_redirected_fails_and_is_named(folder, capfd):
    write("""
        import ctypes, os
        os.system("echo new > last.pt; rm last.pt; mv last.pt old.pt; mkdir out; truncate -s 0 last.pt")
        assert not ctypes.CDLL(None).fopen(b"last.pt", b"w")
    """)
    (folder / "last.pt").write_text("weights")
    before = traces(folder)
    report, printed = trial(capfd)
    assert (report["program_status"], traces(folder)) == (0, before)
    assert any("--keep-writes" in line and "last.pt" in line for line in printed.splitlines())


def test_only_new_downloads_stay_in_the_caches(folder, capfd):
    write("""
        import os, shutil
        hub = os.environ["XDG_CACHE_HOME"] + "/torch/hub/"
        os.makedirs(hub + "checkpoints", exist_ok=True)
        open(hub + "checkpoints/partial", "w").write("download")
        shutil.move(hub + "checkpoints/partial", hub + "checkpoints/new.pth")
        open(hub + "old.pth", "w").write("spoiled")
        os.remove(hub + "other.pth")
    """)
    hub = folder.parent / "cache/torch/hub"
    hub.mkdir(parents=True)
    (hub / "old.pth").write_text("old")
    (hub / "other.pth").write_text("other")
    report, _ = trial(capfd)
    left = {path.name: path.read_text() for path in hub.rglob("*") if path.is_file()}
    assert left == {"old.pth": "old", "other.pth": "other", "new.pth": "download"}
    assert changes(report) == {str(hub / "old.pth"): "changed", str(hub / "other.pth"): "deleted"}
    assert os.listdir(folder.parent / "cache") == ["torch"]


def test_data_in_the_temporary_folder_is_seen_and_kept_safe(folder, capfd, monkeypatch):
    write("""
        import os
        path = os.environ["TMPDIR"] + "/data.txt"
        print(open(path).read())
        open(path, "w").close()
        os.system("echo native > $TMPDIR/new.txt; cat $TMPDIR/new.txt")
        assert not os.system("mkdir -p $TMPDIR/torchinductor_me/headers")
    """)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "data.txt").write_text("staged")
    (folder / "torchinductor_me").mkdir()
    before = traces(folder)
    assert trial(capfd)[1].endswith("staged\nnative\n")
    assert traces(folder) == before


def test_a_file_too_large_to_copy_is_refused_by_name(folder, capfd):
    write("open('data.h5', 'r+b')")
    with open("data.h5", "wb") as file:
        file.truncate(shutil.disk_usage(folder).total)
    report, printed = trial(capfd)
    assert report["program_status"] == 1
    assert "--keep-writes: 'data.h5'" in printed


def test_keep_writes_keeps_them_but_trackers_stay_offline(folder, capfd):
    write("import os\nos.environ['WANDB_MODE'] = 'online'\nos.system('echo $WANDB_MODE > mode.txt')")
    report, _ = trial(capfd, options=["--keep-writes"])
    assert ((folder / "mode.txt").read_text(), report["dropped_writes"]) == ("offline\n", [])


SHARING = """
    import multiprocessing.shared_memory
    torch.multiprocessing.set_sharing_strategy("file_system")
    tensor = torch.ones(8).share_memory_()
    lock = multiprocessing.get_context("spawn").Lock()
    segment = multiprocessing.shared_memory.SharedMemory(create=True, size=8)
    segment.close()
    print("made", tensor.untyped_storage()._share_filename_cpu_()[1].decode()[1:], segment.name)
    print("made", "sem." + lock._semlock.name[1:])
    while True:
        step()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_a_stopped_trial_leaves_nothing_in_shared_memory(capfd):
    write(SHARING, TRAINING)
    lines = trial(capfd)[1].splitlines()
    made = {name for line in lines if line.startswith("made") for name in line.split()[1:]}
    assert len(made) == 3 and made.isdisjoint(os.listdir("/dev/shm"))
