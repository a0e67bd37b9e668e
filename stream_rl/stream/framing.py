"""The frame that a producer on a public topic may put around its JSON."""


def unframed(value: bytes) -> bytes:
    """A Schema Registry's serialiser puts a zero byte and the schema's id in front. No JSON text starts that way."""
    if len(value) < 6 or value[0] != 0:
        return value
    if not value[5:].lstrip().startswith(b"{"):
        raise ValueError(
            "the record looks framed by a Schema Registry, but holds no JSON object. Avro and Protobuf are not read: "
            "use the JSON Schema serialiser"
        )
    return value[5:]
