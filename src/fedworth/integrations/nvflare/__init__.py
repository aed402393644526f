"""Recording an NVFlare federation. docs/recording.md shows how."""

from fedworth.errors import refusing

with refusing("Recording NVFlare needs the extra `nvflare`, as in pip install '.[nvflare]'", ImportError):
    from fedworth.integrations.nvflare.component import RunRecorder
    from fedworth.integrations.nvflare.jobs import record

__all__ = ["RunRecorder", "record"]
