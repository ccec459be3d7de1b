import abc
import copy
import dataclasses
import functools
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

from toolkit.introspect import (
    InitTrackerMeta,
    adapt_stale_fwd_patch,
    find_transformer_model_class_by_name,
    find_transformer_model_type,
    fn_args_to_dict,
    param_in_func,
)

pytestmark = pytest.mark.filterwarnings("error:the new forward")


def decorated(func):
    @functools.wraps(func)
    def wrapper(*args, **kwargs):
        kwargs.pop("legacy", None)
        return func(*args, **kwargs)

    return wrapper


def function(a, /, b=2, *rest, func=3, **extra): ...


class Holder:
    @decorated
    def method(self, a, /, b=2, *rest, func=3, **extra): ...


@pytest.mark.parametrize("target", [function, decorated(function), Holder().method])
class TestSignatures:
    @pytest.mark.parametrize(
        ("args", "kwargs", "expected"),
        [
            ((1,), {}, {"a": 1, "b": 2, "func": 3}),
            ((), {"b": 5}, {"b": 5, "func": 3}),
            ((1, 5, 6, 7), {"func": 8, "z": 9}, {"a": 1, "b": 5, "rest": (6, 7), "func": 8, "z": 9}),
            ((1,), {"a": 4}, {"a": 1, "b": 2, "func": 3, "extra": {"a": 4}}),
        ],
    )
    def test_arguments_by_name(self, target, args, kwargs, expected):
        assert fn_args_to_dict(target, *args, **kwargs) == expected

    def test_a_call_that_would_be_refused(self, target):
        with pytest.raises(TypeError, match=r"\(a, /, b=2.*multiple values for argument 'b'"):
            fn_args_to_dict(target, 1, 2, b=3)

    def test_parameters(self, target):
        names = ["self", "a", "b", "rest", "func", "extra", "z", "args"]
        assert [name for name in names if param_in_func(target, name)] == ["a", "b", "func"]


class Base(nn.Module, abc.ABC, metaclass=InitTrackerMeta):
    def __init__(self, width, *, bias=True):
        super().__init__()
        self.layer = nn.Linear(width, width, bias)

    def _pre_init(self, init_func, *args, **kwargs):
        vars(self).setdefault("calls", []).append(("pre", hasattr(self, "layer"), init_func, args, kwargs))

    def _post_init(self, init_func, *args, **kwargs):
        self.calls.append(("post", hasattr(self, "layer"), init_func, args, kwargs))

    @abc.abstractmethod
    def forward(self, x): ...


class Child(Base):
    def __init__(self, half, depth=2, **options):
        super().__init__(2 * half, **options)

    def forward(self, x):
        return self.layer(x)


class Grandchild(Child):
    pass


def rebuild(thing):
    config = dict(thing.init_config)
    assert config.pop("init_class") == type(thing).__name__
    return type(thing)(*config.pop("init_args", ()), **config)


@pytest.mark.parametrize("kind", [Child, Grandchild])
def test_the_outermost_call_is_recorded_and_hooks_run_around_each_constructor(kind):
    model = kind(3, bias=False)
    assert model.init_config == {"half": 3, "depth": 2, "bias": False, "init_class": kind.__name__}
    call = (Child.__init__, (3,), {"bias": False})
    inner = (Base.__init__, (6,), {"bias": False})
    assert model.calls == [("pre", False, *call), ("pre", False, *inner), ("post", True, *inner), ("post", True, *call)]
    assert repr(rebuild(model)) == repr(model)


def test_a_parents_constructor_gets_the_parents_hooks_and_a_patch_doubles_none():
    calls = []

    class Parent(metaclass=InitTrackerMeta):
        def __init__(self, unknown="?"): ...
        def _post_init(self, init, *args, **kwargs):
            calls.append(("parent", kwargs))

    class Sub(Parent):
        def __init__(self):
            super().__init__(unknown="<u>")

        def _post_init(self, init, *args, **kwargs):
            calls.append(("sub", kwargs))

    original = Sub.__init__
    Sub.__init__ = lambda self: original(self)
    Sub()
    assert calls == [("parent", {"unknown": "<u>"}), ("sub", {})]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_the_record_and_run_no_hook(duplicate):
    model = Child(3)
    twin = duplicate(model)
    assert (twin.init_config, len(twin.calls)) == (model.init_config, 4)
    assert torch.equal(twin(torch.ones(6)), model(torch.ones(6)))


def test_the_class_is_still_an_ordinary_class():
    with pytest.raises(TypeError, match="abstract"):
        Base(3)
    with pytest.raises(TypeError, match=r"Child.__init__\(\) missing 1 required"):
        Child()
    assert inspect.getfullargspec(Child.__init__).args == ["self", "half", "depth"]
    assert str(inspect.signature(Grandchild)) == "(half, depth=2, **options)"


@pytest.mark.parametrize(
    ("args", "kwargs", "config"),
    [
        ((1,), {}, {"init_args": (1,), "b": 2, "cls": 3}),
        ((1, 5), {"a": 6, "cls": 7}, {"init_args": (1,), "b": 5, "cls": 7, "a": 6}),
        ((1, 5, 6), {}, {"init_args": (1, 5, 6), "cls": 3}),
    ],
)
def test_arguments_without_a_usable_name_still_rebuild(args, kwargs, config):
    class Awkward(metaclass=InitTrackerMeta):
        def __init__(self, a, /, b=2, *rest, cls=3, **extra):
            self.got = a, b, rest, cls, dict(extra)
            extra.clear()

    thing = Awkward(*args, **kwargs)
    assert thing.init_config == config | {"init_class": "Awkward"}
    assert rebuild(thing).got == thing.got


