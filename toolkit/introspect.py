"""Looking at calls, constructors and model classes. The names and calling conventions are those of PaddleNLP."""

import abc
import copy
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar

from toolkit._base.imports import is_module

__all__ = [
    "InitTrackerMeta",
    "adapt_stale_fwd_patch",
    "find_transformer_model_class_by_name",
    "find_transformer_model_type",
    "fn_args_to_dict",
    "param_in_func",
]

_T = TypeVar("_T")

_OUTPUT_OPTIONS = ("output_hidden_states", "output_attentions", "return_dict")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def fn_args_to_dict(func: Callable[..., object], /, *args: object, **kwargs: object) -> dict[str, object]:
    """Map the arguments of the call `func(*args, **kwargs)` to their names, with the defaults filled in.

    >>> def train(model, *datasets, steps=10, **options): ...
    >>> fn_args_to_dict(train, "gpt", "wiki", "code", seed=0)
    {'model': 'gpt', 'datasets': ('wiki', 'code'), 'steps': 10, 'seed': 0}

    Args:
        func: The function, which is not called. A required argument of it may be left out.

    Returns:
        The arguments by name. Surplus positional arguments, if there are any, are a tuple under the name of `*args`.
        Surplus keywords stand under their own names, or under that of `**kwargs` if one of theirs is taken.

    Raises:
        TypeError: `func` would refuse one of the arguments.
    """
    signature = inspect.signature(func)
    try:
        bound = signature.bind_partial(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{getattr(func, '__qualname__', type(func).__name__)}{signature}: {error}") from None
    bound.apply_defaults()
    named: dict[str, object] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_KEYWORD and named.keys().isdisjoint(value):
            named |= value
        elif kind is not Parameter.VAR_POSITIONAL or value:
            named[name] = value
    return named


def param_in_func(func: Callable[..., object], param_field: str) -> bool:
    """Whether `func` has a parameter of this name.

    >>> def forward(x, *, mask=None, **kwargs): ...
    >>> param_in_func(forward, "mask"), param_in_func(forward, "labels")
    (True, False)

    Args:
        func: Any callable that has a signature.
        param_field: The name to look for.

    Returns:
        Whether the name is declared. `*args` and `**kwargs` are not parameters, and stand for none.
    """
    parameter = inspect.signature(func).parameters.get(param_field)
    return parameter is not None and parameter.kind not in _VARIADIC


class InitTrackerMeta(abc.ABCMeta):
    """A metaclass that records each object's constructor call in its `init_config`.

    >>> class Encoder(metaclass=InitTrackerMeta):
    ...     def __init__(self, width, depth=2): ...
    >>> Encoder(64).init_config
    {'width': 64, 'depth': 2, 'init_class': 'Encoder'}

    Arguments that can only be passed by position are a tuple under `init_args`. If the class has them,
    `_pre_init(self, init_func, *args, **kwargs)` runs before `__init__` and `_post_init` after it. They run again
    around each parent's `__init__`, with its arguments. A `forward` that is set on the class goes through
    `adapt_stale_fwd_patch`.
    """

    def __init__(cls: Any, name: str, bases: tuple[type, ...], namespace: dict[str, object], **kwargs: object) -> None:
        super().__init__(name, bases, namespace, **kwargs)
        if inspect.isfunction(namespace.get("__init__")):
            cls.__init__ = _with_hooks(cls, cls.__init__)

    def __call__(cls: type[_T], /, *args: object, **kwargs: object) -> _T:
        self = cls.__new__(cls, *args, **kwargs)
        if cls not in type(self).__mro__:  # Python's own rule for a __new__ that returns something else
            return self
        init_func = type(self).__init__
        config = _as_passed(_init_config(types.MethodType(init_func, self), args, kwargs))
        config["init_class"] = type(self).__name__
        _run_hook(type(self), self, "_pre_init", (init_func, *args), kwargs)
        init_func(self, *args, **kwargs)
        object.__setattr__(self, "init_config", config)  # a frozen dataclass refuses a plain assignment
        _run_hook(type(self), self, "_post_init", (init_func, *args), kwargs)
        return self

    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, _adapt(cls, name, value))

    @property
    def __signature__(cls: type[object]) -> inspect.Signature:
        """The constructor's; `inspect` would otherwise report that of `__call__` above."""
        return inspect.signature(functools.partial(cls.__init__, None))


def _with_hooks(owner: type, init_func: Callable[..., None]) -> Callable[..., None]:
    """An `__init__` that runs its class's hooks when a subclass calls it. `__call__` runs the outermost ones."""

    @functools.wraps(init_func)
    def init(self: object, /, *args: object, **kwargs: object) -> None:
        _, *parents = [kind for kind in type(self).__mro__ if "__init__" in vars(kind)]
        if owner in parents:
            _run_hook(owner, self, "_pre_init", (init, *args), kwargs)
        init_func(self, *args, **kwargs)
        if owner in parents:
            _run_hook(owner, self, "_post_init", (init, *args), kwargs)

    vars(init)["__signature__"] = inspect.signature(init_func)  # for `getfullargspec`, which ignores `wraps`
    return init


