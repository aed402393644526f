"""Recording an NVFlare federation, and valuing it at its sites. docs/nvflare.md shows how."""

from fedworth.errors import refusing

with refusing("Recording NVFlare needs the extra `nvflare`, as in pip install '.[nvflare]'", ImportError):
    from fedworth.integrations.nvflare.component import RunRecorder
    from fedworth.integrations.nvflare.jobs import record, value_at_sites
    from fedworth.integrations.nvflare.scoring import SiteScoring

__all__ = ["RunRecorder", "SiteScoring", "record", "value_at_sites"]
