#!/usr/bin/env bash
# Make .venv with the locked versions of everything, unless it is up to date. Needs Python 3.11+.
# After changing dependencies in pyproject.toml, renew the lock with
#   uv pip compile --universal --python-version 3.11 --extra all --group dev \
#     --no-header --no-annotate pyproject.toml -o requirements.lock
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=$({ pwd; cat requirements.lock pyproject.toml; } | cksum)
[ "$(cat .venv/stamp 2>/dev/null)" = "$stamp" ] && exit 0

if [ ! -x .venv/bin/python ]; then
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11} none; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  if [ "$python" = none ]; then
    echo "error: frnn needs Python 3.11 or later; name one with PYTHON=/path/to/python" >&2
    exit 2
  fi
  "$python" -m venv .venv || { rm -rf .venv; exit 2; }
fi

echo "installing into .venv; the first time takes a minute or two" >&2
# Compiling every module of every package would double the time; Python does it on first use.
install=(.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile)
"${install[@]}" -r requirements.lock
"${install[@]}" -e .
echo "$stamp" >.venv/stamp