def test_dataclasses_bare_classes_and_decorated_constructors():
    @dataclasses.dataclass(frozen=True)
    class Frozen(metaclass=InitTrackerMeta):
        size: int = 4
        names: list = dataclasses.field(default_factory=list)

    class Bare(metaclass=InitTrackerMeta):
        pass

    class Lenient(metaclass=InitTrackerMeta):
        @decorated
        def __init__(self, size): ...

    assert rebuild(Frozen(5)) == Frozen(5, [])
    assert Bare().init_config == {"init_class": "Bare"}
    assert Lenient(size=1, legacy=2).init_config == {"size": 1, "legacy": 2, "init_class": "Lenient"}


@pytest.fixture
def model_class():
    class Model(nn.Module, metaclass=InitTrackerMeta):
        def forward(self, x, output_attentions=False, *, return_dict=True):
            return "original"

    return Model


def test_a_stale_patch_on_the_class_is_adapted_with_one_warning(model_class):
    original = model_class.forward
    with pytest.warns(UserWarning, match="Model lacks return_dict, which") as caught:
        model_class.forward = lambda self, x, output_attentions=False: (x, output_attentions)
    assert [warning.filename for warning in caught] == [__file__]
    assert model_class()(1, output_attentions=True, return_dict=False) == (1, True)
    with pytest.raises(TypeError, match="output_hidden_states"):  # the original had none either
        model_class()(1, output_hidden_states=True)

    model_class.forward = adapted = model_class.forward
    assert model_class.forward is adapted
    with pytest.warns(UserWarning, match="output_attentions, return_dict"):
        model_class.forward = functools.wraps(original)(lambda self, x: -x)
    assert model_class()(1, output_attentions=True, return_dict=False) == -1


@pytest.mark.parametrize(
    "make",
    [
        lambda model: lambda x: (model, x),
        lambda model: lambda self, inputs: (self, inputs),
        lambda model: lambda module, x: (module, x),
        lambda model: decorated(lambda self, x: (self, x)),
        lambda model: types.MethodType(lambda self, x: (self, x), model),
        lambda model: functools.partial(lambda self, x: (self, x), model),
    ],
)
def test_a_stale_patch_on_an_object(model_class, make):
    model = model_class()
    with pytest.warns(UserWarning, match="lacks output_attentions, return_dict") as caught:
        model.forward = adapt_stale_fwd_patch(model, "forward", make(model))
    assert [warning.filename for warning in caught] == [__file__]
    assert model(1, return_dict=True) == (model, 1)


def test_a_bound_method_set_on_the_class_is_not_bound_again(model_class):
    with pytest.warns(UserWarning, match="lacks"):
        model_class.forward = types.MethodType(lambda self, x: (self, x), "other")
    assert model_class()(1, return_dict=True) == ("other", 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("other", lambda self, x: x),
        ("forward", lambda self, x, **kwargs: x),
        ("forward", decorated(lambda self, x, *, output_attentions, return_dict: x)),
        ("forward", None),
        ("forward", torch.relu),
        ("forward", nn.Identity()),
    ],
)
def test_anything_else_comes_back_unchanged(model_class, name, value):
    assert adapt_stale_fwd_patch(model_class, name, value) is value


def test_a_first_forward_is_no_patch():
    assert adapt_stale_fwd_patch(Holder, "forward", function) is function


def test_model_types():
    import transformers

    class Mine(transformers.BertModel):
        pass

    assert find_transformer_model_type(transformers.BertForMaskedLM) == "bert"
    assert find_transformer_model_type(transformers.XLMRobertaModel) == "xlm_roberta"
    others = [Mine, nn.Linear, transformers.BertConfig, transformers.PreTrainedModel, transformers.AutoModel]
    assert {find_transformer_model_type(other) for other in others} == {""}
    with pytest.raises(TypeError, match=r"type\(model\)"):
        find_transformer_model_type(nn.Identity())


def test_classes_by_name():
    import transformers

    assert find_transformer_model_class_by_name("BertForMaskedLM") is transformers.BertForMaskedLM
    names = ["NoSuchModel", "NoSuchTokenizerFast", "", "bertmodel", "logging", "set_seed", "__class__", "a.b"]
    assert [find_transformer_model_class_by_name(name) for name in names] == [None] * len(names)


def test_a_look_up_does_not_import_every_model():
    code = """
import atexit, gc, sys
gc.disable(), atexit.register(gc.freeze)  # collecting is a third of the time that the imports take
from toolkit.introspect import find_transformer_model_class_by_name as find
assert find("NoSuchModel") is None and find("BertModel")
print(*(name for name in sys.modules if name.startswith("transformers.models.") and ".modeling_" in name))
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "transformers.models.bert.modeling_bert" in loaded
    assert len(loaded) < 10


def test_init_config_has_what_was_passed():
    @dataclasses.dataclass
    class Net(metaclass=InitTrackerMeta):
        widths: list
        names: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.widths.pop()

    assert Net([64, 32, 10]).init_config == {"widths": [64, 32, 10], "init_class": "Net"}
