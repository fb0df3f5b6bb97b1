from types import SimpleNamespace

import pytest

import localray as ray
from localray.dag import InputNode, MultiOutputNode


@ray.remote
def echo(*args, **kwargs):
    return (*args, *kwargs.values())


@ray.remote
class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    @ray.method(num_returns=2)
    def pair(self):
        return "left", "right"


def test_a_shared_node_runs_once_in_each_execution(runtime, gate):
    shared = ray.remote(lambda: gate.arrive()).bind()
    graph = echo.bind(shared, named=echo.options(name="inner").bind(shared))

    assert [ray.get(graph.execute()) for _ in range(2)] == [(1, (1,)), (2, (2,))]


def test_nodes_inside_an_argument_become_refs(runtime):
    holder = SimpleNamespace(nodes=[echo.bind(1)])

    boxed, keyed = ray.get(echo.bind(holder, {"key": echo.bind(2)}).execute())

    assert ray.get([*boxed.nodes, keyed["key"]]) == [(1,), (2,)]
    assert isinstance(holder.nodes[0], ray.dag.FunctionNode)


def test_the_input_is_used_whole_or_in_parts(runtime):
    with InputNode() as given:
        whole, parts = echo.bind(given), echo.bind(given[0], given.x, given["x"])
        of_one = MultiOutputNode([echo.bind(given[1]), echo.bind(given.stop)])

    assert ray.get(whole.execute(None)) == (None,)
    assert ray.get(parts.execute(1, x=2)) == (1, 2, 2)
    assert ray.get(of_one.execute(range(5, 9))) == [(6,), (9,)]
    with pytest.raises(KeyError, match="uses the input 'x'"):
        parts.execute(1, y=2)


def test_a_bound_actor_starts_anew_and_makes_its_calls_in_order(runtime):
    counter = Counter.bind(10)
    first = counter.add.bind()
    counter.add.options(name="unused").bind(100)
    graph = echo.bind(counter.add.bind(first), first)

    assert [ray.get(graph.execute()) for _ in range(2)] == [(122, 11)] * 2
    assert ray.get(counter.execute().add.remote()) == 11


def test_a_running_actor_keeps_its_state(runtime):
    counter = Counter.remote()
    with InputNode() as amount:
        graph = counter.add.bind(amount)
    left, right = counter.pair.bind()

    assert [ray.get(graph.execute(amount)) for amount in (1, 2)] == [1, 3]
    assert ray.get(echo.bind(right, left).execute()) == ("right", "left")


def test_a_graph_may_be_long_or_be_sent_to_a_task(runtime):
    increment, chain = ray.remote(lambda x: x + 1), 0
    for _ in range(2000):
        chain = increment.bind(chain)
    with InputNode() as amount:
        graph = Counter.bind(1).add.bind(increment.bind(amount))

    assert ray.get(chain.execute()) == 2000
    assert ray.get(ray.remote(lambda graph: ray.get(graph.execute(5))).remote(graph)) == 7


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: echo.bind().experimental_compile(), NotImplementedError, "LOCALRAY_ENGINE=ray"),
        (lambda: echo.bind(InputNode(), InputNode()).execute(1), ValueError, "one unique"),
        (lambda: Counter.bind(InputNode()[0]), ValueError, "constructor of Counter"),
        (lambda: Counter.bind(1, 2), TypeError, "too many"),
        (lambda: Counter.bind().add.bind(1, 2), TypeError, "too many"),
        (lambda: Counter.bind().ad, AttributeError, "add"),
        (lambda: Counter.bind().add.remote(), AttributeError, r"add\.bind"),
        (lambda: MultiOutputNode(echo.bind()), ValueError, "list of nodes"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()

    assert not ray.is_initialized()
