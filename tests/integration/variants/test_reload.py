"""Edits to the served code, with and without --reload."""

from itertools import islice

import pytest

from batchwire import RemoteLoader, StateError
from tests.support import Server, get_json, running, wait_until
from tests.support.faults import warnings_logged

APP = """
from torch.utils.data import DataLoader
import shading

class Shades:
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        import late
        return index, shading.shade(), late.SHADE, bytes(50_000)

train = DataLoader(Shades(), batch_size=4, sampler=range(1200))
"""


class Edited(Server):
    def __init__(self, folder, *flags):
        folder.mkdir()
        (folder / "app.py").write_text(APP)
        super().__init__("app.py:train", "--workers", 1, "--read-ahead-mb", 1, *flags, cwd=folder)
        self.write(1)

    def write(self, shade):
        (self.cwd / "late.py").write_text(f"SHADE = {shade}")
        (self.cwd / "shading.py").write_text(f"def shade():\n    return {shade}")

    def edit(self, shade):
        before = self.output.count("Reloaded.")
        self.write(shade)
        wait_until(lambda: self.output.count("Reloaded.") > before and not self.state()["changed_files"], 90)

    def state(self):
        return get_json(self.url, "/v1/server")

    def loader(self, **options):
        return RemoteLoader(self.url, "train", prefetch=1, **options)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    with running(Edited(folder / "on", "--reload"), Edited(folder / "off", "--start-method", "spawn")) as both:
        yield both


def shades(batches):
    return {shade for batch in batches for column in batch[1:3] for shade in column.tolist()}


def test_an_epoch_ends_on_its_code_and_the_next_takes_the_new(servers, caplog):
    server = servers[0]
    with server.loader(rank=0, world_size=2) as early, server.loader(rank=1, world_size=2) as late:
        loop = iter(early)
        seen = list(islice(loop, 2))
        state, workers = early.state_dict(), server.workers()
        server.edit(2)
        for worker in workers:  # Their replacements must not read the disk.
            worker.kill()
        seen += loop
        assert (len(seen), shades(seen)) == (150, {1})
        assert shades(late) == {1}
        assert not warnings_logged(caplog)
        assert shades(early) == shades(late) == {2}
        assert (early.last.epoch, late.last.epoch) == (1, 1)
    assert warnings_logged(caplog) == ["train: the server's code has changed, and epoch 1 takes the new."] * 2

    with server.loader(rank=0, world_size=2) as resumed:
        with pytest.raises(StateError, match="strict=False"):
            resumed.load_state_dict(state)
        resumed.load_state_dict(state, strict=False)
        rest = list(resumed)
    assert shades(rest) == {2}
    assert [batch[0].tolist() for batch in rest] == [batch[0].tolist() for batch in seen[2:]]


def test_a_broken_edit_shows_its_traceback_and_the_old_code_goes_on(servers):
    server = servers[0]
    with server.loader(sampler=range(8)) as loader:
        before = shades(loader)
        (server.cwd / "shading.py").write_text("def shade():\n    return 3\n\nshade(1 / 0)")
        error = wait_until(lambda: server.state()["reload_error"], 90)
        for text in (error, server.output):
            assert 'shading.py", line 4' in text and "ZeroDivisionError" in text
        assert shades(loader) == before
        server.edit(3)
        assert server.state()["reload_error"] is None
        assert shades(loader) == {3}


def test_without_the_flag_an_edit_is_reported_and_no_new_worker_takes_it(servers):
    server = servers[1]
    server.write(2)
    wait_until(lambda: server.state()["changed_files"] == ["late.py", "shading.py"])
    assert "shading.py changed on disk, and the server still runs the earlier code" in server.output
    for process in server.family()[1:]:
        process.kill()
    with server.loader(sampler=range(8)) as loader:
        assert shades(loader) == {1}
    assert server.state()["worker_restarts"]
    server.write(1)
    wait_until(lambda: not server.state()["changed_files"])
