"""`tune.utils`. These tests pass on Ray too."""

import threading
from collections import OrderedDict
from pathlib import Path

import pytest

from localray.tune import utils
from localray.tune.logger import pretty_print
from tests.tune.trainables import Counter


def test_flatten_dict_joins_keys_and_changes_nothing():
    nested = OrderedDict(a={"b": {"c": 1}}, empty={}, items=[1, {"d": 2}])

    flat = utils.flatten_dict(nested)

    assert (type(flat), dict(flat)) == (OrderedDict, {"a/b/c": 1, "items": [1, {"d": 2}]})
    assert dict(utils.flatten_dict(nested, ".", flatten_list=True)) == {
        "a.b.c": 1,
        "items.0": 1,
        "items.1.d": 2,
    }
    assert nested["a"] == {"b": {"c": 1}}
    with pytest.raises(ValueError, match="delimiter"):
        utils.flatten_dict({"a": {"b/c": 1}}, prevent_delimiter=True)


def test_unflattened_lookup_goes_through_dicts_and_lists():
    nested = {"a": [0, {"b": 2}]}

    assert utils.unflattened_lookup("a/1/b", nested) == 2
    assert utils.unflattened_lookup("a/1/c", nested, default=None) is None
    with pytest.raises(KeyError):
        utils.unflattened_lookup("a/1/c", nested)


def test_deep_update_follows_its_lists():
    old = {"open": {"a": 1}, "typed": {"type": "x", "a": 1}, "whole": {"a": 1}}
    new = {"open": {"b": 2}, "typed": {"type": "y"}, "whole": {"b": 2}}

    assert utils.merge_dicts(old, new)["whole"] == {"a": 1, "b": 2}
    with pytest.raises(Exception, match="`b`"):
        utils.deep_update(old, new)
    assert utils.deep_update(old, new, False, ["open"], ["typed"], ["whole"]) is old
    assert old == {**new, "open": {"a": 1, "b": 2}}


def test_validate_save_restore_finds_a_checkpoint_that_does_not_load(runtime):
    class Careless(Counter):
        def load_checkpoint(self, checkpoint):
            Path(checkpoint, "other").read_text()

    assert utils.validate_save_restore(Counter)
    with pytest.raises(FileNotFoundError):
        utils.validate_save_restore(Careless)


def test_diagnose_serialization_names_the_culprit(runtime):
    lock = threading.Lock()

    assert utils.diagnose_serialization(lambda config: None) is True
    assert utils.diagnose_serialization(lambda config: lock) == {"lock"}


def test_pretty_print_leaves_out_the_config_and_what_is_empty():
    result = {"b": 1.5, "a": {"x": [1]}, "none": None, "config": {"c": 1}, "secret": 2}

    assert pretty_print(result, exclude={"secret"}) == "a:\n  x:\n  - 1\nb: 1.5\n"
