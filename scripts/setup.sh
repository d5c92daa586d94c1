# Sourced by the other scripts: creates .venv, installs the package with the extras in $1, and activates it.
# $PYTHON selects the interpreter. The default is the version in .python-version, or python3 if that is not installed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
interpreter=${PYTHON:-python$(<.python-version)}
[[ -n ${PYTHON:-} ]] || "$interpreter" -V &>/dev/null || interpreter=python3
venv=${LORAXS_VENV:-.venv}
describe_python='import sys; print(sys.version, sys.base_prefix)'
expected_python=$("$interpreter" -c "$describe_python")
if [[ $("$venv/bin/python" -c "$describe_python" 2>/dev/null) != "$expected_python" ]]; then
  "$interpreter" -m venv --clear "$venv"
fi
source "$venv/bin/activate"
python -m pip install --quiet --editable ".[$1]"
export HF_HUB_ETAG_TIMEOUT=300 # httpcore2 raises OverflowError on an inherited timeout of more than 24 days
