#!/usr/bin/env bash
# The tests that take minutes: many ranks, kills, two hosts, a real Slurm. Arguments go to pytest.
# Some need root and Debian packages, and skip with the reason otherwise; see docs/development.md.
set -euo pipefail
[ -z "${FRNN_TEST_DATA:-}" ] || FRNN_TEST_DATA=$(cd "$FRNN_TEST_DATA" && pwd)
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE # or each of the many processes would compile every library again
export PATH="$PWD/.venv/bin:$PATH"

pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m slow "$@"
