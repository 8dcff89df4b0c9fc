"""Jobs through a real server: how they end, what their sessions remember, and what `status` and the metrics say."""

import code
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import pytest
from prometheus_client.parser import text_string_to_metric_families
from torch.utils.data import WeightedRandomSampler

from batchwire import RemoteLoader, SettingsError, offload
from batchwire.reporting import reporter
from tests.support import ROOT, free_port, get_json, http, python_path, wait_until
from tests.support.commands import invoke
from tests.support.jobs import forked, serve_jobs

# Each child ends as a script does, through the interpreter's exit.
SCRIPT = """
import atexit, os, sys
from batchwire import RemoteLoader
from batchwire.reporting import reporter

reporter._PARTING_SECONDS = 30

def run(ending, **variables):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    atexit.register(os._exit, 0)  # It runs last, and saves unloading torch.
    os.environ.update(variables)
    kept = RemoteLoader(sys.argv[1], "numbers")
    list(kept)
    exec(ending)
    sys.exit()

for _ in range(2):
    for rank in "01":
        val = "list(RemoteLoader(sys.argv[1], 'small', batch_size=500))"
        run(val, RANK=rank, WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="1", TORCHELASTIC_RUN_ID="none")
run("1 / 0", SLURM_JOB_ID="41")
run("kept.close(); 1 / 0", SLURM_JOB_ID="42")
run("with kept: sys.exit(3)", SLURM_JOB_ID="43")
run("with kept: sys.exit(0)", SLURM_JOB_ID="44")
run("for _ in kept: sys.exit(1)", SLURM_JOB_ID="45")
run("next(iter(kept)); list(RemoteLoader(sys.argv[1], 'small', batch_size=500))", SLURM_JOB_ID="46")
run("loop = iter(RemoteLoader(sys.argv[1], 'numbers', steps_per_epoch=1)); next(loop)", SLURM_JOB_ID="47")
"""


@pytest.fixture(scope="module")
def server():
    with serve_jobs("small numbers three rows scaled", "--param", "factor") as server:
        yield server


@pytest.fixture(autouse=True)
def _last_reports_arrive(monkeypatch):
    """A busy machine may take longer over the last report than a loader waits for it."""
    monkeypatch.setattr(reporter, "_PARTING_SECONDS", 30)


def jobs(server, name):
    return [one for one in get_json(server.url, "/v1/jobs")["jobs"] if one["name"] == name]


def loader_of(server, name):
    (job,) = jobs(server, name)
    return job["loaders"][0]


def batch(server, loader, epoch, step):
    """The values that the server says this loader's session had, or else its refusal."""
    with http(server.url) as client:
        query = {"session": loader["session"], "epoch": epoch}
        answer = client.get(f"/v1/datasets/{loader['dataset']}/batches/{step}", params=query).json()
    return answer.get("message") or next(iter(answer["fields"].values()))["values"]


