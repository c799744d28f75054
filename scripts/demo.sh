#!/usr/bin/env bash
# Install, then simulate shots, train on them and write a report. Arguments go to `frnn demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/frnn" demo "$@"
