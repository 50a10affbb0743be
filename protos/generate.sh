#!/bin/sh
# Usage: protos/generate.sh BIN OUT [NAME.proto...]
# Writes OUT/beamfed/protos/*_pb2.py(i) with the Python and plugins in the folder BIN.
set -eu
bin=$1 out=$2
shift 2
here=$(dirname "$0")
[ $# -gt 0 ] || set -- $(cd "$here" && ls *.proto)
for name; do
  "$bin/python" -m grpc_tools.protoc "-Ibeamfed/protos=$here" \
    "--plugin=protoc-gen-mypy=$bin/protoc-gen-mypy" \
    "--python_out=$out" "--mypy_out=quiet:$out" "beamfed/protos/$name"
done
