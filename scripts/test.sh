#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test
pytest --quiet --numprocesses 2 --dist loadfile "$@"
