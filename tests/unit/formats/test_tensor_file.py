"""The stored names in a safetensors export."""

import dataclasses

from rllib_restore_fix.formats.readers import tensor_file


def test_every_field_of_an_exported_class_has_a_stored_key():
    for schema in tensor_file._SCHEMAS.values():
        # `unreadable` describes the source, and an export is refused if it lacks a piece that the actions depend on.
        names = [field.name for field in dataclasses.fields(schema.cls) if field.name != "unreadable"]
        assert list(schema.attributes.values()) == names
