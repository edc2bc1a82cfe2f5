"""What the running side tells the collecting side. It travels as JSON text on pytest's test reports."""

from argparse import Namespace
from pathlib import Path

import pytest
from pydantic import BaseModel

from conformance.core.records import CaseRecord, Environment, Text

# The files in the report folder through which the workers of a run take turns and share trial calls.
SHARED_PREFIX = ".workers-"


class Refusal(BaseModel):
    reason: Text
    status: int


class Message(BaseModel):
    """Without a record, the case has only begun. Each names its device, since workers may hold different ones."""

    case_id: Text
    node: Text
    environment: Environment
    selected: int
    sku_run: bool
    refusal: Refusal | None
    record: CaseRecord | None
    # These lists can be long, so only a worker's first message has them.
    planned: list[Text]
    left_to_other_shards: list[Text]


def report_folder(config: pytest.Config, options: Namespace | None = None) -> Path:
    """`options` are needed until pytest has read them all."""
    named = (options or config.option).sku_report
    return config.invocation_params.dir / Path(named).expanduser() if named else config.rootpath / "reports"
