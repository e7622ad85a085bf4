"""The reference of recipe keys, read from the types, defaults and docstrings of the schema."""

import ast
import inspect
from itertools import pairwise
from typing import NamedTuple, get_args

import msgspec
from msgspec.inspect import Field, StructType, Type, type_info

from cdpm.training.models.config import ModelConfig
from cdpm.training.recipe import Augmentation, Loss, Recipe, Sampling, Stage

_BOUND_SYMBOLS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class RecipeKey(NamedTuple):
    name: str
    values: str
    default: str
    description: str


def list_recipe_keys() -> dict[str, list[RecipeKey]]:
    """Return the keys of each table, by the table's heading."""
    tables: dict[str, type] = {"Top level": Recipe}
    for config in get_args(ModelConfig):
        tables[f'`[model]` with `kind = "{config.__struct_config__.tag}"`'] = config
    tables |= {"`[sampling]`": Sampling, "`[augment]`": Augmentation, "`[loss]`": Loss}
    tables["`[[stages]]`"] = Stage
    return {heading: _list_struct_keys(struct) for heading, struct in tables.items()}


def _list_struct_keys(struct: type) -> list[RecipeKey]:
    """Fields without a docstring are tables that have their own heading."""
    docstrings = _read_attribute_docstrings(struct)
    struct_type = type_info(struct)
    assert isinstance(struct_type, StructType)
    return [
        RecipeKey(field.name, _format_type(field.type), _format_default(field), description)
        for field in struct_type.fields
        if (description := docstrings.get(field.name))
    ]


def _read_attribute_docstrings(struct: type) -> dict[str, str]:
    docstrings = {}
    for base in reversed(struct.__mro__[: struct.__mro__.index(msgspec.Struct)]):
        (class_node,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(class_node, ast.ClassDef)
        for statements in pairwise(class_node.body):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    docstrings[name] = " ".join(docstring.split())
    return docstrings


def _format_type(field_type: Type) -> str:
    types = msgspec.inspect
    match field_type:
        case types.UnionType():
            return _format_type(field_type.types[0])  # The other member is None.
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in sorted(field_type.values, key=str))
        case types.TupleType():
            return f"list of {len(field_type.item_types)}"
        case types.IntType() | types.FloatType():
            bounds = ((symbol, getattr(field_type, key)) for key, symbol in _BOUND_SYMBOLS.items())
            limits = " and ".join(
                f"{sign} {bound:g}" for sign, bound in bounds if bound is not None
            )
            name = "integer" if isinstance(field_type, types.IntType) else "number"
            return f"{name} {limits}".strip()
    names = {types.BoolType: "boolean", types.StrType: "string", types.VarTupleType: "list"}
    return names.get(type(field_type), "table")


def _format_default(field: Field) -> str:
    if field.required:
        return "required"
    if field.default in (None, msgspec.NODEFAULT):
        return "unset"
    return f"`{msgspec.json.encode(field.default).decode()}`"
