#!/bin/sh
# Installs the makers' packages, which the ports are compared with, into the active Python environment.
# Their own requirements would bring torchvision, which does not import beside the CPU build of torch.
set -e
python -m pip install --no-deps -r "$(dirname "$0")/requirements.txt"
# timm stays off the path: the `accelerate` command imports it wherever it is installed, and fails without torchvision.
python -m pip install --no-deps --upgrade --target "$(python -c 'import sys; print(sys.prefix)')/timm" timm==1.0.22
