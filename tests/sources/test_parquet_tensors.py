"""Tensors in Parquet come back as the arrays that were written."""

import importlib.util
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from record_files import read
from support import fingerprint

import feedline as fl

IMAGES = np.arange(6 * 2 * 3 * 4).reshape(6, 2, 3, 4).astype(np.uint8)
FLAT = pa.array(IMAGES.reshape(6, -1).tolist(), pa.list_(pa.uint8()))
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)


@pytest.fixture
def stored(tmp_path):
    def stored(column, extension=None, metadata=b""):
        """With `extension`, as a library that this process has not imported would write it."""
        marks = extension and {"ARROW:extension:name": extension, "ARROW:extension:metadata": metadata}
        table = pa.table([column], schema=pa.schema([pa.field("x", column.type, metadata=marks)]))
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=4)
        return fl.parquet(tmp_path / "a.parquet")

    return stored


def values(source):
    return fingerprint([row["x"] for row in read(source)])


def check(source, expected):
    assert values(source) == fingerprint(list(expected))
    assert fingerprint(read(source.batch(6))) == fingerprint([{"x": expected}])
    assert fingerprint(read(source.shuffle().batch(4))) == fingerprint(
        read(fl.arrays({"x": expected}).shuffle().batch(4))
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float32])
def test_fixed_shape_tensors(stored, dtype):
    check(stored(pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES.astype(dtype))), IMAGES.astype(dtype))


def test_a_tensor_that_is_stored_in_another_order_of_axes(stored):
    kind = pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=[2, 0, 1])
    check(stored(pa.ExtensionArray.from_storage(kind, TENSORS.storage)), IMAGES.transpose(0, 3, 1, 2))


def test_nested_lists_of_fixed_size(stored):
    check(stored(pa.array(IMAGES.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8(), 4), 3), 2))), IMAGES)


@pytest.mark.parametrize("dump", [json.dumps, pickle.dumps])
def test_rays_tensors(stored, dump):
    check(stored(FLAT, "ray.data.arrow_tensor", dump((2, 3, 4))), IMAGES)


def test_any_number_of_boxes(stored):
    boxes = [np.full((count, 4), 0.1, np.float32) for count in (2, 0, 1)]
    source = stored(pa.array([*(each.tolist() for each in boxes), None], pa.list_(pa.list_(pa.float32(), 4))))
    assert values(source) == fingerprint([*boxes, None])
    [batch] = read(source.take(3).batch(3, pad=0))
    assert (batch["x"].shape, batch["x"].dtype) == ((3, 2, 4), np.float32)


def test_tensors_whose_shape_varies(stored):
    tensors = [IMAGES[0, 0], IMAGES[1, :, 0]]
    kind = pa.struct({"data": pa.list_(pa.uint8()), "shape": pa.list_(pa.int32(), 2)})
    column = pa.array([{"data": tensor.ravel(), "shape": tensor.shape} for tensor in tensors], kind)
    assert values(stored(column, "arrow.variable_shape_tensor", b"{}")) == fingerprint(tensors)
    assert values(stored(column, "ray.data.arrow_variable_shaped_tensor", b"2")) == fingerprint(tensors)
    turned = stored(column, "arrow.variable_shape_tensor", b'{"permutation": [1, 0]}')
    assert values(turned) == fingerprint([tensor.T for tensor in tensors])


def test_tensors_in_structs_and_lists(stored):
    structs = pa.StructArray.from_arrays([TENSORS, pa.array(range(6))], ["image", "n"])
    expected = [{"image": image, "n": n} for n, image in enumerate(IMAGES)]
    assert values(stored(structs)) == fingerprint(expected)
    assert fingerprint(read(stored(structs).batch(6))[0]["x"]["image"]) == fingerprint(IMAGES)
    assert values(stored(pa.ListArray.from_arrays([0, 2, 2, 6], structs))) == fingerprint(
        [expected[:2], [], expected[2:]]
    )
    assert values(stored(pa.ListArray.from_arrays([0, 2, 6], TENSORS))) == fingerprint([IMAGES[:2], IMAGES[2:]])


def test_a_null_spoils_no_other_row(stored):
    rows = [[[1, 2], [3, 4]], None, [[1, 2], None], [[1, None], [3, 2**62 + 1]]]
    column = pa.array(rows, pa.list_(pa.list_(pa.int64())))
    source = stored(column, "datasets.features.features.Array2DExtensionType", b'[[2, 2], "int64"]')
    assert values(source) == fingerprint([np.int64(rows[0]), *rows[1:]])


def test_hugging_faces_arrays_with_or_without_its_import(run_script, tmp_path):
    if not importlib.util.find_spec("datasets"):
        pytest.skip("datasets is not installed")
    script = """
        import datasets
        import numpy as np
        import feedline as fl

        features = {"x": datasets.Array3D((2, 3, 4), "uint8"), "steps": datasets.Array2D((None, 2), "float32")}
        columns = {"x": np.arange(144).reshape(6, 2, 3, 4), "steps": [np.ones((n + 1, 2)) for n in range(6)]}
        datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("a.parquet")
        [batch] = fl.Loader(fl.parquet("a.parquet").batch(6, pad=0), workers=0)
        print(*(f"{column.dtype}{column.shape}".replace(" ", "") for column in batch.values()))
    """
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    ran = run_script(script, env=offline)
    assert ran.stdout.split() == ["uint8(6,2,3,4)", "float32(6,6,2)"]
    [path] = tmp_path.rglob("a.parquet")
    check(fl.parquet(path, ["x"]), IMAGES)
    steps = [row["steps"] for row in read(fl.parquet(path), workers=1)]
    assert fingerprint(steps) == fingerprint([np.ones((n + 1, 2), np.float32) for n in range(6)])
