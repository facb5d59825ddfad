"""What an editor shows of each public name: a whole signature, and a docstring whose example runs."""

import doctest
import inspect
from functools import cache

import pytest

import cdeite


def public(home):
    for name in home.__all__:
        member = getattr(home, name)
        if inspect.ismodule(member):
            yield from public(member)
        elif callable(member):
            yield member


def methods(kind):
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        if not name.startswith("_") and getattr(method, "__module__", "") == kind.__module__:
            yield method


PUBLIC = list(dict.fromkeys(public(cdeite)))
everything = pytest.mark.parametrize("member", PUBLIC, ids=lambda member: member.__name__)


@cache
def given():
    """The names that an example may use without defining them."""
    cohort = cdeite.datasets.icu(16).cohort
    model = cdeite.GCDE(horizon=4, epochs=1, networks=2, linear=False).fit(cohort)
    return {"cdeite": cdeite, "Plan": cdeite.Plan, "cohort": cohort, "model": model}


def parameters(function):
    is_error = inspect.isclass(function) and issubclass(function, Exception)
    return [] if is_error else [*inspect.signature(function).parameters.values()]


@everything
def test_no_signature_hides_its_options(member):
    # scikit-learn fixes the signature of `set_params`.
    functions = [member, *(method for method in methods(member) if method.__name__ != "set_params")]
    assert not [one for one in functions for parameter in parameters(one) if parameter.kind == parameter.VAR_KEYWORD]


@everything
def test_a_docstring_names_every_argument_and_its_example_runs(member, tmp_path, monkeypatch):
    inherited = " ".join(kind.__doc__ or "" for kind in getattr(member, "__mro__", [member]))
    assert [parameter.name for parameter in parameters(member) if parameter.name not in inherited] == []
    assert ">>>" in member.__doc__
    monkeypatch.chdir(tmp_path)
    for example in doctest.DocTestFinder().find(member, globs=given()):
        assert (
            not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example).failed
        )
