"""A pure-Python function over a tf.data.Dataset: `feedline.tensorflow.map` beside a parallel `py_function`."""

from functools import partial
from typing import Any

from benchmarks.harness import CORES, Contender, Target, Workload, grid
from benchmarks.support.datasets import Texts

BATCH = 32


def texts_and_function(data: Texts) -> tuple[Any, Any]:
    import tensorflow as tf

    def tokenise(text: Any, index: Any) -> tuple[Any, Any]:
        return data.tokenise(text.numpy().decode()), index

    indices = range(len(data))
    return tf.data.Dataset.from_tensor_slices(([data.text(index) for index in indices], list(indices))), tokenise


def with_feedline(data: Texts) -> Any:
    import feedline.tensorflow

    return feedline.tensorflow.map(*texts_and_function(data)).batch(BATCH)


def with_py_function(data: Texts, calls: int | str) -> Any:
    import tensorflow as tf

    texts, tokenise = texts_and_function(data)
    parallel_calls = tf.data.AUTOTUNE if calls == "autotune" else calls
    return texts.map(lambda *pair: tuple(tf.py_function(tokenise, pair, [tf.int32] * 2)), parallel_calls).batch(BATCH)


CONTENDERS = [
    Contender("feedline", with_feedline, role="feedline", imports=["tensorflow"]),
    Contender(
        "py_function",
        with_py_function,
        imports=["tensorflow"],
        best=grid(calls=[1, "autotune"]),
        search=grid(calls=[1, CORES, 4 * CORES, "autotune"]),
    ),
]

WORKLOADS = [
    Workload(f"words{words}", f"Tokenising {words:,} words", partial(Texts, count, words), CONTENDERS, [Target(1.8)])
    for words, count in [(235, 2048), (2000, 512), (10_000, 128)]
]
