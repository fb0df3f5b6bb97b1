"""Tensors are shared until they are written to, and arrive as torch's own pickling gives them."""

import pickle

import numpy as np
import pytest

import localray as ray
from tests.client.formats.support import (
    COPIED,
    INLINE,
    MAPPED,
    every_size,
    is_in_the_store,
    round_trips,
    stored_size,
)

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # torch calls many of these experimental.
]


class Tagged(torch.Tensor):
    pass


def stored_and_read(value):
    """Twice over, since what was received is often passed on."""
    return ray.get(ray.put(ray.get(ray.put(value))))


def describe(tensor):
    return (
        *(type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad),
        *(tensor.is_conj(), tensor.is_neg(), vars(tensor)),
    )


@every_size
def test_every_dtype_keeps_its_bits(size):
    bits = torch.randint(2, (4 * size,), dtype=torch.uint8)
    names = "bool uint8 int16 uint16 int64 half bfloat16 float8_e4m3fn float double cfloat cdouble"

    for name in names.split():
        tensor = bits.view(getattr(torch, name))
        copy = stored_and_read(tensor)

        assert describe(copy) == describe(tensor)
        assert torch.equal(copy.view(torch.uint8), bits)


@every_size
def test_a_tensor_keeps_its_strides_flags_and_attributes(size):
    grid, waves = torch.rand(size).reshape(4, -1), torch.rand(size, dtype=torch.cfloat)
    tagged = grid.as_subclass(Tagged)
    tagged.tag = "mine"
    tensors = [
        *(grid.T, grid[1:, 1:], grid.expand(3, -1, -1), grid[2, 3], grid[:0], torch.empty(0, 3)),
        grid.reshape(1, 2, 2, -1).contiguous(memory_format=torch.channels_last),
        *(waves.conj(), waves._neg_view(), grid.clone().requires_grad_() * 2, tagged),
        *(torch.nn.Parameter(grid), torch.nn.Parameter(grid, requires_grad=False)),
    ]

    for tensor, beside_others in zip(tensors, stored_and_read(tensors), strict=True):
        for copy in (stored_and_read(tensor), beside_others):
            assert describe(copy) == describe(tensor)
            assert torch.equal(copy, tensor)


def test_tensors_of_other_layouts_arrive_as_they_do_through_pickle():
    dense = torch.rand(700, 700)
    scales, zeros = torch.full((700,), 0.1), torch.zeros(700, dtype=torch.long)
    tensors = [
        *(dense.to_sparse(), dense.to_sparse_csr()),
        torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8)[5:],
        torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
    ]

    for tensor in tensors:
        torch.testing.assert_close(stored_and_read(tensor), pickle.loads(pickle.dumps(tensor)))
    assert is_in_the_store(stored_and_read(tensors[0]).values().data_ptr())
    assert stored_and_read(dense.to("meta")).is_meta
    assert torch.equal(
        stored_and_read(torch.nested.nested_tensor([dense, dense[1:]]))[1], dense[1:]
    )
    assert stored_and_read(torch.nn.LazyLinear(3))(dense).shape == (700, 3)


def test_a_write_is_seen_by_its_own_reader_alone():
    increment = ray.remote(num_cpus=2)(lambda value: value["tensor"].add_(1))

    for size in (INLINE, COPIED, MAPPED):
        ref = ray.put({"tensor": torch.zeros(size), "array": np.zeros(size)})
        first, second = ray.get(ref), ray.get(ref)
        first["tensor"] += 5
        results = ray.get([increment.remote(value) for value in (ref, ref, first)])

        assert [result.mean() for result in results] == [1, 1, 6]
        assert not second["tensor"].any()
        assert not ray.get(ref)["tensor"].any()
        assert not first["array"].flags.writeable


def test_a_large_tensor_is_read_in_place():
    for copy in round_trips(torch.ones(MAPPED)):
        assert is_in_the_store(copy.data_ptr())
        assert copy.data_ptr() % 64 == 0


def test_the_senders_tensor_and_a_small_received_one_can_still_grow():
    large = torch.ones(MAPPED)
    _, small = ray.get(ray.put((large, torch.ones(3))))

    assert len(large.resize_(2 * MAPPED)) == len(small.resize_(2 * MAPPED))


def test_a_part_of_a_large_tensor_is_stored_at_its_own_size():
    grid = torch.rand(2000, 500)

    for parts in ([grid[7]], [grid[1], grid[-1]], [grid[:, 3]], [grid[:, :2], grid[:, 2]]):
        assert stored_size(parts) < sum(part.nbytes for part in parts) + 1000
        assert all(map(torch.equal, stored_and_read(parts), parts))


@every_size
def test_views_that_overlap_still_do(size):
    grid = torch.zeros(size).reshape(-1, 10)

    whole, row, as_bytes = stored_and_read((grid, grid[1], grid.view(torch.uint8)[1, 3:]))
    row += 1
    assert (whole.sum(), whole[1].sum(), as_bytes[0]) == (10, 10, 0x3F)

    column, its_end = stored_and_read((grid[:, 0], grid[2:, 0]))
    its_end += 1
    assert column.sum() == len(grid) - 2


def test_tied_weights_stay_tied_and_are_stored_once():
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 400), torch.nn.Linear(400, 1000, False))
    model[1].weight = model[0].weight
    copy, state = stored_and_read(model), stored_and_read(model.state_dict())

    assert copy[0].weight is copy[1].weight
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert stored_size(model.state_dict()) < 1.01 * model[0].weight.nbytes


def test_training_goes_on_in_a_task_as_it_would_have_here():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.linspace(0, 1, 1200).reshape(2, -1)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.LayerNorm(600))
    pair = step(model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
    assert stored_and_read(model)[0].weight.grad is None  # torch does not pickle gradients.

    trained, _ = ray.get(ray.remote(step).remote(*pair))

    torch.testing.assert_close(trained.state_dict(), step(*pair)[0].state_dict())


def test_under_rays_variable_readers_share_one_detached_tensor(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_ZERO_COPY_TORCH_TENSORS", "1")
    tensor = torch.rand(COPIED).reshape(4, -1).requires_grad_().T
    ref = ray.put([tensor, torch.nn.Parameter(torch.ones(3))])
    (first, parameter), (second, _) = ray.get(ref), ray.get(ref)

    assert first.data_ptr() == second.data_ptr()
    assert (first.is_contiguous(), first.requires_grad) == (True, False)
    assert parameter.requires_grad
    ray.get(ray.remote(writable_args=True)(lambda value: value[0].zero_()).remote(ref))
    assert torch.equal(first, tensor)
