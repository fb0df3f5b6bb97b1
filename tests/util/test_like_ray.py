"""What Ray's documentation states of its pools, its queue and its key-value store."""

import pytest

import localray as ray
from localray.experimental import internal_kv as kv
from localray.util import ActorPool
from localray.util.multiprocessing import Pool
from localray.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
class Speller:
    @ray.method(num_returns=2)
    def ends(self, word):
        return word[0], word[-1]

    def letters(self, word):
        yield from (letter for letter in word)  # Ray needs `send` of what is delegated to.


def test_an_actor_pool_takes_calls_with_several_results_and_generators():
    pool = ActorPool([Speller.remote()])

    ends = pool.map(lambda actor, word: actor.ends.remote(word), ["one", "two"])
    assert list(ends) == [["o", "e"], ["t", "o"]]
    streams = pool.map_unordered(lambda actor, word: actor.letters.remote(word), ["ab", "c"])
    assert [ray.get(list(stream)) for stream in streams] == [["a", "b"], ["c"]]


def test_a_subclass_of_actor_pool_can_keep_its_books_by_rays_names():
    class Tagged(ActorPool):
        def submit(self, fn, word):
            if self._idle_actors:
                actor = self._idle_actors.pop()
                self._future_to_actor[fn(actor, word)] = self._next_task_index, actor, word
                self._next_task_index += 1
            else:
                self._pending_submits.append((fn, word))

        def take(self):
            index, actor, word = self._future_to_actor.pop(next(iter(self._future_to_actor)))
            self._return_actor(actor)
            return index, word

    pool = Tagged([Speller.remote()])
    for word in ("one", "two"):
        pool.submit(lambda actor, word: actor.ends.remote(word)[0], word)

    assert [pool.has_next(), pool.take(), pool.take()] == [True, (0, "one"), (1, "two")]
    assert not pool.has_next() and pool.has_free()


@pytest.mark.parametrize("options", [None, {"num_cpus": 1}])
def test_a_new_pool_has_run_every_initializer(gate, options):
    with Pool(2, gate.arrive, ray_remote_args=options):
        assert len(set(gate.arrivals())) == 2


def test_a_pool_hands_over_the_functions_own_error():
    errors = []
    with Pool(1) as pool:
        pool.apply_async(int, ("x",), error_callback=errors.append).wait()
        results = pool.imap(int, "1x3")

        assert [type(error) for error in errors] == [ValueError]
        assert next(results) == 1
        with pytest.raises(ValueError, match="invalid literal"):
            next(results)
        assert list(results) == [3]


def test_a_pool_leaves_refs_among_its_arguments_alone():
    with Pool(1) as pool:
        assert pool.map(lambda ref: ray.get(ref) + 1, [ray.put(1)]) == [2]


def test_a_queue_resolves_a_lone_ref_but_none_in_a_batch():
    queue = Queue(2)
    queue.put(ray.put("lone"))
    queue.put_nowait_batch([ray.put("batched")])

    with pytest.raises(Full):
        queue.put("third", timeout=0.01)
    assert (queue.get(), ray.get(queue.get())) == ("lone", "batched")
    assert queue.get_nowait_batch(0) == []
    with pytest.raises(Empty):
        queue.get(timeout=0)
    for _ in range(2):
        queue.shutdown()


def test_the_key_value_store_takes_empty_keys_and_values():
    space = {"namespace": "empties"}

    assert [kv._internal_kv_put("", value, False, **space) for value in ("", "x")] == [False, True]
    assert (kv._internal_kv_get("", **space), kv._internal_kv_exists("", **space)) == (b"", True)
    assert kv._internal_kv_list("", **space) == [b""]
    assert kv._internal_kv_del("", del_by_prefix=True, **space) == 1
