"""Ray's paths and arguments, as compatibility/survey.py has recorded them."""

import importlib
import importlib.util
import inspect
import json
import pickle
import sys
from types import ModuleType

import click
import pytest

import localray as ray
from compatibility import survey
from localray.calls import options
from localray.cli.start import start
from localray.core.homes import HOMES
from localray.driver import arguments
from tests.compat.test_alias import aliased

SURFACE = json.loads((survey.HERE / "ray-surface.json").read_text())
ARGUMENTS = SURFACE["arguments"]


def exported(path):
    """What localray has under this name of Ray's, or None."""
    module, _, name = f"local{path}".rpartition(".")
    try:
        value = getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
    return None if isinstance(value, ModuleType) else value


def homes_in_use(*, private):
    return [
        (path, home)
        for path, homes in SURFACE["homes"].items()
        for home in homes
        if home.startswith("ray._") == private and exported(path)
    ]


def test_every_name_imports_from_where_ray_defines_it():
    pairs = homes_in_use(private=False)

    misplaced = [
        (path, home)
        for path, home in pairs
        if exported(f"{home}.{path.rpartition('.')[2]}") is not exported(path)
    ]

    assert ("ray.tune.TuneConfig", "ray.tune.tune_config") in pairs
    assert not misplaced


def test_under_the_alias_the_private_homes_exist_too_and_both_names_give_one_module():
    pairs = [*homes_in_use(private=True), *homes_in_use(private=False)]
    output = aliased(f"""
        import sys
        from importlib import import_module

        for path, home in {pairs}:
            module, _, name = path.rpartition(".")
            found = getattr(import_module(home), name)
            assert found is getattr(import_module(module), name), (path, home)
        print(sys.modules["ray.dag.input_node"] is sys.modules["localray.dag.input_node"])
    """)
    assert output == "True\n"


@pytest.mark.parametrize("package", ["ray", "localray"])
def test_a_home_is_reached_by_every_form_of_import(package):
    aliased(f"""
        import {package}
        assert {package}.tune.tune_config.TuneConfig is {package}.tune.TuneConfig
        assert {package}.util.annotations.PublicAPI and {package}.autoscaler.sdk.request_resources

        import {package}.dag.input_node
        from {package}.dag import output_node
        from {package}.tune.stopper.trial_plateau import *
        assert {package}.dag.input_node.InputNode is {package}.dag.InputNode
        assert output_node.MultiOutputNode is {package}.dag.MultiOutputNode
        assert TrialPlateauStopper is {package}.tune.stopper.TrialPlateauStopper
    """)


def test_the_constants_of_results_are_the_keys_and_files_of_a_trial(runtime, tmp_path):
    from localray.air import constants
    from localray.tune import result

    [trial] = ray.tune.run(lambda config: 1, storage_path=str(tmp_path), verbose=0).trials

    keys = {result.DONE, result.TRIAL_ID, result.TIME_TOTAL_S, constants.TRAINING_ITERATION}
    assert keys <= trial.last_result.keys()
    assert trial.last_result[result.DEFAULT_METRIC] == 1
    assert list(tmp_path.rglob(constants.EXPR_RESULT_FILE))


def test_importing_a_home_replaces_nothing_in_its_package():
    output = aliased(f"""
        from importlib import import_module

        for path in {list(HOMES)}:
            parent, _, name = f"localray.{{path}}".rpartition(".")
            try:
                before = vars(import_module(parent)).get(name)
                import_module(f"{{parent}}.{{name}}")
            except ImportError:
                continue
            if before is not None and vars(import_module(parent))[name] is not before:
                print(path)
    """)
    assert output == ""


def test_a_task_can_use_a_made_up_module(runtime):
    from localray.dag import input_node

    assert ray.get(ray.remote(lambda: input_node.InputNode).remote()) is ray.dag.InputNode
    assert pickle.loads(ray.cloudpickle.dumps(input_node)) is input_node


