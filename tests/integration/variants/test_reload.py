"""Edits to the served code, with and without --reload."""

from contextlib import suppress
from itertools import islice

import psutil
import pytest

from batchwire import RemoteLoader, StateError
from batchwire_server.ipc.code import read_files
from batchwire_server.variants.version import Version
from tests.support import Server, get_json, running, wait_until
from tests.support.faults import warnings_logged

APP = """
from torch.utils.data import DataLoader
import shading

class Shades:
    def __len__(self):
        return 10**6 + shading.shade()
    def __getitem__(self, index):
        import late
        return index, shading.shade(), late.SHADE, bytes(50_000)

train = DataLoader(Shades(), batch_size=4, sampler=range(1200))

def parts():
    return {f"only{shading.shade()}": DataLoader(range(4), batch_size=4)}
"""


class Edited(Server):
    def __init__(self, folder, *flags):
        folder.mkdir()
        (folder / "app.py").write_text(APP)
        super().__init__("app.py:train", "app.py:parts", "--workers", 1, "--read-ahead-mb", 1, *flags, cwd=folder)
        (folder / "early.py").touch()
        self.write(1)

    def write(self, shade):
        (self.cwd / "late.py").write_text(f"SHADE = {shade}")
        (self.cwd / "shading.py").write_text("import early\n" * (shade == 1) + f"def shade():\n    return {shade}")

    def edit(self, shade):
        """The size follows the file that is written last, so a reload of half the edit does not end the wait."""
        before = self.output.count("Reloaded.")
        self.write(shade)
        wait_until(lambda: get_json(self.url, "/v1/datasets/train")["size"] == 10**6 + shade, 90)
        wait_until(lambda: self.output.count("Reloaded.") > before and not self.state()["changed_files"])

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
    asked, looked, renamed = server.loader(), server.loader(), RemoteLoader(server.url, "parts.only1")
    with server.loader(rank=0, world_size=2) as early, server.loader(rank=1, world_size=2) as late:
        loop = iter(early)
        seen = list(islice(loop, 2))
        state, workers = early.state_dict(), server.workers()
        assert (len(asked.dataset), shades([looked.peek()]), len(list(renamed))) == (10**6 + 1, {1}, 1)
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

    caplog.clear()
    with renamed:
        assert len(list(renamed)) == 1
    (line,) = warnings_logged(caplog)
    assert "epoch 1 keeps the earlier code" in line and "no dataset named" in line
    assert (len(asked.dataset), shades([looked.peek()])) == (10**6 + 2, {2})

    # A restarted server, or another replica, knows nothing of early.py, and must give the code the same name.
    afresh = Version(read_files(map(str, server.cwd.glob("*.py"))))
    afresh.used = afresh.reached_from([str(server.cwd / "app.py")])
    afresh.name_it()
    assert get_json(server.url, "/v1/datasets/train")["code"] == afresh.code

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
        (edited := server.cwd / "shading.py").write_text("def shade():\n    return 3\n\nopen('table').close()")
        (server.cwd / "late.py").write_text("SHADE = 3")  # Second, since alone it would be reloaded.
        error = wait_until(lambda: server.state()["reload_error"], 90)
        for text in (error, server.output):
            assert 'shading.py", line 4' in text and "FileNotFoundError" in text
        assert shades(loader) == before
        (server.cwd / "table").touch()
        edited.touch()
        wait_until(lambda: server.state()["reload_error"] is None, 90)
        assert shades(loader) == {3}


def test_without_the_flag_an_edit_is_reported_and_no_new_worker_takes_it(servers):
    server = servers[1]
    server.write(2)
    wait_until(lambda: server.state()["changed_files"] == ["late.py", "shading.py"])
    assert "shading.py changed on disk, and the server still runs the earlier code" in server.output
    (server.cwd / "shading.py").rename(server.cwd / "shadows.py")
    (package := server.cwd / "late").mkdir()
    (server.cwd / "late.py").rename(package / "__init__.py")
    (server.cwd / "app.py").unlink()
    for process in server.family()[1:]:
        with suppress(psutil.NoSuchProcess):  # A worker ends with its template.
            process.kill()
    with server.loader(sampler=range(8)) as loader:
        assert shades(loader) == {1}
    assert server.state()["worker_restarts"]
    (server.cwd / "app.py").write_text(APP)
    server.write(1)
    wait_until(lambda: not server.state()["changed_files"])
