"""Cutting an ONNX graph down to one output, on a device that has no `onnx` package.

It filters the fields of the serialised protobuf messages, and copies those that stay unchanged.
"""

from collections.abc import Iterator

# Field numbers, from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_OUTPUT, _GRAPH_VALUE_INFO = 1, 5, 12, 13
_NODE_INPUT, _NODE_OUTPUT = 1, 2
_NAME_FIELD_BY_GRAPH_FIELD = {_GRAPH_INITIALIZER: 8, _GRAPH_OUTPUT: 1, _GRAPH_VALUE_INFO: 1}
_VARINT, _LENGTH_DELIMITED = 0, 2
_BYTE_COUNT_BY_WIRE_TYPE = {1: 8, 5: 4}


def prune_to_output(model: bytes, output_name: str) -> bytes:
    """Return `model` with only what computes `output_name`. It must have no subgraphs."""
    (graph,) = _get_payloads(model, _MODEL_GRAPH)
    required_names = {output_name.encode()}
    retained_fields = []
    fields = list(_iterate_fields(graph))
    for number, payload, field in reversed(fields):  # Nodes are in topological order.
        if number == _GRAPH_NODE and required_names & {*_get_payloads(payload, _NODE_OUTPUT)} - {
            b""
        }:
            required_names.update(_get_payloads(payload, _NODE_INPUT))
            retained_fields.append(field)
    retained_fields.reverse()
    for number, payload, field in fields:
        if name_field := _NAME_FIELD_BY_GRAPH_FIELD.get(number):
            names = {output_name.encode()} if number == _GRAPH_OUTPUT else required_names
            if names.intersection(_get_payloads(payload, name_field)):
                retained_fields.append(field)
        elif number != _GRAPH_NODE:
            retained_fields.append(field)
    graph = b"".join(retained_fields)
    header = _encode_varint(_MODEL_GRAPH << 3 | _LENGTH_DELIMITED) + _encode_varint(len(graph))
    return b"".join(
        header + graph if number == _MODEL_GRAPH else field
        for number, _, field in _iterate_fields(model)
    )


def _get_payloads(message: bytes, field_number: int) -> list[bytes]:
    return [payload for number, payload, _ in _iterate_fields(message) if number == field_number]


def _iterate_fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each field's number, its payload, and its whole encoding."""
    end = 0
    while (start := end) < len(message):
        tag, offset = _decode_varint(message, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            end = _decode_varint(message, offset)[1]
        elif wire_type == _LENGTH_DELIMITED:
            length, offset = _decode_varint(message, offset)
            end = offset + length
        else:
            end = offset + _BYTE_COUNT_BY_WIRE_TYPE[wire_type]
        yield number, message[offset:end], message[start:end]


def _decode_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = shift = 0
    while True:
        value |= (message[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
        if message[offset - 1] < 0x80:
            return value, offset


def _encode_varint(value: int) -> bytes:
    return (
        bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
        if value > 0x7F
        else bytes([value])
    )
