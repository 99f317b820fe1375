"""A script, so that its classes are a script's own."""

import dataclasses
import gc
import glob
import importlib
import os
import tempfile
import time
import unittest
from typing import NamedTuple

import keras
import numpy as np
import psutil
import tensorflow as tf
from tensorflow.python.distribute.input_ops import auto_shard_dataset

import feedline as fl
import feedline.tensorflow as ftf
from feedline import frameworks
from feedline.tensorflow.inputs import flattened

Spec = tf.TensorSpec


class Inner(tf.experimental.ExtensionType):
    values: tf.RaggedTensor
    unit: str = "cm"


class Outer(tf.experimental.ExtensionType):
    size: tf.Tensor
    inner: Inner


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Record:
    number: int
    note: object = None


def outer(number):
    return Outer(tf.fill([number], number), Inner(tf.ragged.constant([[number] * number, [1]], tf.int32)))


def describe(value):
    return type(value), type(value.inner), value.size.numpy().tolist(), value.inner.values.to_list(), value.inner.unit


def values(dataset):
    return [tf.nest.map_structure(lambda leaf: leaf.numpy().tolist(), element) for element in dataset]


def scalars(dataset):
    return [np.asarray(element).item() for element in dataset]


def fail_on_three(number):
    if number == 3:
        raise ValueError("three is bad")
    return number


