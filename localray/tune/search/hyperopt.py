"""Search with HyperOpt's tree of Parzen estimators."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from localray.core.optional import require
from localray.training.checks import check_count, check_number
from localray.tune.search import flat
from localray.tune.search.flat import Params
from localray.tune.search.library import LibrarySearcher
from localray.tune.search.sample import Categorical, Domain, Float, Function, Integer
from localray.tune.search.space import Config, Path, name_of

__all__ = ["HyperOptSearch"]

_ALMOST_HALF = 0.499  # Of a step, beyond each end of a range, so that the ends get a full share.


def _hyperopt() -> Any:
    return require("hyperopt", "HyperOptSearch")


class HyperOptSearch(LibrarySearcher):
    """Suggests `n_initial_points` configs at random, and then from HyperOpt's model of the results.

    It searches the experiment's `param_space`, or else `space`: a dict of Tune's domains or of
    `hyperopt.hp` expressions. `points_to_evaluate` are tried first. `gamma` governs how many of the
    results the model counts as good.
    """

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[Config] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        _hyperopt()
        check_count("n_initial_points", n_initial_points, at_least=0)
        check_number("gamma", gamma, above=0)
        self._tpe_options = {"n_startup_jobs": max(n_initial_points, 1), "gamma": gamma}
        super().__init__(space, metric, mode, points_to_evaluate, random_state_seed)

    @staticmethod
    def convert_search_space(spec: Config, prefix: str = "") -> Config:
        """The same dict with `hyperopt.hp` expressions for domains, labelled by their paths."""
        _check_domains(spec)
        return _expression(spec, (prefix,) if prefix else ())  # type: ignore[no-any-return]

    def _check_space(self, given: Any) -> None:
        if not isinstance(given, _hyperopt().pyll.Apply):
            _check_domains(given)

    def _is_native(self) -> bool:
        return _has_expressions(self._space)

    def _graph(self) -> Any:
        return _hyperopt().pyll.as_apply(_expression(self._space, ()))

    @property
    def _hpopt_trials(self) -> Any:
        """The finished points as `hyperopt.Trials`. Scripts written for Ray reach for this name."""
        hyperopt = _hyperopt()
        labels = hyperopt.Domain(None, self._graph()).params
        trials = hyperopt.Trials()
        for number, (params, loss) in enumerate(self._finished()):
            misc = {
                "tid": number,
                "cmd": None,
                "idxs": {label: [number] if label in params else [] for label in labels},
                "vals": {label: [params[label]] if label in params else [] for label in labels},
            }
            result = {"loss": loss, "status": hyperopt.STATUS_OK}
            (document,) = trials.new_trial_docs([number], [None], [result], [misc])
            trials.insert_trial_doc({**document, "state": hyperopt.JOB_STATE_DONE})
        trials.refresh()
        return trials

    def _propose(self, seed: int, given: Params | None) -> Params:
        hyperopt, graph = _hyperopt(), self._graph()
        if given is not None:
            import numpy

            return dict(_completed(graph, given, numpy.random.default_rng(seed)))
        trials, domain = self._hpopt_trials, hyperopt.Domain(None, graph)
        (document,) = hyperopt.tpe.suggest(
            [len(trials)], domain, trials, seed, verbose=False, **self._tpe_options
        )
        return {label: _plain(v[0]) for label, v in document["misc"]["vals"].items() if len(v)}

    def _config_of(self, params: Params) -> Config:
        if not self._is_native():
            return super()._config_of(params)
        return _hyperopt().space_eval(self._graph(), params)  # type: ignore[no-any-return]

    def _params_of(self, config: Config) -> Params:
        return _inverted(self._graph(), config) if self._is_native() else super()._params_of(config)


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def _check_domains(given: Config) -> None:
    def can_search(domain: Domain) -> bool:
        return isinstance(domain, Categorical) or flat.is_range(domain)

    flat.check(given, "HyperOpt", can_search, "Use one of Tune's own choices or ranges there.")


def _has_expressions(node: Any) -> bool:
    if isinstance(node, dict | list | tuple):
        return any(map(_has_expressions, node.values() if isinstance(node, dict) else node))
    return isinstance(node, _hyperopt().pyll.Apply)


# From Tune's domains to HyperOpt's expressions


def _expression(node: Any, path: Path) -> Any:
    if type(node) is dict:
        return {key: _expression(child, (*path, key)) for key, child in node.items()}
    if isinstance(node, list | tuple):
        items = tuple(_expression(child, (*path, index)) for index, child in enumerate(node))
        # HyperOpt would make a tuple of a list.
        return _hyperopt().pyll.scope.list(items) if isinstance(node, list) else items
    if not isinstance(node, Domain) or isinstance(node, Function):
        return node
    label = name_of(path)
    if isinstance(node, Categorical):
        options = [_expression(c, flat.below(path, i)) for i, c in enumerate(node.categories)]
        return _hyperopt().hp.choice(label, options)
    assert isinstance(node, Float | Integer)
    return node._snap(node.upper) if flat.has_one_value(node) else _range(label, node)


def _range(label: str, domain: Float | Integer) -> Any:
    hyperopt, q = _hyperopt(), domain.q
    if isinstance(domain, Integer):
        bounds = domain.first - _ALMOST_HALF * q, domain.last + _ALMOST_HALF * q
    else:
        bounds = domain.lower, domain.upper
    if isinstance(domain, Float) and domain.gaussian:
        kind, bounds = "normal", domain.gaussian
    elif domain.scale == "log":
        kind, bounds = "loguniform", (math.log(bounds[0]), math.log(bounds[1]))
    else:
        kind = "uniform"
    if not q:
        return getattr(hyperopt.hp, kind)(label, *bounds)
    stepped = getattr(hyperopt.hp, f"q{kind}")(label, *bounds, q)
    return hyperopt.pyll.scope.int(stepped) if isinstance(domain, Integer) else stepped


# Walks of HyperOpt's graph, in which a choice is a "switch" on a "hyperopt_param"


def _is_choice(node: Any) -> bool:
    return bool(node.name == "switch" and node.pos_args[0].name == "hyperopt_param")


def _label(parameter: Any) -> str:
    return str(parameter.pos_args[0].obj)


def _completed(node: Any, given: Params, rng: Any) -> Iterator[tuple[str, Any]]:
    """The parameters that count, with values drawn for those that are not given."""
    if node.name == "hyperopt_param":
        drawn = _hyperopt().pyll.stochastic.sample(node.pos_args[1], rng)
        yield _label(node), given.get(_label(node), _plain(drawn))
    elif _is_choice(node):
        ((label, index),) = _completed(node.pos_args[0], given, rng)
        yield label, index
        yield from _completed(node.pos_args[1 + index], given, rng)
    else:
        for child in node.inputs():
            yield from _completed(child, given, rng)


def _inverted(node: Any, value: Any, *, is_option: bool = False) -> Params:
    """The parameters with which `node` gives `value`. Within an option, constants must agree."""
    if node.name == "hyperopt_param":
        if isinstance(value, str | dict | list | tuple | None):
            raise ValueError(f"{_label(node)!r} must be a number, but got {value!r}.")
        return {_label(node): value}
    if _is_choice(node):
        label = _label(node.pos_args[0])
        for index, option in enumerate(node.pos_args[1:]):
            try:
                return {label: index, **_inverted(option, value, is_option=True)}
            except ValueError:
                continue
        raise ValueError(f"{value!r} is not among the choices of {label!r}.")
    if node.name == "dict" and isinstance(value, dict):
        pairs = [(child, value[key]) for key, child in node.named_args if key in value]
        fits = len(pairs) == len(value)
    elif node.name == "pos_args" and isinstance(value, list | tuple):
        pairs = list(zip(node.pos_args, value, strict=False))
        fits = len(node.pos_args) == len(value)
    elif node.name in ("float", "int", "list"):
        pairs, fits = [(node.pos_args[0], value)], True
    elif node.name in ("literal", "dict", "pos_args"):
        pairs, fits = [], node.name == "literal" and (node.obj == value) is True
    else:
        raise ValueError(
            f"A given point has the value {value!r} where the space computes {node.name!r}, which "
            "cannot be undone. Do that arithmetic in the trainable."
        )
    if is_option and not fits:
        raise ValueError(f"{value!r} is not this option.")
    params: Params = {}
    for child, part in pairs:
        params |= _inverted(child, part, is_option=is_option)
    return params
