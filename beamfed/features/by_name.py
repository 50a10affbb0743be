"""How a model takes its columns by name, in place of one `x`.

A function does so through its signature. If it cannot be called as `model(net, x)`, its parameters
after `net` name columns, as in `model(net, item, price)`, `model(net, *, item)` or `model(net,
**columns)`.

Any other model does so through a method, `choose_columns(offered)`. The method gets the batch type
of each available column, and returns the names of the columns that the model takes. The model is
then called as `model(net, x)`, where `x` is a dict of those columns. If the method returns no
names, `x` is the usual tensor. The method is called once for a run, and not at all with
`init_from`. So a model that must know its inputs before it can be converted should convert itself
when it is called, from the names and types in `x`.

Columns of integers or booleans arrive as int64, unscaled. An `id` column arrives as int32 row
numbers for an embedding table. Arrays of floats arrive unscaled, in float32. All other columns
arrive as they would within `x`: numbers are standardized, categories are one-hot, and pictures
(bytes with two axes or more) are divided by 255.

A column of lists of unequal length is padded with zeros. The model may also take `<column>_mask`,
which has 1 for each real step. The mask of `input_ids` is called `attention_mask`.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from beamfed.data.names import listing, respell
from beamfed.errors import InputError, suggest
from beamfed.graph.core import Value
from beamfed.graph.net import Net
from beamfed.graph.types import TensorType

TOKENS, TOKEN_MASK = "input_ids", "attention_mask"  # as Hugging Face's tokenizers name them


def mask_name(column: str) -> str:
    return TOKEN_MASK if column == TOKENS else f"{column}_mask"


def names_its_columns(model: Any) -> bool:
    """Returns whether the model is a function whose parameters after `net` are columns."""
    try:
        signature = inspect.signature(model)
    except (TypeError, ValueError):
        return False
    try:
        signature.bind("net", "x")
    except TypeError:
        parameters = list(signature.parameters.values())
        takes_net = parameters and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        return bool(takes_net and parameters[1:])
    return False


def may_choose(model: Any) -> bool:
    return names_its_columns(model) or hasattr(model, "choose_columns")


def chosen_by(model: Any, offered: Mapping[str, TensorType]) -> list[str]:
    """Returns the columns that a model takes by name, or [] if it takes the usual `x`."""
    if names_its_columns(model):
        return list(_arguments(model, offered).values())
    return list(model.choose_columns(offered))


def call_with_columns(model: Any, net: Net, columns: Mapping[str, Value]) -> Any:
    if not names_its_columns(model):
        return model(net, dict(columns))
    return model(net, **{key: columns[name] for key, name in _arguments(model, columns).items()})


def _arguments(model: Any, offered: Collection[str]) -> dict[str, str]:
    """Returns the name of the column to pass for each of the model's keyword arguments."""
    _, *parameters = inspect.signature(model).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    found = {key: name for name, key in respell(offered, named).items()}
    for key, parameter in named.items():
        if key not in found and parameter.default is parameter.empty:
            raise InputError(
                f"The model takes its columns by name, and its parameter {key!r} is not one of "
                f"them.{suggest(key, offered)} It can have: {listing(offered)}."
            )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return found if takes_all else {key: name for key, name in found.items() if key in named}
