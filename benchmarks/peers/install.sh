#!/usr/bin/env bash
# Builds an environment for each peer under .tools/. Needs micromamba on PATH, and about 5 GB.
# Usage: benchmarks/peers/install.sh [release-1] [pfl] [fedjax] [flower]
set -euo pipefail

tools="$(cd "$(dirname "$0")/../.." && pwd)/.tools"
# conda-forge's PyTorch trains these models faster on a CPU than the wheel from PyPI does.
pytorch=(pytorch-cpu=2.13.0 numpy)
peers=("$@")
[ $# -gt 0 ] || peers=(release-1 pfl fedjax flower)

for peer in "${peers[@]}"; do
    prefix="$tools/$peer"
    case "$peer" in
        release-1)  # Its source runs in the same environment as the checkout's does.
            mkdir -p "$prefix"
            git -C "$tools/.." archive edcb864 beamfed | tar -x -C "$prefix"
            python3 -m venv "$tools/core"
            "$tools/core/bin/pip" install --quiet --constraint "$tools/../constraints.txt" \
                --editable "$tools/.." py-spy
            continue ;;
        pfl) conda=("${pytorch[@]}"); pip=("pfl[pytorch]==0.6.0") ;;
        fedjax) conda=(); pip=(fedjax==0.0.17 jax==0.5.3 jaxlib==0.5.3) ;;
        flower) conda=("${pytorch[@]}"); pip=("flwr[simulation]==1.42.0") ;;
        *) echo "No peer is called '$peer'. Choose from release-1, pfl, fedjax and flower." >&2
           exit 2 ;;
    esac
    micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
        python=3.11 pip ${conda[@]+"${conda[@]}"}
    "$prefix/bin/python" -m pip install --quiet "${pip[@]}"
    # Start-up is timed, so no peer should pay for compiling bytecode. Some packages ship
    # templates that are not valid Python, hence the ignored status.
    "$prefix/bin/python" -m compileall -qq "$prefix/lib/python3.11" || true
    echo "Installed $peer in $prefix"
done
