"""A report replaces only an empty file or an earlier report."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
from harm.running import PROGRAM, TRAINING, WATCH, run, write

from torchmemlint.cli import main
from torchmemlint.cli.report_files import ReportFile

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train.py")
REPORT = b"No leak.\n  Watched 40 steps on cpu.\n"
COMMANDS = {
    "watch page": lambda path: ["watch", "--html", path, *PROGRAM],
    "watch text": lambda path: ["watch", "--output-file", path, *PROGRAM],
    "confirm": lambda path: ["confirm", "--html", path, "--run", *PROGRAM],
    "check": lambda path: ["check", "-o", path, "main.py"],
}
OTHER_FILES = {
    "model.pt": b"PK\x03\x04 weights",
    "index.html": b"<!doctype html>\n<title>My page about torchmemlint watch</title>",
    "metrics.json": b'{"version": 1, "results": [0.9]}',
    "train.log": b"epoch 1\n\nNo leak: nothing kept growing. Watched 40 steps on cpu.\n",
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("path", [*OTHER_FILES, "link", "model.pt/report", "/proc/report", "x" * 300])
def test_a_bad_path_is_refused_before_the_run(command, path, capfd):
    write("print('it ran')")
    for name, content in OTHER_FILES.items():
        Path(name).write_bytes(content)
    Path("link").symlink_to("model.pt")
    with pytest.raises(SystemExit) as stopped:
        main(COMMANDS[command](path))
    printed = capfd.readouterr().err
    assert stopped.value.code == 2 and repr(path) in printed and "it ran" not in printed
    assert {name: Path(name).read_bytes() for name in OTHER_FILES} == OTHER_FILES


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            ["check", "-o", "report", "--output-format", name, EXAMPLE]
            for name in ("full", "concise", "json", "sarif", "github", "gitlab")
        ),
        ["check", "-o", "report", "--statistics", EXAMPLE],
        ["check", "-o", "report", "--statistics", "--output-format", "json", EXAMPLE],
        ["check", "-o", "report", "--diff", "--unsafe-fixes", EXAMPLE],
        ["watch", "--output-file", "report", *PROGRAM],
        ["watch", "--output-file", "report", "--output-format", "json", *PROGRAM],
        ["watch", "--output-file", "report", "--steps", "12", sys.executable, EXAMPLE],
        ["watch", "--html", "report", *PROGRAM],
        ["confirm", "--html", "report", "main.py"],
    ],
    ids=lambda arguments: "-".join(os.path.basename(word) for word in arguments),
)
def test_every_kind_of_report_is_replaced(arguments):
    write("")
    Path("report").touch()
    main(arguments)
    assert Path("report").read_bytes()
    assert main(["check", "-o", "report", "main.py"]) == 0
    assert not Path("report").read_bytes()


def test_a_file_that_the_program_saves_there_is_kept(capfd):
    write("open('model.pt', 'w').write('weights')")
    assert main(["watch", "--output-file", "model.pt", *PROGRAM]) == 2
    assert Path("model.pt").read_text() == "weights"
    assert "Not judged" in capfd.readouterr().out


@pytest.mark.parametrize("events", ["open save write", "save open save write", "save open write save"])
@pytest.mark.parametrize("earlier", [None, b"", REPORT])
def test_a_log_that_the_program_keeps_there_loses_nothing(events, earlier):
    if earlier is not None:
        Path("job.log").write_bytes(earlier)
    report = ReportFile("job.log")
    with contextlib.ExitStack() as stack:
        for event in events.split():
            if event == "open":
                log = stack.enter_context(open("job.log", "ab", buffering=0))
            elif event == "write":
                log.write(b"epoch 1\n")
            else:
                with contextlib.suppress(FileExistsError):
                    report.save(REPORT)
    with pytest.raises(FileExistsError):
        report.save(REPORT)
    assert Path("job.log").read_bytes().strip() == b"epoch 1"
    # The next run leaves it too.
    with pytest.raises(FileExistsError):
        ReportFile("job.log")


@pytest.mark.skipif(os.name != "posix", reason="makes a pipe")
def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    main(["check", "-o", "pipe", "--statistics", EXAMPLE])
    assert b"TML101" in os.read(reader, 4096)
    os.close(reader)


def test_a_report_shows_no_value_of_the_program():
    write(
        """
        globals()[sys.argv[1]] = []
        sessions = {sys.argv[1]: []}
        for _ in range(40):
            step()
            sessions[sys.argv[1]].append(torch.ones(9000))
            globals()[sys.argv[1]].append(torch.ones(9000))
        """,
        TRAINING,
    )
    done = run(*WATCH, "--html", "report.html", *PROGRAM, "token_5ecre7")
    assert done.returncode == 1
    assert "5ecre7" not in done.stdout + done.stderr + Path("report.html").read_text()