@pytest.mark.parametrize(
    "parent", ["", ".dag", ".cloudpickle", ".runtime_env", ".tune.stopper", ".dag.input_node"]
)
def test_every_way_of_probing_for_a_missing_module_gets_its_usual_answer(parent):
    package = importlib.import_module(f"localray{parent}")
    name = f"localray{parent}.absent"

    assert importlib.util.find_spec(name) is None
    assert not hasattr(package, "absent")
    with pytest.raises(ModuleNotFoundError, match="outside localray") as caught:
        importlib.import_module(f"{name}.deeper")
    assert caught.value.name == name
    with pytest.raises(ImportError, match="outside localray"):
        exec(f"from localray{parent} import absent")
    with pytest.raises(AttributeError, match="outside localray"):
        _ = package.absent
    assert name not in sys.modules


def test_a_home_of_names_that_localray_lacks_does_not_exist():
    assert "dag.collective_node" in HOMES
    assert importlib.util.find_spec("localray.dag.collective_node") is None
    with pytest.raises(ImportError, match="outside localray"):
        from localray.dag.input_node import MultiOutputNode  # noqa: F401


@pytest.mark.parametrize("kind", ["task", "actor", "method"])
def test_every_option_of_ray_is_known(kind):
    assert set(ARGUMENTS[kind]) - set(getattr(options, kind.upper())) == set()


def test_init_takes_every_keyword_of_ray():
    others = set(ARGUMENTS["init"]) - set(inspect.signature(ray.init).parameters)

    arguments.check_others(dict.fromkeys(others), known=())

    hidden = {name: 1 for name in others if name.startswith("_")}
    assert "_node_name" in hidden
    assert ray.init("local", num_cpus=1, **hidden)["gcs_address"]


def test_start_takes_every_flag_of_ray():
    flags = {flag for option in start.params for flag in option.opts}

    assert flags >= set(ARGUMENTS["start"])


@pytest.mark.parametrize("flag", ["--autoscaling-config=a.yaml", "--enable-resource-isolation"])
def test_start_refuses_a_flag_whose_effect_would_be_missed(flag):
    with pytest.raises(click.UsageError, match="outside localray"):
        start.make_context("start", ["--head", flag])


def test_what_libraries_ask_of_the_private_modules():
    aliased("""
        import numpy, ray
        from ray import logger
        from ray._private import internal_api, state

        ray.init("local", num_cpus=2)
        node = ray.get_runtime_context().get_node_id()
        Idle = ray.remote(num_cpus=1)(type("Idle", (), {}))
        actor = Idle.options(name="idle").remote()
        ray.get(actor.__ray_ready__.remote())

        assert state.available_resources_per_node()[node]["CPU"] == 1
        assert state.total_resources_per_node()[node]["CPU"] == 2
        assert ray.state.current_node_id() in ray.state.cluster_resources()
        assert ray.state.node_ids() == [ray.state.current_node_id()]

        id = actor._actor_id.hex()
        found = state.actors(id)
        assert (found["State"], found["Address"]["NodeID"]) == ("ALIVE", node)
        assert state.actors(job_id=ray.get_runtime_context().job_id) == {id: found}
        assert state.actors(actor_state_name="DEAD") == state.actors("ab" * 16) == {}

        ref = ray.put(numpy.zeros(2**20))
        assert ref.hex() in internal_api.memory_summary()
        brief = internal_api.memory_summary(stats_only=True)
        assert "Plasma memory usage 8 MiB, 1 objects" in brief and ref.hex() not in brief

        assert ray.worker.global_worker.mode == ray.SCRIPT_MODE
        mode = ray.remote(lambda: ray.worker.global_worker.mode)
        assert ray.get(mode.remote()) == ray.WORKER_MODE
        assert not (ray.worker.get_dashboard_url() or ray.util.client.ray.is_connected())
        assert logger.name == "localray"
    """)