def test_how_scripts_are_named_grouped_and_ended(server, tmp_path):
    (tmp_path / "fit.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "fit.py", server.url]
    subprocess.run(command, env=os.environ | python_path(ROOT), check=True, capture_output=True)
    runs = [get_json(server.url, f"/v1/jobs/{one['id']}") for one in jobs(server, "fit.py")]
    assert [run["state"] for run in runs] == ["finished"] * 2
    for run in runs:
        places = [(one["dataset"], [(rank["rank"], rank["step"]) for rank in one["ranks"]]) for one in run["loaders"]]
        assert places == [("numbers", [(0, 6), (1, 6)]), ("small", [(0, 2), (1, 2)])]
    ended = [job for number in range(41, 48) for job in jobs(server, f"fit.py {number}")]
    assert [job["state"] for job in ended] == [*["failed"] * 3, "finished", "stopped", "finished", "finished"]
    assert "exit code is not known" in invoke("status", server.url)
    (error,) = get_json(server.url, f"/v1/jobs/{ended[0]['id']}/errors")
    assert error["message"].startswith("ZeroDivisionError: division by zero\n\nIn the trainer:\nTraceback")


def test_a_child_that_raises_has_failed_and_leaves_its_parents_job_alone(server):
    def work():
        next(iter(loader))
        raise RuntimeError("out of memory")

    with RemoteLoader(server.url, "numbers", name="forks") as loader:
        list(loader)
        wait_until(lambda: jobs(server, "forks"), what="the first report")
        with forked(work) as child:
            child.join()
        assert [job["state"] for job in jobs(server, "forks")] == ["training", "failed"]


def test_at_a_prompt_only_an_error_that_ends_a_loop_fails_the_job(server, monkeypatch):
    def state():
        with RemoteLoader(server.url, "numbers", name="aside") as other:  # Its last report takes the others along.
            list(other)
        return jobs(server, "prompt")[0]["state"]

    for name in "last_type", "last_value", "last_traceback", "last_exc":
        monkeypatch.setattr(sys, name, None, raising=False)
    with RemoteLoader(server.url, "numbers", name="prompt") as loader:
        run = code.InteractiveInterpreter({"loader": loader}).runcode
        run("list(loader); typo")
        assert state() == "training"
        run("for _ in loader: 1 / 0")
        wait_until(lambda: state() == "failed")
        run("next(iter(loader))")
        wait_until(lambda: state() == "training")


def test_the_name_goes_through_pickles_and_offload(server, monkeypatch):
    unnamed = RemoteLoader(server.url, "numbers")
    keys = set(unnamed.__getstate__())
    with unnamed, pickle.loads(pickle.dumps(RemoteLoader(server.url, "numbers", name="copied"))) as copy:
        assert len(list(unnamed)) == len(list(copy))
    assert set(unnamed.__getstate__()) == keys
    monkeypatch.setenv("BATCHWIRE_URL", server.url)
    with offload(name="scaled", job="offloaded")(lambda: None)() as loader:
        list(loader)
    assert [loader_of(server, name)["step"] for name in ("copied", "offloaded")] == [12, 12]
    for name in "", 5, "x" * 201:
        with pytest.raises(SettingsError, match="name is the job's"):
            RemoteLoader(server.url, "numbers", name=name)


def test_a_closed_session_gives_each_step_as_it_was_read_across_new_parameters(server):
    taken = {}
    with RemoteLoader(server.url, "scaled", name="counted", steps_per_epoch=8) as loader:
        for loop in range(4):
            loader.set_params(factor=1 + (loop > 1))
            for values in loader:
                taken[loader.last.epoch, loader.last.step] = values.tolist()
    shown = loader_of(server, "counted")
    assert (shown["epoch"], shown["step"] - 1) == max(taken) == (2, 7)
    assert {place: batch(server, shown, *place) for place in taken} == taken


def test_after_a_resume_on_other_ranks_only_what_was_read_is_given(server):
    sampler = WeightedRandomSampler(range(1, 49), 48)
    with RemoteLoader(server.url, "numbers", sampler=sampler, rank=0, world_size=3) as before:
        before.set_epoch(1)
        next(iter(before))
    with RemoteLoader(server.url, "numbers", sampler=sampler, name="resumed") as loader:
        loader.load_state_dict(before.state_dict())
        rest, following = ([values.tolist() for values in loader] for _ in range(2))
    shown = loader_of(server, "resumed")
    assert (batch(server, shown, 1, 1), batch(server, shown, 2, 0)) == (rest[0], following[0])
    assert "no step 0" in batch(server, shown, 1, 0)
    assert "did not read epoch 0" in batch(server, shown, 0, 0)


def test_a_streams_earlier_steps_are_given_after_its_cursor_has_moved_on(server):
    with RemoteLoader(server.url, "rows", name="stream", steps_per_epoch=4) as loader:
        taken = [one.tolist() for _ in range(2) for one in loader]
    shown = loader_of(server, "stream")
    assert (shown["epoch"], shown["step"], shown["skipped"]) == (1, 2, 2)
    assert [batch(server, shown, *place) for place in [(0, 1), (1, 1)]] == [taken[1], taken[7]]


def is_at_rest(server, name, batches):
    """Whether the loops and the streams are over, so that the figures no longer move."""
    loaders = [job["loaders"][0] for job in jobs(server, name)]
    return any(
        (one["batches"], one["looping"]) == (batches, False)
        and one["bottleneck"]
        and not get_json(server.url, f"/v1/sessions/{one['session']}")["waiting_for"]
        for one in loaders
    )


def test_status_and_the_metrics_agree_with_the_listing(server):
    with RemoteLoader(server.url, "three", name="agreed") as loader:
        list(loader)
        list(islice(loader, 2))
        wait_until(lambda: is_at_rest(server, "agreed", batches=12), what="a report of the last step")
        with http(server.url) as client:
            samples = [
                one for kind in text_string_to_metric_families(client.get("/metrics").text) for one in kind.samples
            ]
        (row,) = [line.split() for line in invoke("status", server.url).splitlines() if " training " in line]
        listed = json.loads(invoke("status", server.url, "--json"))["jobs"][0]
        verdict = loader.stats().bottleneck
    own = {one.name.removeprefix("batchwire_job_"): one for one in samples if one.labels.get("name") == "agreed"}
    assert [own[name].value for name in ("epoch", "step", "skipped_samples_total")] == [1, 2, 5]
    assert (row[0], row[5], row[6], row[9], row[11]) == ("agreed", "1", "2/10", verdict, "5")
    assert own["bottleneck"].labels["bottleneck"] == listed["loaders"][0]["bottleneck"] == verdict
    assert own["state"].labels["state"] == listed["state"] == "training"


def test_loaders_share_a_thread_that_ends_with_the_last_and_a_dead_replica_hides_nothing(server):
    def reporters():
        return {thread for thread in threading.enumerate() if thread.name == "batchwire-reporter"} - before

    before, urls = set(threading.enumerate()), [f"http://127.0.0.1:{free_port()}", f"http://localhost:{server.port}"]
    loaders = [RemoteLoader(urls[1], "numbers", name="several") for _ in range(20)]
    assert [len(list(loader)) for loader in loaders] == [12] * 20
    assert len(reporters()) == 1
    for loader in loaders:
        loader.close()
    wait_until(lambda: not reporters(), what="the reporter to end")
    with RemoteLoader(urls, "numbers", name="replicas") as loader:
        list(loader)
    assert [(job["state"], job["loader_count"]) for job in jobs(server, "several")] == [("finished", 20)]
    assert loader_of(server, "replicas")["step"] == 12


def test_a_frozen_server_holds_up_neither_the_loop_nor_the_exit(server, monkeypatch):
    monkeypatch.undo()

    def work():
        loader = RemoteLoader(server.url, "numbers", timeout=3600)
        loop = iter(loader)
        next(loop)
        while not all(source.complete for source in loader._remote._open if source._speculative_steps is None):
            time.sleep(0.01)
        server.process.send_signal(signal.SIGSTOP)
        assert len(list(loop)) == 11

    try:
        with forked(work) as child:
            child.join(30)
            assert child.exitcode == 0
    finally:
        server.process.send_signal(signal.SIGCONT)
