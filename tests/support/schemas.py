"""Schemas whose replies are short even from a model that writes at random."""


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def strict_tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


# Its first key is that of Llama's calls.
PET = object_of(name={"enum": ["Rex", "Tom", "add"]}, age={"type": "integer", "minimum": 0, "maximum": 30})
SUM = object_of(b={"type": "integer", "minimum": 0, "maximum": 9}, a={"type": "boolean"})


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}