class Dataset(unittest.TestCase):
    def test_spec_cardinality_and_epochs_are_the_loaders(self):
        pipeline = fl.source(range(10)).shuffle().random_map(lambda n, rng: {"x": rng.random(3), "n": n}).batch(4)
        dataset = ftf.dataset(pipeline, seed=1)
        self.assertEqual(dataset.element_spec, {"x": Spec([None, 3], tf.float64), "n": Spec([None], tf.int64)})
        self.assertEqual(len(dataset), 3)
        loader = fl.Loader(pipeline, seed=1, workers=0)
        expected = [{name: leaf.tolist() for name, leaf in batch.items()} for _ in range(3) for batch in loader]
        self.assertEqual(values(dataset) + values(dataset.repeat(2)), expected)

    def test_a_state_resumes_at_the_next_epoch(self):
        pipeline = fl.source(range(20)).shuffle()
        for make in (
            lambda: ftf.dataset(pipeline, workers=0),
            lambda: ftf.map(tf.data.Dataset.range(3), lambda _: np.random.random(), workers=0),
        ):
            dataset, resumed = make(), make()
            first = scalars(dataset)
            list(tf.data.Dataset.zip(resumed, resumed))  # so that it has a second reader
            resumed.load_state_dict(dataset.state_dict())
            self.assertEqual(*(values(tf.data.Dataset.zip(each, each)) for each in (dataset, resumed)))
            resumed.set_epoch(0)
            self.assertEqual(scalars(resumed), first)
        next(iter(loader := fl.Loader(pipeline, workers=0)))
        self.assertRaisesRegex(fl.CheckpointError, "middle", ftf.dataset(pipeline).load_state_dict, loader.state_dict())

    def test_other_cardinalities(self):
        numbers = fl.source(range(5))
        endless, filtered = ftf.dataset(numbers.repeat()), ftf.dataset(numbers.filter(bool))
        self.assertEqual(endless.cardinality(), tf.data.INFINITE_CARDINALITY)
        self.assertEqual(scalars(endless.take(7)), [0, 1, 2, 3, 4, 0, 1])
        self.assertEqual(filtered.cardinality(), tf.data.UNKNOWN_CARDINALITY)
        self.assertEqual(scalars(filtered), [1, 2, 3, 4])
        self.assertEqual(ftf.dataset(numbers.batch(2, drop_last=True)).element_spec, Spec([2], tf.int64))
        self.assertEqual(scalars(ftf.dataset(numbers.take(0), spec=tf.int64)), [])
        self.assertRaisesRegex(fl.DataError, "spec=", ftf.dataset, numbers.take(0))

    def test_data_that_outgrows_the_cardinality_is_not_cut_short(self):
        numbers = [1, 2]
        dataset = ftf.dataset(fl.source(numbers), workers=0)
        numbers.append(3)
        self.assertRaisesRegex(tf.errors.OpError, "grown from 2 elements to 3", list, dataset)

    def test_a_strategy_shards_only_what_is_not_sharded_yet(self):
        numbers = fl.source(range(8))
        for part in (numbers, numbers.shard(1, 2, tail="drop")):
            dataset = ftf.dataset(part, workers=0).map(lambda number: number)
            self.assertEqual(scalars(auto_shard_dataset(dataset, 2, 1)), [1, 3, 5, 7])

    def test_shapes_that_vary(self):
        dataset = ftf.dataset(fl.source(range(500)).map(lambda n: np.ones((2, 3 if n < 499 else 4), np.uint8)))
        self.assertEqual(dataset.element_spec, Spec([2, None], tf.uint8))
        padded = ftf.dataset(fl.stream(lambda: [[7]] * 20 + [[7, 8, 9]]).batch(2, pad=0))
        self.assertEqual(values(padded)[-2:], [[[7], [7]], [[7, 8, 9]]])
        ready_made = ftf.dataset(fl.stream(lambda: [np.zeros((4, 2))] * 40 + [np.zeros((1, 2))]))
        self.assertEqual([len(batch) for batch in ready_made], [4] * 40 + [1])

    def test_a_shape_that_was_not_foreseen_is_an_error_with_a_remedy(self):
        pipeline = fl.stream(lambda: range(50)).map(lambda n: np.zeros(1 + (n == 40)))
        with self.assertRaisesRegex(tf.errors.OpError, r"element 40 .* shape \(2,\).* spec="):
            list(ftf.dataset(pipeline))
        self.assertEqual(sum(map(len, ftf.dataset(pipeline, spec=Spec([None], tf.float64)))), 51)

    def test_strings_and_containers(self):
        pipeline = fl.source(["é", ""]).map(lambda text: Pair([text, b"a\0", np.array([text])], Record(len(text))))
        first, second = ftf.dataset(pipeline)
        self.assertEqual([leaf.numpy() for leaf in first.first[:2]], ["é".encode(), b"a\0"])
        self.assertEqual(second.first[2].numpy().tolist(), [b""])
        self.assertEqual(second.second, {"number": 0, "note": None})
        self.assertEqual(values(ftf.dataset(fl.source(["a", "bc", "d"]).batch(2))), [[b"a", b"bc"], [b"d"]])
        self.assertRaisesRegex(fl.StructureError, "can't become a tensor", ftf.dataset, fl.source([object()]))

    def test_nothing_is_cast(self):
        for value, dtype in [(1.7, tf.int32), (np.float64(1), tf.float32), (300, tf.uint8), ("1", tf.int32)]:
            with self.assertRaisesRegex(tf.errors.OpError, "Nothing is cast"):
                list(ftf.dataset(fl.source([value]), spec=Spec([], dtype), workers=0))
        dataset = ftf.dataset(fl.source([(3, 0.5, [])]), spec=(tf.int32, tf.float32, tf.int8), workers=0)
        self.assertEqual(values(dataset), [(3, 0.5, [])])

    def test_ragged_sparse_and_extension_types(self):
        def make(n):
            return tf.ragged.constant([[[n]], [[1] * n, []]]), tf.SparseTensor([[n]], [float(n)], [n + 1]), outer(n)

        elements = list(ftf.dataset(fl.source(range(1, 4)).map(make)))
        self.assertEqual(len(elements), 3)
        for n, (ragged, sparse, custom) in enumerate(elements, 1):
            self.assertEqual(ragged.to_list(), [[[n]], [[1] * n, []]])
            self.assertEqual(tf.sparse.to_dense(sparse).numpy().tolist(), [0] * n + [n])
            self.assertEqual(describe(custom), describe(outer(n)))

    def test_a_plain_loader_gives_the_scripts_extension_types(self):
        loader = fl.Loader(fl.source(range(3)).map(outer))
        self.assertEqual(list(map(describe, loader)), [describe(outer(n)) for n in range(3)])

    def test_two_iterators_at_once(self):
        dataset = ftf.dataset(fl.stream(lambda: range(6)))
        self.assertEqual(values(tf.data.Dataset.zip(dataset, dataset.skip(1))), [(n, n + 1) for n in range(5)])

    def test_no_buffer_is_recycled_while_tensorflow_holds_it(self):
        pipeline = fl.source(range(200)).map(lambda n: np.full(1 << 14, n, np.int32)).batch(2)
        dataset = ftf.dataset(pipeline, prefetch_bytes=1)
        address = lambda tensor: np.asarray(memoryview(tensor)).ctypes.data  # noqa: E731
        # The premise: tensors are views of our buffers, and those are reused once the tensors have gone.
        self.assertLess(len({address(tensor) for tensor in dataset}), 50)
        shared = [each for each in psutil.Process().memory_maps(grouped=False) if "s" in each.perms]
        held, cached = list(dataset), dataset.cache()
        shared += [each for each in psutil.Process().memory_maps(grouped=False) if "s" in each.perms]
        spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in shared]
        self.assertTrue(all(any(address(tensor) in span for span in spans) for tensor in held))
        for kept in (cached, dataset.shuffle(100), dataset.prefetch(50), cached, held):
            self.assertEqual(
                sorted(np.unique(batch).tolist() for batch in kept), [[n, n + 1] for n in range(0, 200, 2)]
            )


