"""An `ImageFolder` gives the names of its labels only where they are sure to be right."""

import pytest
from PIL import Image

from batchwire_server.pipeline.torchvision_folders import folder_classes

datasets = pytest.importorskip("torchvision.datasets")


@pytest.fixture
def root(tmp_path):
    for name in "cat", "dog", "eel":
        (tmp_path / name).mkdir()
        Image.new("L", (1, 1)).save(tmp_path / name / "0.png")
    return tmp_path


@pytest.mark.parametrize(("classes", "labels"), [(["cat", "other"], [0, 1, 1]), (["eel", "dog", "cat"], [2, 1, 0])])
def test_a_relabelled_folder_has_no_names(root, classes, labels):
    folder = datasets.ImageFolder(root)
    folder.samples = [(path, labels[label]) for path, label in folder.samples]
    folder.classes = classes
    found, names = folder_classes(folder)
    assert (found.tolist(), names) == (labels, None)


def test_a_numbering_of_its_own_keeps_its_names(root):
    class Numbered(datasets.ImageFolder):
        def find_classes(self, directory):
            return ["cat", "dog", "eel"], {"cat": 1, "dog": 0, "eel": 1}

    assert folder_classes(Numbered(root))[1] == ["dog", "cat, eel"]
