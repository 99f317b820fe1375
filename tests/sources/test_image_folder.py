import os
import shutil
import sys
from pathlib import Path

import pytest
from record_files import read

import feedline as fl

# As torchvision orders them: classes by code point, then folder by folder, then by name.
IMAGES = ["10/a.png", "9/a.webp", "Dog/B.JPG", "Dog/a.jpeg", "Dog/z.png", "Dog/a/1.png", "Dog/a b/1.png", "cat/1.Png"]
JUNK = [".DS_Store", "loose.jpg", "cat/._1.Png", "cat/Thumbs.db", "cat/notes.txt", "cat/.ipynb_checkpoints/1.png"]
JUNK += [".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png"]


@pytest.fixture
def root(tmp_path):
    for name in IMAGES + JUNK:
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_text(name)
    return tmp_path / "images"


def test_paths_labels_and_classes(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    folder = fl.image_folder("images")
    monkeypatch.chdir(root)
    assert folder.classes == ["10", "9", "Dog", "cat"]
    samples = read(folder.map(lambda sample: (Path(sample[0]).read_text(), sample[1])), workers=1)
    assert samples == list(zip(IMAGES, [0, 1, 2, 2, 2, 2, 2, 3]))
    assert list(zip(folder.paths, folder.labels.tolist())) == read(folder)
    folder.labels[:] = 0  # it is the caller's own
    assert [label for _, label in read(folder.split([0.6, 0.4], stratify=folder.labels)[1])].count(2) == 2
    assert sorted(read(folder.shuffle())) == sorted(read(folder))


def test_a_folder_inside_a_zip_file(root):
    fsspec = pytest.importorskip("fsspec")
    archive = shutil.make_archive(str(root), "zip", root.parent, "images")
    folder = fl.image_folder(f"zip://images::{archive}")
    assert folder.classes == ["10", "9", "Dog", "cat"]
    for (url, _), name in zip(read(folder), IMAGES, strict=True):
        with fsspec.open(url, "r") as file:
            assert file.read() == name


def test_an_empty_class_behind_a_url_is_not_passed_over(root):
    pytest.importorskip("fsspec")
    (root / "bird").mkdir()
    with pytest.raises(fl.DataError, match=r"\['bird'\]"):
        fl.image_folder(f"zip://images::{shutil.make_archive(str(root), 'zip', root.parent, 'images')}")


def test_given_classes_keep_labels_in_step(root):
    classes = fl.image_folder(root).classes
    shutil.rmtree(root / "Dog")
    assert [label for _, label in read(fl.image_folder(root, classes=classes))] == [0, 1, 3]
    with pytest.raises(fl.DataError, match=r"\['cat'\], which are not among"):
        fl.image_folder(root, classes=["10", "9"])


def test_folders_without_images(root):
    with pytest.raises(FileNotFoundError):
        fl.image_folder(root / "missing")
    with pytest.raises(fl.DataError, match="no images in a folder for each class"):
        fl.image_folder(root / "cat")
    (root / "bird").mkdir()
    with pytest.raises(fl.DataError, match=r"\['bird'\]"):
        fl.image_folder(root)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_links_are_followed_but_not_in_circles(root):
    (root / "kitten").symlink_to(root / "cat")
    assert read(fl.image_folder(root))[-1] == (str(root / "kitten" / "1.Png"), 4)
    (root / "cat" / "again").symlink_to(root / "cat")
    with pytest.raises(fl.DataError, match="link to a folder that holds it"):
        fl.image_folder(root)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
@pytest.mark.parametrize("name", ["bird", "002.bird", "cat/more", "cat/v1.0"])
def test_a_broken_link_to_a_folder_is_not_passed_over(root, name):
    (root / name).symlink_to(root / "unmounted")
    with pytest.raises(fl.DataError, match=f"{name} is a link to nothing"):
        fl.image_folder(root)
    pytest.importorskip("fsspec")
    with pytest.raises(fl.DataError, match=f"{name} is a link"):
        fl.image_folder(root.as_uri())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text(root):
    path = root / "cat" / os.fsdecode(b"\xff.png")
    path.touch()
    assert read(fl.image_folder(root))[-1] == (str(path), 3)
