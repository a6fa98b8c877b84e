"""The watcher stands aside for the program's own profiler."""

import threading

import pytest
import torch
from torch.profiler import profile, schedule
from watch.support import Task, watched


@pytest.mark.parametrize("profiler", [profile, torch.autograd.profiler.profile])
def test_a_profiler_records_the_program_and_not_the_watcher(profiler):
    def program():
        task = Task()
        with profiler(with_stack=True, profile_memory=True) as running:
            # With more steps, a failure would take gigabytes.
            for _ in range(2):
                task.learn()
        events = getattr(running, "profiler", running).kineto_results.events()
        counts.append((len(events), sum(event.nbytes() for event in events if event.nbytes() > 0)))

    counts = []
    program()
    program()
    report = watched(program)
    _, (alone, allocated), (beside, allocated_beside) = counts
    assert beside < 2 * alone and allocated_beside == allocated
    assert not report.judged and "own profiler ran: 1 to 2" in str(report)


def test_the_steps_outside_a_schedule_are_watched():
    def program():
        task, seen = Task(), []
        plan = schedule(wait=3, warmup=1, active=2, repeat=2)
        with profile(
            schedule=plan, on_trace_ready=lambda it: traces.append(len(it.profiler.kineto_results.events()))
        ) as running:
            for _ in range(24):
                task.learn()
                seen.append(torch.ones(10_000))
                running.step()

    traces = []
    report = watched(program)
    assert [leak.holder for leak in report.leaks] == ["seen"] and len(traces) == 2 and all(traces)
    assert report.steps == 24 and "own profiler ran: 4 to 6, 10 to 12" in str(report)


def test_a_run_that_ends_under_a_profiler_is_not_called_fine():
    def program():
        task = Task()
        for _ in range(15):
            task.learn()
        with profile():
            for _ in range(20):
                task.learn()

    assert "Not judged" in str(watched(program))


def test_a_profiler_in_another_thread_takes_over_without_harm(capfd):
    def profiled():
        with profile() as running:
            torch.ones(3).sum()
        names.extend(event.name for event in running.events())

    def program():
        task = Task()
        task.learn()
        thread = threading.Thread(target=profiled)
        thread.start()
        thread.join()
        task.learn()

    names = []
    assert watched(program).peak.method != "traced" and "aten::sum" in names
    assert "[W" not in capfd.readouterr().err


def test_a_profiler_with_stacks_names_the_code_of_what_is_imported_meanwhile(tmp_path, monkeypatch):
    def program():
        with torch.profiler.profile(with_stack=True) as profiler:
            __import__("imported_late")
            texts = [f"{number:03}" * length for length in range(1, 40) for number in range(200)]
        names.extend(event.name for event in profiler.events() if texts)

    (tmp_path / "imported_late.py").write_text(
        "def made_and_dropped(): pass\nmade_and_dropped()\ndel made_and_dropped"
    )
    monkeypatch.syspath_prepend(tmp_path)
    names = []
    watched(program)
    assert any(name.endswith("imported_late.py(1): made_and_dropped") for name in names)
