#!/bin/sh
# Usage: get_flink.sh BEAM_VERSION FILE
# Writes the class path of Beam's Flink job server to FILE: its own jar, or else its modules.
set -eu
folder=$(dirname "$2")
server=beam-runners-flink-1.20-job-server
mkdir -p "$folder"
if mvn -B -q dependency:copy -Dartifact="org.apache.beam:$server:$1" -DoutputDirectory="$folder" \
  >"$folder/job-server.log" 2>&1; then
  echo "$folder/$server-$1.jar" >"$2"
else
  echo "Maven could not get $server $1. Assembling the class path from the runner's modules."
  mvn -B -q -f "$(dirname "$0")/flink.pom.xml" dependency:build-classpath -Dmdep.outputFile="$2"
fi
