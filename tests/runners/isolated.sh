#!/bin/sh
# Usage: isolated.sh PYTHON ARG...
# Runs Python in a network that has only loopback, since Flink and Prism listen on every interface.
set -eu
up='
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
'
python=$1
shift
for how in "--net" "--net --map-root-user"; do
  if unshare $how true 2>/dev/null; then
    exec unshare $how "$python" -c "$up" "$@"
  fi
done
echo "These tests need Linux's network namespaces (unshare --net)." >&2
exit 1
