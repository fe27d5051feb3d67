#!/bin/sh
# Usage: compile_proto.sh [TF_INCLUDE_DIR]
# Compiles the protos into the checkout. $PYTHON needs tensorflow and grpcio-tools.
exec "${PYTHON:-python3}" "$(dirname "$0")/compile_protos.py" "$@"