class Written(unittest.TestCase):
    def test_tensorflow_parses_the_shards(self):
        def sample(i):
            return {"image": np.full((2, i, 3), i, np.uint8), "ids": list(range(i)), "score": i / 4, "name": f"é{i}"}

        features = {
            "image": tf.io.FixedLenFeature([], tf.string),
            "image.shape": tf.io.FixedLenFeature([3], tf.int64),
            "ids": tf.io.RaggedFeature(tf.int64),
            "score": tf.io.FixedLenFeature([], tf.float32),
            "name": tf.io.FixedLenFeature([], tf.string),
        }
        with tempfile.TemporaryDirectory() as folder:
            fl.source(range(5)).map(sample).write(folder, "tfrecord", shard_size=2, workers=0, progress=False)
            records = list(tf.data.TFRecordDataset(sorted(glob.glob(f"{folder}/*.tfrecord"))))
        self.assertEqual(len(records), 5)
        for i, record in enumerate(records):
            found = tf.io.parse_single_example(record, features)
            image = tf.reshape(tf.io.decode_raw(found["image"], tf.uint8), found["image.shape"])
            np.testing.assert_array_equal(image, sample(i)["image"], strict=True)
            others = found["ids"].numpy().tolist(), float(found["score"]), found["name"].numpy().decode()
            self.assertEqual(others, tuple(sample(i).values())[1:])


