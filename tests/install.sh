#!/bin/sh
# Usage: tests/install.sh PYTHON
# Installs beamfed with no extras, as a stranger would, and uses it from outside the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet "$checkout" "$work/source"
"$1" -m build --quiet --outdir "$work/dist" "$work/source"
"$1" -m venv "$work/env"
cd "$work"
rm -rf source
env/bin/pip install --quiet --constraint "$checkout/constraints.txt" dist/*.whl

env/bin/beamfed train digits --out run --json > summary.json
env/bin/python - <<'PYTHON'
import importlib.resources, json, platform, shutil

from beamfed.backends.native import installed_kernels

accuracy = json.load(open("summary.json"))["history"][-1]["test/accuracy"]
assert accuracy >= 0.9, accuracy
if platform.system() == "Linux" and platform.machine() == "x86_64" and shutil.which("cc"):
    assert installed_kernels() != "numpy", "the C kernels were not built"
assert (importlib.resources.files("beamfed") / "py.typed").is_file()
PYTHON
env/bin/beamfed export run model.tflite
env/bin/beamfed predict model.tflite digits --out predictions.csv
env/bin/beamfed report run --out report.html
env/bin/beamfed analyze count digits

names_extra() {
  extra=$1
  shift
  status=0
  env/bin/beamfed "$@" 2> message.txt || status=$?
  if [ "$status" != 2 ] || ! grep -qF "[$extra]" message.txt; then
    echo "beamfed $* exited with $status and did not name the extra $extra:" && cat message.txt
    exit 1
  fi
}
names_extra onnx export run model.onnx
names_extra xla train digits --backend xla --rounds 1 --out xla
names_extra privacy train digits --epsilon 8 --rounds 1 --out private

env/bin/pip uninstall --quiet --yes beamfed
# This time there is no compiler, so beamfed must install and train without its C kernels.
CC=/no/such/compiler env/bin/pip install --quiet --no-cache-dir "git+file://$checkout"
env/bin/python -c "from beamfed.backends import native; assert native.installed_kernels() == 'numpy'"
env/bin/beamfed train digits --rounds 2 --out from-git