def _run_hook(owner: type, instance: object, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    hook = inspect.getattr_static(owner, name, None)  # on the class, since __getattr__ may not work before __init__
    if hook is not None:
        bound = hook.__get__(instance, owner) if hasattr(hook, "__get__") else hook
        bound(*args, **kwargs)


def _init_config(init: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    try:
        bound = inspect.signature(init).bind(*args, **kwargs)
    except (TypeError, ValueError):  # a decorator takes more than it declares; or the call is wrong, as init will say
        return {"init_args": args, **kwargs} if args else dict(kwargs)
    bound.apply_defaults()
    parameters = bound.signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)]
    if len(args) > len(names):  # *args is filled, so whatever stands before it has to be passed by position too
        unnamed = len(args)
    else:
        unnamed = sum(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in parameters)
    config: dict[str, object] = {"init_args": bound.args[:unnamed]} if unnamed else {}
    config.update(zip(names[unnamed:], bound.args[unnamed:], strict=True))
    return config | bound.kwargs


def _as_passed(config: dict[str, object]) -> dict[str, object]:
    """`__init__` may change a list that it is given. A dataclass has a placeholder for a `default_factory`."""
    kept = {name: value for name, value in config.items() if type(value).__name__ != "_HAS_DEFAULT_FACTORY_CLASS"}
    return {name: copy.copy(value) if type(value) in (list, dict, set) else value for name, value in kept.items()}


def adapt_stale_fwd_patch(self: object, name: str, value: object) -> object:
    """Let a replacement `forward` that predates transformers' output options still be called with them.

    >>> class Model:
    ...     def forward(self, x, return_dict=True): ...
    >>> with warnings.catch_warnings(action="ignore"):
    ...     Model.forward = adapt_stale_fwd_patch(Model, "forward", lambda self, x: 2 * x)
    >>> Model().forward(21, return_dict=False)
    42

    Args:
        self: The class or object on which `value` is about to be set.
        name: The attribute's name.
        value: Its new value.

    Returns:
        `value`, unless it is a `forward` that lacks `output_hidden_states`, `output_attentions` or `return_dict`
        although the present one has them. Then, with a warning, a wrapper that drops those keywords.
    """
    return _adapt(self, name, value)


def _adapt(owner: Any, name: str, patch: object) -> object:
    """The warning names the user's line, so call this only from a function that the user calls directly."""
    if name != "forward" or not isinstance(patch, types.FunctionType | types.MethodType | functools.partial):
        return patch
    try:
        original = inspect.signature(owner.forward)
        signature = inspect.signature(patch, follow_wrapped=False)
        stale = [option for option in _OUTPUT_OPTIONS if option in original.parameters and not _accepts(patch, option)]
    except (AttributeError, TypeError, ValueError):  # there is no forward yet, or it is compiled and has no signature
        return patch
    if not stale:
        return patch
    on_class = isinstance(owner, type)
    owner_class = owner if on_class else type(owner)
    warnings.warn(
        f"the new forward of {owner_class.__name__} lacks {', '.join(stale)}, which the old "
        "one has; calls that pass them will have them dropped. Add them to the new forward, or give it **kwargs",
        stacklevel=3,
    )
    if is_module(owner) and inspect.isfunction(patch) and _is_written_as_method(patch, original):
        patch = types.MethodType(patch, owner)
        signature = inspect.signature(patch, follow_wrapped=False)

    @functools.wraps(patch)
    def forward(*args: object, **kwargs: object) -> object:
        return patch(*args, **{key: value for key, value in kwargs.items() if key not in stale})

    # Declaring the options keeps a later patch adaptable, and this one from being adapted twice.
    added = [Parameter(option, Parameter.KEYWORD_ONLY, default=None) for option in stale]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda parameter: parameter.kind)
    vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    return staticmethod(forward) if on_class and not inspect.isfunction(patch) else forward


def _accepts(func: Callable[..., object], keyword: str) -> bool:
    """Whether `func` accepts the keyword. Each decorator is asked in turn: `wraps` would report only the innermost."""
    parameters = inspect.signature(func, follow_wrapped=False).parameters
    if keyword in parameters:
        return True
    passes_on = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    return passes_on and (not hasattr(func, "__wrapped__") or _accepts(func.__wrapped__, keyword))


def _is_written_as_method(patch: Callable[..., object], original: inspect.Signature) -> bool:
    """Whether a function for one object is written as a method: with `self`, or one argument before the usual first."""
    names = list(inspect.signature(patch).parameters)
    return names[:1] == ["self"] or names[1:2] == list(original.parameters)[:1]


def find_transformer_model_type(model_class: type) -> str:
    """The family of one of transformers' model classes.

    >>> from transformers import BertForMaskedLM
    >>> find_transformer_model_type(BertForMaskedLM), find_transformer_model_type(dict)
    ('bert', '')

    Args:
        model_class: The class, not an object of it.

    Returns:
        The name of its folder under `transformers/models`, or `""` for any other class.

    Raises:
        TypeError: `model_class` is not a class.
    """
    if not isinstance(model_class, type):
        raise TypeError(f"expected a class; got a {type(model_class).__name__} object. Pass type(model)")
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not issubclass(model_class, base) or not model_class.__module__.startswith("transformers.models."):
        return ""
    family, _, _ = model_class.__module__.removeprefix("transformers.models.").partition(".")
    return family


def find_transformer_model_class_by_name(model_name: str) -> type | None:
    """The class that transformers exports under this name. Only that model's code is imported.

    >>> find_transformer_model_class_by_name("BertModel").__name__
    'BertModel'

    Args:
        model_name: The name, as in a config's `architectures`.

    Returns:
        The class, or None if transformers has none of that name.
    """
    import transformers

    found = None if model_name.startswith("_") else getattr(transformers, model_name, None)
    return found if isinstance(found, type) else None
