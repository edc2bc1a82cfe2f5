"""Fails unless every case that a CPU can run was executed. A library that does not load is only "unsupported"."""

import sys
from pathlib import Path

from conformance.catalogue import cases
from conformance.reporting.store import read_reports
from conformance.skus.loading import shipped_registry

(stored,) = read_reports([Path(sys.argv[1])])
features = {name for name, how in shipped_registry().sku("cpu").features.items() if how}
due = {case.id for case in cases().values() if case.runs_at("quick") and features.issuperset(case.requires)}
missing = due - {record.id for record in stored.report.cases if record.executed}
if missing:
    sys.exit(f"not executed: {', '.join(sorted(missing))}")
print(f"all {len(due)} CPU cases were executed")
