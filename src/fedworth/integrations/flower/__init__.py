"""Recording a Flower federation. docs/recording.md shows how."""

from fedworth.errors import refusing

with refusing("Recording Flower needs the extra `flower`, as in pip install '.[flower]'", ImportError):
    from fedworth.integrations.flower.names import declare_name
    from fedworth.integrations.flower.strategies import record

__all__ = ["declare_name", "record"]
