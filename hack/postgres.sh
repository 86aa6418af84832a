#!/usr/bin/env bash
# Installs the PostgreSQL server that the tests start, and prints the directory of its programs.
source "$(dirname "$0")/tools.sh"
prefix=$CACHE/postgres
# Tests that run as root start the server as the user nobody, who cannot read root's home directory.
[ "$(id -u)" -ne 0 ] || prefix=/opt/apwa/postgres
if [ ! -x "$prefix/bin/postgres" ]; then
  say "Installing PostgreSQL from conda-forge into $prefix"
  conda create "$prefix" postgresql=18 ||
    die "cannot install PostgreSQL. Install micromamba (https://mamba.readthedocs.io) and run this again."
fi
echo "$prefix/bin"
