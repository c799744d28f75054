"""Whether a set of shots gives its labels away. docs/audit.md describes each check."""

from frnn.preprocess.audit.checks import audit_store
from frnn.preprocess.audit.findings import Audit, Coverage, Finding

__all__ = ["Audit", "Coverage", "Finding", "audit_store"]