class Map(unittest.TestCase):
    def test_it_gives_what_py_function_gives(self):
        def work(number, parts):
            assert tf.is_tensor(number) and tf.executing_eagerly()
            return [tf.range(number), parts["text"].numpy() * int(number), os.getpid()]

        inputs = tf.data.Dataset.range(300).map(lambda n: (n % 7, {"text": tf.strings.as_string(n)}))
        dataset = ftf.map(inputs, work)
        self.assertEqual(dataset.element_spec, (Spec([None], tf.int64), Spec([], tf.string), Spec([], tf.int64)))
        self.assertEqual(len(dataset), 300)
        for _ in range(2):
            results = [(row.tolist(), text, pid == os.getpid()) for row, text, pid in dataset.as_numpy_iterator()]
            self.assertEqual(results, [(list(range(n % 7)), b"%d" % n * (n % 7), False) for n in range(300)])

    def test_scalars_keep_their_types_when_results_travel_together(self):
        def work(number):
            text = tf.strings.join([tf.strings.as_string(number), "\0"])
            return tf.cast(number % 9, tf.bfloat16), number > 5, text, int(number), {"row": tf.fill([2], number)}

        results = list(ftf.map(tf.data.Dataset.range(400), work))
        self.assertEqual([leaf.dtype for leaf in results[-1][:4]], [tf.bfloat16, tf.bool, tf.string, tf.int64])
        found = [(float(a), bool(b), c.numpy(), int(d), e["row"].numpy().tolist()) for a, b, c, d, e in results]
        self.assertEqual(found, [(n % 9, n > 5, b"%d\0" % n, n, [n, n]) for n in range(400)])

    def test_setup_runs_in_the_workers(self):
        def read(_):
            return int(os.environ["MARK"])

        options = {"workers": 1, "setup": lambda: os.environ.update(MARK="5")}
        self.assertEqual(scalars(ftf.map(tf.data.Dataset.range(2), read, **options)), [5, 5])
        self.assertEqual(scalars(ftf.dataset(fl.source(range(2)).map(read), **options)), [5, 5])

    def test_a_seeded_shuffle_stays_in_step_with_its_twin(self):
        for length in (2, 30):  # shorter and longer than the look that infers the spec
            images, labels = (tf.data.Dataset.range(length).shuffle(9, seed=3).batch(1) for _ in range(2))
            pairs = tf.data.Dataset.zip(ftf.map(images, lambda image: -image, workers=0), labels)
            for _ in range(3):
                self.assertEqual([int(image[0] + label[0]) for image, label in pairs], [0] * length)

    def test_any_other_input_is_read_when_its_pass_begins(self):
        numbers = [1, 2]
        source = tf.data.Dataset.from_generator(lambda: numbers, output_signature=Spec([], tf.int64))
        dataset = ftf.map(source, abs, workers=0)
        numbers[0] = 7
        self.assertEqual(scalars(dataset), [7, 2])

    def test_a_zero_keeps_its_sign(self):
        zeros = tf.data.Dataset.from_tensor_slices(np.array([0.0, -0.0]))
        self.assertEqual(scalars(ftf.map(zeros, np.signbit, workers=0)), [False, True])

    def test_large_inputs_that_the_function_keeps_stay_intact(self):
        kept = []

        def keep(row):
            kept.append(row)
            return [int(np.max(each)) + int(np.min(each)) for each in kept[-60::59]]

        rows = tf.data.Dataset.range(400).map(lambda n: tf.fill([1 << 16], n))
        sums = values(ftf.map(rows, keep, workers=1, spec=Spec([None], tf.int64)))
        self.assertEqual(sums[59:], [[2 * (n - 59), 2 * n] for n in range(59, 400)])

    def test_composites_go_in_and_come_out(self):
        made = ftf.map(tf.data.Dataset.range(9), lambda n: outer(int(n) // 5 * 3))
        self.assertEqual(list(map(describe, made)), [describe(outer(n // 5 * 3)) for n in range(9)])
        sums = ftf.map(made, lambda value: tf.reduce_sum(value.inner.values), spec=Spec([], tf.int32))
        self.assertEqual(scalars(sums), [1] * 5 + [10] * 4)

    def test_an_endless_input_and_one_that_runs_in_parallel(self):
        inputs = tf.data.Dataset.counter().map(lambda n: tf.py_function(lambda m: m * 2, [n], tf.int64), 2)
        for workers in (0, 2):
            self.assertEqual(scalars(ftf.map(inputs, lambda n: n + 1, workers=workers).take(4)), [1, 3, 5, 7])

    def test_the_input_is_autotuned_only_if_it_asks_to_be(self):
        inputs, tuned = tf.data.Dataset.range(5).map(tf.square, tf.data.AUTOTUNE).prefetch(-1), tf.data.Options()
        tuned.autotune.enabled = True
        for dataset, expected in ((inputs, False), (inputs.with_options(tuned), True)):
            self.assertIs(flattened(dataset).options().autotune.enabled, expected)
            self.assertEqual(scalars(ftf.map(dataset, int, workers=0)), [0, 1, 4, 9, 16])

    def test_an_error_of_the_input_comes_at_its_place(self):
        inputs = tf.data.Dataset.from_tensor_slices(["1", "2", "x", "4"]).map(tf.strings.to_number)
        dataset = ftf.map(inputs, lambda number: number * 2)
        results = iter(dataset)
        self.assertEqual([float(next(results)), float(next(results))], [2, 4])
        self.assertRaisesRegex(tf.errors.OpError, "convert string: x", next, results)
        self.assertEqual(scalars(dataset.ignore_errors()), [2, 4, 8])


class Errors(unittest.TestCase):
    def both(self, function, **options):
        yield ftf.dataset(fl.source(range(6)).map(function), **options)
        yield ftf.map(tf.data.Dataset.range(6), function, **options)

    def test_an_error_keeps_its_place_message_sample_and_traceback(self):
        for dataset in self.both(fail_on_three):
            elements = iter(dataset)
            self.assertEqual([int(next(elements)) for _ in range(3)], [0, 1, 2])
            with self.assertRaises(tf.errors.InvalidArgumentError) as caught:
                next(elements)
            for part in ("map(fail_on_three), on sample 3", 'raise ValueError("three is bad")', "in fail_on_three"):
                self.assertIn(part, str(caught.exception))
            self.assertEqual(scalars(dataset.ignore_errors()), [0, 1, 2, 4, 5])

    def test_max_errors_skips(self):
        for dataset in self.both(lambda n: fail_on_three(max(int(n), 3)), max_errors=4, spec=tf.int64):
            self.assertEqual(scalars(dataset), [4, 5])

    def test_a_skipped_sample_only_shortens_its_batch(self):
        for source in (fl.source(range(10)), fl.stream(lambda: range(10))):
            dataset = ftf.dataset(source.map(fail_on_three).batch(4), max_errors=1, workers=0)
            self.assertEqual(scalars(dataset.unbatch()), [0, 1, 2, 4, 5, 6, 7, 8, 9])

    def test_stop_iteration_and_a_crash_are_not_the_end_of_the_data(self):
        for function, message in [
            (lambda n: next(iter([n][: int(n != 5)])), "StopIteration"),
            (lambda n: os._exit(3) if n == 5 else n, "WorkerCrashError"),
        ]:
            for dataset in self.both(function, spec=tf.int64):
                self.assertRaisesRegex(tf.errors.OpError, message, list, dataset)
        self.assertEqual(scalars(dataset.ignore_errors()), [0, 1, 2, 3, 4])

    def test_a_dropped_dataset_leaves_no_process(self):
        gc.collect()
        for dataset in self.both(lambda n: os.getpid()):
            pid = int(next(iter(dataset.prefetch(2))))
        del dataset
        deadline = time.monotonic() + 20
        while psutil.pid_exists(pid):
            self.assertLess(time.monotonic(), deadline)
            gc.collect()
            time.sleep(0.05)


class Draws(unittest.TestCase):
    def test_every_way_to_draw_differs_by_sample_and_epoch_but_not_by_worker(self):
        traced = tf.function(lambda x: x + tf.random.uniform([]))
        layer, generator = keras.layers.GaussianNoise(1.0, seed=1), tf.random.Generator.from_seed(1)

        def draw(number):
            return [
                tf.random.uniform([]),
                tf.random.uniform([], seed=1),
                tf.function(lambda: traced(np.float32(0)))(),
                keras.random.uniform([]),
                layer(tf.zeros([1]), training=True)[0],
                generator.uniform([]),
            ]

        runs = []
        for workers in (0, 1, 3):
            dataset = ftf.map(tf.data.Dataset.range(6), draw, workers=workers, seed=0)
            runs.append(values(dataset.repeat(2)))
        self.assertEqual(runs, [runs[0]] * 3)
        self.assertEqual(len({number for row in runs[0] for number in row}), 6 * 12)

    def test_a_seed_that_the_function_sets_itself_is_honoured(self):
        def draw(number):
            own = [tf.random.Generator.from_seed(number).uniform([]), keras.random.uniform([], seed=number)]
            tf.random.set_seed(number)
            return [float(value) for value in (*own, tf.random.uniform([]))]

        numbers = [5, 5, 6]
        self.assertEqual(list(fl.Loader(fl.source(numbers).map(draw), workers=1)), list(map(draw, numbers)))

    def test_a_function_that_does_not_draw_stays_a_graph(self):
        is_eager = tf.function(lambda: tf.executing_eagerly())
        self.assertEqual(scalars(ftf.map(tf.data.Dataset.range(2), lambda _: is_eager())), [False, False])

    def test_no_diverted_name_has_moved(self):
        list(fl.Loader(fl.source([1]).map(str), workers=0))
        diversions = [each for framework in frameworks.imported() for each in framework.diversions()]
        self.assertEqual({name.partition(".")[0] for name, *_ in diversions}, {"tensorflow", "keras"})
        for name, class_name, function, _ in diversions:
            module = importlib.import_module(name)
            self.assertTrue(getattr(getattr(module, class_name, module), function).__wrapped__)


if __name__ == "__main__":
    with fl.Loader(fl.source([0]).map(tf.constant), workers=1) as keeper:  # so that workers import TensorFlow once
        list(keeper)
        unittest.main()
